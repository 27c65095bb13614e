//! The native functions of the runtime's JavaScript, which `js/ambient.d.ts` declares as `Host`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use chrono::{DateTime, SecondsFormat};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use v8::{FunctionCallbackArguments as Arguments, Local, PinScope, Value};

use super::ipc::IpcChannel;
use super::limits::{Limits, OUT_OF_MEMORY, format_size};
use super::protocol::{Answer, Call, CallId, Event, Level, Outcome, Request, RunKey};
use super::values::{
    Returned, create_integer, create_optional_string, create_string, create_uint8_array, create_undefined,
    define_property, read_bytes, read_message, read_string, throw_error,
};
use super::{compiler, hints, json};

/// Ids are unique across engines, since the reply to a canceled call may arrive after its engine has been replaced.
static NEXT_CALL_ID: AtomicU32 = AtomicU32::new(0);

/// The state that the native functions share with their engine.
pub struct HostState {
    pub ipc: &'static IpcChannel,
    limits: Limits,
    /// Whether the engine executes an ES module.
    pub is_module: Cell<bool>,
    /// Whether a call has been sent since the flag was last cleared.
    pub has_called: Cell<bool>,
    /// The runs that have ended, and have not been reported to the daemon.
    pub ended_runs: RefCell<Vec<(RunKey, Outcome)>>,
}

impl HostState {
    pub fn new(ipc: &'static IpcChannel, limits: Limits) -> HostState {
        HostState { ipc, limits, is_module: false.into(), has_called: false.into(), ended_runs: RefCell::default() }
    }

    fn get(isolate: &v8::Isolate) -> Rc<HostState> {
        Rc::clone(isolate.get_slot().expect("`Engine::new` sets the slot"))
    }

    /// Returns the error for a result or checkpoint of `byte_count` that exceeds the limit.
    fn find_size_error(&self, description: &str, byte_count: usize) -> Option<String> {
        (byte_count as u64 > self.limits.result_bytes).then(|| {
            format!(
                "the {description} has {byte_count} bytes, more than the limit of {} (--max-result); \
                 keep large data in a table, or pass it to job.emit",
                format_size(self.limits.result_bytes)
            )
        })
    }
}

pub fn create_host_object<'s>(scope: &mut PinScope<'s, '_>) -> Returned<'s> {
    let host = v8::Object::new(scope).into();
    macro_rules! define_functions {
        ($($name:literal: $function:path,)*) => {$({
            fn callback<'s>(scope: &mut PinScope<'s, '_>, arguments: Arguments<'s>, mut value: v8::ReturnValue) {
                if let Some(returned) = $function(scope, &arguments) {
                    value.set(returned);
                }
            }
            let function = v8::Function::new(scope, callback)?;
            define_property(scope, host, $name, function.into())?;
        })*};
    }
    define_functions! {
        "call": call_synchronously,
        "startCall": start_call,
        "cancelCall": cancel_call,
        "log": write_log,
        "updateProgress": update_progress,
        "completeRun": complete_run,
        "findSizeError": find_size_error,
        "findHint": find_hint,
        "formatLocation": format_location,
        "formatTimestamp": format_timestamp,
        "parseJson": parse_json,
        "sha256": compute_sha256,
        "hmacSha256": compute_hmac_sha256,
    }
    let max_log_lines = v8::Number::new(scope, HostState::get(scope).limits.log_lines as f64);
    define_property(scope, host, "maxLogLines", max_log_lines.into())?;
    Some(host)
}

fn read_run_key(scope: &PinScope, arguments: &Arguments) -> Option<RunKey> {
    arguments.get(0).uint32_value(scope).map(RunKey)
}

