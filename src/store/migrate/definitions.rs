//! Makes the catalog's functions, views, triggers and policies equal to those that a release defines.
//!
//! Replacing a routine blocks no query, so all of them are replaced. A view, trigger or policy needs an exclusive lock,
//! and is replaced only if its statement has changed or it refers to an obsolete object.
//!
//! An obsolete routine or view outlives the upgrade's transaction, under another name if its own is needed: a call that
//! was waiting for the upgrade's locks continues in the old body of its function. The object is then dropped with
//! RESTRICT, so a user's dependent object is never dropped with it.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use tokio_postgres::Transaction;
use tokio_postgres::error::SqlState;

use super::release::compute_checksum;
use super::script::run_script;
use crate::domain::sql_statement::split_statements;
use crate::postgres::Error;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    /// `routine`, `view`, `trigger` or `policy`.
    kind: String,
    /// For a trigger or a policy: "name on table".
    name: String,
}

impl ObjectName {
    fn is_routine_or_view(&self) -> bool {
        ["routine", "view"].contains(&self.kind.as_str())
    }

    /// The relation that replacing or dropping the object locks.
    fn get_locked_relation(&self) -> Option<&str> {
        self.name.rsplit(' ').next().filter(|_| self.kind != "routine")
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

struct Definition<'a> {
    sql: &'a str,
    /// `None` for a statement that defines nothing, such as GRANT, which every upgrade executes.
    object: Option<ObjectName>,
    checksum: Vec<u8>,
}

fn parse_definition(sql: &str) -> Definition<'_> {
    let words: Vec<&str> = sql.split(|c: char| c.is_whitespace() || c == '(').filter(|w| !w.is_empty()).collect();
    let (kind, name) = match words.as_slice() {
        ["create", "or", "replace", "function" | "procedure", name, ..] => ("routine", (*name).to_owned()),
        ["create", "or", "replace", "view", name, ..] => ("view", (*name).to_owned()),
        ["create", "or", "replace", kind @ "trigger", name, rest @ ..]
        | ["create", kind @ "policy", name, rest @ ..] => {
            let table = rest.iter().skip_while(|word| **word != "on").nth(1).expect("the statement names its table");
            (*kind, format!("{name} on {table}"))
        }
        _ => return Definition { sql, object: None, checksum: Vec::new() },
    };
    Definition { sql, object: Some(ObjectName { kind: kind.into(), name }), checksum: compute_checksum(sql) }
}

/// An object in the schema pgjobd that some release has defined. Users' objects in the schema are not listed.
struct InstalledObject {
    name: ObjectName,
    oid: u32,
    /// The object's `classid` and `objid` in `pg_depend`.
    dependency_key: (u32, u32),
    /// The object's identity in the syntax of DROP.
    identity: String,
}

pub struct DefinitionPlan<'a> {
    definitions: Vec<Definition<'a>>,
    installed: Vec<InstalledObject>,
    /// The checksums of the statements that were executed last.
    recorded_checksums: HashSet<Vec<u8>>,
    /// Indexes into `installed`.
    obsolete: BTreeSet<usize>,
    /// pgjobd's objects that refer to an obsolete object.
    dependents_of_obsolete: HashSet<ObjectName>,
    /// A description of each user-defined object that refers to an obsolete object.
    pub conflicts: Vec<String>,
}

impl<'a> DefinitionPlan<'a> {
    /// Compares `sql` with the catalog, without writing or locking any relation.
    pub async fn compute(transaction: &Transaction<'_>, sql: &'a str) -> Result<DefinitionPlan<'a>, Error> {
        let definitions: Vec<_> =
            split_statements(sql).into_iter().map(|part| parse_definition(&sql[part.range])).collect();
        let defined_names: HashSet<&ObjectName> = definitions.iter().filter_map(|it| it.object.as_ref()).collect();
        let (recorded_names, recorded_checksums) = load_records(transaction).await?;
        let mut installed = list_installed_objects(transaction).await?;
        installed.retain(|object| defined_names.contains(&object.name) || recorded_names.contains(&object.name));

