//! A JSON document that is parsed into slices of its source text, with the errors and warnings found in it.
//!
//! Unlike `serde_json::Value`, raw slices preserve source offsets, numeric precision and duplicate keys.

use std::collections::HashSet;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::syntax;
use crate::domain::display::format_source_location;

/// A generated file can repeat one error thousands of times. Diagnostics beyond this limit are only counted.
const MAX_DIAGNOSTICS: usize = 100;

pub(super) struct JsonDocument<'a> {
    pub source: &'a str,
    json: &'a str,
    errors: Diagnostics,
    warnings: Diagnostics,
}

/// A key of an object, with its value.
pub(super) struct JsonMember<'a> {
    pub name: String,
    pub key: &'a RawValue,
    pub value: &'a RawValue,
}

/// An object's members in source order, including duplicate keys.
pub(super) struct JsonMembers<'a>(pub Vec<JsonMember<'a>>);

/// A bounded list of messages, each with its byte offset if it has a source location.
#[derive(Default)]
struct Diagnostics {
    messages: Vec<(Option<usize>, String)>,
    dropped_count: usize,
}

impl<'a> JsonDocument<'a> {
    pub fn new(source: &'a str, json: &'a str) -> Self {
        JsonDocument { source, json, errors: Diagnostics::default(), warnings: Diagnostics::default() }
    }

    /// Returns the top-level members, or an empty list after a syntax error.
    pub fn read_root(&mut self) -> Vec<JsonMember<'a>> {
        match serde_json::from_str(self.json) {
            Ok(root) => self
                .read_unique_members(root, r#"a module must be an object with "jobs" and "textresources""#)
                .unwrap_or_default(),
            Err(error) => {
                self.add_syntax_error(&error);
                Vec::new()
            }
        }
    }

    /// Returns the members of `object`, including duplicates. Records `type_error` if `object` is not a JSON object.
    pub fn read_members(&mut self, object: &'a RawValue, type_error: &str) -> Option<Vec<JsonMember<'a>>> {
        let members = serde_json::from_str::<JsonMembers>(object.get());
        members.map(|members| members.0).inspect_err(|_| self.add_error(object, type_error.to_owned())).ok()
    }

    /// Like [`Self::read_members`], but also records an error for each duplicate key.
    pub fn read_unique_members(&mut self, object: &'a RawValue, type_error: &str) -> Option<Vec<JsonMember<'a>>> {
        let members = self.read_members(object, type_error)?;
        let mut seen_names = HashSet::new();
        for duplicate in members.iter().filter(|member| !seen_names.insert(member.name.as_str())) {
            self.add_error(
                duplicate.key,
                format!("duplicate key {:?}; remove or change one of the two", duplicate.name),
            );
        }
        Some(members)
    }

    /// Records an error at `location`, which is a slice of this document, or `None` for the entire file.
    pub fn add_error(&mut self, location: impl Into<Option<&'a RawValue>>, message: String) {
        self.errors.push(location.into().map(|location| self.get_offset(location)), message);
    }

    pub fn add_warning(&mut self, location: &'a RawValue, message: String) {
        self.warnings.push(Some(self.get_offset(location)), message);
    }

    /// Returns whether further errors are only counted, so that callers can skip computing suggestions.
    pub fn is_error_limit_reached(&self) -> bool {
        self.errors.messages.len() == MAX_DIAGNOSTICS
    }

    /// Returns the formatted errors and warnings, each in source order.
    pub fn finish(self) -> (Vec<String>, Vec<String>) {
        (self.errors.format_lines(self.source, self.json), self.warnings.format_lines(self.source, self.json))
    }

    fn get_offset(&self, slice: &RawValue) -> usize {
        slice.get().as_ptr().addr() - self.json.as_ptr().addr()
    }

    fn add_syntax_error(&mut self, error: &serde_json::Error) {
        let (offset, message) = syntax::explain_error(self.json, error);
        self.errors.push(Some(offset), format!("invalid JSON: {message}"));
    }
}

impl Diagnostics {
    fn push(&mut self, offset: Option<usize>, message: String) {
        if self.messages.len() < MAX_DIAGNOSTICS {
            self.messages.push((offset, message));
        } else {
            self.dropped_count += 1;
        }
    }

    fn format_lines(mut self, source: &str, json: &str) -> Vec<String> {
        self.messages.sort_by_key(|(offset, _)| *offset);
        let lines = self.messages.into_iter().map(|(offset, message)| match offset {
            Some(offset) => format!("{source}:{}: {message}", format_source_location(&json[..offset])),
            None => format!("{source}: {message}"),
        });
        lines.chain((self.dropped_count > 0).then(|| format!("{source}: and {} more", self.dropped_count))).collect()
    }
}

impl<'de> Deserialize<'de> for JsonMembers<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(JsonMembers(Vec::new()))
    }
}

impl<'de> Visitor<'de> for JsonMembers<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            self.0.push(JsonMember { name: serde_json::from_str(key.get()).map_err(A::Error::custom)?, key, value });
        }
        Ok(self)
    }
}
