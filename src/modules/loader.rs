//! Finds and reads module files. Performs blocking I/O, and does not use the database.
//!
//! An invalid file does not affect other files. A scan fails only if a directory cannot be listed, because its modules
//! would otherwise appear deleted.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::manifest::{
    MARKDOWN_FENCE_ERROR, ResourceMethod, UniqueKeyIndex, find_opening_fence, normalize_text, parse_module,
};
pub use super::manifest::{ModuleParseResult, ParsedModule};
use super::{text_file, url};

/// The maximum file sizes, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct FileLimits {
    pub module_bytes: u64,
    pub text_bytes: u64,
}

/// Reads every `*.json` in `directory` and its immediate subdirectories, sorted by path.
///
/// A module is rejected if its name, one of its uuids or one of its entry names is used by an earlier valid module.
pub fn scan_directory(directory: &Path, limits: &FileLimits) -> io::Result<Vec<ModuleParseResult>> {
    let mut key_index = UniqueKeyIndex::default();
    Ok(list_module_files(directory)?.iter().map(|file| read_module(file, directory, limits, &mut key_index)).collect())
}

pub(super) fn list_module_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in list_directory(directory)? {
        if is_directory(&path)? {
            files.extend(list_directory(&path)?.into_iter().filter(|path| is_json_path(path) && !path.is_dir()));
        } else if is_json_path(&path) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

/// Reads one module. `file` is opened as given, not relative to `directory`; for example, `directory.join(source)`.
pub fn read_module_file(file: &Path, directory: &Path, limits: &FileLimits) -> ModuleParseResult {
    read_module(file, directory, limits, &mut UniqueKeyIndex::default())
}

/// Reads the file that a `url` row references. After resolving symbolic links, the file must be inside `directory`.
pub fn read_url(url: &str, directory: &Path, limits: &FileLimits) -> Result<String, String> {
    url::read_resource(url, directory, directory, limits.text_bytes)
}

/// Parses a module that has no directory, so all of its text resources must be inline.
pub fn parse_inline_module(source: &str, json: &str, limits: &FileLimits) -> ModuleParseResult {
    if let Err(error) = text_file::check_size(json.len() as u64, limits.module_bytes) {
        return ModuleParseResult {
            source: source.to_owned(),
            content: Err(format!("{source}: {error}")),
            warnings: Vec::new(),
        };
    }
    let load_text = |method, value: &str| match method {
        ResourceMethod::Url => {
            Err("this module has no directory to resolve urls in; put the text inline, or use pgjobd deploy".to_owned())
        }
        ResourceMethod::Inline => validate_inline_text(value, limits),
    };
    parse_module(source, &normalize_text(json), load_text, &mut UniqueKeyIndex::default())
}

/// Reads a SQL or script file with the same validation and normalization as a module's text resource.
pub fn read_text_file(file: &Path, limits: &FileLimits) -> Result<String, String> {
    text_file::read_validated_text(file, &file.to_string_lossy(), limits.text_bytes)
}

fn validate_inline_text(value: &str, limits: &FileLimits) -> Result<String, String> {
    if value.trim().is_empty() {
        return Err(r#""value" is empty; set it to the source text"#.to_owned());
    } else if url::is_classpath(value) || is_file_name(value.trim()) {
        return Err(r#""value" names a file; add "method": "url""#.to_owned());
    } else if find_opening_fence(value).is_some() {
        return Err(MARKDOWN_FENCE_ERROR.to_owned());
    }
    text_file::check_size(value.len() as u64, limits.text_bytes).map(|()| value.to_owned())
}

/// Text that contains a space is not a file name, because it may be code such as `select t.sql`.
fn is_file_name(text: &str) -> bool {
    let (stem, extension) = text.rsplit_once('.').unwrap_or_default();
    ["sql", "js", "mjs", "cjs", "ts", "mts"].iter().any(|candidate| extension.eq_ignore_ascii_case(candidate))
        && stem.chars().all(|c| c.is_alphanumeric() || r"._-/\".contains(c))
}

fn read_module(
    file: &Path,
    directory: &Path,
    limits: &FileLimits,
    key_index: &mut UniqueKeyIndex,
) -> ModuleParseResult {
    let source = file.strip_prefix(directory).unwrap_or(file).to_string_lossy().into_owned();
    let load_text = |method, value: &str| match method {
        ResourceMethod::Url => {
            url::read_resource(value, file.parent().unwrap_or(directory), directory, limits.text_bytes)
        }
        ResourceMethod::Inline => validate_inline_text(value, limits),
    };
    match text_file::read_validated_text(file, &source, limits.module_bytes) {
        Ok(json) => parse_module(&source, &json, load_text, key_index),
        Err(error) => ModuleParseResult { source, content: Err(error), warnings: Vec::new() },
    }
}

/// Lists `directory` without dotfiles and `lost+found`. This also skips Kubernetes' `..data`, whose files are reachable
/// through sibling symbolic links. `lost+found` is at the root of a mounted volume, and only root can list it.
fn list_directory(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.map_err(|error| add_path_context(directory, error))?.into_iter();
    let is_skipped = |name: &[u8]| name.starts_with(b".") || name == b"lost+found";
    Ok(entries.filter(|entry| !is_skipped(entry.file_name().as_encoded_bytes())).map(|entry| entry.path()).collect())
}

fn is_directory(path: &Path) -> io::Result<bool> {
    match fs::metadata(path) {
        Ok(metadata) => Ok(metadata.is_dir()),
        // Reading a module file reports its error later, and a dangling symbolic link cannot contain modules.
        Err(error) if is_json_path(path) || error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(add_path_context(path, error)),
    }
}

fn is_json_path(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

fn add_path_context(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}
