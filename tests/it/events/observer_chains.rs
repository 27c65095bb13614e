//! Jobs that trigger themselves through observed tables.

use crate::support::database::TestDatabase;

const STOPPED_JOB_COUNT_SQL: &str =
    "select count(*) from job_status where problem like '%triggered it 12 times in a row%counter%'";

fn create_counter_database() -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db.query("create table counter (id integer primary key, n integer); insert into counter values (1, 0)");
    test_db
}

#[test]
fn job_that_updates_its_observed_table_twice_stops_until_its_text_changes() {
    let test_db = create_counter_database();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("twice", "sql", "update counter set n = n + 1; update counter set n = n + 1");
    test_db.query("select observe('twice', 'counter'); update counter set n = 0");
    test_db.wait_for_rows(STOPPED_JOB_COUNT_SQL, "1");
    test_db.wait_for_rows("select count(*) from run where state = 'running'", "0");
    assert_eq!(test_db.query("select count(*) < 2 ^ 13, bool_or(waiting_for like '%12 times%') from run"), "t|t");

    test_db.create_job("twice", "sql", "select 1");
    test_db.wait_for_rows("select distinct state from run", "succeeded");
    assert_eq!(test_db.query(STOPPED_JOB_COUNT_SQL), "0");
}

#[test]
fn cycle_through_submit_and_debounce_stops_and_observe_continues_it() {
    let test_db = create_counter_database();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("forward", "script", "function run() { job.submit('increment'); }");
    test_db.create_job("increment", "sql", "update counter set n = n + 1 where n < 15");
    let observe_sql = "select observe('forward', 'counter', debounce => '1 ms')";
    test_db.query(&format!("{observe_sql}; update counter set n = 0"));
    // A debounced write sends no notification, so each iteration of the cycle would wait for the node's next poll.
    let notify_and_wait = |sql: &str, expected: &str| {
        test_db.wait_for_rows(&format!("select _notify_nodes('events'); {sql}"), expected);
    };
    notify_and_wait(STOPPED_JOB_COUNT_SQL, "1");
    assert_eq!(test_db.query("select n from counter"), "12");

    test_db.query(observe_sql);
    notify_and_wait("select n, (select count(*) from _queue) + (select count(*) from _event) from counter", "15|0");
    assert_eq!(test_db.query(STOPPED_JOB_COUNT_SQL), "0");
}

#[test]
fn job_that_submits_itself_and_writes_an_observed_table_is_not_stopped() {
    let test_db = create_counter_database();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("index", "sql", "select 1");
    test_db.create_job(
        "page",
        "sql",
        "update counter set n = n + 1; select pgjobd.submit('page') from counter where n < 30",
    );
    test_db.query("select observe('index', 'counter'); select submit('page')");
    test_db.wait_for_rows(
        "select job, count(*) from run where state = 'succeeded' group by 1 order by 1",
        "index|30\npage|30",
    );
}
