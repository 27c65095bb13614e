//! Runs of TypeScript texts, in both forms of script.

use crate::support::database::{TestDatabase, quote_literal};
use crate::support::web::WebServer;

/// Throws at line 8, column 9, in a call from line 12. The types above those lines produce no JavaScript.
const THROWING_SCRIPT: &str = "interface Order {
  id: number;
}

type Id = Order['id'];

function fail(id: Id): never {
  throw new Error(`order ${id}`);
}

function run(): void {
  fail(7 as Id);
}
";

fn run_job(test_db: &TestDatabase, text: &str, columns: &str) -> String {
    test_db.create_job("main", "typescript", text);
    test_db.wait_for_run(&test_db.query("select submit('main')"), columns)
}

fn insert_library(test_db: &TestDatabase, name: &str, language: &str, text: &str) {
    test_db.query(&format!(
        "insert into textresource (name, type, language, value) values ('{name}', 'script', '{language}', {})",
        quote_literal(text)
    ));
}

#[test]
fn classic_script_is_sloppy_and_has_synchronous_api() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    insert_library(&test_db, "double", "typescript", "exports.double = (n: number): number => 2 * n;");
    let text = "type Row = { n: number };
        function run(): number {
          implicit = db.query<Row>('select 21 as n')[0]!.n;
          return require('double').double(implicit);
        }";
    assert_eq!(run_job(&test_db, text, "result, error"), "42|");
}

#[test]
fn enums_namespaces_and_parameter_properties_are_compiled() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let declarations = "enum Level { Low, High = 5 }
        const enum Unit { Meter = 'm' }
        namespace Format { export const join = (...parts: unknown[]) => parts.join(' '); }
        class Reading { constructor(readonly level: Level, private unit = Unit.Meter) {} }";
    let run = "function run() { return Format.join(Level[5], ...Object.values(new Reading(Level.High))); }";
    for modifier in ["", "export"] {
        let text = format!("{declarations}\n{modifier} {run}");
        assert_eq!(test_db.run_text("typescript", &text, "result, error"), r#""High 5 m"|"#);
    }
}

#[test]
fn errors_refer_to_source_lines_with_any_line_ending_or_prefix() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for text in [THROWING_SCRIPT.to_owned(), THROWING_SCRIPT.replace("function run", "export function run")] {
        let with_shebang = text.replacen("interface Order {\n", "#!/usr/bin/env pgjobd\ninterface Order {", 1);
        for variant in [text.replace('\n', "\r\n"), format!("\u{feff}{text}"), with_shebang, text] {
            let error = run_job(&test_db, &variant, "error");
            assert!(
                error.starts_with("main:8:9: Error: order 7") && error.contains("main:12:3"),
                "{variant:?}: {error}"
            );
        }
    }
}

#[test]
fn error_column_counts_utf16_units() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let error = run_job(&test_db, "function run(a: 'é😀') { return missing; }", "error");
    assert!(error.starts_with("main:1:26: ReferenceError"), "{error}");
}

#[test]
fn error_in_imported_text_refers_to_its_source_lines() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    insert_library(&test_db, "orders", "typescript", &THROWING_SCRIPT.replace("function run", "export function run"));
    insert_library(&test_db, "relay.js", "javascript", "export { run as relay } from './orders.ts';");
    let text = "import type { A } from './absent.ts';\nimport { relay } from './relay.js';\n\nexport function run(): A { relay(); }";
    let error = run_job(&test_db, text, "error");
    assert!(error.starts_with("orders:8:9: Error: order 7") && error.contains("main:4:28"), "{error}");
}

#[test]
fn earlier_version_runs_in_its_own_language() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    // A call with a type argument in TypeScript, and two comparisons in JavaScript.
    let text = "function run() { return String<Number>(1); }";
    let typescript_version = run_job(&test_db, text, "version");
    test_db.query("update textresource set language = null");
    let get_result = |submit_sql: &str| test_db.wait_for_run(&test_db.query(submit_sql), "result");
    assert_eq!(get_result("select submit('main')"), "false");
    assert_eq!(get_result(&format!("select submit('main', version => '{typescript_version}')")), r#""1""#);
}

#[test]
fn example_module_posts_signed_request() {
    let (test_db, server, secrets) = (TestDatabase::new(), WebServer::start_echo(), tempfile::tempdir().unwrap());
    std::fs::write(secrets.path().join("webhook-key"), "signing-key").unwrap();
    let _daemon = test_db.start_daemon(&[
        "--modules",
        concat!(env!("CARGO_MANIFEST_DIR"), "/modules/signed-webhook"),
        "--secrets",
        secrets.path().to_str().unwrap(),
        "--allow-net",
        "127.0.0.1",
    ]);
    test_db.wait_for_rows("select name from job", "signed-webhook");
    test_db.query("update job set retries = 0");
    let params = serde_json::json!({"url": format!("http://{}/paid", server.address), "event": {"order": 22}});
    let run_id = test_db.query(&format!("select submit('signed-webhook', '{params}')"));
    assert_eq!(test_db.wait_for_run(&run_id, "result, error"), "200|");
    let request = server.requests().remove(0);
    assert!(request.contains("x-signature: ") && request.ends_with(r#"{"order":22}"#), "{request}");
}
