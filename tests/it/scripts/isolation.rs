//! No run observes another run's changes to its JavaScript context, and ordinary code works in a reused context.

use serde_json::json;

use super::engine::{ProcessDriver, build_run, unwrap_error, unwrap_result};

const RUN_COUNT: usize = 6;

async fn assert_each_run_returns(driver: &mut ProcessDriver, body: &str, expected: serde_json::Value) {
    let text = format!("function run(p) {{ {body} }}");
    for outcome in driver
        .execute_batch(&text, RUN_COUNT, |_| build_run(r#"{"proto": "__proto__", "ctor": "constructor"}"#))
        .await
        .unwrap()
    {
        assert_eq!(unwrap_result(outcome), expected, "{body}");
    }
}

#[tokio::test]
async fn top_level_state_is_reset_for_each_run() {
    let text = "var a = (a || 0) + 1; let b = 0; function run() { run.c = (run.c || 0) + 1; return [a, ++b, run.c] }";
    for outcome in ProcessDriver::new().execute_batch(text, RUN_COUNT, |_| build_run("{}")).await.unwrap() {
        assert_eq!(unwrap_result(outcome), json!([1, 1, 1]));
    }
}

#[tokio::test]
async fn global_mutations_apply_but_do_not_persist() {
    let mut driver = ProcessDriver::new();
    for (mutation, probe) in [
        ("counter = 1", "typeof counter === 'number'"),
        ("this[0] = 1", "this[0] === 1"),
        ("this[Symbol.for('x')] = 1", "this[Symbol.for('x')] === 1"),
        ("toLocaleString = 1", "toLocaleString === 1"),
        ("var g = this; Object.defineProperty(g, 'x', { value: 1 })", "this.x === 1"),
        ("globalThis.x = 1", "globalThis.x === 1"),
        ("for (job of [1]);", "job === 1"),
        ("JSON = 1", "JSON === 1"),
        ("Promise = Map = Set = 1", "Promise === 1"),
        ("Array.prototype.last = function () {}", "'last' in []"),
        ("Object.defineProperty(String.prototype, 'x', { value: 1 })", "''.x === 1"),
        ("Object.assign(Math, { tau: 6 })", "Math.tau === 6"),
        ("var M = Math; M.tau = 6", "Math.tau === 6"),
        ("function patch(it) { it.tau = 6 } patch(Math)", "Math.tau === 6"),
        ("[String, Array].forEach((type) => { type.prototype.x = 1 })", "''.x === 1"),
        ("for (const it of [Math]) it['t' + 'au'] = 6", "Math.tau === 6"),
        ("var given = { it: db }; given.it.query = 1", "db.query === 1"),
        ("var List = [].constructor; List.x = 1", "Array.x === 1"),
        ("Date.now = () => 1", "Date.now() === 1"),
        ("delete Math.abs", "!Math.abs"),
        ("logger.info = 1", "logger.info === 1"),
        ("/(secret)/.test('secret')", "RegExp.$1 === 'secret'"),
    ] {
        assert_each_run_returns(
            &mut driver,
            &format!("var before = {probe}; {mutation}; return [before, {probe}]"),
            json!([false, true]),
        )
        .await;
    }
}

#[tokio::test]
async fn mutations_through_computed_properties_do_not_persist() {
    let mut driver = ProcessDriver::new();
    for target in [
        "({})[p.proto]",
        "({})[p.ctor]",
        "[].map",
        "[].values()[p.proto]",
        "(function* () {})()[p.proto][p.proto]",
        "(async () => {})[p.ctor]",
        "this['db'].query",
        "new URL('a:b')[p.proto]",
        "new Intl.Segmenter().segment('')[p.proto]",
        "this[p.proto]",
    ] {
        let body = format!("var target = ({target}), before = 'leak' in target; target.leak = 1; return before");
        assert_each_run_returns(&mut driver, &body, json!(false)).await;
    }
}

#[tokio::test]
async fn built_ins_are_never_frozen() {
    let body =
        "var c = []; ['orders', 'values'].forEach(w => c[w] = 1); return [Object.keys(c), Object.isFrozen(Math)]";
    assert_each_run_returns(&mut ProcessDriver::new(), body, json!([["orders", "values"], false])).await;
}

#[tokio::test]
async fn instances_may_override_inherited_properties() {
    let mut driver = ProcessDriver::new();
    for body in [
        "'use strict'; var o = {}; o.toString = () => 'ok'; return `${o}`",
        "'use strict'; var counts = {}; counts[p.ctor] = 'ok'; return counts[p.ctor]",
        "'use strict'; var e = new TypeError(); e.name = 'ok'; return String(e)",
        "function E() { this.message = 'ok' } E.prototype = Object.create(Error.prototype); return new E().message",
        "var list = []; list.join = () => 'ok'; return list.join()",
        "var date = new Date(); date.toJSON = () => 'ok'; return date",
        "var headers = new Headers(); headers['get'] = () => 'ok'; return headers.get()",
    ] {
        assert_each_run_returns(&mut driver, body, json!("ok")).await;
    }
}

#[tokio::test]
async fn failed_run_leaves_no_pending_microtask_or_rejection() {
    let text = "function run(fail) {
        if (!fail) return 'clean';
        Promise.resolve().then(() => { job.emit(1); throw 'later' });
        throw 'first';
    }";
    let mut driver = ProcessDriver::new();
    let outcomes =
        driver.execute_batch(text, RUN_COUNT, |index| build_run(&(index % 2 == 0).to_string())).await.unwrap();
    for (index, outcome) in outcomes.into_iter().enumerate() {
        if index % 2 == 0 {
            assert!(unwrap_error(outcome).contains("first"));
        } else {
            assert_eq!(unwrap_result(outcome), "clean");
        }
    }
    assert_eq!(driver.take_calls(), json!([]));
}

/// `performance.now` counts from the creation of the context, so it shows whether a context is new.
#[tokio::test]
async fn jobs_share_a_context_until_one_changes_it() {
    let mut driver = ProcessDriver::new();
    let mut get_context_age = async |prefix: &str| {
        let body = format!("const age = performance.now(); {prefix}; return age");
        unwrap_result(driver.execute_body(&body).await).as_f64().unwrap()
    };
    let wait = "await new Promise(resolve => setTimeout(resolve, 2000))";
    get_context_age(&format!("total = 1; String.prototype.added = 1; new URL('a:b'); {wait}")).await;
    let reused_age = get_context_age("Math.abs = null").await;
    assert!(reused_age >= 2000.0, "{reused_age}");
    assert!(get_context_age("").await < reused_age);
}

#[tokio::test]
async fn globals_are_reset_in_optimized_code() {
    let text = "function run(params) {
        var stale = typeof total !== 'undefined' || Math.max(1, 2) !== 2;
        for (i = total = 0; i < 20; i++) total += Math.max(i, Number('1'));
        if (params) Math.max = Math.min;
        return stale;
    }";
    let make_run = |index: usize| build_run(&(index == 19_000).to_string());
    for outcome in ProcessDriver::new().execute_batch(text, 20_000, make_run).await.unwrap() {
        assert_eq!(unwrap_result(outcome), false);
    }
}

