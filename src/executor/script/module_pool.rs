//! The processes of ES modules, and the limits on what their runs share.
//!
//! When a process with several runs exits, the cause is unknown. Each of those runs may then share a process with only
//! a quarter as many others, which repeats until the run at fault fails alone.

use std::num::NonZeroUsize;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use lru::LruCache;
use tokio::sync::{Notify, Semaphore, mpsc};

use super::process_pool::{IDLE_TIMEOUT, LAST_PROCESS_IDLE_TIMEOUT};
use super::shared_process::SharedProcess;
use crate::domain::ids::RunId;
use crate::script_runtime::protocol::Request;

const SUSPECT_GROUP_COUNT: usize = 4;
const SUSPECT_CACHE_CAPACITY: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
/// How long a batch waits for a busy process of its job before it starts another, while the job has fewer processes
/// than the machine has cores.
const SPAWN_DELAY: Duration = Duration::from_millis(100);
/// The same for further processes, which help only if runs block for long.
const EXTRA_SPAWN_DELAY: Duration = Duration::from_secs(1);

/// Runs share a process only if they have the same key.
#[derive(Clone, PartialEq)]
pub(super) struct ProcessKey {
    pub role: Arc<str>,
    pub job_name: Option<String>,
    pub source_ids: Vec<i64>,
    /// The maximum number of runs in the process at a time.
    pub capacity: usize,
}

struct PoolEntry {
    key: ProcessKey,
    process: Arc<SharedProcess>,
    connection_limit: ConnectionLimit,
    created_at: Instant,
}

/// Limits the connections of modules' runs, whose number could otherwise leave none for other jobs.
#[derive(Clone)]
pub(super) struct ConnectionLimit {
    pub job_permits: Arc<Semaphore>,
    pub node_permits: Arc<Semaphore>,
}

pub(super) struct ModulePool {
    entries: Mutex<Vec<PoolEntry>>,
    availability_changed: Arc<Notify>,
    /// The capacity of the processes in which each suspected run may execute.
    suspects: Mutex<LruCache<RunId, usize>>,
    worker_count: usize,
    core_count: usize,
    max_connections: usize,
    node_connection_permits: Arc<Semaphore>,
}

/// The exclusive right to start runs in a process, which ends on drop.
pub(super) struct Reservation {
    process: Arc<SharedProcess>,
    pub connection_limit: ConnectionLimit,
    /// Set for a new process. The holder must load the module and pass this to `SharedProcess::attach`.
    pub request_receiver: Option<mpsc::UnboundedReceiver<Request>>,
}

impl Deref for Reservation {
    type Target = Arc<SharedProcess>;

    fn deref(&self) -> &Arc<SharedProcess> {
        &self.process
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.process.set_reserved(false);
    }
}

impl ModulePool {
    pub fn new(worker_count: usize, max_connections: usize) -> ModulePool {
        ModulePool {
            entries: Mutex::default(),
            availability_changed: Arc::default(),
            suspects: Mutex::new(LruCache::sparse(SUSPECT_CACHE_CAPACITY)),
            worker_count,
            core_count: std::thread::available_parallelism().map_or(1, usize::from),
            max_connections,
            node_connection_permits: Arc::new(Semaphore::new((max_connections * 3 / 4).max(1))),
        }
    }

