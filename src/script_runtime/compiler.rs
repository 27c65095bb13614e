//! Compiles sources to V8 functions and modules, and determines a source's form.
//!
//! V8 decides the form: a source is a classic script if it compiles as a function body, and otherwise an ES module.

use std::collections::HashMap;

use v8::script_compiler::{self, CompileOptions, NoCacheReason};
use v8::{Local, PinScope};

use super::protocol::{Analysis, Source};
use super::typescript::{self, PositionMap};
use super::values::{create_string, read_string};

/// Follows a classic script's text, and returns a function that evaluates a top-level identifier.
const IDENTIFIER_LOOKUP: &str = "\n;return function () { switch (arguments[0]) {\
    case 'run': return typeof run === 'function' ? run : void 0;\
    case 'map': return typeof map === 'function' ? map : void 0;\
    default: return eval(arguments[0]); } };";

/// A syntax error, located in the source as its author wrote it.
pub struct CompileError {
    pub message: String,
    pub line: u32,
    pub column: u32,
}

impl CompileError {
    /// Returns the error in the format of a run's error.
    pub fn format(&self, source_name: &str) -> String {
        let description = format!("SyntaxError: {}", self.message);
        let hint = super::hints::find_hint(&description).map(|hint| format!("; {hint}")).unwrap_or_default();
        format!("{source_name}:{}:{}: {description}{hint}", self.line, self.column)
    }
}

/// The position maps of the isolate's TypeScript sources, by V8 script name.
#[derive(Default)]
struct PositionMaps(HashMap<String, PositionMap>);

/// Separates a TypeScript source's name from its id in a V8 script name, since two versions can have the same name.
const VERSION_SEPARATOR: char = '\0';

/// Returns `name:line:column` for a position in the V8 script `script_name`.
pub fn format_location(isolate: &v8::Isolate, script_name: &str, line: u32, column: u32) -> String {
    let (line, column) = find_original_position(isolate, script_name, line, column);
    format!("{}:{line}:{column}", get_source_name(script_name))
}

fn find_original_position(isolate: &v8::Isolate, script_name: &str, line: u32, column: u32) -> (u32, u32) {
    let positions = isolate.get_slot::<PositionMaps>().and_then(|maps| maps.0.get(script_name));
    positions.map_or((line, column), |positions| positions.find_original(line, column))
}

/// Frees the position map of `source`, whose compiled code will not be executed again.
pub fn remove_position_map(isolate: &mut v8::Isolate, source: &Source) {
    if let Some(maps) = isolate.get_slot_mut::<PositionMaps>() {
        maps.0.remove(&build_typescript_script_name(source));
    }
}

fn build_typescript_script_name(source: &Source) -> String {
    format!("{}{VERSION_SEPARATOR}{}", source.name, source.id)
}

/// Returns the resource name in the V8 script name `script_name`.
pub fn get_source_name(script_name: &str) -> &str {
    script_name.split(VERSION_SEPARATOR).next().unwrap_or_default()
}

/// A source as JavaScript.
struct JavaScript {
    script_name: String,
    code: String,
}

impl JavaScript {
    fn new(isolate: &mut v8::Isolate, source: &Source) -> Result<JavaScript, CompileError> {
        if !source.is_typescript {
            let text = source.text.trim_start_matches('\u{feff}');
            let code = text.strip_prefix("#!").map_or_else(|| text.into(), |rest| format!("//{rest}"));
            return Ok(JavaScript { script_name: source.name.clone(), code });
        }
        let transpiled = typescript::transpile(&source.text)
            .map_err(|typescript::SyntaxError { message, line, column }| CompileError { message, line, column })?;
        let script_name = build_typescript_script_name(source);
        let mut maps = isolate.remove_slot::<PositionMaps>().unwrap_or_default();
        maps.0.insert(script_name.clone(), transpiled.positions);
        isolate.set_slot(maps);
        Ok(JavaScript { script_name, code: transpiled.code })
    }

