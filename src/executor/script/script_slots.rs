//! Script slots: the limit on the runs of ES modules that a node executes at a time (`--script-concurrency`).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

pub struct ScriptSlotPool {
    limit: usize,
    used_count: AtomicUsize,
    slot_released: Notify,
}

/// A number of slots, which are released on drop.
pub(super) struct ScriptSlots {
    pool: Arc<ScriptSlotPool>,
    count: usize,
}

impl ScriptSlotPool {
    pub fn new(limit: usize) -> Arc<ScriptSlotPool> {
        Arc::new(ScriptSlotPool { limit, used_count: AtomicUsize::new(0), slot_released: Notify::new() })
    }

    /// Ticks may use an additional quarter of the limit, so that other runs cannot delay a tick.
    pub fn count_free_slots(&self, is_tick: bool) -> usize {
        let limit = self.limit + if is_tick { self.limit.div_ceil(4) } else { 0 };
        limit.saturating_sub(self.used_count.load(Ordering::Relaxed))
    }

    /// Waits until a slot is released. Releases count from the call, not from the first poll.
    pub fn wait_for_release(&self) -> impl Future<Output = ()> {
        self.slot_released.notified()
    }

    /// Waits for a free slot, and returns up to `max_count`. With `is_unlimited`, returns `max_count` at once.
    pub(super) async fn acquire(self: &Arc<Self>, max_count: usize, is_tick: bool, is_unlimited: bool) -> ScriptSlots {
        loop {
            let slot_released = self.wait_for_release();
            let count = if is_unlimited { max_count } else { self.count_free_slots(is_tick).min(max_count) };
            if count > 0 || max_count == 0 {
                self.used_count.fetch_add(count, Ordering::Relaxed);
                return ScriptSlots { pool: self.clone(), count };
            }
            slot_released.await;
        }
    }
}

impl ScriptSlots {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn take_one(&mut self) -> ScriptSlots {
        self.count -= 1;
        ScriptSlots { pool: self.pool.clone(), count: 1 }
    }
}

impl Drop for ScriptSlots {
    fn drop(&mut self) {
        if self.count > 0 {
            self.pool.used_count.fetch_sub(self.count, Ordering::Relaxed);
            self.pool.slot_released.notify_waiters();
        }
    }
}
