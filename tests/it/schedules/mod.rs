//! Schedule parsing and evaluation: reference data, parse errors, property tests and `pgjobd next`.

mod descriptions;
mod weekday_numbers;
mod zone_suggestions;

use std::process::Command;

use chrono::{DateTime, Duration, Utc};
use pgjobd::domain::schedule::{Schedule, parse_timezone};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

fn parse_time(text: &str) -> DateTime<Utc> {
    text.parse().unwrap()
}

fn iterate_ticks(schedule: &Schedule, after: DateTime<Utc>) -> impl Iterator<Item = DateTime<Utc>> {
    std::iter::successors(schedule.find_next_tick(after), |tick| schedule.find_next_tick(*tick))
}

#[track_caller]
fn assert_fires(interval: &str, zone: &str, after: &str, expected: &str) {
    let schedule = Schedule::parse(interval, zone).unwrap();
    let expected: Vec<_> = expected.split(' ').map(parse_time).collect();
    let actual: Vec<_> = iterate_ticks(&schedule, parse_time(after)).take(expected.len()).collect();
    assert_eq!(actual, expected, "{interval} in {zone} after {after}");
    let summary =
        schedule.list_ticks_between(parse_time(after) + Duration::seconds(1), *expected.last().unwrap(), usize::MAX);
    assert_eq!(summary, (expected.len() as u64, expected), "{interval} in {zone} from {after}");
}

fn check_cases(table: &str) -> usize {
    let cases = table.lines().filter(|line| !line.starts_with('#'));
    cases.fold(0, |case_count, line| {
        let case_fields: Vec<_> = line.split('\t').collect();
        assert_fires(&format!("cron:{}", case_fields[0]), case_fields[1], case_fields[2], case_fields[3]);
        case_count + 1
    })
}

#[test]
fn ticks_match_quartz() {
    assert_eq!(check_cases(include_str!("../../data/quartz.tsv")), 1_000);
}

#[test]
fn ticks_match_cronsim_across_dst_transitions() {
    assert_eq!(check_cases(include_str!("../../data/dst.tsv")), 140);
}

#[test]
fn day_modifiers_stay_within_month() {
    for (interval, after, expected) in [
        ("cron:0 0 7 1W * ?", "2026-07-15T00:00:00Z", "2026-08-03T07:00:00Z"),
        ("cron:0 0 7 31W * ?", "2027-01-01T00:00:00Z", "2027-01-29T07:00:00Z 2027-03-31T07:00:00Z"),
        ("cron:0 0 7 L-30 * ?", "2027-01-02T00:00:00Z", "2027-03-01T07:00:00Z 2027-05-01T07:00:00Z"),
        ("cron:0 0 7 L-1W * ?", "2027-01-02T00:00:00Z", "2027-01-29T07:00:00Z 2027-02-26T07:00:00Z"),
        ("cron:0 0 7 ? 2 MON#5", "2027-01-01T00:00:00Z", "2044-02-29T07:00:00Z"),
        ("cron:0 0 7 ? * L", "2027-01-01T00:00:00Z", "2027-01-02T07:00:00Z 2027-01-09T07:00:00Z"),
    ] {
        assert_fires(interval, "UTC", after, expected);
    }
}

#[test]
fn five_fields_use_crontab_semantics() {
    // 1 January 2027 is a Friday.
    for (fields, days) in [
        ("0 0 * * 0", "01-03 01-10"),
        ("0 0 * * 7", "01-03 01-10"),
        ("0 0 * * 1-5", "01-04 01-05 01-06 01-07 01-08 01-11"),
        ("0 0 * * 5-7", "01-02 01-03 01-08"),
        ("0 0 * * sat-mon", "01-02 01-03 01-04 01-09"),
        ("0 0 * * */2", "01-02 01-03 01-05 01-07"),
        ("*/60 */24 1 feb,April *", "02-01 04-01"),
        ("0 0 $ * *", "01-31 02-28"),
        ("0 0 13 * 5", "01-08 01-13 01-15"),
        ("0 0 $ * 1", "01-04 01-11 01-18 01-25 01-31 02-01"),
        ("0 0 30 2 1", "02-01 02-08"),
        ("0 0 */2 * 1", "01-11 01-25"),
        ("@daily", "01-02 01-03"),
        ("@Weekly", "01-03 01-10"),
        ("@monthly", "02-01 03-01"),
    ] {
        let expected: Vec<_> = days.split(' ').map(|day| format!("2027-{day}T00:00:00Z")).collect();
        assert_fires(&format!("cron:{fields}"), "UTC", "2027-01-01T00:00:00Z", &expected.join(" "));
    }
}

