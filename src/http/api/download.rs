//! Streams rows as a file download. If a read fails midway, the connection is aborted, so that a client cannot mistake
//! a truncated file for a complete one.

use axum::body::Body;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa::PartialSchema;
use utoipa::openapi::{Content, RefOr, ResponseBuilder};

use crate::client::Result;
use crate::client::output::OutputFormat;

const CSV_CONTENT_TYPE: &str = "text/csv; charset=utf-8";
const JSON_LINES_CONTENT_TYPE: &str = "application/jsonl";

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DownloadOptions {
    /// The file format. Defaults to CSV.
    #[param(inline)]
    format: Option<OutputFormat>,
    /// Comma-separated CSV column names. Defaults to every key that occurs in any row.
    columns: Option<String>,
}

impl DownloadOptions {
    pub fn get_format(&self) -> OutputFormat {
        self.format.unwrap_or_default()
    }

    pub fn parse_columns(&self) -> Vec<String> {
        self.columns.iter().flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect()
    }

    /// `file_stem` is written to a header unescaped, so it must not contain user input.
    pub fn build_response(&self, file_stem: &str, rows: BoxStream<'static, Result<Bytes>>) -> Response {
        let (content_type, extension) = match self.get_format() {
            OutputFormat::Csv => (CSV_CONTENT_TYPE, "csv"),
            OutputFormat::Jsonl => (JSON_LINES_CONTENT_TYPE, "jsonl"),
        };
        let disposition = format!("attachment; filename=\"{file_stem}.{extension}\"");
        ([(CONTENT_TYPE, content_type), (CONTENT_DISPOSITION, &disposition)], Body::from_stream(rows)).into_response()
    }
}

/// Describes a download response in the OpenAPI document.
pub struct DownloadResponse;

impl utoipa::IntoResponses for DownloadResponse {
    fn responses() -> std::collections::BTreeMap<String, RefOr<utoipa::openapi::Response>> {
        let text_content = || Content::new(Some(String::schema()));
        let response = ResponseBuilder::new()
            .description("The rows")
            .content(CSV_CONTENT_TYPE, text_content())
            .content(JSON_LINES_CONTENT_TYPE, text_content());
        [("200".into(), response.into())].into()
    }
}
