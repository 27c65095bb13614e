//! Roles that are renamed, dropped and created again, and memberships that do not allow SET ROLE.

use crate::support::daemon::create_http_client;
use crate::support::database::{SqlClient, TestDatabase};
use crate::support::synchronization::run_conflicting_statements;
use crate::support::tenants::Role;

const VISIBLE_COUNTS_SQL: &str = "select (select count(*) from job), (select count(*) from textresource), (select count(*) from run),
                                     (select count(*) from text_version), (select count(*) from audit), (select count(*) from token)";

fn drop_role(test_db: &TestDatabase, role: &Role) {
    test_db.superuser.query(&format!("drop owned by {role}; drop role {role}"));
}

/// Returns the table columns that contain `name`, except the audit trail's columns for the acting role.
fn list_columns_with_name(test_db: &TestDatabase, name: &str) -> String {
    test_db.superuser.query(&format!(
        "select string_agg(relname || '.' || attname, ' ' order by relname, attname)
         from pg_class c join pg_attribute a on attrelid = c.oid
         where relnamespace = 'pgjobd'::regnamespace and relkind = 'r' and attnum > 0
           and atttypid in ('text'::regtype, 'text[]'::regtype) and (relname <> '_audit' or attname = 'owner')
           and query_to_xml(format('select from pgjobd.%I where %I::text ~ %L', relname, attname, '{name}(/|}}|$)'),
                            false, true, '')::text <> ''"
    ))
}

/// Gives the tenant a row in each table that stores a role's name. Returns its keyed run and its token.
fn populate_tenant(test_db: &TestDatabase, tenant: &Role, other: &Role) -> (String, String) {
    test_db.superuser.query(&format!("grant create on schema public to {tenant}"));
    tenant.create_job("whoami", "sql", "select current_user as who");
    tenant.create_job("feed", "sql", "select 1 as n");
    tenant.create_job("report", "sql", "select 1");
    tenant.query(
        "update job set dataset = true, vars = '{region}', params = '{\"region\": 1}' where name = 'feed';
         update job set after = '{whoami}' where name = 'report';
         select subscribe('feed'); create table product (id integer primary key); select observe('report', 'product')",
    );
    test_db.query(&format!("select set_secured_var('{tenant}', 'region', '1')"));
    other.create_job("shared", "sql", "select 1");
    other.query(&format!("update job set callers = '{{{tenant}}}'"));
    tenant.query(&format!("select submit('{other}/shared', key => 'k')"));
    test_db.query(&format!("select submit('{other}/shared', run_as => '{tenant}')"));
    let keyed_run = tenant.query("select submit('whoami', key => 'k')");
    test_db.wait_for_rows("select count(*) from _queue", "0");
    tenant.query("select submit('whoami', run_at => now() + interval '1 day')");
    (keyed_run, tenant.query("select create_token('deploys')"))
}

#[test]
fn new_role_with_dropped_tenants_name_starts_empty() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let (old_role, other_role) = (Role::create_tenant(&test_db, "shop"), Role::create_tenant(&test_db, "bank"));
    populate_tenant(&test_db, &old_role, &other_role);
    old_role.query("select schedule('tick', 'every 1 second', 'select 1')");
    drop_role(&test_db, &old_role);

    let new_role = Role::create_tenant(&test_db, "shop");
    assert_eq!(new_role.query(VISIBLE_COUNTS_SQL), "0|0|0|0|0|0");
    new_role.assert_query_fails(&format!("select submit('{other_role}/shared')"), "there is no job");
    let problem = test_db.query("select owner, problem from job_status where name = 'tick'");
    assert!(problem.starts_with(&format!("(dropped 1) {old_role}|its owner")), "{problem}");
    new_role.create_job("whoami", "sql", "select 2 as who");
    assert_eq!(
        new_role.wait_for_run(&new_role.query("select submit('whoami', key => 'k')"), "result"),
        r#"[{"who": 2}]"#
    );

    // The documented way to give the jobs to the new role.
    for table in ["textresource", "job"] {
        test_db.query(&format!(
            "update {table} set owner = '{new_role}' where owner = '(dropped 1) {old_role}' and name = 'tick'"
        ));
    }
    new_role.wait_for_rows("select count(*) > 0 from run where job = 'tick' and state = 'succeeded'", "t");
}

