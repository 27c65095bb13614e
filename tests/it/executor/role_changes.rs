//! Changes to a role or a database apply to pooled job connections.

use super::{build_query_script, run_job};
use crate::support::database::TestDatabase;
use crate::support::tenants::Role;

const READ_SESSION: &str = "select concat_ws(' ', session_user, current_setting('work_mem')) as session";

fn add_jobs(tenant: &Role) {
    tenant.create_job("sql", "sql", READ_SESSION);
    tenant.create_job("script", "script", &build_query_script(READ_SESSION));
}

#[track_caller]
fn assert_session(tenant: &Role, work_mem: &str) {
    for job in ["sql", "script"] {
        assert_eq!(run_job(tenant, job, "error, result -> 0 ->> 'session'"), format!("|{tenant} {work_mem}"), "{job}");
    }
}

fn build_connection_count_query(role: &Role) -> String {
    format!("select count(*) from pg_stat_activity where usename = '{role}' and application_name ~ '^pgjobd '")
}

#[test]
fn new_settings_apply_to_the_next_run() {
    let test_db = TestDatabase::new();
    let tenant = Role::create_tenant(&test_db, "shop");
    add_jobs(&tenant);
    let _daemon = test_db.start_daemon(&[]);
    assert_session(&tenant, "4MB");
    for (target, work_mem) in [
        (format!("database {}", test_db.name), "5MB"),
        (format!("role {tenant}"), "6MB"),
        (format!("role {tenant} in database {}", test_db.name), "7MB"),
    ] {
        test_db.superuser.query(&format!("alter {target} set work_mem = '{work_mem}'"));
        assert_session(&tenant, work_mem);
    }
}

#[test]
fn nologin_makes_the_next_runs_wait() {
    let test_db = TestDatabase::new();
    let tenant = Role::create_tenant(&test_db, "shop");
    add_jobs(&tenant);
    let _daemon = test_db.start_daemon(&[]);
    for job in ["sql", "script"] {
        assert_session(&tenant, "4MB");
        test_db.superuser.query(&format!("alter role {tenant} nologin"));
        let run = tenant.query(&format!("select submit('{job}')"));
        tenant.wait_for_rows(
            &format!("select state, waiting_for ~ 'not permitted to log in' from run where id = {run}"),
            "waiting|t",
        );
        test_db.superuser.query(&format!("alter role {tenant} login"));
        assert_eq!(tenant.wait_for_run(&run, "state, attempt"), "succeeded|1");
    }
}

#[test]
fn idle_connection_of_a_changed_role_is_closed() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for (name, change) in [("disabled", "nologin".to_owned()), ("renamed", format!("rename to {}_new", test_db.name))] {
        let tenant = Role::create_tenant(&test_db, name);
        let pid = tenant.run_text("sql", "select pg_backend_pid() as pid", "result -> 0 -> 'pid'");
        assert_ne!(test_db.query(&build_connection_count_query(&tenant)), "0");
        test_db.superuser.query(&format!("alter role {tenant} {change}"));
        test_db.wait_for_rows(&format!("select count(*) from pg_stat_activity where pid = {pid}"), "0");
    }
}

#[test]
fn recreated_role_gets_new_connections() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for _ in 0..2 {
        let tenant = Role::create_tenant(&test_db, "shop");
        add_jobs(&tenant);
        assert_session(&tenant, "4MB");
        test_db.query(&format!("select revoke_access('{tenant}')"));
        test_db.superuser.query(&format!("drop role {tenant}"));
    }
}

#[test]
fn idle_connection_to_another_database_does_not_block_its_drop() {
    let test_db = TestDatabase::new();
    let other_database = format!("{}_other", test_db.name);
    test_db.superuser.query(&format!("create database {other_database}"));
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("there", "sql", "select");
    test_db.query(&format!("update job set database = '{other_database}'"));
    assert_eq!(run_job(&test_db, "there", "state"), "succeeded");
    test_db.superuser.wait_for_rows(&format!("drop database {other_database}"), "");
}
