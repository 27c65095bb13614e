//! Fuzzing of the module manifest parser.

use pgjobd::modules::manifest::{ParsedModule, UniqueKeyIndex, normalize_text, parse_module};

use super::fuzz_parser;
use crate::support::database::{TestDatabase, quote_literal};

const MANIFEST_WITH_ALL_VALUE_TYPES: &str = r#"{"jobs": {"7b0e1d526f0a4c579a430d1f6e2b8c11": {
"name": "a", "type": "sql", "module": "m-1.0-rc1", "interval": "every 2 hours", "timezone": "Asia/Tokyo", "retries": 3,
"timeout": "1 hour 30 min", "params": {"n": [1.5e3, 1e131071, -1.5E-16382, -0.25, {"é": "\ud83d\ude00"}]}, "callers": ["b"], "enabled": true}},
"textresources": {"c41f7a902d3e4b6a8f155e9c0a7d3b22": {"name": "a", "type": "sql", "value": "select 1", "module": "m-2"}}}"#;

#[rustfmt::skip]
const DICTIONARY: &[&str] = &[
    "{", "}", "[", "]", ":", ",", "null", "{}", "[]", r#""""#, r"\u0000", r"\ud800", r"\n", r"\u00e9", "e131072", "e-16383", "-v", "//",
    r#""name": "a","#, r#""uuid": null,"#, r#""after": ["a"],"#, r#""dataset": true,"#, r#""\udc00": 1,"#,
];

fn parse_manifest(json: &str) -> Result<ParsedModule, String> {
    parse_module("m.json", &normalize_text(json), |_, value| Ok(value.to_owned()), &mut UniqueKeyIndex::default())
        .content
}

#[test]
fn manifest_yields_located_errors_or_values_storable_in_postgresql() {
    let corpus = [
        MANIFEST_WITH_ALL_VALUE_TYPES,
        include_str!("../../../modules/example/example.json"),
        include_str!("../../../modules/pipeline/pipeline.json"),
    ];
    let test_db = TestDatabase::create_empty(crate::support::postgres::Postgres::get_shared());
    fuzz_parser(&corpus, DICTIONARY, |json| match parse_manifest(json) {
        Ok(module) => {
            assert_eq!(parse_manifest(&format!("\u{feff}\r\n {json}\r\n")).unwrap().digest, module.digest);
            let texts = module.textresources.iter().map(|text| &text.text);
            assert!(module.jobs.iter().map(|job| &job.name).chain(texts).all(|text| !text.contains('\0')));
            for params in module.jobs.iter().filter_map(|job| job.params.as_ref()) {
                assert_eq!(test_db.query(&format!("select jsonb_typeof({})", quote_literal(params.0.get()))), "object");
            }
            true
        }
        Err(errors) => {
            assert!(!errors.is_empty() && errors.lines().all(|line| line.starts_with("m.json:")), "{errors}");
            false
        }
    });
}
