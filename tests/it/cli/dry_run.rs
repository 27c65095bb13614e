//! `pgjobd try`: a dry run commits nothing, whatever its SQL or script does.

use serde_json::json;

use super::{CommandOutput, run_pgjobd_as};
use crate::support::database::TestDatabase;
use crate::support::tenants::Role;
use crate::support::web::WebServer;

fn create_test_db() -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db.query("create table t (n int unique deferrable initially deferred)");
    test_db.create_job("other", "sql", "select");
    test_db
}

/// Runs `pgjobd try` on `text` as `role`, and asserts that no row or run was committed.
#[track_caller]
fn dry_run_as(test_db: &TestDatabase, role: &str, file_name: &str, text: &str, flags: &str) -> CommandOutput {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("near.js"), "exports.n = 1").unwrap();
    std::fs::write(directory.path().join(file_name), text).unwrap();
    let output = run_pgjobd_as(test_db, role, &format!("try {}/{file_name} {flags}", directory.path().display()));
    assert_eq!(
        test_db.query("select (select count(*) from t), (select count(*) from run)"),
        "0|0",
        "{text}: {output:#?}"
    );
    output
}

#[track_caller]
fn dry_run_sql(test_db: &TestDatabase, text: &str) -> CommandOutput {
    dry_run_as(test_db, &test_db.name, "a.sql", text, "")
}

#[track_caller]
fn dry_run_script(test_db: &TestDatabase, text: &str, flags: &str) -> CommandOutput {
    dry_run_as(test_db, &test_db.name, "a.js", text, flags)
}

