//! Cancel, restart, cleanup, search and retention over a whole tree of runs.

use super::maps::{create_script_database, deploy_script, list_child_values};
use crate::support::database::TestDatabase;

/// A two-level map. The leaf `b1` fails until the gate `fixed` is open.
const FLAKY_SCRIPT: &str = "
    const run = () => job.map(['a', 'b', 'c'], {concurrency: 1});
    function map(item) {
      if (item.length == 1) return job.map([item + 0, item + 1], {concurrency: 1});
      see(item);
      logger.info('visited {}', item);
      if (item == 'b1' && !db.query(`select from opened where name = 'fixed'`).length) throw 'broken';
      return item;
    }
    const reduce = (results) => [...results].join('');";

const DRAIN_SEEN_SQL: &str =
    "with gone as (delete from seen returning *) select string_agg(what, ' ' order by n) from gone";

fn wait_until_run_tables_are_empty(test_db: &TestDatabase) {
    for table in [
        "_queue",
        "_history",
        "_log",
        "_attempt",
        "_output",
        "_progress",
        "_key",
        "_pending_delete",
        "_lane where id < 0",
    ] {
        test_db.wait_for_rows(&format!("select count(*) from {table}"), "0");
    }
}

#[test]
fn cancel_parent_cancels_all_descendants() {
    let test_db = create_script_database(
        "const run = () => job.map(Array(60).keys());
         const map = (item) => item === 'leaf' ? (see('leaf'), gate('never')) : job.map(Array(100).fill('leaf'));
         const reduce = () => see('reduce');",
    );
    let _daemons = [test_db.start_daemon(&["--workers", "4"]), test_db.start_daemon(&["--workers", "4"])];
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows("select count(*) > 3 from seen", "t");
    assert_eq!(test_db.query(&format!("select cancel({run})")), "t");
    assert_eq!(test_db.wait_for_run(&run, "state"), "canceled");
    assert_eq!(test_db.query("select distinct state from run"), "canceled");
    assert_eq!(test_db.query("select distinct what from seen"), "leaf");
}

#[test]
fn cancel_child_fails_parent_and_delete_job_cancels_it() {
    let test_db =
        create_script_database("const run = () => job.map([0, 1], {concurrency: 1}), map = () => gate('never')");
    let _daemon = test_db.start_daemon(&[]);
    for (action_sql, expected) in
        [("select cancel(max(id)) from run", "failed|item 1 (1, run"), ("delete from job", "canceled|canceled")]
    {
        let run = test_db.query("select submit('j')");
        test_db.wait_for_rows(&format!("select count(*) from run where parent = {run} and state = 'running'"), "1");
        test_db.query(action_sql);
        let outcome = test_db.wait_for_run(&run, "state, error");
        assert!(outcome.starts_with(expected), "{outcome}");
        assert_eq!(list_child_values(&test_db, &run, "state"), "canceled canceled");
    }
}

#[test]
fn restart_repeats_all_children_or_only_unsuccessful_ones() {
    let test_db = create_script_database(FLAKY_SCRIPT);
    let _daemon = test_db.start_daemon(&[]);
    let run = test_db.query("select submit('j')");
    assert_eq!(test_db.wait_for_run(&run, "state"), "failed");
    assert_eq!(list_child_values(&test_db, &run, "state"), "succeeded failed canceled");
    assert_eq!(test_db.query(DRAIN_SEEN_SQL), "a0 a1 b0 b1");
    let child_run = test_db.query(&format!("select min(id) from run where parent = {run}"));
    test_db.assert_query_fails(&format!("select restart({child_run})"), "is a child of run");
    test_db.assert_query_fails(&format!("select cleanup({child_run})"), "is a child of run");

    deploy_script(&test_db, &FLAKY_SCRIPT.replace("return item;", "return item.toUpperCase();"));
    test_db.query(&format!("insert into opened values ('fixed'); select restart({run}, failed_only => true)"));
    assert_eq!(test_db.wait_for_run(&run, "error, result"), "|\"a0a1b0b1c0c1\"");
    assert_eq!(test_db.query(DRAIN_SEEN_SQL), "b1 c0 c1");

    test_db.query(&format!("select restart({run})"));
    assert_eq!(test_db.wait_for_run(&run, "error, result"), "|\"A0A1B0B1C0C1\"");
    assert_eq!(test_db.query(DRAIN_SEEN_SQL), "a0 a1 b0 b1 c0 c1");
    assert_eq!(test_db.query("select count(*), (select count(*) from run_log) from run"), "10|6");
}

