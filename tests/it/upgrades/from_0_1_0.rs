//! Upgrades a database that the SQL of release 0.1.0 wrote. The tests call its functions as its nodes did.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{assert_same_catalog, install_0_1_0, register_0_1_0_node};
use crate::support::daemon::create_http_client;
use crate::support::database::{SqlClient, TestDatabase};
use crate::support::postgres::{Postgres, run_process};
use crate::support::tenants::Role;

const FENCE: i64 = 77;
const INSERT_EFFECT_SQL: &str = "insert into effect values (pgjobd.params() ->> 'name')";

/// Claims one waiting run for `node`.
fn claim_run(sql: &SqlClient, node: &str, run: &str) {
    let claimed_ids = sql.query(&format!(
        "select c.ids from _queue q, _claim({node}, {FENCE}, q.rank, array[q.lane], array[q.id], '{{1}}', '{{1}}') c
         where q.id = {run} and c.ids is not null"
    ));
    assert_eq!(claimed_ids, format!("{{{run}}}"));
}

fn finish_run(sql: &SqlClient, run: &str, outcome: &str, result: &str) {
    sql.query(&format!(
        "select _finish('{{{run}}}', '{{{FENCE}}}', '{{{outcome}}}', '{{first attempt}}', results => array['{result}'::jsonb])"
    ));
}

