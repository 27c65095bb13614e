//! The plans of the claim, completion and tick functions. A plan that is cached while the tables are small must not read
//! the unrelated rows of large tables later.

use crate::support::database::TestDatabase;

/// The planner settings of the daemon's own connections.
const PLANNER_SETTINGS: &str =
    "set plan_cache_mode = force_generic_plan; set enable_seqscan = off; set enable_bitmapscan = off";
const UNRELATED_ROW_COUNT: usize = 2_000;

/// Claims and completes one run of the job `measured`, and fires a tick of the newest job. Returns the names of the tables and
/// indexes from which these calls read more than 100 rows.
fn list_scanned_relations(test_db: &TestDatabase, node_id: &str) -> String {
    let run_id = test_db.query("select submit('measured')");
    test_db.query(
        "begin;
         create temp table rows_read on commit drop as
         select oid, relname, pg_stat_get_xact_tuples_returned(oid) as row_count
         from pg_class where relnamespace = 'pgjobd'::regnamespace and relkind in ('r', 'i')",
    );
    let claimed_ids = test_db.query(&format!(
        "select c.ids from _queue q, _claim_runs({node_id}, 7, q.rank, array[q.lane], array[q.id], '{{1}}', '{{1}}') c
         where q.id = {run_id} and c.ids is not null"
    ));
    assert_eq!(claimed_ids, format!("{{{run_id}}}"));
    test_db.query(&format!("select _complete_attempts('{{{run_id}}}', '{{7}}', '{{succeeded}}', '{{null}}')"));
    assert_eq!(test_db.query(&format!("select count(*) from _history where id = {run_id}")), "1");
    let fired_count = test_db.query(
        "select _fire_ticks(array[job_id], array[next_tick], '{0}', '{null}', array[next_tick],
                            array[next_tick + interval '1 day'], 'missed')
         from _schedule where job_id = (select max(job_id) from _schedule)",
    );
    assert_eq!(fired_count, "1");
    let names =
        test_db.query("select relname from rows_read where pg_stat_get_xact_tuples_returned(oid) > row_count + 100");
    test_db.query("commit");
    names
}

#[test]
fn claim_completion_and_tick_read_no_unrelated_rows() {
    let test_db = TestDatabase::new();
    let schedule_new_jobs = "insert into _schedule (job_id, \"interval\", timezone, next_tick)
                             select id, 'every 1 day', 'UTC', now() from job on conflict do nothing";
    test_db.create_job("measured", "sql", "select 1");
    test_db.query(&format!("update job set \"interval\" = 'every 1 day'; {schedule_new_jobs}; {PLANNER_SETTINGS}"));
    let node_id = test_db.query("select _renew_lease('node', 'x', 1, '1 hour', true, version, digest) from _schema");
    test_db.query("analyze _queue, _history, _schedule, _lane, job");
    assert_eq!(list_scanned_relations(&test_db, &node_id), "");

    test_db.query(&format!(
        "insert into textresource (name, type, value) values ('shared', 'sql', 'select 2');
         insert into job (name, type, resource, \"interval\")
         select 'other' || n, 'sql', 'shared', 'every 1 day' from generate_series(1, {UNRELATED_ROW_COUNT}) n;
         {schedule_new_jobs};
         select _cancel_runs(array(select submit(name) from job where name <> 'measured'), 'fills the history');
         select count(submit(name)) from job where name <> 'measured'"
    ));
    assert_eq!(list_scanned_relations(&test_db, &node_id), "");
}
