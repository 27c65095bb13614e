//! The inside of a script process, which executes the daemon's batches on deno_core.
//!
//! `ipc` communicates with the daemon, and an `engine` is one V8 isolate. A process executes `classic` scripts one run at
//! a time, until the daemon dedicates it to one job's ES `modules`. The API that scripts see is the JavaScript under
//! `js/`, which is in the startup snapshot and calls the native functions of `bindings`.

mod bindings;
mod classic;
mod compiler;
mod engine;
mod extensions;
mod hints;
mod hooks;
mod ipc;
mod json;
pub mod limits;
mod memory;
mod module_loader;
mod modules;
pub mod protocol;
mod typescript;
mod values;

use std::convert::Infallible;
use std::io;

use self::classic::ClassicExecutor;
use self::ipc::IpcChannel;
use self::limits::Limits;
use self::protocol::{Event, Request, RunKey};

/// The semi-space is small because a node has many processes. WebAssembly compiles synchronously, so that no
/// compilation outlives its run.
const V8_FLAGS: &str = "--single-threaded --max-semi-space-size=2 --no-wasm-async-compilation";
/// The threads for `crypto.subtle`. Their stacks count against the memory limit.
const MAX_BLOCKING_THREADS: usize = 2;

/// Serves the daemon on standard input, and exits the process when the daemon closes the socket.
pub fn serve(limits: Limits) -> io::Result<Infallible> {
    v8::V8::set_flags_from_string(V8_FLAGS);
    // This must precede all other threads, which would otherwise lack V8's memory protection keys.
    deno_core::JsRuntime::init_platform(None);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(MAX_BLOCKING_THREADS).build()?.block_on(handle_requests(limits))
}

async fn handle_requests(limits: Limits) -> io::Result<Infallible> {
    let ipc = IpcChannel::open()?;
    let mut executor = ClassicExecutor::new(ipc, limits);
    memory::limit_process(limits.memory_bytes)?;
    // A process that starts with no request was prewarmed, so its first run should not wait for the context.
    if !ipc.has_request() {
        executor.prepare_context();
    }
    loop {
        match ipc.receive_blocking(|_| true) {
            Request::Batch(batch) => executor.execute_batch(batch).await,
            Request::Analyze(source) => {
                let analysis = executor.analyze(&source);
                ipc.send_now(RunKey::default(), Event::Analyzed(analysis));
            }
            Request::LoadModules(modules) => return Ok(modules::serve(executor.into_unused_engine(), modules).await),
            // The reply to a call that was canceled, or whose run has ended.
            Request::Reply(..) => {}
            request => return Err(io::Error::other(format!("protocol violation: received {request:?} while idle"))),
        }
    }
}
