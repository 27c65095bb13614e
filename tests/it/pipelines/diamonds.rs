//! A feed that forks into two branches, and the transform that joins them.

use super::{create_dataset, create_subscription, refresh_job, wait_for_data, wait_until_idle};
use crate::support::database::TestDatabase;

const JOINED_ROWS_SQL: &str = "select string_agg(l || '=' || r, ' ' order by id) from joined";

/// Creates the graph and returns a subscription to `join`. The right branch has two transforms, blocks while advisory
/// lock 1 is held, and fails when `n` is 13.
fn create_diamond(test_db: &TestDatabase) -> String {
    test_db.query("create table t as select 1 as n; create table joined (id serial, l int, r int)");
    create_dataset(test_db, "feed", "sql", "table t", "");
    create_dataset(test_db, "left", "sql", "select pgjobd.source('feed')", ", sources = '{feed}'");
    let slow_sql = "select pg_advisory_xact_lock_shared(1);
                select row from pgjobd.source('feed') row where 1 / ((row -> 'n')::int - 13) is not null";
    create_dataset(test_db, "slow", "sql", slow_sql, ", sources = '{feed}'");
    create_dataset(test_db, "right", "sql", "select pgjobd.source('slow')", ", sources = '{slow}'");
    let join_sql = "insert into joined (l, r) select (l -> 'n')::int, (r -> 'n')::int
                from pgjobd.source('left') l, pgjobd.source('right') r returning l";
    create_dataset(test_db, "join", "sql", join_sql, ", sources = '{left, right}'");
    let join_sql = create_subscription(test_db, "join", "{}");
    wait_until_idle(test_db);
    join_sql
}

#[test]
fn join_runs_once_per_change_and_feed_waits_for_slower_branch() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let (join, left_subscription) = (create_diamond(&test_db), create_subscription(&test_db, "left", "{}"));
    test_db.query("select pg_advisory_lock(1); update t set n = 2; select submit('feed')");
    wait_for_data(&test_db, &left_subscription, r#"[{"n": 2}]"#);
    assert!(
        test_db.query(&format!("select waiting_for from subscription where id = {join}")).contains("behind the others")
    );

    let next_run = test_db.query("update t set n = 3; select submit('feed')");
    test_db.wait_for_rows(&format!("select waiting_for like 'a slower branch%' from run where id = {next_run}"), "t");
    assert_eq!(test_db.query(JOINED_ROWS_SQL), "1=1");
    test_db.query("select pg_advisory_unlock(1)");
    wait_until_idle(&test_db);
    assert_eq!(test_db.query(JOINED_ROWS_SQL), "1=1 2=2 3=3");
}

#[test]
fn join_keeps_its_rows_while_a_branch_fails() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let (join, left_subscription) = (create_diamond(&test_db), create_subscription(&test_db, "left", "{}"));
    test_db.query("update t set n = 13");
    refresh_job(&test_db, "feed", "1");
    assert_eq!(refresh_job(&test_db, "join", "refresh"), "sources_unchanged");
    assert_eq!(test_db.query(&format!("select data({left_subscription}), data({join})")), r#"{"n": 13}|{"l": 1}"#);
    test_db.query("update t set n = 14");
    refresh_job(&test_db, "feed", "1");
    assert_eq!(test_db.query(JOINED_ROWS_SQL), "1=1 14=14");
}

#[test]
fn unchanged_branch_does_not_block_join() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_diamond(&test_db);
    create_dataset(&test_db, "slow", "sql", "select pg_advisory_xact_lock_shared(1); select 1 as n", "");
    test_db.wait_for_rows("select count(*) from run where job = 'slow' and state = 'succeeded'", "2");
    let left_subscription = create_subscription(&test_db, "left", "{}");
    test_db.query("select pg_advisory_lock(1); update t set n = 2; select submit('feed')");
    wait_for_data(&test_db, &left_subscription, r#"[{"n": 2}]"#);
    test_db.query("select pg_advisory_unlock(1)");
    wait_until_idle(&test_db);
    assert_eq!(test_db.query(JOINED_ROWS_SQL), "1=1 2=1");
    assert_eq!(test_db.query("select count(*) from run where job = 'right'"), "1");
}

#[test]
fn update_reads_source_versions_from_its_start() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db
        .query("create table t as select 1 as n; create table seen (id serial, n jsonb); select pg_advisory_lock(1)");
    create_dataset(&test_db, "feed", "sql", "table t", "");
    let text =
        "select pg_advisory_xact_lock_shared(1); insert into seen (n) select pgjobd.source('feed') -> 'n' returning n";
    create_dataset(&test_db, "reader", "sql", text, ", sources = '{feed}'");
    create_subscription(&test_db, "reader", "{}");
    test_db
        .wait_for_rows("select count(*) from pg_stat_activity where wait_event = 'advisory' and usename = user", "1");
    for n in 2..=4 {
        test_db.wait_for_run(&test_db.query(&format!("update t set n = {n}; select submit('feed')")), "1");
    }
    test_db.wait_for_rows("select string_agg(rows -> 0 ->> 'n', ' ' order by run) from _output", "1 4");
    test_db.query("select pg_advisory_unlock(1)");
    wait_until_idle(&test_db);
    assert_eq!(test_db.query("select n from seen order by id"), "1\n4");
}

#[test]
fn reader_never_sees_partial_update() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = "function* run() { for (let n = 0; n < 12000; n++) yield job.runId; }";
    create_dataset(&test_db, "feed", "script", text, "");
    let feed = create_subscription(&test_db, "feed", "{}");
    wait_until_idle(&test_db);
    test_db.query("select submit('feed') from generate_series(1, 10)");
    while test_db.query("select (select count(*) from _queue) + (select count(*) from _obsolete_output)") != "0" {
        assert_eq!(test_db.query(&format!("select count(*), count(distinct d) from data({feed}) d")), "12000|1");
    }
    assert_eq!(test_db.query("select updated from dataset_metrics"), "11");
}
