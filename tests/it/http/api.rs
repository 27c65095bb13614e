//! The HTTP API's operations, each checked against the OpenAPI document.

use serde_json::{Value, json};

use super::contract::ApiClient;
use super::requests::{create_tenant, send_request};
use crate::support::database::TestDatabase;

const MAP_SCRIPT: &str = "
    function run(params) { logger.debug('begin'); logger.warn('about {}', params.what); return job.map([3, 1, 2]); }
    function map(n) { job.emit({ n }); return n; }
    function reduce(results) { return [...results]; }";

/// Builds a module with one dataset job, `stock`, whose SQL is `text`.
fn build_module_json(text: &str) -> String {
    let uuid = "7b0e1d52-6f0a-4c57-9a43-0d1f6e2b8c11";
    json!({
        "jobs": { uuid: { "name": "stock", "type": "sql", "dataset": true } },
        "textresources": { uuid.replace('7', "8"): { "name": "stock", "type": "sql", "value": text } },
    })
    .to_string()
}

fn extract_field(items: &Value, field: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn every_operation_matches_openapi_document_and_requires_token() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let api = ApiClient::new(&daemon, &test_db);
    test_db.create_job("a/b ü", "script", MAP_SCRIPT);
    assert_eq!(api.get("/api/callable-jobs"), json!([{ "name": "a/b ü", "owner": test_db.name, "own": true }]));

    let id =
        api.submit_run(json!({ "job": "a/b ü", "params": { "what": "plums" }, "priority": 2, "description": "d" }));
    let run = api.get(&format!("/api/runs/{id}/wait?timeout=90"));
    assert_eq!((&run["state"], &run["result"], &run["priority"]), (&json!("succeeded"), &json!([3, 1, 2]), &json!(2)));
    assert_eq!(api.get(&format!("/api/runs/{id}")), run);
    assert_eq!(api.get("/api/runs?roots=TRUE")["items"], json!([run]));
    assert_eq!(api.get("/api/runs/count"), json!({ "count": 4, "exact": true }));
    assert_eq!(api.list_field_values(&format!("/api/runs/{id}/children?limit=2"), "params"), [3, 1, 2]);
    assert_eq!(
        extract_field(&api.get(&format!("/api/runs/{id}/events")), "state"),
        json!(["waiting", "running", "succeeded"])
    );
    assert_eq!(api.call(&format!("GET /api/runs/{id}/output")).text, "n\n3\n1\n2\n");

    let first_page = api.get(&format!("/api/runs/{id}/logs?limit=1"));
    assert_eq!(
        (&first_page["items"][0]["message"], &first_page["more"], &first_page["ended"]),
        (&json!("begin"), &json!(true), &json!(false))
    );
    let second_page = api.get(&format!("/api/runs/{id}/logs?after={}", first_page["after"]));
    assert_eq!(
        (extract_field(&second_page["items"], "message"), &second_page["ended"]),
        (json!(["about plums"]), &json!(true))
    );
    assert_eq!(api.get(&format!("/api/runs/{id}/logs?level=WARN")), second_page);

    let job_path = "/api/jobs/a%2Fb%20%C3%BC";
    assert_eq!(api.get(job_path)["text"], MAP_SCRIPT);
    assert_eq!(api.get("/api/jobs?recent=5&search=A/B")["items"][0]["recent"][0]["id"], id);
    api.call(&format!("POST {job_path}/disable")).assert_status(204, "");
    assert_eq!(api.list_field_values("/api/jobs?health=disabled", "name"), ["a/b ü"]);
    let new_run_id = api.call(&format!("POST /api/runs/{id}/run-as-new")).parse_json()["id"].clone();
    assert_eq!(api.get(&format!("/api/runs/{new_run_id}/wait?timeout=0.05"))["waiting_for"], "its job to be enabled");
    api.call(&format!("DELETE /api/runs/{new_run_id}")).assert_status(409, "has not ended");
    api.call(&format!("POST /api/runs/{new_run_id}/restart")).assert_status(409, "has not ended");
    for expected_body in ["true", "false"] {
        api.call(&format!("POST /api/runs/{new_run_id}/cancel")).assert_status(200, expected_body);
    }
    api.call(&format!("POST {job_path}/enable")).assert_status(204, "");
    api.call(&format!("POST /api/runs/{new_run_id}/restart?failed_only=true")).assert_status(200, "");
    assert_eq!(api.get(&format!("/api/runs/{new_run_id}/wait?timeout=90"))["state"], "succeeded");
    api.call(&format!("DELETE /api/runs/{new_run_id}")).assert_status(204, "");
    api.call(&format!("GET /api/runs/{new_run_id}")).assert_status(404, "there is no run");
    assert_eq!(
        api.list_field_values(&format!("/api/audit?run={new_run_id}&limit=2"), "action"),
        ["cleanup", "restart", "cancel"]
    );

    api.send_request("POST /api/pause", &[], r#"{"reason": "upgrade"}"#).assert_status(204, "");
    assert!(api.get("/api/status")["paused"].as_str().unwrap().contains("upgrade"));
    api.call("POST /api/resume").assert_status(204, "");
    assert_eq!(api.get("/api/nodes")[0]["name"], run["node"]);

    api.send_request("POST /api/modules?name=shop", &[], &build_module_json("select 1 as n"))
        .assert_status(200, r#""changed":true"#);
    assert_eq!(extract_field(&api.get("/api/modules"), "name"), json!(["shop"]));
    let id =
        api.send_request("POST /api/subscriptions", &[], r#"{"job": "stock", "ttl": 600}"#).parse_json()["id"].clone();
    let subscription_path = format!("/api/subscriptions/{id}");
    test_db.wait_for_rows("select row_count from subscription", "1");
    assert_eq!(
        api.list_field_values("/api/subscriptions?job=stock", "version"),
        [api.get(&subscription_path)["version"].clone()]
    );
    assert_eq!(api.call(&format!("GET {subscription_path}/data")).text, "n\n1\n");
    let renewed_subscription =
        api.send_request(&format!("POST {subscription_path}/renew"), &[], r#"{"ttl": 9000}"#).parse_json();
    assert!(renewed_subscription["expires_in"].as_f64() > Some(600.0));
    api.call(&format!("DELETE {subscription_path}")).assert_status(204, "");
    api.call(&format!("GET {subscription_path}/data")).assert_status(404, "no subscription");
    api.call("DELETE /api/modules/shop").assert_status(204, "");
    api.call("GET /api/jobs/stock").assert_status(404, "no job");

    // The event stream never ends, so `events.rs` tests this operation.
    api.covered_operations.borrow_mut().insert("GET /api/subscriptions/{id}/events".into());
    assert_eq!(*api.covered_operations.borrow(), api.list_operations());
    for operation in
        api.list_operations().into_iter().chain(["GET /metrics", "GET /api/openapi.json"].map(String::from))
    {
        send_request(&daemon, &operation.replace("{id}", "1").replace(['{', '}'], ""), &[], "")
            .assert_status(401, "unauthorized");
    }

    let schema = json!({ "$ref": "#/components/schemas/Run" });
    for (field, invalid_value) in
        [("state", json!("done")), ("created", json!("today")), ("id", Value::Null), ("extra", json!(1))]
    {
        let mut run = run.clone();
        run[field] = invalid_value;
        assert!(api.validate_schema(&schema, &run).is_err(), "schema validation accepted an invalid {field}");
    }
}

#[test]
fn idempotency_key_submits_once_and_json_preserves_precision() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let api = ApiClient::new(&daemon, &test_db);
    test_db.create_job("echo", "sql", "select pgjobd.params() -> 'n' as n");

    let number = "123456789012345678901234567890.000000000000000000010";
    let body = format!("\u{feff}{{\"job\": \"echo\",\r\n\"params\": {{\"n\": {number}}}}}");
    let id =
        api.send_request("POST /api/runs", &[("idempotency-key", "\"order 17\"")], &body).parse_json()["id"].clone();
    assert_eq!(api.submit_run(json!({ "job": "echo", "key": "order 17" })), id);
    assert_eq!(api.list_field_values("/api/runs?key=order+17", "id"), std::slice::from_ref(&id));
    assert_eq!(api.call(&format!("GET /api/runs/{id}/wait?timeout=90")).text.matches(number).count(), 2);
    api.send_request("POST /api/runs", &[("idempotency-key", "a")], r#"{"job": "echo", "key": "b"}"#)
        .assert_status(400, "differ");
}

#[test]
fn values_without_json_representation_do_not_break_responses() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let api = ApiClient::new(&daemon, &test_db);
    test_db.create_job("echo", "sql", "select 1");
    test_db.query("select submit('echo', run_at => '290000-01-01'), submit('echo', run_at => '0044-03-15 BC')");
    assert_eq!(api.list_field_values("/api/runs", "id").len(), 2);
    for (kind, text) in [
        ("sql", "select pgjobd.progress('NaN'); select 1 / 0"),
        ("script", "function run() { job.progress(1 / 0); throw 1; }"),
    ] {
        api.get(&format!("/api/runs/{}", test_db.run_text(kind, text, "id")));
    }
}

#[test]
fn invalid_input_is_rejected_with_cause() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let api = ApiClient::new(&daemon, &test_db);
    test_db.create_job("report", "sql", "select 1");

    for (body, expected_status, expected_error) in [
        ("", 400, "missing field `job`"),
        ("job=report", 400, "line 1"),
        (r#"{"job": "report", "parms": {}}"#, 400, "unknown field `parms`"),
        (r#"{"job": "report", "params": [1]}"#, 400, "must be a JSON object"),
        (r#"{"job": "report", "params": {"a": "\u0000"}}"#, 400, "u0000"),
        (r#"{"job": "report\u0000"}"#, 400, "0x00"),
        (r#"{"job": "report", "entry": "f"}"#, 400, "this is SQL"),
        (r#"{"job": "report", "version": "x"}"#, 404, "no text of version"),
        (r#"{"job": "reprot"}"#, 404, "did you mean"),
    ] {
        api.send_request("POST /api/runs", &[], body).assert_status(expected_status, expected_error);
    }
    for (path, expected_error) in [
        ("runs?state=failed,done", "is no state"),
        ("runs?stat=failed", "unknown field `stat`"),
        ("runs?limit=1001", "from 1 to 1000"),
        ("runs?since=yesterday", "since"),
        ("runs?search=-x", "must occur"),
        ("runs?cursor=x", "cursor"),
        ("jobs?cursor=x", "cursor"),
        ("jobs?recent=101", "at most 100"),
        ("runs/x", "Cannot parse"),
        ("runs/1/wait?timeout=NaN", "from 0 to 300"),
        ("runs/1/logs?level=loud", "warn"),
    ] {
        api.call(&format!("GET /api/{path}")).assert_status(400, expected_error);
    }
    api.call("GET /api/runs?job=%27%3B--%24").assert_status(404, "';--$");
    assert_eq!(api.get("/api/runs?owner=%27%3B--%24&cursor=-9223372036854775808")["items"], json!([]));
    assert_eq!(test_db.query("select count(*) from run"), "0");

    api.call("GET /api/runs?since=soon").assert_status(400, "a duration such as 2h");
    api.send_request("POST /api/runs", &[], r#"{"job": "x", "run_at": "soon"}"#).assert_status(400, "a time is like");
    let failed_run = test_db.run_text("sql", "select 1 / 0", "id");
    for (query, expected_count) in
        [("since=2h", 1), ("until=2h+ago", 0), ("since=2020-01-01", 1), ("until=2020-01-01", 0)]
    {
        assert_eq!(api.list_field_values(&format!("/api/runs?{query}"), "id").len(), expected_count, "{query}");
    }
    api.call(&format!("GET /api/runs/{failed_run}/output")).assert_status(409, "is failed");
    api.send_request(&format!("POST /api/runs/{failed_run}/restart"), &[], r#"{"failed_only": true}"#)
        .assert_status(400, "?failed_only=true");
}

#[test]
fn output_preserves_precision_and_escapes_csv_formulas() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let api = ApiClient::new(&daemon, &test_db);
    let rows = r#"[{ a: 12345678901234567890n, b: '=1+1' }, { a: -1, b: ' @x', '+c': [1, 'x'] }, { a: '-2.50', b: '-2+3' },
                   { a: null, b: 'x,"y"\nz' }, 'bare']"#;
    let id =
        test_db.run_text("script", &format!("function run() {{ for (const row of {rows}) job.emit(row); }}"), "id");
    let get_output = |query: &str| api.call(&format!("GET /api/runs/{id}/output{query}"));

    let csv = get_output("");
    let expected_lines = [
        "a,b,'+c,value",
        "12345678901234567890,'=1+1,,",
        r#"-1,' @x,"[1, ""x""]","#,
        "-2.50,'-2+3,,",
        ",\"x,\"\"y\"\"\nz\",,",
        ",,,bare",
    ];
    assert_eq!(csv.text, expected_lines.join("\n") + "\n");
    assert_eq!(csv.get_header("content-disposition"), format!("attachment; filename=\"run-{id}.csv\""));
    get_output("?columns=a,B").assert_status(400, r#"no row has the column \"B\"; did you mean \"b\"?"#);
    assert!(get_output("?columns=b,+a").text.starts_with("b,a\n'=1+1,12345678901234567890\n"));
    assert_eq!(get_output("?format=JSONL").text, test_db.query(&format!("select output({id})")) + "\n");

    let id = test_db.run_text("script", "function run() { for (let n = 0; n < 12000; n++) job.emit({ n }); }", "id");
    let expected: String = (0..12_000).map(|n| format!("{n}\n")).collect();
    assert_eq!(api.call(&format!("GET /api/runs/{id}/output")).text, format!("n\n{expected}"));
    let empty_run = test_db.run_text("sql", "select 1", "id");
    assert_eq!(api.call(&format!("GET /api/runs/{empty_run}/output")).text, "");
}

#[test]
fn module_deploy_is_atomic_and_reads_no_daemon_files() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--max-module", "2kB"]);
    let (role, shop) = create_tenant(&test_db, "shop");
    let api = ApiClient::new(&daemon, &shop);
    let deploy_module = |body: &str| api.send_request("POST /api/modules?name=m", &[], body);

    deploy_module(&build_module_json("select 1")).assert_status(200, &format!(r#""name":"{role}/m""#));
    deploy_module(&format!("\u{feff}{}\r\n", build_module_json("select 1"))).assert_status(200, r#""changed":false"#);
    deploy_module(&build_module_json("select 2").replace("dataset", "datset")).assert_status(400, "did you mean");
    deploy_module(&build_module_json("Cargo.toml").replace(r#""value""#, r#""method":"url","value""#))
        .assert_status(400, "inline");
    deploy_module(
        &build_module_json("select 2").replace(r#""type""#, &format!(r#""owner":"{}","type""#, test_db.name)),
    )
    .assert_status(403, "not a member");
    deploy_module(&build_module_json(&" ".repeat(2_048))).assert_status(413, "--max-module");
    api.send_request("POST /api/modules", &[], &build_module_json("select 2")).assert_status(400, "?name=");
    assert_eq!(test_db.query("select owner, value from textresource"), format!("{role}|select 1"));
}
