//! `logger`, `db`, `job` and `require`: the calls that they send to the daemon, and how they handle its replies.

use std::collections::BTreeSet;

use pgjobd::script_runtime::protocol::*;
use serde_json::json;

use super::engine::{ProcessDriver, build_run, build_source, unwrap_error, unwrap_result};
use crate::support::database::TestDatabase;

#[tokio::test]
async fn log_calls_format_their_values() {
    let mut driver = ProcessDriver::new();
    let body = "const loop = { n: 1n }; loop.self = loop;
        logger.warn('{} of {}: {}', '$& {}', [2, new Set([3])]);
        logger.error('failed', new Error('why'));
        console.log('%s is', 'it', loop, undefined);
        print('a\\0b {}')";
    unwrap_result(driver.execute_body(body).await);
    let build_log_event = |level, message| json!({"Log": {"level": level, "message": message}});
    let expected = [
        build_log_event("warn", "$& {} of [2,[3]]: {}"),
        build_log_event("error", "failed Error: why"),
        build_log_event("info", r#"it is {"n":1,"self":"[circular]"} undefined"#),
        build_log_event("info", "a\u{fffd}b {}"),
    ];
    assert_eq!(json!(driver.events), json!(expected));
}

#[tokio::test]
async fn statement_arguments_are_sent_as_text() {
    let mut driver = ProcessDriver::new();
    driver.call_handler = Box::new(|call| match call {
        Call::Query { .. } => Ok(Answer::Json(r#"[{"id": 9223372036854775807}]"#.into())),
        _ => Err(CallError { message: "duplicate key".into(), code: Some("23505".into()) }),
    });
    let body = r#"const [{ id }] = db.query('q', [undefined, 1.5, 2n ** 63n, new Date(0), new Uint8Array([1, 255]),
            { big: 2n ** 63n }, [['a"\\', null], [true, 'NULL']]]);
        try { db.execute('e') } catch (e) { return [id - 1n, e.code, e.message] }"#;
    assert_eq!(unwrap_result(driver.execute_body(body).await), json!([i64::MAX - 1, "23505", "duplicate key"]));
    let args = json!([
        "Null", {"Text": "1.5"}, {"Text": "9223372036854775808"}, {"Text": "1970-01-01T00:00:00.000Z"},
        {"Text": "\\x01ff"}, {"Text": r#"{"big":9223372036854775808}"#},
        {"Array": {"json": r#"[["a\"\\",null],[true,"NULL"]]"#, "literal": r#"{{"a\"\\",NULL},{"true","NULL"}}"#}},
    ]);
    assert_eq!(
        driver.take_calls(),
        json!([{"Query": {"sql": "q", "args": args}}, {"Execute": {"sql": "e", "args": []}}])
    );
    assert!(unwrap_error(driver.execute_body("db.execute('e')").await).starts_with("main:1:33: Error: duplicate key"));
}

#[tokio::test]
async fn nested_transaction_rollback_restores_checkpoint() {
    let mut driver = ProcessDriver::new();
    let text = "function run() { const first = job.checkpoint; return db.transaction(() => {
        job.save(2);
        try { db.transaction(() => { job.save(3); throw 'no' }) } catch {}
        return [first, job.checkpoint];
    }) }";
    let outcome = driver.execute_run(text, || Run { checkpoint: Some("1".into()), ..build_run("{}") }).await;
    assert_eq!(unwrap_result(outcome), json!([1, 2]));
    let build_save_call = |state| json!({"Save": {"state": state}});
    assert_eq!(
        driver.take_calls(),
        json!(["Begin", build_save_call("2"), "Begin", build_save_call("3"), "Rollback", "Commit"])
    );
}

#[tokio::test]
async fn asynchronous_transaction_commits_nothing() {
    let mut driver = ProcessDriver::new();
    assert!(
        unwrap_error(driver.execute_body("db.transaction(async () => db.execute('e'))").await)
            .contains("synchronous function")
    );
    assert_eq!(driver.take_calls(), json!([]));
    let body = "db.transaction(() => Promise.resolve().then(() => db.execute('e')))";
    assert!(unwrap_error(driver.execute_body(body).await).contains("synchronous function"));
    assert_eq!(driver.take_calls(), json!(["Begin", "Rollback"]));
}

#[tokio::test]
async fn job_exposes_run_metadata_and_sends_calls() {
    let mut driver = ProcessDriver::new();
    let metadata = unwrap_result(
        driver.execute_body("return [job.runId, job.name, job.attempt, job.scheduled, job.checkpoint]").await,
    );
    assert_eq!(metadata, json!([7, "report", 2, "2023-11-14T22:13:20.123456Z", null]));

    driver.call_handler = Box::new(|_| Ok(Answer::Json("9007199254740993".into())));
    let body = "job.wait(job.submit('mail', { to: 1 }, { runAt: new Date(0), run_as: 'ann', key: undefined }), 1.5);
        job.sleep(3); job.audit('paid', { n: 1 }); job.secret('token'); job.emit(1); job.emit({ a: 2 })";
    unwrap_result(driver.execute_body(body).await);
    let options = r#"{"run_at":"1970-01-01T00:00:00.000Z","run_as":"ann"}"#;
    let expected = json!([
        {"Submit": {"job": "mail", "params": r#"{"to":1}"#, "options": options}},
        {"Wait": {"run": 9007199254740993_i64, "timeout_millis": 2}},
        {"Sleep": {"millis": 3}},
        {"Audit": {"message": "paid", "data": r#"{"n":1}"#}},
        {"Secret": {"name": "token"}},
        {"Emit": {"rows": r#"[1,{"a":2}]"#}},
    ]);
    assert_eq!(driver.take_calls(), expected);
    assert!(
        unwrap_error(driver.execute_body("job.submit('mail', {}, { delay: 1 })").await).contains("no option \"delay\"")
    );
}

#[tokio::test]
async fn required_resources_are_reevaluated_per_run_and_may_form_cycles() {
    let mut driver = ProcessDriver::new();
    driver.call_handler = Box::new(|call| {
        let Call::Require { name } = call else { panic!("{call:?}") };
        let value = match name.as_str() {
            "a" => {
                "exports.n = 0; exports.b = require('b'); String.prototype.shout = function () { return this + '!' }"
            }
            "b" => "const a = require('a'); module.exports = () => ++a.n",
            "throws" => "\nthrow new Error('no')",
            _ => "\n\nlet = = 1",
        };
        Ok(Answer::Source(build_source(99, name, value)))
    });
    let text = "function run() { return [require('a').b(), require('b')(), 'hi'.shout()] }";
    for outcome in driver.execute_batch(text, 8, |_| build_run("{}")).await.unwrap() {
        assert_eq!(unwrap_result(outcome), json!([1, 2, "hi!"]));
    }
    assert!(unwrap_error(driver.execute_body("require('throws')").await).starts_with("throws:2:7: Error: no"));
    assert!(
        unwrap_error(driver.execute_body("require('broken')").await)
            .contains("SyntaxError: Unexpected token '=' at broken:3:7")
    );
}

#[tokio::test]
async fn map_sends_its_items_in_chunks() {
    let mut driver = ProcessDriver::new();
    let text = "function* items() { for (let i = 0; i < 12000; i++) yield i }
        function run() { return job.map(items(), { map: each, onError: 'continue', retries: 0 }) }
        function each() {}
        const reduce = () => {}";
    let options = json!({"map": "each", "onMapped": null, "reduce": "reduce", "concurrency": null, "retries": 0, "continueOnError": true});
    assert_eq!(json!(driver.execute_script(text).await), json!({"Map": options}));
    let calls = driver.take_calls();
    let chunks = calls.as_array().unwrap().iter().map(|call| call["MapItems"]["items"].as_str().unwrap());
    assert!(chunks.len() > 1);
    assert!(chunks.flat_map(|chunk| serde_json::from_str::<Vec<i32>>(chunk).unwrap()).eq(0..12000));

    let text = "function run() { return job.map({ sql: 'q', args: [1] }) } function map() {}";
    assert!(matches!(driver.execute_script(text).await, Outcome::Map(_)));
    assert_eq!(driver.take_calls(), json!([{"MapQuery": {"sql": "q", "args": [{"Text": "1"}]}}]));

    for (body, expected) in [
        ("job.map([], { map: 'run', reduce: 'sum' })", "a function named \"sum\""),
        ("job.map([])", "a function named \"map\""),
        ("job.map('abc', { map: 'run' })", "takes an array"),
        ("job.map([], { map: 'run', concurrency: 0 })", "1 or more"),
        ("return { next: job.resume(1) }", "return the value of job.resume itself"),
    ] {
        let error = unwrap_error(driver.execute_body(body).await);
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn steps_of_a_map_get_their_arguments() {
    let text = "const map = (item, params) => item * params.by;
        const onMapped = params => params.again ? job.resume({ at: 1 }) : { success: params.success };
        const reduce = (results, params) => [results.reduce((a, b) => a + b), [...results], params.by];
        const first = results => results.take(1).toArray()";
    let build_step_run =
        |make_step: fn() -> Step, params: &'static str| move || Run { step: make_step(), ..build_run(params) };
    let mut driver = ProcessDriver::new();
    driver.call_handler = Box::new(|call| match call {
        Call::Results { from: 0 } => Ok(Answer::Json("[1, 2]".into())),
        Call::Results { from: 2 } => Ok(Answer::Json("[3]".into())),
        _ => Ok(Answer::Json("[]".into())),
    });
    let first_step = build_step_run(|| Step::Reduce { function: "first".into() }, "{}");
    assert_eq!(unwrap_result(driver.execute_run(text, first_step).await), json!([1]));
    assert_eq!(driver.take_calls(), json!([{"Results": {"from": 0}}]));
    let reduce_step = build_step_run(|| Step::Reduce { function: "reduce".into() }, r#"{"by": 2}"#);
    assert_eq!(unwrap_result(driver.execute_run(text, reduce_step).await), json!([6, [1, 2, 3], 2]));

    let on_mapped = || Step::OnMapped { function: "onMapped".into() };
    assert!(matches!(driver.execute_run(text, build_step_run(on_mapped, "{}")).await, Outcome::Succeeded(None)));
    assert!(matches!(
        driver.execute_run(text, build_step_run(on_mapped, r#"{"success": false}"#)).await,
        Outcome::Failed { .. }
    ));
    let resumed = driver.execute_run(text, build_step_run(on_mapped, r#"{"again": true}"#)).await;
    assert_eq!(json!(resumed), json!({"Resume": r#"{"at":1}"#}));

    driver.map_params = Some(r#"{"by": 2}"#.into());
    assert_eq!(
        unwrap_result(
            driver.execute_run(text, build_step_run(|| Step::Start { entry: Some("map".into()) }, "21")).await
        ),
        42
    );
}

/// Returns the members of the `interfaces` that `pgjobd.d.ts` declares in its namespace.
fn list_declared_members(interfaces: &[&str]) -> BTreeSet<String> {
    let declarations = include_str!("../../../pgjobd.d.ts");
    let list_members = |interface: &&str| {
        let body =
            declarations.split_once(&format!("  interface {interface} ")).unwrap().1.split("\n  }").next().unwrap();
        let members = body.lines().skip(1).map(|line| line.trim().trim_start_matches("readonly "));
        members.map(|member| member.split(|c: char| !c.is_alphanumeric()).next().unwrap().to_owned())
    };
    interfaces.iter().flat_map(list_members).filter(|name| !name.is_empty()).collect()
}

#[test]
fn type_declarations_match_the_api_of_both_forms() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let body = "{ return [db, job, logger].map(Object.keys) }";
    for (text, db_interface, job_interface) in [
        (format!("function run() {body}"), "SyncDatabase", "SyncJob"),
        (format!("export function run(params, {{ db, job, logger }}) {body}"), "Database", "Job"),
    ] {
        let actual: [BTreeSet<String>; 3] = serde_json::from_str(&test_db.run_text("script", &text, "result")).unwrap();
        let interfaces: [&[&str]; 3] = [&[db_interface], &["BaseJob", job_interface], &["Logger"]];
        assert!(actual[0].contains("query"));
        assert_eq!(actual, interfaces.map(list_declared_members));
    }
}
