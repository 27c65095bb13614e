//! Short runs share batches and connections, which must not affect the behaviour of any run.

use crate::support::database::TestDatabase;

fn submit_runs(test_db: &TestDatabase, job: &str, run_count: usize) {
    test_db.query(&format!(
        "select submit_many('{job}', array(select jsonb_build_object('n', n) from generate_series(1, {run_count}) n))"
    ));
}

fn wait_for_all_runs(test_db: &TestDatabase) {
    test_db.wait_for_rows("select count(*) from run where completed is null", "0");
}

/// Defines `pollute_session`, which fails if it finds session state from an earlier call and then creates that state.
/// Only some calls prepare a statement.
const SESSION_STATE_SQL: &str = "
    create table seen (n integer);
    create function pollute_session(n integer, may_prepare boolean) returns integer language plpgsql as $$
    begin
        assert current_setting('work_mem') <> '77MB' and current_setting('transaction_isolation') = 'read committed';
        assert not exists (select from pg_locks where locktype = 'advisory' and classid <> 1885825647 and pid = pg_backend_pid());
        assert not exists (select from pg_prepared_statements where from_sql);
        create temp table scratch ();
        perform pg_advisory_lock(n), set_config('work_mem', '77MB', false);
        if n % 50 = 0 then
            set default_transaction_isolation = 'serializable';
        elsif n % 100 < 3 and may_prepare then
            execute 'prepare mine as select 1';
        end if;
        return n;
    end $$";

#[test]
fn pipelined_run_inherits_no_session_state() {
    let test_db = TestDatabase::new();
    test_db.query(SESSION_STATE_SQL);
    test_db.create_job(
        "sql",
        "sql",
        "insert into seen values (public.pollute_session((pgjobd.params() ->> 'n')::integer, true))",
    );
    test_db.create_job(
        "script",
        "script",
        "function run({n}) {
           db.execute('insert into seen values (pollute_session($1, false))', [-n]);
           if (n % 100 < 3) db.execute('PREPARE mine as select 1');
         }",
    );
    submit_runs(&test_db, "sql", 400);
    submit_runs(&test_db, "script", 400);
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    wait_for_all_runs(&test_db);
    assert_eq!(test_db.query("select distinct state, error, attempt from run"), "succeeded||1");
    assert_eq!(test_db.query("select count(*), count(distinct n) from seen"), "800|800");
    test_db.wait_for_rows(
        "select count(*) from pg_locks l join pg_database d on d.oid = l.database
                where locktype = 'advisory' and classid <> 1885825647 and datname = current_database()",
        "0",
    );
}

#[test]
fn statement_prepared_in_sql_function_does_not_leak_to_next_script() {
    let test_db = TestDatabase::new();
    test_db.query(SESSION_STATE_SQL);
    test_db.create_job(
        "script",
        "script",
        "function run({n}) { db.execute('insert into seen values (pollute_session($1, true))', [n]) }",
    );
    submit_runs(&test_db, "script", 400);
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    wait_for_all_runs(&test_db);
    assert_eq!(test_db.query("select distinct state, error from run"), "succeeded|");
    assert_eq!(test_db.query("select count(*), count(distinct n) from seen"), "400|400");
}

#[test]
fn deallocate_in_script_duplicates_no_effect() {
    let test_db = TestDatabase::new();
    test_db.query(
        "create table seen (job text, n integer);
         create function deallocate_all() returns void language plpgsql as $$ begin execute 'deallocate all'; end $$",
    );
    let insert_call = "db.execute('insert into seen values ($1, $2)', [job.name, n])";
    for (job, body) in [
        ("openly", format!("{insert_call}; if (n % 37 == 0) db.execute('DEALLOCATE ALL')")),
        ("hidden", format!("{insert_call}; if (n % 37 == 0) db.execute('select deallocate_all()')")),
        (
            "between",
            format!("db.transaction(() => {{}}); db.execute('discard all'); db.transaction(() => {insert_call})"),
        ),
    ] {
        test_db.create_job(job, "script", &format!("function run({{n}}) {{ {body} }}"));
        submit_runs(&test_db, job, if job == "between" { 3 } else { 300 });
    }
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    wait_for_all_runs(&test_db);
    assert_eq!(test_db.query("select count(*), count(distinct (job, n)) from seen"), "603|603");
    assert_eq!(test_db.query("select distinct state, attempt from run"), "succeeded|1");
}

#[test]
fn statement_or_commit_error_fails_only_its_own_run() {
    let test_db = TestDatabase::new();
    test_db.query("create table seen (n integer check (n % 70 <> 0) unique deferrable initially deferred)");
    test_db.query("insert into seen values (333), (777)");
    test_db.create_job("write", "sql", "insert into seen values ((pgjobd.params() ->> 'n')::integer)");
    submit_runs(&test_db, "write", 1_000);
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    wait_for_all_runs(&test_db);
    let failure_condition = "(params ->> 'n')::integer % 70 = 0 or params ->> 'n' in ('333', '777')";
    assert_eq!(
        test_db.query(&format!(
            "select {failure_condition}, state, count(*), sum(row_count), count(error) from run group by 1, 2 order by 1"
        )),
        "f|succeeded|984|984|0\nt|failed|16||16"
    );
    assert_eq!(test_db.query("select count(*) from seen"), "986");
}

#[test]
fn blocked_run_neither_delays_nor_repeats_other_runs() {
    let test_db = TestDatabase::new();
    test_db.query("create table seen (n integer primary key, start serial)");
    let blocker = test_db.connect(&test_db.name);
    let blocker_pid = blocker.query("begin; insert into seen values (1500, 0), (1700, 0); select pg_backend_pid()");
    test_db.create_job("write", "sql", "insert into seen values ((pgjobd.params() ->> 'n')::integer)");
    submit_runs(&test_db, "write", 2_000);
    let _daemon = test_db.start_daemon(&["--workers", "3"]);
    test_db.wait_for_rows("select params ->> 'n' from run where completed is null order by 1", "1500\n1700");
    // All other runs may finish before these two start.
    let blocked_count_sql =
        format!("select count(*) from pg_stat_activity where {blocker_pid} = any (pg_blocking_pids(pid))");
    test_db.wait_for_rows(&blocked_count_sql, "2");

    test_db.query("select cancel(id) from run where params ->> 'n' = '1700'");
    test_db.wait_for_rows("select state from run where params ->> 'n' = '1700'", "canceled");
    blocker.query("rollback");
    wait_for_all_runs(&test_db);
    assert_eq!(test_db.query("select count(*), (select last_value from seen_start_seq) from seen"), "1999|2000");
}
