//! A WebDriver client for headless Chromium. Every action waits for its element, because pages load and update
//! asynchronously.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::daemon::create_http_client;
use super::postgres::find_free_port;
use super::wait_until;

pub const ENTER: &str = "\u{e007}";
/// Ctrl-A, so that the keys that follow replace the field's value.
const SELECT_ALL: &str = "\u{e009}a\u{e000}";

/// Chromium's flags. They disable all background network traffic.
const CHROMIUM_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1360,900";

pub struct Browser {
    driver: Child,
    url: String,
    home_directory: TempDir,
}

impl Browser {
    pub fn new() -> Browser {
        let (port, home_directory) = (find_free_port(), TempDir::new().unwrap());
        let mut driver = Command::new("chromedriver");
        driver
            .arg(format!("--port={port}"))
            .env("HOME", home_directory.path())
            .env("TMPDIR", home_directory.path())
            .env("TZ", "Asia/Tokyo");
        let driver = driver.process_group(0).stdout(Stdio::null()).spawn();
        let driver = driver.expect("chromedriver must be on PATH: run scripts/setup --test");
        let mut browser = Browser { driver, url: format!("http://127.0.0.1:{port}"), home_directory };
        wait_until(|| browser.send_command("/status", None));

        let args: Vec<_> = CHROMIUM_FLAGS.split(' ').chain(geteuid().is_root().then_some("--no-sandbox")).collect();
        let options = json!({ "args": args, "prefs": { "download.default_directory": browser.download_directory() } });
        let capabilities = json!({ "goog:chromeOptions": options, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = browser.post("/session", json!({ "capabilities": { "alwaysMatch": capabilities } }));
        browser.url += &format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn download_directory(&self) -> PathBuf {
        self.home_directory.path().join("downloads")
    }

    fn send_command(&self, path: &str, body: Option<Value>) -> Result<Value, String> {
        let url = format!("{}{path}", self.url);
        let result = match body {
            Some(body) => create_http_client().post(url).send(body.to_string()),
            None => create_http_client().get(url).call(),
        };
        let mut response = result.map_err(|error| error.to_string())?;
        let mut response_body: Value = serde_json::from_reader(response.body_mut().as_reader()).unwrap();
        let value = response_body["value"].take();
        if response.status().is_success() { Ok(value) } else { Err(format!("{path}: {}", value["message"])) }
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        self.send_command(path, Some(body)).unwrap()
    }

    /// Navigates to `url` as the address bar does.
    #[track_caller]
    pub fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    /// Evaluates the JavaScript `expression`, and awaits the result if it is a promise.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).unwrap()
    }

    /// Like `eval`, but returns an error if the script fails or the page unloads during evaluation.
    fn try_eval(&self, expression: &str) -> Result<Value, String> {
        self.send_command("/execute/sync", Some(json!({ "script": format!("return {expression}"), "args": [] })))
    }

    /// Navigates to `url` with the current page as the initiator. The caller must wait for the new page to load.
    pub fn navigate_from_page(&self, url: &str) {
        // The evaluation fails if the page unloads before it returns.
        let _ = self.try_eval(&format!("location.assign({})", json!(url)));
    }

    #[track_caller]
    pub fn wait_for_value(&self, expression: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        wait_until(|| match self.try_eval(expression)? {
            actual if actual == expected => Ok(()),
            actual => Err(format!("{expression}: expected {expected}, got {actual}")),
        });
    }

    /// Returns the text of each visible element that matches `selector`.
    pub fn get_texts(&self, selector: &str) -> Vec<String> {
        self.try_get_texts(selector).unwrap()
    }

    fn try_get_texts(&self, selector: &str) -> Result<Vec<String>, String> {
        Ok(serde_json::from_value(self.try_eval(&build_visible_texts_expression(selector))?).unwrap())
    }

    #[track_caller]
    pub fn wait_for_texts(&self, selector: &str, expected: &[&str]) {
        self.wait_for_value(&build_visible_texts_expression(selector), expected);
    }

    /// Waits until a visible element that matches `selector` contains `text`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        wait_until(|| match self.try_get_texts(selector)? {
            texts if texts.iter().any(|actual| actual.contains(text)) => Ok(()),
            texts => Err(format!(
                "no {selector} contains {text:?}; matches: {texts:?}; page body: {:?}",
                self.try_get_texts("body")
            )),
        });
    }

    #[track_caller]
    fn perform_action(&self, locator_strategy: &str, selector: &str, action: &str, body: Value) {
        wait_until(|| {
            let element =
                self.send_command("/element", Some(json!({ "using": locator_strategy, "value": selector })))?;
            let id = element.as_object().and_then(|fields| fields.values().next()?.as_str()).unwrap();
            self.send_command(&format!("/element/{id}/{action}"), Some(body.clone()))
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.perform_action("css selector", selector, "click", json!({}));
    }

    /// Clicks the first button, link or summary whose text is `label`.
    #[track_caller]
    pub fn click_label(&self, label: &str) {
        let path = format!("//*[self::button or self::a or self::summary][normalize-space() = '{label}']");
        self.perform_action("xpath", &path, "click", json!({}));
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, keys: &str) {
        self.perform_action("css selector", selector, "value", json!({ "text": format!("{SELECT_ALL}{keys}") }));
    }

    /// Types `keys` into the focused element.
    #[track_caller]
    pub fn send_keys(&self, keys: &str) {
        let key_events = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|event_type| json!({ "type": event_type, "value": key })));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": key_events.collect::<Vec<_>>() });
        self.post("/actions", json!({ "actions": [keyboard] }));
    }

    /// Accepts or dismisses the page's confirmation dialog.
    #[track_caller]
    pub fn answer_dialog(&self, accept: bool) {
        wait_until(|| self.send_command(if accept { "/alert/accept" } else { "/alert/dismiss" }, Some(json!({}))));
    }

    #[track_caller]
    pub fn wait_for_download(&self, name: &str) -> String {
        let read_file =
            || std::fs::read_to_string(self.download_directory().join(name)).ok().filter(|text| !text.is_empty());
        wait_until(|| read_file().ok_or(format!("{name} has not been downloaded")))
    }

    /// Asserts that the console has no uncaught exception or content security policy violation. Network errors are
    /// ignored.
    #[track_caller]
    pub fn assert_no_errors(&self) {
        let log = self.post("/se/log", json!({ "type": "browser" }));
        let errors: Vec<_> = log.as_array().unwrap().iter().filter(|entry| entry["source"] != "network").collect();
        assert!(errors.is_empty(), "{errors:#?}");
    }
}

fn build_visible_texts_expression(selector: &str) -> String {
    let elements = format!("[...document.querySelectorAll({})]", json!(selector));
    format!("{elements}.filter((element) => element.checkVisibility()).map((element) => element.textContent)")
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = create_http_client().delete(&self.url).call();
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
