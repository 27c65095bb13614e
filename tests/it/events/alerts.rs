//! `on_failure`, `--on-failure` and `job_status.overdue`.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use crate::support::database::{SqlClient, TestDatabase};
use crate::support::synchronization::kill_node;
use crate::support::tenants::MultiTenantFixture;
use crate::support::web::{WebServer, format_response};

/// Selects, for each handler run, the handler, the job that the alert is about, and the alert type.
const ALERTS_SQL: &str =
    "select job, params ->> 'job', params ->> 'alert' from run where trigger = 'event' order by id";

fn create_job_with_handler(owner: &SqlClient, name: &str, text: &str, on_failure: &str) {
    owner.create_job(name, if text.starts_with("select") { "sql" } else { "script" }, text);
    owner.query(&format!("update job set on_failure = '{on_failure}' where name = '{name}'"));
}

fn run_job(test_db: &SqlClient, name: &str) -> String {
    let run = test_db.query(&format!("select submit('{name}')"));
    test_db.wait_for_run(&run, "state");
    run
}

/// Waits until `sql` returns `expected`. Meanwhile backdates the unsent alerts past their delay of 3 seconds.
#[track_caller]
fn wait_for_alert_rows(test_db: &TestDatabase, sql: &str, expected: &str) {
    let backdate_sql = "update _alert_state set since = since - interval '3 seconds'
                        where job_id in (select job_id from _alert_state where not is_sent for update skip locked)";
    test_db.wait_for_rows(&format!("{backdate_sql}; {sql}"), expected);
}

/// Causes a new job problem and waits for its alert, by which time every earlier problem has been alerted too.
fn wait_for_pending_alerts(test_db: &TestDatabase) {
    test_db.create_job("sink", "sql", "select");
    test_db.query("insert into job (name, type, on_failure) values ('canary', 'sql', 'sink')");
    wait_for_alert_rows(test_db, "select state from run where job = 'sink'", "succeeded");
    test_db.query("select cleanup(id) from run where job = 'sink'; delete from job where name in ('canary', 'sink')");
}

