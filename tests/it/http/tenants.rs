//! Tenant isolation in the HTTP API.

use serde_json::json;

use super::contract::ApiClient;
use super::requests::{create_bearer_header, create_tenant, send_request};
use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, TRUST_ALL_HBA};

#[test]
fn tenant_cannot_read_or_change_another_tenant() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let [(bank, bank_sql), (_, shop_sql)] = ["bank", "shop"].map(|name| create_tenant(&test_db, name));
    bank_sql.create_job("merger", "script", "function run() { logger.info('merger'); job.emit('merger'); }");
    let id = bank_sql.wait_for_run(&bank_sql.query("select submit('merger')"), "id");
    bank_sql.query("select submit('merger', run_at => now() + '1 day')");
    bank_sql.query(
        "select schedule('merger set', null, 'select 1'); update job set dataset = true where name = 'merger set'",
    );
    assert_eq!(bank_sql.query("select subscribe('merger set')"), id, "one id must serve all paths");
    bank_sql.wait_for_rows("select row_count from subscription", "1");
    let shop = ApiClient::new(&daemon, &shop_sql);

    for operation in shop.list_operations() {
        if operation.contains('{') {
            let request_line =
                operation.replace("{id}", &id).replace("{job}", &format!("{bank}%2Fmerger")).replace("{name}", "m");
            shop.call(&request_line).assert_status(404, "there is no");
        } else if operation.starts_with("GET") {
            let response = shop.call(&operation);
            assert!(
                response.status == 200 && !response.text.contains("merger") && !response.text.contains(&bank),
                "{operation}"
            );
        }
    }
    for query in ["search=merger", &format!("owner={bank}"), &format!("parent={id}")] {
        assert_eq!(shop.get(&format!("/api/runs/count?{query}"))["count"], 0);
    }
    shop.call("GET /api/runs/count?job=merger").assert_status(404, "there is no job");
    let metrics = send_request(&daemon, "GET /metrics", &[("authorization", &shop.authorization)], "");
    assert!(metrics.status == 200 && !metrics.text.contains("merger"));
    shop.send_request("POST /api/runs", &[], r#"{"job": "merger"}"#).assert_status(404, "there is no job");
    shop.call("POST /api/pause").assert_status(403, "permission denied");
    shop_sql.create_job("own", "sql", "select 1");
    shop.send_request("POST /api/runs", &[], &json!({ "job": "own", "run_as": bank }).to_string())
        .assert_status(403, "not a member");
    assert_eq!(test_db.query("select count(*), (select bool_and(enabled) from job) from run"), "3|t");
}

#[test]
fn caller_can_submit_and_list_ticks_but_not_read_job_text() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let [(_, bank), (shop_role, shop)] = ["bank", "shop"].map(|name| create_tenant(&test_db, name));
    bank.query(&format!(
        "select schedule('rates', 'every 1 seconds', 'select 1'); update job set callers = '{{{shop_role}}}'"
    ));
    bank.wait_for_rows("select count(*) > 0 from run where state = 'succeeded'", "t");
    let tick_run = bank.query("select min(id) from run where state = 'succeeded'");
    let private_run = bank.query("select submit('rates')");

    let shop = ApiClient::new(&daemon, &shop);
    let own_run = shop.submit_run(json!({ "job": "rates" }));
    let visible_runs: Vec<_> = shop.list_field_values("/api/runs", "id").iter().map(ToString::to_string).collect();
    assert!(
        visible_runs.contains(&tick_run)
            && visible_runs.contains(&own_run.to_string())
            && !visible_runs.contains(&private_run),
        "{visible_runs:?}"
    );
    for request_line in ["GET /api/jobs/rates", "POST /api/jobs/rates/disable", &format!("DELETE /api/runs/{tick_run}")]
    {
        shop.call(request_line).assert_status(403, "only its");
    }
}

#[test]
fn api_logs_in_as_token_role_and_reports_login_failure() {
    let mut postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    let daemon = test_db.start_daemon(&[]);
    let (role, shop) = create_tenant(&test_db, "shop");
    let token = create_bearer_header(&shop);
    let get_status = || send_request(&daemon, "GET /api/status", &[("authorization", &token)], "");

    postgres.set_hba(&format!("host all {role} 127.0.0.1/32 scram-sha-256\n{TRUST_ALL_HBA}"));
    get_status().assert_status(403, "requires a password");
    postgres.set_hba(TRUST_ALL_HBA);
    assert_eq!(get_status().parse_json()["role"], role);

    postgres.stop();
    get_status().assert_status(503, "the database is unreachable");
    postgres.start();
    crate::support::wait_until(|| {
        (get_status().status == 200).then_some(()).ok_or("/api/status has not returned 200 yet".into())
    });
}

#[test]
fn callable_jobs_lists_only_jobs_granted_to_caller() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let [(bank_role, bank), (shop_role, shop)] = ["bank", "shop"].map(|name| create_tenant(&test_db, name));
    ["open", "closed"].iter().for_each(|job| bank.create_job(job, "sql", "select"));
    bank.query(&format!("update job set callers = '{{{shop_role}}}' where name = 'open'"));
    let callable_jobs = ApiClient::new(&daemon, &shop).get("/api/callable-jobs");
    assert_eq!(callable_jobs, json!([{ "name": "open", "owner": bank_role, "own": false }]));
}
