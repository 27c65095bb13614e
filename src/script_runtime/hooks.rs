//! The JavaScript functions that Rust calls, which `js/main.js` provides, and the V8 callbacks that forward to them.

use std::rc::Rc;

use v8::{Function, Global, Local, PinScope, Value};

use super::values::{call_function, create_string};

pub struct Hooks {
    pub abort_run: Global<Function>,
    pub begin_batch: Global<Function>,
    pub fail_deadlocked_runs: Global<Function>,
    pub fail_start: Global<Function>,
    pub notify_microtasks_drained: Global<Function>,
    pub parse_with_big_ints: Global<Function>,
    pub prepare_classic_context: Global<Function>,
    pub prepare_module_context: Global<Function>,
    prepare_stack_trace: Global<Function>,
    pub restore_context: Global<Function>,
    pub settle_call: Global<Function>,
    pub start_evaluation: Global<Function>,
    pub start_run: Global<Function>,
    track_rejection: Global<Function>,
}

impl Hooks {
    /// Passes `host` to `js/main.js`, and stores the hooks that it returns in the isolate.
    pub fn install(scope: &mut PinScope, host: Local<Value>) -> Option<Rc<Hooks>> {
        let get_function = |object: Local<v8::Object>, name: &str| {
            let function: Local<Function> = object.get(scope, create_string(scope, name)?)?.try_cast().ok()?;
            Some(Global::new(scope, function))
        };
        let initialize = get_function(scope.get_current_context().global(scope), "initializePgjobd")?;
        let exports = call_function(scope, &initialize, &[host])?.to_object(scope)?;
        let get_hook = |name| get_function(exports, name);
        let hooks = Rc::new(Hooks {
            abort_run: get_hook("abortRun")?,
            begin_batch: get_hook("beginBatch")?,
            fail_deadlocked_runs: get_hook("failDeadlockedRuns")?,
            fail_start: get_hook("failStart")?,
            notify_microtasks_drained: get_hook("notifyMicrotasksDrained")?,
            parse_with_big_ints: get_hook("parseWithBigInts")?,
            prepare_classic_context: get_hook("prepareClassicContext")?,
            prepare_module_context: get_hook("prepareModuleContext")?,
            prepare_stack_trace: get_hook("prepareStackTrace")?,
            restore_context: get_hook("restoreContext")?,
            settle_call: get_hook("settleCall")?,
            start_evaluation: get_hook("startEvaluation")?,
            start_run: get_hook("startRun")?,
            track_rejection: get_hook("trackRejection")?,
        });
        scope.set_slot(hooks.clone());
        scope.set_promise_reject_callback(track_rejection);
        scope.set_prepare_stack_trace_callback(prepare_stack_trace);
        Some(hooks)
    }

    pub fn get(isolate: &v8::Isolate) -> Rc<Hooks> {
        Rc::clone(isolate.get_slot().expect("`install` sets the slot"))
    }
}

#[allow(unsafe_code)]
extern "C" fn track_rejection(message: v8::PromiseRejectMessage) {
    let is_handled = match message.get_event() {
        v8::PromiseRejectEvent::PromiseRejectWithNoHandler => false,
        v8::PromiseRejectEvent::PromiseHandlerAddedAfterReject => true,
        _ => return,
    };
    // SAFETY: V8 calls this on the isolate's thread, inside a handle scope.
    v8::callback_scope!(unsafe scope, &message);
    // The hook throws if the stack has overflowed, and V8 expects no exception from this callback.
    v8::tc_scope!(let scope, scope);
    let reason = message.get_value().unwrap_or_else(|| v8::undefined(scope).into());
    let arguments = [message.get_promise().into(), v8::Boolean::new(scope, is_handled).into(), reason];
    call_function(scope, &Hooks::get(scope).track_rejection, &arguments);
}

fn prepare_stack_trace<'s>(
    scope: &mut PinScope<'s, '_>,
    error: Local<'s, Value>,
    call_sites: Local<'s, v8::Array>,
) -> Local<'s, Value> {
    v8::tc_scope!(let scope, scope);
    let stack = call_function(scope, &Hooks::get(scope).prepare_stack_trace, &[error, call_sites.into()]);
    stack.unwrap_or_else(|| v8::undefined(scope).into())
}
