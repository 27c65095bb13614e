//! The limits on the process's memory.
//!
//! V8's heap limit covers JavaScript objects. The kernel's limit on writable memory covers the rest: ArrayBuffers,
//! WebAssembly, and native allocations. Both include an allowance for what the process retains between runs.

use std::ffi::{c_char, c_void};
use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::ipc::IpcChannel;
use super::limits::OUT_OF_MEMORY;

/// The allowance in the heap for the runtime, compiled scripts, and garbage that is not yet worth a collection.
const HEAP_ALLOWANCE_BYTES: u64 = 24 << 20;
/// The allowance outside the heap for sources, the batch, the young generation and the compilers.
const NATIVE_ALLOWANCE_BYTES: u64 = 24 << 20;

/// Returns the parameters of an isolate in which scripts may use `memory_bytes`.
pub fn build_isolate_params(memory_bytes: u64) -> v8::CreateParams {
    v8::CreateParams::default()
        .set_max_old_generation_size_in_bytes(memory_bytes.saturating_add(HEAP_ALLOWANCE_BYTES) as usize)
        .set_initial_old_generation_size_in_bytes(8 << 20)
}

pub fn exit_when_out_of_memory(isolate: &mut v8::Isolate) {
    isolate.add_near_heap_limit_callback(handle_full_heap, std::ptr::null_mut());
    isolate.set_oom_error_handler(handle_failed_allocation);
}

/// Limits the process to its current size plus `memory_bytes` and the allowances. An isolate must already exist.
pub fn limit_process(memory_bytes: u64) -> io::Result<()> {
    let overhead_bytes = HEAP_ALLOWANCE_BYTES + NATIVE_ALLOWANCE_BYTES + read_writable_bytes()?;
    lower_limit(Resource::Data, memory_bytes.saturating_add(overhead_bytes))?;
    // Linux ignores a limit of 0 when it pipes core dumps to a program. A limit of 1 disables both kinds.
    lower_limit(Resource::Core, 1)?;
    // The OOM killer should choose a script process before the daemon or PostgreSQL. A sandbox may forbid this write.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    Ok(())
}

/// The memory in use after the last collection that `release_garbage` requested.
struct LiveBytes(u64);

/// Collects the garbage of earlier runs if it exceeds the allowance, so that it does not count against the next run.
pub fn release_garbage(isolate: &mut v8::Isolate) {
    let live_bytes = isolate.get_slot::<LiveBytes>().map_or(0, |live| live.0);
    if count_used_bytes(isolate) > HEAP_ALLOWANCE_BYTES.max(live_bytes + HEAP_ALLOWANCE_BYTES / 4) {
        isolate.low_memory_notification();
        let live_bytes = LiveBytes(count_used_bytes(isolate));
        isolate.set_slot(live_bytes);
    }
}

fn count_used_bytes(isolate: &mut v8::Isolate) -> u64 {
    let heap = isolate.get_heap_statistics();
    (heap.total_heap_size() + heap.external_memory()) as u64
}

fn lower_limit(resource: Resource, value: u64) -> io::Result<()> {
    let limit = Some(getrlimit(resource).maximum.map_or(value, |maximum| maximum.min(value)));
    Ok(setrlimit(resource, Rlimit { current: limit, maximum: limit })?)
}

/// Returns the size that already counts against `Resource::Data`.
fn read_writable_bytes() -> io::Result<u64> {
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages: Option<u64> = statm.split(' ').nth(5).and_then(|field| field.parse().ok());
    Ok(pages.ok_or_else(|| io::Error::other("/proc/self/statm has no data size"))? * rustix::param::page_size() as u64)
}

extern "C" fn handle_full_heap(_: *mut c_void, _: usize, _: usize) -> usize {
    IpcChannel::exit(OUT_OF_MEMORY)
}

extern "C" fn handle_failed_allocation(_: *const c_char, _: &v8::OomDetails) {
    IpcChannel::exit(OUT_OF_MEMORY)
}
