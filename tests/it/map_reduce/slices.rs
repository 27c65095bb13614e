//! Checkpoints, slices and output.

use super::maps::{create_script_database, deploy_script};
use crate::support::database::TestDatabase;

fn get_output(test_db: &TestDatabase, run: &str) -> String {
    test_db.query(&format!("select string_agg(row #>> '{{}}', ' ') from output({run}) row"))
}

#[test]
fn every_step_can_resume_and_starts_without_checkpoint() {
    let test_db = create_script_database(
        "function slices(name, done) { see(name + job.checkpoint); logger.warn(name); return job.checkpoint == 2 ? done() : job.resume(job.checkpoint + 1); }
         const run = () => slices('run', () => job.map([5])), map = (item) => slices('map', () => item);
         const onMapped = () => slices('on', () => {}), reduce = (results) => slices('reduce', () => [...results]);",
    );
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(
        test_db.wait_for_run(&test_db.query("select submit('j')"), "error, result, attempt, checkpoint, warnings"),
        "|[5]|1|2|9"
    );
    assert_eq!(
        test_db.query("select string_agg(what, ' ' order by n) from seen"),
        "runnull run1 run2 mapnull map1 map2 onnull on1 on2 reducenull reduce1 reduce2"
    );
}

#[test]
fn resume_releases_worker_and_without_state_keeps_checkpoint() {
    let test_db = create_script_database(
        "function run() {
           if (!job.checkpoint) job.save({at: 1});
           return db.query('select from seen').length ? job.checkpoint : job.resume();
         }",
    );
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows(&format!("select checkpoint from run where id = {run}"), r#"{"at": 1}"#);
    test_db.run_text("sql", "insert into seen default values", "state");
    assert_eq!(test_db.wait_for_run(&run, "result"), r#"{"at": 1}"#);
    let script = "function run() { if (job.checkpoint) return job.checkpoint; job.save('kept'); return job.resume(); }";
    assert_eq!(test_db.run_text("script", script, "result"), "\"kept\"");
}

#[test]
fn timeout_applies_per_slice() {
    let test_db = create_script_database(
        "function run() {
            job.sleep(job.checkpoint < 81 ? 100 : 1e6);
            if (job.checkpoint == 80) db.execute(`update pgjobd.job set timeout = '0.2 seconds'`);
            return job.resume(job.checkpoint + 1);
        }",
    );
    // The timeout is less than the total duration of the slices, and far more than one slice takes on a loaded machine.
    test_db.query("update job set timeout = '8 seconds'");
    let _daemon = test_db.start_daemon(&[]);
    let outcome = test_db.wait_for_run(&test_db.query("select submit('j')"), "checkpoint, error");
    assert!(outcome.starts_with("81|timed out after 200ms"), "{outcome}");
}

#[test]
fn checkpoint_and_emitted_rows_commit_or_roll_back_with_the_transaction() {
    let test_db = create_script_database(
        "function slice(name, isolation, fails) {
           db.transaction(() => {
             db.execute(`set transaction isolation level ${isolation}`);
             see(name);
             job.emit(name + 1);
             job.save(name);
             job.emit(name + 2);
             try { db.transaction(() => { job.emit('inner'); job.save('inner'); throw 0; }); } catch {}
             if (fails) { for (let i = 0; i < 6000; i++) job.emit('many'); throw 'rolled back'; }
           });
         }
         function run() {
           if (job.attempt == 2) return job.emit('from-' + job.checkpoint);
           job.emit('first');
           try { slice('a', 'read committed', true); } catch {}
           slice('b', 'repeatable read');
           job.emit('unsaved');
           slice('c', 'read committed', true);
         }",
    );
    test_db.query("update job set retries = 1");
    let _daemon = test_db.start_daemon(&[]);
    let run = test_db.query("select submit('j')");
    assert_eq!(test_db.wait_for_run(&run, "state, attempt, checkpoint"), "succeeded|2|\"b\"");
    assert_eq!(test_db.query("select what from seen"), "b");
    assert_eq!(get_output(&test_db, &run), "first b1 b2 from-b");
}

#[test]
fn canceled_slice_cannot_commit() {
    let test_db = create_script_database(
        "const run = () => db.transaction(() => {
           see('slice');
           job.save(1);
           db.execute('select pg_advisory_xact_lock(1)');
         });",
    );
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("select pg_advisory_lock(1)");
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows(
        "select count(*) from pg_stat_activity where wait_event = 'advisory' and datname = current_database()",
        "1",
    );
    test_db.query(&format!("select cancel({run}), pg_advisory_unlock(1)"));
    assert_eq!(test_db.wait_for_run(&run, "state, checkpoint, (select count(*) from seen)"), "canceled||0");
}

#[test]
fn unsuccessful_tree_has_no_output() {
    let test_db = create_script_database(
        "const run = () => job.map(['a', 'b']), map = (item) => job.emit(item);
         function reduce() { see('reduce'); gate('reduce'); throw 'no'; }",
    );
    let _daemon = test_db.start_daemon(&[]);
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows("select distinct what from seen", "reduce");
    assert_eq!(get_output(&test_db, &run), "");
    test_db.query("insert into opened values ('reduce')");
    assert_eq!(test_db.wait_for_run(&run, "state"), "failed");
    assert_eq!(get_output(&test_db, &run), "");
    assert_eq!(get_output(&test_db, &test_db.query("select id from run where item = 1")), "b");
}

#[test]
fn output_is_ordered_and_contains_only_rows_of_successful_attempts() {
    let test_db = create_script_database(
        "function run() { job.emit('head'); return job.map(['a', 'b', 'c', 'd'], {retries: 1, onError: 'continue'}); }
         function map(item) {
           job.emit(item);
           if (item == 'a') return job.map(['a1', 'a2'], {reduce: inner});
           if (item == 'c' || (item == 'b' && job.attempt == 1)) { for (let i = 0; i < 6000; i++) job.emit('lost'); throw 'no'; }
         }
         const inner = () => job.emit('a-end'), onMapped = () => job.emit('mapped'), reduce = () => job.emit('foot');",
    );
    let _daemon = test_db.start_daemon(&[]);
    let run = test_db.query("select submit('j')");
    assert_eq!(test_db.wait_for_run(&run, "state"), "succeeded");
    let expected = "head a a1 a2 mapped a-end b d mapped foot";
    assert_eq!(get_output(&test_db, &run), expected);
    for failed_only in [true, false] {
        test_db.query(&format!("select restart({run}, {failed_only})"));
        assert_eq!(test_db.wait_for_run(&run, "state"), "succeeded");
        assert_eq!(get_output(&test_db, &run), expected);
    }

    deploy_script(&test_db, "function run() { for (let n = 1; n <= 30000; n++) job.emit({n, pad: 'x'.repeat(100)}); }");
    let run = test_db.query("select submit('j')");
    assert_eq!(test_db.wait_for_run(&run, "state"), "succeeded");
    let rows_sql = format!("output({run}) with ordinality o (row, n)");
    assert_eq!(test_db.query(&format!("select count(*) from {rows_sql} where (row -> 'n')::int = n")), "30000");
}
