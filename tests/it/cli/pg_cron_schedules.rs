//! Property tests of the translation of pg_cron schedules. Each schedule is generated together with the values that
//! pg_cron parses from it, so the tests need no second parser.

use chrono::{DateTime, Datelike, NaiveDate, Utc};
use pgjobd::client::pg_cron::schedule::{Translation, translate_schedule};
use pgjobd::domain::schedule::Schedule;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// A cron field's text, and a bit set of the values that it matches.
type CronField = (String, u64);

fn generate_field(min_value: u32, max_value: u32, names: &'static str) -> impl Strategy<Value = CronField> + Clone {
    let item = (0..6, min_value..=max_value, min_value..=max_value, prop_oneof![1..8_u32, 1..100_u32], 0..4).prop_map(
        move |(form, start, end, step, spelling)| {
            let format_value = |value: u32| match (spelling, names.split_whitespace().nth((value - min_value) as usize))
            {
                (0, Some(name)) => name.to_owned(),
                (1, Some(name)) => name.to_uppercase(),
                (2, _) => format!("{value:02}"),
                _ => value.to_string(),
            };
            let (start, end) = (start.min(end), start.max(end));
            let (text, values) = match form {
                0 | 1 => ("*".into(), (min_value..=max_value).step_by(1)),
                2 => (format!("*/{step}"), (min_value..=max_value).step_by(step as usize)),
                3 => (format_value(end), (end..=end).step_by(1)),
                4 => (format!("{}-{}", format_value(start), format_value(end)), (start..=end).step_by(1)),
                _ => (
                    format!("{}-{}/{step}", format_value(start), format_value(end)),
                    (start..=end).step_by(step as usize),
                ),
            };
            (text, values.fold(0, |bits, value| bits | 1_u64 << value))
        },
    );
    let suffix_strategy = prop_oneof![9 => Just(""), 1 => Just("#2")];
    (
        prop_oneof![3 => Just(1), 1 => 2..4_usize]
            .prop_flat_map(move |item_count| prop::collection::vec(item.clone(), item_count)),
        suffix_strategy,
    )
        .prop_map(|(items, suffix_strategy)| {
            let texts: Vec<&str> = items.iter().map(|(text, _)| text.as_str()).collect();
            (texts.join(",") + suffix_strategy, items.iter().fold(0, |bits, (_, item_bits)| bits | item_bits))
        })
}

/// With `allow_last_day`, the day field may be `$`, which pg_cron 1.6 introduced.
pub fn generate_schedule(allow_last_day: bool) -> impl Strategy<Value = (String, [CronField; 5])> {
    let day = (generate_field(1, 31, ""), 0..5)
        .prop_map(move |(day, n)| if allow_last_day && n == 0 { ("$".into(), 0) } else { day });
    let month = generate_field(1, 12, "jan feb mar apr may jun jul aug sep oct nov dec");
    let fields = (
        generate_field(0, 59, ""),
        generate_field(0, 23, ""),
        day,
        month,
        generate_field(0, 7, "sun mon tue wed thu fri sat"),
    );
    (fields, " |  |\t", "| | \\*| 2027").prop_map(|(fields, separator, extra_field)| {
        let fields = <[CronField; 5]>::from(fields);
        (fields.each_ref().map(|(text, _)| text.as_str()).join(&separator) + &extra_field, fields)
    })
}

/// Returns the times on `date` at which pg_cron starts the job.
fn list_start_times([minute, hour, day, month, weekday]: &[CronField; 5], date: NaiveDate) -> Vec<DateTime<Utc>> {
    let contains_value = |field: &CronField, value: u32| field.1 >> value & 1 == 1;
    let day_matches = contains_value(day, date.day()) || (day.0 == "$" && date.succ_opt().unwrap().day() == 1);
    let weekday_matches = contains_value(weekday, date.weekday().num_days_from_sunday())
        || contains_value(weekday, date.weekday().number_from_monday());
    let has_wildcard = day.0.starts_with('*') || weekday.0.starts_with('*');
    let date_matches = contains_value(month, date.month())
        && if has_wildcard { day_matches && weekday_matches } else { day_matches || weekday_matches };
    let times = (0..24 * 60)
        .take_while(|_| date_matches)
        .filter(|n| contains_value(hour, n / 60) && contains_value(minute, n % 60));
    times.map(|n| date.and_hms_opt(n / 60, n % 60, 0).unwrap().and_utc()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn translated_interval_has_same_ticks_as_pg_cron((text, fields) in generate_schedule(true)) {
        let schedule = match translate_schedule(&text) {
            Translation::Interval { interval, .. } => Some(Schedule::parse(&interval, "UTC").unwrap()),
            Translation::Never => None,
            Translation::Impossible(reason) => panic!("{text}: {reason}"),
        };
        // Compares the tick count of every day of a leap year, and the tick times of the first day that has ticks.
        let mut max_ticks = usize::MAX;
        for date in NaiveDate::from_ymd_opt(2028, 1, 1).unwrap().iter_days().take(366) {
            let expected = list_start_times(&fields, date);
            let [from, until] = [(0, 0), (23, 59)].map(|(hour, minute)| date.and_hms_opt(hour, minute, minute).unwrap().and_utc());
            let (count, ticks) = schedule.as_ref().map(|schedule| schedule.list_ticks_between(from, until, max_ticks)).unwrap_or_default();
            prop_assert_eq!(count, expected.len() as u64, "{} on {}", text, date);
            if max_ticks > 0 && count > 0 {
                prop_assert_eq!(ticks, expected, "{}", text);
                max_ticks = 0;
            }
        }
    }

    #[test]
    fn any_text_translates_to_valid_interval_or_is_rejected(text in r"([-*/,$#?@ \t\n]|[0-9]{1,2}|\* |mon|L|é|seconds|99999999999){0,14}") {
        if let Translation::Interval { interval, .. } = translate_schedule(&text) {
            prop_assert!(Schedule::parse(&interval, "UTC").is_ok(), "{}", interval);
        }
    }
}

#[test]
fn special_forms_are_translated() {
    for (schedule, expected, ignored) in [
        ("30 seconds", "every 30 seconds", false),
        (" 1 SECOND", "every 1 second", false),
        ("@daily", "cron:@daily", false),
        ("0 12 $ * *", "cron:0 12 $ * *", false),
        ("0 0 13 * fri", "cron:0 0 13 * FRI", false),
        ("0 */5 * * * *", "cron:0 */5 * * *", true),
        ("*/90 * * * 5#2", "cron:*/60 * * * 5", true),
    ] {
        assert_eq!(
            translate_schedule(schedule),
            Translation::Interval { interval: expected.into(), ignored },
            "{schedule}"
        );
    }
    assert_eq!(translate_schedule("0 5 31 2 *"), Translation::Never);
    for schedule in ["@reboot", "60 seconds", "0 22-2 * * *", "0 0 L * *", "5/10 * * * *", "@DAILY", "* * * *", ""] {
        assert!(matches!(translate_schedule(schedule), Translation::Impossible(_)), "{schedule}");
    }
}
