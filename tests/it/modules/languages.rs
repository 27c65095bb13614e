//! `textresource.language`: its default, its validation, and its effect on text versions and module digests.

use std::path::Path;

use pgjobd::modules::loader::{parse_inline_module, scan_directory};
use serde_json::{Value, json};

use super::check::LIMITS;
use super::installation::{ModulesDirectory, build_module};
use crate::support::database::TestDatabase;
use crate::support::postgres::run_process;

const CURRENT_LANGUAGES_SQL: &str = "select name, language from text_version where current order by 1";
/// Valid in both languages.
const SCRIPT: &str = "function run() { return 1; }";

/// Builds the module `shop`. Each element of `scripts` is the name of a job and the url of its text.
pub fn build_script_module(scripts: &[(&str, &str)]) -> Value {
    let jobs: Vec<_> = scripts.iter().zip(1..).map(|((name, url), number)| (number, *name, *url)).collect();
    serde_json::from_str(&build_module("shop-1.0", &jobs).to_string().replace(r#""sql""#, r#""script""#)).unwrap()
}

fn set_language(module: &mut Value, name: &str, language: &str) {
    let mut texts = module["textresources"].as_object_mut().unwrap().values_mut();
    texts.find(|text| text["name"] == name).unwrap()["language"] = language.into();
}

/// Returns a directory whose module has each combination of a url and a `language`, and the expected result of
/// `CURRENT_LANGUAGES_SQL`.
fn create_mixed_directory() -> (ModulesDirectory, Value, &'static str) {
    let directory = ModulesDirectory::new();
    let scripts = [("a", "a.js"), ("b", "b.ts"), ("c", "classpath:/c.MTS "), ("d", "b.ts"), ("e", "a.js")];
    let mut module = build_script_module(&scripts);
    set_language(&mut module, "d", "javascript");
    set_language(&mut module, "e", " TypeScript ");
    for file in ["a.js", "b.ts", "c.MTS"] {
        directory.save_file(file, SCRIPT);
    }
    directory.save_file("shop.json", &module);
    (directory, module, "a|javascript\nb|typescript\nc|typescript\nd|javascript\ne|typescript")
}

#[test]
fn language_is_normalized_and_validated() {
    let test_db = TestDatabase::new();
    test_db.query(
        "insert into textresource (name, type, language, value)
         values ('a', 'script', null, ';'), ('b', 'script', ' TypeScript ', ';'), ('c', 'sql', null, ';')",
    );
    assert_eq!(test_db.query(CURRENT_LANGUAGES_SQL), "a|javascript\nb|typescript\nc|");
    test_db.assert_query_fails(
        "update textresource set language = 'python' where name = 'a'",
        "language must be javascript or typescript",
    );
    test_db.assert_query_fails(
        "update textresource set language = 'typescript' where name = 'c'",
        "language must be null unless type is script",
    );
}

#[test]
fn change_of_language_alone_makes_new_version() {
    let test_db = TestDatabase::new();
    test_db.create_job("a", "script", SCRIPT);
    let get_version = || test_db.query("select version from text_version where current");
    let javascript_version = get_version();
    let version_in_0_1_0 = test_db.query(&format!("select left(encode(sha256('script {SCRIPT}'), 'hex'), 20)"));
    assert_eq!(javascript_version, version_in_0_1_0);

    test_db.query("update textresource set language = 'typescript'");
    assert_ne!(get_version(), javascript_version);
    test_db.query("update textresource set language = 'javascript'");
    assert_eq!(get_version(), javascript_version);
}

#[test]
fn schedule_and_submit_text_accept_type_typescript() {
    let test_db = TestDatabase::new();
    let state_sql = "select j.type, t.type, t.language from job j, text_version t where t.current";
    for (job_type, expected) in
        [(" TypeScript", "script|script|typescript"), ("sql", "sql|sql|"), ("script", "script|script|javascript")]
    {
        test_db.create_job("a", job_type, SCRIPT);
        assert_eq!(test_db.query(state_sql), expected);
    }
    test_db.query("select submit_text('typescript', ';')");
    assert_eq!(test_db.query("select type, language from text_version where name = ''"), "script|typescript");
}

#[test]
fn url_extension_sets_default_language_in_directory() {
    let (test_db, (directory, mut module, expected)) = (TestDatabase::new(), create_mixed_directory());
    let _daemon = directory.start_daemon(&test_db);
    test_db.wait_for_rows(CURRENT_LANGUAGES_SQL, expected);

    set_language(&mut module, "a", "typescript");
    directory.save_file("shop.json", &module);
    test_db.wait_for_rows(CURRENT_LANGUAGES_SQL, &expected.replace("a|javascript", "a|typescript"));
}

#[test]
fn deploy_keeps_language_of_url() {
    let (test_db, (directory, _, expected)) = (TestDatabase::new(), create_mixed_directory());
    run_process(test_db.build_command(&test_db.name).arg("deploy").arg(directory.get_path("shop.json")));
    assert_eq!(test_db.query(CURRENT_LANGUAGES_SQL), expected);
    let details = run_process(test_db.build_command(&test_db.name).args(["show", "b", "--json"]));
    assert_eq!(serde_json::from_str::<Value>(&details).unwrap()["language"], "typescript");
}

#[test]
fn default_language_follows_change_of_url() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    directory.save_file("a.js", SCRIPT);
    directory.save_file("a.ts", SCRIPT);
    let _daemon = directory.start_daemon(&test_db);
    test_db.query("insert into textresource (name, type, method, value) values ('a', 'script', 'url', 'a.js')");
    test_db.wait_for_rows(CURRENT_LANGUAGES_SQL, "a|javascript");
    test_db.query("update textresource set value = 'a.ts'");
    test_db.wait_for_rows(CURRENT_LANGUAGES_SQL, "a|typescript");
}

#[test]
fn reload_detects_language_that_changed_without_triggers() {
    let test_db = TestDatabase::new();
    test_db.create_job("a", "script", SCRIPT);
    test_db.superuser.query("set session_replication_role = replica; update textresource set language = 'typescript'");
    test_db.start_daemon(&[]).reload();
    assert_eq!(test_db.query(CURRENT_LANGUAGES_SQL), "a|typescript");
}

#[test]
fn invalid_language_in_module_is_rejected() {
    for (text, expected) in [
        (json!({"type": "script", "language": "typscript", "value": ";"}), r#"did you mean "typescript"?"#),
        (json!({"type": "sql", "language": "typescript", "value": ";"}), "applies only to the type script"),
        (json!({"type": "script", "value": "jobs/a.ts"}), r#"names a file; add "method": "url""#),
    ] {
        let mut module = json!({"textresources": {"c41f7a90-2d3e-4b6a-8f15-5e9c0a7d3b22": text}});
        module["textresources"]["c41f7a90-2d3e-4b6a-8f15-5e9c0a7d3b22"]["name"] = "a".into();
        let error = parse_inline_module("shop.json", &module.to_string(), &LIMITS).content.unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn digest_of_module_without_language_is_unchanged() {
    let directory = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/shop"));
    let module = scan_directory(directory, &LIMITS).unwrap().remove(0).content.unwrap();
    assert_eq!(&module.digest[..12], "a9283b0d53bf");
}
