//! Every page escapes user-supplied text, and fits a phone's viewport.

use serde_json::json;

use super::{create_login_link, run_job};
use crate::support::browser::Browser;
use crate::support::database::{TestDatabase, quote_literal};

const MARKUP: &str = r#"'"></textarea></title></svg><img id=x src=x onerror=alert(1)>&amp;?#%2F/.."#;

#[test]
fn markup_in_names_texts_logs_and_results_is_escaped() {
    let (test_db, modules) = (TestDatabase::new(), tempfile::tempdir().unwrap());
    std::fs::write(modules.path().join("<img id=x>.json"), "{").unwrap();
    let (daemon, browser) = (test_db.start_daemon(&["--modules", modules.path().to_str().unwrap()]), Browser::new());
    let (sql_literal, json_string) = (quote_literal(MARKUP), json!(MARKUP).to_string());
    let text = format!(
        "// {MARKUP}
         function run({{ it }}) {{ logger.error(it); return job.map([{{ it }}], {{ onError: 'continue' }}); }}
         function map({{ it }}) {{ throw new Error(it); }}
         function reduce(_, {{ it }}) {{ return [{{ [it]: it }}]; }}"
    );
    test_db.create_job(MARKUP, "script", &text);
    test_db.query(&format!("update job set params = jsonb_build_object('it', {sql_literal})"));
    test_db.create_job("..", "sql", "select 1");
    test_db.query(&format!(
        "update job set after = array[{sql_literal}], interval = 'every ' || {sql_literal} where name = '..'"
    ));
    let run_id = run_job(&test_db, &format!("{sql_literal}, description => {sql_literal}, key => {sql_literal}"));
    test_db.query(&format!("select pause({sql_literal})"));

    let phone_viewport = json!({ "width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": false });
    browser.post("/goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": phone_viewport }));
    let assert_page_shows = |expected_texts: &[(&str, &str)]| {
        expected_texts.iter().for_each(|(selector, text)| browser.wait_for_text(selector, text));
        assert_eq!(browser.eval("document.querySelector('#x')"), json!(null));
        assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth"), true, "{expected_texts:?}");
    };
    browser.open(&create_login_link(&daemon, &test_db));
    assert_page_shows(&[(".jobs .lead", MARKUP), ("#paused", MARKUP)]);
    browser.click_label("..");
    assert_page_shows(&[("h1", ".."), ("#settings .item", MARKUP), ("#settings code", MARKUP)]);
    browser.click("#settings .item");
    assert_page_shows(&[
        ("h1", MARKUP),
        ("#text .comment", MARKUP),
        ("#params", &json_string),
        ("#audit ins", "<img id=x"),
    ]);
    browser.click_label("Run now");
    assert_page_shows(&[("dialog h2", MARKUP), ("textarea", &json_string)]);
    browser.click_label("Close");
    browser.click(".buttons a[href^='/topology']");
    assert_page_shows(&[("h1", MARKUP), (".node", MARKUP)]);
    browser.post("/back", json!({}));
    browser.click(".buttons a[href^='/runs']");
    assert_page_shows(&[(".runs .name a", MARKUP)]);
    assert_eq!(browser.eval("document.querySelector('[name=job]').value"), MARKUP);
    browser.click_label(&run_id);
    assert_page_shows(&[
        ("#lines span", MARKUP),
        ("#result th", MARKUP),
        ("#result td", MARKUP),
        ("#details", MARKUP),
        (".tree", MARKUP),
    ]);
    browser.click(".tree .lead");
    assert_page_shows(&[("#error .error", MARKUP), ("#error .marked", "throw new Error(it)")]);
    browser.click_label("Modules");
    assert_page_shows(&[(".modules", "<img id=x>")]);
    browser.open(&daemon.build_url("/jobs/%3Cimg%20id=x%3E"));
    assert_page_shows(&[(".empty", "<img id=x>")]);
    browser.assert_no_errors();
}
