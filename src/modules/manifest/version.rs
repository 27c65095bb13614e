//! Derives a module's name and version from the `name-version` values in its entries' `module` columns.

use std::path::Path;

use serde_json::value::RawValue;

use super::document::JsonDocument;
use super::entry::{JobEntry, LocatedEntry, ManifestEntry, TextEntry};

pub(super) struct ModuleIdentity<'a> {
    pub name: String,
    pub version: String,
    /// The location of the first `module` value, or `None` if the name is derived from the file name.
    pub location: Option<&'a RawValue>,
}

/// All entries must have the same module name. Their versions may differ, because an entry can keep the version that
/// last changed it.
pub(super) fn resolve_identity<'a>(
    document: &mut JsonDocument<'a>,
    jobs: &[LocatedEntry<'a, JobEntry>],
    texts: &[LocatedEntry<'a, TextEntry>],
) -> ModuleIdentity<'a> {
    let mut references =
        jobs.iter().filter_map(get_module_reference).chain(texts.iter().filter_map(get_module_reference));
    let Some((first_label, location, (name, mut version))) = references.next() else {
        let name = Path::new(document.source).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        return ModuleIdentity { name, version: String::new(), location: None };
    };
    for (label, location, (other_name, other_version)) in references {
        if other_name != name {
            let message = format!("{label} is in the module {other_name:?}, but {first_label} is in {name:?}");
            document.add_error(
                location,
                format!("{message}; a file defines one module, so both must have the same module name"),
            );
        }
        version = std::cmp::max_by_key(version, other_version, |version| build_sort_key(version));
    }
    ModuleIdentity { name: name.to_owned(), version: version.to_owned(), location: Some(location) }
}

fn get_module_reference<'e, 'a, R: ManifestEntry>(
    entry: &'e LocatedEntry<'a, R>,
) -> Option<(&'e str, &'a RawValue, (&'e str, &'e str))> {
    Some((&entry.label, entry.locate_column("module"), split_name_and_version(entry.row.module()?)))
}

/// Splits `module` into name and version. The version starts at the first segment like `1.0`, or else at the first like
/// `3`. For example, the name of `tax-2027-1.0-rc1` is `tax-2027`.
fn split_name_and_version(module: &str) -> (&str, &str) {
    let iterate_splits = || {
        module
            .match_indices('-')
            .filter(|(index, _)| *index > 0)
            .map(|(index, _)| (&module[..index], &module[index + 1..]))
    };
    let dotted_split = iterate_splits().find(|(_, version)| get_char_after_number(version) == Some('.'));
    dotted_split
        .or_else(|| iterate_splits().find(|(_, version)| get_char_after_number(version) == Some('-')))
        .unwrap_or((module, ""))
}

/// Returns the character after a leading number such as `3` or `v3`. The end of `version` counts as a hyphen.
fn get_char_after_number(version: &str) -> Option<char> {
    let version = version.strip_prefix(['v', 'V']).unwrap_or(version);
    let rest = version.trim_start_matches(|c: char| c.is_ascii_digit());
    (rest.len() < version.len()).then(|| rest.chars().next().unwrap_or('-'))
}

/// Orders `1.9` before `1.10`, `1.0-rc9` before `1.0-rc10`, and those before `1.0`.
fn build_sort_key(version: &str) -> (Vec<u64>, bool, Vec<u64>, &str) {
    let parse_numbers = |text: &str| text.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok()).collect();
    let (release, prerelease) = version.split_once('-').unwrap_or((version, ""));
    (parse_numbers(release), prerelease.is_empty(), parse_numbers(prerelease), version)
}
