//! The connections that a node opens before ticks fire.

use crate::support::database::TestDatabase;
use crate::support::wait_until;

#[test]
fn connections_are_prewarmed_within_limit_and_reused_by_ticks() {
    let test_db = TestDatabase::new();
    let role = test_db.create_role("shop");
    test_db.query(&format!("select grant_access('{role}')"));
    let shop = test_db.connect(&role);
    shop.query("select schedule('j' || n, 'cron:0 0 0 1 1 ? 2099', 'select pg_backend_pid() as pid') from generate_series(1, 5) n");
    let _daemon = test_db.start_daemon(&["--max-connections", "3"]);
    test_db.wait_for_rows("select count(next_tick) from _schedule", "5");

    // No tick can fire while this lock is held.
    let lock_holder = test_db.connect(&test_db.name);
    lock_holder.query("begin; select from _schedule for key share");
    let pids_sql = format!(
        "select pid from pg_stat_activity
         where usename = '{role}' and application_name like 'pgjobd%' and backend_start < now() - interval '1 second'"
    );
    let prewarmed_pids = wait_until(|| {
        test_db.query("update _schedule set next_tick = now() + interval '1 second'; select _notify_nodes('ticks')");
        Some(test_db.superuser.query(&pids_sql))
            .filter(|pids| pids.lines().count() == 3)
            .ok_or("expected exactly 3 prewarmed connections".into())
    });
    assert_eq!(test_db.query("select count(*) from run"), "0");

    lock_holder.query("commit");
    test_db.wait_for_rows("select count(distinct job) from run where state = 'succeeded'", "5");
    let used_pids = test_db.query("select result -> 0 ->> 'pid' from run where state = 'succeeded'");
    assert!(
        used_pids.lines().all(|pid| prewarmed_pids.lines().any(|prewarmed_pid| prewarmed_pid == pid)),
        "{used_pids} is not among {prewarmed_pids}"
    );
}
