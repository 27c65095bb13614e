//! `job.callers` and `run_as`: submitting a job that another role owns.

use crate::support::database::SqlClient;
use crate::support::tenants::{MultiTenantFixture, Role};

const RESULT_ROLE_SQL: &str = "result -> 0 ->> 'who'";

fn create_callable_job(owner: &Role, name: &str, text: &str, caller: &Role) {
    owner.create_job(name, "sql", text);
    owner.query(&format!("update job set callers = callers || '{{{caller}}}' where name = '{name}'"));
}

#[test]
fn caller_sees_own_runs_and_ticks() {
    let MultiTenantFixture { test_db, shop, bank, caller, unprivileged_role: member } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    create_callable_job(&shop, "report", "select current_user as who", &caller);
    bank.assert_query_fails("select submit('report')", "there is no job");
    create_callable_job(&shop, "report", "select current_user as who", &bank);
    let [owner_run, other_caller_run, caller_run] =
        [&shop, &bank, &caller].map(|role| role.query("select submit('report')"));
    assert_eq!(
        caller.wait_for_run(&caller_run, &format!("{RESULT_ROLE_SQL}, run_by, run_as")),
        format!("{shop}|{caller}|{shop}")
    );
    shop.query("update job set interval = 'every 1 second'");
    caller.wait_for_rows("select count(*) > 0 from run where trigger = 'schedule' and state = 'succeeded'", "t");
    let tick_run = caller.query("select min(id) from run where trigger = 'schedule' and state = 'succeeded'");

    let access_sql = format!(
        "select can_access({owner_run}), can_access({other_caller_run}), can_access({caller_run}), can_access({tick_run})"
    );
    let all_runs = ["owner_run", "other_caller_run", "caller_run", "tick_run"];
    let list_accessible_runs = |role: &SqlClient| -> Vec<&str> {
        let row = role.query(&access_sql);
        assert!(row.split('|').all(|flag| flag == "t" || flag == "f"), "can_access returned null: {row}");
        all_runs.into_iter().zip(row.split('|')).filter(|(_, flag)| *flag == "t").map(|(name, _)| name).collect()
    };
    assert_eq!(list_accessible_runs(&caller), ["caller_run", "tick_run"]);
    assert_eq!(list_accessible_runs(&bank), ["other_caller_run", "tick_run"]);
    assert_eq!(list_accessible_runs(&shop), all_runs);
    assert_eq!(list_accessible_runs(&test_db), all_runs);
    let wait_outcome =
        caller.run_text("script", &format!("function run() {{ return job.wait({tick_run}).state }}"), "result");
    assert_eq!(wait_outcome, "\"succeeded\"");
    assert_eq!(
        caller.query("select name from job union all select name from textresource union all select name from audit"),
        ""
    );
    caller.assert_query_fails(&format!("select restart({tick_run})"), "there is no run");
    caller.query(&format!("select cleanup({tick_run})"));
    assert_eq!(caller.query(&format!("select can_access({tick_run}), restart({caller_run})")), "t|t");
    caller.wait_for_run(&caller_run, "state");

    test_db.superuser.query(&format!("grant {caller} to {member}"));
    let member_run = member.query("select submit('report')");
    assert_eq!(member.wait_for_run(&member_run, "run_by"), member.to_string());
    assert_eq!(caller.query(&format!("select can_access({member_run})")), "f");

    shop.query("update job set callers = '{}'");
    assert_eq!(list_accessible_runs(&caller), ["caller_run"]);
    caller.assert_query_fails("select submit('report')", "there is no job");
    caller.assert_query_fails("select submit_many('report', array['{}'::jsonb])", "there is no job");
    caller.assert_query_fails(&format!("select restart({caller_run})"), "no longer yours");
    caller.assert_query_fails(&format!("select run_as_new({caller_run})"), "no longer yours");
}

