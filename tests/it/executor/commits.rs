//! How a SQL job commits, and how often its statements start.

use super::{run_job, submit_numbered};
use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate, wait_until_drained};

#[test]
fn job_commits_with_the_configured_synchronous_commit() {
    let test_db = TestDatabase::new();
    test_db.query(
        "create table written (setting text); create table at_commit (setting text);
         create function record_setting() returns trigger language plpgsql as $$
             begin insert into at_commit values (current_setting('synchronous_commit')); return null; end $$;
         create constraint trigger record_setting after insert on written initially deferred
             for each row execute function record_setting()",
    );
    test_db.query(&format!("alter role {} set synchronous_commit = local", test_db.name));
    test_db.create_job("pipelined", "sql", "insert into written default values");
    test_db.create_job("query", "sql", "insert into written default values returning 1");
    test_db.create_job("opts_out", "sql", "set local synchronous_commit = off; insert into written default values");
    for (job, count) in [("pipelined", 100), ("query", 10), ("opts_out", 1)] {
        submit_numbered(&test_db, job, count);
    }
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select setting, count(*) from at_commit group by 1 order by 1"), "local|110\noff|1");
}

/// Runs `text` after a `nextval`. Returns the run's state, its `exactly_once`, and how often the text started.
fn count_starts(test_db: &TestDatabase, on_crash: &str, text: &str) -> String {
    test_db.create_job("counted", "sql", &format!("select nextval('starts'); {text}"));
    test_db.query(&format!("update job set on_crash = '{on_crash}'; alter sequence starts restart"));
    run_job(test_db, "counted", "state, exactly_once, (select last_value from starts)")
}

#[test]
fn text_with_explicit_transaction_control_starts_once() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "create sequence starts; create table t (n int); create index i on t (n); create schema empty;
         create table parent (n int) partition by list (n); create table child partition of parent for values in (1)",
    );
    for text in [
        "reindex index concurrently i",
        "reindex (concurrently) table t",
        "reindex schema empty",
        "cluster",
        "alter table parent detach partition child concurrently",
        "do $$ begin insert into t values (1); commit; end $$",
    ] {
        assert_eq!(count_starts(&test_db, "retry", text), "succeeded|f|1", "{text}");
    }
    assert_eq!(count_starts(&test_db, "retry", "deallocate all"), "succeeded|t|1");
}

#[test]
fn on_crash_fail_never_starts_a_text_twice() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "create sequence starts; create type mood as enum ('sad');
         create procedure commits() language plpgsql as $$ begin commit; end $$;
         create procedure delegates() language plpgsql as $$ begin call public.commits(); end $$;
         create procedure stays() language plpgsql as $$ begin raise notice 'commit;'; end $$",
    );
    let uses_new_value = "alter type mood add value 'glad'; select 'glad'::mood";
    for (text, expected) in [
        ("call commits()", "succeeded|f|1"),
        ("do $$ begin CALL Delegates(); end $$", "succeeded|f|1"),
        ("call stays()", "succeeded|t|1"),
        (uses_new_value, "failed|t|1"),
    ] {
        assert_eq!(count_starts(&test_db, "fail", text), expected, "{text}");
    }
    assert!(
        test_db.query("select error from run where state = 'failed'").contains(r#"Begin it with "BEGIN; COMMIT;""#)
    );
    assert_eq!(count_starts(&test_db, "fail", &format!("BEGIN; COMMIT; {uses_new_value}")), "succeeded|f|1");
}

#[test]
fn serializable_runs_do_not_conflict_through_commit_markers() {
    let test_db = TestDatabase::new();
    test_db.query("create table written (n int)");
    test_db.query(&format!("alter role {} set default_transaction_isolation = serializable", test_db.name));
    test_db.create_job("query", "sql", "select 1");
    test_db.create_job("write", "sql", "insert into written values (1)");
    submit_numbered(&test_db, "query", 2_000);
    submit_numbered(&test_db, "write", 1_000);
    let _daemon = test_db.start_daemon(&[]);
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select state, attempt, count(*) from run group by 1, 2"), "succeeded|1|3000");
    assert_eq!(test_db.query("select count(*) from written"), "1000");
}

#[test]
fn conflict_on_the_runs_row_uses_no_retry() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table written (n int)");
    let checkpoint = format!("db.execute('{GATE_SQL}'); db.execute('insert into written values (1)'); job.save(1)");
    for isolation in ["repeatable read", "serializable"] {
        let set = format!("set transaction isolation level {isolation}");
        test_db.create_job("sql", "sql", &format!("{set}; {GATE_SQL}; insert into written values (1)"));
        test_db.create_job(
            "script",
            "script",
            &format!("function run() {{ db.transaction(() => {{ db.execute('{set}'); {checkpoint} }}) }}"),
        );
        let gate = Gate::close(&test_db);
        let runs = test_db.query("select submit(name) from job");
        gate.wait_for_waiters(2);
        test_db.query("update _queue set description = 'changed' where node is not null");
        gate.open();
        for run in runs.lines() {
            assert_eq!(test_db.wait_for_run(run, "state, attempt"), "succeeded|2", "{isolation}");
        }
    }
    assert_eq!(test_db.query("select count(*) from written"), "4");
}

#[test]
fn conflict_on_the_jobs_own_row_is_a_failure() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table counter as select 0 as n");
    test_db.create_job(
        "add",
        "sql",
        &format!("set transaction isolation level serializable; {GATE_SQL}; update counter set n = 1"),
    );
    let gate = Gate::close(&test_db);
    let run = test_db.query("select submit('add')");
    gate.wait_for_waiters(1);
    test_db.query("update counter set n = 2");
    gate.open();
    assert_eq!(test_db.wait_for_run(&run, "state, attempt, error ~ 'could not serialize'"), "failed|1|t");
}
