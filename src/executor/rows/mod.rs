//! Encodes rows from PostgreSQL's wire format as a JSON array of objects, preserving every digit and every column.

mod binary;
mod columns;

use binary::DecodeError;
pub use binary::TimeZone;
pub use columns::{CatalogType, ColumnType, deduplicate_names};
use fallible_iterator::FallibleIterator;
use postgres_protocol::types::array_from_sql;
use tokio_postgres::types::Type;

/// The JSON type of a `numeric` value. JavaScript rounds a number, whereas jsonb does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NumericFormat {
    Number,
    String,
}

pub struct RowEncoder {
    numeric: NumericFormat,
    time_zone: TimeZone,
    /// Each column's `"name":`, and its type.
    columns: Vec<(String, ColumnType)>,
    json: String,
    row_count: usize,
}

impl RowEncoder {
    pub fn new(names: &[&str], types: Vec<ColumnType>, numeric: NumericFormat, time_zone: TimeZone) -> RowEncoder {
        let keys = deduplicate_names(names).into_iter().map(|name| quote_json_string(&name) + ":");
        RowEncoder { numeric, time_zone, columns: keys.zip(types).collect(), json: "[".into(), row_count: 0 }
    }

    /// Returns, for each column, whether `push` expects its values in binary format.
    pub fn list_binary_flags(&self) -> Vec<bool> {
        self.columns.iter().map(|(_, column_type)| column_type.is_binary()).collect()
    }

    pub fn get_row_count(&self) -> usize {
        self.row_count
    }

    /// Appends a row and returns true, unless the array would then exceed `max_bytes`.
    pub fn push<'a>(&mut self, values: impl Iterator<Item = Option<&'a [u8]>>, max_bytes: usize) -> bool {
        let row_start = self.json.len();
        self.json.push_str(if self.row_count == 0 { "{" } else { ",{" });
        for (index, ((key, column_type), value)) in self.columns.iter().zip(values).enumerate() {
            if index > 0 {
                self.json.push(',');
            }
            self.json.push_str(key);
            if column_type.is_binary() {
                let value_start = self.json.len();
                if let Err(error) = write_binary(&mut self.json, value, column_type, self.time_zone) {
                    self.json.truncate(value_start);
                    self.json.push_str(&quote_json_string(&format!("invalid binary value: {error}")));
                }
            } else {
                write_text(&mut self.json, value.map(String::from_utf8_lossy).as_deref(), column_type, self.numeric);
            }
        }
        self.json.push('}');
        let is_within_limit = self.json.len() < max_bytes;
        if is_within_limit {
            self.row_count += 1;
        } else {
            self.json.truncate(row_start);
        }
        is_within_limit
    }

    pub fn finish(self) -> String {
        self.json + "]"
    }
}

fn quote_json_string(text: &str) -> String {
    serde_json::to_string(text).expect("a string is serializable")
}

fn is_valid_jsonb(json: &str) -> bool {
    !json.contains("\\u") || (!json.contains("\\u0000") && serde_json::from_str::<serde_json::Value>(json).is_ok())
}

fn write_binary(
    json: &mut String,
    value: Option<&[u8]>,
    column_type: &ColumnType,
    time_zone: TimeZone,
) -> Result<(), DecodeError> {
    match (value, column_type) {
        (Some(bytes), ColumnType::Scalar(Some(scalar))) => binary::write_scalar(json, bytes, scalar, time_zone),
        (Some(bytes), ColumnType::Array { element, .. }) => {
            let array = array_from_sql(bytes)?;
            let lengths: Vec<i32> = array.dimensions().map(|dimension| Ok(dimension.len)).collect()?;
            let mut elements = array.values();
            write_dimensions(json, &lengths, &mut |json| {
                write_binary(json, elements.next()?.flatten(), element, time_zone)
            })
        }
        _ => {
            json.push_str("null");
            Ok(())
        }
    }
}

/// Writes nested arrays with these `lengths`, outermost first. An empty array has no dimensions.
fn write_dimensions(
    json: &mut String,
    lengths: &[i32],
    write_element: &mut dyn FnMut(&mut String) -> Result<(), DecodeError>,
) -> Result<(), DecodeError> {
    let (length, inner_lengths) = lengths.split_first().unwrap_or((&0, &[]));
    json.push('[');
    for index in 0..*length {
        if index > 0 {
            json.push(',');
        }
        if inner_lengths.is_empty() {
            write_element(json)?;
        } else {
            write_dimensions(json, inner_lengths, write_element)?;
        }
    }
    json.push(']');
    Ok(())
}

fn write_text(json: &mut String, value: Option<&str>, column_type: &ColumnType, numeric: NumericFormat) {
    let Some(text) = value else {
        return json.push_str("null");
    };
    let scalar = match column_type {
        ColumnType::Array { element, delimiter } => return write_text_array(json, text, element, *delimiter, numeric),
        ColumnType::Scalar(scalar) => scalar.as_ref(),
    };
    // NaN and Infinity are not JSON numbers.
    let is_finite = text.ends_with(|last: char| last.is_ascii_digit());
    match scalar {
        Some(&Type::BOOL) => json.push_str(if text == "t" { "true" } else { "false" }),
        // jsonb rejects U+0000 and lone surrogates, which json accepts.
        Some(&Type::JSON) if numeric == NumericFormat::Number && !is_valid_jsonb(text) => {
            json.push_str(&quote_json_string(text))
        }
        Some(&Type::INT2 | &Type::INT4 | &Type::INT8 | &Type::OID | &Type::JSON | &Type::JSONB) => json.push_str(text),
        Some(&Type::NUMERIC) if is_finite && numeric == NumericFormat::Number => json.push_str(text),
        Some(&Type::VOID) => json.push_str("null"),
        _ => json.push_str(&quote_json_string(text)),
    }
}

fn write_text_array(json: &mut String, literal: &str, element: &ColumnType, delimiter: char, numeric: NumericFormat) {
    // Non-default bounds precede the elements, as in `[0:1]={a,b}`.
    let mut chars = literal.chars().skip_while(|c| *c != '{').peekable();
    while let Some(first_char) = chars.next() {
        let mut text = String::new();
        match first_char {
            '{' => json.push('['),
            '}' => json.push(']'),
            _ if first_char == delimiter => json.push(','),
            '"' => {
                while let Some(c) = chars.next().filter(|c| *c != '"') {
                    text.extend(if c == '\\' { chars.next() } else { Some(c) });
                }
                write_text(json, Some(&text), element, numeric);
            }
            _ => {
                text.push(first_char);
                text.extend(std::iter::from_fn(|| chars.next_if(|c| *c != delimiter && *c != '}')));
                write_text(json, Some(text.as_str()).filter(|text| *text != "NULL"), element, numeric);
            }
        }
    }
}
