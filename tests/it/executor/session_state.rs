//! A run's result does not depend on what ran before it on its connection.

use serde_json::json;

use super::{build_query_script, get_result, submit_numbered};
use crate::support::database::TestDatabase;
use crate::support::synchronization::wait_until_drained;

const SINGLE_CONNECTION_ARGS: [&str; 4] = ["--workers", "1", "--max-connections", "1"];

#[test]
fn literals_are_read_under_each_runs_settings() {
    let test_db = TestDatabase::new();
    test_db.query(
        "create table stored (zone text, instant timestamptz);
         create function get_instant() returns timestamptz language plpgsql as $$
             begin return timestamptz '2027-03-01 09:00'; end $$",
    );
    let zone = "('{UTC,Europe/Berlin,Asia/Tokyo}'::text[])[(pgjobd.params() ->> 'n')::integer % 3 + 1]";
    let set_zone = format!("set_config('timezone', {zone}, true)");
    let insert = |value: &str| format!("insert into stored values (current_setting('timezone'), {value})");
    for (job, text) in [
        ("literal", format!("select {set_zone}; {}", insert("'2027-03-01 09:00'"))),
        (
            "pipelined",
            format!("insert into stored select null where {set_zone} = ''; {}", insert("'2027-03-01 09:00'")),
        ),
        ("function", format!("select {set_zone}; {}", insert("get_instant()"))),
    ] {
        test_db.create_job(job, "sql", &text);
        submit_numbered(&test_db, job, 60);
    }
    let _daemon = test_db.start_daemon(&SINGLE_CONNECTION_ARGS);
    wait_until_drained(&test_db);
    assert_eq!(
        test_db.query("select instant at time zone zone, count(distinct zone), count(*) from stored group by 1"),
        "2027-03-01 09:00:00|3|180"
    );
}

#[test]
fn custom_setting_is_null_in_later_runs() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&SINGLE_CONNECTION_ARGS);
    let read_sql = "select current_setting('app.customer', true) as customer";
    for text in [
        "set app.customer = 1",
        "select set_config('app.customer', '1', true); select 1 / 0",
        "do $$ begin execute 'set local app.customer = 1'; end $$",
    ] {
        for (kind, text) in [("sql", text.to_owned()), ("script", build_query_script(text))] {
            test_db.run_text(kind, &text, "state");
            assert_eq!(get_result(&test_db, "sql", read_sql), json!([{"customer": null}]), "after {text}");
        }
    }
}

#[test]
fn dblink_connection_reaches_no_later_run() {
    let test_db = TestDatabase::new();
    test_db.superuser.query(&format!(
        "create extension dblink; create table opened (status text); grant all on opened to public;
         create function open_link() returns text language sql security definer
             return public.dblink_connect('r', '{}')",
        test_db.build_url("postgres")
    ));
    let insert_sql = "insert into opened values (open_link())";
    test_db.create_job("pipelined", "sql", insert_sql);
    test_db.create_job("fails", "sql", "select open_link(); select 1 / 0");
    test_db.create_job("script", "script", &build_query_script(insert_sql));
    for job in ["pipelined", "fails", "script"] {
        submit_numbered(&test_db, job, 8);
    }
    let _daemon = test_db.start_daemon(&SINGLE_CONNECTION_ARGS);
    wait_until_drained(&test_db);
    assert_eq!(
        test_db.query("select job, attempt, error, count(*) from run group by 1, 2, 3 order by 1"),
        "fails|1|fails:1:21: division by zero|8\npipelined|1||8\nscript|1||8"
    );
}

#[test]
fn random_seed_reaches_no_later_run() {
    let test_db = TestDatabase::new();
    test_db.query("create table drawn (value float8, seeded text)");
    test_db.create_job("draw", "sql", "insert into drawn values (random(), setseed(0.5)::text)");
    submit_numbered(&test_db, "draw", 50);
    let _daemon = test_db.start_daemon(&SINGLE_CONNECTION_ARGS);
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select count(distinct value) from drawn"), "50");
}

#[test]
fn temp_buffers_can_be_set_after_a_run_that_used_a_temporary_table() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&SINGLE_CONNECTION_ARGS);
    let text = "set temp_buffers = '20MB'";
    for (kind, text) in [("sql", text.to_owned()), ("script", build_query_script(text))] {
        assert_eq!(test_db.run_text("sql", "create temp table scratch as select 1", "state"), "succeeded");
        assert_eq!(test_db.run_text(kind, &text, "state, error"), "succeeded|");
    }
}
