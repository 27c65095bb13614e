//! The value types of entry columns. Each is parsed leniently and stored in a canonical form.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::domain::schedule::parse_timezone;
use crate::domain::suggest::format_suggestion;

pub(super) trait ColumnValue: Sized {
    /// Parses `value`. The caller prefixes the error message with the column name.
    fn parse(value: &RawValue) -> Result<Self, String>;

    /// Returns the value of a missing or null column, or `None` if the column is required.
    fn get_default() -> Option<Self> {
        None
    }
}

impl<T: ColumnValue> ColumnValue for Option<T> {
    fn parse(value: &RawValue) -> Result<Self, String> {
        T::parse(value).map(Some)
    }

    fn get_default() -> Option<Self> {
        Some(None)
    }
}

/// Parses a JSON string that PostgreSQL can store.
pub(super) fn parse_string(value: &RawValue) -> Result<String, String> {
    if !value.get().starts_with('"') {
        return Err("must be a string, in double quotes".to_owned());
    }
    let text = serde_json::from_str(value.get());
    reject_nul(text.map_err(|_| "contains an unpaired \\u surrogate; complete the pair or remove it")?)
}

pub(super) fn reject_nul(text: String) -> Result<String, String> {
    if text.contains('\0') {
        return Err("contains U+0000, which PostgreSQL cannot store; remove it".to_owned());
    }
    Ok(text)
}

/// A name or another short value. It is trimmed and must not be empty.
impl ColumnValue for String {
    fn parse(value: &RawValue) -> Result<Self, String> {
        match parse_string(value)?.trim() {
            "" => Err("is empty; give it a value".to_owned()),
            text => Ok(text.to_owned()),
        }
    }
}

impl ColumnValue for Vec<String> {
    fn parse(value: &RawValue) -> Result<Self, String> {
        let items: Vec<&RawValue> =
            serde_json::from_str(value.get()).map_err(|_| r#"must be an array of names, as in ["a", "b"]"#)?;
        items.into_iter().map(|item| String::parse(item).map_err(|error| format!("has an item that {error}"))).collect()
    }
}

/// Removes surrounding quotes. Numbers and booleans may be quoted, as in an `INSERT`.
fn strip_quotes(value: &RawValue) -> &str {
    value.get().trim_matches('"').trim()
}

impl ColumnValue for bool {
    fn parse(value: &RawValue) -> Result<Self, String> {
        strip_quotes(value).to_lowercase().parse().map_err(|_| "must be true or false".to_owned())
    }
}

/// A PostgreSQL `integer` with a lower bound.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct BoundedInteger<const MIN: i32>(pub i32);

impl<const MIN: i32> ColumnValue for BoundedInteger<MIN> {
    fn parse(value: &RawValue) -> Result<Self, String> {
        // Some JSON writers print every number as a float.
        let digits = strip_quotes(value);
        let number = digits.strip_suffix(".0").unwrap_or(digits).parse().ok().filter(|number| *number >= MIN);
        number.map(BoundedInteger).ok_or_else(|| format!("must be a whole number from {MIN} to {}", i32::MAX))
    }
}

/// Source code or a path, with whitespace preserved. A CR is kept, because it comes from a JSON escape, not a line
/// ending.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct VerbatimString(pub String);

impl ColumnValue for VerbatimString {
    fn parse(value: &RawValue) -> Result<Self, String> {
        Ok(VerbatimString(parse_string(value)?.trim_start_matches('\u{feff}').to_owned()))
    }
}

/// A canonical IANA time zone name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct TimezoneName(pub &'static str);

impl ColumnValue for TimezoneName {
    fn parse(value: &RawValue) -> Result<Self, String> {
        parse_timezone(&parse_string(value)?)
            .map(|zone| TimezoneName(zone.name()))
            .map_err(|error| format!("names an {error}"))
    }
}

macro_rules! define_string_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $json_name:literal),+ }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
        pub enum $name {
            $(#[serde(rename = $json_name)] $variant),+
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $json_name),+
                }
            }
        }

        impl ColumnValue for $name {
            fn parse(value: &RawValue) -> Result<Self, String> {
                match parse_string(value)?.trim().to_lowercase().as_str() {
                    $($json_name => Ok(Self::$variant),)+
                    other => Err(format_unknown_variant(other, &[$($json_name),+])),
                }
            }
        }
    };
}

fn format_unknown_variant(actual: &str, variants: &[&str]) -> String {
    let suggestion =
        format_suggestion(actual, variants.iter().copied(), &format!("use one of {}", variants.join(", ")));
    format!("cannot be {actual:?}; {suggestion}")
}

define_string_enum! {
    /// The `type` of a job or a text resource.
    EntryType { Sql = "sql", Script = "script" }
}
define_string_enum! {
    /// The language of a script.
    ScriptLanguage { JavaScript = "javascript", TypeScript = "typescript" }
}
define_string_enum! {
    /// Whether a text resource's `value` is its text or names a file.
    ResourceMethod { Inline = "inline", Url = "url" }
}
define_string_enum! {
    /// The policy for ticks that were missed while no node was running.
    CatchUp { Once = "once", Skip = "skip", All = "all" }
}
define_string_enum! {
    /// The policy for a run whose node crashed.
    OnCrash { Retry = "retry", Fail = "fail" }
}