#[test]
fn final_failure_submits_handler_once_with_details() {
    let test_db = TestDatabase::new();
    create_job_with_handler(&test_db, "handler", "select", "");
    create_job_with_handler(&test_db, "bad", "select 1 / 0", " handler ");
    create_job_with_handler(&test_db, "flaky", "function run() { if (job.attempt == 1) throw 'once'; }", "handler");
    create_job_with_handler(
        &test_db,
        "tree",
        "const run = () => job.map([1, 2, 3]); function map() { throw 'leaf'; }",
        "handler",
    );
    test_db.query(r#"update job set retries = 1 where name <> 'tree'; update job set params = '{"to": "ops"}' where name = 'handler'"#);
    let _daemons = [test_db.start_daemon(&[]), test_db.start_daemon(&[])];

    run_job(&test_db, "flaky");
    test_db.query("select cancel(submit('bad', run_at => now() + '1 day'))");
    let failed_run = run_job(&test_db, "bad");
    let details_sql = "select params - 'at' - 'message', params ->> 'message' like '%division by zero%' from run where job = 'handler'";
    assert_eq!(
        test_db.query(details_sql),
        format!(
            r#"{{"to": "ops", "job": "bad", "run": {failed_run}, "alert": "failed", "owner": "{}", "attempts": 2}}|t"#,
            test_db.name
        )
    );
    run_job(&test_db, "tree");
    assert_eq!(test_db.query(ALERTS_SQL), "handler|bad|failed\nhandler|tree|failed");

    test_db.query("update job set retries = 0; select submit_many('bad', array_fill('{}'::jsonb, array[200]))");
    test_db.wait_for_rows("select count(*) from run where completed is null", "0");
    assert_eq!(
        test_db.query("select count(*), count(distinct params -> 'run') from run where job = 'handler'"),
        "202|202"
    );
}

#[test]
fn run_failed_by_crash_submits_handler() {
    let test_db = TestDatabase::new();
    create_job_with_handler(&test_db, "handler", "select", "");
    create_job_with_handler(&test_db, "once", "const run = () => job.sleep(1e6)", "");
    test_db.query("update job set on_crash = 'fail' where name = 'once'; select submit('once')");
    let args = ["--on-failure", "handler"];
    let daemon = test_db.start_daemon(&args);
    test_db.wait_for_rows("select state from run where job = 'once'", "running");
    kill_node(&test_db, &daemon);
    let _daemon = test_db.start_daemon(&args);
    test_db.wait_for_rows(ALERTS_SQL, "handler|once|failed");
}

#[test]
fn default_handler_survives_restart_of_its_node() {
    let test_db = TestDatabase::new();
    create_job_with_handler(&test_db, "handler", "select", "");
    create_job_with_handler(&test_db, "bad", "select 1 / 0", "");
    drop(test_db.start_daemon(&["--on-failure", "handler"]));
    test_db.query("update _node set lease = interval '0'");
    let _other_daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select count(*) from node", "1");
    for stopped_duration in ["10 minutes", "2 hours"] {
        test_db.query(&format!(
            "update _node set stopped = now() - interval '{stopped_duration}' where stopped is not null"
        ));
        run_job(&test_db, "bad");
        assert_eq!(test_db.query(ALERTS_SQL), "handler|bad|failed");
    }
}

#[test]
fn failing_handlers_do_not_loop() {
    let test_db = TestDatabase::new();
    for (name, handler) in [("a", "b"), ("b", "a"), ("own", "own"), ("default", "a")] {
        create_job_with_handler(&test_db, name, "select 1 / 0", handler);
    }
    // One node's `--on-failure` applies to all nodes.
    let _daemons = [test_db.start_daemon(&["--on-failure", "default"]), test_db.start_daemon(&[])];
    for name in ["a", "own"] {
        run_job(&test_db, name);
        test_db.wait_for_rows("select count(*) from run where completed is null", "0");
    }
    assert_eq!(test_db.query(ALERTS_SQL), "b|a|failed\ndefault|b|failed\ndefault|own|failed");
}

#[test]
fn handler_is_not_submitted_for_failure_that_it_caused() {
    let test_db = TestDatabase::new();
    test_db.query("create table incident (n integer); create function note() returns void language sql as 'insert into incident values (1)'");
    let cases = [
        ("direct", "select pgjobd.submit('direct')"),
        ("many", "select pgjobd.submit_many('many', array['{}'::jsonb])"),
        ("child", "const run = () => job.map([1]); function map() { job.submit('child') }"),
        ("remote", "const run = () => job.submit('remote')"),
        ("event", "select note()"),
        ("later", "select"),
    ];
    for (name, text) in cases {
        create_job_with_handler(&test_db, &format!("on-{name}"), text, "");
        create_job_with_handler(&test_db, name, "select 1 / 0", &format!("on-{name}"));
    }
    create_job_with_handler(&test_db, "default", "select pgjobd.submit('last')", "");
    create_job_with_handler(&test_db, "last", "select 1 / 0", "pager");
    create_job_with_handler(&test_db, "pager", "select", "");
    test_db.query(
        "select observe('event', 'incident');
         update job set after = '{on-later}' where name = 'later';
         update job set database = 'postgres' where name = 'on-remote'",
    );
    let _daemon = test_db.start_daemon(&["--on-failure", "default"]);
    for (name, _) in cases {
        let first_run = run_job(&test_db, name);
        test_db.wait_for_rows("select count(*) from run where completed is null", "0");
        assert_eq!(
            test_db.query(&format!(
                "select job, params ->> 'job' from run where params ? 'alert' and id > {first_run} order by id"
            )),
            format!("on-{name}|{name}\ndefault|{name}\npager|last")
        );
    }
    test_db.query("select cleanup(id) from run where parent is null");
    assert_eq!(test_db.query("select count(*) from _run_lineage"), "0");
}

/// Waits until no run, event or cache reconciliation is pending, and returns the failure alerts.
fn list_alerts_when_idle(test_db: &TestDatabase) -> String {
    test_db.wait_for_rows(
        "select (select count(*) from _queue) + (select count(*) from _event) + count(*) from _list_owners_to_reconcile()",
        "0",
    );
    test_db.query("select job, params ->> 'job' from run where params ->> 'alert' = 'failed' order by id")
}

#[test]
fn debounced_changes_do_not_cause_handler_loop() {
    let test_db = TestDatabase::new();
    test_db.query("create table incident (n integer); create function note() returns void language sql as 'insert into incident values (1)'");
    create_job_with_handler(&test_db, "handler", "select note()", "");
    create_job_with_handler(&test_db, "bad", "select 1 / 0", "handler");
    test_db.query("select observe('bad', 'incident', debounce => '1 ms'); select note()");
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(list_alerts_when_idle(&test_db), "handler|bad");
    assert_eq!(test_db.query("select count(*) from run where job = 'bad'"), "2");

    // The handler's change is debounced together with another, so the handler is submitted for that run's failure.
    test_db.query("select observe('bad', 'incident', debounce => '1 hour'); select note(), submit('bad')");
    test_db.wait_for_rows("select count(*) from _event", "2");
    test_db.query("select observe('bad', 'incident', debounce => '1 ms')");
    assert_eq!(list_alerts_when_idle(&test_db), "handler|bad\nhandler|bad\nhandler|bad");
}

#[test]
fn dataset_updates_do_not_cause_handler_loop() {
    let test_db = TestDatabase::new();
    create_job_with_handler(&test_db, "handler", "select pgjobd.submit('feed')", "");
    create_job_with_handler(&test_db, "feed", "select clock_timestamp()", "");
    create_job_with_handler(&test_db, "middle", "select pgjobd.source('feed')", "");
    create_job_with_handler(&test_db, "bad", "select 1 / 0", "");
    test_db.query(
        r#"update job set dataset = true, vars = '{n}' where name <> 'handler';
           update job set sources = case name when 'bad' then '{middle}' else '{feed}' end::text[] where name in ('bad', 'middle');
           select subscribe('feed', '{"n": 1}'), subscribe('bad', '{"n": 2}')"#,
    );
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(list_alerts_when_idle(&test_db), "");
    test_db.query("update job set on_failure = 'handler' where name = 'bad'");
    for expected_alerts in ["handler|bad", "handler|bad\nhandler|bad"] {
        test_db.query("select submit('feed')");
        assert_eq!(list_alerts_when_idle(&test_db), expected_alerts);
    }
    assert_eq!(test_db.query("select count(*) from run where job = 'bad' and state = 'failed'"), "5");
}

#[test]
fn handlers_are_scoped_to_owner_and_default_handler_gets_no_tenant_message() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    create_job_with_handler(&test_db, "default", "select", "");
    create_job_with_handler(&bank, "default", "select", "");
    create_job_with_handler(&bank, "pager", "select", "");
    create_job_with_handler(&shop, "pay", "function run() { throw 'card 4111'; }", "pager");
    let daemon = test_db.start_daemon(&["--on-failure", "default"]);
    assert!(shop.query("select problem from job_status").contains("its on_failure names no job of its owner"));

    let failed_run = run_job(&shop, "pay");
    let failure_alerts_sql = "select owner, params ->> 'owner', params ->> 'run', params::text like '%4111%' from run where params ->> 'alert' = 'failed' order by id";
    assert_eq!(test_db.query(failure_alerts_sql), format!("{}|{shop}|{failed_run}|f", test_db.name));
    assert_eq!([shop.query(failure_alerts_sql), bank.query(failure_alerts_sql)], ["", ""]);
    test_db
        .wait_for_rows("select job, params -> 'message' from run where params ->> 'alert' = 'problem'", "default|null");

    create_job_with_handler(&shop, "pager", "select", "");
    let failed_run = run_job(&shop, "pay");
    assert_eq!(shop.query(failure_alerts_sql), format!("{shop}|{shop}|{failed_run}|t"));
    assert_eq!(shop.query("select distinct problem, overdue from job_status"), "|f");

    bank.query("update job set interval = 'cron:0 0 0 1 1 ? 2099' where name = 'pager'");
    test_db.wait_for_rows("select count(*) from _schedule", "1");
    drop(daemon);
    test_db.query("update _schedule set next_tick = now() - interval '1 hour'");
    assert_eq!(bank.query("select name from job_status where overdue"), "pager");
    assert_eq!(shop.query("select count(*) from _overdue_job"), "0");
}

