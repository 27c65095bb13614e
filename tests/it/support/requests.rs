//! Minimal CLI and HTTP API clients, for tests of the database connections that those interfaces use.

use std::process::Command;

use super::daemon::{Daemon, create_http_client};

/// Runs `command` with `arguments`, split as a shell would. Asserts the exit code, and returns stdout and stderr.
#[track_caller]
pub fn run_cli(mut command: Command, arguments: &str, expected_code: i32) -> String {
    let output = command.args(shlex::split(arguments).unwrap()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(expected_code), "{arguments}: {text}");
    text
}

/// Sends a JSON request with the bearer `token`, and returns the response's status and body.
pub fn call_api(daemon: &Daemon, token: &str, method: &str, path: &str, body: &str) -> (u16, String) {
    let request = ureq::http::Request::builder().method(method).uri(daemon.build_url(path));
    let request = request.header("authorization", format!("Bearer {token}")).header("content-type", "application/json");
    let mut response = create_http_client().run(request.body(body).unwrap()).unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in {text:?}");
}