#[test]
fn sql_dry_run_prints_log_and_result() {
    let test_db = create_test_db();
    let text =
        "\u{feff}insert into t values ((pgjobd.params() ->> 'n')::int);\r\ndo $$begin raise warning 'careful'; end$$;\r
                select pgjobd.progress(50, 'half'), pgjobd.submit('other'); select n, 1.10 as exact from t -- done";
    let output = dry_run_as(&test_db, &test_db.name, "A.SQL", text, r#"-p '{"n": 4}'"#);
    assert_eq!(
        output.assert_exit(0, "warn  careful").assert_exit(0, "50%   half").assert_exit(0, "1 row; rolled back").stdout,
        "n  exact\n4  1.10\n"
    );
    let report = dry_run_as(&test_db, &test_db.name, "a.sql", text, "--json").parse_json();
    assert_eq!((&report["state"], &report["log"][0]["message"]), (&json!("succeeded"), &json!("careful")));
    dry_run_sql(&test_db, "begin;\ncommit;\n  select nope")
        .assert_exit(1, "a.sql:3:10: column \"nope\" does not exist");
    dry_run_sql(&test_db, "insert into t values (1), (1)").assert_exit(1, "duplicate key");
    dry_run_as(&test_db, &test_db.name, "a.txt", "select", "").assert_exit(1, ".sql, .js or .ts");
}

#[test]
fn sql_transaction_control_commits_nothing() {
    let test_db = create_test_db();
    test_db.query("create procedure p() language plpgsql as $$begin insert into t values (1); commit; end$$");
    let rows_sql = "select string_agg(n::text, '' order by n) as rows from t";
    for (text, expected) in [
        ("insert into t values (1); commit; insert into t values (2); END", "12"),
        ("insert into t values (1); rollback; insert into t values (2)", "12"),
        ("begin; insert into t values (1); rollback; begin; insert into t values (2); /**/ Commit Work", "2"),
        ("begin; insert into t values (1); commit and chain; insert into t values (2); abort", "1"),
        ("start transaction; set transaction isolation level serializable; insert into t values (1); commit", "1"),
        ("close all; savepoint s; insert into t values (1); rollback to s; insert into t values (2); commit", "2"),
    ] {
        assert_eq!(
            dry_run_sql(&test_db, &format!("{text}; {rows_sql}")).assert_exit(0, "").stdout,
            format!("rows\n{expected}\n"),
            "{text}"
        );
    }
    for (text, expected_error) in [
        ("call p()", "could not be rolled back"),
        ("do $$begin insert into t values (1); commit; end$$", "could not be rolled back"),
        ("insert into t values (1); vacuum t", "could not be rolled back"),
        ("begin; insert into t values (1); prepare transaction 'x'", "cannot be tried"),
        ("begin; insert into t values (1)", "never ends it"),
        ("copy t from stdin", "no data to read"),
    ] {
        dry_run_sql(&test_db, text).assert_exit(1, expected_error);
    }
}

#[test]
fn script_transactions_work_and_are_rolled_back() {
    let test_db = create_test_db();
    test_db.query("insert into textresource (name, type, value) values ('far', 'script', 'exports.n = 2')");
    let text = r#"
        const add = (n) => db.execute("insert into t values ($1)", [n]);
        function run({ n }) {
          add(require("near").n);
          db.transaction(() => add(require("far").n));
          try { db.transaction(() => { add(90); throw "no"; }); } catch {}
          try { db.query("select 1 / 0"); } catch (error) { logger.warn("caught {}", error.code); }
          db.execute("commit");
          db.execute("begin; insert into t values (91); rollback; insert into t values (3); end");
          db.transaction(() => { add(n); job.save({ n }); db.execute("commit"); });
          job.submit("other", { a: 1 });
          job.emit({ row: 1 });
          job.audit("noted");
          return db.query("select n from t order by n").map((row) => row.n);
        }"#;
    let output = dry_run_script(&test_db, text, r#"-p '{"n": 4}'"#)
        .assert_exit(0, "caught 22012")
        .assert_exit(0, "would submit other");
    assert_eq!(output.assert_exit(0, r#"would emit {"row":1}"#).stdout, "[1,2,3,4]\n");
    assert_eq!(test_db.query("select count(*) from audit where message = 'noted'"), "0");

    let insert_call = "db.execute('insert into t values (1)')";
    dry_run_script(&test_db, &format!("function run() {{ {insert_call};\n throw new Error('broken') }}"), "")
        .assert_exit(1, "a.js:2:");
    dry_run_script(&test_db, &format!("function run() {{ {insert_call}; {insert_call} }}"), "")
        .assert_exit(1, "duplicate key");
    dry_run_script(&test_db, &format!("function go() {{ db.execute('begin'); {insert_call} }}"), "--entry go")
        .assert_exit(1, "never ends it");
    dry_run_script(&test_db, "function run() { job.wait(job.submit('other')) }", "")
        .assert_exit(1, "job.wait cannot be tried");
    dry_run_script(&test_db, "function run() { require('absent') }", "").assert_exit(1, "no script resource");
}

#[test]
fn map_executes_through_reduce() {
    let test_db = create_test_db();
    let text = r#"
        function run(p) {
          if (!job.checkpoint) return job.resume({ again: true });
          return job.map({ sql: "select generate_series(1, $1::int) as n", args: [3] }, { onError: p.onError });
        }
        function map({ n }, p) {
          if (n == 2) throw "two";
          db.execute("insert into t values ($1)", [n]);
          return job.map([n, n], { map: "leaf", reduce: "sum" });
        }
        function leaf(n, p) { return n * p.times; }
        function sum(results) { return results.reduce((a, b) => a + b, 0); }
        function onMapped() { logger.info("mapped"); }
        function reduce(results) {
          return [...results.map((r) => r.item ?? r), db.query("select count(*)::int as n from t")[0].n];
        }"#;
    let output =
        dry_run_script(&test_db, text, r#"-p '{"times": 10, "onError": "continue"}'"#).assert_exit(0, "mapped");
    assert_eq!(output.parse_json(), json!([20, { "n": 2 }, 60, 2]));
    dry_run_script(&test_db, text, "").assert_exit(1, "item 1 (");
}

#[test]
fn fetch_sends_only_get_and_head_requests() {
    let (test_db, server) = (create_test_db(), WebServer::start_echo());
    let text =
        format!("async function run(init) {{ return (await fetch('http://{}/x', init)).status }}", server.address);
    let allow_net_flag = format!("--allow-net {}", server.address);
    dry_run_script(&test_db, &text, "").assert_exit(1, "--allow-net");
    dry_run_script(&test_db, &text, &format!(r#"{allow_net_flag} -p '{{"method": "POST"}}'"#))
        .assert_exit(1, "only GET and HEAD");
    assert_eq!(dry_run_script(&test_db, &text, &allow_net_flag).stdout, "200\n");
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn dry_run_uses_privileges_of_tenant() {
    let test_db = create_test_db();
    let shop = Role::create_tenant(&test_db, "shop").to_string();
    test_db.query(&format!(
        "create table note as values ('{shop}'), ('another'); grant select on note to {shop};
         alter table note enable row level security; create policy own on note using (column1 = current_user)"
    ));
    assert_eq!(
        dry_run_as(&test_db, &shop, "a.sql", "select count(*) from note", "").assert_exit(0, "").stdout,
        "count\n1\n"
    );
    dry_run_as(&test_db, &shop, "a.js", "function run() { db.execute('delete from t') }", "")
        .assert_exit(1, "permission denied");
    test_db
        .connect(&shop)
        .query("insert into textresource (name, type, value) values ('lib', 'script', 'exports.n = 5')");
    assert_eq!(
        dry_run_as(&test_db, &shop, "a.js", "function run() { return require('lib').n }", "").assert_exit(0, "").stdout,
        "5\n"
    );
}

#[test]
fn oversized_map_item_fails_dry_run() {
    let test_db = create_test_db();
    let text = "const run = () => job.map([...Array(150).keys(), 'x'.repeat(3000)]), map = () => 1";
    dry_run_script(&test_db, text, "").assert_exit(0, "");
    test_db.query("update _setting set max_params = 2048");
    dry_run_script(&test_db, text, "").assert_exit(1, "item 150: 3002 bytes is over the limit");
}
