//! Module files: parsing, validation errors, and `pgjobd check`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use pgjobd::modules::loader::{FileLimits, ModuleParseResult, ParsedModule, read_url, scan_directory};
use pgjobd::modules::manifest::{UniqueKeyIndex, parse_module};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const LIMITS: FileLimits = FileLimits { module_bytes: 16 << 20, text_bytes: 4 << 20 };
const SHOP_JSON: &str = include_str!("../../data/shop/shop.json");
const SHOP_SQL: &str = include_str!("../../data/shop/jobs/purge-drafts.sql");
const SHOP_SCRIPT: &str = include_str!("../../data/shop/jobs/check-payments.js");
const FIRST_UUID: &str = "7b0e1d52-6f0a-4c57-9a43-0d1f6e2b8c11";
const SECOND_UUID: &str = "0a6f3c1e-52b7-4d08-8c39-7e1b4f9d2a60";

fn write_file(directory: impl AsRef<Path>, name: &str, content: impl AsRef<[u8]>) {
    let path = directory.as_ref().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Creates a modules directory with the sample's two text files, and `json` as `shop.json`.
fn create_shop_directory(json: &str) -> TempDir {
    let directory = TempDir::new().unwrap();
    write_file(&directory, "shop.json", json);
    write_file(&directory, "jobs/purge-drafts.sql", SHOP_SQL);
    write_file(&directory, "jobs/check-payments.js", SHOP_SCRIPT);
    directory
}

fn scan_modules(directory: impl AsRef<Path>) -> Vec<ModuleParseResult> {
    scan_directory(directory.as_ref(), &LIMITS).unwrap()
}

fn load_module(directory: impl AsRef<Path>) -> Result<ParsedModule, String> {
    scan_modules(directory).remove(0).content
}

#[track_caller]
fn create_edited_shop(from: &str, to: &str) -> TempDir {
    assert!(SHOP_JSON.contains(from), "{from}");
    create_shop_directory(&SHOP_JSON.replacen(from, to, 1))
}

/// Builds a module with one inline text resource for each value in `modules`.
fn build_inline_module(modules: &[Option<&str>]) -> String {
    let entries = modules.iter().map(|module| {
        let uuid = uuid::Uuid::new_v4().to_string();
        (uuid.clone(), json!({"name": uuid, "type": "sql", "value": "select 1", "module": module}))
    });
    json!({"textresources": entries.collect::<serde_json::Map<_, _>>()}).to_string()
}

#[test]
fn module_serializes_every_column_with_full_precision() {
    let serialized = serde_json::to_string(&load_module(create_shop_directory(SHOP_JSON)).unwrap()).unwrap();
    assert!(serialized.contains(r#""params":{"grace":"3 days","limit":12345678901234567890.10}"#), "{serialized}");
    let module: Value = serde_json::from_str(&serialized).unwrap();
    assert_eq!((&module["name"], &module["version"]), (&json!("web-shop"), &json!("1.0.0")));
    assert_eq!(
        module["jobs"][0],
        json!({
            "uuid": FIRST_UUID, "name": "purge-drafts", "type": "sql", "interval": "cron:15 */5 * * * ?",
            "enabled": null, "module": "web-shop-1.0.0", "resource": null, "timezone": null, "catch_up": null,
            "params": null, "concurrency": null, "timeout": null, "retries": null, "on_crash": null, "priority": null,
            "owner": null, "callers": null, "database": null, "after": null, "dataset": null, "sources": null,
            "vars": null, "on_failure": null,
        })
    );
    assert_eq!(
        module["textresources"][0],
        json!({
            "uuid": "c41f7a90-2d3e-4b6a-8f15-5e9c0a7d3b22", "name": "purge-drafts", "type": "sql", "method": "url",
            "value": "classpath:/jobs/purge-drafts.sql", "module": "web-shop-1.0.0", "owner": null, "text": SHOP_SQL,
        })
    );
}

#[test]
fn digest_ignores_formatting_differences() {
    let get_digest = |directory| load_module(directory).unwrap().digest;
    let expected_digest = get_digest(create_shop_directory(SHOP_JSON));

    let to_windows_text = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let directory = create_shop_directory(&to_windows_text(SHOP_JSON));
    write_file(&directory, "jobs/purge-drafts.sql", to_windows_text(SHOP_SQL));
    write_file(&directory, "jobs/check-payments.js", SHOP_SCRIPT.replace('\n', "\r"));
    fs::rename(directory.path().join("shop.json"), directory.path().join("Läden 店.JSON")).unwrap();
    assert_eq!(get_digest(directory), expected_digest);

    for (from, to) in [
        (r#""sql""#, r#"" SQL ""#),
        (r#""url""#, r#""Url""#),
        (r#""retries": 3"#, r#""retries": 3.0"#),
        ("Europe/Berlin", "europe/berlin "),
        (FIRST_UUID, &FIRST_UUID.to_uppercase()),
        ("ü", r"\u00fc"),
        (r#"{"limit": "#, "{\n\t\"limit\" : "),
        (r#""retries": 3"#, &format!(r#""retries": "3", "owner": null, "uuid": "{SECOND_UUID}""#)),
    ] {
        assert_eq!(get_digest(create_edited_shop(from, to)), expected_digest, "{to}");
    }

    assert_ne!(get_digest(create_edited_shop("890.10", "890.11")), expected_digest);
    let directory = create_shop_directory(SHOP_JSON);
    write_file(&directory, "jobs/purge-drafts.sql", "select 1");
    assert_ne!(get_digest(directory), expected_digest);
}

#[test]
fn error_names_location_cause_and_fix() {
    let retries_json = r#""retries": 3"#;
    for (original, replacement, location, expected) in [
        (r#"prüfen","#, r#"prüfen" x"#, "10:32", "invalid JSON: expected `,` or `}`"),
        ("0\"\n    },", "0\",\n    },", "8:5", "remove the comma"),
        (SECOND_UUID, FIRST_UUID, "9:5", "duplicate uuid"),
        (SECOND_UUID, &FIRST_UUID.to_uppercase(), "9:5", r#"the same as job "purge-drafts""#),
        (SECOND_UUID, "payments", "9:5", "is not a uuid"),
        (retries_json, r#""retries": 3, "retries": 4"#, "17:21", r#"duplicate key "retries""#),
        (retries_json, r#""retrys": 3"#, "17:7", r#"unknown key "retrys"; did you mean "retries"?"#),
        (retries_json, r#""retry": 3"#, "17:7", r#"did you mean "retries"?"#),
        (retries_json, r#""Schedule": "@daily""#, "17:7", r#"did you mean "interval"?"#),
        (retries_json, r#""cron": "@daily""#, "17:7", r#"did you mean "interval"?"#),
        (retries_json, r#""retries": -1"#, "17:18", "whole number from 0"),
        (retries_json, r#""catch_up": "never""#, "17:19", "use one of once, skip, all"),
        (retries_json, r#""callers": "app""#, "17:18", "array of names"),
        (retries_json, r#""owner": "app""#, "17:16", r#"has no owner, and the job the owner "app""#),
        (retries_json, r#""resource": "purge-drafts""#, "11:15", "has the type sql, and the job script"),
        ("purge-drafts", "purge-draft", "4:15", r#"is not in this module; did you mean "purge-drafts"?"#),
        (r#""type": "sql","#, "", "3:5", r#"job "purge-drafts": "type" is missing"#),
        ("cron:15", "cron:99", "6:19", "second field"),
        ("Berlin", "Berlinn", "13:19", r#"did you mean "Europe/Berlin"?"#),
        ("5 minutes", "5 minuets", "16:18", r#"did you mean "minute"?"#),
        ("5 minutes", "soon", "16:18", "has no number"),
        ("3 days", r"\u0000", "15:17", "U+0000"),
        (r#""grace""#, r#""limit""#, "15:17", r#"duplicate key "limit""#),
        (r#""jobs""#, r#""Job""#, "2:3", r#"unknown section "Job"; did you mean "jobs"?"#),
        ("drafts.sql", "draft.sql", "26:16", r#"did you mean "purge-drafts.sql"?"#),
        (r#""method": "url","#, "", "26:16", r#"add "method": "url""#),
        (r#""value": "jobs/check-payments.js","#, "", "29:5", r#""value" is missing"#),
        (
            "\"zahlung-prüfen\",\n      \"type\": \"script\"",
            r#""purge-drafts", "type": "sql""#,
            "10:15",
            "duplicate name",
        ),
    ] {
        let error = load_module(create_edited_shop(original, replacement)).unwrap_err();
        assert!(
            error.starts_with(&format!("shop.json:{location}: ")) && error.contains(expected),
            "{replacement}: {error}"
        );
        assert_eq!(error.lines().count(), 1, "{error}");
    }
}

#[test]
fn inline_text_that_is_only_file_name_is_rejected() {
    let load_with_text = |value: &str| {
        load_module(create_shop_directory(
            &build_inline_module(&[None]).replace(r#""select 1""#, &json!(value).to_string()),
        ))
    };
    for name in ["parts.sql", " jobs/Größe-1.0.SQL\n", r"..\jobs\a_b.js"] {
        assert!(load_with_text(name).unwrap_err().contains(r#"add "method": "url""#), "{name}");
    }
    for code in ["select t.sql", "select 1 -- parts.sql", "vacuum", "run=lib.js"] {
        assert!(load_with_text(code).is_ok(), "{code}");
    }
}

#[test]
fn errors_are_reported_in_order_up_to_100() {
    let errors =
        load_module(create_shop_directory(&SHOP_JSON.replace("cron:15", "cron:99").replace("retries", "tries")))
            .unwrap_err();
    let locations: Vec<_> = errors.lines().map(|line| line.split(": ").next().unwrap()).collect();
    assert_eq!(locations, ["shop.json:6:19", "shop.json:17:7"]);

    let errors =
        load_module(create_shop_directory(&build_inline_module(&[None; 130]).replace(r#""sql""#, r#""perl""#)))
            .unwrap_err();
    assert_eq!(errors.lines().skip(100).collect::<Vec<_>>(), ["shop.json: and 30 more"]);
}

#[test]
fn dependency_cycle_within_module_is_rejected() {
    let load_with_edges = |first_column: &str, second_column: &str| {
        let mut module: Value = serde_json::from_str(SHOP_JSON).unwrap();
        let names = [FIRST_UUID, SECOND_UUID].map(|uuid| module["jobs"][uuid]["name"].clone());
        module["jobs"][FIRST_UUID][first_column] = json!(["in another module", names[1]]);
        module["jobs"][SECOND_UUID][second_column] = json!([names[0]]);
        load_module(create_shop_directory(&module.to_string()))
    };
    assert!(load_with_edges("after", "vars").is_ok());
    for (first_column, second_column) in [("after", "after"), ("sources", "after")] {
        let errors = load_with_edges(first_column, second_column).unwrap_err();
        assert!(errors.lines().count() == 1 && errors.contains("it depends on itself, through"), "{errors}");
    }
    let self_dependency = load_module(create_edited_shop(
        r#""name": "purge-drafts","#,
        r#""name": "purge-drafts", "after": [" purge-drafts"],"#,
    ));
    assert!(self_dependency.unwrap_err().contains(r#"through "purge-drafts" in its after"#));
}

#[test]
fn unknown_sections_get_warning() {
    let scanned = scan_modules(create_edited_shop("{", r#"{"$schema": "module.json", "webresources": {},"#)).remove(0);
    assert_eq!(scanned.content.unwrap().jobs.len(), 2);
    assert_eq!(scanned.warnings, [r#"shop.json:1:28: the section "webresources" is ignored"#]);
    assert!(
        load_module(create_edited_shop("textresources", "text_resource"))
            .unwrap_err()
            .contains(r#"did you mean "textresources"?"#)
    );
}

#[test]
fn name_and_version_come_from_the_entries() {
    for (modules, name, version) in [
        (&[Some("web-shop-1.0.0-rc1"), None][..], "web-shop", "1.0.0-rc1"),
        (&[Some("tax-2027-1.0")], "tax-2027", "1.0"),
        (&[Some("login-2fa-v3")], "login-2fa", "v3"),
        (&[Some("s3-sync")], "s3-sync", ""),
        (&[Some("a-1.9"), Some("a-1.10"), Some("a-1.10-rc1")], "a", "1.10"),
        (&[None], "shop", ""),
    ] {
        let module = load_module(create_shop_directory(&build_inline_module(modules))).unwrap();
        assert_eq!((&*module.name, &*module.version), (name, version));
    }
    assert!(
        load_module(create_shop_directory(&build_inline_module(&[Some("a-1"), Some("b-1")])))
            .unwrap_err()
            .contains("a file defines one module")
    );
}

#[test]
fn conflict_between_files_fails_later_file() {
    let renamed = SHOP_JSON.replace("web-shop", "other");
    for (duplicate_json, expected) in [
        (SHOP_JSON, r#"the module "web-shop" is also in shop.json"#),
        (&renamed, &format!("duplicate uuid {FIRST_UUID}, the same as an entry in shop.json")),
        (&renamed.replace("-4", "-5"), r#"job "purge-drafts": duplicate name, the same as an entry in shop.json"#),
    ] {
        let directory = create_shop_directory(SHOP_JSON);
        write_file(&directory, "team/copy.json", duplicate_json);
        let scanned = scan_modules(directory);
        let error = scanned[1].content.as_ref().unwrap_err();
        assert!(
            scanned[0].content.is_ok() && error.starts_with("team/copy.json:") && error.contains(expected),
            "{error}"
        );
    }
}

#[test]
fn scan_descends_one_level_and_follows_kubernetes_symlinks() {
    let directory = TempDir::new().unwrap();
    let root = directory.path();
    fs::rename(create_shop_directory(SHOP_JSON).keep(), root.join("..2027_01_01")).unwrap();
    for (link, target) in [("..data", "..2027_01_01"), ("shop.json", "..data/shop.json"), ("jobs", "..data/jobs")] {
        symlink(target, root.join(link)).unwrap();
    }
    for name in ["b/b.json", "b/c/deep.json", "b/.draft.json", "a.json.bak"] {
        write_file(root, name, build_inline_module(&[None]));
    }
    write_file(root, "a.json", "{");
    let outcomes: Vec<_> =
        scan_modules(root).into_iter().map(|scanned| (scanned.source, scanned.content.is_ok())).collect();
    assert_eq!(outcomes, [("a.json".into(), false), ("b/b.json".into(), true), ("shop.json".into(), true)]);
    assert!(scan_directory(&root.join("absent"), &LIMITS).unwrap_err().to_string().contains("absent"));
}

#[test]
fn url_is_resolved_relative_to_module_first() {
    let directory = create_shop_directory(SHOP_JSON);
    fs::remove_file(directory.path().join("shop.json")).unwrap();
    write_file(&directory, "team/shop.json", SHOP_JSON.replace("check-payments", "zahlung-prüfen"));
    write_file(&directory, "team/jobs/purge-drafts.sql", "select 'beside'");
    write_file(&directory, "jobs/zahlung-prüfen.js", SHOP_SCRIPT);
    let texts: Vec<_> = load_module(directory).unwrap().textresources.into_iter().map(|entry| entry.text).collect();
    assert_eq!(texts, ["select 'beside'", SHOP_SCRIPT]);
}

#[test]
fn read_url_accepts_only_valid_text_inside_modules_directory() {
    let parent_directory = TempDir::new().unwrap();
    let directory = parent_directory.path().join("modules");
    write_file(&parent_directory, "outside.sql", "select 1");
    write_file(&directory, "jobs/good.sql", "select 2");
    write_file(&directory, "latin1.sql", b"--\nselect '\xfc'");
    write_file(&directory, "little.sql", b"\xff\xfe-\0-\0");
    write_file(&directory, "big.sql", b"\xfe\xff\0-\0-");
    write_file(&directory, "zero.sql", "select \0");
    write_file(&directory, "empty.sql", "\u{feff}\r\n");
    write_file(&directory, "large.sql", "-".repeat(21));
    symlink("../outside.sql", directory.join("link.sql")).unwrap();
    let read_text = |url| read_url(url, &directory, &FileLimits { text_bytes: 20, ..LIMITS });
    for url in ["classpath:/jobs/good.sql", " Classpath:jobs/good.sql ", "./jobs/good.sql", r"jobs\good.sql"] {
        assert_eq!(read_text(url).unwrap(), "select 2");
    }
    for (url, expected) in [
        ("../outside.sql", "outside the modules directory"),
        ("classpath:/../outside.sql", "outside the modules directory"),
        ("link.sql", "outside the modules directory"),
        (parent_directory.path().join("outside.sql").to_str().unwrap(), "write classpath:/path"),
        ("file:jobs/good.sql", "write classpath:/path"),
        ("jobs", "not a regular file"),
        ("latin1.sql", "latin1.sql:2:9: invalid UTF-8"),
        ("little.sql", "little.sql: the file is UTF-16; save it as UTF-8"),
        ("big.sql", "is UTF-16"),
        ("zero.sql", "zero.sql:1:8: U+0000"),
        ("empty.sql", "is empty"),
        ("large.sql", "21 bytes is over the limit of 20"),
    ] {
        let error = read_text(url).unwrap_err();
        assert!(error.contains(expected), "{url}: {error}");
    }
}

#[test]
fn size_limits_apply_to_module_file_and_inline_text() {
    let directory = create_shop_directory(&build_inline_module(&[None]));
    for limits in [FileLimits { module_bytes: 7, ..LIMITS }, FileLimits { text_bytes: 7, ..LIMITS }] {
        assert!(
            scan_directory(directory.path(), &limits)
                .unwrap()
                .remove(0)
                .content
                .unwrap_err()
                .contains("over the limit of 7")
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1_000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_edit_parses_or_gives_errors_that_name_the_file(
        start in 0..SHOP_JSON.len(), removed in 0..12usize, inserted in r#"([-{}\[\]",:\n0é ]|null|\\ud800|\\u0000|\\n){0,3}"#,
    ) {
        let (start, end) = (SHOP_JSON.floor_char_boundary(start), SHOP_JSON.floor_char_boundary(start + removed));
        let json = format!("{}{inserted}{}", &SHOP_JSON[..start], &SHOP_JSON[end..]);
        match parse_module("shop.json", &json, |_, value| Ok(value.to_owned()), &mut UniqueKeyIndex::default()).content {
            Ok(module) => prop_assert!(!serde_json::to_string(&module).unwrap().contains(r"\u0000")),
            Err(errors) => prop_assert!(errors.lines().all(|line| line.starts_with("shop.json:")), "{errors}"),
        }
    }
}

#[test]
fn markdown_fence_is_reported_in_module_and_text() {
    let add_fence = |text: &str| format!("```json\n{text}\n```\n");
    let fenced_text_file = create_shop_directory(SHOP_JSON);
    write_file(&fenced_text_file, "jobs/purge-drafts.sql", format!("\r\n{}", add_fence(SHOP_SQL)));
    let fenced_inline_text = build_inline_module(&[None]).replace("select 1", r"```sql\nselect 1\n```");
    for (directory, location) in [
        (create_shop_directory(&add_fence(SHOP_JSON)), "shop.json:1:1"),
        (create_shop_directory(&format!("Here is the module:\n\n  {}", add_fence(SHOP_JSON))), "shop.json:3:3"),
        (create_shop_directory(&format!("{SHOP_JSON}```\n")), "shop.json:38:1"),
        (fenced_text_file, "purge-drafts.sql:2:1"),
        (create_shop_directory(&fenced_inline_text), "text resource"),
    ] {
        let error = load_module(directory).unwrap_err();
        assert!(error.contains(location) && error.contains("Markdown code fence"), "{location}: {error}");
    }
    assert!(
        load_module(create_shop_directory(&build_inline_module(&[None]).replace("select 1", r"select '\n```'")))
            .is_ok()
    );
}

#[test]
fn json_syntax_error_names_its_cause() {
    for (replacement, expected) in [
        (r#""retries": NaN"#, "17:18: invalid JSON: NaN is not a JSON value"),
        (r#""enabled": True"#, "17:18: invalid JSON: True is not a JSON value"),
        ("retries: 3", "17:7: invalid JSON: the key retries needs double quotes"),
        ("'retries': 3", "17:7: invalid JSON: found ' as a quotation mark"),
        ("“retries”: 3", "17:7: invalid JSON: found “ as a quotation mark"),
        ("\"retries\":\u{a0}3", "17:17: invalid JSON: found the invisible character U+00A0"),
        ("# retries", "17:7: invalid JSON: JSON has no comments"),
        ("<<<<<<< HEAD", "17:7: invalid JSON: found a merge conflict marker"),
        ("\"resource\": \"a\nb\"", "a string contains a line break"),
        (r#""resource": "jobs\a.sql""#, r"write a backslash as \\"),
    ] {
        let error = load_module(create_edited_shop(r#""retries": 3"#, replacement)).unwrap_err();
        assert!(error.contains(expected), "{replacement}: {error}");
    }
}

#[test]
fn check_accepts_file_or_directory_and_exits_1_on_error() {
    let directory = create_shop_directory(SHOP_JSON);
    let run_check = |args: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pgjobd"));
        let output =
            command.arg("check").args(args).current_dir(&directory).env_remove("PGJOBD_MODULES").output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    let assert_check = |args: &[&str], expected_code, expected_text: &str| {
        let outcome = run_check(args);
        assert!(outcome.0 == expected_code && outcome.1.contains(expected_text), "{args:?}: {outcome:?}");
    };
    assert_check(&["."], 0, "shop.json: ok: web-shop 1.0.0, 2 jobs, 2 text resources");
    assert_check(&["absent.json"], 1, "pgjobd: cannot read absent.json");
    assert_check(&["jobs"], 1, "no *.json file in jobs");

    write_file(&directory, "team/shop.json", SHOP_JSON);
    assert_check(&["shop.json"], 0, "shop.json: ok");
    assert_check(&["."], 1, "pgjobd: 1 of 2 modules failed");
    assert_check(&["team/shop.json"], 1, "there is no file");
    assert_check(&["team/shop.json", "--modules", "."], 0, "team/shop.json: ok");
}
