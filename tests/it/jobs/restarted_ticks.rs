//! A restarted or copied tick keeps its scheduled time.

use crate::support::database::TestDatabase;

#[test]
fn restarted_tick_keeps_scheduled_time_and_records_restart_event() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "select schedule('daily', 'cron:0 0 0 1 1 ? 2090-2099', $$
             function run() { if (!db.query('select from repaired').length) throw new Error('broken'); return job.map([1]); }
             function map() { return job.scheduled; }
             function reduce(results) { return [job.scheduled, ...results]; }$$, 'script');
         create table repaired ()",
    );
    test_db.wait_for_rows("select count(*) from _schedule", "1");
    test_db.query(
        "select _fire_ticks(array[job_id], array[next_tick], '{0}', '{null}', '{2020-01-06 03:00Z}', array[next_tick], '') from _schedule",
    );
    let run_id = test_db.query("select id from run");
    assert_eq!(test_db.wait_for_run(&run_id, "state"), "failed");

    test_db.query(&format!("insert into repaired default values; select restart({run_id})"));
    let expected = r#"["2020-01-06T03:00:00.000000Z", "2020-01-06T03:00:00.000000Z"]|t"#;
    assert_eq!(
        test_db.wait_for_run(&run_id, "result, total_ms < extract(epoch from now() - created) * 1000"),
        expected
    );
    let timeline_sql =
        format!("select string_agg(concat_ws(':', state, error), ' ' order by at) from run_event where run = {run_id}");
    assert_eq!(test_db.query(&timeline_sql), "waiting waiting:restarted running succeeded");
    assert_eq!(
        test_db.wait_for_run(&test_db.query(&format!("select run_as_new({run_id})")), "result, restarted is null"),
        expected
    );
}
