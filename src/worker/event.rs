//! The messages that the worker service's other tasks send to the dispatcher.

use std::collections::HashMap;

use crate::domain::ids::LaneId;
use crate::domain::notification::QueueCursor;
use crate::executor::BatchTiming;

pub(super) enum DispatcherEvent {
    /// The poller found ready runs at these cursors.
    QueuePolled(Vec<QueueCursor>),
    /// The batch needs no worker slot any more. The runs of an ES module may still be executing.
    SlotReleased {
        batch_id: u64,
        timing: BatchTiming,
    },
    BatchFinished {
        batch_id: u64,
    },
    /// A claim in these lanes may succeed again: a completion has freed a slot, or the retry delay after a lock is over.
    LanesUnblocked(Vec<LaneId>),
    /// For each lane, the number of completions that wait for another transaction's lock.
    LockedCompletionCounts(HashMap<LaneId, usize>),
}
