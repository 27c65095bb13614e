//! A script process, driven as the daemon drives it: outcomes, errors and the timing of events.

mod numbers;

use std::path::Path;
use std::time::Duration;

use pgjobd::executor::script::process::{Process, ProcessExited};
use pgjobd::script_runtime::limits::Limits;
use pgjobd::script_runtime::protocol::*;
use serde_json::{Value, json};

pub const LIMITS: Limits = Limits { memory_bytes: 64 << 20, result_bytes: 1 << 20, log_lines: 100 };

type CallHandler = Box<dyn FnMut(&Call) -> Result<Answer, CallError>>;

/// A mock daemon that drives one script process.
pub struct ProcessDriver {
    pub process: Process,
    pub call_handler: CallHandler,
    /// Every event but `Load`, `Done` and `Returned`.
    pub events: Vec<Event>,
    pub map_params: Option<Json>,
    sources: Vec<String>,
}

pub fn build_run(params: &str) -> Run {
    let step = Step::Start { entry: None };
    Run {
        key: RunKey::default(),
        id: 7,
        attempt: 2,
        scheduled_micros: 1_700_000_000_123_456,
        params: params.into(),
        checkpoint: None,
        step,
    }
}

pub fn build_source(id: i64, name: &str, text: &str) -> Source {
    Source { id, name: name.into(), text: text.into(), is_typescript: false }
}

pub fn unwrap_result(outcome: Outcome) -> Value {
    match outcome {
        Outcome::Succeeded(result) => serde_json::from_str(result.as_deref().unwrap_or("null")).unwrap(),
        other => panic!("the run did not succeed: {other:?}"),
    }
}

pub fn unwrap_error(outcome: Outcome) -> String {
    match outcome {
        Outcome::Failed { error, .. } => error,
        other => panic!("the run did not fail: {other:?}"),
    }
}

impl ProcessDriver {
    pub fn new() -> ProcessDriver {
        let process = Process::spawn(Path::new(env!("CARGO_BIN_EXE_pgjobd")), LIMITS).unwrap();
        let call_handler = Box::new(|_: &Call| Ok(Answer::Nothing));
        ProcessDriver { process, call_handler, events: Vec::new(), map_params: None, sources: Vec::new() }
    }

    pub fn send_batch(&mut self, text: &str, runs: Vec<Run>) {
        let id = self.sources.iter().position(|source| source == text).unwrap_or_else(|| {
            self.sources.push(text.into());
            self.sources.len() - 1
        });
        let (job_name, map_params) = (Some("report".into()), self.map_params.clone());
        let batch = Batch { source_id: id as i64, job_name, map_params, is_dataset: false, runs };
        self.process.queue(&Request::Batch(batch));
    }

    /// Returns the next event other than `Load`, which it answers with `text`.
    pub async fn next_event(&mut self, text: &str) -> Result<Event, ProcessExited> {
        loop {
            match tokio::time::timeout(Duration::from_secs(60), self.process.read_message())
                .await
                .expect("no event within 60 seconds")?
                .event
            {
                Event::Load => {
                    let id = self.sources.iter().position(|source| source == text).unwrap() as i64;
                    let source = build_source(id, "main", text);
                    self.process.queue(&Request::Source(source));
                }
                event => return Ok(event),
            }
        }
    }

    /// Executes `run_count` runs in as few batches as the process accepts.
    pub async fn execute_batch(
        &mut self,
        text: &str,
        run_count: usize,
        make_run: impl Fn(usize) -> Run,
    ) -> Result<Vec<Outcome>, ProcessExited> {
        let mut outcomes = Vec::new();
        while outcomes.len() < run_count {
            self.send_batch(text, (outcomes.len()..run_count).map(&make_run).collect());
            let mut expected_count = run_count;
            while outcomes.len() < expected_count {
                match self.next_event(text).await? {
                    Event::Done { outcome, .. } => outcomes.push(outcome),
                    Event::Returned(returned_count) => expected_count -= returned_count,
                    event => {
                        if let Event::Call(call_id, call) = &event {
                            self.process.queue(&Request::Reply(*call_id, (self.call_handler)(call)));
                        }
                        self.events.push(event);
                    }
                }
            }
        }
        Ok(outcomes)
    }

