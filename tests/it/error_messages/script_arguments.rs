//! The script API rejects the arguments and options that it does not use.

use super::assert_run_fails;
use crate::support::database::TestDatabase;
use crate::support::web::WebServer;

#[test]
fn extra_argument_fails_the_run_and_has_no_effect() {
    let test_db = TestDatabase::new();
    test_db.query("create table t (n int)");
    test_db.create_job("other", "sql", "select");
    let _daemon = test_db.start_daemon(&[]);
    for (call, expected_error) in [
        ("job.resume(1, {runAt: new Date()})", "job.resume(state) got an unexpected argument 2, {runAt}"),
        ("job.save('key', 'value')", "job.save(state) got an unexpected argument 2, of type string"),
        ("job.emit('word', 1)", "job.emit(row) got an unexpected argument 2, of type number"),
        ("job.sleep(1, 'seconds')", "job.sleep(ms) got an unexpected argument 2"),
        ("job.progress(1, 'a', 10)", "job.progress(percent, message) got an unexpected argument 3"),
        ("job.submit('other', {}, {}, {key: 'k'})", "job.submit(name, params, options) got an unexpected argument 4"),
        ("[1].map(job.wait)", "job.wait(id, timeoutMs) got an unexpected argument 3"),
        ("job.audit('a', {}, {})", "job.audit(message, data) got an unexpected argument 3"),
        ("job.secret('a', 'default')", "job.secret(name) got an unexpected argument 2"),
        ("job.upstream('a', {run: 1})", "job.upstream(name) got an unexpected argument 2, {run}"),
        ("job.source('a', {limit: 1})", "job.source(name) got an unexpected argument 2, {limit}"),
        ("job.sourceRows('a', {limit: 1})", "job.sourceRows(name) got an unexpected argument 2, {limit}"),
        ("job.map([1], {map: run}, {retries: 1})", "job.map(items, options) got an unexpected argument 3, {retries}"),
        ("db.query('select', [], {timeout: 1})", "db.query(sql, args) got an unexpected argument 3, {timeout}"),
        ("db.execute('insert into t values ($1)', [1], [2])", "db.execute(sql, args) got an unexpected argument 3"),
        ("db.transaction(() => db.execute('insert into t values (1)'), {readOnly: true})", "argument 2, {readOnly}"),
        ("require('other', {version: 1})", "require(name) got an unexpected argument 2, {version}"),
        ("crypto.sha256('a', 'hex', 'salt')", "crypto.sha256(data, encoding) got an unexpected argument 3"),
        ("fetch('http://127.0.0.1/', {}, 'body')", "fetch(url, options) got an unexpected argument 3"),
    ] {
        assert_run_fails(&test_db, "script", &format!("function run() {{ return {call} }}"), expected_error);
    }
    assert_eq!(test_db.query("select (select count(*) from t), (select count(*) from run where job = 'other')"), "0|0");
}

#[test]
fn unknown_or_malformed_option_fails_the_run() {
    let (test_db, server) = (TestDatabase::new(), WebServer::start_echo());
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    let build_script =
        |call: &str| format!("function run() {{ const url = 'http://{}/'; return {call} }}", server.address);
    for (call, expected_error) in [
        ("job.submit('a', {}, new Date())", "the options of job.submit must be an object, not Date"),
        ("job.submit('a', {}, {runAt: 1, run_at: 2})", r#"job.submit got the option "run_at" in two spellings"#),
        ("job.map([], new Map([['retries', 1]]))", "the options of job.map must be an object, not Map"),
        ("fetch(url, {timeout: 5})", r#"fetch has no option "timeout""#),
        ("fetch(url, {header: {a: 'b'}})", r#"fetch has no option "header""#),
        ("fetch(url, {integrity: 'sha256-a'})", r#"fetch has no option "integrity""#),
        ("fetch(url, 'POST')", "the options of fetch must be an object, not String"),
        ("fetch(url, AbortSignal.timeout(5))", "the options of fetch must be an object"),
    ] {
        assert_run_fails(&test_db, "script", &build_script(call), expected_error);
    }
    assert!(server.requests().is_empty());
    let call = "fetch(url, {cache: 'no-store', credentials: 'omit', mode: 'cors'}).then(response => response.status)";
    assert_eq!(test_db.run_text("script", &build_script(call), "error, result"), "|200");
}

#[test]
fn function_of_one_argument_works_as_an_iteration_callback() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = "function run() {
        [1, 2].forEach(job.emit);
        new Set([3]).forEach(job.emit);
        [4, 5, 6].values().forEach(job.emit);
        [7].values().forEach(job.emit);
        job.emit(8, undefined);
    }";
    let run = test_db.run_text("script", script, "id");
    assert_eq!(test_db.query(&format!("select * from output({run})")), "1\n2\n3\n4\n5\n6\n7\n8");
}
