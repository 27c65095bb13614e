//! Validation across columns, entries and files: schedules, text resource references, dependency cycles and uniqueness.

use std::collections::{HashMap, HashSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::document::JsonDocument;
use super::entry::{JobEntry, LocatedEntry, ManifestEntry, TextEntry};
use super::version::ModuleIdentity;
use crate::domain::schedule::Schedule;
use crate::domain::suggest::format_suggestion;

pub(super) fn validate_schedules<'a>(document: &mut JsonDocument<'a>, jobs: &[LocatedEntry<'a, JobEntry>]) {
    for job in jobs {
        let Some(interval) = &job.row.interval else { continue };
        match Schedule::parse(interval, job.row.timezone.map_or("UTC", |zone| zone.0)) {
            Ok(schedule) => {
                if let Some(notice) = schedule.notice() {
                    document.add_warning(job.locate_column("interval"), format!("{}: {notice}", job.label));
                }
            }
            Err(error) => document.add_error(job.locate_column("interval"), format!("{}: {error}", job.label)),
        }
    }
}

/// Checks that each job has a text resource with the same type and owner. Resources in `invalid_names` are skipped,
/// because their errors are already recorded.
pub(super) fn validate_resources<'a>(
    document: &mut JsonDocument<'a>,
    jobs: &[LocatedEntry<'a, JobEntry>],
    texts: &[LocatedEntry<'a, TextEntry>],
    invalid_names: &HashSet<String>,
) {
    let resource_types: HashMap<_, _> =
        texts.iter().map(|text| ((text.row.name(), text.row.owner()), text.row.r#type)).collect();
    let owners: HashMap<_, _> = texts.iter().map(|text| (text.row.name(), text.row.owner())).collect();
    let describe_owner =
        |owner: Option<&str>| owner.map_or("no owner".to_owned(), |owner| format!("the owner {owner:?}"));
    for job in jobs {
        let (column, name) = job.row.resource.as_deref().map_or(("name", job.row.name()), |name| ("resource", name));
        let (column, message) = match (resource_types.get(&(name, job.row.owner())), owners.get(name)) {
            (Some(resource_type), _) if *resource_type == job.row.r#type => continue,
            (None, _) if invalid_names.contains(name) => continue,
            (Some(resource_type), _) => {
                let (resource_type, job_type) = (resource_type.as_str(), job.row.r#type.as_str());
                ("type", format!("has the type {resource_type}, and the job {job_type}; make them the same"))
            }
            (None, Some(owner)) => (
                "owner",
                format!(
                    "has {}, and the job {}; make them the same",
                    describe_owner(*owner),
                    describe_owner(job.row.owner())
                ),
            ),
            (None, None) => {
                let candidates = owners.keys().copied().take_while(|_| !document.is_error_limit_reached());
                let suggestion = format_suggestion(name, candidates, r#"add it under "textresources""#);
                (column, format!("is not in this module; {suggestion}"))
            }
        };
        document.add_error(job.locate_column(column), format!("{}: its text resource {name:?} {message}", job.label));
    }
}

pub(super) fn validate_languages<'a>(document: &mut JsonDocument<'a>, texts: &[LocatedEntry<'a, TextEntry>]) {
    for text in texts.iter().filter(|text| text.row.language.is_some() && !text.row.is_script()) {
        let message = r#""language" applies only to the type script; remove it, or change "type""#;
        document.add_error(text.locate_column("language"), format!("{}: {message}", text.label));
    }
}

/// Records one error for each dependency cycle (strongly connected component), because its jobs could never run.
pub(super) fn detect_cycles<'a>(document: &mut JsonDocument<'a>, jobs: &[LocatedEntry<'a, JobEntry>]) {
    let job_indexes: HashMap<_, _> =
        jobs.iter().enumerate().map(|(index, job)| ((job.row.name(), job.row.owner()), index)).collect();
    let mut graph = DiGraphMap::<usize, &str>::new();
    for (index, job) in jobs.iter().enumerate() {
        for (column, names) in [("after", &job.row.after), ("sources", &job.row.sources)] {
            for upstream_index in
                names.iter().flatten().filter_map(|name| job_indexes.get(&(name.trim(), job.row.owner())))
            {
                graph.add_edge(index, *upstream_index, column);
            }
        }
    }
    for mut component in kosaraju_scc(&graph) {
        component.sort_unstable();
        let job = &jobs[component[0]];
        if let Some((_, next_index, column)) =
            graph.edges(component[0]).find(|(_, next_index, _)| component.binary_search(next_index).is_ok())
        {
            let message = format!("it depends on itself, through {:?} in its {column}", jobs[next_index].row.name());
            document.add_error(
                job.locate_column(column),
                format!("{}: {message}; remove a dependency to break the cycle", job.label),
            );
        }
    }
}

/// A key that must be unique among all modules and entries of a directory.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum UniqueKey {
    Module(String),
    Uuid(Uuid),
    Name { type_label: &'static str, name: String, owner: Option<String> },
}

/// Maps the module names, uuids and entry names that are used in a directory to their source files.
#[derive(Default)]
pub struct UniqueKeyIndex(HashMap<UniqueKey, String>);

impl UniqueKeyIndex {
    /// Records an error for each key that is duplicated in this module or used by an earlier file. Returns the module's
    /// keys.
    pub(super) fn check_duplicates<'a>(
        &self,
        document: &mut JsonDocument<'a>,
        identity: &ModuleIdentity<'a>,
        jobs: &[LocatedEntry<'a, JobEntry>],
        texts: &[LocatedEntry<'a, TextEntry>],
    ) -> Vec<UniqueKey> {
        let module = UniqueKey::Module(identity.name.clone());
        if let Some(file) = self.0.get(&module) {
            // The file is probably a copy or another version, so skip the errors for its individual entries.
            let message = format!("the module {:?} is also in {file}", identity.name);
            document
                .add_error(identity.location, format!("{message}; keep one of the two files, or rename one module"));
            return Vec::new();
        }
        let mut local_keys: HashMap<UniqueKey, &str> = HashMap::new();
        for (key, label, location) in
            jobs.iter().flat_map(get_unique_keys).chain(texts.iter().flat_map(get_unique_keys))
        {
            let conflict = match (local_keys.get(&key), self.0.get(&key)) {
                (Some(other), _) => format!("as {other} in this file"),
                (None, Some(file)) => format!("as an entry in {file}"),
                (None, None) => {
                    local_keys.insert(key, label);
                    continue;
                }
            };
            let key_description =
                if let UniqueKey::Uuid(uuid) = key { format!("uuid {uuid}") } else { "name".to_owned() };
            document.add_error(
                location,
                format!("{label}: duplicate {key_description}, the same {conflict}; each must be unique"),
            );
        }
        local_keys.into_keys().chain([module]).collect()
    }

    pub(super) fn insert_keys(&mut self, source: &str, unique_keys: Vec<UniqueKey>) {
        self.0.extend(unique_keys.into_iter().map(|key| (key, source.to_owned())));
    }
}

fn get_unique_keys<'e, 'a, R: ManifestEntry>(
    entry: &'e LocatedEntry<'a, R>,
) -> [(UniqueKey, &'e str, &'a RawValue); 2] {
    let row = &entry.row;
    let name = UniqueKey::Name {
        type_label: R::TYPE_LABEL,
        name: row.name().to_owned(),
        owner: row.owner().map(str::to_owned),
    };
    [(UniqueKey::Uuid(row.uuid()), &entry.label, entry.key), (name, &entry.label, entry.locate_column("name"))]
}
