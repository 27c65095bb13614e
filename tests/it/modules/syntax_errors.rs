//! Syntax errors in scripts: `check` and `deploy` fail on them, and a node reports them as the job's problem.

use std::process::Command;

use serde_json::json;

use super::installation::ModulesDirectory;
use super::languages::build_script_module;
use crate::support::daemon::create_http_client;
use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, run_process};
use crate::support::synchronization::wait_for_syntax_checks;
use crate::support::tenants::Role;

/// For each form of script: a file name, a text with an error on its second line, and a part of that error.
const INVALID_SCRIPTS: [(&str, &str, &str); 5] = [
    ("classic.js", "function run() {\n  return 1 +;\n}", "SyntaxError"),
    ("module.js", "export function run() {\n  return 1 +;\n}", "SyntaxError"),
    ("classic.ts", "function run(): number {\n  return 1 +;\n}", "SyntaxError"),
    ("module.ts", "export function run(): number {\n  return 1 +;\n}", "SyntaxError"),
    ("bare.js", "\nimport { z } from 'zod';\nexport const run = () => z;", "esbuild"),
];
const PROBLEMS_SQL: &str = "select name from job_status where problem is not null order by 1";

/// Creates the module `shop`, with one job for each pair of a file name and a text.
fn create_directory(scripts: &[(&str, &str)]) -> ModulesDirectory {
    let directory = ModulesDirectory::new();
    let urls: Vec<_> = scripts.iter().map(|(name, _)| format!("classpath:/jobs/{name}")).collect();
    for (name, text) in scripts {
        directory.save_file(&format!("jobs/{name}"), text);
    }
    let entries: Vec<_> = scripts.iter().zip(&urls).map(|((name, _), url)| (*name, url.as_str())).collect();
    directory.save_file("shop.json", build_script_module(&entries));
    directory
}

fn create_invalid_directory() -> ModulesDirectory {
    create_directory(&INVALID_SCRIPTS.map(|(name, text, _)| (name, text)))
}

/// Asserts that `command` exits with 1, and returns its standard error.
#[track_caller]
fn run_failing_command(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn build_check_command(directory: &ModulesDirectory) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgjobd"));
    command.env_clear().arg("check").arg(directory.get_path("shop.json"));
    command
}

#[test]
fn check_and_deploy_report_each_invalid_script_with_its_file() {
    let (test_db, directory) = (TestDatabase::new(), create_invalid_directory());
    let mut deploy = test_db.build_command(&test_db.name);
    deploy.arg("deploy").arg(directory.get_path("shop.json"));
    for mut command in [build_check_command(&directory), deploy] {
        let stderr = run_failing_command(&mut command);
        for (name, _, expected) in INVALID_SCRIPTS {
            let prefix = format!("shop.json: text resource {name:?}: jobs/{name}:2:");
            assert!(stderr.lines().any(|line| line.starts_with(&prefix) && line.contains(expected)), "{stderr}");
        }
    }
    assert_eq!(test_db.query("select count(*) from job"), "0");
}

#[test]
fn check_accepts_valid_scripts_and_executes_none() {
    let directory = create_directory(&[
        ("classic.js", "for (;;) {} with (Math) { implicit = 010; }"),
        ("library.js", "exports.a = 1; return;"),
        ("module.js", "import './other-module.js'; for (;;) await import('optional');"),
        ("module.ts", "import type { A } from 'package'; export const a: A = 'types are not checked' as number;"),
    ]);
    assert!(run_process(&mut build_check_command(&directory)).contains("ok"));
}

#[test]
fn check_accepts_example_modules() {
    run_process(
        Command::new(env!("CARGO_BIN_EXE_pgjobd")).args(["check", concat!(env!("CARGO_MANIFEST_DIR"), "/modules")]),
    );
}

