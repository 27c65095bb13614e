//! Responses to requests with a wrong method, path or job name.

use super::contract::ApiClient;
use super::requests::{create_tenant, send_request};
use crate::support::database::TestDatabase;

#[test]
fn wrong_method_or_path_is_explained_and_reload_is_case_insensitive() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    send_request(&daemon, "POST /tasks/startjob?job_name=registerjobsjob", &[], "").assert_status(200, "reloaded");
    for (request_line, allowed_method) in [("GET /tasks/startjob", "POST"), ("PUT /api/runs/1", "DELETE")] {
        let response = send_request(&daemon, request_line, &[], "");
        response.assert_status(405, allowed_method);
        assert!(response.get_header("allow").contains(allowed_method));
        assert_eq!(response.parse_json()["kind"], "invalid");
        assert_eq!(response.get_header("x-content-type-options"), "nosniff");
    }
    send_request(&daemon, "GET /jbos", &[], "").assert_status(404, r#""kind":"not_found""#);
    send_request(&daemon, "GET /jbos", &[("accept", "text/html,*/*;q=0.8")], "").assert_status(404, "<!DOCTYPE html>");
}

#[test]
fn unknown_job_filter_returns_404_without_leaking_other_tenants() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let [(shop, shop_sql), (_, bank_sql)] = ["shop", "bank"].map(|name| create_tenant(&test_db, name));
    let bank = ApiClient::new(&daemon, &bank_sql);
    let paths = ["/api/runs", "/api/runs/count", "/api/subscriptions"];
    let get_bank_responses =
        || paths.map(|path| ["invoice", "invoise", "gone"].map(|job| bank.call(&format!("GET {path}?job={job}")).text));
    let responses_before = get_bank_responses();

    for job in ["invoice", "idle", "gone"] {
        shop_sql.create_job(job, "sql", "select");
    }
    shop_sql.query("select submit('invoice'), submit('gone'); select unschedule('gone')");
    for api in [ApiClient::new(&daemon, &shop_sql), ApiClient::new(&daemon, &test_db)] {
        for path in paths {
            api.call(&format!("GET {path}?job=invoise")).assert_status(404, r#"did you mean \"invoice\""#);
        }
        for (job, expected_run_count) in [("idle", 0), ("gone", 1), (&format!("{shop}/invoice"), 1)] {
            assert_eq!(api.list_field_values(&format!("/api/runs?job={job}"), "id").len(), expected_run_count, "{job}");
        }
    }
    assert_eq!(get_bank_responses(), responses_before);
}
