//! The job and text resource entries of a module. To add a column, add a field to [`JobEntry`] or [`TextEntry`].
//! Parsing, serialization, the digest and the suggestions for unknown keys are derived from the field list.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::column::{
    BoundedInteger, CatchUp, ColumnValue, EntryType, OnCrash, ResourceMethod, ScriptLanguage, TimezoneName,
    VerbatimString,
};
use super::document::{JsonDocument, JsonMember};
use super::params::CanonicalParams;
use super::timeout::TimeoutInterval;
use crate::domain::suggest::format_suggestion;

/// Maps key names of other schedulers to pgjobd's. They differ too much for edit distance to suggest them.
const KEY_ALIASES: [(&str, &str); 3] = [("schedule", "interval"), ("cron", "interval"), ("retry", "retries")];

/// The interface that job entries and text resource entries share.
pub(super) trait ManifestEntry: Sized {
    const TYPE_LABEL: &str;
    /// The columns' Rust identifiers, such as `r#type` for `type`.
    const FIELDS: &[&str];

    fn read(uuid: Uuid, reader: &mut EntryReader) -> Option<Self>;
    fn uuid(&self) -> Uuid;
    fn name(&self) -> &str;
    fn owner(&self) -> Option<&str>;
    fn module(&self) -> Option<&str>;
}