    fn lock_entries(&self) -> MutexGuard<'_, Vec<PoolEntry>> {
        self.entries.lock().expect("no panic under this lock")
    }

    fn lock_suspects(&self) -> MutexGuard<'_, LruCache<RunId, usize>> {
        self.suspects.lock().expect("no panic under this lock")
    }

    /// Records that `run_id` was among `run_count` runs when their process exited.
    pub fn add_suspect(&self, run_id: RunId, run_count: usize) {
        self.lock_suspects().put(run_id, run_count.div_ceil(SUSPECT_GROUP_COUNT));
    }

    pub fn get_capacity(&self, run_id: RunId) -> usize {
        self.lock_suspects().peek(&run_id).copied().unwrap_or(usize::MAX)
    }

    /// Returns whether runs of `key` would add to more busy processes than there are workers. Such runs keep their
    /// worker slot, which bounds the number of processes.
    pub fn is_over_process_limit(&self, key: &ProcessKey) -> bool {
        let entries = self.lock_entries();
        let busy_entries = entries.iter().filter(|entry| entry.process.get_status().idle_since.is_none());
        // Only the oldest `worker_count` busy processes execute runs that hold no worker slot.
        let busy_keys: Vec<&ProcessKey> = busy_entries.take(self.worker_count).map(|entry| &entry.key).collect();
        busy_keys.len() == self.worker_count && !busy_keys.contains(&key)
    }

    /// Reserves a process for `key` that has room for a run, or else a placeholder for a new one.
    pub async fn reserve(&self, key: &ProcessKey) -> Reservation {
        let started_at = Instant::now();
        loop {
            let availability_changed = self.availability_changed.notified();
            match self.try_reserve(key, started_at) {
                Ok(reservation) => return reservation,
                Err(spawn_at) => drop(tokio::time::timeout_at(spawn_at.into(), availability_changed).await),
            }
        }
    }

    /// The error is the time at which a new process may be started.
    fn try_reserve(&self, key: &ProcessKey, waiting_since: Instant) -> Result<Reservation, Instant> {
        let mut entries = self.lock_entries();
        entries.retain(|entry| !entry.process.get_status().has_exited);
        let (mut busy_count, mut delay_start) = (0, waiting_since);
        for entry in entries.iter().filter(|entry| entry.key == *key) {
            let status = entry.process.get_status();
            if status.run_count >= key.capacity {
                continue;
            } else if status.is_available {
                entry.process.set_reserved(true);
                let (process, connection_limit) = (entry.process.clone(), entry.connection_limit.clone());
                return Ok(Reservation { process, connection_limit, request_receiver: None });
            }
            busy_count += 1;
            delay_start = delay_start.max(if status.is_loading { Instant::now() } else { entry.created_at });
        }
        let spawn_at = delay_start + if busy_count < self.core_count { SPAWN_DELAY } else { EXTRA_SPAWN_DELAY };
        if busy_count > 0 && key.capacity > 1 && Instant::now() < spawn_at {
            return Err(spawn_at);
        }

        let same_job =
            entries.iter().find(|entry| (&entry.key.role, &entry.key.job_name) == (&key.role, &key.job_name));
        let connection_limit =
            same_job.map(|entry| entry.connection_limit.clone()).unwrap_or_else(|| ConnectionLimit {
                job_permits: Arc::new(Semaphore::new((self.max_connections / 2).max(1))),
                node_permits: self.node_connection_permits.clone(),
            });
        let (process, request_receiver) = SharedProcess::new(self.availability_changed.clone());
        let (process, created_at) = (Arc::new(process), Instant::now());
        let limit = connection_limit.clone();
        entries.push(PoolEntry { key: key.clone(), process: process.clone(), connection_limit: limit, created_at });
        drop(entries);
        self.close_idle_processes();
        Ok(Reservation { process, connection_limit, request_receiver: Some(request_receiver) })
    }

    /// Keeps at most one idle process per worker. A job's most recently used process has the longer timeout.
    pub fn close_idle_processes(&self) {
        let mut entries = self.lock_entries();
        let mut idle_entries: Vec<(Instant, usize)> = entries
            .iter()
            .enumerate()
            .filter_map(|(index, entry)| Some((entry.process.get_status().idle_since?, index)))
            .collect();
        idle_entries.sort_unstable_by(|a, b| b.cmp(a));
        let (mut kept_keys, mut closed_indexes) = (Vec::<&ProcessKey>::new(), Vec::new());
        for (idle_since, index) in idle_entries {
            let key = &entries[index].key;
            let is_extra = kept_keys.iter().any(|kept| (&kept.role, &kept.job_name) == (&key.role, &key.job_name));
            let idle_timeout = if is_extra { IDLE_TIMEOUT } else { LAST_PROCESS_IDLE_TIMEOUT };
            if kept_keys.len() < self.worker_count && idle_since.elapsed() < idle_timeout {
                kept_keys.push(key);
            } else {
                closed_indexes.push(index);
            }
        }
        let mut indexes = 0..;
        entries.retain(|entry| {
            !closed_indexes.contains(&indexes.next().unwrap_or_default()) && !entry.process.get_status().has_exited
        });
    }
}
