//! Fuzzing of the interval parser and the pg_cron schedule translator.

use chrono::{DateTime, Utc};
use pgjobd::client::pg_cron::schedule::{Translation, translate_schedule};
use pgjobd::domain::schedule::Schedule;

use super::fuzz_parser;

#[rustfmt::skip]
const DICTIONARY: &[&str] = &[
    "*", "?", "/", "-", ",", "#", "L", "W", "LW", "L-", "$", "@", " ", " *", "*/", "0", "1", "2", "5", "6", "7", "12", "23", "29",
    "31", "59", "60", "1970", "2099", "2100", "sun", "FRI", "sat", "feb", "DEC", "second", "days",
];

#[test]
fn accepted_interval_has_increasing_countable_ticks() {
    let corpus = [
        "every minute",
        "every 90 seconds",
        "every 6 hours",
        "every 3 days",
        "cron:15 */5 * * * ?",
        "cron:0 30 2 ? * FRI-MON",
        "cron:0 0 22-2 L-3 * ? 2027-2031",
        "cron:0 0/20 1,2,3 15W JAN-NOV/2 ?",
        "cron:0 0 7 LW * ?",
        "cron:0 0 7 ? 2 6#5",
        "cron:0 0 0 ? * 2L",
        "cron:*/10 2 1-7 * 0,6",
        "cron:0 3 $ * *",
        "cron:@weekly",
    ];
    // Each start time is two seconds before a DST transition in its zone.
    let starts = [("Europe/Berlin", "2027-10-31T00:59:58Z"), ("Australia/Lord_Howe", "2027-10-02T15:29:58Z")];
    fuzz_parser(&corpus, DICTIONARY, |interval| {
        let (zone, start) = starts[interval.len() % starts.len()];
        let start: DateTime<Utc> = start.parse().unwrap();
        let reformatted_schedule = Schedule::parse(&format!(" {}\r\n", interval.to_ascii_lowercase()), zone);
        let Ok(schedule) = Schedule::parse(interval, zone) else {
            assert!(reformatted_schedule.is_err());
            return false;
        };
        let ticks: Vec<_> =
            std::iter::successors(schedule.find_next_tick(start), |tick| schedule.find_next_tick(*tick))
                .take(4)
                .collect();
        assert_eq!(reformatted_schedule.unwrap().find_next_tick(start).as_ref(), ticks.first());
        if let (Some(first_tick), Some(last_tick)) = (ticks.first(), ticks.last()) {
            assert!(start < *first_tick && ticks.is_sorted_by(|a, b| a < b));
            assert_eq!(schedule.list_ticks_between(*first_tick, *last_tick, 10), (ticks.len() as u64, ticks.clone()));
        }
        true
    });
}

#[test]
fn translated_pg_cron_schedule_is_valid_interval() {
    let corpus =
        ["* * * * *", "*/5 1-23/2 1,15 jan-jun mon-fri", "0,1,2,3 12 $ * *", "30 3 29 2 0-7", "@daily", "30 seconds"];
    fuzz_parser(&corpus, DICTIONARY, |schedule| {
        let Translation::Interval { interval, .. } = translate_schedule(schedule) else { return false };
        Schedule::parse(&interval, "UTC").unwrap();
        if let Some(fields) = interval.strip_prefix("cron:") {
            assert_eq!(
                translate_schedule(fields),
                Translation::Interval { interval: interval.clone(), ignored: false }
            );
        }
        true
    });
}
