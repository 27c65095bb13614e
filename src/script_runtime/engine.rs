//! `Engine`: one V8 isolate and context, started from the snapshot, and the steps of its event loop.

use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use deno_core::{JsRuntime, RuntimeOptions};
use v8::{Function, Global, Local, PinScope, Value};

use super::bindings::{self, HostState};
use super::hooks::Hooks;
use super::ipc::{IpcChannel, RegisteredSocket};
use super::limits::Limits;
use super::protocol::{Answer, Batch, CallError, CallId, Outcome, Request, Run, RunKey, Step};
use super::values::{
    Returned, call_function, create_integer, create_optional_string, create_string, create_undefined, read_string,
};
use super::{extensions, json, memory, module_loader};

static SNAPSHOT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/snapshot.bin"));

pub struct Engine {
    /// Declared before `runtime`, so that these handles are dropped before the isolate.
    pub hooks: Rc<Hooks>,
    pub state: Rc<HostState>,
    runtime: JsRuntime,
}

impl Engine {
    /// The previous engine must have been dropped, because V8 requires isolates to be dropped in reverse order.
    pub fn new(ipc: &'static IpcChannel, limits: Limits) -> Engine {
        let mut runtime = JsRuntime::new(RuntimeOptions {
            extensions: extensions::list_extensions(),
            startup_snapshot: Some(SNAPSHOT),
            skip_op_registration: true,
            create_params: Some(memory::build_isolate_params(limits.memory_bytes)),
            ..Default::default()
        });
        let state = Rc::new(HostState::new(ipc, limits));
        runtime.v8_isolate().set_slot(state.clone());
        memory::exit_when_out_of_memory(runtime.v8_isolate());
        module_loader::install_callbacks(runtime.v8_isolate());
        let hooks = {
            deno_core::scope!(scope, runtime);
            bindings::create_host_object(scope).and_then(|host| Hooks::install(scope, host))
        };
        Engine { hooks: hooks.expect("the snapshot defines the hooks"), state, runtime }
    }

    pub fn get_isolate(&mut self) -> &mut v8::Isolate {
        self.runtime.v8_isolate()
    }

    pub fn with_scope<T>(&mut self, callback: impl FnOnce(&mut PinScope, &Hooks) -> T) -> T {
        deno_core::scope!(scope, self.runtime);
        // Without a handler, V8 would print the exception of a hook that a script's changes to built-ins have broken.
        v8::tc_scope!(let scope, scope);
        callback(scope, &self.hooks)
    }

    /// Calls a hook that takes no arguments, and returns whether it returned true.
    pub fn call_hook(&mut self, select_hook: fn(&Hooks) -> &Global<Function>) -> bool {
        self.with_scope(|scope, hooks| {
            call_function(scope, select_hook(hooks), &[]).is_some_and(|value| value.is_true())
        })
    }

    /// Sets the properties of the runs that `start_run` starts. `code` is a compiled script or a module's namespace.
    pub fn begin_batch(&mut self, batch: &Batch, script_name: &str, code: &Global<Value>) {
        self.with_scope(|scope, hooks| {
            let job_name =
                batch.job_name.as_ref().map_or(Some(v8::null(scope).into()), |name| create_string(scope, name));
            let is_dataset = v8::Boolean::new(scope, batch.is_dataset).into();
            let arguments = [create_string(scope, script_name)?, job_name?, is_dataset, Local::new(scope, code)];
            call_function(scope, &hooks.begin_batch, &arguments).map(drop)
        });
    }

    /// Executes `run` up to its first `await`.
    pub fn start_run(&mut self, run: Run, map_params: Option<&str>) {
        self.call_start_hook(run.key, |scope, hooks| {
            let (step, function_name) = match &run.step {
                Step::Start { entry } => (0, entry.as_deref()),
                Step::OnMapped { function } => (1, Some(function.as_str())),
                Step::Reduce { function } => (2, Some(function.as_str())),
            };
            let id = match run.id.unsigned_abs() {
                ..=json::MAX_SAFE_INTEGER => v8::Number::new(scope, run.id as f64).into(),
                _ => v8::BigInt::new_from_i64(scope, run.id).into(),
            };
            let arguments = [
                create_integer(scope, run.key.0),
                id,
                v8::Integer::new(scope, run.attempt).into(),
                v8::BigInt::new_from_i64(scope, run.scheduled_micros).into(),
                create_optional_string(scope, run.checkpoint.as_deref())?,
                create_integer(scope, step),
                create_optional_string(scope, function_name)?,
                json::parse(scope, &run.params)?,
                map_params.map_or(create_undefined(scope), |params| json::parse(scope, params))?,
            ];
            call_function(scope, &hooks.start_run, &arguments).map(drop)
        });
    }

