//! The identifiers of runs, claims and lanes, and the order of runs. Each wraps the `bigint` that `_queue` stores.

use std::fmt;

/// Identifies a run, in `_queue` and in `_history`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(pub i64);

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The random value that a claim stores in its runs. An attempt can write only while its run still has this value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FencingToken(pub i64);

impl fmt::Display for FencingToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Identifies a lane: a job's id, a parent run's negated id for its children, or 0 for one-off sources.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub i64);

impl LaneId {
    /// The lane of all runs that have a one-off source instead of a job.
    pub const ONE_OFF: LaneId = LaneId(0);
    pub const MIN: LaneId = LaneId(i64::MIN);
    pub const MAX: LaneId = LaneId(i64::MAX);

    /// Returns whether this lane contains the children of a map.
    pub fn is_children(self) -> bool {
        self.0 < 0
    }

    /// Returns the job's id, or `None` for a lane of children or of one-off sources.
    pub fn get_job_id(self) -> Option<i64> {
        (self.0 > 0).then_some(self.0)
    }
}

/// The claim order of a run: a lower rank starts first. The lowest bit is set for a tick.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub i64);

impl Rank {
    pub fn is_tick(self) -> bool {
        self.0 & 1 == 1
    }

    /// Returns the rank that follows this one in claim order.
    pub fn next(self) -> Rank {
        Rank(self.0 + 1)
    }
}