#[test]
fn stored_state_completes_and_catalog_equals_fresh_install() {
    let test_db = install_0_1_0();
    let node = register_0_1_0_node(&test_db);
    test_db.query("create table effect (name text); create table product (id integer primary key)");
    test_db.create_job("note", "sql", INSERT_EFFECT_SQL);
    test_db.create_job("fragile", "sql", INSERT_EFFECT_SQL);
    test_db.create_job("observe", "sql", "insert into effect values (pgjobd.params() ->> 'keys')");
    test_db.create_job(
        "sum",
        "script",
        "function map(n) { return n * 2; } function reduce(results) { return [...results]; }",
    );
    test_db.create_job("extract", "sql", "select 1");
    test_db.create_job("report", "sql", "select pgjobd.upstream('extract') as extract");
    test_db.create_job("feed", "sql", "select 5 as n");
    test_db.query(
        "update job set retries = 1 where name = 'note'; update job set on_crash = 'fail' where name = 'fragile';
         update job set after = '{extract}' where name = 'report'; update job set dataset = true where name = 'feed';
         select observe('observe', 'product'); insert into product values (1);
         select schedule('tick', 'every 1 second', 'select 1')",
    );
    let submit = |job: &str, name: &str| {
        test_db.query(&format!(r#"select submit('{job}', '{{"name": "{name}"}}', key => '{name}')"#))
    };

    let finished_run = submit("note", "finished");
    claim_run(&test_db, &node, &finished_run);
    finish_run(&test_db, &finished_run, "succeeded", "[1]");
    let retrying_run = submit("note", "retrying");
    claim_run(&test_db, &node, &retrying_run);
    finish_run(&test_db, &retrying_run, "failed", "null");
    let running_run = submit("note", "running");
    claim_run(&test_db, &node, &running_run);
    let committed_run = submit("fragile", "committed");
    claim_run(&test_db, &node, &committed_run);
    test_db.query(&format!("insert into effect values ('committed'); select _mark({committed_run}, {FENCE}, null, 1)"));
    let waiting_run = submit("fragile", "waiting");
    let deferred_run = test_db.query("select submit('note', run_at => now() + interval '1 day')");
    let parent = test_db.query("select submit('sum')");
    claim_run(&test_db, &node, &parent);
    test_db.query(&format!(
        r#"select _append({parent}, {FENCE}, 'item', '[1, 2, 3]');
           select _map({parent}, {FENCE}, '{{"map": "map", "reduce": "reduce", "continueOnError": false}}')"#
    ));
    let extract = test_db.query("select submit('extract')");
    claim_run(&test_db, &node, &extract);
    finish_run(&test_db, &extract, "succeeded", "120");
    let subscription = test_db.query("select subscribe('feed')");

    let tenant = Role::create_tenant(&test_db, "shop");
    tenant.create_job("whoami", "sql", "select current_user as who");
    let tenant_run = tenant.query("select submit('whoami')");
    let token = tenant.query("select create_token('deploys')");
    test_db.query(
        "create view my_runs as select * from run; create view my_status as select * from job_status;
         create view my_output as select r.id, o from run r, output(r.id) o;
         create function submit_note() returns bigint begin atomic select submit('note', '{\"name\": \"new\"}'); end",
    );
    let history_query =
        format!("select r::text from my_runs r where id in ({finished_run}, {extract}, {deferred_run}) order by id");
    let history = test_db.query(&history_query);
    // Expire the node's lease while it has two claimed runs.
    test_db.query("update _node set lease = '0'");

    let daemon = test_db.start_daemon(&[]);
    for run in [&retrying_run, &running_run, &committed_run, &waiting_run, &parent, &tenant_run] {
        assert_eq!(test_db.wait_for_run(run, "state"), "succeeded", "run {run}");
    }
    assert_eq!(test_db.query(&history_query), history);
    assert_eq!(test_db.query(&format!("select result from my_runs where id = {parent}")), "[2, 4, 6]");
    assert_eq!(test_db.query(&format!("select attempt from run where id in ({retrying_run}, {running_run})")), "2\n2");
    test_db.wait_for_rows("select result from run where job = 'report'", r#"[{"extract": 120}]"#);
    test_db.wait_for_rows(&format!("select data({subscription})"), r#"{"n": 5}"#);
    test_db.wait_for_rows("select count(*) > 0 from run where job = 'tick' and state = 'succeeded'", "t");
    assert_eq!([submit("note", "finished"), submit("fragile", "waiting")], [finished_run, waiting_run]);
    test_db.query("insert into product values (2); select submit_note()");
    test_db.wait_for_rows(
        "select string_agg(name, ' ' order by name collate \"C\") from effect",
        r#"[{"id": 1}] [{"id": 2}] committed new retrying running waiting"#,
    );
    assert_eq!(tenant.query("select job, result -> 0 ->> 'who' from run"), format!("whoami|{tenant}"));
    let request =
        create_http_client().get(daemon.build_url("/api/status")).header("authorization", format!("Bearer {token}"));
    assert!(request.call().unwrap().body_mut().read_to_string().unwrap().contains(&format!("\"{tenant}\"")));

    daemon.wait_for_log("built an index");
    let fresh_db = TestDatabase::new();
    Role::create_tenant(&fresh_db, "shop");
    assert_same_catalog(&test_db, &fresh_db);
}

#[test]
fn new_node_waits_for_live_0_1_0_node_and_is_healthy_meanwhile() {
    let test_db = install_0_1_0();
    let node = register_0_1_0_node(&test_db);
    test_db.create_job("fragile", "sql", "select 1");
    test_db.query("update job set on_crash = 'fail'");
    let [claimed_run, waiting_run] = [0; 2].map(|_| test_db.query("select submit('fragile')"));
    claim_run(&test_db, &node, &claimed_run);

    let daemon = test_db.start_daemon(&[]);
    daemon.wait_for_log("waits for these nodes to stop: old (0.1.0)");
    assert!(daemon.send_request("GET", "/healthcheck").unwrap().1.contains("older nodes to stop"));
    let token = test_db.query("select create_token('deploys')");
    for path in ["/api/jobs", "/api/runs"] {
        let request =
            create_http_client().get(daemon.build_url(path)).header("authorization", format!("Bearer {token}"));
        assert_eq!(request.call().unwrap().status(), 200, "{path}");
    }
    assert_eq!(test_db.query("select version from _schema"), "1");

    finish_run(&test_db, &claimed_run, "succeeded", "1");
    test_db.query(&format!("select _retire({node}, true)"));
    for run in [claimed_run, waiting_run] {
        assert_eq!(test_db.wait_for_run(&run, "state, attempt"), "succeeded|1");
    }
}

#[test]
fn upgrade_behind_open_transaction_requests_no_lock_and_names_it() {
    let test_db = install_0_1_0();
    test_db.create_job("note", "sql", "select 1");
    let blocker = test_db.connect(&test_db.name);
    let pid = blocker.query("begin; select submit('note'); select pg_backend_pid()");
    let daemon = test_db.spawn_daemon(&[]);
    daemon.wait_for_log(&format!("waits for a lock: backend {pid} holds a lock on pgjobd."));
    let (status, body) = daemon.send_request("GET", "/healthcheck").unwrap();
    assert!(status == 500 && body.contains(&format!("backend {pid}")), "{status} {body}");

    // A submit that waited behind a lock request would fail. The commit has no timeout, because its NOTIFY takes a lock
    // that the databases of other tests share.
    let submitter = test_db.connect(&test_db.name);
    for _ in 0..40 {
        submitter.query("begin; set local lock_timeout = 1; select submit('note'), pg_sleep(0.05)");
        submitter.query("set local lock_timeout = 0; commit");
    }
    blocker.query("commit");
    test_db.wait_for_rows("select count(*) from run where state = 'succeeded'", "41");
}

#[test]
fn submits_and_observed_writes_during_upgrade_all_succeed() {
    let test_db = install_0_1_0();
    test_db.create_job("note", "sql", INSERT_EFFECT_SQL);
    test_db.query("create table effect (name text); create table product (id serial primary key); select observe('note', 'product')");
    let statements = [
        "select submit('note')",
        "select submit('note', key => gen_random_uuid()::text)",
        "select submit_many('note', '{\"{}\"}')",
        "select submit_text('sql', 'insert into effect default values')",
        "insert into product default values",
    ];
    let is_upgraded = AtomicBool::new(false);
    let run_count: usize = std::thread::scope(|scope| {
        let clients = statements.map(|statement| {
            let (client, is_upgraded) = (test_db.connect(&test_db.name), &is_upgraded);
            scope.spawn(move || {
                let is_last = std::iter::repeat_with(|| is_upgraded.load(Ordering::Relaxed));
                let execute = |_: &bool| drop(client.query(&format!("select pg_sleep(0.02); {statement}")));
                is_last.inspect(execute).position(|is_last| is_last).unwrap() + 1
            })
        });
        test_db.wait_for_rows("select count(*) > 20 from run", "t");
        let output = test_db.build_command(&test_db.name).arg("migrate").output().unwrap();
        is_upgraded.store(true, Ordering::Relaxed);
        assert!(output.status.success(), "{output:?}");
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select count(*) from effect", &run_count.to_string());
}

#[test]
fn objects_of_users_in_the_schema_survive_and_doctor_names_them() {
    let test_db = install_0_1_0();
    test_db.query(
        "create table pgjobd.invoice as select 7 as n; create view pgjobd._my_view as select n from pgjobd.invoice;
         create function pgjobd._my_function() returns integer return 1",
    );
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    assert_eq!(test_db.query("select n + _my_function() from _my_view"), "8");
    let report =
        String::from_utf8(test_db.build_command(&test_db.name).arg("doctor").output().unwrap().stdout).unwrap();
    assert!(report.contains("(_my_function, invoice)"), "{report}");
}

#[test]
fn copy_of_0_1_0_database_under_another_name_starts_paused() {
    let test_db = install_0_1_0();
    register_0_1_0_node(&test_db);
    test_db.query("update _node set database = 'production'");
    let _daemon = test_db.start_daemon(&[]);
    assert!(test_db.query("select paused from status").contains("restored or template copy"));
}

#[test]
fn restored_0_1_0_dump_starts_paused_unless_a_node_has_run_on_it() {
    let (original_db, other_server) = (install_0_1_0(), Postgres::start_private());
    original_db.query(&format!("select _retire({}, true)", register_0_1_0_node(&original_db)));
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut dump = Postgres::get_shared().build_client_command("pg_dump");
    run_process(
        dump.args(["--format=custom", "--dbname", &original_db.build_url(&original_db.name), "--file"])
            .arg(file.path()),
    );
    let copy_db = original_db.create_empty_on_other_server(&other_server);
    for (has_run_node, is_paused) in [(false, "t"), (true, "f")] {
        copy_db.query("drop schema if exists pgjobd cascade");
        run_process(
            other_server
                .build_client_command("pg_restore")
                .args(["--dbname", &copy_db.build_url(&copy_db.name)])
                .arg(file.path()),
        );
        if has_run_node {
            copy_db.query("select _retire(_heartbeat('later', '0.1.0', 16, '1 hour', true), true)");
        }
        run_process(copy_db.build_command(&copy_db.name).arg("migrate"));
        assert_eq!(copy_db.query("select paused is not null from status"), is_paused);
    }
}

#[test]
fn role_dropped_before_upgrade_does_not_pass_its_jobs_to_a_new_one() {
    let test_db = install_0_1_0();
    let (node, tenant) = (register_0_1_0_node(&test_db), Role::create_tenant(&test_db, "shop"));
    tenant.create_job("secret", "sql", "select 1");
    let run_id = tenant.query("select submit('secret')");
    claim_run(&test_db, &node, &run_id);
    finish_run(&test_db, &run_id, "succeeded", "1");
    test_db.superuser.query(&format!("drop owned by {tenant}; drop role {tenant}; select _retire({node}, true)"));
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    assert_eq!(
        Role::create_tenant(&test_db, "shop").query("select (select count(*) from job), count(*) from run"),
        "0|0"
    );
}
