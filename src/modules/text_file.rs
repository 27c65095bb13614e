//! Reads a file with a size limit, and validates it as text that PostgreSQL can store.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use super::manifest::{MARKDOWN_FENCE_ERROR, find_opening_fence, normalize_text};
use crate::domain::display::format_source_location;

/// Returns the normalized text of the file at `path`. Errors start with `name`, followed by the line and column if
/// known.
pub(super) fn read_validated_text(path: &Path, name: &str, max_bytes: u64) -> Result<String, String> {
    let prefix_name = |message: String| format!("{name}: {message}");
    let format_io_error = |error: io::Error| prefix_name(format!("cannot read the file: {error}"));
    let metadata = fs::metadata(path).map_err(format_io_error)?;
    // Opening a named pipe would block until it has a writer.
    if !metadata.is_file() {
        return Err(prefix_name("not a regular file".to_owned()));
    }
    check_size(metadata.len(), max_bytes).map_err(prefix_name)?;
    // Limit the read too, because the file may have grown since the size check.
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes))
        .map_err(format_io_error)?;
    check_size(bytes.len() as u64, max_bytes).map_err(prefix_name)?;

    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err(prefix_name("the file is UTF-16; save it as UTF-8".to_owned()));
    }
    let format_encoding_error = |offset: usize, message: &str| {
        let location = format_source_location(&normalize_text(&String::from_utf8_lossy(&bytes[..offset])));
        format!("{name}:{location}: {message}; save the file as UTF-8 text")
    };
    let text = str::from_utf8(&bytes).map_err(|error| format_encoding_error(error.valid_up_to(), "invalid UTF-8"))?;
    if let Some(offset) = text.find('\0') {
        return Err(format_encoding_error(offset, "U+0000, which PostgreSQL cannot store"));
    }
    let text = normalize_text(text);
    if let Some(offset) = find_opening_fence(&text) {
        return Err(format!("{name}:{}: {MARKDOWN_FENCE_ERROR}", format_source_location(&text[..offset])));
    }
    // Editors and copy tools truncate a file before writing it, and that intermediate state must not be deployed.
    Some(text).filter(|text| !text.trim().is_empty()).ok_or_else(|| prefix_name("the file is empty".to_owned()))
}

pub(super) fn check_size(byte_count: u64, max_bytes: u64) -> Result<(), String> {
    if byte_count > max_bytes {
        return Err(format!("{byte_count} bytes is over the limit of {max_bytes}; split it up or raise the limit"));
    }
    Ok(())
}