    /// Calls `start`, which starts the run `run_key`. An exception fails that run.
    pub fn call_start_hook(&mut self, run_key: RunKey, start: impl FnOnce(&mut PinScope, &Hooks) -> Option<()>) {
        let state = self.state.clone();
        self.with_scope(|scope, hooks| {
            v8::tc_scope!(let scope, scope);
            if start(scope, hooks).is_none() {
                let exception = scope.exception().unwrap_or_else(|| v8::undefined(scope).into());
                let positions = scope.message().and_then(|message| list_positions(scope, message));
                scope.reset();
                let positions = positions.unwrap_or_else(|| v8::Array::new(scope, 0).into());
                let arguments = [create_integer(scope, run_key.0), exception, positions];
                // The hook throws if the exception preceded the run's creation, as for params that are too deep.
                if call_function(scope, &hooks.fail_start, &arguments).is_none() {
                    let error = read_string(scope, exception).unwrap_or_else(|| "the run could not be started".into());
                    state.ended_runs.borrow_mut().push((run_key, Outcome::Failed { error, result: None }));
                }
            }
            drain_microtasks(scope, hooks);
        });
    }

    /// Handles a reply or an abort. Returns any other request.
    pub fn handle_request(&mut self, request: Request) -> Option<Request> {
        self.with_scope(|scope, hooks| {
            match request {
                Request::Reply(call_id, reply) => settle_call(scope, hooks, call_id, reply),
                Request::Abort(key) => {
                    call_function(scope, &hooks.abort_run, &[create_integer(scope, key.0)]).map(drop)
                }
                other => return Some(other),
            };
            drain_microtasks(scope, hooks);
            None
        })
    }

    /// Executes timers and Deno's asynchronous operations, until a run has ended or the daemon has sent a request.
    ///
    /// With `fails_deadlocks`, a run fails if nothing is pending that could resume it.
    pub async fn run_event_loop(&mut self, socket: &RegisteredSocket, fails_deadlocks: bool) {
        let ipc = self.state.ipc;
        let mut request = pin!(ipc.wait_for_request(socket));
        std::future::poll_fn(|context| {
            if self.state.is_module.get() {
                ipc.begin_turn();
            }
            let mut is_idle;
            loop {
                // The hooks handle every exception of a script, so an error here concerns no run.
                is_idle = self.runtime.poll_event_loop(context, Default::default()).is_ready();
                // Code that a drain executes may start timers, which only the next poll registers.
                if !self.with_scope(drain_microtasks) {
                    break;
                }
            }
            if is_idle && fails_deadlocks && self.state.ended_runs.borrow().is_empty() {
                self.call_hook(|hooks| &hooks.fail_deadlocked_runs);
            }
            if !self.state.ended_runs.borrow().is_empty() {
                return Poll::Ready(());
            }
            ipc.flush();
            request.as_mut().poll(context)
        })
        .await;
    }

    /// Continues the only run of this engine until it has ended.
    pub async fn finish_single_run(&mut self) -> Outcome {
        let mut socket = None;
        loop {
            if let Some((_, outcome)) = self.state.ended_runs.borrow_mut().pop() {
                return outcome;
            }
            match self.state.ipc.take_request() {
                Some(request) => assert!(self.handle_request(request).is_none(), "unexpected request during a run"),
                None => self.run_event_loop(socket.get_or_insert_with(|| self.state.ipc.register_socket()), true).await,
            }
        }
    }
}

/// Executes microtasks until none is left. Returns whether a run was waiting for that.
fn drain_microtasks(scope: &mut PinScope, hooks: &Hooks) -> bool {
    let mut has_resumed_run = false;
    loop {
        scope.perform_microtask_checkpoint();
        if !call_function(scope, &hooks.notify_microtasks_drained, &[]).is_some_and(|value| value.is_true()) {
            return has_resumed_run;
        }
        has_resumed_run = true;
    }
}

fn settle_call(scope: &mut PinScope, hooks: &Hooks, call_id: CallId, reply: Result<Answer, CallError>) -> Option<()> {
    let value = reply.and_then(|answer| {
        v8::tc_scope!(let scope, scope);
        bindings::convert_answer(scope, answer).ok_or_else(|| {
            let message = scope.exception().and_then(|exception| read_string(scope, exception)).unwrap_or_default();
            CallError { message, code: None }
        })
    });
    let error = value.as_ref().err();
    let arguments = [
        create_integer(scope, call_id.0),
        value.as_ref().ok().copied().or(create_undefined(scope))?,
        create_optional_string(scope, error.map(|error| error.message.as_str()))?,
        create_optional_string(scope, error.and_then(|error| error.code.as_deref()))?,
    ];
    call_function(scope, &hooks.settle_call, &arguments).map(drop)
}

/// Returns `[function, script, line, column]` for each frame at which `message`'s exception was thrown.
fn list_positions<'s>(scope: &PinScope<'s, '_>, message: Local<'s, v8::Message>) -> Returned<'s> {
    let trace = message.get_stack_trace(scope)?;
    let convert_frame = |frame: Local<'s, v8::StackFrame>| {
        let or_null = |name: Option<Local<'s, v8::String>>| name.map_or(v8::null(scope).into(), Local::<Value>::from);
        let position = [
            or_null(frame.get_function_name(scope)),
            or_null(frame.get_script_name(scope)),
            create_integer(scope, frame.get_line_number() as u32),
            create_integer(scope, frame.get_column() as u32),
        ];
        v8::Array::new_with_elements(scope, &position).into()
    };
    let frames = (0..trace.get_frame_count()).filter_map(|index| trace.get_frame(scope, index));
    Some(v8::Array::new_with_elements(scope, &frames.map(convert_frame).collect::<Vec<_>>()).into())
}