#[test]
fn runs_inserted_while_a_role_name_is_released_keep_the_dropped_owner() {
    // Each pair simulates a tick or a completion: the statement that takes its lock, and its insert of a run.
    for (lock_sql, insert_sql) in [
        (
            "select from _schedule for update",
            "select _record_skipped_ticks(array[id], '{1}', array[now()], array[now()], '{late}') from job",
        ),
        (
            "select from _queue for update",
            "insert into _queue (id, lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params)
             select nextval('_run_id'), lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params
             from _queue",
        ),
    ] {
        let test_db = TestDatabase::new();
        let old_role = Role::create_tenant(&test_db, "shop");
        old_role.query("select schedule('tick', 'every 1 hour', 'select 1'); select submit('tick')");
        test_db.query(r#"insert into _schedule (job_id, "interval", timezone) select id, "interval", timezone from job"#);
        drop_role(&test_db, &old_role);
        let new_role = Role::new(&test_db, "shop");

        let (first_sql, grant_sql) = (format!("{lock_sql}; {insert_sql}"), format!("select grant_access('{new_role}')"));
        run_conflicting_statements(&test_db, &first_sql, &grant_sql, "commit").1.unwrap();
        assert_eq!(new_role.query(VISIBLE_COUNTS_SQL), "0|0|0|0|0|0", "{lock_sql}");
        assert_eq!(test_db.query(&format!("select count(*) from run where owner = '(dropped 1) {old_role}'")), "2");
    }
}

#[test]
fn reused_name_that_gets_access_through_a_group_sees_nothing_with_no_node_running() {
    let test_db = TestDatabase::new();
    let (old_role, group) = (Role::create_tenant(&test_db, "shop"), Role::create_tenant(&test_db, "group"));
    old_role.create_job("secret", "sql", "select 1");
    let waiting_run = old_role.query("select submit('secret')");
    let one_off_run = old_role.query("select submit_text('sql', 'select 1')");
    drop_role(&test_db, &old_role);
    let new_role = Role::new(&test_db, "shop");
    test_db.superuser.query(&format!("grant {group} to {new_role}"));

    assert_eq!(new_role.query(VISIBLE_COUNTS_SQL), "0|0|0|0|0|0");
    new_role.assert_query_fails("select submit('secret')", "has the name of an earlier role");
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.wait_for_run(&one_off_run, "state, error"), "canceled|its role was dropped");
    assert_eq!(
        test_db.query(&format!("select state, owner from run where id = {waiting_run}")),
        format!("waiting|(dropped 1) {old_role}")
    );
    assert_eq!(new_role.query(VISIBLE_COUNTS_SQL), "0|0|0|0|0|0");
    new_role.assert_query_fails("select submit('secret')", "there is no job");
}

