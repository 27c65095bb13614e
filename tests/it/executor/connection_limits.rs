//! Runs whose role gets few connections, or none.

use super::{build_query_script, submit_numbered};
use crate::support::database::TestDatabase;
use crate::support::synchronization::wait_until_drained;
use crate::support::tenants::Role;

const INSERT: &str = "insert into written values (1)";

/// Returns a tenant with the jobs `sql` and `script`. Its own connection is open, and counts against the limit.
fn create_tenant(test_db: &TestDatabase, connection_limit: usize) -> Role {
    let tenant = Role::create_tenant(test_db, "shop");
    test_db.query("create table written (n int); grant all on written to public");
    tenant.create_job("sql", "sql", INSERT);
    tenant.create_job("script", "script", &build_query_script(INSERT));
    test_db.superuser.query(&format!("alter role {tenant} connection limit {connection_limit}"));
    tenant
}

#[test]
fn runs_without_a_connection_wait_with_a_problem_and_hold_no_worker() {
    let test_db = TestDatabase::new();
    let tenant = create_tenant(&test_db, 0);
    for job in ["sql", "script"] {
        submit_numbered(&tenant, job, 20);
    }
    let daemon = test_db.start_daemon(&["--workers", "2"]);
    tenant.wait_for_rows("select bool_and(problem ~ 'too many connections.*CONNECTION LIMIT') from job_status", "t");
    tenant.wait_for_rows(
        "select state, attempt, waiting_for ~ 'no connection', count(*) from run group by 1, 2, 3",
        "waiting|0|t|40",
    );
    daemon.wait_for_log("too many connections for role");
    assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded");

    test_db.superuser.query(&format!("alter role {tenant} connection limit -1"));
    wait_until_drained(&test_db);
    assert_eq!(tenant.query("select state, attempt, count(*) from run group by 1, 2"), "succeeded|1|40");
    assert_eq!(test_db.query("select count(*), (select count(problem) from job_status) from written"), "40|0");
}

#[test]
fn one_off_texts_without_a_connection_do_not_block_those_of_other_roles() {
    let test_db = TestDatabase::new();
    let tenant = create_tenant(&test_db, 0);
    tenant.query("select submit_text(type, value) from textresource, generate_series(1, 5)");
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded");
    tenant.wait_for_rows("select bool_or(waiting_for ~ '^a connection: .*too many connections') from run", "t");

    test_db.superuser.query(&format!("alter role {tenant} connection limit -1"));
    wait_until_drained(&test_db);
    assert_eq!(tenant.query("select state, attempt, count(*) from run group by 1, 2"), "succeeded|1|10");
    assert_eq!(test_db.query("select count(*) from written"), "10");
}

#[test]
fn tick_waits_for_a_connection() {
    let test_db = TestDatabase::new();
    let tenant = create_tenant(&test_db, 0);
    tenant.query("select submit('sql')");
    let _daemon = test_db.start_daemon(&[]);
    tenant.wait_for_rows("select bool_and(problem ~ 'no connection') from job_status", "t");
    tenant.query("update job set interval = 'every 1 second' where name = 'script'");
    tenant.wait_for_rows("select count(*) from run where trigger = 'schedule' and state = 'waiting'", "1");
    assert_eq!(tenant.query("select count(*) from run where state = 'skipped' and error ~ 'no connection'"), "0");
}

#[test]
fn role_with_one_free_connection_drains_its_backlog() {
    let test_db = TestDatabase::new();
    let tenant = create_tenant(&test_db, 2);
    tenant.create_job("slow", "sql", &format!("select pg_sleep(0.4); {INSERT}"));
    for (job, count) in [("sql", 500), ("script", 50), ("slow", 6)] {
        submit_numbered(&tenant, job, count);
    }
    let _daemon = test_db.start_daemon(&[]);
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select state, attempt, count(*) from run group by 1, 2"), "succeeded|1|556");
    assert_eq!(test_db.query("select count(*) from written"), "556");
    tenant.wait_for_rows("select count(problem) from job_status", "0");
}
