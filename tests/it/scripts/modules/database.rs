//! The asynchronous `db` of a module: statements and transactions.

use super::{assert_fails_with, create_test_db, run_job, submit_run, wait_for_outcome};
use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate};

fn create_database_with_table() -> TestDatabase {
    let test_db = create_test_db();
    test_db.query("create table t (n int primary key)");
    test_db
}

/// Runs `body` as a module's `run`, where `add(client, n)` inserts into `t`. Returns the outcome and the committed rows,
/// which it deletes.
fn run_body(test_db: &TestDatabase, body: &str) -> (String, String) {
    let text = format!(
        "const add = (client, n) => client.execute('insert into t values ($1)', [n]);
         export async function run(_, {{ db, job }}) {{ {body} }}"
    );
    test_db.create_job("main", "script", &text);
    let outcome = run_job(test_db, "main", "{}");
    let rows_sql =
        "with deleted as (delete from t returning n) select string_agg(n::text, ',' order by n) from deleted";
    (outcome, test_db.query(rows_sql))
}

#[test]
fn transaction_commits_unless_its_callback_rejects() {
    let test_db = create_database_with_table();
    let _daemon = test_db.start_daemon(&[]);
    for (body, expected_outcome, expected_rows) in [
        ("return db.transaction(async (tx) => (await add(tx, 1)) + (await add(tx, 2)))", "2", "1,2"),
        (
            "await add(db, 1); await db.transaction(async (tx) => { await add(tx, 2); throw new Error('no') })",
            "Error: no",
            "1",
        ),
        (
            "return db.transaction(async (tx) => {
               await add(tx, 1);
               try { await tx.transaction(async (inner) => { await add(inner, 2); await add(inner, 1) }) }
               catch (error) { await add(tx, 3); return error.code } })",
            r#""23505""#,
            "1,3",
        ),
        // Inside the callback, `db` joins the transaction.
        (
            "await db.transaction(async () => { await job.sleep(1); await add(db, 1); throw new Error('no') })",
            "Error: no",
            "",
        ),
        ("return db.transaction((tx) => { add(tx, 1); add(db, 2); return 'unawaited' })", r#""unawaited""#, "1,2"),
        (
            "await db.transaction(async (tx) => { await add(tx, 1); await add(tx, 1).catch(() => {}) })",
            "transaction is aborted",
            "",
        ),
        (
            "const write = (n) => db.transaction(async (tx) => {
               await add(tx, n); await job.sleep(1); await add(tx, n + 1); if (n === 20) throw 'no' });
             return (await Promise.allSettled([write(10), write(20), add(db, 1), write(30)])).map((r) => r.status)",
            r#"["fulfilled", "rejected", "fulfilled", "fulfilled"]"#,
            "1,10,11,30,31",
        ),
        ("let saved; await db.transaction((tx) => { saved = tx }); await add(saved, 1)", "has been committed", ""),
        (
            "let saved; await db.transaction((tx) => { saved = tx; throw 'no' }).catch(() => {}); await add(saved, 1)",
            "has been rolled back",
            "",
        ),
    ] {
        let (outcome, rows) = run_body(&test_db, body);
        assert!(
            outcome == expected_outcome || (expected_outcome.len() > 1 && outcome.contains(expected_outcome)),
            "{body}: {outcome}"
        );
        assert_eq!(rows, expected_rows, "{body}");
    }
}

#[test]
fn save_submit_and_emit_belong_to_the_enclosing_transaction() {
    let test_db = create_database_with_table();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("other", "sql", "select");
    let body = "const write = (n) => db.transaction(async () => {
          await job.save({ n }); await job.submit('other', { n }); await job.emit({ n }); if (n === 2) throw 'no' });
        await write(1);
        await write(2).catch(() => {});
        return job.checkpoint";
    assert_eq!(run_body(&test_db, body).0, r#"{"n": 1}"#);
    assert_eq!(test_db.query("select params from run where job = 'other'"), r#"{"n": 1}"#);
    assert_eq!(test_db.query("select o from run, output(id) o where job = 'main'"), r#"{"n": 1}"#);
}

#[test]
fn run_waits_for_unawaited_statements_and_fails_with_them() {
    let test_db = create_database_with_table();
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(run_body(&test_db, "add(db, 1); add(db, 2); return 0"), ("0".into(), "1,2".into()));
    let (outcome, rows) = run_body(&test_db, "add(db, 1); add(db, 1); return 0");
    assert_fails_with(&outcome, "duplicate key");
    assert_eq!(rows, "1");
}

#[test]
fn blocked_statement_does_not_delay_other_runs() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&["--workers", "2", "--max-connections", "4"]);
    test_db.create_job("main", "script", "export const run = async ({ sql }, { db }) => (await db.query(sql)).length");
    let gate = Gate::close(&test_db);
    let blocked_run_id = submit_run(&test_db, "main", &format!(r#"{{"sql": "{GATE_SQL}"}}"#));
    gate.wait_for_waiters(1);
    test_db.query(r#"select submit('main', '{"sql": "select 1 as n"}') from generate_series(1, 50)"#);
    test_db.wait_for_rows("select state, count(*) from run group by 1 order by 2", "running|1\nsucceeded|50");
    gate.open();
    assert_eq!(wait_for_outcome(&test_db, &blocked_run_id), "1");
}

#[test]
fn promise_in_an_argument_or_a_result_fails_the_run() {
    let test_db = crate::support::database::TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for expression in ["db.query('select $1::text', [db.query('select 1')])", "({ rows: db.query('select 1') })"] {
        let error = test_db.run_text("script", &format!("export const run = (_, {{ db }}) => {expression}"), "error");
        assert!(error.contains("a value is a Promise: add await"), "{expression}: {error}");
    }
    let text = "export const run = () => JSON.stringify([Promise.resolve()])";
    assert_eq!(test_db.run_text("script", text, "result"), r#""[{}]""#);
}
