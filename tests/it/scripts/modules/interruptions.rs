//! The end of one run, by return, cancel, timeout or fault, among other runs in the same process.

use super::{
    assert_fails_with, create_barrier_job, create_test_db, open_barrier, run_job, submit_run, submit_to_barrier,
    wait_for_outcome,
};
use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate};
use crate::support::wait_until;

/// The observer returns once another run's signal has been aborted.
const ABORT_SCRIPT: &str = "const aborted = Promise.withResolvers();
    export async function run({ isObserver, sql }, context) {
      const { signal } = context;
      signal.addEventListener('abort', () => aborted.resolve(signal.reason.name));
      await recordArrival(context);
      if (sql) await context.db.query(sql);
      await waitUntilOpen(context);
      return isObserver && [await aborted.promise, signal.aborted];
    }";

const FAULT_SCRIPT: &str = "export async function run({ fault }, context) {
      if (fault === 'spin') for (;;);
      if (fault === 'allocate') for (const objects = []; ; ) objects.push({ index: objects.length });
      await waitAtBarrier(context);
      return 'done';
    }";

#[test]
fn cancel_stops_only_its_run_and_aborts_its_signal() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    create_barrier_job(&test_db, "main", ABORT_SCRIPT);
    let gate = Gate::close(&test_db);
    let observer_id = submit_to_barrier(&test_db, "main", r#"{"isObserver": true}"#);
    let canceled_id = submit_to_barrier(&test_db, "main", &format!(r#"{{"sql": "{GATE_SQL}"}}"#));
    gate.wait_for_waiters(1);
    test_db.query(&format!("select cancel({canceled_id})"));
    assert_eq!(test_db.wait_for_run(&canceled_id, "state"), "canceled");
    gate.wait_for_waiters(0);
    open_barrier(&test_db);
    assert_eq!(test_db.wait_for_run(&observer_id, "attempt, result, error"), r#"1|["AbortError", false]|"#);
}

#[test]
fn timeout_stops_only_its_run_and_aborts_its_signal() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    create_barrier_job(&test_db, "main", ABORT_SCRIPT);
    let observer_id = submit_to_barrier(&test_db, "main", r#"{"isObserver": true}"#);
    // The observer keeps the timeout with which it was claimed.
    test_db.query("update job set timeout = '1s'");
    // On a loaded machine, a run can time out before its code starts.
    wait_until(|| {
        assert_fails_with(&run_job(&test_db, "main", "{}"), "time");
        (test_db.query("select count(*) > 1 from arrival") == "t").then_some(()).ok_or("no run has started".into())
    });
    open_barrier(&test_db);
    assert_eq!(test_db.wait_for_run(&observer_id, "attempt, result, error"), r#"1|["AbortError", false]|"#);
}

#[test]
fn timers_end_with_their_run() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    let text = "let tickCount = 0;
        export async function run({ startsTimers }, { job }) {
          if (startsTimers) {
            setTimeout(() => {}, 1e9);
            return new Promise((resolve) => setInterval(() => resolve(++tickCount > 0), 1));
          }
          const initialCount = tickCount;
          // A timer of 1 ms that was still active would fire before this one.
          await job.sleep(20);
          return [initialCount > 0, tickCount - initialCount];
        }";
    test_db.create_job("main", "script", text);
    assert_eq!(run_job(&test_db, "main", r#"{"startsTimers": true}"#), "true");
    assert_eq!(run_job(&test_db, "main", "{}"), "[true, 0]");
}

/// Submits a run with `fault` to a process that has five waiting runs, and asserts that those succeed in a later
/// attempt although the job has no retries. Returns the id of the run at fault.
fn submit_fault_among_waiting_runs(test_db: &TestDatabase, fault: &str) -> String {
    create_barrier_job(test_db, "main", FAULT_SCRIPT);
    test_db.query("update job set retries = 0");
    let waiting_ids = [(); 5].map(|()| submit_to_barrier(test_db, "main", "{}"));
    let faulty_id = submit_run(test_db, "main", &format!(r#"{{"fault": "{fault}"}}"#));
    test_db.wait_for_rows("select count(*) > 5 from arrival", "t");
    open_barrier(test_db);
    assert_eq!(waiting_ids.map(|run_id| wait_for_outcome(test_db, &run_id)), [r#""done""#; 5]);
    faulty_id
}

#[test]
fn spinning_run_does_not_fail_other_runs() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    let faulty_id = submit_fault_among_waiting_runs(&test_db, "spin");
    test_db.query(&format!("select cancel({faulty_id})"));
    assert_eq!(test_db.wait_for_run(&faulty_id, "state"), "canceled");
    assert_eq!(run_job(&test_db, "main", "{}"), r#""done""#);

    test_db.query("update job set timeout = '1s'");
    assert_fails_with(&run_job(&test_db, "main", r#"{"fault": "spin"}"#), "time");
}

#[test]
fn run_that_exhausts_memory_fails_alone() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&["--script-memory", "32MB"]);
    let faulty_id = submit_fault_among_waiting_runs(&test_db, "allocate");
    assert_fails_with(&wait_for_outcome(&test_db, &faulty_id), "32 MB of memory");
}