#[test]
fn every_interval_aligns_to_epoch_or_local_time() {
    let (india_zone, berlin_zone) = ("Asia/Kolkata", "Europe/Berlin");
    for (interval, zone, after, expected) in [
        ("every minute", "UTC", "2027-01-01T00:00:00.5Z", "2027-01-01T00:01:00Z 2027-01-01T00:02:00Z"),
        ("every 7 seconds", india_zone, "1970-01-01T00:00:55Z", "1970-01-01T00:00:56Z 1970-01-01T00:01:03Z"),
        ("every 5 hours", india_zone, "1970-01-01T19:00:00Z", "1970-01-01T20:00:00Z 1970-01-02T01:00:00Z"),
        ("every hour", india_zone, "2027-01-01T00:00:00Z", "2027-01-01T06:00:00+05:30 2027-01-01T07:00:00+05:30"),
        ("every 6 hours", india_zone, "2027-01-01T00:00:00Z", "2027-01-01T06:00:00+05:30 2027-01-01T12:00:00+05:30"),
        ("every hour", berlin_zone, "2027-10-30T23:30:00Z", "2027-10-31T02:00:00+02:00 2027-10-31T02:00:00+01:00"),
        ("every 2 hours", berlin_zone, "2027-10-30T23:30:00Z", "2027-10-31T02:00:00+02:00 2027-10-31T04:00:00+01:00"),
        ("every 2 hours", berlin_zone, "2027-03-27T23:30:00Z", "2027-03-28T03:00:00+02:00 2027-03-28T04:00:00+02:00"),
        ("every day", berlin_zone, "2027-03-27T12:00:00Z", "2027-03-28T00:00:00+01:00 2027-03-29T00:00:00+02:00"),
        ("every 2 days", berlin_zone, "2027-03-26T12:00:00Z", "2027-03-27T00:00:00+01:00 2027-03-29T00:00:00+02:00"),
        ("every day", "America/Santiago", "2027-09-04T12:00:00Z", "2027-09-05T01:00:00-03:00"),
    ] {
        assert_fires(interval, zone, after, expected);
    }
}

#[test]
fn parsing_ignores_case_and_whitespace() {
    for (input, canonical) in [
        ("  EVERY\t5   Minutes\r\n", "every 5 minutes"),
        ("every 1 hours", "every hour"),
        ("every 5 mins", "every 5 minutes"),
        ("every 30sec", "every 30 seconds"),
        ("every 2 hrs", "every 2 hours"),
        (" Cron : 0  0 8 ? jan - mar mon, wed ,Friday ", "cron:0 0 8 ? JAN-MAR MON,WED,FRI"),
        ("cron:0 * / 5 * * * *", "cron:0 /5 * * * ?"),
        ("cron:0 0 8 * * fri#2", "cron:0 0 8 ? * 6#2"),
    ] {
        let list_first_ticks = |interval, zone| -> Vec<_> {
            iterate_ticks(&Schedule::parse(interval, zone).unwrap(), parse_time("2027-01-01T00:00:00Z"))
                .take(50)
                .collect()
        };
        assert_eq!(
            list_first_ticks(input, " america / new york "),
            list_first_ticks(canonical, "America/New_York"),
            "{input}"
        );
    }
    for zone in chrono_tz::TZ_VARIANTS {
        assert_eq!(parse_timezone(&zone.name().to_lowercase()), Ok(zone));
    }
}

