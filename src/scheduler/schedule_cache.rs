//! Caches parsed schedules, so that an interval is parsed once however many jobs have it.

use std::num::NonZeroUsize;

use lru::LruCache;

use crate::domain::schedule::{Schedule, ScheduleError};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(1_000).unwrap();

/// Parse results by interval and time zone.
pub(super) struct ScheduleCache(LruCache<(String, String), Result<Schedule, ScheduleError>>);

impl Default for ScheduleCache {
    fn default() -> ScheduleCache {
        ScheduleCache(LruCache::new(CAPACITY))
    }
}

impl ScheduleCache {
    pub fn get_or_parse(&mut self, interval: &str, timezone: &str) -> Result<Schedule, ScheduleError> {
        self.0.get_or_insert((interval.to_owned(), timezone.to_owned()), || Schedule::parse(interval, timezone)).clone()
    }
}
