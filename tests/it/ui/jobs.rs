//! The list of jobs, and a job's page.

use serde_json::json;

use super::{run_job, start_logged_in_browser};
use crate::support::browser::ENTER;

#[test]
fn job_list_updates_live_and_can_submit_and_disable_jobs() {
    let (test_db, mut daemon, browser) = start_logged_in_browser();
    browser.wait_for_text(".empty", "No jobs yet");
    test_db.query(&browser.get_texts(".empty pre")[0]);
    browser.wait_for_texts(".jobs .lead", &["hello"]);
    test_db.query("delete from job; insert into job (name, type) values ('textless', 'sql')");
    test_db.create_job("broken", "sql", "select 1 / (pgjobd.params() ->> 'by')::int");
    test_db.create_job("echo", "sql", "select pgjobd.params() -> 'n' as n");
    let failed_run =
        [run_job(&test_db, r#"'broken', '{"by": 1}'"#), run_job(&test_db, r#"'broken', '{"by": 0}'"#)][1].clone();
    browser.wait_for_texts(".jobs .badge", &["failed", "no runs", "problem"]);
    browser.wait_for_texts(".tile strong", &["3", "1", "1", "0"]);
    browser.wait_for_value(
        "[...document.querySelectorAll('.spark rect')].map((bar) => bar.dataset.state).join()",
        "succeeded,failed",
    );
    browser.click(".why a");
    browser.wait_for_texts(".runs .lead", &[&failed_run]);
    browser.post("/back", json!({}));

    browser.click("[aria-label='Enabled: echo']");
    test_db.wait_for_rows("select name from job where not enabled", "echo");
    browser.click(".tile[href$=disabled]");
    browser.wait_for_texts(".jobs .lead", &["echo"]);
    browser.click("[role=switch][aria-checked=false]");
    browser.wait_for_text(".empty", "No job matches");
    browser.click_label("Show all jobs");

    browser.click("[aria-label='Run now: echo']");
    browser.fill("textarea", "{n: 1}");
    browser.click_label("Run");
    browser.wait_for_text("dialog .refusal", "not JSON");
    browser.fill("textarea", "[1]");
    browser.click_label("Run");
    browser.wait_for_text("dialog .refusal", "object");
    browser.fill("textarea", r#"{"n": 12345678901234567890.10}"#);
    browser.click_label("Run");
    browser.wait_for_texts("#result td", &["12345678901234567890.10"]);
    browser.wait_for_text("#params", r#""n": 12345678901234567890.10"#);
    assert_eq!(test_db.query("select count(*) from run where job = 'echo'"), "1");

    browser.click_label("Nodes");
    browser.click_label("Pause all");
    browser.answer_dialog(true);
    test_db.wait_for_rows("select paused is not null from status", "t");
    browser.click_label("Resume");
    test_db.wait_for_rows("select paused is null from status", "t");
    browser.wait_for_texts("#paused", &[]);

    daemon.send_signal(rustix::process::Signal::TERM);
    daemon.wait_for_exit();
    browser.wait_for_text("#trouble", "out of date");
    browser.wait_for_texts("h1", &["Nodes"]);
    browser.assert_no_errors();
}

#[test]
fn job_page_is_reachable_by_keyboard_and_shows_text_ticks_runs_and_audit() {
    let (test_db, _daemon, browser) = start_logged_in_browser();
    test_db.query("select schedule('job' || n, null, 'select 1') from generate_series(10, 69) n");
    test_db.query(
        "select schedule('new-year', 'cron:0 30 0 1 1 ? 2090-2099', e'-- once a year\\nselect ''cheers''');
         update job set timezone = 'America/New_York' where name = 'new-year'",
    );
    let run_id = run_job(&test_db, "'new-year'");
    browser.click_label("Next page");
    browser.wait_for_value("document.querySelector('.lead')?.textContent", "job60");

    browser.send_keys("/YEAR");
    browser.wait_for_texts(".jobs .lead", &["new-year"]);
    browser.wait_for_value("location.search + ' ' + document.activeElement.value", "?search=YEAR YEAR");
    browser.eval("document.activeElement.blur()");
    browser.send_keys(&format!("j{ENTER}"));
    browser.wait_for_texts("h1", &["new-year"]);
    browser.wait_for_texts("#text :is(.comment, .keyword, .string)", &["-- once a year", "select", "'cheers'"]);
    assert_eq!(
        browser.get_texts(".ticks li > :first-child")[..2],
        ["Sun 2090-01-01 00:30:00 EST", "Mon 2091-01-01 00:30:00 EST"]
    );
    browser.wait_for_value("document.querySelector('.ticks time').title", "Sun 2090-01-01 14:30:00.000 JST");
    browser.wait_for_texts("#audit :is(del, ins)", &[r#""UTC""#, r#""America/New_York""#]);
    browser.click(".chart a");
    browser.wait_for_texts("h1", &[&format!("Run {run_id}")]);
    browser.assert_no_errors();
}

#[test]
fn job_page_shows_pending_dependencies() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    test_db.query("select schedule(name, null, 'select') from unnest('{s1,s2,mv}'::text[]) name");
    test_db.query("update job set after = '{s1,s2}' where name = 'mv'");
    run_job(&test_db, "'s1'");
    browser.open(&daemon.build_url("/jobs/mv"));
    browser.wait_for_text("#settings", r#""s2" to succeed; "s1" has succeeded"#);
}