#[test]
fn renamed_role_keeps_jobs_runs_keys_and_tokens() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let (tenant, other_tenant) = (Role::create_tenant(&test_db, "shop"), Role::create_tenant(&test_db, "bank"));
    let (keyed_run, token) = populate_tenant(&test_db, &tenant, &other_tenant);
    tenant.create_job("library", "script", "exports.value = 42");
    tenant.create_job("script", "script", "function run() { return require('library').value; }");
    assert_eq!(tenant.wait_for_run(&tenant.query("select submit('script')"), "result"), "42");
    let (counts, columns) = (tenant.query(VISIBLE_COUNTS_SQL), list_columns_with_name(&test_db, &tenant.to_string()));

    let new_name = format!("{}_store", test_db.name);
    test_db.superuser.query(&format!("alter role {tenant} rename to {new_name}"));
    let renamed_client: SqlClient = test_db.connect(&new_name);
    renamed_client.wait_for_rows("select count(*) from job", "5");
    renamed_client.wait_for_rows("select d from subscription, data(id) d", r#"{"n": 1}"#);
    assert_eq!(list_columns_with_name(&test_db, &tenant.to_string()), "");
    assert_eq!(list_columns_with_name(&test_db, &new_name), columns);
    let without_audit = |counts: &str| {
        counts
            .split('|')
            .enumerate()
            .filter(|(index, _)| *index != 4)
            .map(|(_, count)| count.to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(without_audit(&renamed_client.query(VISIBLE_COUNTS_SQL)), without_audit(&counts));
    assert_eq!(renamed_client.query("select submit('whoami', key => 'k')"), keyed_run);
    assert_eq!(renamed_client.query("select count(*) from run where state = 'waiting'"), "1");
    assert_eq!(
        renamed_client.wait_for_run(&renamed_client.query("select submit('whoami')"), "result -> 0 ->> 'who'"),
        new_name
    );
    assert_eq!(renamed_client.wait_for_run(&renamed_client.query("select submit('script')"), "result, error"), "42|");
    let request =
        create_http_client().get(daemon.build_url("/api/status")).header("authorization", format!("Bearer {token}"));
    assert!(request.call().unwrap().body_mut().read_to_string().unwrap().contains(&new_name));
}

#[test]
fn roles_that_swap_names_keep_their_own_jobs() {
    let test_db = TestDatabase::new();
    let (first_tenant, second_tenant) =
        (Role::create_tenant(&test_db, "first"), Role::create_tenant(&test_db, "second"));
    first_tenant.create_job("job", "sql", "select 'first'");
    second_tenant.create_job("job", "sql", "select 'second'");
    test_db.superuser.query(&format!(
        "alter role {first_tenant} rename to {first_tenant}_swap; alter role {second_tenant} rename to {first_tenant}; alter role {first_tenant}_swap rename to {second_tenant}"
    ));
    assert_eq!(first_tenant.query("select count(*) from textresource"), "0");
    let _daemon = test_db.start_daemon(&[]);
    first_tenant.wait_for_rows("select owner, value from textresource", &format!("{second_tenant}|select 'first'"));
    second_tenant.wait_for_rows("select owner, value from textresource", &format!("{first_tenant}|select 'second'"));
}

#[test]
fn only_member_that_may_set_role_acts_for_a_role() {
    let test_db = TestDatabase::new();
    let (billing, web) = (Role::create_tenant(&test_db, "billing"), Role::create_tenant(&test_db, "web"));
    billing.create_job("invoice", "sql", "select 1");
    let insert_job = format!("insert into job (name, type, owner) values ('planted', 'sql', '{billing}')");
    if test_db.query("select current_setting('server_version_num')::integer >= 160000") == "t" {
        for options in ["inherit false, set false", "inherit true, set false"] {
            test_db.superuser.query(&format!("grant {billing} to {web} with {options}"));
            assert_eq!(web.query("select count(*) from job"), "0");
            web.assert_query_fails(&insert_job, "is not a member");
            web.assert_query_fails(
                &format!("select submit_text('sql', 'select 1', run_as => '{billing}')"),
                "is not a member",
            );
            web.assert_query_fails(&format!("select create_token('t', role => '{billing}')"), "is not a member");
        }
        test_db.superuser.query(&format!("revoke {billing} from {web}"));

        // CREATEROLE makes the creator a member of each new role, with ADMIN only.
        let creator = Role::new(&test_db, "creator");
        test_db.superuser.query(&format!("alter role {creator} createrole; grant {web} to {creator}"));
        creator.query(&format!("create role {creator}_made"));
        test_db.query(&format!("select grant_access('{creator}_made')"));
        assert_eq!(
            creator.query("insert into job (name, type) values ('own', 'sql') returning owner"),
            web.to_string()
        );
    }
    test_db.superuser.query(&format!("alter role {web} noinherit; grant {billing} to {web}"));
    web.query(&insert_job);
}

#[test]
fn concurrent_grant_access_calls_both_succeed() {
    let test_db = TestDatabase::new();
    let [first_sql, second_sql] =
        ["first", "second"].map(|name| format!("select grant_access('{}')", test_db.create_role(name)));
    crate::support::synchronization::run_conflicting_statements(&test_db, &first_sql, &second_sql, "commit").1.unwrap();
    assert_eq!(test_db.query("select count(*) from _tenant"), "2");
}
