//! Builds the module, and installs its new and changed jobs. An import removes nothing, and changes no enabled job.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::migration::{ImportEntry, MODULE_NAME, PgCronMigration};
use crate::client::error::Result;
use crate::client::modules;
use crate::modules::loader::FileLimits;

/// A job or text resource that already exists in pgjobd.
#[derive(Deserialize)]
struct ExistingObject {
    uuid: Uuid,
    name: String,
    owner: String,
    module: Option<String>,
    interval: Option<String>,
    enabled: bool,
}

const EXISTING_OBJECTS_QUERY: &str = r#"
    select uuid, name, owner, module, "interval", enabled from pgjobd.job where owner = any ($1)
    union all
    select uuid, name, owner, module, null, false from pgjobd.textresource where owner = any ($1)"#;

const PROBLEMS_QUERY: &str = "
    select j.uuid, j.owner, s.problem from pgjobd.job j join pgjobd.job_status s using (name, owner)
    where j.uuid = any ($1) and s.problem is not null";

impl PgCronMigration {
    /// Returns the module's JSON, with every movable job.
    pub fn build_module(&mut self) -> Value {
        self.deduplicate_names(&[]);
        self.build_module_from(self.entries.iter().filter(|entry| entry.movable))
    }

    fn build_module_from<'a>(&self, entries: impl Iterator<Item = &'a ImportEntry>) -> Value {
        let (mut jobs, mut texts) = (Map::new(), Map::new());
        for entry @ ImportEntry { name, owner, database, interval, command, version, .. } in entries {
            // pg_cron neither catches up on missed ticks, nor starts a run twice.
            let mut job = json!({
                "name": name, "type": "sql", "interval": interval, "timezone": self.timezone, "enabled": false,
                "owner": owner, "database": database, "catch_up": "skip", "on_crash": "fail", "module": version,
            });
            job.as_object_mut().expect("job is a JSON object").retain(|_, value| !value.is_null());
            jobs.insert(entry.get_job_uuid().to_string(), job);
            let text = json!({ "name": name, "type": "sql", "value": command, "owner": owner, "module": version });
            texts.insert(entry.build_uuid(1).to_string(), text);
        }
        json!({ "jobs": jobs, "textresources": texts })
    }

    /// Appends the `jobid` to each name that another job or text resource of the same owner uses.
    fn deduplicate_names(&mut self, existing: &[ExistingObject]) {
        let mut uuids_by_name: HashMap<(String, String), Vec<Uuid>> = HashMap::new();
        for row in existing {
            uuids_by_name.entry((row.name.clone(), row.owner.clone())).or_default().push(row.uuid);
        }
        for entry in &mut self.entries {
            let uuids_by_name = uuids_by_name.entry((entry.name.clone(), entry.owner.clone())).or_default();
            if uuids_by_name.iter().all(|uuid| [entry.get_job_uuid(), entry.build_uuid(1)].contains(uuid)) {
                uuids_by_name.push(entry.get_job_uuid());
            } else {
                entry.name = format!("{}-{MODULE_NAME}-{}", entry.name, entry.jobid);
            }
        }
    }

    /// Updates the entries from pgjobd's jobs, and returns the indexes of the entries that an import must write.
    pub async fn reconcile_entries(&mut self) -> Result<Vec<usize>> {
        let existing_objects: Vec<ExistingObject> =
            self.pgjobd_client.query_rows(EXISTING_OBJECTS_QUERY, &[&self.list_owners()]).await?;
        self.deduplicate_names(&existing_objects);
        let objects_by_key: HashMap<_, _> =
            existing_objects.iter().map(|row| ((row.uuid, row.owner.as_str()), row)).collect();
        let mut pending_indexes = Vec::new();
        for (index, entry) in self.entries.iter_mut().enumerate() {
            match objects_by_key.get(&(entry.get_job_uuid(), &entry.owner)) {
                // A user's edits in pgjobd are preserved, unless the pg_cron job has changed too.
                Some(job) if job.enabled || !entry.movable || job.module.as_ref() == Some(&entry.version) => {
                    (entry.name, entry.interval, entry.on_in_pgjobd) =
                        (job.name.clone(), job.interval.clone(), job.enabled);
                }
                _ => pending_indexes.extend(entry.movable.then_some(index)),
            }
        }
        Ok(pending_indexes)
    }

    /// Returns the number of jobs added or updated. With `grant_access`, also grants access to their owners.
    pub async fn import_jobs(&mut self, grant_access: bool) -> Result<usize> {
        let pending_indexes = self.reconcile_entries().await?;
        let mut connection = self.pgjobd_client.acquire_long_call_connection().await?;
        let transaction = connection.begin_transaction().await?;
        if !pending_indexes.is_empty() {
            let json = self.build_module_from(pending_indexes.iter().map(|index| &self.entries[*index])).to_string();
            // The database enforces the daemon's size limit on each text.
            let (mut module, _) = modules::validate_inline_module(
                MODULE_NAME,
                &json,
                &FileLimits { module_bytes: u64::MAX, text_bytes: u64::MAX },
            )?;
            module.version = "1.0".into();
            modules::install_module(&transaction, &module, true).await?;
        }
        if grant_access {
            let sql = "select pgjobd.grant_access(rolname) from pg_roles
                       where rolname = any ($1::text[]) and not has_schema_privilege(oid, 'pgjobd', 'usage')";
            transaction.execute(sql, &[&self.list_owners()]).await?;
        }
        transaction.commit().await?;
        Ok(pending_indexes.len())
    }

    fn list_owners(&self) -> Vec<&str> {
        let owners: HashSet<&str> =
            self.entries.iter().filter(|entry| entry.movable).map(|entry| &*entry.owner).collect();
        owners.into_iter().collect()
    }

    /// Returns the `job_status.problem` of each entry's pgjobd job, in the order of `entries`.
    pub async fn list_problems(&self) -> Result<Vec<Option<String>>> {
        #[derive(Deserialize)]
        struct ProblemRow {
            uuid: Uuid,
            owner: String,
            problem: String,
        }
        let uuids: Vec<Uuid> = self.entries.iter().map(ImportEntry::get_job_uuid).collect();
        let problems: Vec<ProblemRow> = self.pgjobd_client.query_rows(PROBLEMS_QUERY, &[&uuids]).await?;
        let mut problems: HashMap<_, _> =
            problems.into_iter().map(|job| ((job.uuid, job.owner), job.problem)).collect();
        Ok(self.entries.iter().map(|entry| problems.remove(&(entry.get_job_uuid(), entry.owner.clone()))).collect())
    }
}