#[test]
fn each_new_problem_alerts_once_across_nodes_and_restarts() {
    let test_db = TestDatabase::new();
    create_job_with_handler(&test_db, "handler", "select", "");
    test_db.query("insert into job (name, type, on_failure, enabled) values ('j', 'sql', 'handler', true), ('off', 'sql', 'handler', false)");
    let messages_sql = "select left(params ->> 'message', 12) from run where job = 'handler' order by id";
    let daemons = [test_db.start_daemon(&[]), test_db.start_daemon(&[])];
    wait_for_alert_rows(&test_db, messages_sql, "its text is ");
    drop(daemons);

    let _daemons = [test_db.start_daemon(&[]), test_db.start_daemon(&[])];
    wait_for_pending_alerts(&test_db);
    test_db.query("insert into textresource (name, type, value) values ('j', 'script', '1')");
    wait_for_alert_rows(&test_db, messages_sql, "its text is \nits type is ");
    test_db.query("update textresource set type = 'sql'");
    test_db.wait_for_rows("select count(*) from _alert_state", "0");
    test_db.query("update textresource set type = 'script' where name = 'j'");
    wait_for_alert_rows(&test_db, messages_sql, "its text is \nits type is \nits type is ");
}

#[test]
fn job_is_overdue_behind_hung_run_but_not_during_pause() {
    let test_db = TestDatabase::new();
    create_job_with_handler(&test_db, "handler", "select", "");
    create_job_with_handler(&test_db, "j", "select pg_advisory_xact_lock(1)", "handler");
    test_db.query("select pg_advisory_lock(1); update job set interval = 'every 1 second' where name = 'j'");
    let _daemons = [test_db.start_daemon(&[]), test_db.start_daemon(&[])];
    let overdue_sql = "select string_agg(name, ' ') from job_status where overdue";
    test_db.wait_for_rows("select state from run where state <> 'skipped' order by id", "running\nwaiting");
    test_db.query("update _queue set scheduled = scheduled - interval '1 minute' where node is null");
    assert_eq!(test_db.query(overdue_sql), "j");
    wait_for_alert_rows(&test_db, ALERTS_SQL, "handler|j|overdue");

    test_db.query("select pause()");
    assert_eq!(test_db.query(overdue_sql), "");
    test_db.wait_for_rows("select ended is not null from _alert_state", "t");
    assert_eq!(test_db.query(&format!("select resume(); {overdue_sql}")), "");
    test_db.query("update _setting set paused_until = now() - interval '1 minute'");
    assert_eq!(test_db.query(overdue_sql), "j");
    wait_for_pending_alerts(&test_db);
    assert_eq!(test_db.query(ALERTS_SQL), "handler|j|overdue");

    test_db.query("select pg_advisory_unlock(1)");
    test_db.wait_for_rows(overdue_sql, "");
}