/// Defines an entry type. `Option` columns are optional. Fields in the `derived` block are not read from the file.
macro_rules! define_entry {
    (
        $(#[$doc:meta])* $name:ident, $type_label:literal {
            $($(#[$column_attribute:meta])* $column:ident: $column_type:ty,)+
        }
        $(derived { $(#[$derived_doc:meta])* $derived:ident: $derived_type:ty, })?
    ) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Serialize)]
        pub struct $name {
            pub uuid: Uuid,
            $($(#[$column_attribute])* pub $column: $column_type,)+
            $($(#[$derived_doc])* pub $derived: $derived_type,)?
        }

        impl ManifestEntry for $name {
            const TYPE_LABEL: &str = $type_label;
            const FIELDS: &[&str] = &["uuid", $(stringify!($column)),+];

            fn read(uuid: Uuid, reader: &mut EntryReader) -> Option<Self> {
                // Read every column before the first `?`, so that one pass reports all errors.
                $(let $column = reader.read_column(to_json_key(stringify!($column)));)+
                Some(Self { uuid, $($column: $column?,)+ $($derived: Default::default(),)? })
            }

            fn uuid(&self) -> Uuid {
                self.uuid
            }

            fn name(&self) -> &str {
                &self.name
            }

            fn owner(&self) -> Option<&str> {
                self.owner.as_deref()
            }

            fn module(&self) -> Option<&str> {
                self.module.as_deref()
            }
        }
    };
}

define_entry! {
    /// A row for `pgjobd.job`. `None` stands for the column's default.
    JobEntry, "job" {
        name: String,
        r#type: EntryType,
        interval: Option<String>,
        enabled: Option<bool>,
        module: Option<String>,
        resource: Option<String>,
        timezone: Option<TimezoneName>,
        catch_up: Option<CatchUp>,
        params: Option<CanonicalParams>,
        concurrency: Option<BoundedInteger<1>>,
        timeout: Option<TimeoutInterval>,
        retries: Option<BoundedInteger<0>>,
        on_crash: Option<OnCrash>,
        priority: Option<BoundedInteger<{ i32::MIN }>>,
        owner: Option<String>,
        callers: Option<Vec<String>>,
        database: Option<String>,
        on_failure: Option<String>,
        after: Option<Vec<String>>,
        dataset: Option<bool>,
        sources: Option<Vec<String>>,
        vars: Option<Vec<String>>,
    }
}

define_entry! {
    /// A row for `pgjobd.textresource`. `None` stands for the column's default.
    TextEntry, "text resource" {
        name: String,
        r#type: EntryType,
        /// Not serialized if absent, so that a module has the digest that release 0.1.0 computed for it.
        #[serde(skip_serializing_if = "Option::is_none")]
        language: Option<ScriptLanguage>,
        method: Option<ResourceMethod>,
        value: VerbatimString,
        module: Option<String>,
        owner: Option<String>,
    }
    derived {
        /// The source code: `value` itself, or the content of the file that `value` references.
        text: String,
    }
}

/// A parsed entry with the source locations that later validation reports errors at.
pub(super) struct LocatedEntry<'a, R> {
    pub row: R,
    /// The entry's label in error messages, such as `job "purge"`.
    pub label: String,
    pub key: &'a RawValue,
    members: Vec<JsonMember<'a>>,
}

impl<'a, R> LocatedEntry<'a, R> {
    /// Returns the location of `column`'s value, or of the entry's key if the column is absent.
    pub fn locate_column(&self, column: &str) -> &'a RawValue {
        find_value(&self.members, column).unwrap_or(self.key)
    }
}

/// Reads the columns of one entry and records their errors.
pub(super) struct EntryReader<'r, 'a> {
    document: &'r mut JsonDocument<'a>,
    label: &'r str,
    key: &'a RawValue,
    members: &'r [JsonMember<'a>],
}

impl EntryReader<'_, '_> {
    /// An invalid optional column is treated as absent, so that the entry's remaining validation still runs.
    fn read_column<T: ColumnValue>(&mut self, column: &str) -> Option<T> {
        let (location, error) = match find_value(self.members, column).map(|value| (value, T::parse(value))) {
            Some((_, Ok(parsed))) => return Some(parsed),
            Some((value, Err(error))) => (value, error),
            None if T::get_default().is_some() => return T::get_default(),
            None => (self.key, "is missing; add it".to_owned()),
        };
        self.document.add_error(location, format!("{}: {column:?} {error}", self.label));
        T::get_default()
    }

    fn read_uuid(&mut self, key: &str) -> Uuid {
        let Ok(uuid) = Uuid::try_parse(key.trim()) else {
            let suggestion = "generate one with uuidgen or gen_random_uuid()";
            self.document.add_error(self.key, format!("{}: the key {key:?} is not a uuid; {suggestion}", self.label));
            // A random placeholder cannot cause a duplicate error, and lets the remaining validation run.
            return Uuid::new_v4();
        };
        if let Some(uuid_value) = find_value(self.members, "uuid")
            && String::parse(uuid_value).ok().and_then(|text| Uuid::try_parse(&text).ok()) != Some(uuid)
        {
            self.document
                .add_error(uuid_value, format!("{}: \"uuid\" differs from the entry's key; remove it", self.label));
        }
        uuid
    }

    fn reject_unknown_keys(&mut self, fields: &[&'static str]) {
        let known_keys = || fields.iter().copied().map(to_json_key);
        for member in self.members.iter().filter(|member| !known_keys().any(|key| key == member.name)) {
            let fallback_hint = format!("the keys are {}", known_keys().collect::<Vec<_>>().join(", "));
            let matched_alias = KEY_ALIASES.iter().find(|(alias, _)| member.name.trim().eq_ignore_ascii_case(alias));
            let suggestion =
                format_suggestion(matched_alias.map_or(&member.name, |(_, key)| key), known_keys(), &fallback_hint);
            self.document.add_error(member.key, format!("{}: unknown key {:?}; {suggestion}", self.label, member.name));
        }
    }
}

/// Returns a section's parsed entries, and the names of the entries that could not be parsed.
pub(super) fn read_section<'a, R: ManifestEntry>(
    document: &mut JsonDocument<'a>,
    entries: Vec<JsonMember<'a>>,
) -> (Vec<LocatedEntry<'a, R>>, HashSet<String>) {
    let (mut parsed_entries, mut invalid_names) = (Vec::new(), HashSet::new());
    for entry in entries {
        let type_error = format!("{} {:?} must be an object of columns", R::TYPE_LABEL, entry.name);
        let Some(members) = document.read_unique_members(entry.value, &type_error) else { continue };
        let name = find_value(&members, "name").and_then(|name| String::parse(name).ok());
        let label = format!("{} {:?}", R::TYPE_LABEL, name.as_ref().unwrap_or(&entry.name));
        let mut reader = EntryReader { document, label: &label, key: entry.key, members: &members };
        reader.reject_unknown_keys(R::FIELDS);
        match R::read(reader.read_uuid(&entry.name), &mut reader) {
            Some(row) => parsed_entries.push(LocatedEntry { row, label, key: entry.key, members }),
            None => invalid_names.extend(name),
        }
    }
    (parsed_entries, invalid_names)
}

fn find_value<'a>(members: &[JsonMember<'a>], column: &str) -> Option<&'a RawValue> {
    members.iter().find(|member| member.name == column).map(|member| member.value).filter(|value| value.get() != "null")
}

fn to_json_key(field: &'static str) -> &'static str {
    field.trim_start_matches("r#")
}