        let replaceable = find_replaceable_routines(transaction, &definitions, &installed).await?;
        let is_obsolete = |object: &InstalledObject| match object.name.kind.as_str() {
            "routine" => !replaceable.contains(&object.oid),
            _ => !defined_names.contains(&object.name),
        };
        let obsolete = (0..installed.len()).filter(|index| is_obsolete(&installed[*index])).collect();
        let mut plan = DefinitionPlan {
            definitions,
            installed,
            recorded_checksums,
            obsolete,
            dependents_of_obsolete: HashSet::new(),
            conflicts: Vec::new(),
        };
        plan.find_dependents(transaction).await?;
        Ok(plan)
    }

    fn list_obsolete(&self) -> impl Iterator<Item = &InstalledObject> {
        self.obsolete.iter().map(|index| &self.installed[*index])
    }

    fn list_obsolete_oids(&self, kind: &str) -> Vec<u32> {
        self.list_obsolete().filter(|object| object.name.kind == kind).map(|object| object.oid).collect()
    }

    /// Users' triggers do not conflict: a migration renames the function of an observer's trigger with ALTER.
    async fn find_dependents(&mut self, transaction: &Transaction<'_>) -> Result<(), Error> {
        let sql = "select distinct classid, objid, classid = 'pg_trigger'::regclass,
                          format('%s depends on %s',
                                 coalesce((select pg_describe_object('pg_class'::regclass, ev_class, 0) from pg_rewrite r
                                           where classid = 'pg_rewrite'::regclass and r.oid = objid),
                                          pg_describe_object(classid, objid, 0)),
                                 pg_describe_object(refclassid, refobjid, 0))
                   from pg_depend
                   where deptype = 'n' and (refclassid = 'pg_proc'::regclass and refobjid = any ($1)
                                            or refclassid = 'pg_class'::regclass and refobjid = any ($2))";
        let (routines, views) = (self.list_obsolete_oids("routine"), self.list_obsolete_oids("view"));
        self.conflicts.clear();
        for row in transaction.query(sql, &[&routines, &views]).await? {
            match self.installed.iter().find(|object| object.dependency_key == (row.get(0), row.get(1))) {
                Some(object) => drop(self.dependents_of_obsolete.insert(object.name.clone())),
                None if row.get(2) => {}
                None => self.conflicts.push(row.get(3)),
            }
        }
        Ok(())
    }

    fn is_installed(&self, name: &ObjectName) -> bool {
        self.installed.iter().any(|object| object.name == *name)
    }

    fn is_outdated(&self, definition: &Definition<'_>, name: &ObjectName) -> bool {
        !self.recorded_checksums.contains(&definition.checksum)
            || !self.is_installed(name)
            || self.dependents_of_obsolete.contains(name)
    }

    fn list_outdated(&self) -> impl Iterator<Item = &ObjectName> {
        self.definitions.iter().filter_map(|it| it.object.as_ref().filter(|name| self.is_outdated(it, name)))
    }

    /// A line for each object that would be created, replaced or dropped.
    pub fn describe_changes(&self) -> BTreeSet<String> {
        let describe = |name| format!("{} {name}", if self.is_installed(name) { "replace" } else { "create" });
        let drop_lines = self.list_obsolete().map(|object| format!("drop {} {}", object.name.kind, object.identity));
        self.list_outdated().map(describe).chain(drop_lines).collect()
    }

    /// The names of the relations that [`Self::apply`] locks exclusively.
    pub fn list_locked_relations(&self) -> Vec<String> {
        let names = self.list_outdated().chain(self.list_obsolete().map(|object| &object.name));
        names.filter_map(ObjectName::get_locked_relation).map(str::to_owned).collect()
    }

    /// Set `replace_all` after a migration, which may change the meaning of an unchanged statement.
    pub async fn apply(mut self, transaction: &Transaction<'_>, replace_all: bool) -> Result<(), Error> {
        let is_defined = |name: &ObjectName| self.definitions.iter().any(|it| it.object.as_ref() == Some(name));
        let must_retire = |object: &&InstalledObject| !object.name.is_routine_or_view() || is_defined(&object.name);
        let mut batch: String = self.list_obsolete().filter(must_retire).map(build_retire_statement).collect();
        for index in 0..self.definitions.len() {
            let definition = &self.definitions[index];
            let sql = definition.sql;
            match definition.object.clone().filter(|name| name.kind != "routine") {
                Some(name) if !replace_all && !self.is_outdated(definition, &name) => {}
                Some(name) if name.kind == "policy" => batch += &format!("drop policy if exists {}; {sql};", name.name),
                Some(name) if name.kind == "view" && self.is_installed(&name) => {
                    transaction.batch_execute(&std::mem::take(&mut batch)).await?;
                    self.replace_view(transaction, &name, sql).await?;
                }
                _ => batch += &format!("{sql};"),
            }
        }
        transaction.batch_execute(&batch).await?;
        self.find_dependents(transaction).await?;
        self.check_conflicts()?;
        self.save_records(transaction).await?;
        let sql = "insert into _definition (kind, name, checksum)
                   select 'routine', proname::text, ''::bytea from pg_proc where oid = any ($1)
                   union select 'view', relname::text, '' from pg_class where oid = any ($2)";
        transaction.execute(sql, &[&self.list_obsolete_oids("routine"), &self.list_obsolete_oids("view")]).await?;
        Ok(())
    }

    pub async fn drop_obsolete(self, transaction: &Transaction<'_>) -> Result<(), Error> {
        let oids = serde_json::json!([self.list_obsolete_oids("routine"), self.list_obsolete_oids("view")]);
        run_script(transaction, include_str!("../../../sql/migrator/drop_obsolete.sql"), oids).await?;
        self.save_records(transaction).await
    }

    pub fn check_conflicts(&self) -> Result<(), Error> {
        if self.conflicts.is_empty() {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "cannot upgrade the schema, because it drops or re-creates objects that yours depend on: {}; \
             drop your objects, upgrade, and create them again",
            self.conflicts.join("; ")
        )))
    }

    /// CREATE OR REPLACE keeps the view's dependents, but can only append columns. Any other change makes a new view.
    async fn replace_view(&mut self, transaction: &Transaction<'_>, name: &ObjectName, sql: &str) -> Result<(), Error> {
        match transaction.batch_execute(&format!("savepoint replace_view; {sql}; release replace_view")).await {
            Err(error) if error.code() == Some(&SqlState::INVALID_TABLE_DEFINITION) => {}
            outcome => return Ok(outcome?),
        }
        transaction.batch_execute("rollback to replace_view; release replace_view").await?;
        let index = self.installed.iter().position(|object| object.name == *name).expect("the view is installed");
        self.obsolete.insert(index);
        self.find_dependents(transaction).await?;
        self.check_conflicts()?;
        Ok(transaction.batch_execute(&format!("{}{sql}", build_retire_statement(&self.installed[index]))).await?)
    }

    async fn save_records(&self, transaction: &Transaction<'_>) -> Result<(), Error> {
        let (mut kinds, mut names, mut checksums) = (Vec::new(), Vec::new(), Vec::new());
        for definition in &self.definitions {
            if let Some(object) = &definition.object {
                kinds.push(&object.kind);
                names.push(&object.name);
                checksums.push(&definition.checksum);
            }
        }
        transaction.batch_execute("delete from _definition where true").await?;
        let sql =
            "insert into _definition (kind, name, checksum) select * from unnest($1::text[], $2::text[], $3::bytea[])";
        transaction.execute(sql, &[&kinds, &names, &checksums]).await?;
        Ok(())
    }
}

