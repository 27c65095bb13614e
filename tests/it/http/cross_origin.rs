//! Cross-origin and DNS rebinding protection, tested with the headers that a browser sends.

use super::requests::{create_bearer_header, send_request};
use crate::support::database::TestDatabase;

const RELOAD_REQUEST: &str = "POST /tasks/startjob?JOB_NAME=RegisterJobsJob";

#[test]
fn cross_origin_requests_are_rejected() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let cross_origin_headers: [&[(&str, &str)]; 6] = [
        &[("origin", "http://foreign.example")],
        &[("origin", "null")],
        &[("origin", "http://127.0.0.1:1")],
        &[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "iframe")],
        &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "script")],
        // DNS rebinding: the page's host name now resolves to the admin port, so the browser treats it as same-origin.
        &[
            ("host", "foreign.example:8093"),
            ("origin", "http://foreign.example:8093"),
            ("sec-fetch-site", "same-origin"),
        ],
    ];
    for headers in cross_origin_headers {
        for request_line in [RELOAD_REQUEST, "GET /ping", "GET /healthcheck", "OPTIONS /api/runs", "GET /"] {
            let response = send_request(&daemon, request_line, headers, "");
            assert_eq!(response.status, 403, "{request_line} {headers:?}");
            assert_eq!(response.get_header("access-control-allow-origin"), "");
        }
        assert_eq!(
            send_request(&daemon, RELOAD_REQUEST, &[headers, &[("authorization", "Bearer pgjobd_0")]].concat(), "")
                .status,
            401
        );
    }

    let navigation_headers = [("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")];
    send_request(&daemon, RELOAD_REQUEST, &navigation_headers, "").assert_status(403, "cross-origin requests");
    let navigation_response = send_request(&daemon, "GET /ping", &navigation_headers, "");
    assert_eq!((navigation_response.status, navigation_response.get_header("x-frame-options")), (200, "DENY"));
    send_request(&daemon, RELOAD_REQUEST, &[("origin", &daemon.build_url(""))], "").assert_status(200, "reloaded");
}

#[test]
fn host_header_must_be_address_private_name_or_listed_unless_authorized() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--admin-host", "a.example, https://Jobs.Example.com:443/"]);
    let send_ping = |host| send_request(&daemon, "GET /ping", &[("host", host)], "");
    for host in ["LOCALHOST:1", "[::1]:1", "10.1.2.3", "pgjobd", "pgjobd.ops.svc", "a.example", "jobs.example.com.:1"] {
        send_ping(host).assert_status(200, "pong");
    }
    for host in ["localhost.example", "127.0.0.1.example", "example.", "x.a.example", "x.notinternal"] {
        send_ping(host).assert_status(403, "--admin-host");
    }
    send_request(
        &daemon,
        "GET /tasks",
        &[("host", "b.example"), ("authorization", &create_bearer_header(&test_db))],
        "",
    )
    .assert_status(200, "startjob");
}
