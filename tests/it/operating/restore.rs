//! Databases restored with pg_restore or copied from a template, and the replacement of functions on upgrade.

use std::path::Path;

use crate::support::daemon::create_http_client;
use crate::support::database::{SqlClient, TestDatabase};
use crate::support::postgres::{Postgres, run_process};
use crate::support::tenants::Role;

/// Blocks until a row is inserted into `gate`.
const BLOCKING_SQL: &str =
    "do $$ begin while not exists (select from gate) loop perform pg_sleep(0.05); end loop; end $$;
                    insert into effect values ('held')";

fn dump_database(postgres: &Postgres, url: &str) -> tempfile::NamedTempFile {
    let dump_file = tempfile::NamedTempFile::new().unwrap();
    run_process(
        postgres
            .build_client_command("pg_dump")
            .args(["--format=custom", "--dbname", url, "--file"])
            .arg(dump_file.path()),
    );
    dump_file
}

fn restore_database(postgres: &Postgres, url: &str, dump_file: &Path, options: &[&str]) {
    run_process(
        postgres
            .build_client_command("pg_restore")
            .args(["--exit-on-error", "--dbname", url])
            .args(options)
            .arg(dump_file),
    );
}

/// Submits `BLOCKING_SQL`, waits until it is executing, and returns the run's id.
fn start_blocked_run(test_db: &TestDatabase) -> String {
    test_db.query("create table gate (); create table effect (what text)");
    test_db.create_job("held", "sql", BLOCKING_SQL);
    let blocked_run = test_db.query("select submit('held')");
    let blocked_condition = "datname = current_database() and wait_event = 'PgSleep'";
    test_db.wait_for_rows(&format!("select count(*) from pg_stat_activity where {blocked_condition}"), "1");
    blocked_run
}

