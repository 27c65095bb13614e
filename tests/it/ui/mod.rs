//! The web UI, in a real browser.

mod escaping;
mod jobs;
mod login;
mod runs;
mod times;
mod topology;

use crate::support::browser::Browser;
use crate::support::daemon::Daemon;
use crate::support::database::{SqlClient, TestDatabase};

fn create_login_link(daemon: &Daemon, role: &SqlClient) -> String {
    daemon.build_url(&format!("/login#{}", role.query("select create_token(gen_random_uuid()::text)")))
}

/// Starts a node, and a browser that is logged in as the daemon's role and shows the job list.
fn start_logged_in_browser() -> (TestDatabase, Daemon, Browser) {
    let test_db = TestDatabase::new();
    let (daemon, browser) = (test_db.start_daemon(&[]), Browser::new());
    browser.open(&create_login_link(&daemon, &test_db));
    browser.wait_for_text("h1", "Jobs");
    (test_db, daemon, browser)
}

/// Calls `submit(arguments)`, waits for the run to end, and returns its id.
fn run_job(test_db: &SqlClient, arguments: &str) -> String {
    test_db.wait_for_run(&test_db.query(&format!("select submit({arguments})")), "id")
}
