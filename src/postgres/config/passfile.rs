//! libpq's password file. It is read for each connection, so a new or changed line needs no restart.
//!
//! A malformed line is skipped, so that one role's line cannot prevent other roles from logging in.

use anyhow::{Context, Result, ensure};

use super::settings::{HostEntry, Settings};
use crate::postgres::file_permissions::{CHMOD_HINT, is_private};

/// Returns the password of the first line that matches `settings` and `host`, or an error that explains its absence.
pub(in crate::postgres) async fn read_password(settings: &Settings, host: &HostEntry) -> Result<String> {
    let path = settings.server.passfile.as_ref().context("there is no password file: set PGPASSFILE")?;
    let format_read_error = || format!("cannot read the password file {}", path.display());
    let metadata = tokio::fs::metadata(path).await.with_context(format_read_error)?;
    ensure!(
        metadata.is_file() && is_private(&metadata),
        "the password file {} is ignored: it must be a plain file that others cannot read ({CHMOD_HINT})",
        path.display()
    );
    let bytes = tokio::fs::read(path).await.with_context(format_read_error)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    lines.find_map(|line| parse_matching_line(line, settings, host)).with_context(|| {
        let lookup_key = format!("{}:{}:{}:{}", host.name, host.port, settings.database(), settings.get_login_name());
        format!("the password file {} has no line for {lookup_key}", path.display())
    })
}

fn parse_matching_line(mut line: &str, settings: &Settings, host: &HostEntry) -> Option<String> {
    let mut match_next_field = |predicate: &dyn Fn(&str) -> bool| {
        let is_wildcard = line.starts_with("*:");
        let field = take_field(&mut line);
        is_wildcard || predicate(&field)
    };
    let is_match = match_next_field(&|name| host.matches_passfile_host(name))
        && match_next_field(&|port| port.parse() == Ok(host.port))
        && match_next_field(&|database| database == settings.database())
        && match_next_field(&|user| user == settings.user() || user == settings.get_login_name());
    Some(take_field(&mut line)).filter(|password| is_match && !password.is_empty())
}

fn take_field(line: &mut &str) -> String {
    let mut characters = line.chars();
    let mut field = String::new();
    while let Some(character) = characters.next().filter(|character| *character != ':') {
        field.push(if character == '\\' { characters.next().unwrap_or('\\') } else { character });
    }
    *line = characters.as_str();
    field
}
