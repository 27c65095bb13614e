//! Links and evaluates the ES modules that the daemon has sent. No import can load anything else.
//!
//! These callbacks replace deno_core's loader, which names modules by URL and gives access to its internal modules.

use std::collections::HashMap;
use std::rc::Rc;

use v8::{Global, Local, PinScope, Value};

use super::compiler::{compile_module, describe_bare_import, get_source_name, is_relative_specifier};
use super::protocol::Module;
use super::values::{Returned, create_string, define_property, read_string, throw_error};

struct LoadedModule {
    name: String,
    module: Global<v8::Module>,
    imports: HashMap<String, usize>,
}

/// The first module is the job's own.
#[derive(Default)]
struct ModuleGraph(Vec<LoadedModule>);

fn get_graph(isolate: &v8::Isolate) -> Rc<ModuleGraph> {
    isolate.get_slot::<Rc<ModuleGraph>>().cloned().unwrap_or_default()
}

pub fn install_callbacks(isolate: &mut v8::Isolate) {
    isolate.set_host_import_module_dynamically_callback(import_dynamically);
    isolate.set_host_import_module_with_phase_dynamically_callback(import_with_phase);
    isolate.set_host_initialize_import_meta_object_callback(initialize_import_meta);
}

/// Compiles `modules`. The error is in the format of a run's error.
pub fn compile_graph(scope: &mut PinScope, modules: Vec<Module>) -> Result<(), String> {
    let mut graph = ModuleGraph::default();
    for Module { source, imports } in modules {
        let module = compile_module(scope, &source).map_err(|error| error.format(&source.name))?;
        let (module, imports) = (Global::new(scope, module), imports.into_iter().collect());
        graph.0.push(LoadedModule { name: source.name, module, imports });
    }
    scope.set_slot(Rc::new(graph));
    Ok(())
}

fn get_entry_module<'s>(scope: &PinScope<'s, '_>) -> Local<'s, v8::Module> {
    Local::new(scope, &get_graph(scope).0[0].module)
}

/// Returns a promise that is fulfilled when the job's module has been evaluated.
pub fn evaluate_entry_module<'s>(scope: &mut PinScope<'s, '_>) -> Returned<'s> {
    evaluate_module(scope, get_entry_module(scope))
}

pub fn get_entry_namespace<'s>(scope: &PinScope<'s, '_>) -> Local<'s, Value> {
    get_entry_module(scope).get_module_namespace()
}

fn evaluate_module<'s>(scope: &PinScope<'s, '_>, module: Local<v8::Module>) -> Returned<'s> {
    if module.get_status() == v8::ModuleStatus::Uninstantiated {
        module.instantiate_module(scope, resolve_static_import)?;
    }
    module.evaluate(scope)
}

/// Returns the module that `specifier` names in the first module that satisfies `is_importer`, or throws.
fn resolve_import<'s>(
    scope: &PinScope<'s, '_>,
    specifier: Local<v8::String>,
    is_importer: impl Fn(&LoadedModule) -> bool,
) -> Option<Local<'s, v8::Module>> {
    let (graph, specifier) = (get_graph(scope), specifier.to_rust_string_lossy(scope));
    match graph.0.iter().find(|module| is_importer(module)).map(|importer| importer.imports.get(&specifier)) {
        Some(Some(index)) => Some(Local::new(scope, &graph.0[*index].module)),
        _ if !is_relative_specifier(&specifier) => throw_error(scope, &describe_bare_import(&specifier)),
        Some(None) => throw_error(
            scope,
            &format!(
                "cannot import {specifier:?}: there is no such script resource, or the argument of import() is not a string literal"
            ),
        ),
        None => throw_error(scope, "import() works only in an ES module; a classic script uses require(name)"),
    }
}

#[allow(unsafe_code)]
fn resolve_static_import<'s>(
    context: Local<'s, v8::Context>,
    specifier: Local<'s, v8::String>,
    _attributes: Local<'s, v8::FixedArray>,
    importer: Local<'s, v8::Module>,
) -> Option<Local<'s, v8::Module>> {
    // SAFETY: V8 calls this on the isolate's thread, inside a handle scope.
    v8::callback_scope!(unsafe scope, context);
    resolve_import(scope, specifier, |module| module.module == importer)
}

fn import_dynamically<'s>(
    scope: &mut PinScope<'s, '_>,
    _options: Local<'s, v8::Data>,
    importer_name: Local<'s, Value>,
    specifier: Local<'s, v8::String>,
    _attributes: Local<'s, v8::FixedArray>,
) -> Option<Local<'s, v8::Promise>> {
    let script_name = read_string(scope, importer_name)?;
    let resolver = v8::PromiseResolver::new(scope)?;
    v8::tc_scope!(let scope, scope);
    let Some(module) = resolve_import(scope, specifier, |module| module.name == get_source_name(&script_name)) else {
        resolver.reject(scope, scope.exception()?)?;
        return Some(resolver.get_promise(scope));
    };
    // V8 must not start an evaluation inside another, so this one starts in a microtask.
    resolver.resolve(scope, v8::undefined(scope).into())?;
    let index = get_graph(scope).0.iter().position(|loaded| loaded.module == module)?;
    let index = v8::Integer::new(scope, index as i32).into();
    let evaluate = v8::Function::builder(evaluate_indexed_module).data(index).build(scope)?;
    let get_namespace = v8::Function::builder(get_indexed_namespace).data(index).build(scope)?;
    resolver.get_promise(scope).then(scope, evaluate)?.then(scope, get_namespace)
}

fn get_indexed_module<'s>(scope: &PinScope<'s, '_>, index: Local<Value>) -> Local<'s, v8::Module> {
    Local::new(scope, &get_graph(scope).0[index.cast::<v8::Integer>().value() as usize].module)
}

fn evaluate_indexed_module(scope: &mut PinScope, arguments: v8::FunctionCallbackArguments, mut value: v8::ReturnValue) {
    if let Some(promise) = evaluate_module(scope, get_indexed_module(scope, arguments.data())) {
        value.set(promise);
    }
}

fn get_indexed_namespace(scope: &mut PinScope, arguments: v8::FunctionCallbackArguments, mut value: v8::ReturnValue) {
    value.set(get_indexed_module(scope, arguments.data()).get_module_namespace());
}

fn import_with_phase<'s>(
    scope: &mut PinScope<'s, '_>,
    options: Local<'s, v8::Data>,
    importer_name: Local<'s, Value>,
    specifier: Local<'s, v8::String>,
    _phase: v8::ModuleImportPhase,
    attributes: Local<'s, v8::FixedArray>,
) -> Option<Local<'s, v8::Promise>> {
    import_dynamically(scope, options, importer_name, specifier, attributes)
}

#[allow(unsafe_code)]
extern "C" fn initialize_import_meta(context: Local<v8::Context>, module: Local<v8::Module>, meta: Local<v8::Object>) {
    // SAFETY: V8 calls this on the isolate's thread, inside a handle scope.
    v8::callback_scope!(unsafe scope, context);
    let graph = get_graph(scope);
    let name = graph.0.iter().find(|loaded| loaded.module == module).map_or("", |loaded| &loaded.name);
    if let Some(url) = create_string(scope, &format!("pgjobd:/{name}")) {
        define_property(scope, meta.into(), "url", url);
    }
}
