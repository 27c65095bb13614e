//! The hints that follow an error. Each test executes what the hint advises.

use crate::support::database::TestDatabase;

/// Runs a text that must fail, and returns the rest of the error's line after `marker`.
#[track_caller]
fn extract_hint(test_db: &TestDatabase, kind: &str, text: &str, marker: &str) -> String {
    let error = test_db.run_text(kind, text, "error");
    let (_, hint) = error.split_once(marker).unwrap_or_else(|| panic!("expected {marker:?} in {error:?}"));
    hint.lines().next().unwrap().to_owned()
}

#[test]
fn hint_for_gexec_runs_statements_that_a_transaction_forbids() {
    let test_db = TestDatabase::new();
    test_db.query("create table t as select 1 as n");
    let _daemon = test_db.start_daemon(&[]);
    let query = "select 'vacuum t', null as nothing, 'create index concurrently i on t (n)' as index";
    let script = extract_hint(&test_db, "sql", &format!("{query} \\gexec"), "type 'script': ");
    assert_eq!(test_db.run_text("script", &script.replace("QUERY", query), "state, error"), "succeeded|");
    assert_eq!(test_db.query("select indisvalid from pg_index where indexrelid = 'i'::regclass"), "t");
    test_db.wait_for_rows("select vacuum_count from pg_stat_user_tables where relid = 't'::regclass", "1");
}

#[test]
fn hint_for_gset_passes_a_value_to_a_later_statement() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let hint = extract_hint(&test_db, "sql", "select 6 * 7 as answer \\gset\nselect :answer", "assign it with ");
    let (assignment, read_expression) = hint.trim_end_matches('.').split_once(" and read it with ").unwrap();
    let text = format!("select {}; select {read_expression} as answer", assignment.replace("VALUE", "(6 * 7)"));
    assert_eq!(test_db.run_text("sql", &text, "error, result"), r#"|[{"answer": "42"}]"#);
}

#[test]
fn hints_for_reading_params_return_the_params() {
    let test_db = TestDatabase::new();
    let other_database = format!("{}_other", test_db.name);
    test_db.superuser.query(&format!("create database {other_database}"));
    let _daemon = test_db.start_daemon(&[]);
    let run_job = |text: &str, columns: &str| {
        test_db.create_job("j", "sql", text);
        test_db.wait_for_run(&test_db.query(r#"select submit('j', '{"name": "a"}')"#), columns)
    };
    let expression = extract_hint(&test_db, "sql", "select $1", "Read its params with ");
    assert_eq!(run_job(&format!("select {} as v", expression.trim_end_matches('.')), "result"), r#"[{"v": "a"}]"#);

    test_db.query(&format!("update job set database = '{other_database}'"));
    let expression = run_job("select pgjobd.params()", "substring(error from 'Its params are (.*)[.]')");
    assert_eq!(run_job(&format!("select {expression} ->> 'name' as v"), "result"), r#"[{"v": "a"}]"#);
}

#[test]
fn hint_for_a_java_method_gives_the_java_result() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for (variables, call, expected) in [
        ("a = 'x', b = 'x'", "equals(b)", "true"),
        ("a = 'x', b = 'X'", "equalsIgnoreCase(b)", "true"),
        ("a = 'a', b = 'b'", "compareTo(b)", "-1"),
        ("a = 'abc', b = 'b'", "contains(b)", "true"),
        ("a = [1, 2], b = 3", "contains(b)", "false"),
        ("a = {k: 1}, b = 'k'", "containsKey(b)", "true"),
        ("a = ''", "isEmpty()", "true"),
        ("a = 'abc'", "length()", "3"),
        ("a = [1, 2]", "size()", "2"),
    ] {
        let build_script = |expression: &str| format!("function run() {{ var {variables}; return {expression} }}");
        let equivalent = extract_hint(&test_db, "script", &build_script(&format!("a.{call}")), "Java method: write ");
        assert_eq!(test_db.run_text("script", &build_script(&equivalent), "error, result"), format!("|{expected}"));
    }
    assert_eq!(test_db.run_text("script", "function run() { 'a'.unequals() }", "state, error ~ 'Java'"), "failed|f");
}

#[test]
fn hint_for_for_each_iterates_over_arrays_and_objects() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let build_script = |header: &str| {
        format!("function run() {{ var sum = 0; for (var xs of [[1, 2], {{k: 4}}]) {header} sum += x; return sum }}")
    };
    let header = extract_hint(&test_db, "script", &build_script("for each (var x in xs)"), "Nashorn syntax: write ");
    assert_eq!(test_db.run_text("script", &build_script(&header), "error, result"), "|7");
}

#[test]
fn nashorn_globals_get_a_hint() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("name", "script", "exports.answer = 42");
    let call = extract_hint(&test_db, "script", "load('name'); function run() {}", "exports with ");
    let script = format!("function run() {{ const name = 'name'; return {call}.answer }}");
    assert_eq!(test_db.run_text("script", &script, "error, result"), "|42");
    super::assert_run_fails(&test_db, "script", "function run() { exit(1) }", "return from run");
    super::assert_run_fails(&test_db, "script", "function run() { org.slf4j.LoggerFactory }", "there is no Java here");
}

#[test]
fn replace_all_needs_a_regexp_for_the_nashorn_result() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = r#"function run() { return ["a1".replaceAll("[0-9]", ""), "a1".replaceAll(/[0-9]/g, "")] }"#;
    assert_eq!(test_db.run_text("script", script, "result"), r#"["a1", "a"]"#);
}
