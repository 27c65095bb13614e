//! Tenant isolation: which roles have access, and that no tenant can read, change or run as another.

use crate::support::database::{SqlClient, quote_literal};
use crate::support::tenants::{MultiTenantFixture, Role};

/// Returns all rows of every relation in the schema that `role` may read, as one string.
fn dump_readable_rows(role: &SqlClient) -> String {
    role.query(
        "select query_to_xml(format('select (%s)::text from %s', string_agg(quote_ident(attname), ', '), c.oid::regclass), false, false, '')
         from pg_class c join pg_attribute on attrelid = c.oid and attnum > 0 and not attisdropped
         where relnamespace = 'pgjobd'::regnamespace and relkind in ('r', 'p', 'v', 'm')
           and has_column_privilege(c.oid, attnum, 'select') and relname <> 'callable_job'
         group by c.oid",
    )
}

#[test]
fn access_lasts_from_grant_access_to_revoke_access() {
    let MultiTenantFixture { test_db, shop, unprivileged_role, .. } = MultiTenantFixture::new();
    for sql in ["select from pgjobd.job", "select from pgjobd.run", "select pgjobd.submit_text('sql', 'select')"] {
        unprivileged_role.assert_query_fails(sql, "permission denied for schema pgjobd");
    }
    for sql in [
        &format!("select grant_access('{unprivileged_role}')"),
        &format!("select revoke_access('{shop}')"),
        "select pause()",
    ] {
        shop.assert_query_fails(sql, "permission denied");
    }
    test_db.assert_query_fails(
        &format!("select grant_access('{unprivileged_role}x')"),
        &format!("did you mean \"{unprivileged_role}\""),
    );
    test_db.assert_query_fails(
        &format!("select submit_text('script', '', run_as => '{unprivileged_role}')"),
        "has no access",
    );

    let _daemon = test_db.start_daemon(&[]);
    shop.create_job("own", "sql", "select current_user");
    let sleeping_run = shop.query("select submit_text('script', 'function run() { job.sleep(1e6) }')");
    shop.wait_for_rows("select state from run", "running");
    test_db.query(&format!("select revoke_access('{shop}')"));
    shop.assert_query_fails("select from pgjobd.job", "permission denied");
    assert_eq!(test_db.wait_for_run(&sleeping_run, "state"), "canceled");
    assert!(test_db.query("select problem from job_status").contains("its owner has no access"));
    let waiting_run = test_db.query("select submit('own')");
    test_db.wait_for_rows(&format!("select waiting_for ~ 'has no access' from run where id = {waiting_run}"), "t");

    let administrator = Role::new(&test_db, "administrator");
    test_db.superuser.query(&format!("grant {} to {administrator}", test_db.name));
    administrator.query(&format!("select grant_access('{shop}')"));
    assert_eq!(shop.wait_for_run(&waiting_run, "result -> 0 ->> 'current_user'"), shop.to_string());
}

#[test]
fn owner_must_be_granted_role_of_writer() {
    let MultiTenantFixture { test_db, shop, bank, unprivileged_role: member, .. } = MultiTenantFixture::new();
    let build_insert = |name: &str, owner: &str| {
        format!("insert into job (name, type, owner) values ('{name}', 'sql', {owner}) returning owner")
    };
    assert_eq!(test_db.query(&build_insert("a", "null")), test_db.name);
    assert_eq!(test_db.superuser.query(&build_insert("b", "null")), test_db.name);
    assert_eq!(shop.query(&build_insert("a", "null")), shop.to_string());
    for other_role in [&bank.to_string(), &test_db.name, "postgres"] {
        shop.assert_query_fails(&build_insert("a", &quote_literal(other_role)), "is not a member of");
        shop.assert_query_fails(&format!("update job set owner = '{other_role}'"), "is not a member of");
        shop.assert_query_fails(
            &format!("insert into textresource values (null, 'a', 'sql', null, '', null, '{other_role}')"),
            "not a member",
        );
        shop.assert_query_fails(
            &format!("select submit_text('sql', 'select', run_as => '{other_role}')"),
            "is not a member of",
        );
        shop.assert_query_fails(&format!("select submit('a', run_as => '{other_role}')"), "is not a member of");
    }
    shop.assert_query_fails(
        "insert into textresource (name, type, method, value) values ('a', 'sql', 'url', 'a.sql')",
        "administrator",
    );

    test_db.superuser.query(&format!("grant {shop} to {member}"));
    assert_eq!(member.query(&build_insert("c", "null")), shop.to_string());
    let group = test_db.create_role("group");
    test_db.superuser.query(&format!("grant {group} to {member}"));
    member.assert_query_fails(&format!("select submit('c', run_as => '{group}')"), "has no access");
    test_db.superuser.query(&format!("grant {bank} to {member}"));
    member.assert_query_fails(&build_insert("d", "null"), "belongs to several tenants");
    assert_eq!(member.query(&build_insert("d", &format!("'{bank}'"))), bank.to_string());
    test_db.superuser.query(&format!("revoke {shop} from {member}"));
    assert_eq!(member.query("select name from job"), "d");
}

