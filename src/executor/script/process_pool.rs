//! The pool of processes for classic scripts, from which ES modules also take new ones. Each process serves one role, and the pool keeps at most one idle process per worker.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;

use super::process::{Process, ProcessExited};
use crate::executor::resources::ExecutorLimits;

pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The most recently used process is kept longer, so that a job that runs every few minutes finds a warm process.
pub(super) const LAST_PROCESS_IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// How long `acquire` waits for a busy process before spawning one, which costs far more than a short batch.
const SPAWN_DELAY: Duration = Duration::from_millis(5);
/// The approximate startup time of a process. Spawns are limited to one per core at a time, so that a burst of short
/// runs shares the first few processes.
const STARTUP_DURATION: Duration = Duration::from_millis(60);

struct IdleProcess {
    role: Arc<str>,
    /// The source that the process executed last, and so has compiled.
    source_id: i64,
    process: Process,
    idle_since: Instant,
}

pub struct ProcessPool {
    executable_path: PathBuf,
    pub(crate) limits: ExecutorLimits,
    pub(super) max_idle_count: usize,
    /// Ordered from least to most recently used.
    idle_processes: Mutex<Vec<IdleProcess>>,
    process_released: Notify,
    /// The time of the latest release, if its batch was CPU-bound, meaning that it made no calls.
    cpu_bound_release_at: Mutex<Option<Instant>>,
    spawn_permits: Arc<Semaphore>,
}

impl ProcessPool {
    pub fn new(executable_path: PathBuf, limits: ExecutorLimits, worker_count: usize) -> ProcessPool {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        ProcessPool {
            executable_path,
            limits,
            max_idle_count: worker_count,
            idle_processes: Mutex::default(),
            process_released: Notify::new(),
            cpu_bound_release_at: Mutex::default(),
            spawn_permits: Arc::new(Semaphore::new(core_count)),
        }
    }

    fn lock_idle_processes(&self) -> MutexGuard<'_, Vec<IdleProcess>> {
        self.idle_processes.lock().expect("no panic under this lock")
    }

    fn lock_cpu_bound_release_at(&self) -> MutexGuard<'_, Option<Instant>> {
        self.cpu_bound_release_at.lock().expect("no panic under this lock")
    }

    fn is_cpu_bound(&self) -> bool {
        self.lock_cpu_bound_release_at().is_some_and(|released_at| released_at.elapsed() < 2 * STARTUP_DURATION)
    }

    /// Returns an idle or new process for `role`, preferring one that has compiled `source_id`.
    pub(super) async fn acquire(&self, role: &str, source_id: i64) -> Result<Process, ProcessExited> {
        let mut pending_permit = std::pin::pin!(async {
            let started_at = Instant::now();
            sleep(SPAWN_DELAY).await;
            let permit = self.spawn_permits.clone().acquire_owned().await;
            // More processes would not speed up CPU-bound batches, as they would share the same cores.
            while started_at.elapsed() < 5 * STARTUP_DURATION && self.is_cpu_bound() {
                sleep(SPAWN_DELAY).await;
            }
            permit
        });
        loop {
            let process_released = self.process_released.notified();
            if let Some(process) = self.take_idle_process(role, source_id) {
                return Ok(process);
            }
            tokio::select! {
                () = process_released => {}
                permit = &mut pending_permit => {
                    tokio::spawn(async {
                        sleep(STARTUP_DURATION).await;
                        drop(permit);
                    });
                    return Process::spawn(&self.executable_path, self.limits.process).map_err(ProcessExited::from_spawn_error);
                }
            }
        }
    }

    /// Spawns a process for `role`, unless the role has an idle process or the pool is full.
    pub(in crate::executor) fn prewarm(&self, role: &Arc<str>) {
        let mut idle_processes = self.lock_idle_processes();
        if let Some(entry) = idle_processes.iter_mut().rfind(|entry| entry.role == *role) {
            entry.idle_since = Instant::now();
        } else if idle_processes.len() < self.max_idle_count
            && let Ok(process) = Process::spawn(&self.executable_path, self.limits.process)
        {
            idle_processes.push(IdleProcess { role: role.clone(), source_id: 0, process, idle_since: Instant::now() });
        }
    }

    fn take_idle_process(&self, role: &str, source_id: i64) -> Option<Process> {
        let mut idle_processes = self.lock_idle_processes();
        loop {
            let compiled_index =
                idle_processes.iter().rposition(|entry| *entry.role == *role && entry.source_id == source_id);
            let index = compiled_index.or_else(|| idle_processes.iter().rposition(|entry| *entry.role == *role))?;
            let mut process = idle_processes.remove(index).process;
            if !process.has_exited() {
                return Some(process);
            }
        }
    }

    /// Returns `process` to the pool. `has_called` is whether any run of its batch called the daemon.
    pub(super) fn release(&self, role: Arc<str>, source_id: i64, process: Process, has_called: bool) {
        *self.lock_cpu_bound_release_at() = (!has_called).then(Instant::now);
        let mut idle_processes = self.lock_idle_processes();
        idle_processes.push(IdleProcess { role, source_id, process, idle_since: Instant::now() });
        let excess_count = idle_processes.len().saturating_sub(self.max_idle_count);
        idle_processes.drain(..excess_count);
        self.process_released.notify_waiters();
    }

    pub(in crate::executor) fn close_idle_processes(&self) {
        let mut idle_processes = self.lock_idle_processes();
        let most_recent = idle_processes.pop().filter(|entry| entry.idle_since.elapsed() < LAST_PROCESS_IDLE_TIMEOUT);
        idle_processes.retain(|entry| entry.idle_since.elapsed() < IDLE_TIMEOUT);
        idle_processes.extend(most_recent);
    }
}