#[test]
fn job_is_overdue_with_no_daemon_or_while_its_ticks_are_skipped() {
    let test_db = TestDatabase::new();
    for name in ["fine", "upstream", "gated", "off", "daily"] {
        test_db.create_job(name, "sql", "select");
    }
    test_db.query(
        "insert into job (name, type) values ('textless', 'sql');
         update job set after = '{upstream}' where name = 'gated';
         update job set enabled = name <> 'off',
                        interval = case name when 'upstream' then null when 'daily' then 'cron:0 0 0 1 1 ? 2099' else 'every 1 second' end",
    );
    let daemon = test_db.start_daemon(&[]);
    let overdue_sql = "select string_agg(name, ' ' order by name) from job_status where overdue";
    test_db.wait_for_rows("select count(distinct job) from run where state = 'skipped' and job <> 'fine'", "2");
    test_db.query("update _history set scheduled = scheduled - interval '1 minute' where state = 'skipped'");
    test_db.wait_for_rows(overdue_sql, "gated textless");

    drop(daemon);
    test_db.query(
        "update _schedule set next_tick = next_tick - interval '1 minute', last_tick = last_tick - interval '1 minute'",
    );
    assert_eq!(test_db.query(overdue_sql), "fine gated textless");
}

#[test]
fn missing_default_handler_is_logged() {
    TestDatabase::new().start_daemon(&["--on-failure", "nobody"]).wait_for_log("--on-failure names no job");
}

#[test]
fn webhook_example_retries_until_delivery_succeeds() {
    let is_available = AtomicBool::new(false);
    let server = WebServer::start(move |_, _, stream| {
        stream.write_all(
            format_response(if is_available.swap(true, Ordering::Relaxed) { 200 } else { 503 }, "", "").as_bytes(),
        )
    });
    let (test_db, secrets, modules) = (TestDatabase::new(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    std::fs::write(
        secrets.path().join(format!("alert-webhook@{}", test_db.name)),
        format!("http://{}/hook\n", server.address),
    )
    .unwrap();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/modules/webhook-alert")).unwrap().flatten() {
        std::fs::copy(file.path(), modules.path().join(file.file_name())).unwrap();
    }
    let uuid = "7b0e1d52-6f0a-4c57-9a43-0d1f6e2b8c11";
    let module = serde_json::json!({
        "jobs": {uuid: {"name": "bad", "type": "script", "on_failure": "webhook-alert"}},
        "textresources": {uuid.replace('7', "8"): {"name": "bad", "type": "script", "value": "const run = () => ({success: false, message: '<!all>'})"}},
    });
    std::fs::write(modules.path().join("shop.json"), module.to_string()).unwrap();
    let [secrets, modules] = [&secrets, &modules].map(|directory| directory.path().to_str().unwrap());
    let _daemon = test_db.start_daemon(&["--modules", modules, "--secrets", secrets, "--allow-net", &server.address]);
    test_db.wait_for_rows("select count(*) from job", "2");

    let failed_run = run_job(&test_db, "bad");
    test_db.wait_for_rows("select state, attempt from run where job = 'webhook-alert'", "succeeded|2");
    let requests = server.requests();
    assert!(requests[0].starts_with("POST /hook") && requests[0] == requests[1], "{requests:?}");
    let body: Value = serde_json::from_str(requests[1].split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(body["text"], format!("{}/bad (run {failed_run}) failed: &lt;!all&gt;", test_db.name));
    assert_eq!(body["message"], "<!all>");
}
