//! Worker slots: how many a node has, and which kind a batch occupies.

/// The kind of worker slot that a batch occupies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkerSlot {
    Regular,
    Tick,
    /// The slot of a script that waits for the batch's run.
    Donated,
}

/// Returns `worker_count` plus the slots that are reserved for ticks, so that other runs cannot delay a tick.
pub fn count_worker_slots(worker_count: usize) -> usize {
    worker_count + worker_count.div_ceil(4)
}