#[test]
fn parse_error_names_field_and_suggests_fix() {
    for (interval, expected) in [
        ("cron:99 5 6 * * ?", r#"second field cannot contain "99"; use 0 to 59"#),
        ("cron:0 5 6xy * * ?", r#"hour field cannot contain "6XY""#),
        ("cron:5/0 * * * * ?", r#"second field cannot contain "5/0"; use a step from 1"#),
        ("cron:0 0 8 ? * 0", r#"day-of-week field cannot contain "0"; use 1 to 7, where 1 is SUN"#),
        ("cron:0 0 6 30 2 ?", "never fire: no selected month has the selected day; change the day-of-month"),
        ("cron:0 0 6 L-30 2 ?", "never fire"),
        ("cron:0 0 6 * * ? 2030 1", "found 8 fields"),
        ("cron:0 6 * * ?", "found 5 fields"),
        ("cron:0 0 8 * * 1-5", r#""cron:0 0 8 ? * MON-FRI" if Monday is 1, or "cron:0 0 8 ? * SUN-THU" if Sunday"#),
        ("cron:0 0 8 * * 0,6", r#"write "cron:0 0 8 ? * SUN,SAT""#),
        ("cron:0 0 8 1 * MON", "both restricted"),
        ("cron:0 0 8 ? * ?", r#"both "?""#),
        ("cron:0 0 8 1,L * ?", "day-of-month field"),
        ("cron:0 0 8 ? * MON#6", "use #1 to #5"),
        ("cron:0 0 8 * * ? 2031-2030", "earlier year first"),
        ("cron:*/90 * * * *", "minute field"),
        ("cron:@dayly", r#"did you mean "@daily"?"#),
        ("cron:@reboot", "use one of @yearly"),
        ("*/5 * * * *", r#"write "cron:*/5 * * * *""#),
        ("", r#"start with "every" or "cron:""#),
        ("every 0 seconds", "integer from 1"),
        ("every 1.5 hours", "integer from 1"),
        ("every 99999999999999999999 days", "integer from 1 to 3660"),
        ("every 5 minuets", r#"did you mean "minutes"?"#),
        ("every fortnight", "use seconds, minutes, hours or days"),
        ("every day at 25:00", "use seconds, minutes, hours or days"),
        ("every 2 days at 3:00", "use seconds, minutes, hours or days"),
        ("every week", r#"write "cron:0 0 * * MON""#),
        ("every 2 weeks", r#"write "every 14 days""#),
        ("every day at 3:00", r#"write "cron:0 3 * * *""#),
        ("Every  Friday at 6:30 PM", r#"write "cron:30 18 * * FRI""#),
        ("every weekday at 12am", r#"write "cron:0 0 * * MON-FRI""#),
        ("every month at noon", r#"write "cron:0 12 1 * *""#),
    ] {
        let error = Schedule::parse(interval, "UTC").unwrap_err().to_string();
        assert!(error.contains(expected), "{interval}: {error}");
    }
    for (zone, expected) in [
        ("Europe/Berlinn", r#"did you mean "Europe/Berlin"?"#),
        ("tokyo", r#"did you mean "Asia/Tokyo"?"#),
        ("UTC+2", "use an IANA name"),
    ] {
        let error = Schedule::parse("every hour", zone).unwrap_err().to_string();
        assert!(error.contains(expected), "{zone}: {error}");
    }
}

#[test]
fn ticks_end_after_last_year() {
    let schedule = Schedule::parse("cron:0 */30 2 31 10 ? 2027", "Europe/Berlin").unwrap();
    assert_eq!(iterate_ticks(&schedule, parse_time("2020-01-01T00:00:00Z")).count(), 4);
}

#[test]
fn between_counts_ten_years_of_seconds() {
    let (from, until) = (parse_time("2020-01-01T00:00:00Z"), parse_time("2030-01-01T00:00:00Z"));
    for interval in ["cron:* * * * * ?", "every second"] {
        let actual = Schedule::parse(interval, "Europe/Berlin").unwrap().list_ticks_between(from, until, 2);
        assert_eq!(actual, (3_653 * 86_400 + 1, vec![until - Duration::seconds(1), until]));
    }
}

fn generate_intervals() -> impl Strategy<Value = String> {
    let time_fields = "(0|15,45|58-1) (0|30|\\*|\\*/20|50-10/7|0-59) (\\*|\\*/2|0|2|1-3|22-2|23)";
    let days =
        "(\\* \\* \\?|\\* \\* \\?|\\? \\* SUN|\\? \\* 1L|\\? 3-11 1#[1-5]|(L|LW|L-3|31|1W|25-5/2) (\\*|10-3) \\?)";
    prop_oneof![
        3 => (time_fields, days).prop_map(|(time_fields, days)| format!("cron:{time_fields} {days}")),
        1 => "cron:(0|\\*/15) (\\*|2|0) (\\*|\\$|1,30|\\*/2) \\* (\\*|0|5-7)",
        1 => "every [1-9][0-9]? (seconds|minutes|hours|days)",
    ]
}

/// Generates a zone and a start time near an offset transition: of one hour, at midnight, of half an hour, or of a
/// whole day.
fn generate_start_times() -> impl Strategy<Value = (&'static str, DateTime<Utc>)> {
    let transitions = select(vec![
        ("Europe/Berlin", "2027-03-28T01:00:00Z"),
        ("Europe/Berlin", "2027-10-31T01:00:00Z"),
        ("America/Santiago", "2027-04-04T03:00:00Z"),
        ("America/Santiago", "2027-09-05T04:00:00Z"),
        ("Australia/Lord_Howe", "2027-04-03T15:00:00Z"),
        ("Australia/Lord_Howe", "2027-10-02T15:30:00Z"),
        ("Pacific/Apia", "2011-12-30T10:00:00Z"),
        ("UTC", "2028-01-01T00:00:00Z"),
    ]);
    let lead_ms = prop_oneof![-2_000..2_000i64, -4_000_000..8_000_000i64, 0..4_000_000_000i64];
    (transitions, lead_ms)
        .prop_map(|((zone, transition), lead_ms)| (zone, parse_time(transition) - Duration::milliseconds(lead_ms)))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1_000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn next_after_is_strictly_increasing_and_matches_between(
        interval in generate_intervals(), (zone, after) in generate_start_times(), step_count in 1..120usize, keep_count in 0..130usize,
    ) {
        let schedule = Schedule::parse(&interval, zone).unwrap();
        let ticks: Vec<_> = iterate_ticks(&schedule, after).take(step_count + 1).collect();
        prop_assert!(ticks[0] > after && ticks.is_sorted_by(|a, b| a < b));

        let epsilon = Duration::nanoseconds(1);
        let expected = (step_count as u64, ticks[step_count.saturating_sub(keep_count)..step_count].to_vec());
        prop_assert_eq!(&schedule.list_ticks_between(after + epsilon, ticks[step_count] - epsilon, keep_count), &expected);
        prop_assert_eq!(&schedule.list_ticks_between(ticks[0], ticks[step_count - 1], keep_count), &expected);
        prop_assert_eq!(schedule.list_ticks_between(ticks[0] + epsilon, ticks[1] - epsilon, keep_count), (0, vec![]));
    }

    #[test]
    fn arbitrary_input_parses_or_returns_interval_error(
        interval in prop_oneof![
            "(every|cron:|)\\PC{0,30}",
            "cron:0 0 ([-*?/,#$LW0-9é]{1,4} ){3,4}",
            "cron:0 0 0 [*?] \\* ([-*/,#L0-9é]|MON){1,4}",
            generate_intervals(),
        ],
        after in prop_oneof![Just(DateTime::<Utc>::MIN_UTC), Just(DateTime::<Utc>::MAX_UTC), generate_start_times().prop_map(|start| start.1)],
    ) {
        match Schedule::parse(&interval, "America/New_York") {
            Ok(schedule) => prop_assert!(schedule.find_next_tick(after).is_none_or(|next| next > after)),
            Err(error) => prop_assert!(error.to_string().starts_with("interval ")),
        }
    }
}

#[test]
fn next_command_prints_one_line_per_tick() {
    let run_next = |interval| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pgjobd"));
        command.args(["next", interval, "--after", "2027-03-27T12:00:00+01:00", "--count", "2"]);
        command.env("PGJOBD_TIMEZONE", "europe/berlin").output().unwrap()
    };
    assert_eq!(
        String::from_utf8_lossy(&run_next("cron:0 30 2 * * ?").stdout),
        "2027-03-28T01:00:00Z  Sun 2027-03-28 03:00:00 CEST\n2027-03-29T00:30:00Z  Mon 2027-03-29 02:30:00 CEST\n"
    );
    for (interval, expected_error) in
        [("cron:0 0 25 * * ?", "hour field"), ("cron:0 0 0 * * ? 2020", "never fires after")]
    {
        let output = run_next(interval);
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1));
        assert!(error.starts_with("pgjobd: ") && error.contains(expected_error), "{error}");
    }
}
