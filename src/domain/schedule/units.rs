//! Time units, in seconds.

pub(super) const SECONDS_PER_HOUR: i64 = 3_600;
pub(super) const SECONDS_PER_DAY: i64 = 24 * SECONDS_PER_HOUR;
