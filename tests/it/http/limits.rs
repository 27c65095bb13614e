//! The admin port's limits on body size, timeouts, connections, long polls and downloads.

use std::io::{Read, Write};

use super::contract::ApiClient;
use super::requests::{create_bearer_header, create_tenant, open_socket, read_until_closed};
use crate::support::database::TestDatabase;
use crate::support::wait_until;

fn build_request_head(request_line: &str, token: &str, extra_headers: &str) -> String {
    format!(
        "{request_line} HTTP/1.1\r\nhost: localhost\r\nauthorization: {token}\r\nconnection: close\r\n{extra_headers}\r\n"
    )
}

#[test]
fn oversized_body_is_rejected_without_being_read() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--max-params", "4kB"]);
    let api = ApiClient::new(&daemon, &test_db);
    test_db.create_job("j", "sql", "select 1");
    let start_post = |extra_headers: &str| {
        open_socket(&daemon, &build_request_head("POST /api/runs", &api.authorization, extra_headers))
    };

    let content_length_response = read_until_closed(start_post("content-length: 10000000000\r\n"));
    assert!(
        content_length_response.starts_with("HTTP/1.1 413") && content_length_response.contains("--max-params"),
        "{content_length_response}"
    );
    let mut chunked_socket = start_post("transfer-encoding: chunked\r\n");
    let max_body_bytes = 4_096 + 65_536;
    write!(chunked_socket, "ffffff\r\n{}", " ".repeat(max_body_bytes + 1)).unwrap();
    assert!(read_until_closed(chunked_socket).starts_with("HTTP/1.1 413"));
    let body = format!(r#"{{"job": "j", "params": {{"x": "{}"}}}}"#, "x".repeat(5_000));
    api.send_request("POST /api/runs", &[], &body).assert_status(413, "--max-params");
}

#[test]
fn slow_clients_are_disconnected() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--admin-timeout", "5s"]);
    let token = create_bearer_header(&test_db);
    let [idle_socket, partial_head_socket] =
        ["", "GET /ping HTTP/1.1\r\n"].map(|request_text| open_socket(&daemon, request_text));
    let partial_body_socket =
        open_socket(&daemon, &(build_request_head("POST /api/runs", &token, "content-length: 9\r\n") + "{"));

    let text = "function run() { for (let n = 0; n < 300; n++) job.emit('x'.repeat(100000)); }";
    let id = test_db.run_text("script", text, "id");
    let mut unread_socket =
        open_socket(&daemon, &build_request_head(&format!("GET /api/runs/{id}/output"), &token, ""));
    unread_socket.read_exact(&mut [0; 100]).unwrap();
    test_db.wait_for_rows(
        "select count(*) from pg_stat_activity where usename = current_user and query ~ '^(fetch|commit)' and application_name = 'pgjobd'",
        "0",
    );
    let mut received_bytes = Vec::new();
    let _ = unread_socket.read_to_end(&mut received_bytes);
    assert!(received_bytes.len() < 30_000_000 && !received_bytes.ends_with(b"0\r\n\r\n"));

    assert_eq!([read_until_closed(idle_socket), read_until_closed(partial_head_socket)], ["", ""]);
    assert!(read_until_closed(partial_body_socket).contains("--admin-timeout"));
}

#[test]
fn connections_over_limit_get_503_until_one_closes() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--admin-connections", "3", "--admin-timeout", "10min"]);
    // The daemon may not have seen an earlier connection close yet, so only a 200 proves that it accepted this socket.
    let open_accepted_connection = || {
        let (mut socket, mut status) = (open_socket(&daemon, "GET /ping HTTP/1.1\r\nhost: localhost\r\n\r\n"), [0; 12]);
        let is_accepted = socket.read_exact(&mut status).is_ok() && status.ends_with(b"200");
        is_accepted.then_some(socket).ok_or("the connection was not accepted".into())
    };
    let open_sockets = [(); 3].map(|()| wait_until(open_accepted_connection));
    let rejection = read_until_closed(open_socket(&daemon, ""));
    assert!(rejection.starts_with("HTTP/1.1 503") && rejection.contains("--admin-connections"), "{rejection}");
    drop(open_sockets);
    daemon.wait_for_health(true);
}

#[test]
fn long_polls_hold_no_database_connection_and_do_not_starve_other_requests() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--admin-connections", "80"]);
    let (role, shop) = create_tenant(&test_db, "shop");
    let api = ApiClient::new(&daemon, &shop);
    shop.create_job("held", "sql", "select 1");
    shop.query("update job set enabled = false");
    let ids = shop.query("select submit('held') from generate_series(1, 61)");

    let start_long_poll = |id| {
        open_socket(
            &daemon,
            &build_request_head(&format!("GET /api/runs/{id}/wait?timeout=300"), &api.authorization, ""),
        )
    };
    let polls: Vec<_> = ids.lines().map(start_long_poll).collect();
    wait_until(|| {
        let has_response = |poll: &std::net::TcpStream| {
            poll.set_nonblocking(true).unwrap();
            let has_response = poll.peek(&mut [0]).is_ok();
            poll.set_nonblocking(false).unwrap();
            has_response
        };
        polls.iter().any(has_response).then_some(()).ok_or("the poll over the limit has no response yet".into())
    });
    assert_eq!(api.get("/api/runs/count")["count"], 61);
    let connection_limit_sql =
        format!("select count(*) <= 4 from pg_stat_activity where usename = '{role}' and application_name = 'pgjobd'");
    assert_eq!(test_db.query(&connection_limit_sql), "t");

    shop.query("update job set enabled = true");
    let responses: Vec<_> = polls.into_iter().map(read_until_closed).collect();
    let count_responses = |text| responses.iter().filter(|response| response.contains(text)).count();
    assert_eq!((count_responses(r#""state":"succeeded""#), count_responses("too many requests are waiting")), (60, 1));
}

#[test]
fn downloads_hold_no_snapshot_and_are_limited_per_role() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--admin-timeout", "10min"]);
    let (role, shop) = create_tenant(&test_db, "shop");
    let id =
        shop.run_text("script", "function run() { for (let n = 0; n < 300; n++) job.emit('x'.repeat(100000)); }", "id");
    let (api, request_line) = (ApiClient::new(&daemon, &shop), format!("GET /api/runs/{id}/output"));
    let _unread_downloads = [(); 2].map(|()| {
        let mut download = open_socket(&daemon, &build_request_head(&request_line, &api.authorization, ""));
        download.read_exact(&mut [0; 1_000]).unwrap();
        download
    });
    let fetching_backends_sql = format!("from pg_stat_activity where usename = '{role}' and query ~ '^fetch'");
    // Each fetch holds a snapshot, and the fetches continue until the socket buffers are full.
    test_db.superuser.wait_for_rows(&format!("select count(*), count(backend_xmin) {fetching_backends_sql}"), "2|0");

    api.call(&request_line).assert_status(503, "too many calls");
    api.get("/api/runs");
    assert_eq!(ApiClient::new(&daemon, &test_db).call(&request_line).text.lines().count(), 301);
}
