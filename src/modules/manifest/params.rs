//! A job's `params`: any JSON object that `jsonb` can store, with numeric precision preserved.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::column::{ColumnValue, parse_string, reject_nul};
use super::document::JsonMembers;

const MAX_NESTING_DEPTH: usize = 64;

/// Compact JSON with sorted keys, so that the file's formatting does not affect the module's digest.
#[derive(Debug, Clone, Serialize)]
pub struct CanonicalParams(pub Box<RawValue>);

impl ColumnValue for CanonicalParams {
    fn parse(value: &RawValue) -> Result<Self, String> {
        if !value.get().starts_with('{') {
            return Err(r#"must be an object, as in {"days": 30}"#.to_owned());
        }
        canonicalize(value, 0).map(CanonicalParams)
    }
}

fn canonicalize(value: &RawValue, depth: usize) -> Result<Box<RawValue>, String> {
    let format_json_error = |error: serde_json::Error| format!("is not valid JSON: {error}");
    let rewritten = match value.get().chars().next() {
        _ if depth > MAX_NESTING_DEPTH => {
            return Err(format!("is nested more than {MAX_NESTING_DEPTH} deep; flatten it"));
        }
        Some('{') => {
            let mut object = BTreeMap::new();
            for member in serde_json::from_str::<JsonMembers>(value.get()).map_err(format_json_error)?.0 {
                if object.insert(reject_nul(member.name)?, canonicalize(member.value, depth + 1)?).is_some() {
                    return Err(format!("has the duplicate key {}; remove one of the two", member.key));
                }
            }
            to_raw_value(&object)
        }
        Some('[') => {
            let items: Vec<&RawValue> = serde_json::from_str(value.get()).map_err(format_json_error)?;
            to_raw_value(&items.into_iter().map(|item| canonicalize(item, depth + 1)).collect::<Result<Vec<_>, _>>()?)
        }
        Some('"') => to_raw_value(&parse_string(value)?),
        Some('-' | '0'..='9') if !fits_numeric(value.get().trim_start_matches('-')) => {
            return Err("contains a number with more digits than PostgreSQL can store; make it a string".to_owned());
        }
        _ => Ok(value.to_owned()),
    };
    rewritten.map_err(format_json_error)
}

/// `numeric` has 131,072 digits before the point and 16,383 after it.
fn fits_numeric(number: &str) -> bool {
    let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (integer_part, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let exponent_range = fraction.len() as i64 - 16_383..=131_072 - integer_part.len() as i64;
    exponent.parse().is_ok_and(|exponent| exponent_range.contains(&exponent))
}
