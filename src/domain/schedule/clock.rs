//! [`TickClock`]: converts wall-clock times to instants across UTC offset transitions. Both are seconds since 1970.
//!
//! The conversion relies on two properties of the tz database since 1970: transitions are more than a day apart, and
//! none changes the offset by more than a day.

use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::{GapInfo, Tz};

use super::pattern::Pattern;
use super::units::SECONDS_PER_DAY;

#[derive(Debug, Clone, Copy)]
pub(super) enum TickClock {
    /// Ticks whenever the wall clock shows a matching time: never in a gap, and twice in a repeated hour.
    EveryOccurrence(Tz),
    /// Ticks when the wall clock first reaches or passes a matching time. All times in one gap produce one tick.
    FirstOccurrence(Tz),
}

impl TickClock {
    /// Returns the first tick at or after `from`.
    pub fn find_first_tick(self, pattern: &Pattern, mut from: i64) -> Option<i64> {
        match self {
            TickClock::EveryOccurrence(zone) => loop {
                let offset = get_utc_offset(zone, from);
                let tick = pattern.find_first_time(from + offset).map(|time| time - offset);
                let search_end = tick.unwrap_or(i64::MAX).min(from + SECONDS_PER_DAY);
                from = match find_transition(zone, from, search_end) {
                    Some(transition) => transition,
                    None if tick? == search_end => return tick,
                    // No earlier wall-clock time matches, so only a transition close to `tick` can affect the result.
                    None => search_end.max(tick? - 2 * SECONDS_PER_DAY),
                };
            },
            TickClock::FirstOccurrence(zone) => {
                let time = pattern.find_first_time(get_max_wall_time(zone, from - 1) + 1)?;
                let time = DateTime::from_timestamp(time, 0)?.naive_utc();
                let tick = zone.from_local_datetime(&time).earliest().or_else(|| GapInfo::new(&time, &zone)?.end)?;
                Some(tick.timestamp())
            }
        }
    }

    /// Returns the number of ticks in `from..=until`.
    pub fn count_ticks(self, pattern: &Pattern, from: i64, until: i64) -> u64 {
        match self {
            _ if from > until => 0,
            TickClock::EveryOccurrence(zone) => {
                let (mut tick_count, mut start) = (0, from);
                for end in list_transitions(zone, from, until).chain([until + 1]) {
                    tick_count += pattern.count_times(to_wall_time(zone, start), to_wall_time(zone, end - 1));
                    start = end;
                }
                tick_count
            }
            TickClock::FirstOccurrence(zone) => {
                let time_count =
                    pattern.count_times(get_max_wall_time(zone, from - 1) + 1, get_max_wall_time(zone, until));
                let merged_counts = list_transitions(zone, from - 1, until).map(|transition| {
                    pattern
                        .count_times(to_wall_time(zone, transition - 1) + 1, to_wall_time(zone, transition))
                        .saturating_sub(1)
                });
                time_count - merged_counts.sum::<u64>()
            }
        }
    }
}

fn get_utc_offset(zone: Tz, instant: i64) -> i64 {
    let instant = DateTime::from_timestamp(instant, 0).expect("Schedule keeps instants between 1970 and 2100");
    zone.offset_from_utc_datetime(&instant.naive_utc()).fix().local_minus_utc().into()
}

/// Returns the wall-clock time at `instant`.
fn to_wall_time(zone: Tz, instant: i64) -> i64 {
    instant + get_utc_offset(zone, instant)
}

/// Returns the maximum wall-clock time up to `instant`, which is constant during a repeated hour.
fn get_max_wall_time(zone: Tz, instant: i64) -> i64 {
    let wall_time = to_wall_time(zone, instant);
    find_transition(zone, instant - SECONDS_PER_DAY, instant)
        .map_or(wall_time, |transition| wall_time.max(to_wall_time(zone, transition - 1)))
}

/// Yields the instants after `after`, up to `until`, at which a new offset starts.
fn list_transitions(zone: Tz, after: i64, until: i64) -> impl Iterator<Item = i64> {
    (after..until)
        .step_by(SECONDS_PER_DAY as usize)
        .filter_map(move |start| find_transition(zone, start, until.min(start + SECONDS_PER_DAY)))
}

/// Finds a transition in a range of at most one day by bisection, since `chrono-tz` does not expose its transitions.
fn find_transition(zone: Tz, mut after: i64, mut until: i64) -> Option<i64> {
    let initial_offset = get_utc_offset(zone, after);
    if get_utc_offset(zone, until) == initial_offset {
        return None;
    }
    while until - after > 1 {
        let middle = after.midpoint(until);
        if get_utc_offset(zone, middle) == initial_offset {
            after = middle;
        } else {
            until = middle;
        }
    }
    Some(until)
}
