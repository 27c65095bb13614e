//! The error type for intervals and time zones.

pub(super) const NEVER_FIRES_MESSAGE: &str = "the schedule can never fire: no selected month has the selected day; \
    change the day-of-month, day-of-week or month field";

/// An invalid interval or time zone. The message states the problem and suggests a correction.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ScheduleError(pub(super) String);

impl ScheduleError {
    /// Returns whether the expression is well formed, but selects only dates that do not exist.
    pub fn never_fires(&self) -> bool {
        self.0.ends_with(NEVER_FIRES_MESSAGE)
    }
}