    /// Calls `compile` with the code followed by `suffix`, and converts its exception.
    fn compile<'s, T>(
        &self,
        scope: &mut PinScope<'s, '_>,
        suffix: &str,
        is_module: bool,
        compile: impl FnOnce(&PinScope<'s, '_>, &mut script_compiler::Source) -> Option<T>,
    ) -> Result<T, CompileError> {
        v8::tc_scope!(let scope, scope);
        let code = create_string(scope, &[&self.code, suffix].concat());
        let compiled = code.zip(create_string(scope, &self.script_name)).and_then(|(code, name)| {
            let origin = v8::ScriptOrigin::new(scope, name, 0, 0, false, 0, None, false, false, is_module, None);
            compile(scope, &mut script_compiler::Source::new(code.cast(), Some(&origin)))
        });
        compiled.ok_or_else(|| {
            let description = scope.exception().and_then(|exception| read_string(scope, exception)).unwrap_or_default();
            let (line, column) = scope.message().map_or((1, 1), |message| {
                (
                    message.get_line_number(scope).unwrap_or(1) as u32,
                    (message.get_start_column() as u32).wrapping_add(1),
                )
            });
            let (line, column) = find_original_position(scope, &self.script_name, line, column);
            CompileError { message: description.trim_start_matches("SyntaxError: ").into(), line, column }
        })
    }

    fn compile_function<'s>(
        &self,
        scope: &mut PinScope<'s, '_>,
        suffix: &str,
        parameters: &[&str],
    ) -> Result<Local<'s, v8::Function>, CompileError> {
        self.compile(scope, suffix, false, |scope, code| {
            let parameters: Option<Vec<_>> = parameters.iter().map(|name| v8::String::new(scope, name)).collect();
            let (options, reason) = (CompileOptions::NoCompileOptions, NoCacheReason::NoReason);
            script_compiler::compile_function(scope, code, &parameters?, &[], options, reason)
        })
    }

    fn compile_module<'s>(&self, scope: &mut PinScope<'s, '_>) -> Result<Local<'s, v8::Module>, CompileError> {
        self.compile(scope, "", true, |scope, code| script_compiler::compile_module(scope, code))
    }
}

/// Compiles the classic script of a job.
pub fn compile_script<'s>(
    scope: &mut PinScope<'s, '_>,
    source: &Source,
) -> Result<Local<'s, v8::Function>, CompileError> {
    let javascript = JavaScript::new(scope, source)?;
    // Without the suffix, an error at the end of the text is located in the text.
    javascript
        .compile_function(scope, IDENTIFIER_LOOKUP, &[])
        .map_err(|error| javascript.compile_function(scope, "", &[]).err().unwrap_or(error))
}

/// Compiles a source that `require` loads.
pub fn compile_required_script<'s>(
    scope: &mut PinScope<'s, '_>,
    source: &Source,
) -> Result<Local<'s, v8::Function>, CompileError> {
    JavaScript::new(scope, source)?.compile_function(scope, "", &["exports", "module"])
}

pub fn compile_module<'s>(
    scope: &mut PinScope<'s, '_>,
    source: &Source,
) -> Result<Local<'s, v8::Module>, CompileError> {
    JavaScript::new(scope, source)?.compile_module(scope)
}

pub fn is_relative_specifier(specifier: &str) -> bool {
    specifier.starts_with("./") || specifier.starts_with("../")
}

pub fn describe_bare_import(specifier: &str) -> String {
    format!(
        "cannot import {specifier:?}: only relative imports such as \"./name.js\" are resolved; to use packages, bundle \
         them with: esbuild --bundle --format=esm"
    )
}

/// Compiles `source` without executing it. The error is in the format of a run's error.
pub fn analyze(scope: &mut PinScope, source: &Source) -> Result<Analysis, String> {
    let javascript = JavaScript::new(scope, source).map_err(|error| error.format(&source.name))?;
    let Err(script_error) = javascript.compile_function(scope, "", &[]) else { return Ok(Analysis::default()) };
    let module = javascript.compile_module(scope).map_err(|module_error| {
        // The parser of the intended form gets further into the text.
        let is_module = (module_error.line, module_error.column) > (script_error.line, script_error.column)
            || ["'export'", "import"].iter().any(|keyword| script_error.message.contains(keyword));
        if is_module { module_error } else { script_error }.format(&source.name)
    })?;

    let (requests, mut static_imports) = (module.get_module_requests(), Vec::new());
    for request in (0..requests.length()).filter_map(|index| requests.get(scope, index)) {
        let request = request.cast::<v8::ModuleRequest>();
        let specifier = request.get_specifier().to_rust_string_lossy(scope);
        if !is_relative_specifier(&specifier) {
            let position = module.source_offset_to_location(request.get_source_offset());
            let (line, column) = (position.get_line_number() as u32 + 1, position.get_column_number() as u32 + 1);
            let location = format_location(scope, &javascript.script_name, line, column);
            return Err(format!("{location}: {}", describe_bare_import(&specifier)));
        }
        static_imports.push(specifier);
    }
    let mut dynamic_imports = typescript::list_dynamic_imports(&javascript.code);
    dynamic_imports.retain(|specifier| is_relative_specifier(specifier));
    Ok(Analysis { is_module: true, static_imports, dynamic_imports })
}