/// Decodes a call from its JSON, and checks its size. `body` is that of a `Call::Fetch`, or `undefined`.
fn read_call(scope: &PinScope, encoded: Local<Value>, body: Local<Value>) -> Option<(CallId, Call)> {
    let (state, encoded) = (HostState::get(scope), encoded.to_string(scope)?);
    let body_length = body.try_cast::<v8::ArrayBufferView>().map_or(0, |view| view.byte_length());
    let length = encoded.utf8_length(scope) + body_length;
    if length as u64 >= state.limits.get_max_event_bytes() {
        let limit = format_size(state.limits.get_max_event_bytes());
        return throw_error(
            scope,
            &format!("one call can carry {limit}, and this one has {length} bytes; split it up"),
        );
    }
    let mut call = match serde_json::from_str(&json::replace_lone_surrogates(encoded.to_rust_string_lossy(scope))) {
        Ok(call) => make_storable(call),
        Err(error) => return throw_error(scope, &format!("invalid arguments: {error}")),
    };
    match &mut call {
        Call::Fetch(request) if !body.is_undefined() => request.body = Some(read_bytes(scope, body)?),
        Call::Save { state: checkpoint } => {
            if let Some(error) = state.find_size_error("checkpoint", checkpoint.len()) {
                return throw_error(scope, &error);
            }
        }
        _ => {}
    }
    state.has_called.set(true);
    Some((CallId(NEXT_CALL_ID.fetch_add(1, Ordering::Relaxed)), call))
}

/// Replaces the characters that PostgreSQL cannot store. A statement's arguments are the user's data, and stay as given.
fn make_storable(call: Call) -> Call {
    match call {
        Call::Submit { job, params, options } => {
            Call::Submit { job, params: json::make_storable(params), options: json::make_storable(options) }
        }
        Call::Audit { message, data } => {
            Call::Audit { message: message.replace('\0', "\u{fffd}"), data: data.map(json::make_storable) }
        }
        Call::Save { state } => Call::Save { state: json::make_storable(state) },
        Call::Emit { rows } => Call::Emit { rows: json::make_storable(rows) },
        Call::MapItems { items } => Call::MapItems { items: json::make_storable(items) },
        other => other,
    }
}

pub fn convert_answer<'s>(scope: &mut PinScope<'s, '_>, answer: Answer) -> Returned<'s> {
    match answer {
        Answer::Nothing => create_undefined(scope),
        Answer::Json(answer) => json::parse(scope, &answer),
        Answer::Source(source) => compiler::compile_required_script(scope, &source).map_or_else(
            |error| {
                // The location is in the message, because the stack has only the call of `require`.
                let message = format!("{} at {}:{}:{}", error.message, source.name, error.line, error.column);
                scope.throw_exception(v8::Exception::syntax_error(scope, v8::String::new(scope, &message)?));
                None
            },
            |function| Some(function.into()),
        ),
        Answer::Response(mut response) => {
            let body = create_uint8_array(scope, std::mem::take(&mut response.body))?;
            let object = json::parse(scope, &serde_json::to_string(&response).expect("a response is serializable"))?;
            define_property(scope, object, "body", body)?;
            Some(object)
        }
    }
}

fn call_synchronously<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let (call_id, call) = read_call(scope, arguments.get(0), arguments.get(1))?;
    let ipc = HostState::get(scope).ipc;
    ipc.send_now(RunKey::default(), Event::Call(call_id, call));
    match ipc.receive_blocking(|request| matches!(request, Request::Reply(id, _) if *id == call_id)) {
        Request::Reply(_, Ok(answer)) => convert_answer(scope, answer),
        Request::Reply(_, Err(error)) => {
            let exception = v8::Exception::error(scope, v8::String::new(scope, &error.message)?);
            if let Some(code) = &error.code {
                define_property(scope, exception, "code", create_string(scope, code)?)?;
            }
            scope.throw_exception(exception);
            None
        }
        _ => unreachable!("the predicate accepts only a reply"),
    }
}

fn start_call<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let (call_id, call) = read_call(scope, arguments.get(1), arguments.get(2))?;
    HostState::get(scope).ipc.send(read_run_key(scope, arguments)?, Event::Call(call_id, call));
    Some(create_integer(scope, call_id.0))
}

fn cancel_call<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let call_id = CallId(arguments.get(1).uint32_value(scope)?);
    HostState::get(scope).ipc.send(read_run_key(scope, arguments)?, Event::CancelCall(call_id));
    create_undefined(scope)
}

