//! Requests to a daemon's admin port.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use crate::support::daemon::{Daemon, create_http_client};
use crate::support::database::{SqlClient, TestDatabase};

pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Response {
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("{error}: {}", self.text))
    }

    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// Asserts that the status is `expected_status` and that the body contains `expected_text`.
    #[track_caller]
    pub fn assert_status(&self, expected_status: u16, expected_text: &str) {
        assert!(
            self.status == expected_status && self.text.contains(expected_text),
            "expected {expected_status} with {expected_text:?}, got {} {}",
            self.status,
            self.text
        );
    }
}

/// `request_line` is a method and a path, such as `GET /ping`.
pub fn send_request(daemon: &Daemon, request_line: &str, headers: &[(&str, &str)], body: &str) -> Response {
    let (method, path) = request_line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(daemon.build_url(path));
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (head, mut body) = create_http_client().run(request.body(body).unwrap()).unwrap().into_parts();
    let text = body.with_config().limit(u64::MAX).read_to_string().unwrap();
    Response { status: head.status.as_u16(), headers: head.headers, text }
}

/// Creates a token for the role of `sql`, and returns it as an Authorization header value.
pub fn create_bearer_header(sql: &SqlClient) -> String {
    format!("Bearer {}", sql.query("select create_token(gen_random_uuid()::text)"))
}

pub fn create_tenant(test_db: &TestDatabase, name: &str) -> (String, SqlClient) {
    let role = test_db.create_role(name);
    test_db.query(&format!("select grant_access('{role}')"));
    let sql = test_db.connect(&role);
    (role, sql)
}

/// Connects to the admin port and writes `request_text`.
pub fn open_socket(daemon: &Daemon, request_text: &str) -> TcpStream {
    let mut socket = TcpStream::connect(daemon.build_url("").strip_prefix("http://").unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    socket.write_all(request_text.as_bytes()).unwrap();
    socket
}

/// Reads `socket` until the daemon closes it.
pub fn read_until_closed(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}
