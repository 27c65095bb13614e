//! The notifications that `sql/internal/queue/notifications.sql` sends. A notification only ever causes a poll.

use super::ids::{LaneId, Rank};

/// A lower bound on the ids of the ready runs that have one rank and one lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueueCursor {
    pub rank: Rank,
    pub lane: LaneId,
    pub from_id: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notification {
    RunsReady(QueueCursor),
    /// A deferred run is due soon.
    RunDue,
    /// A running run has been canceled, or a lane closed.
    RunCanceled,
    /// Some lane may have been unblocked.
    LaneUnblocked,
    /// A job or the pause has changed.
    JobsChanged,
    /// The next tick of some schedule has changed.
    TicksChanged,
    /// A text resource refers to a file by URL.
    UrlResourceChanged,
    /// A script has a new version, whose syntax is unchecked.
    ScriptStored,
    /// A subscription has started or ended, or caches need to be reconciled.
    PipelinesChanged,
    /// A change of an observed table is pending in `_event`.
    TableChanged,
}

impl Notification {
    pub fn parse(payload: &str) -> Option<Notification> {
        Some(match payload {
            "due" => Notification::RunDue,
            "stop" => Notification::RunCanceled,
            "survey" => Notification::LaneUnblocked,
            "changed" => Notification::JobsChanged,
            "ticks" => Notification::TicksChanged,
            "url" => Notification::UrlResourceChanged,
            "script" => Notification::ScriptStored,
            "pipelines" => Notification::PipelinesChanged,
            "events" => Notification::TableChanged,
            _ => {
                let mut numbers = payload.strip_prefix("ready ")?.split(' ');
                let mut parse_next = || numbers.next()?.parse().ok();
                Notification::RunsReady(QueueCursor {
                    rank: Rank(parse_next()?),
                    lane: LaneId(parse_next()?),
                    from_id: parse_next()?,
                })
            }
        })
    }
}