fn write_log<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    const LEVELS: [Level; 5] = [Level::Trace, Level::Debug, Level::Info, Level::Warn, Level::Error];
    let level = *LEVELS.get(arguments.get(1).uint32_value(scope)? as usize)?;
    let event = Event::Log { level, message: read_message(scope, arguments.get(2))? };
    HostState::get(scope).ipc.send(read_run_key(scope, arguments)?, event);
    create_undefined(scope)
}

fn update_progress<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let percent = arguments.get(1).try_cast::<v8::Number>().ok().map(|percent| percent.value());
    let message = read_message(scope, arguments.get(2));
    HostState::get(scope).ipc.update_progress(read_run_key(scope, arguments)?, percent, message);
    create_undefined(scope)
}

fn complete_run<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let (state, run_key) = (HostState::get(scope), read_run_key(scope, arguments)?);
    let encoded = arguments.get(2).try_cast::<v8::String>().ok();
    let encoded = encoded.map(|encoded| json::make_storable(encoded.to_rust_string_lossy(scope)));
    let outcome = match read_string(scope, arguments.get(1))?.as_str() {
        "succeeded" => Outcome::Succeeded(encoded),
        "resume" => Outcome::Resume(encoded.unwrap_or_default()),
        "map" => serde_json::from_str(&encoded.unwrap_or_default()).map_or_else(
            |error| Outcome::Failed { error: format!("invalid options for job.map: {error}"), result: None },
            Outcome::Map,
        ),
        _ => Outcome::Failed { error: read_message(scope, arguments.get(3)).unwrap_or_default(), result: encoded },
    };
    if let dropped_line_count @ 1.. = arguments.get(4).integer_value(scope)? {
        state.ipc.send(run_key, Event::LogsDropped(dropped_line_count as u64));
    }
    state.ended_runs.borrow_mut().push((run_key, outcome));
    create_undefined(scope)
}

fn find_size_error<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let byte_count = arguments.get(1).to_string(scope)?.utf8_length(scope);
    let error = HostState::get(scope).find_size_error(&read_string(scope, arguments.get(0))?, byte_count);
    create_optional_string(scope, error.as_deref())
}

fn find_hint<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let (state, description) = (HostState::get(scope), read_message(scope, arguments.get(0))?);
    let is_out_of_memory = description.starts_with("RangeError")
        && ["allocation failed", "not allocate"].iter().any(|text| description.contains(text));
    if is_out_of_memory && state.is_module.get() {
        // Another run may hold the memory, so the daemon must find the cause as it does for a full heap.
        IpcChannel::exit(OUT_OF_MEMORY);
    }
    let hint = if is_out_of_memory { Some(state.limits.format_memory_error()) } else { hints::find_hint(&description) };
    create_optional_string(scope, hint.as_deref())
}

fn format_location<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let (line, column) = (arguments.get(1).uint32_value(scope)?, arguments.get(2).uint32_value(scope)?);
    create_string(scope, &compiler::format_location(scope, &read_string(scope, arguments.get(0))?, line, column))
}

fn format_timestamp<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let time = DateTime::from_timestamp_micros(arguments.get(0).try_cast::<v8::BigInt>().ok()?.i64_value().0)?;
    create_string(scope, &time.to_rfc3339_opts(SecondsFormat::Micros, true))
}

fn parse_json<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    json::parse(scope, &read_string(scope, arguments.get(0))?)
}

fn compute_sha256<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    create_uint8_array(scope, Sha256::digest(read_bytes(scope, arguments.get(0))?).to_vec())
}

fn compute_hmac_sha256<'s>(scope: &mut PinScope<'s, '_>, arguments: &Arguments<'s>) -> Returned<'s> {
    let (key, data) = (read_bytes(scope, arguments.get(0))?, read_bytes(scope, arguments.get(1))?);
    let mac = Hmac::<Sha256>::new_from_slice(&key).expect("HMAC takes a key of any length");
    create_uint8_array(scope, mac.chain_update(data).finalize().into_bytes().to_vec())
}
