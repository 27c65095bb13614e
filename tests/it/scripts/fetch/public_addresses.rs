//! `--allow-net public`. Every URL here leads to the test's own server on loopback, which is not public.

use std::io::Write;

use super::{assert_contains_all, fetch_text};
use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::web::{WebServer, format_response};

const NON_PUBLIC_ERROR: &str = "--allow-net, and has no public address";

fn format_localhost_authority(server: &WebServer) -> String {
    server.address.replace("127.0.0.1", "localhost")
}

#[test]
fn loopback_is_refused_by_literal_and_by_name() {
    let (test_db, server) = (TestDatabase::new(), WebServer::start_echo());
    let _daemon = test_db.start_daemon(&["--allow-net", "public"]);
    for host in ["127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "localhost"] {
        for scheme in ["http", "https"] {
            let url = format!("{scheme}://{}/", server.address.replace("127.0.0.1", host));
            assert_contains_all(&fetch_text(&test_db, &url, "{}"), &["TypeError", NON_PUBLIC_ERROR]);
        }
    }
    assert!(server.requests().is_empty());
}

#[test]
fn listed_host_is_reached_but_its_redirect_to_loopback_is_refused() {
    let unlisted_server = WebServer::start_echo();
    let listed_server = WebServer::start(|path, _, stream| {
        let response_text = match path.split_once('?') {
            Some((_, location)) => format_response(307, &format!("location: {location}\r\n"), ""),
            None => format_response(200, "", "listed"),
        };
        stream.write_all(response_text.as_bytes())
    });
    let (test_db, listed_authority) = (TestDatabase::new(), format_localhost_authority(&listed_server));
    let _daemon = test_db.start_daemon(&["--allow-net", &format!("public,{listed_authority}")]);

    assert_eq!(fetch_text(&test_db, &format!("http://{listed_authority}/"), "{}"), "listed");
    for target in [unlisted_server.address.clone(), format_localhost_authority(&unlisted_server)] {
        let error = fetch_text(&test_db, &format!("http://{listed_authority}/?http://{target}/"), "{}");
        assert_contains_all(&error, &[&target, NON_PUBLIC_ERROR]);
    }
    assert!(unlisted_server.requests().is_empty());
}

#[test]
fn proxy_serves_only_listed_hosts() {
    let (proxy, listed_server, unlisted_server) =
        (WebServer::start_echo(), WebServer::start_echo(), WebServer::start_echo());
    let [listed_authority, unlisted_authority] = [&listed_server, &unlisted_server].map(format_localhost_authority);
    let test_db = TestDatabase::new();
    let mut command = test_db.build_command(&test_db.name);
    command.env("HTTP_PROXY", format!("http://{}", proxy.address));
    let _daemon = Daemon::spawn(command.args(["serve", "--allow-net", &format!("public,{listed_authority}")]));

    let listed_url = format!("http://{listed_authority}/");
    assert_contains_all(&fetch_text(&test_db, &listed_url, "{}"), &[&format!("GET {listed_url} HTTP")]);
    assert_contains_all(
        &fetch_text(&test_db, &format!("http://{unlisted_authority}/"), "{}"),
        &["TypeError", "does not apply through a proxy", "NO_PROXY"],
    );
    assert_eq!((proxy.requests().len(), unlisted_server.requests().len()), (1, 0));
}
