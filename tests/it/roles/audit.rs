//! `pgjobd.audit`: which changes it records, and which roles can read them.

use crate::support::tenants::MultiTenantFixture;

#[test]
fn changes_are_recorded_with_role_and_login() {
    let MultiTenantFixture { test_db, shop, bank, unprivileged_role: member, .. } = MultiTenantFixture::new();
    test_db.superuser.query(&format!("grant {shop} to {member}"));
    shop.create_job("report", "sql", "select 1");
    member.query("update textresource set value = 'select 2'; update job set retries = 0");
    member.query(&format!("set role {shop}; update job set retries = 3; reset role"));
    shop.query("begin; delete from textresource; rollback");
    test_db.query("delete from job");
    assert_eq!(
        shop.query("select role, login, kind, name, old, new from audit where action = 'update' order by id"),
        format!(
            "{member}|{member}|textresource|report|{{\"value\": \"select 1\"}}|{{\"value\": \"select 2\"}}\n\
             {shop}|{member}|job|report|{{\"retries\": 0}}|{{\"retries\": 3}}"
        )
    );
    test_db.query("truncate textresource");
    assert_eq!(
        shop.query("select role, action, kind, old ->> 'value', new ->> 'value' from audit where action <> 'update' order by id"),
        format!(
            "{shop}|insert|textresource||select 1\n{shop}|insert|job||\n{0}|delete|job||\n{0}|delete|textresource|select 2|",
            test_db.name
        )
    );
    assert_eq!(bank.query("select count(*) from audit"), "0");
    assert_eq!(
        test_db.query(&format!("select role, action from audit where name = '{bank}'")),
        format!("{}|grant", test_db.name)
    );
    for sql in ["delete from $", "update $ set message = ''", "insert into $ (message) values ('')"] {
        shop.assert_query_fails(&sql.replace('$', "audit"), "permission denied");
        shop.assert_query_fails(&sql.replace('$', "_audit"), "permission denied");
    }
    shop.assert_query_fails("alter table job disable trigger audit", "must be owner");
}

#[test]
fn actions_on_runs_and_by_runs_are_recorded() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    shop.create_job(
        "report",
        "script",
        "function run() { job.audit('checked', { n: 1 }); db.execute('update pgjobd.job set priority = 5'); job.sleep(1e6) }",
    );
    shop.query(&format!("update job set callers = '{{{caller}}}'"));
    let run = caller.query("select submit('report')");
    caller.query(&format!("select cancel({run}); select restart({run})"));
    shop.query(&format!("select cancel({run}); select cleanup({run})"));
    assert_eq!(
        shop.query(&format!("select role, action, name from audit where run = {run} order by id")),
        format!("{caller}|cancel|report\n{caller}|restart|report\n{shop}|cancel|report\n{shop}|cleanup|report")
    );

    let _daemon = test_db.start_daemon(&[]);
    let run = caller.query("select submit('report')");
    shop.wait_for_rows(
        &format!("select role, action, message, new from audit where by_run = {run} order by id"),
        &format!("{shop}|note|checked|{{\"n\": 1}}\n{shop}|update||{{\"priority\": 5}}"),
    );
    bank.query(&format!("set pgjobd.run = {run}; insert into job (name, type) values ('blame', 'sql')"));
    assert_eq!(bank.query("select name, by_run from audit"), "blame|");
    let run = bank.run_text("sql", "delete from pgjobd.job", "id");
    assert_eq!(bank.query("select by_run from audit where action = 'delete'"), run);
}
