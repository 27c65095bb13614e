//! Resolves a text resource's `url` to a file. After resolving symbolic links, the file must be inside the modules
//! directory.

use std::io::ErrorKind;
use std::path::Path;

use super::text_file;
use crate::domain::suggest::format_suggestion;

const CLASSPATH_SCHEME: &str = "classpath:";

pub(super) fn is_classpath(url: &str) -> bool {
    url.trim_start().get(..CLASSPATH_SCHEME.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(CLASSPATH_SCHEME))
}

/// Reads the file for `url`, searching `base_directory` and then the modules `directory`.
pub(super) fn read_resource(
    url: &str,
    base_directory: &Path,
    directory: &Path,
    max_bytes: u64,
) -> Result<String, String> {
    let url = url.trim();
    let path = parse_relative_path(url)?;
    let root = directory.canonicalize().map_err(|error| format!("cannot read {}: {error}", directory.display()))?;
    let candidates = [base_directory.join(&path), directory.join(&path)];
    for candidate in &candidates {
        match candidate.canonicalize() {
            Ok(file) if file.starts_with(&root) => return text_file::read_validated_text(&file, &path, max_bytes),
            Ok(_) => return Err(format!("{url:?} resolves outside the modules directory; move the file into it")),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => return Err(format!("cannot read {url:?}: {error}")),
        }
    }
    let sibling_names: Vec<String> =
        candidates.iter().flat_map(|candidate| list_sibling_names(candidate, &root)).collect();
    let name = path.rsplit_once('/').map_or(&*path, |(_, name)| name);
    let suggestions = sibling_names.iter().map(String::as_str).filter(|other| *other != name);
    let search_location = if base_directory == directory {
        "in the modules directory"
    } else {
        "beside the module or in the modules directory"
    };
    Err(format!(
        "there is no file {path:?} {search_location}; {}",
        format_suggestion(name, suggestions, "add it or correct the path")
    ))
}

pub fn parse_relative_path(url: &str) -> Result<String, String> {
    let normalized_url = url.replace('\\', "/");
    let path = if is_classpath(url) {
        normalized_url[CLASSPATH_SCHEME.len()..].trim_start().trim_start_matches('/')
    } else {
        &normalized_url
    };
    let has_other_scheme = path.split('/').next().is_some_and(|prefix| prefix.contains(':'));
    if path.is_empty() || path.starts_with('/') || has_other_scheme || path.contains(char::is_control) {
        return Err(format!(
            "{url:?} is not a path in the modules directory; write classpath:/path or a relative path"
        ));
    }
    Ok(path.to_owned())
}

/// Lists the file names in the parent directory of `missing_path`, if that directory is inside `root`.
fn list_sibling_names(missing_path: &Path, root: &Path) -> impl Iterator<Item = String> {
    let directory =
        missing_path.parent().and_then(|directory| directory.canonicalize().ok()).filter(|path| path.starts_with(root));
    let entries = directory.and_then(|directory| directory.read_dir().ok()).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

pub fn is_typescript_path(path: &str) -> bool {
    [".ts", ".mts"].iter().any(|extension| path.to_ascii_lowercase().ends_with(extension))
}
