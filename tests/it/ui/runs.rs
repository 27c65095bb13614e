//! The table of runs, and a run's page.

use serde_json::json;

use super::{run_job, start_logged_in_browser};

#[test]
fn run_table_updates_live_and_stores_filters_in_url() {
    let (test_db, _daemon, browser) = start_logged_in_browser();
    browser.click_label("Runs");
    browser.wait_for_text(".empty", "No runs yet");
    test_db.create_job("fruit", "script", "function run({ fruit }) { if (fruit == 'lemon') throw new Error('sour'); }");
    let run_with_param = |fruit: &str| run_job(&test_db, &format!(r#"'fruit', '{{"fruit": "{fruit}"}}'"#));
    let [plum_run, lemon_run] = ["plum", "lemon"].map(run_with_param);
    browser.wait_for_texts(".runs .lead", &[&lemon_run, &plum_run]);

    // Inserting a row does not move the keyboard focus.
    browser.send_keys("j");
    let second_plum_run = run_with_param("plum");
    browser.wait_for_texts(".runs .lead", &[&second_plum_run, &lemon_run, &plum_run]);
    assert_eq!(browser.eval("document.activeElement.textContent"), lemon_run);

    browser.fill("#search", "plum");
    browser.wait_for_texts(".runs .lead", &[&second_plum_run, &plum_run]);
    browser.fill("[name=state]", "f");
    browser.wait_for_text(".empty", "No run matches");
    browser.fill("#search", "-plum");
    browser.wait_for_text(".empty", "a term that must occur");
    browser.fill("#search", "SOUR");
    browser.fill("[name=within]", "l");
    browser.wait_for_value("location.search", "?search=SOUR&state=failed&within=15m");
    browser.post("/refresh", json!({}));
    browser.wait_for_texts(".runs .lead", &[&lemon_run]);
    browser.wait_for_value(
        "document.querySelector('#search').value + document.querySelector('select').value",
        "SOURfailed",
    );

    test_db.query("update job set enabled = false; select submit('fruit') from generate_series(1, 48)");
    browser.click_label("Runs");
    browser.wait_for_text(".runs .why", "for its job to be enabled");
    browser.click_label("Next page");
    browser.wait_for_texts(".runs .lead", &[&plum_run]);
    browser.assert_no_errors();
}

#[test]
fn unknown_path_or_job_shows_error_page() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    test_db.create_job("fruit", "sql", "select");
    browser.open(&daemon.build_url("/runs?job=friut"));
    browser.wait_for_text(".empty", "did you mean \"fruit\"");
    browser.open(&daemon.build_url("/rnus"));
    browser.wait_for_text(".empty", "there is no such path");
    browser.click_label("Go to the jobs");
    browser.wait_for_texts(".jobs .lead", &["fruit"]);
}

#[test]
fn run_page_follows_cancels_restarts_and_copies_run() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    test_db.query("create table stage as select 0 as n");
    let text = "function until(n) { while (db.query('select n from stage, pg_sleep(0.05)')[0].n < n); }
                function run() {
                  logger.info('first'); job.progress(40, 'under way');
                  until(1); logger.warn('second');
                  until(2); null.x;
                }";
    test_db.create_job("slow", "script", text);
    let run_id = test_db.query("select submit('slow')");
    browser.click_label("running · 40% · under way");
    browser.wait_for_texts("h1", &[&format!("Run {run_id}")]);
    browser.wait_for_text("#progress", "under way40%");
    browser.wait_for_texts("#lines span", &["first"]);
    test_db.query("update stage set n = 1");
    browser.wait_for_texts("#lines span", &["first", "second"]);
    browser.click("#levels [value=warn]");
    browser.wait_for_texts("#lines span", &["second"]);

    browser.click_label("Cancel");
    browser.answer_dialog(true);
    browser.wait_for_texts(".title .badge", &["canceled"]);
    browser.wait_for_texts(".timeline strong", &["waiting", "running", "canceled"]);
    test_db.query("update stage set n = 2");
    browser.click_label("Restart");
    browser.answer_dialog(false);
    browser.click_label("Restart");
    browser.answer_dialog(true);
    browser.wait_for_texts(".title .badge", &["failed"]);
    assert_eq!(test_db.query("select count(*) from audit where action = 'restart'"), "1");
    browser.click("#levels [value=info]");
    browser.wait_for_texts("#lines span", &["first", "second"]);
    browser.wait_for_text("#error .error", "TypeError");
    browser.wait_for_text("#error .marked[data-line='5']", "null.x");

    browser.click_label("Run as new");
    test_db.wait_for_rows("select count(*) from run", "2");
    browser.wait_for_texts("h1", &[&format!("Run {}", test_db.query("select max(id) from run"))]);

    // The error line is highlighted in a one-off SQL text, and in a script whose error came from a required script.
    test_db.create_job("library", "script", "\n\n\nexports.fail = () => null.x;");
    for (kind, text) in [
        ("sql", "select 1;\r\nselect culprit;\r\nselect 3"),
        ("script", "function run() {\n require('library').fail('culprit');\n}"),
    ] {
        browser.open(&daemon.build_url(&format!("/runs/{}", test_db.run_text(kind, text, "id"))));
        browser.wait_for_text("#error .marked[data-line='2']", "culprit");
    }
    browser.click_label("Download");
    browser.wait_for_texts("#download button", &["The run as JSON"]);
    browser.open(&daemon.build_url(&format!("/runs/{}", test_db.run_text("sql", "select 1", "id"))));
    browser.click_label("Download");
    browser.click_label("Output as CSV");
    browser.wait_for_text("#toast", "no output");
    browser.assert_no_errors();
}

#[test]
fn run_tree_expands_and_output_downloads() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    let text = "function run() { return job.map([{ n: 1 }, { n: 2 }]); }
                function map({ n }) { if (n == 2) return job.map([{ n: 21 }, { n: 22 }]); job.emit({ n }); }";
    test_db.create_job("tree", "script", text);
    let run_id = run_job(&test_db, "'tree'");
    browser.open(&daemon.build_url(&format!("/runs/{run_id}")));
    browser.wait_for_texts(".tree code", &["n=1", "n=2"]);
    browser.click("a.fold");
    browser.wait_for_texts(".tree code", &["n=1", "n=2", "n=21", "n=22"]);

    browser.click_label("Download");
    browser.click_label("Output as CSV");
    assert_eq!(browser.wait_for_download(&format!("run-{run_id}.csv")), "n\n1\n21\n22\n");

    browser.click(".tree .tree .lead");
    browser.wait_for_text("#params", "21");
    browser.click("#buttons a");
    browser.wait_for_texts(".node .name", &["tree", "item 1 n=2", "item 0 n=21"]);
    browser.assert_no_errors();
}
