//! Automatic deletion of expired runs, texts, nodes and audit items.

use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate, wait_until_drained};

#[test]
fn retention_deletes_expired_runs_except_last_of_each_job() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--retention", "1s"]);
    let gate = Gate::close(&test_db);
    test_db.create_job("wordy", "sql", "do $$ begin raise notice 'a'; perform pgjobd.progress(1); end $$");
    let running_run = test_db.query(&format!("select submit_text('sql', '{GATE_SQL}')"));
    let waiting_run = test_db.query("select submit('wordy', run_at => now() + interval '1 day')");
    let last_run = test_db.query("select max(submit('wordy', key => n::text)) from generate_series(1, 2500) n");
    test_db.query("select submit_text('sql', 'select 1 / 0')");
    test_db.wait_for_rows("select id from run order by id", &format!("{running_run}\n{waiting_run}\n{last_run}"));
    test_db.wait_for_rows("select last_state from job_status", "succeeded");
    for table in ["_log", "_progress", "_key"] {
        test_db.wait_for_rows(&format!("select run from {table}"), &last_run);
    }
    assert_eq!(test_db.query(&format!("select submit('wordy', key => '1') > {last_run}")), "t");
    gate.open();
    test_db.query("delete from job");
    test_db.wait_for_rows("select count(*) from run", "0");
}

#[test]
fn default_retention_is_30_days_and_skips_locked_runs() {
    let test_db = TestDatabase::new();
    test_db.query(
        "select cancel(submit_text('sql', 'select', jsonb_build_object('days', d))) from unnest('{40,31,29}'::int[]) d",
    );
    test_db.query(
        "update _history set created = now() - interval '50 days', completed = now() - (params ->> 'days')::int * interval '1 day'",
    );
    let lock_holder = test_db.connect(&test_db.name);
    assert_eq!(lock_holder.query("begin; select restart(id) from run where params = '{\"days\": 40}'"), "t");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select params -> 'days' from run order by id", "40\n29");
    assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded");
    lock_holder.query("commit");
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select state from run where params = '{\"days\": 40}'"), "succeeded");
}

#[test]
fn unreferenced_texts_and_nodes_are_deleted() {
    let test_db = TestDatabase::new();
    let mut first_node = test_db.start_daemon(&[]);
    test_db.create_job("kept", "sql", "select 'ran'");
    let run_id = test_db.query("select submit('kept')");
    let expected = test_db.wait_for_run(&run_id, "node, version");
    test_db.create_job("kept", "sql", "select 'never ran'");
    test_db.create_job("kept", "sql", "select 'current'");
    let mut idle_node = test_db.start_daemon(&[]);
    for daemon in [&mut first_node, &mut idle_node] {
        daemon.send_signal(rustix::process::Signal::TERM);
        daemon.wait_for_exit();
    }
    test_db.query(
        "update _text set used = used - interval '1 year'; update _node set stopped = now() - interval '1 year'",
    );
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select value from _text order by id", "select 'ran'\nselect 'current'");
    test_db.wait_for_rows("select count(*) from _node", "2");
    assert_eq!(test_db.wait_for_run(&run_id, "node, version"), expected);
}

#[test]
fn longest_retention_applies_and_node_without_setting_inherits_it() {
    let test_db = TestDatabase::new();
    let stop_daemon = |mut daemon: Daemon| {
        daemon.send_signal(rustix::process::Signal::TERM);
        daemon.wait_for_exit();
        test_db.query("update _node set heartbeat = heartbeat - interval '40 minutes'");
    };
    // A retention pass follows each daemon start. The deletion of the oldest run and audit item shows that it has
    // completed.
    let run_retention_pass = |args: &[&str], expected_counts: &str| {
        test_db.query(
            "select cancel(submit_text('sql', 'select', jsonb_build_object('days', d))) from unnest('{1000, 100}'::int[]) d;
             update _history set created = now() - interval '3 years', completed = now() - (params ->> 'days')::int * interval '1 day';
             update _audit a set at = now() - (params ->> 'days')::int * interval '5 days' from _history h where h.id = a.run",
        );
        let daemon = test_db.start_daemon(args);
        test_db.wait_for_rows("select count(*) from _audit where at < now() - interval '10 years'", "0");
        assert_eq!(
            test_db.query("select (select count(*) from run), count(*) from _audit"),
            expected_counts,
            "{args:?}"
        );
        stop_daemon(daemon);
    };
    let short_retention_args = ["--retention", "7days", "--audit-retention", "7days"];
    run_retention_pass(&["--retention", "1year", "--audit-retention", "2years"], "1|1");
    test_db.query("update _node set heartbeat = heartbeat - interval '1 week'");
    run_retention_pass(&[], "2|2");
    run_retention_pass(&short_retention_args, "3|3");
    run_retention_pass(&short_retention_args, "0|0");
}