#[test]
fn caller_sees_only_params_that_it_submitted() {
    let MultiTenantFixture { test_db, shop, caller, .. } = MultiTenantFixture::new();
    let text = "select pgjobd.params() -> 'n' as n, length(pgjobd.params() ->> 'token') as token";
    create_callable_job(&shop, "report", text, &caller);
    create_callable_job(&shop, "feed", text, &caller);
    shop.query(r#"update job set params = '{"token": "hush", "n": 0}', dataset = name = 'feed', vars = '{n}'"#);
    caller.query(
        r#"select submit('report'), submit('report', '{"n": 1}'), submit_many('report', array['{"n": 2}'::jsonb]);
           select run_as_new(2), update_run(submit('report'), '{"n": 3}')"#,
    );
    let _daemon = test_db.start_daemon(&[]);
    let caller_runs_sql = format!("from run where run_by = '{caller}' order by id");
    caller.wait_for_rows(
        &format!("select result -> 0 -> 'n', result -> 0 -> 'token' {caller_runs_sql}"),
        "0|4\n1|4\n2|4\n1|4\n3|4",
    );

    caller.query(r#"select subscribe('feed', '{"n": 4}')"#);
    assert_eq!(caller.wait_for_run(&caller.query("select submit('feed')"), "state, vars"), r#"succeeded|{"n": 4}"#);
    assert_eq!(caller.query(&format!("select params ->> 'n' {caller_runs_sql}")), "\n1\n2\n1\n3\n4");
    let token_visibility_sql = "select (select count(*) from run where params ? 'token' and run_by <> owner), count(*) > 0 from search('hush')";
    assert_eq!([&caller, &shop].map(|role| role.query(token_visibility_sql)), ["0|f", "6|t"]);
    assert_eq!(caller.query("select count(*) from _history where params ? 'token'"), "0");
}

#[test]
fn caller_sees_ticks_without_job_params() {
    let MultiTenantFixture { test_db, shop, caller, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    for name in ["plain", "gated"] {
        shop.create_job(name, "sql", "select length(pgjobd.params() ->> 'token') as token");
    }
    shop.query(r#"update job set params = '{"token": "hush"}', interval = 'every 1 second', after = array_remove('{plain}', name::text)"#);
    let ticks_sql = "select distinct job, params, result from run where state = 'succeeded' order by job";
    let format_expected_rows =
        |params: &str| ["gated", "plain"].map(|job| format!(r#"{job}|{params}|[{{"token": 4}}]"#)).join("\n");
    shop.wait_for_rows(ticks_sql, &format_expected_rows(r#"{"token": "hush"}"#));
    shop.query(&format!("update job set callers = '{{{caller}}}'"));
    caller.wait_for_rows(ticks_sql, &format_expected_rows("{}"));
    assert_eq!(shop.query(ticks_sql), format_expected_rows(r#"{"token": "hush"}"#));
}

#[test]
fn idempotency_keys_are_scoped_to_tenant() {
    let MultiTenantFixture { test_db, shop, bank, caller, unprivileged_role: member } = MultiTenantFixture::new();
    test_db.superuser.query(&format!("grant {caller} to {member}"));
    create_callable_job(&shop, "report", "select", &caller);
    create_callable_job(&shop, "report", "select", &bank);
    let submit_sql = "select submit('report', key => 'order 17')";
    assert_eq!([&caller, &bank, &shop, &member, &bank].map(|role| role.query(submit_sql)).join(" "), "1 2 3 1 2");
    assert_eq!(test_db.query(submit_sql), "3");
    caller.query("select cancel(1), cleanup(1)");
    assert_ne!(caller.query(submit_sql), "1");
    assert_eq!([&bank, &shop].map(|role| role.query(submit_sql)), ["2", "3"]);
}

#[test]
fn caller_cannot_choose_entry_or_version() {
    let MultiTenantFixture { test_db, shop, caller, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    create_callable_job(&shop, "report", "", &caller);
    shop.create_job(
        "report",
        "script",
        "function run() { job.save(1); return 'old' } function other() { return 'other' }",
    );
    let old_run = caller.query("select submit('report')");
    let version = caller.wait_for_run(&old_run, "version");
    caller.assert_query_fails("select submit('report', entry => 'other')", "only a job's owner");
    assert_eq!(shop.wait_for_run(&shop.query("select submit('report', entry => 'other')"), "result"), "\"other\"");
    shop.create_job("report", "script", "function run() { return 'mended' }");

    for version in [&version, "unknown"] {
        caller.assert_query_fails(&format!("select submit('report', version => '{version}')"), "only a job's owner");
    }
    assert_eq!(
        shop.wait_for_run(&shop.query(&format!("select submit('report', version => '{version}')")), "result"),
        "\"old\""
    );
    assert_eq!(caller.wait_for_run(&caller.query(&format!("select run_as_new({old_run})")), "result"), "\"mended\"");
    caller.assert_query_fails(&format!("select restart({old_run}, failed_only => true)"), "only a job's owner");
    caller.query(&format!("select restart({old_run})"));
    assert_eq!(caller.wait_for_run(&old_run, "result"), "\"mended\"");
}

#[test]
fn owner_cannot_modify_run_with_caller_privileges() {
    let MultiTenantFixture { test_db, shop, caller, .. } = MultiTenantFixture::new();
    create_callable_job(&shop, "report", "select 'agreed as ' || current_user as who", &caller);
    let submit_sql = format!("select submit('report', run_as => '{caller}')");
    let run = caller.query(&submit_sql);
    shop.query("update textresource set value = $$select 'swapped' as who$$");
    shop.assert_query_fails(&format!("select update_run({run}, '{{\"a\": 1}}')"), "is not a member of");

    let _daemon = test_db.start_daemon(&[]);
    let expected_result = format!("agreed as {caller}");
    assert_eq!(caller.wait_for_run(&run, RESULT_ROLE_SQL), expected_result);
    shop.assert_query_fails(&format!("select restart({run})"), "is not a member of");
    shop.assert_query_fails(&format!("select run_as_new({run})"), "is not a member of");
    assert_eq!(
        caller.wait_for_run(&caller.query(&format!("select run_as_new({run})")), RESULT_ROLE_SQL),
        expected_result
    );
    caller.query(&format!("select restart({run})"));
    assert_eq!(caller.wait_for_run(&run, RESULT_ROLE_SQL), expected_result);

    // In another database the same text would refer to different objects.
    shop.query("update job set enabled = false");
    let (moved_run, owner_privileges_run) = (caller.query(&submit_sql), caller.query("select submit('report')"));
    shop.query("update job set database = 'postgres', enabled = true");
    assert_eq!(caller.wait_for_run(&moved_run, "state, error"), "canceled|its job was moved to another database");
    assert_eq!(caller.wait_for_run(&owner_privileges_run, "state"), "succeeded");

    // A required text is not pinned, so not even an administrator's run may load one.
    shop.query("insert into textresource (name, type, value) values ('lib', 'script', '')");
    shop.create_job("loader", "script", "function run() { require('lib') }");
    let loader_run = test_db.query(&format!("select submit('loader', run_as => '{}')", test_db.name));
    assert!(test_db.wait_for_run(&loader_run, "error").contains("cannot require"));
}

#[test]
fn owner_change_does_not_transfer_runs() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    shop.create_job("report", "sql", "select 1");
    let run = shop.query("select submit('report')");
    test_db.query(&format!("update job set owner = '{bank}'; update textresource set owner = '{bank}'"));
    assert_eq!(shop.query(&format!("select state from run where id = {run}")), "canceled");
    assert_eq!(bank.query("select count(*) from run"), "0");
    shop.assert_query_fails(&format!("select restart({run})"), "no longer yours");
}

#[test]
fn tenant_cannot_shadow_name_of_another_job() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    let resolve_owner = |name: &str| {
        let run = caller.query(&format!("select submit('{name}')"));
        test_db.query(&format!("select owner from run where id = {run}"))
    };
    create_callable_job(&shop, "daily/report", "select", &caller);
    assert_eq!(resolve_owner("daily/report"), shop.to_string());
    let qualified_name = format!("{shop}/daily/report");
    create_callable_job(&bank, &qualified_name, "select", &caller);
    assert_eq!(resolve_owner(&qualified_name), shop.to_string());
    create_callable_job(&bank, "daily/report", "select", &caller);
    caller.assert_query_fails("select submit('daily/report')", "several owners");
    for name in ["daily/report", &qualified_name] {
        caller.create_job(name, "sql", "select");
        assert_eq!(resolve_owner(name), caller.to_string());
    }
}

#[test]
fn caller_cannot_read_other_runs_through_pipeline() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    shop.create_job("extract", "sql", "select 'private' as who");
    shop.wait_for_run(&shop.query("select submit('extract')"), "state");
    create_callable_job(&shop, "report", "select pgjobd.upstream('extract') -> 0 ->> 'who' as who", &caller);
    shop.query("update job set after = '{extract}' where name = 'report'");
    assert_eq!(caller.wait_for_run(&caller.query("select submit('report')"), RESULT_ROLE_SQL), "private");
    let caller_privileges_run = caller.query(&format!("select submit('report', run_as => '{caller}')"));
    assert!(caller.wait_for_run(&caller_privileges_run, "error").contains("cannot read the owner's other runs"));

    create_callable_job(&shop, "feed", "select 1", &caller);
    create_callable_job(&shop, "feed", "select 1", &bank);
    shop.query("update job set dataset = true, interval = 'every 1 second' where name = 'feed'");
    bank.query("select subscribe('feed')");
    let updates_sql = "from run where job = 'feed' and trigger = 'schedule' and state = 'succeeded'";
    shop.wait_for_rows(&format!("select count(*) > 0 {updates_sql}"), "t");
    let update_run = shop.query(&format!("select min(id) {updates_sql}"));
    assert_eq!(caller.query(&format!("select can_access({update_run})")), "f");
    let wait_outcome = caller.run_text("script", &format!("function run() {{ job.wait({update_run}) }}"), "error");
    assert!(wait_outcome.contains("there is no run"), "{wait_outcome}");
}

#[test]
fn callable_job_lists_jobs_that_role_may_submit() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    shop.create_job("open", "sql", "select");
    shop.create_job("closed", "sql", "select");
    caller.create_job("mine", "sql", "select");
    shop.query(&format!("update job set callers = '{{{caller}}}' where name = 'open'"));
    let list_sql = "select * from callable_job order by name";
    assert_eq!(caller.query(list_sql), format!("mine|{caller}|t\nopen|{shop}|f"));
    assert_eq!(bank.query(list_sql), "");
    assert_eq!(test_db.query("select count(*) from callable_job where own"), "3");
}

#[test]
fn unschedule_deletes_only_named_job_and_unshared_text() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    for role in [&*test_db, &*shop] {
        role.create_job("report", "sql", "select");
    }
    shop.create_job("shared", "sql", "select");
    shop.query(&format!(
        "insert into job (name, type, resource) values ('twin', 'sql', 'shared'); update job set callers = '{{{caller}}}'"
    ));
    let run = test_db.query("select submit('report')");
    test_db.assert_query_fails("select unschedule('reprot')", "did you mean \"report\"");
    test_db.query("select unschedule(' report ')");
    assert_eq!(test_db.query(&format!("select state from run where id = {run}")), "canceled");
    test_db.assert_query_fails("select unschedule('report')", &format!("pass '{shop}/report'"));
    bank.assert_query_fails(&format!("select unschedule('{shop}/report')"), "there is no job");
    caller.assert_query_fails(&format!("select unschedule('{shop}/report')"), "only a job's owner");

    let remaining_names_sql =
        "select array(select name from job order by 1), array(select name from textresource order by 1)";
    assert_eq!(test_db.query(remaining_names_sql), "{report,shared,twin}|{report,shared}");
    test_db.query(&format!("select unschedule('{shop}/report')"));
    shop.query("select unschedule('shared')");
    assert_eq!(test_db.query(remaining_names_sql), "{twin}|{shared}");
}
