//! Builds the URLs of pages. Every name in a URL is percent-encoded.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::form_urlencoded::Serializer;

use super::context::PageContext;

const PATH_SEGMENT_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Appends `query` to `path`, omitting parameters whose value is `None`.
pub fn build_url_with_query(path: &str, query: &[(&str, Option<&str>)]) -> String {
    let pairs = query.iter().filter_map(|(name, value)| Some((name, (*value)?)));
    match Serializer::new(String::new()).extend_pairs(pairs).finish() {
        query if query.is_empty() => path.into(),
        query => format!("{path}?{query}"),
    }
}

pub fn build_run_url(id: i64) -> String {
    format!("/runs/{id}")
}

pub fn build_job_runs_url(name: &str, owner: &str, state: Option<&str>) -> String {
    build_url_with_query("/runs", &[("job", Some(name)), ("owner", Some(owner)), ("state", state)])
}

impl PageContext {
    /// Returns the job reference in the form that `submit` accepts. The names `.` and `..` are always qualified with
    /// `owner`, because a browser would resolve them as dot segments.
    pub fn format_job_reference(&self, name: &str, owner: &str) -> String {
        match owner == self.status.role && !matches!(name, "." | "..") {
            true => name.into(),
            false => format!("{owner}/{name}"),
        }
    }

    /// Returns the path of the job's page. Prefixed with `/api`, it is the job's API path.
    pub fn build_job_url(&self, name: &str, owner: &str) -> String {
        format!("/jobs/{}", utf8_percent_encode(&self.format_job_reference(name, owner), PATH_SEGMENT_ESCAPES))
    }
}
