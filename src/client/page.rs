//! WHERE clauses with bound values, and keyset pagination, whose cost per page does not grow with the offset.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Error, ErrorKind, Result};
use super::handle::Client;
use super::parameter::Parameter;

const MAX_PAGE_ITEMS: u32 = 1_000;
/// A page ends early once its rows reach this size.
const MAX_PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Serialize, utoipa::ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page, or null after the last. A page may be short, or even empty, and still have one.
    pub next: Option<String>,
}

#[derive(Default)]
pub(super) struct Conditions {
    clauses: Vec<String>,
    values: Vec<Box<dyn Parameter>>,
}

impl Conditions {
    /// Binds `value` and returns its placeholder.
    pub fn bind(&mut self, value: impl Parameter + 'static) -> String {
        self.values.push(Box::new(value));
        format!("${}", self.values.len())
    }

    pub fn add(&mut self, condition: impl Into<String>) {
        self.clauses.push(condition.into());
    }

    /// Adds `condition` if `value` is `Some`, replacing each `$` with the value's placeholder.
    pub fn add_if_some(&mut self, condition: &str, value: Option<impl Parameter + 'static>) {
        if let Some(value) = value {
            let placeholder = self.bind(value);
            self.add(condition.replace('$', &placeholder));
        }
    }

    pub fn to_sql(&self) -> String {
        if self.clauses.is_empty() { "true".into() } else { self.clauses.join(" and ") }
    }

    pub fn as_parameters(&self) -> Vec<&dyn Parameter> {
        self.values.iter().map(|value| &**value).collect()
    }
}

/// Trims `text` and maps a blank value to `None`, since an empty form field submits a blank value.
pub(super) fn non_blank(text: &Option<String>) -> Option<String> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)
}

pub(super) fn validate_limit(requested: Option<u32>, default: u32) -> Result<usize> {
    match requested.unwrap_or(default) {
        limit @ 1..=MAX_PAGE_ITEMS => Ok(limit as usize),
        _ => Err(Error::new(ErrorKind::Invalid, format!("limit must be from 1 to {MAX_PAGE_ITEMS}"))),
    }
}

pub(super) fn invalid_cursor_error<E>(_: E) -> Error {
    Error::new(ErrorKind::Invalid, "cursor must be the \"next\" of an earlier page")
}

pub(super) fn parse_id_cursor(cursor: &Option<String>) -> Result<Option<i64>> {
    non_blank(cursor).map(|cursor| cursor.parse().map_err(invalid_cursor_error)).transpose()
}

impl Client {
    /// Runs `sql`, which must request `limit + 1` rows, and returns at most `limit` of them as a page.
    pub(super) async fn query_page<T: DeserializeOwned>(
        &self,
        sql: &str,
        conditions: &Conditions,
        limit: usize,
        encode_cursor: impl Fn(&T) -> String,
    ) -> Result<Page<T>> {
        let (mut items, is_truncated) =
            self.acquire_connection().await?.query_rows(sql, &conditions.as_parameters(), MAX_PAGE_BYTES).await?;
        let has_more = is_truncated || items.len() > limit;
        items.truncate(limit);
        Ok(Page { next: items.last().filter(|_| has_more).map(encode_cursor), items })
    }
}