/// Frees the object's name. Nothing can depend on a trigger or a policy, so those are dropped at once.
fn build_retire_statement(object: &InstalledObject) -> String {
    let InstalledObject { name: ObjectName { kind, .. }, oid, identity, .. } = object;
    match object.name.is_routine_or_view() {
        true => format!("alter {kind} {identity} rename to _obsolete_{oid};"),
        false => format!("drop {kind} {identity};"),
    }
}

/// An empty checksum marks an object that [`DefinitionPlan::apply`] has left to be dropped.
pub async fn has_obsolete_objects(transaction: &Transaction<'_>) -> Result<bool, Error> {
    Ok(transaction.query_one("select exists (select from _definition where checksum = '')", &[]).await?.get(0))
}

async fn load_records(transaction: &Transaction<'_>) -> Result<(HashSet<ObjectName>, HashSet<Vec<u8>>), Error> {
    let mut rows = Vec::new();
    if transaction.query_one("select to_regclass('_definition') is not null", &[]).await?.get(0) {
        rows = transaction.query("select kind, name, checksum from _definition", &[]).await?;
    }
    // In an upgrade from 0.1.0 the table is missing before the migration, and empty after it.
    if rows.is_empty() {
        rows = transaction.query(include_str!("../../../sql/migrator/list_0_1_0_definitions.sql"), &[]).await?;
    }
    Ok(rows.iter().map(|row| (ObjectName { kind: row.get(0), name: row.get(1) }, row.get::<_, Vec<u8>>(2))).unzip())
}

async fn list_installed_objects(transaction: &Transaction<'_>) -> Result<Vec<InstalledObject>, Error> {
    let rows = transaction.query(include_str!("../../../sql/migrator/list_objects.sql"), &[]).await?;
    let objects = rows.iter().map(|row| InstalledObject {
        name: ObjectName { kind: row.get("kind"), name: row.get("name") },
        oid: row.get("oid"),
        dependency_key: (row.get("class_id"), row.get("object_id")),
        identity: row.get("identity"),
    });
    Ok(objects.collect())
}

/// The oids of the installed routines that CREATE OR REPLACE accepts as the old version of a defined one.
async fn find_replaceable_routines(
    transaction: &Transaction<'_>,
    definitions: &[Definition<'_>],
    installed: &[InstalledObject],
) -> Result<HashSet<u32>, Error> {
    let is_installed_routine =
        |name: &ObjectName| name.kind == "routine" && installed.iter().any(|it| it.name == *name);
    let headers: Vec<(&str, &str)> = definitions
        .iter()
        .filter_map(|definition| {
            let object = definition.object.as_ref().filter(|name| is_installed_routine(name))?;
            let (header, _) = definition.sql.split_once("language ").expect("LANGUAGE follows a routine's signature");
            Some((object.name.as_str(), header))
        })
        .collect();
    let script = include_str!("../../../sql/migrator/find_replaceable_routines.sql");
    run_script(transaction, script, serde_json::json!(headers)).await?;
    let oids = transaction.query_one("select current_setting('pgjobd.migrator_output')::oid[]", &[]).await?;
    Ok(oids.get::<_, Vec<u32>>(0).into_iter().collect())
}