#[tokio::test]
async fn timers_and_pending_operations_end_with_their_run() {
    let text = "async function run(isFirst) {
        if (!isFirst) return new Promise(resolve => setTimeout(() => resolve(typeof leak), 100));
        const leave = () => { leak = 1; print('late') };
        setTimeout(leave, 20); setInterval(leave, 20); AbortSignal.timeout(20).onabort = leave;
        crypto.subtle.digest('SHA-256', new Uint8Array(1e6)).then(leave);
    }";
    let mut driver = ProcessDriver::new();
    let outcomes = driver.execute_batch(text, 2, |index| build_run(&(index == 0).to_string())).await.unwrap();
    assert_eq!(unwrap_result(outcomes.into_iter().nth(1).unwrap()), "undefined");
    assert!(driver.events.is_empty(), "{:?}", driver.events);
}

const TARGETS: [&str; 22] = [
    "globalThis",
    "Object.prototype",
    "Array.prototype",
    "Function.prototype",
    "TypeError.prototype",
    "Map.prototype",
    "Math",
    "Math.abs",
    "JSON",
    "Symbol",
    "Error",
    "Object.getPrototypeOf([].values())",
    "Intl.Collator",
    "WebAssembly",
    "URL.prototype",
    "Response",
    "crypto.subtle",
    "Object.getPrototypeOf(new URLSearchParams().keys())",
    "db",
    "job.emit",
    "console",
    "arguments.callee.caller || {}",
];
const KEYS: [&str; 11] = [
    "'added'",
    "0",
    "'abs'",
    "'name'",
    "'length'",
    "'size'",
    "'message'",
    "'href'",
    "'query'",
    "Symbol.for('added')",
    "Symbol.iterator",
];
/// Each changes the property `k` of `t`, or `t` itself.
const CHANGES: [&str; 11] = [
    "",
    "t[k] = 1",
    "delete t[k]",
    "var v = t[k]; delete t[k]; t[k] = v",
    "Object.defineProperty(t, k, { value: 2 })",
    "Reflect.defineProperty(t, k, { get: function () {} })",
    "Object.defineProperty(new Proxy(t, {}), k, { writable: false })",
    "t.__defineGetter__(k, function () {})",
    "Object.preventExtensions(t)",
    "Object.setPrototypeOf(t, null)",
    "t.__proto__ = { added: 3 }",
];

/// Returns a script whose result describes the state of the property before it makes `change`.
fn build_changing_script(target: &str, key: &str, change: &str) -> String {
    format!(
        "function run() {{
            var t = ({target}), k = {key}, d = Object.getOwnPropertyDescriptor(t, k), p = Object.getPrototypeOf(t);
            var state = [Object.isExtensible(t), p && Object.getOwnPropertyNames(p).length, Object.getOwnPropertyNames(t)]
                .concat(d && [typeof d.value, typeof d.get, d.writable, d.enumerable, d.configurable]).join();
            try {{ {change} }} catch (error) {{}}
            return state;
        }}"
    )
}

#[tokio::test]
async fn random_scripts_give_the_same_result_alone_and_in_a_backlog() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut backlog_driver = ProcessDriver::new();
    for _ in 0..60 {
        let [target, key, change] = [&TARGETS[..], &KEYS, &CHANGES].map(|values| *random.choice(values).unwrap());
        let text = build_changing_script(target, key, change);
        let expected = json!(ProcessDriver::new().execute_script(&text).await);
        for outcome in backlog_driver.execute_batch(&text, 2, |_| build_run("{}")).await.unwrap() {
            assert_eq!(json!(outcome), expected, "{text}");
        }
    }
}
