//! The notice and the error for weekday numbers in an expression with six or seven fields.

use chrono::{DateTime, Utc};
use pgjobd::domain::schedule::Schedule;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use super::{iterate_ticks, parse_time};
use crate::support::database::TestDatabase;
use crate::support::tenants::Role;

fn list_ticks(interval: &str) -> Vec<DateTime<Utc>> {
    iterate_ticks(&Schedule::parse(interval, "UTC").unwrap(), parse_time("2027-01-01T00:00:00Z")).take(15).collect()
}

fn extract_suggested_intervals(message: &str) -> Vec<&str> {
    message.split_once("write ").unwrap().1.split('"').filter(|part| part.starts_with("cron:")).collect()
}

/// Returns the notices that `sql` raises for `role`.
fn collect_notices(test_db: &TestDatabase, role: &str, sql: &str) -> Vec<String> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let mut config: postgres::Config = test_db.build_url(role).parse().unwrap();
    config.notice_callback(move |notice| sender.send(notice.message().to_owned()).unwrap());
    config.connect(postgres::NoTls).unwrap().batch_execute(sql).unwrap();
    receiver.try_iter().collect()
}

#[test]
fn sql_raises_notice_only_when_interval_changes() {
    let test_db = TestDatabase::new();
    let tenant = Role::create_tenant(&test_db, "shop").to_string();
    let schedule_sql = "select pgjobd.schedule('report', 'cron:0 30 9 ? * 1-5', 'select')";
    let expected = r#"job "report": the day-of-week field "1-5" means SUN-THU, as Quartz numbers Sunday 1; write "cron:0 30 9 ? * SUN-THU" to keep that, or "cron:0 30 9 ? * MON-FRI" if Monday is 1, as in Spring and crontab"#;
    assert_eq!(collect_notices(&test_db, &tenant, schedule_sql), [expected]);
    for (sql, notice_count) in [
        (schedule_sql, 0),
        ("update pgjobd.job set enabled = false", 0),
        ("update pgjobd.job set interval = 'cron:0 0 0 ? * 6L'", 1),
        ("update pgjobd.job set interval = 'cron:0 0 0 ? * MON#2'", 0),
        ("update pgjobd.job set interval = 'cron:0 0 * * 1-5'", 0),
        ("update pgjobd.job set interval = 'cron:0 0 0 ? * 0-4'", 0),
    ] {
        assert_eq!(collect_notices(&test_db, &tenant, sql).len(), notice_count, "{sql}");
    }
}

#[test]
fn sql_and_parser_produce_same_notice() {
    let weekday =
        "(0?[1-7]|mon|FRI)( ?- ?([1-7]|sat))?(/[1-3]| / 2)?( ?, ?[1-7])?|[1-7](L| ?# ?[1-4])|\\*(/2)?|L|MON#2";
    let pattern = format!(" ?(cron:|Cron : )(0 30|0,1 /5|0 \\* / 5) 9 \\? (\\*|1 - 3)  ?({weekday})( 2030)? ?");
    let mut runner = TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() });
    let (mut sql, mut expected) = (String::new(), Vec::new());
    for index in 0..200 {
        let interval = pattern.as_str().new_tree(&mut runner).unwrap().current();
        sql += &format!("insert into pgjobd.job (name, type, interval) values ('{index}', 'sql', '{interval}');");
        let schedule = Schedule::parse(&interval, "UTC").unwrap();
        expected.extend(schedule.notice().map(|notice| format!("job \"{index}\": {notice}")));
    }
    assert!((50..200).contains(&expected.len()));
    let test_db = TestDatabase::new();
    assert_eq!(collect_notices(&test_db, &test_db.name, &sql), expected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn notice_suggests_equivalent_interval_for_each_numbering(weekday in "[1-7](-[1-7])?(/[1-3])?(,[1-7])?") {
        let interval = format!("cron:0 30 9 ? * {weekday}");
        let schedule = Schedule::parse(&interval, "UTC").unwrap();
        let suggested_intervals = extract_suggested_intervals(schedule.notice().unwrap());
        prop_assert_eq!(list_ticks(suggested_intervals[0]), list_ticks(&interval));
        prop_assert_eq!(list_ticks(suggested_intervals[1]), list_ticks(&format!("cron:30 9 * * {weekday}")));
        prop_assert!(suggested_intervals.iter().all(|interval| Schedule::parse(interval, "UTC").unwrap().notice().is_none()));
    }

    #[test]
    fn error_suggests_interval_equivalent_to_crontab(weekday in "[0-7](-[0-7])?(/[1-3])?(,[0-7])?") {
        let error = Schedule::parse(&format!("cron:0 30 9 * * {weekday}"), "UTC").unwrap_err().to_string();
        prop_assert_eq!(list_ticks(extract_suggested_intervals(&error)[0]), list_ticks(&format!("cron:30 9 * * {weekday}")));
    }
}