#[test]
fn restarted_tree_waits_for_concurrency_slot() {
    let test_db = create_script_database(FLAKY_SCRIPT);
    test_db.query("update job set concurrency = 1");
    let _daemon = test_db.start_daemon(&[]);
    let run = test_db.query("select submit('j')");
    assert_eq!(test_db.wait_for_run(&run, "state"), "failed");
    deploy_script(&test_db, "const run = () => gate('fixed')");
    test_db
        .wait_for_rows(&format!("select state from run where id = {}", test_db.query("select submit('j')")), "running");

    test_db.query(&format!("select restart({run}, failed_only => true)"));
    let wait_reason_sql = format!("select waiting_for from run where id = {run}");
    assert_eq!(test_db.query(&wait_reason_sql), "a place under the concurrency limit of 1");
    test_db.query("insert into opened values ('fixed')");
    assert_eq!(test_db.wait_for_run(&run, "result"), "\"a0a1b0b1c0c1\"");
}

#[test]
fn search_can_be_limited_to_one_tree() {
    let test_db = create_script_database(FLAKY_SCRIPT);
    let _daemon = test_db.start_daemon(&[]);
    let runs = [(); 2].map(|()| test_db.query("select submit('j')"));
    runs.iter().for_each(|run| assert_eq!(test_db.wait_for_run(run, "state"), "failed"));
    assert_eq!(test_db.query(&format!("select place, text from search('visited a1', {})", runs[0])), "log|visited a1");
    assert_eq!(test_db.query(&format!("select count(*) from search('broken', {})", runs[0])), "3");
    assert_eq!(test_db.query("select count(*) from search('broken')"), "6");
}

#[test]
fn key_deduplicates_tree_until_cleanup_deletes_it_in_background() {
    let test_db = create_script_database(
        "const run = () => job.map([0, 1]);
         function map(item) { if (item < 2) return job.map(Array(1500).fill(2)); if (job.runId % 100 == 0) { job.emit(1); print(1); } }",
    );
    let daemon = test_db.start_daemon(&[]);
    let submit_with_key = || test_db.query("select submit('j', key => 'once')");
    let run = submit_with_key();
    assert_eq!(submit_with_key(), run);
    assert_eq!(test_db.wait_for_run(&run, "state"), "succeeded");
    assert_eq!(submit_with_key(), run);
    drop(daemon);

    assert_eq!(test_db.query(&format!("select cleanup({run})")), "t");
    assert_eq!(test_db.query(&format!("select count(*) > 1000, bool_or(id = {run}) from run")), "t|f");
    let _daemon = test_db.start_daemon(&[]);
    wait_until_run_tables_are_empty(&test_db);
    assert_ne!(submit_with_key(), run);
}

#[test]
fn retention_deletes_only_completed_trees() {
    let test_db = create_script_database(
        "const run = (params) => params.plain ? 0 : job.map([0, 1, 2]), map = (n) => (n == 2 && gate('go'), n);
         const reduce = (results) => see([...results].join());",
    );
    let _daemon = test_db.start_daemon(&["--retention", "1s"]);
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows("select count(*) from run where state = 'succeeded'", "2");
    let newer_run = test_db.query("select submit_text('sql', 'select')");
    test_db.wait_for_rows(&format!("select count(*) from run where id = {newer_run}"), "0");
    test_db.wait_for_rows(
        &format!("select state from run where parent = {run} order by item"),
        "succeeded\nsucceeded\nrunning",
    );

    test_db.query("insert into opened values ('go')");
    test_db.wait_for_rows("select what from seen", "0,1,2");
    let last_run = test_db.query(r#"select submit('j', '{"plain": true}')"#);
    test_db.wait_for_rows("select id from run", &last_run);
}
