//! What the concurrent runs of a module share, and what bounds their number.

use super::{create_barrier_job, create_test_db, open_barrier, run_job, submit_to_barrier, wait_for_outcome};
use crate::support::synchronization::wait_until_drained;

#[test]
fn top_level_state_is_shared_by_runs_of_one_job_only() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    let text = "let runCount = 0;
        export async function run(_, context) { runCount++; await waitAtBarrier(context); return runCount }";
    create_barrier_job(&test_db, "first", text);
    create_barrier_job(&test_db, "second", text);
    let run_ids = ["first", "second", "first", "second", "first"].map(|job| submit_to_barrier(&test_db, job, "{}"));
    open_barrier(&test_db);
    assert_eq!(run_ids.map(|run_id| wait_for_outcome(&test_db, &run_id)), ["3", "2", "3", "2", "3"]);
    assert_eq!(run_job(&test_db, "second", "{}"), "3");
}

#[test]
fn five_hundred_runs_in_flight_keep_their_own_logs_and_secret_masks() {
    // Each odd run reads the secret that the next run logs without reading it. All runs of a process resume from one
    // promise, which belongs to the first of them.
    const SCRIPT: &str = "let opened;
        export async function run({ n }, context) {
          const { job, logger } = context;
          logger.info('logger {}', n);
          if (n % 2 === 1) await job.secret(`key${n}`);
          await recordArrival(context);
          await (opened ??= waitUntilOpen(context));
          console.log(`console ${n}`);
          await new Promise((resolve) => setTimeout(() => resolve(console.log(`timer ${n}`)), 1));
          const secret = `<secret-${n % 2 === 1 ? n : n - 1}>`;
          logger.info(secret);
          return secret;
        }";
    let (test_db, secrets) = (create_test_db(), tempfile::tempdir().unwrap());
    for n in (1..=500).step_by(2) {
        std::fs::write(secrets.path().join(format!("key{n}")), format!("<secret-{n}>")).unwrap();
    }
    let _daemon = test_db.start_daemon(&["--workers", "2", "--secrets", secrets.path().to_str().unwrap()]);
    create_barrier_job(&test_db, "many", SCRIPT);
    test_db.query("select submit_many('many', array_agg(jsonb_build_object('n', n))) from generate_series(1, 500) n");
    test_db.wait_for_rows("select count(*), (select min(error) from run) from arrival", "500|");
    assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded");
    assert_eq!(test_db.query("select count(*) from run where state = 'running'"), "500");

    open_barrier(&test_db);
    wait_until_drained(&test_db);
    let mismatches = test_db.query(
        "select n, state, error, result, log
         from run r, cast(params ->> 'n' as int) n,
              concat(case n % 2 when 1 then '***' else format('<secret-%s>', n - 1) end) secret,
              lateral (select string_agg(message, ', ' order by l.id) as log from run_log l where l.run = r.id) logs
         where job = 'many' and (attempt, result #>> '{}', log)
               is distinct from (1, secret, format('logger %1$s, console %1$s, timer %1$s, %2$s', n, secret))
         limit 5",
    );
    assert_eq!(mismatches, "");
}

#[test]
fn script_concurrency_bounds_runs_of_all_jobs() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&["--script-concurrency", "3"]);
    let text = "export async function run(_, context) {
          await waitAtBarrier(context);
          const [{ n }] = await context.db.query(
            'with departed as (delete from arrival where run = $1) select count(*)::int as n from arrival',
            [context.job.runId]);
          return n;
        }";
    create_barrier_job(&test_db, "first", text);
    create_barrier_job(&test_db, "second", text);
    test_db.query("select submit('first'), submit('second') from generate_series(1, 20)");
    test_db.wait_for_rows("select count(*) from arrival", "3");
    assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded");
    assert_eq!(test_db.run_text("script", "function run() { return 'classic' }", "result"), r#""classic""#);
    open_barrier(&test_db);
    wait_until_drained(&test_db);
    assert_eq!(
        test_db.query("select state, count(*), max(result::int) from run where job in ('first', 'second') group by 1"),
        "succeeded|40|3"
    );
}

#[test]
fn runs_with_on_crash_fail_never_share_a_process() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&["--workers", "4"]);
    let text = "let activeCount = 0;
        export async function run(_, context) { activeCount++; await waitAtBarrier(context); return activeCount-- }";
    create_barrier_job(&test_db, "once", text);
    test_db.query("update job set on_crash = 'fail'");
    test_db.query("select submit('once') from generate_series(1, 10)");
    test_db.wait_for_rows("select count(*), count(distinct process_id) from arrival", "4|4");
    open_barrier(&test_db);
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select state, result, count(*) from run group by 1, 2"), "succeeded|1|10");
}
