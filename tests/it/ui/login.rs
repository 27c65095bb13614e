//! Login to the web UI, and its isolation from other origins.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use super::{create_login_link, start_logged_in_browser};
use crate::support::browser::{Browser, ENTER};
use crate::support::database::TestDatabase;

#[test]
fn pasted_token_shows_jobs_of_its_role_until_revoked() {
    let test_db = TestDatabase::new();
    let (daemon, browser, role) = (test_db.start_daemon(&[]), Browser::new(), test_db.create_role("shop"));
    test_db.query(&format!("select grant_access('{role}')"));
    let shop = test_db.connect(&role);
    test_db.create_job("payroll", "sql", "select 1");
    shop.create_job("orders", "sql", "select 1");
    let hidden_run = test_db.query("select submit('payroll')");
    for path in ["/", "/jobs/payroll", "/runs", &format!("/runs/{hidden_run}"), "/topology?job=payroll", "/nodes"] {
        assert_eq!(daemon.send_request("GET", path).unwrap(), daemon.send_request("GET", "/login").unwrap(), "{path}");
    }

    browser.open(&daemon.build_url("/jobs/orders"));
    browser.fill("#token", &format!("pgjobd_0{ENTER}"));
    browser.wait_for_text("#refusal", "unknown");
    browser.fill("#token", &format!(" '{}' {ENTER}", shop.query("select create_token('browser')")));
    browser.wait_for_texts("h1", &["orders"]);
    browser.wait_for_texts("#role", &[&role]);
    browser.click_label("Jobs");
    browser.wait_for_texts(".jobs .lead", &["orders"]);
    browser.wait_for_texts(".tile strong", &["1", "0", "0", "0"]);
    browser.open(&daemon.build_url(&format!("/runs/{hidden_run}")));
    browser.wait_for_text("main", "there is no run");
    browser.click_label("Nodes");
    browser.wait_for_texts(".nodes .badge", &["alive"]);
    assert!(browser.get_texts("#pause").is_empty());

    shop.query("select revoke_token('browser')");
    browser.wait_for_text("#refusal", "revoked");
    browser.wait_for_value("localStorage.length + document.querySelector('main').textContent", "0");
    browser.assert_no_errors();
}

/// Starts a web server on another port of the same host. Returns its URL and a receiver of its request header lines.
fn start_other_origin() -> (String, Receiver<String>) {
    let (listener, (line_sender, lines)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let line_sender = line_sender.clone();
            std::thread::spawn(move || {
                let head = BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                head.for_each(|line| drop(line_sender.send(line)));
                let _ = socket.write_all(b"HTTP/1.0 200 OK\r\ncontent-type: text/html\r\n\r\n<h1>next door</h1>");
            });
        }
    });
    (url, lines)
}

#[test]
fn login_link_leaks_no_token_to_other_origin() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    assert_eq!(browser.eval("location.href + document.cookie"), daemon.build_url("/"));
    test_db.create_job("payroll", "sql", "select 1");

    let (other_origin_url, request_lines) = start_other_origin();
    browser.navigate_from_page(&other_origin_url);
    browser.wait_for_text("h1", "next door");
    let request_lines: Vec<_> = request_lines.try_iter().map(|line| line.to_lowercase()).collect();
    assert!(
        !request_lines.is_empty()
            && !request_lines.iter().any(|line| line.contains("pgjobd") || line.contains(&daemon.build_url(""))),
        "{request_lines:?}"
    );
    assert_eq!(browser.eval("localStorage.length"), 0);
    let try_fetch = |path, options| {
        browser
            .eval(&format!("fetch('{}', {options}).then((it) => it.text(), () => 'refused')", daemon.build_url(path)))
    };
    assert_eq!(try_fetch("/", "{credentials: 'include'}"), "refused");
    try_fetch("/api/jobs/payroll/disable", "{method: 'POST', mode: 'no-cors', credentials: 'include'}");
    assert_eq!(test_db.query("select enabled from job"), "t");

    // A login link from another origin, with a token that it chose, only fills in the login form.
    let role = test_db.create_role("other");
    test_db.query(&format!("select grant_access('{role}')"));
    browser.navigate_from_page(&create_login_link(&daemon, &test_db.connect(&role)));
    browser.wait_for_text("#login", "Log in");
    browser.open(&daemon.build_url("/runs"));
    browser.wait_for_texts("#role", &[&test_db.name]);

    browser.click_label("Log out");
    browser.open(&daemon.build_url("/"));
    browser.wait_for_text("#login", "Log in");
}
