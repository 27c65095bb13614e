//! The set of runs that one role's clients are waiting for.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

use tokio::sync::{Notify, watch};

/// The awaited runs by id. Dropping a run's sender wakes its waiters.
pub(super) type AwaitedRuns = HashMap<i64, watch::Sender<()>>;

#[derive(Default)]
pub(super) struct Waiters {
    /// `None` while no polling task is running.
    runs: Mutex<Option<AwaitedRuns>>,
    pub waiter_added: Notify,
}

impl Waiters {
    pub fn lock_runs(&self) -> MutexGuard<'_, Option<AwaitedRuns>> {
        self.runs.lock().expect("no code panics while holding this mutex")
    }

    /// Returns the ids that still have a waiter. `None` tells the polling task to exit.
    pub fn list_awaited_ids(&self) -> Option<Vec<i64>> {
        let mut runs = self.lock_runs();
        runs.as_mut()?.retain(|_, sender| !sender.is_closed());
        runs.take_if(|runs| runs.is_empty());
        Some(runs.as_ref()?.keys().copied().collect())
    }

    pub fn wake_finished(&self, polled_ids: Vec<i64>, mut unfinished: Vec<i64>) {
        unfinished.sort_unstable();
        if let Some(runs) = self.lock_runs().as_mut() {
            for id in polled_ids.iter().filter(|id| unfinished.binary_search(id).is_err()) {
                runs.remove(id);
            }
        }
    }
}