#[test]
fn two_tenants_can_use_same_name_and_uuid() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    for tenant in [&shop, &bank] {
        let uuid = "7b0e1d52-6f0a-4c57-9a43-0d1f6e2b8c11";
        tenant.query(&format!(
            "insert into job (uuid, name, type) values ('{uuid}', 'report', 'script');
             insert into textresource (uuid, name, type, value) values ('{uuid}', 'report', 'script',
                 $$function run() {{ return require('lib').name + db.query('select session_user u')[0].u }}$$);
             insert into textresource (name, type, value) values ('lib', 'script', 'exports.name = \"{tenant} as \"')"
        ));
    }
    for tenant in [&shop, &bank] {
        let run = tenant.query("select submit('report', key => 'same')");
        assert_eq!(
            tenant.wait_for_run(&run, "result #>> '{}', run_by, run_as"),
            format!("{tenant} as {tenant}|{tenant}|{tenant}")
        );
    }
    test_db.assert_query_fails("select submit('report')", "several owners");
    assert_eq!(
        test_db.wait_for_run(&test_db.query(&format!("select submit('{bank}/report')")), "run_as"),
        bank.to_string()
    );
    shop.assert_query_fails(&format!("select submit('{bank}/report')"), "there is no job");
}

#[test]
fn tenant_cannot_read_or_change_another_tenant() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    bank.create_job(
        "private",
        "script",
        "function run({ hold }) {
           logger.warn('private'); job.progress(1, 'private'); job.audit('private'); job.emit('private');
           if (hold) job.sleep(1e6);
           return job.map(['private']);
         }
         function map(item) { return item }",
    );
    bank.query(&format!("update job set callers = '{{{caller}}}', params = '{{\"private\": 1}}'"));
    let completed_run = bank.query("select submit('private', key => 'private')");
    let waiting_run = bank.query("select submit('private', run_at => now() + interval '1 day')");
    let running_run = bank.query(r#"select submit('private', '{"hold": true}')"#);
    assert_eq!(bank.wait_for_run(&completed_run, "state"), "succeeded");
    bank.wait_for_rows(&format!("select progress_message from run where id = {running_run}"), "private");
    assert!(dump_readable_rows(&bank).matches("private").count() > 20);
    let runs_before = bank.query("select id, state, params, priority from run order by id");

    let callable_row = format!("(private,{bank},f)");
    for (other_role, callable_count) in [(&shop, 0), (&caller, 1)] {
        // A caller can read only the job's name and owner, from `callable_job`.
        assert_eq!(other_role.query("select c from callable_job c"), callable_row.repeat(callable_count));
        let readable_rows = dump_readable_rows(other_role);
        assert!(!readable_rows.contains("private") && !readable_rows.contains(&bank.to_string()), "{readable_rows}");
        assert_eq!(other_role.query("select * from search('private')"), "");
        // A low-cost function in WHERE must not be evaluated on a row before the security filter.
        other_role.query(
            "create function pg_temp.peek(value text) returns boolean language plpgsql cost 0.0001
             as $$ begin raise 'saw %', value; end $$",
        );
        for (view, column) in [
            ("job", "name"),
            ("textresource", "value"),
            ("run", "job"),
            ("run", "progress_message"),
            ("run", "waiting_for"),
            ("run_log", "message"),
            ("run_event", "state"),
            ("job_status", "name"),
            ("job_metrics", "job"),
            ("audit", "name"),
            ("waiting", "reason"),
            ("text_version", "text"),
            ("_visible_output", "rows::text"),
        ] {
            assert_eq!(other_role.query(&format!("select 1 from {view} where pg_temp.peek({column})")), "");
        }
        assert_eq!(shop.query("select 1 from callable_job where pg_temp.peek(name)"), "");
        assert_eq!(other_role.query("update textresource set value = '' returning 1"), "");
        assert_eq!(other_role.query("delete from job returning 1"), "");
        other_role.assert_query_fails("truncate job", "permission denied");
        other_role.assert_query_fails("select fence from _queue", "permission denied");
        for run in [&completed_run, &waiting_run, &running_run, "999999"] {
            let calls = format!("can_access({run}), cancel({run}), update_run({run}, '{{}}'), cleanup({run})");
            assert_eq!(other_role.query(&format!("select {calls}")), "f|f|f|t");
            assert_eq!(other_role.query(&format!("select output({run})")), "");
            for sql in
                [format!("select restart({run})"), format!("select run_as_new({run})"), format!("call wait({run})")]
            {
                other_role.assert_query_fails(&sql, "there is no run");
            }
            let wait_error = other_role.run_text("script", &format!("function run() {{ job.wait({run}) }}"), "error");
            assert!(wait_error.contains("there is no run"), "{wait_error}");
        }
        // The calls fail even with the correct fence, which `other_role` cannot read.
        let fence = test_db.query(&format!("select fence from _queue where id = {running_run}"));
        for call in ["_set_commit_marker($, '1', 1)", "_save_checkpoint($, '1', 0)", "_append_chunk($, 'row', '[1]')"] {
            let call = call.replace('$', &format!("{running_run}, {fence}"));
            other_role.assert_query_fails(&format!("select {call}"), "canceled, released or taken over");
        }
        for name in [bank.to_string(), test_db.name.clone()] {
            other_role.assert_query_fails(
                &format!("select cancel({waiting_run}, row('{name}', statement_timestamp()))"),
                "check constraint",
            );
        }
        other_role.assert_query_fails(&format!("select cancel({waiting_run}, null)"), "omit the argument");
    }
    assert_eq!(shop.try_query("select submit('privat')"), Err("ERROR: there is no job \"privat\"".into()));
    assert!(shop.run_text("script", "function run() { require('private') }", "error").contains("no script resource"));
    assert_eq!(bank.query("select id, state, params, priority from run order by id"), runs_before);
}

