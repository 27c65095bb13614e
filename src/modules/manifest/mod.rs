//! The module file format: its types, and all validation that needs neither the file system nor a database.
//!
//! [`parse_module`] returns either a complete, valid [`ParsedModule`] or its errors, each with its source location.

mod column;
mod document;
mod entry;
mod params;
mod script;
mod syntax;
mod timeout;
mod validation;
mod version;

use serde::Serialize;
use sha2::{Digest, Sha256};

pub use column::ResourceMethod;
use document::{JsonDocument, JsonMember};
pub use entry::{JobEntry, TextEntry};
use entry::{LocatedEntry, ManifestEntry};
pub use params::CanonicalParams;
pub use syntax::{MARKDOWN_FENCE_ERROR, find_opening_fence};
pub use timeout::TimeoutInterval;
pub use validation::UniqueKeyIndex;

/// A validated module that is ready to install.
#[derive(Debug, Clone, Serialize)]
pub struct ParsedModule {
    pub name: String,
    /// The highest version among the entries, or an empty string.
    pub version: String,
    /// The hex SHA-256 of all other fields. It is independent of formatting, key order, BOM and line endings.
    pub digest: String,
    /// Sorted by name, as are the text resources.
    pub jobs: Vec<JobEntry>,
    pub textresources: Vec<TextEntry>,
}

/// The result of parsing one module file.
#[derive(Debug)]
pub struct ModuleParseResult {
    /// The file's path, relative to the modules directory.
    pub source: String,
    /// The module, or its errors, one per line. An error starts with `file:line:column` if it has a location.
    pub content: Result<ParsedModule, String>,
    pub warnings: Vec<String>,
}

/// Removes a byte order mark and converts line endings to LF, so that the result does not depend on the editor.
pub fn normalize_text(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Parses and validates `json`, the normalized content of the file `source`.
///
/// `load_text` returns a text resource's text for its method and value. `key_index` contains the unique keys of earlier
/// modules in the same directory. This module's names and uuids are added to it if the module is valid.
pub fn parse_module(
    source: &str,
    json: &str,
    load_text: impl Fn(ResourceMethod, &str) -> Result<String, String>,
    key_index: &mut UniqueKeyIndex,
) -> ModuleParseResult {
    let mut document = JsonDocument::new(source, json);
    let [jobs, texts] = read_sections(&mut document);
    let (jobs, _) = entry::read_section::<JobEntry>(&mut document, jobs);
    let (mut texts, invalid_names) = entry::read_section::<TextEntry>(&mut document, texts);
    for text in &mut texts {
        match load_text(text.row.method.unwrap_or(ResourceMethod::Inline), &text.row.value.0) {
            Ok(content) => text.row.text = content,
            Err(error) => document.add_error(text.locate_column("value"), format!("{}: {error}", text.label)),
        }
    }
    validation::validate_schedules(&mut document, &jobs);
    validation::validate_resources(&mut document, &jobs, &texts, &invalid_names);
    validation::validate_languages(&mut document, &texts);
    validation::detect_cycles(&mut document, &jobs);
    let identity = version::resolve_identity(&mut document, &jobs, &texts);
    let unique_keys = key_index.check_duplicates(&mut document, &identity, &jobs, &texts);

    let (errors, warnings) = document.finish();
    let content = if errors.is_empty() {
        key_index.insert_keys(source, unique_keys);
        Ok(ParsedModule::new(identity.name, identity.version, sort_rows(jobs), sort_rows(texts)))
    } else {
        Err(errors.join("\n"))
    };
    ModuleParseResult { source: source.to_owned(), content, warnings }
}

impl ParsedModule {
    fn new(name: String, version: String, jobs: Vec<JobEntry>, textresources: Vec<TextEntry>) -> ParsedModule {
        let content = serde_json::to_vec(&(&name, &version, &jobs, &textresources)).expect("entries are serializable");
        let digest = Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect();
        ParsedModule { name, version, digest, jobs, textresources }
    }
}

/// Returns the entries under `jobs` and under `textresources`.
fn read_sections<'a>(document: &mut JsonDocument<'a>) -> [Vec<JsonMember<'a>>; 2] {
    /// Each section name, and the maximum edit distance that counts as a typo of it. `webresources`, which other
    /// systems use, is at distance 3.
    const SECTIONS: [(&str, usize); 2] = [("jobs", 1), ("textresources", 2)];
    let mut entries = [Vec::new(), Vec::new()];
    for section in document.read_root() {
        let name = &section.name;
        let normalized_name: String = name.to_lowercase().chars().filter(|c| c.is_alphanumeric()).take(20).collect();
        match SECTIONS.iter().position(|(section_name, max_distance)| {
            strsim::osa_distance(section_name, &normalized_name) <= *max_distance
        }) {
            Some(index) if SECTIONS[index].0 != name => {
                document
                    .add_error(section.key, format!("unknown section {name:?}; did you mean {:?}?", SECTIONS[index].0));
            }
            Some(_) if section.value.get() == "null" => {}
            Some(index) => {
                let type_error = format!("{name:?} must be an object with a uuid as the key of each entry");
                entries[index].extend(document.read_members(section.value, &type_error).unwrap_or_default());
            }
            None if name == "$schema" => {}
            None => document.add_warning(section.key, format!("the section {name:?} is ignored")),
        }
    }
    entries
}

fn sort_rows<R: ManifestEntry>(entries: Vec<LocatedEntry<R>>) -> Vec<R> {
    let mut rows: Vec<R> = entries.into_iter().map(|entry| entry.row).collect();
    rows.sort_by(|a, b| (a.name(), a.owner()).cmp(&(b.name(), b.owner())));
    rows
}
