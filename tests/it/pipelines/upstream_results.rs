//! Which upstream results a run reads: those of one schedule period, and the same ones in every attempt.

use super::{refresh_job, wait_until_idle};
use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate};

const SUMMARIES_SQL: &str = "select string_agg(result -> 0 ->> 'days', ' ' order by id) from run where job = 'summary'";
/// A script that returns the name in the table `day`, or throws if the table `broken` contains its job's name.
const RETURN_DAY_SCRIPT: &str = "function run() {
    if (db.query('select from broken where name = $1', [job.name]).length) throw new Error('broken');
    return db.query('select name from day')[0].name;
}";

/// `early` and `late` are nightly jobs, an hour apart, and `summary` depends on `upstream_jobs`.
struct NightlyPipeline(TestDatabase);

impl NightlyPipeline {
    fn new(upstream_jobs: [&str; 2]) -> NightlyPipeline {
        let test_db = TestDatabase::new();
        test_db.query("create table broken (name text); create table day as select '' as name");
        for name in ["early", "late", "after_early", "after_late"] {
            test_db.create_job(name, "script", RETURN_DAY_SCRIPT);
        }
        let [first_upstream, second_upstream] = upstream_jobs;
        test_db.create_job("summary", "sql", &format!("select (pgjobd.upstream('{first_upstream}') #>> '{{}}') || '+' || (pgjobd.upstream('{second_upstream}') #>> '{{}}') as days"));
        test_db.query(&format!(
            "update job set interval = 'cron:0 0 0 1 1 ? 2090-2099' where name in ('early', 'late');
             update job set after = array[substr(name, 7)] where name like 'after%';
             update job set after = '{{{first_upstream}, {second_upstream}}}' where name = 'summary'"
        ));
        NightlyPipeline(test_db)
    }

    /// Simulates the passing of `hours` by moving all stored times back.
    fn advance_clock(&self, hours: u32) {
        let subtract_sql = format!("- interval '{hours} hours'");
        self.0.query(&format!(
            "update _schedule set last_tick = last_tick {subtract_sql}, next_tick = greatest(next_tick {subtract_sql}, now() + interval '10 minutes');
             update _job_dependency set scheduled = scheduled {subtract_sql}; update _history set scheduled = scheduled {subtract_sql};
             update _upstream_result set scheduled = scheduled {subtract_sql}"
        ));
    }

    /// Fires a tick of `job` now, with the next one in 24 hours.
    fn fire_tick(&self, job: &str) {
        let fired_count = self.0.query(&format!(
            "select _fire_ticks(array[job_id], array[next_tick], '{{0}}', '{{null}}', array[now()], array[now() + interval '24 hours'], '')
             from _schedule where job_id = (select id from job where name = '{job}')"
        ));
        assert_eq!(fired_count, "1");
        wait_until_idle(&self.0);
        self.0.wait_for_rows("select count(*) from _pending_success", "0");
        wait_until_idle(&self.0);
    }

    fn run_nightly_jobs(&self, day: &str, broken_job: &str) {
        self.0.wait_for_rows("select count(*) from _schedule", "2");
        self.0.query(&format!("update day set name = '{day}'; insert into broken values ('{broken_job}')"));
        self.fire_tick("early");
        self.advance_clock(1);
        self.fire_tick("late");
        self.0.query("delete from broken");
        self.advance_clock(23);
    }
}

#[test]
fn night_after_failure_reads_only_results_of_that_night() {
    let direct_cases = ["early", "late"].map(|broken_job| (["early", "late"], broken_job));
    let indirect_cases =
        ["early", "after_early", "after_late"].map(|broken_job| (["after_early", "after_late"], broken_job));
    for (upstream_jobs, broken_job) in direct_cases.into_iter().chain(indirect_cases) {
        let pipeline = NightlyPipeline::new(upstream_jobs);
        let _daemon = pipeline.0.start_daemon(&[]);
        for (day, broken_job) in [("sun", ""), ("mon", broken_job), ("tue", ""), ("wed", "")] {
            pipeline.run_nightly_jobs(day, broken_job);
        }
        assert_eq!(pipeline.0.query(SUMMARIES_SQL), "sun+sun tue+tue wed+wed", "{broken_job} fails on Monday");
    }
}

#[test]
fn restart_or_submit_of_the_failed_job_completes_its_night() {
    for (broken_job, repair_sql) in [("early", "restart(id)"), ("late", "restart(id)"), ("early", "submit(job)")] {
        let pipeline = NightlyPipeline::new(["early", "late"]);
        let _daemon = pipeline.0.start_daemon(&[]);
        pipeline.run_nightly_jobs("mon", broken_job);
        pipeline.0.query(&format!("select {repair_sql} from run where state = 'failed'"));
        pipeline.0.wait_for_rows(SUMMARIES_SQL, "mon+mon");
        pipeline.run_nightly_jobs("tue", "");
        assert_eq!(pipeline.0.query(SUMMARIES_SQL), "mon+mon tue+tue");
    }
}

#[test]
fn extra_run_of_one_job_does_not_shift_later_nights() {
    let pipeline = NightlyPipeline::new(["early", "late"]);
    let _daemon = pipeline.0.start_daemon(&[]);
    pipeline.run_nightly_jobs("mon", "");
    refresh_job(&pipeline.0, "late", "id");
    pipeline.0.query("update _job_dependency set scheduled = scheduled - interval '12 hours' where upstream = 'late'");
    pipeline.run_nightly_jobs("tue", "");
    assert_eq!(pipeline.0.query(SUMMARIES_SQL), "mon+mon tue+tue");
}

#[test]
fn upstream_has_one_value_in_all_attempts_children_and_restarts() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("source", "script", "function run() { return job.runId; }");
    test_db.create_job(
        "reader",
        "script",
        &format!(
            "function run() {{
                 const before = job.upstream('source');
                 db.query('{GATE_SQL}');
                 const inSql = db.query(\"select pgjobd.upstream('source') as value\")[0].value;
                 if (job.attempt === 1 && !db.query('select from seen').length) {{
                     db.execute('insert into seen values ($1), ($2), ($3)', [before, inSql, job.upstream('source')]);
                     throw new Error('first attempt');
                 }}
                 return job.map([before]);
             }}
             function map(item) {{ return [item, job.upstream('source')]; }}
             function reduce(results) {{ return [...results, job.upstream('source')]; }}"
        ),
    );
    test_db.query("create table seen (value bigint); update job set after = '{source}', retries = 1, concurrency = 1 where name = 'reader'");
    let gate = Gate::close(&test_db);
    let first_source_run = test_db.query("select submit('source')");
    gate.wait_for_waiters(1);
    let reader_run = test_db.query("select id from run where job = 'reader'");
    let second_source_run = test_db.wait_for_run(&test_db.query("select submit('source')"), "id");
    gate.open();

    let expected = format!("[[{first_source_run}, {first_source_run}], {first_source_run}]");
    assert_eq!(test_db.wait_for_run(&reader_run, "result"), expected);
    assert_eq!(test_db.query("select distinct value from seen"), first_source_run);
    let later_result_sql =
        format!("select result from run where job = 'reader' and parent is null and id > {reader_run}");
    test_db.wait_for_rows(
        &later_result_sql,
        &format!("[[{second_source_run}, {second_source_run}], {second_source_run}]"),
    );
    test_db.query(&format!("select restart({reader_run})"));
    assert_eq!(test_db.wait_for_run(&reader_run, "result"), expected);
}