#[test]
fn database_restored_on_another_server_resumes_without_data_loss() {
    let (source_server, target_server) = (Postgres::get_shared(), Postgres::start_private());
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let (shop, unprivileged_role) = (Role::create_tenant(&test_db, "shop"), Role::new(&test_db, "unprivileged"));
    let token = shop.query("select create_token('deploys')");
    shop.create_job("whoami", "sql", "select current_user as who");
    let blocked_run = start_blocked_run(&test_db);
    test_db.create_job(
        "note",
        "sql",
        "insert into effect values (coalesce(pgjobd.params() ->> 'what', pgjobd.params() ->> 'keys'))",
    );
    test_db.create_job(
        "sum",
        "script",
        "function run() { return job.map([1, 2]); }
        function map(n) { while (!db.query('select 1 from gate').length) db.query('select pg_sleep(0.05)'); return n; }
        function reduce(results) { return [...results]; }",
    );
    test_db.query("select schedule('tick', 'every 1 second', 'select 1'), schedule('yearly', 'cron:0 0 0 1 1 ? 2090-2099', 'select 1')");
    test_db.query("create table product (id int primary key); select observe('note', 'product')");
    let completed_run = test_db.query(r#"select submit('note', '{"what": "done"}', key => 'k')"#);
    assert_eq!(test_db.wait_for_run(&completed_run, "state"), "succeeded");
    let parent_run = test_db.query("select submit('sum')");
    test_db.wait_for_rows(&format!("select count(*) from run where parent = {parent_run}"), "2");
    test_db.wait_for_rows("select count(*) > 0 from run where job = 'tick' and state = 'succeeded'", "t");
    test_db.query("update job set enabled = false where name = 'note'");
    let waiting_run = test_db.query(r#"select submit('note', '{"what": "waiting"}', key => 'w')"#);
    let future_run = test_db.query("select submit('note', run_at => now() + interval '1 day')");
    let snapshot_sql = format!(
        "select (select r from run r where id = {completed_run})::text, (select scheduled from run where id = {future_run}),
                (select count(*) from audit)"
    );
    let snapshot_before = test_db.query(&snapshot_sql);
    let dump_file = dump_database(source_server, &test_db.build_url(&test_db.name));
    test_db.query("insert into gate default values");

    // The roles and tables get different oids on the target server.
    let copy_db = test_db.create_empty_on_other_server(&target_server);
    copy_db.superuser.query(&format!("create role {unprivileged_role} login; create role {shop} login"));
    restore_database(&target_server, &copy_db.build_url("postgres"), dump_file.path(), &["--jobs=2"]);
    assert_eq!(copy_db.query(&snapshot_sql), snapshot_before);
    let max_run_id = copy_db.query("select max(id) from run");
    assert!(copy_db.query("select paused from status").ends_with("copy) until pgjobd.resume()"));
    copy_db.query("update job set enabled = true; insert into gate default values");

    // The original's nodes are taken over, but no run starts while the copy is paused.
    let daemon = copy_db.start_daemon(&[]);
    copy_db.wait_for_rows("select count(*) from node", "1");
    let unfinished_states_sql =
        format!("select distinct state from run where id in ({blocked_run}, {waiting_run}) or parent = {parent_run}");
    assert_eq!(copy_db.query(&unfinished_states_sql), "waiting");
    assert_eq!(copy_db.query("select what from effect"), "done");

    copy_db.query("select resume(); insert into product values (7)");
    assert_eq!(copy_db.wait_for_run(&blocked_run, "state, attempt"), "succeeded|2");
    assert_eq!(copy_db.wait_for_run(&parent_run, "state, result"), "succeeded|[1, 2]");
    copy_db.wait_for_rows("select what from effect order by what collate \"C\"", "[{\"id\": 7}]\ndone\nheld\nwaiting");
    assert_eq!(
        copy_db.query("select submit('note', key => 'k'), submit('note', key => 'w')"),
        format!("{completed_run}|{waiting_run}")
    );
    assert_eq!(copy_db.query(&format!("select state from run where id = {future_run}")), "waiting");
    copy_db.wait_for_rows(
        &format!("select count(*) > 1 from run where job = 'tick' and state = 'succeeded' and id > {max_run_id}"),
        "t",
    );
    assert_eq!(copy_db.query("select count(*) - count(distinct scheduled) from run where job = 'tick'"), "0");
    let yearly_status_sql = "select next_run, problem from job_status where name = 'yearly'";
    assert_eq!(copy_db.query(yearly_status_sql), test_db.query(yearly_status_sql));

    let tenant = copy_db.connect(&shop.to_string());
    tenant.create_job("added", "sql", "select 1");
    assert_eq!(tenant.query("select name from job order by 1"), "added\nwhoami");
    let outcome = tenant
        .wait_for_run(&tenant.query("select submit('whoami')"), &format!("id > {max_run_id}, result -> 0 ->> 'who'"));
    assert_eq!(outcome, format!("t|{shop}"));
    tenant.assert_query_fails("select resume()", "permission denied");
    copy_db.connect(&unprivileged_role.to_string()).assert_query_fails("select from pgjobd.job", "permission denied");
    let request =
        create_http_client().get(daemon.build_url("/api/status")).header("authorization", format!("Bearer {token}"));
    assert!(request.call().unwrap().body_mut().read_to_string().unwrap().contains(&format!("\"{shop}\"")));
}

#[test]
fn daemon_on_copy_does_not_affect_original_on_same_server() {
    let (postgres, test_db) = (Postgres::get_shared(), TestDatabase::new());
    let _daemon = test_db.start_daemon(&[]);
    let blocked_run = start_blocked_run(&test_db);
    let dump_file = dump_database(postgres, &test_db.build_url(&test_db.name));

    let name = format!("{}_copy", test_db.name);
    test_db.superuser.query(&format!("create database {name} owner {}", test_db.name));
    let url = postgres.build_url(&test_db.name, &name);
    restore_database(postgres, &url, dump_file.path(), &[]);
    let copy_db = SqlClient::new(url.clone());
    copy_db.query("update _node set heartbeat = heartbeat - lease");
    test_db.spawn_daemon(&["--database-url", &url]).wait_for_log("took over");

    test_db.query("insert into gate default values");
    assert_eq!(test_db.wait_for_run(&blocked_run, "state, attempt"), "succeeded|1");
}

#[test]
fn restored_or_template_copy_starts_paused_and_the_original_does_not() {
    let (postgres, test_db) = (Postgres::get_shared(), TestDatabase::create_empty(Postgres::get_shared()));
    // Keep no session open in the database, because `create database ... template` fails if there is one.
    let original_url = test_db.build_url(&test_db.name);
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    let submit_sql = "select pgjobd.submit_text('sql', 'select 1')";
    let run_id = postgres.run_psql(&test_db.name, submit_sql);
    let dump_file = dump_database(postgres, &original_url);
    let [from_template, from_dump] = ["template", "dump"].map(|kind| format!("{}_{kind}", test_db.name));
    postgres.run_psql("postgres", &format!("create database {from_template} template {0} owner {0}", test_db.name));
    postgres.run_psql("postgres", &format!("create database {from_dump} owner {}", test_db.name));
    restore_database(postgres, &postgres.build_url(&test_db.name, &from_dump), dump_file.path(), &[]);

    for name in [from_template, from_dump] {
        let url = postgres.build_url(&test_db.name, &name);
        let (copy_db, daemon) = (SqlClient::new(url.clone()), test_db.start_daemon(&["--database-url", &url]));
        daemon.wait_for_log("restored or template copy, so it is paused");
        let expected = "paused (this database is a restored or template copy) until pgjobd.resume()";
        assert_eq!(copy_db.query(&format!("select waiting_for from run where id = {run_id}")), expected);
        assert!(
            run_process(test_db.build_command(&test_db.name).args(["doctor", "--database-url", &url]))
                .contains("template copy")
        );
        copy_db.query("select resume()");
        assert_eq!(copy_db.wait_for_run(&run_id, "state"), "succeeded");
        drop(daemon);
        let _restarted_daemon = test_db.start_daemon(&["--database-url", &url]);
        assert_eq!(copy_db.query("select paused from status"), "");
    }
    // A rewrite of the table, as by pg_repack, gives its row another xmin.
    test_db.query("update _origin set single = true");
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.wait_for_run(&run_id, "state"), "succeeded");
}

#[test]
fn pg_upgrade_does_not_pause() {
    let test_db = TestDatabase::new();
    // pg_upgrade keeps the table's oid and rows, under a new system id and perhaps a new database oid.
    test_db.query("update _origin set system_id = 1, database_oid = 1; update _origin set row_xmin = xmin");
    assert_eq!(test_db.query("select paused from status"), "");
    test_db.query("update _origin set single = true");
    assert!(test_db.query("select paused from status").contains("copy"));
}

#[test]
fn restore_without_privileges_does_not_leave_private_functions_public() {
    let (postgres, test_db) = (Postgres::get_shared(), TestDatabase::new());
    let dump_file = dump_database(postgres, &test_db.build_url(&test_db.name));
    let copy_db = TestDatabase::create_empty(postgres);
    restore_database(postgres, &copy_db.build_url(&copy_db.name), dump_file.path(), &["--no-owner", "--no-privileges"]);
    let public_functions_sql = "select array_agg(proname order by proname) from pg_proc
                where pronamespace = 'pgjobd'::regnamespace and has_function_privilege('public', oid, 'execute')";
    assert_ne!(copy_db.query(public_functions_sql), test_db.query(public_functions_sql));
    let _daemon = copy_db.start_daemon(&[]);
    assert_eq!(copy_db.query(public_functions_sql), test_db.query(public_functions_sql));
    copy_db.query("select resume()");
    assert_eq!(Role::create_tenant(&copy_db, "shop").run_text("sql", "select 1", "state"), "succeeded");
}

#[test]
fn release_replaces_only_functions_of_earlier_releases() {
    let test_db = TestDatabase::new();
    let install_release = |release: &str| {
        test_db.query(&format!("update _schema set digest = '', release = {release}"));
        test_db.query("create or replace function pgjobd.resume() returns void language sql as 'select'");
    };
    let is_current_function_sql = "select prosrc <> 'select' from pg_proc where oid = 'resume'::regproc";

    install_release("array[release[1], release[2] + 10, 0]");
    let daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.run_text("sql", "select 1", "state"), "succeeded");
    assert_eq!(test_db.query(is_current_function_sql), "f");
    drop(daemon);

    install_release("'{0, 0, 99}'");
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.query(is_current_function_sql), "t");
}