    pub async fn execute_run(&mut self, text: &str, make_run: impl Fn() -> Run) -> Outcome {
        self.execute_batch(text, 1, |_| make_run()).await.unwrap().remove(0)
    }

    pub async fn execute_script(&mut self, text: &str) -> Outcome {
        self.execute_run(text, || build_run("{}")).await
    }

    /// Executes an async `run` function whose body is `body`.
    pub async fn execute_body(&mut self, body: &str) -> Outcome {
        self.execute_script(&format!("async function run(params) {{ {body} }}")).await
    }

    pub fn take_calls(&mut self) -> Value {
        let calls = self.events.drain(..).filter_map(|event| match event {
            Event::Call(_, call) => Some(json!(call)),
            _ => None,
        });
        calls.collect()
    }
}

#[tokio::test]
async fn run_function_accepts_any_declaration_form() {
    let mut driver = ProcessDriver::new();
    for text in [
        "function run(p) { return p.n }",
        "async function run(p) { await null; return p.n } // no line break",
        "'use strict'; const run = p => p.n",
        "let run = p => ({ then(resolve) { resolve(p.n) } })",
        "var run = function (p) { with (p) { total = 0 + n } return total }",
        "run = function (p) { return p.n }",
        "\u{feff}#!/usr/bin/env pgjobd\r\nfunction run(p) {\r\n return p.n }",
    ] {
        for outcome in driver.execute_batch(text, 8, |_| build_run(r#"{"n": 5}"#)).await.unwrap() {
            assert_eq!(unwrap_result(outcome), 5, "{text}");
        }
    }
    assert!(matches!(driver.execute_script("function run() {}").await, Outcome::Succeeded(None)));
}

#[tokio::test]
async fn entry_must_be_function_defined_by_script() {
    let mut driver = ProcessDriver::new();
    let text = "const prüfen = () => 1, limit = 3; function check() { return 2 } implicit = () => 3";
    let build_entry_run =
        |name: &'static str| move || Run { step: Step::Start { entry: Some(name.into()) }, ..build_run("\"4\"") };
    for (name, expected) in [("prüfen", 1), ("check", 2), ("implicit", 3)] {
        assert_eq!(unwrap_result(driver.execute_run(text, build_entry_run(name)).await), expected);
    }
    for name in ["run", "limit", "eval", "require", "Function", "toString", "arguments", "if", "", "print(1),check"] {
        let error = unwrap_error(driver.execute_run(text, build_entry_run(name)).await);
        assert!(error.starts_with("main: ") && error.contains(&format!("no function named {name:?}")), "{error}");
    }
    assert!(driver.events.is_empty());
}

#[tokio::test]
async fn errors_include_source_location() {
    let mut driver = ProcessDriver::new();
    for (text, expected) in [
        (
            "function run() { inner() }\nfunction inner() {\n  null.x }",
            "main:3:8: TypeError: Cannot read properties of null (reading 'x')\n    at inner (main:3:8)\n    at run (main:1:18)",
        ),
        ("throw new Error('top', { cause: 'why' })", "main:1:7: Error: top; caused by why"),
        ("function run() {\n throw 'a\\0b\\ud800' }", "main:2:2: a\u{fffd}b\u{fffd}\n    at run (main:2:2)"),
        (
            "async function run() {\n await 1; throw new RangeError('late') }",
            "main:2:17: RangeError: late\n    at run (main:2:17)",
        ),
        ("function run() {\n return Promise.reject({ code: 3 }) }", "main:2:17: {\"code\":3}\n    at run (main:2:17)"),
        (
            "function run() {\n Promise.reject(new Error('lost')) }",
            "main:2:17: unhandled rejection: Error: lost\n    at run (main:2:17)",
        ),
        (
            "function run() {\n job.sleep('1') }",
            "main:2:6: TypeError: the argument of job.sleep must be a number of milliseconds, 0 or more\n    at run (main:2:6)",
        ),
        ("function run() {\n let a b }", "main:2:8: SyntaxError: Unexpected identifier 'b'"),
        ("function run() { return { success: false, message: 'no stock' } }", "no stock"),
    ] {
        assert_eq!(unwrap_error(driver.execute_script(text).await), expected);
    }
    for (text, expected) in [
        ("function run() {\n if (1) {}", "main:2:"),
        ("async function run() {\n throw 'words' }", "main:2:"),
        ("function run() { return new Promise(() => {}) }", "can never settle"),
        ("function run() { return run() + 1 }", "Maximum call stack size exceeded"),
        ("function run() { const a = {}; return a.a = a }", "circular"),
        ("function run() { throw { toString() { throw 1 } } }", "cannot be shown"),
        ("function run() { throw 'x'.repeat(1e6) }", "x… (cut off)"),
        ("var File = Java.type('java.io.File')", "main:1:17: Error: Java.type: there is no Java here"),
        ("importPackage(Packages.java.io)", "there is no Java here"),
        ("new java.util.Date()", "there is no Java here"),
    ] {
        let error = unwrap_error(driver.execute_script(text).await);
        assert!(error.contains(expected), "{text}: {error}");
    }
    assert_eq!(
        unwrap_result(driver.execute_body("const late = Promise.reject(1); await 1; return late.catch(() => 2)").await),
        2
    );
}

#[tokio::test]
async fn numbers_preserve_precision() {
    let params = r#"[9007199254740991,9007199254740993,-123456789012345678901234,0.30000000000000004,0.12345678901234567891,1.50,1e400,"12345678901234567890"]"#;
    let text = "function run(p) { return [p, p.map(v => (typeof v)[0]).join(''), 'a\\0\\udc00😀\\\\u0000'] }";
    let Outcome::Succeeded(Some(json)) = ProcessDriver::new().execute_run(text, || build_run(params)).await else {
        panic!()
    };
    assert_eq!(
        json,
        r#"[[9007199254740991,9007199254740993,-123456789012345678901234,0.30000000000000004,"0.12345678901234567891",1.5,"1e400","12345678901234567890"],"nbbnsnss","a\ufffd\ufffd😀\\u0000"]"#
    );
}

#[tokio::test]
async fn blocked_run_delays_neither_events_nor_other_runs() {
    let text = "function run(stuck) { if (stuck) { print('here'); for (;;) {} } }";
    let mut driver = ProcessDriver::new();
    driver.send_batch(text, vec![build_run("true")]);
    assert!(matches!(driver.next_event(text).await, Ok(Event::Log { .. })));

    let text = "function run() { job.sleep(1e6) }";
    let mut driver = ProcessDriver::new();
    driver.send_batch(text, vec![build_run("1"), build_run("2"), build_run("3")]);
    let events = [driver.next_event(text).await.unwrap(), driver.next_event(text).await.unwrap()];
    assert!(events.iter().any(|event| matches!(event, Event::Returned(2))), "{events:?}");
    let call_id = events.iter().find_map(|event| if let Event::Call(id, _) = event { Some(*id) } else { None });
    driver.process.queue(&Request::Reply(call_id.unwrap(), Ok(Answer::Nothing)));
    assert!(matches!(driver.next_event(text).await, Ok(Event::Done { .. })));
    assert_eq!(unwrap_result(driver.execute_body("return 1").await), 1);
}

#[tokio::test]
async fn progress_is_coalesced() {
    let mut driver = ProcessDriver::new();
    unwrap_result(driver.execute_body("for (let i = 1; i <= 1e4; i++) job.progress(i / 100, `item ${i}`)").await);
    assert!(driver.events.len() < 1000);
    assert_eq!(json!(driver.events.last()), json!({"Progress": {"percent": 100.0, "message": "item 10000"}}));
}