#[test]
fn check_continues_after_parser_overflows_its_stack() {
    let nested = format!("let a = {}1;", "(".repeat(1_000_000));
    let directory = create_directory(&[("a.ts", &nested), ("b.js", "1 +")]);
    let stderr = run_failing_command(&mut build_check_command(&directory));
    assert!(stderr.contains(r#"text resource "a.ts": "#) && stderr.contains("jobs/b.js:1:"), "{stderr}");
}

#[test]
fn http_deployment_with_syntax_error_is_refused() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let text = json!({"name": "a", "type": "script", "language": "typescript", "value": "let a: = 1;"});
    let mut response = create_http_client()
        .post(daemon.build_url("/api/modules?name=shop"))
        .header("authorization", format!("Bearer {}", test_db.query("select create_token('deploys')")))
        .header("content-type", "application/json")
        .send(json!({"textresources": {"c41f7a90-2d3e-4b6a-8f15-5e9c0a7d3b22": text}}).to_string())
        .unwrap();
    let body = response.body_mut().read_to_string().unwrap();
    assert!(response.status() == 400 && body.contains("a:1:8: SyntaxError"), "{body}");
}

#[test]
fn node_installs_module_and_runs_fail_with_error_in_problem() {
    let (test_db, directory) = (TestDatabase::new(), create_invalid_directory());
    let _daemon = directory.start_daemon(&test_db);
    test_db.wait_for_rows("select count(problem) from job_status", &INVALID_SCRIPTS.len().to_string());
    for (name, _, expected) in INVALID_SCRIPTS {
        let error = test_db.wait_for_run(&test_db.query(&format!("select submit('{name}')")), "error");
        assert!(error.starts_with(&format!("{name}:2:")) && error.contains(expected), "{error}");
        let problem = test_db.query(&format!("select problem from job_status where name = '{name}'"));
        assert_eq!(problem, format!("its text does not compile: {error}"));
    }
}

#[test]
fn problem_skips_no_tick_and_clears_with_corrected_text() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("a", "script", "function run(): void {}");
    test_db.wait_for_rows(PROBLEMS_SQL, "a");
    test_db.query("update job set interval = 'every 1 second'");
    test_db.wait_for_rows("select count(*) > 1 from run where state = 'failed' and error ~ 'SyntaxError'", "t");

    test_db.query("update textresource set language = 'typescript'");
    wait_for_syntax_checks(&test_db);
    assert_eq!(test_db.query(PROBLEMS_SQL), "");
}

#[test]
fn problem_raises_alert() {
    let test_db = TestDatabase::new();
    test_db.create_job("handler", "sql", "select 1");
    test_db.create_job("a", "script", "1 +");
    test_db.query("update job set on_failure = 'handler' where name = 'a'");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select params ->> 'alert', params ->> 'message' ~ 'SyntaxError' from run", "problem|t");
}

#[test]
fn error_in_imported_text_is_problem_of_owners_importers() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let [shop, bank] = ["shop", "bank"].map(|name| Role::create_tenant(&test_db, name));
    for (tenant, library) in [(&shop, "export const a = ;"), (&bank, "export const a = 1;")] {
        tenant.create_job("main", "script", "import './cycle.js'; export function run() {}");
        tenant.create_job("lazy", "script", "export function run() { return import('./library.js'); }");
        tenant.query(&format!(
            "insert into textresource (name, type, value) values
             ('cycle.js', 'script', $$import './main'; export * from './library.js';$$), ('library', 'script', '{library}')"
        ));
    }
    wait_for_syntax_checks(&test_db);
    assert_eq!([&shop, &bank].map(|tenant| tenant.query(PROBLEMS_SQL)), ["main", ""]);
    let problem = shop.query("select problem from job_status where name = 'main'");
    assert!(problem.starts_with("a text that it imports does not compile: library:1:18: SyntaxError"), "{problem}");
    assert_eq!(bank.query("select _propagate_syntax_errors(_me())"), "");

    // The exact name takes precedence over the name without its extension.
    shop.query("insert into textresource (name, type, value) values ('library.js', 'script', 'export {}')");
    assert_eq!(shop.query(PROBLEMS_SQL), "");
}

#[test]
fn backlog_is_checked_despite_text_that_crashes_parser_and_leaves_no_process() {
    let test_db = TestDatabase::new();
    test_db.query(
        "insert into textresource (name, type, value)
         select 'library' || n, 'script', 'exports.n = ' || n from generate_series(1, 2500) n;
         select schedule('nested', null, 'let a = ' || repeat('(', 1000000), 'typescript')",
    );
    test_db.create_job("invalid", "script", "1 +");
    let daemon = test_db.start_daemon(&[]);
    wait_for_syntax_checks(&test_db);
    assert_eq!(test_db.query("select problem ~ 'SyntaxError' from job_status where name = 'invalid'"), "t");
    crate::support::wait_until(|| {
        let child_pids = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", daemon.pid())).unwrap();
        if child_pids.is_empty() { Ok(()) } else { Err(format!("the node has the child processes {child_pids}")) }
    });
}

#[test]
fn character_that_database_cannot_store_does_not_stop_checks() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    let server = crate::support::database::SqlClient::new(Postgres::get_shared().build_url("postgres", "postgres"));
    server.query(&format!("drop database {}", test_db.name));
    server
        .query(&format!("create database {0} owner {0} template template0 encoding 'LATIN1' locale 'C'", test_db.name));
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("bare", "script", r"import '\u20ac\0';");
    test_db.create_job("relative", "script", r"import './\u20ac\0';");
    wait_for_syntax_checks(&test_db);
    assert_eq!(test_db.query(PROBLEMS_SQL), "bare");
}
