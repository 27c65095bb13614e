//! Times name their zone, and schedules are described. The test browser is in Asia/Tokyo.

use super::{run_job, start_logged_in_browser};

#[test]
fn every_absolute_time_names_its_zone() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    test_db.create_job("log", "script", "function run() { logger.info('line') }");
    let run_id = run_job(&test_db, "'log'");
    let run_path = format!("/runs/{run_id}");
    for (path, selector, zone) in [
        ("/runs", ".runs time", " JST"),
        ("/jobs/log", "#audit time", " JST"),
        (&run_path, "#timeline time", " JST"),
        (&run_path, "#details time", " JST"),
        (&run_path, "#lines time", " GMT+9"),
    ] {
        browser.open(&daemon.build_url(path));
        browser.wait_for_text(selector, zone);
        let times = browser.get_texts(selector);
        assert!(times.iter().all(|time| time.ends_with(zone)), "{path}: {times:?}");
    }
    browser.assert_no_errors();
}

#[test]
fn cron_interval_is_described_in_the_list_and_on_its_page() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    test_db.query("select schedule('report', 'cron:0 30 9 ? * 1-5', 'select')");
    browser.wait_for_text(".jobs .meaning", "at 09:30 on Sunday to Thursday");
    browser.open(&daemon.build_url("/jobs/report"));
    browser.wait_for_text("#settings", "at 09:30 on Sunday to Thursday");
}
