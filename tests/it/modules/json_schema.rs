//! `module.schema.json`, which editors use, agrees with the parser.

use std::collections::BTreeSet;

use pgjobd::modules::manifest::{UniqueKeyIndex, parse_module};
use serde_json::{Value, json};

const JOB_UUID: &str = "7b0e1d52-6f0a-4c57-9a43-0d1f6e2b8c11";
const TEXT_UUID: &str = "c41f7a90-2d3e-4b6a-8f15-5e9c0a7d3b22";
/// For each section: its key, the schema definition of its entries, and the uuid of its entry in the test module.
const SECTIONS: [(&str, &str, &str); 2] = [("jobs", "job", JOB_UUID), ("textresources", "textresource", TEXT_UUID)];

fn load_schema() -> Value {
    serde_json::from_str(include_str!("../../../module.schema.json")).unwrap()
}

fn build_validator() -> impl Fn(&Value) -> bool {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource("urn:module", load_schema()).unwrap();
    let root = compiler.compile("urn:module", &mut schemas).unwrap();
    move |module| schemas.validate(module, root).is_ok()
}

/// Sets `key` to `value` in a valid module, or removes it for `None`. Returns the module and the parser's errors.
fn parse_with_column(section: &str, uuid: &str, key: &str, value: Option<&Value>) -> (Value, String) {
    let mut module = json!({
        "jobs": {JOB_UUID: {"name": "a", "type": "sql"}},
        "textresources": {TEXT_UUID: {"name": "a", "type": "sql", "value": "select 1"}},
    });
    let entry = module[section][uuid].as_object_mut().unwrap();
    entry.remove(key);
    entry.extend(value.map(|value| (key.to_owned(), value.clone())));
    let parsed =
        parse_module("m.json", &module.to_string(), |_, value| Ok(value.to_owned()), &mut UniqueKeyIndex::default());
    (module, parsed.content.err().unwrap_or_default())
}

fn parse_list_after(prefix: &str, error: &str) -> BTreeSet<String> {
    error.split_once(prefix).map_or(BTreeSet::new(), |(_, list)| list.split(", ").map(str::to_owned).collect())
}

#[test]
fn schema_has_same_keys_enums_and_types_as_parser() {
    let (schema, is_valid) = (load_schema(), build_validator());
    let values = json!([
        null, true, -2147483649_i64, -2147483648_i64, -1, 0, 1, 1.5, 2147483647, 2147483648_i64,
        "", " ", "zzzzzzzzzzzz", [], ["b"], [""], [1], {}, {"a": 1},
    ]);
    for (section, entry, uuid) in SECTIONS {
        let columns = schema["$defs"][entry]["properties"].as_object().unwrap();
        let (module, error) = parse_with_column(section, uuid, "zzzzzzzzzzzz", Some(&json!(1)));
        assert!(!is_valid(&module));
        assert_eq!(parse_list_after("the keys are ", &error), columns.keys().cloned().collect());

        for (key, column) in columns {
            let list_keyword_values = |keyword: &str| column[keyword].as_array().into_iter().flatten();
            let choices = list_keyword_values("enum").filter_map(Value::as_str).map(str::to_owned).collect();
            let (_, error) = parse_with_column(section, uuid, key, Some(&json!("zzzzzzzzzzzz")));
            assert_eq!(parse_list_after("use one of ", &error), choices, "{entry}.{key}");
            for example in list_keyword_values("examples") {
                let (module, error) = parse_with_column(section, uuid, key, Some(example));
                assert!(is_valid(&module) && error.is_empty(), "{entry}.{key} = {example}: {error}");
            }

            for value in values.as_array().unwrap().iter().map(Some).chain([None]) {
                let (module, error) = parse_with_column(section, uuid, key, value);
                // The schema has no list of time zones, and does not compare one entry with another.
                let is_column_error = error.contains(&format!(": {key:?} ")) && !error.contains("unknown timezone");
                let results_agree = if is_valid(&module) { !is_column_error } else { !error.is_empty() };
                assert!(results_agree, "{entry}.{key} = {value:?}: {error:?}");
            }
        }
    }
}

#[test]
fn example_modules_are_valid() {
    let is_valid = build_validator();
    let directories = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/modules")).unwrap();
    let files = directories
        .flat_map(|directory| directory.unwrap().path().read_dir())
        .flatten()
        .map(|file| file.unwrap().path());
    let modules: Vec<_> = files.filter(|file| file.extension().is_some_and(|extension| extension == "json")).collect();
    assert!(!modules.is_empty());
    for file in modules {
        assert!(is_valid(&serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap()), "{file:?}");
    }
}
