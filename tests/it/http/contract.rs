//! An API client that validates every response against the daemon's own OpenAPI document.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::requests::{Response, create_bearer_header, send_request};
use crate::support::daemon::Daemon;
use crate::support::database::SqlClient;

pub struct ApiClient<'a> {
    pub daemon: &'a Daemon,
    pub authorization: String,
    pub document: Value,
    /// The operations that have returned a success status.
    pub covered_operations: RefCell<BTreeSet<String>>,
}

impl ApiClient<'_> {
    /// Creates a client with a new token for the role of `sql`.
    pub fn new<'a>(daemon: &'a Daemon, sql: &SqlClient) -> ApiClient<'a> {
        let authorization = create_bearer_header(sql);
        let document =
            send_request(daemon, "GET /api/openapi.json", &[("authorization", &authorization)], "").parse_json();
        ApiClient { daemon, authorization, document, covered_operations: RefCell::default() }
    }

    /// Returns each documented operation as a method and a path template.
    pub fn list_operations(&self) -> BTreeSet<String> {
        let paths = self.document["paths"].as_object().unwrap();
        let list_methods =
            |item: &Value| item.as_object().unwrap().keys().map(|key| key.to_uppercase()).collect::<Vec<_>>();
        paths
            .iter()
            .flat_map(|(path, item)| list_methods(item).into_iter().map(move |method| format!("{method} {path}")))
            .collect()
    }

    #[track_caller]
    pub fn call(&self, request_line: &str) -> Response {
        self.send_request(request_line, &[], "")
    }

    /// Asserts that `GET path` returns 200, and returns the JSON body.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let response = self.call(&format!("GET {path}"));
        response.assert_status(200, "");
        response.parse_json()
    }

    /// Returns the run's id.
    #[track_caller]
    pub fn submit_run(&self, body: Value) -> i64 {
        let response = self.send_request("POST /api/runs", &[], &body.to_string());
        response.assert_status(200, "");
        response.parse_json()["id"].as_i64().unwrap()
    }

    /// Returns `field` of each item at `path`, across all pages.
    #[track_caller]
    pub fn list_field_values(&self, path: &str, field: &str) -> Vec<Value> {
        let (mut values, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = self.get(&format!("{path}{}cursor={cursor}", if path.contains('?') { '&' } else { '?' }));
            values.extend(page["items"].as_array().unwrap().iter().map(|item| item[field].clone()));
            match page["next"].as_str() {
                Some(next) => cursor = next.into(),
                None => return values,
            }
        }
    }

    #[track_caller]
    pub fn send_request(&self, request_line: &str, headers: &[(&str, &str)], body: &str) -> Response {
        let response = send_request(
            self.daemon,
            request_line,
            &[headers, &[("authorization", &self.authorization)]].concat(),
            body,
        );
        let (target, query) = request_line.split_once('?').unwrap_or((request_line, ""));
        let matches_target = |operation: &String| {
            let [declared_segments, actual_segments] =
                [operation, target].map(|text| text.split('/').collect::<Vec<_>>());
            declared_segments.len() == actual_segments.len()
                && declared_segments
                    .iter()
                    .zip(actual_segments)
                    .all(|(part, segment)| *part == segment || part.starts_with('{'))
        };
        let name = self
            .list_operations()
            .into_iter()
            .find(matches_target)
            .unwrap_or_else(|| panic!("{request_line} is not in the document"));
        let (method, path) = name.split_once(' ').unwrap();
        let operation = &self.document["paths"][path][method.to_lowercase()];

        let status_keys = [response.status.to_string(), format!("{}XX", response.status / 100)];
        let declared_response = status_keys.iter().find_map(|status| operation["responses"].get(status));
        let declared_response = declared_response.unwrap_or_else(|| panic!("{name} declares no {}", response.status));
        match (declared_response.get("content"), response.get_header("content-type")) {
            (None, _) => assert_eq!(response.text, "", "{name}"),
            (Some(content), "application/json") => {
                self.assert_matches_schema(&content["application/json"]["schema"], &response.parse_json())
            }
            (Some(content), other) => assert!(content.get(other).is_some(), "{name} declares no {other}"),
        }
        if response.status < 300 {
            for (parameter, _) in url::form_urlencoded::parse(query.as_bytes()) {
                let is_parameter =
                    |declaration: &Value| declaration["name"] == *parameter && declaration["in"] == "query";
                assert!(
                    operation["parameters"].as_array().unwrap().iter().any(is_parameter),
                    "{name} declares no {parameter}"
                );
            }
            if let Ok(body) = serde_json::from_str(body) {
                self.assert_matches_schema(&operation["requestBody"]["content"]["application/json"]["schema"], &body);
            }
            self.covered_operations.borrow_mut().insert(name);
        }
        response
    }

    #[track_caller]
    pub fn assert_matches_schema(&self, schema: &Value, value: &Value) {
        if let Err(error) = self.validate_schema(schema, value) {
            panic!("{value} does not match the OpenAPI schema: {error}");
        }
    }

    /// Validates `value` more strictly than the document does: undeclared properties are errors.
    pub fn validate_schema(&self, schema: &Value, value: &Value) -> Result<(), String> {
        assert!(schema.is_object(), "no schema is declared for {value}");
        let mut root = json!({ "components": self.document["components"], "items": schema });
        forbid_undeclared_properties(&mut root, true);
        let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
        compiler.enable_format_assertions();
        compiler.add_resource("urn:answer", root).unwrap();
        let root = compiler.compile("urn:answer", &mut schemas).unwrap();
        schemas.validate(&json!([value]), root).map_err(|error| format!("{error:#}"))
    }
}

/// Adds `unevaluatedProperties` where a component is referenced. An `allOf` member gets none, because the other members
/// declare the remaining properties.
fn forbid_undeclared_properties(schema: &mut Value, is_complete_schema: bool) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| forbid_undeclared_properties(item, is_complete_schema)),
        Value::Object(object) => {
            let is_component_map = object.contains_key("JobDetail");
            object
                .iter_mut()
                .for_each(|(key, child)| forbid_undeclared_properties(child, key != "allOf" && !is_component_map));
            if is_complete_schema && ["$ref", "properties"].iter().any(|key| object.contains_key(*key)) {
                let allows_any_property = object.get("$ref").is_some_and(|name| name == "#/components/schemas/Json");
                object.insert("unevaluatedProperties".into(), allows_any_property.into());
            }
        }
        _ => {}
    }
}
