//! Query parameters in PostgreSQL's text format.
//!
//! The server infers a text parameter's type from the statement, so a query needs no prepared statement to describe it.

use std::error::Error;

use bytes::BytesMut;
use chrono::{DateTime, Datelike, Utc};
use tokio_postgres::types::{Format, IsNull, Kind, ToSql, Type, to_sql_checked};
use uuid::Uuid;

pub type Parameters<'a> = &'a [&'a dyn Parameter];

pub trait Parameter: Send + Sync {
    /// Returns the value as its type's input function reads it, or `None` for NULL.
    fn to_text(&self) -> Option<String>;
}

macro_rules! impl_parameter_by_display {
    ($($type:ty),*) => {$(
        impl Parameter for $type {
            fn to_text(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}

impl_parameter_by_display!(str, String, bool, i32, i64, f64, Uuid);

impl Parameter for DateTime<Utc> {
    /// PostgreSQL rejects year 0 and signed years, which ISO 8601 uses outside the years 1 to 9999.
    fn to_text(&self) -> Option<String> {
        let (is_common_era, year) = self.year_ce();
        let era = if is_common_era { "" } else { " BC" };
        Some(format!("{year:04}-{}+00{era}", self.format("%m-%d %H:%M:%S%.6f")))
    }
}

impl Parameter for Vec<u8> {
    fn to_text(&self) -> Option<String> {
        Some(format!("\\x{}", self.iter().map(|byte| format!("{byte:02x}")).collect::<String>()))
    }
}

impl<T: Parameter> Parameter for [T] {
    fn to_text(&self) -> Option<String> {
        let quote = |text: String| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
        let elements: Vec<_> = self.iter().map(|element| element.to_text().map_or("NULL".into(), quote)).collect();
        Some(format!("{{{}}}", elements.join(",")))
    }
}

impl<T: Parameter> Parameter for Vec<T> {
    fn to_text(&self) -> Option<String> {
        self.as_slice().to_text()
    }
}

impl<T: Parameter> Parameter for Option<T> {
    fn to_text(&self) -> Option<String> {
        self.as_ref()?.to_text()
    }
}

impl<T: Parameter + ?Sized> Parameter for &T {
    fn to_text(&self) -> Option<String> {
        T::to_text(self)
    }
}

/// A parameter as tokio-postgres sends it.
#[derive(Debug)]
pub(super) struct TextValue(Option<String>);

impl ToSql for TextValue {
    fn to_sql(&self, _: &Type, buffer: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let Some(text) = &self.0 else { return Ok(IsNull::Yes) };
        buffer.extend_from_slice(text.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

pub(super) fn encode(parameters: Parameters<'_>) -> Vec<TextValue> {
    parameters.iter().map(|parameter| TextValue(parameter.to_text())).collect()
}

/// Pairs each parameter with type OID 0, which in a Parse message leaves the type to the server.
pub(super) fn encode_untyped(parameters: Parameters<'_>) -> Vec<(TextValue, Type)> {
    let unspecified_type = Type::new("unspecified".into(), 0, Kind::Pseudo, String::new());
    encode(parameters).into_iter().map(|value| (value, unspecified_type.clone())).collect()
}
