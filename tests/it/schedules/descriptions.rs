//! The English descriptions that `Schedule::describe` generates.

use chrono::{Datelike, Timelike};
use pgjobd::domain::schedule::Schedule;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{iterate_ticks, parse_time};

fn describe_interval(interval: &str) -> String {
    Schedule::parse(interval, "UTC").unwrap().describe()
}

#[test]
fn each_interval_form_has_expected_description() {
    for (interval, expected) in [
        ("cron:0 30 9 ? * 1-5", "at 09:30 on Sunday to Thursday"),
        ("cron:30 9 * * 1-5", "at 09:30 on Monday to Friday"),
        ("cron:15 0 6,18 * * ?", "at 06:00:15 and 18:00:15 every day"),
        ("cron:* * * * * ?", "every second"),
        ("cron:*/10 * * * * ?", "every 10th second"),
        ("cron:* 0 3 * * ?", "every second of minute 0 of hour 3"),
        ("cron:15 */5 * * * ?", "at second 15 of every 5th minute"),
        ("cron:* * * * *", "every minute"),
        ("cron:*/7 * * * *", "every 7th minute from 0 to 56 of every hour"),
        ("cron:*/30 * * * *", "at minutes 0 and 30 of every hour"),
        ("cron:*/15 9-17 * * sat,sun", "every 15th minute of hours 9 to 17 on Sunday and Saturday"),
        ("cron:0 22-2 * * *", "at minute 0 of hours 0 to 2, 22 and 23"),
        ("cron:0 */2 * * *", "at minute 0 of every 2nd hour"),
        ("cron:@hourly", "at minute 0 of every hour"),
        ("cron:@yearly", "at 00:00 on day 1 of January"),
        ("cron:0 0 1,15 * *", "at 00:00 on days 1 and 15 of every month"),
        ("cron:0 0 * 6-8 *", "at 00:00 on every day of June to August"),
        ("cron:0 0 * 12 1", "at 00:00 on Monday in December"),
        ("cron:0 0 13 * FRI", "at 00:00 on day 13 of the month and also on Friday"),
        ("cron:0 0 $ 2 0", "at 00:00 on the last day of the month and also on Sunday in February"),
        ("cron:0 0 */2 * 1", "at 00:00 on every 2nd day from 1 to 31 of every month, but only on Monday"),
        ("cron:0 0 $ * */6", "at 00:00 on the last day of every month, but only on Sunday and Saturday"),
        ("cron:0 0 18 LW * ?", "at 18:00 on the last weekday of every month"),
        ("cron:0 0 18 L-2 * ?", "at 18:00 on the 3rd to last day of every month"),
        ("cron:0 0 18 15W * ?", "at 18:00 on the weekday nearest to day 15 of every month"),
        ("cron:0 0 18 ? 3,10 1L", "at 18:00 on the last Sunday of March and October"),
        ("cron:0 0 18 ? * 2#2 2027-2030", "at 18:00 on the 2nd Monday of every month in 2027 to 2030"),
        ("every 90 secs", "every 90 seconds"),
        ("every 1440 minutes", "every 24 hours"),
        ("every 7 days", "every 7 days at 00:00"),
    ] {
        assert_eq!(describe_interval(interval), expected, "{interval}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn described_time_and_weekday_match_ticks(
        interval in "cron:(0 [1-5]?[0-9] 1?[0-9] \\? \\* [1-7](L|#[1-4])?|[1-5]?[0-9] 1?[0-9] \\* \\* [0-7])",
    ) {
        let schedule = Schedule::parse(&interval, "UTC").unwrap();
        let description = schedule.describe();
        for tick in iterate_ticks(&schedule, parse_time("2027-01-01T00:00:00Z")).take(3) {
            let prefix = format!("at {:02}:{:02} on ", tick.hour(), tick.minute());
            prop_assert!(description.starts_with(&prefix), "{}: {}", tick, description);
            prop_assert!(description.contains(&tick.weekday().to_string()), "{}: {}", tick, description);
        }
    }

    #[test]
    fn equal_descriptions_imply_equal_ticks(
        fields in prop::collection::vec("(0|0,30|\\*/30|\\*/20|\\*) (\\*|0|\\*/12|0-23) (\\*|1|\\*/2|1-31) (\\*|2) (\\*|0|7|\\*/7)", 12),
    ) {
        let mut ticks_by_description = std::collections::HashMap::new();
        for interval in fields.iter().map(|fields| format!("cron:{fields}")) {
            let schedule = Schedule::parse(&interval, "UTC").unwrap();
            let summary = schedule.list_ticks_between(parse_time("2027-01-30T00:00:00Z"), parse_time("2027-02-09T00:00:00Z"), 2);
            prop_assert_eq!(&*ticks_by_description.entry(schedule.describe()).or_insert(summary.clone()), &summary);
        }
    }
}
