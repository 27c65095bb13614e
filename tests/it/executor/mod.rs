//! How runs use their connections and processes, and what they record.

mod commits;
mod connection_limits;
mod interruptions;
mod log_storage;
mod results;
mod role_changes;
mod session_state;
mod string_syntax;

use serde_json::Value;

use crate::support::database::{SqlClient, TestDatabase};

/// Submits `count` runs of `job`, with the param `n` from 1 on.
fn submit_numbered(sql: &SqlClient, job: &str, count: usize) {
    sql.query(&format!(
        "select submit_many('{job}', array(select jsonb_build_object('n', n) from generate_series(1, {count}) n))"
    ));
}

/// Runs `job` once, and returns these `columns` of the run.
#[track_caller]
fn run_job(sql: &SqlClient, job: &str, columns: &str) -> String {
    sql.wait_for_run(&sql.query(&format!("select submit('{job}')")), columns)
}

/// Runs a one-off text that must succeed, and returns its result.
#[track_caller]
fn get_result(sql: &SqlClient, kind: &str, text: &str) -> Value {
    let outcome = sql.run_text(kind, text, "coalesce(error, result::text)");
    serde_json::from_str(&outcome).unwrap_or_else(|_| panic!("{text}: {outcome}"))
}

/// Returns a script whose result is the rows of `query`.
fn build_query_script(query: &str) -> String {
    format!("function run() {{ return db.query({}) }}", Value::from(query))
}

/// Returns the result of `pgjobd try` for a file with this `name` and `text`.
#[track_caller]
fn try_text(test_db: &TestDatabase, name: &str, text: &str) -> Value {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    std::fs::write(&path, text).unwrap();
    let output = test_db.build_command(&test_db.name).args(["try", "--json"]).arg(path).output().unwrap();
    assert!(output.status.success(), "{text}: {output:?}");
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["result"].take()
}

/// `query` must give the `expected` rows in a SQL job, in `db.query`, and under `pgjobd try` for both.
#[track_caller]
fn assert_rows_everywhere(test_db: &TestDatabase, query: &str, expected: &Value) {
    let script = build_query_script(query);
    assert_eq!(&get_result(test_db, "sql", query), expected, "SQL job: {query}");
    assert_eq!(&get_result(test_db, "script", &script), expected, "db.query: {query}");
    assert_eq!(&try_text(test_db, "query.sql", query), expected, "try with SQL: {query}");
    assert_eq!(&try_text(test_db, "query.js", &script), expected, "try with a script: {query}");
}