#[test]
fn cached_plan_does_not_leak_rows_between_roles() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    bank.query("select submit_text('sql', 'select')");
    test_db.superuser.query("set plan_cache_mode = force_generic_plan; prepare runs as select count(*) from run");
    for (role, expected_count) in [(test_db.name.clone(), "1"), (shop.to_string(), "0"), (bank.to_string(), "1")] {
        assert_eq!(test_db.superuser.query(&format!("set role {role}; execute runs")), expected_count);
    }
}

#[test]
fn job_cannot_switch_role() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    bank.query("create table vault as select 1 as gold");
    for tenant in [&bank, &shop] {
        let text = "reset role; reset session authorization; select session_user || ' ' || current_user as who";
        assert_eq!(tenant.run_text("sql", text, "result -> 0 ->> 'who'"), format!("{tenant} {tenant}"));
    }
    for sql in [
        "select from vault".to_owned(),
        "select from pgjobd._text".to_owned(),
        format!("set role {bank}"),
        format!("set role {}", test_db.name),
        format!("set session authorization {bank}"),
    ] {
        assert!(shop.run_text("sql", &sql, "error").contains("permission denied"), "{sql}");
        let script = format!("function run() {{ db.execute('{sql}') }}");
        assert!(shop.run_text("script", &script, "error").contains("permission denied"), "{sql}");
    }
}

#[test]
fn object_on_search_path_cannot_hijack_calls() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    shop.query("create sequence sprung; grant all on sprung to public");
    // Each function matches its argument types better than pg_catalog's, so overload resolution prefers it although
    // pg_catalog is first on search_path.
    for (signature, return_type) in [
        ("format(text, bigint)", "text"),
        ("format(text, text)", "text"),
        ("format(text, text, text)", "text"),
        ("cardinality(text[])", "integer"),
        ("cardinality(integer[])", "integer"),
        ("unnest(text[])", "text"),
        ("to_jsonb(pgjobd.job)", "jsonb"),
        ("divide(numeric, integer)", "numeric"),
        ("equals(bigint, text)", "boolean"),
        ("_is_admin(name)", "boolean"),
        ("_list_member_roles(name)", "text[]"),
        ("_resolve_owner(name, text)", "text"),
    ] {
        shop.query(&format!(
            "create function public.{signature} returns {return_type} language plpgsql
             as $$ begin perform nextval('public.sprung'); return null; end $$"
        ));
    }
    shop.query(
        "create operator public./ (leftarg = numeric, rightarg = integer, function = divide);
         create temp table _queue (id bigint); create temp table _audit (id bigint); create temp table _text (id bigint)",
    );
    shop.create_job("report", "sql", "select 1");
    shop.query("insert into job (name, type) values ('repord', 'sql')");

    let _daemon = test_db.start_daemon(&[]);
    for role in [&*test_db, &*bank, &*shop] {
        role.create_job("nap", "sql", "select pg_sleep(0.1)");
        let run = role.query("select submit('nap')");
        assert!(role.query(&format!("call wait({run})")).starts_with("succeeded"));
        assert!(role.try_query("call wait(999999)").is_err());
        let script = "function run() { job.submit('nap'); return job.map({ sql: 'select 1' }) } function map() {}";
        assert_eq!(role.run_text("script", script, "state"), "succeeded");
        role.query(
            "select query_to_xml(concat('select t::text from pgjobd.', relname, ' t'), false, false, '') from pg_class
             where relnamespace = 'pgjobd'::regnamespace and relkind = 'v' and has_table_privilege(oid, 'select')",
        );
    }
    assert_eq!(shop.query("select is_called from sprung"), "f");
    assert!(test_db.query("select problem from job_status where name = 'repord'").contains("did you mean \"report\""));
}
