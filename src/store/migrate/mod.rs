//! Installs and upgrades the schema, in one transaction under one advisory lock.
//!
//! Migrations change tables and only go forward. Definitions (functions, views, triggers and policies) are declared
//! once, and never replace those of a later release. So the nodes of a rolling upgrade do not undo each other's, and a
//! release whose functions its predecessor cannot call must bring a migration that excludes older nodes.

mod definitions;
mod indexes;
mod installed;
mod locks;
mod release;
mod script;

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use definitions::DefinitionPlan;
pub use installed::{INSTALLED_SCHEMA_QUERY, InstalledSchema, Requirement};
pub use release::{Migration, Release, format_release_number};
use tokio_postgres::{Client, IsolationLevel, Transaction};

use super::lock_holders::{LockHolder, LockMonitor, describe_lock_holders};
use crate::postgres::config::settings::Settings;
use crate::postgres::{Error, connect};

/// "pgjobd" in ASCII. Every release uses this key.
const UPGRADE_LOCK: i64 = 0x7067_6a6f_6264;

/// Shorter than the default `deadlock_timeout`, so that in a deadlock the upgrade fails and the application does not.
const DEFAULT_LOCK_TIMEOUT: Duration = Duration::from_millis(750);

/// How long obsolete routines are kept for a transaction that was open at the end of the upgrade.
const MAX_OLD_CALL_DURATION: Duration = Duration::from_secs(5);

/// The idle timeout keeps a node that is suspended during an upgrade from blocking the others.
const SETTINGS: &str = "
    set local search_path = pgjobd, pg_temp;
    set local standard_conforming_strings = on;
    set local statement_timeout = 0;
    set local lock_timeout = 0;
    set local idle_in_transaction_session_timeout = '10s';
    set local client_min_messages = warning;
    set local jit = off;";

/// The changes, locks and blockers of an upgrade in the database's current state.
pub struct UpgradePlan {
    pub installed: InstalledSchema,
    pub requirement: Requirement,
    /// The live nodes that must stop first.
    pub blocking_nodes: Vec<String>,
    /// A line for each definition that would be created, replaced or dropped.
    pub definition_changes: BTreeSet<String>,
    /// The tables and views that would be locked exclusively.
    pub locked_relations: Vec<String>,
    /// The long transactions that hold a lock on one of those relations.
    pub lock_holders: Vec<LockHolder>,
    pub missing_indexes: Vec<String>,
    /// Why the upgrade would be refused.
    pub refusal: Option<Error>,
}

#[derive(Debug)]
pub enum UpgradeOutcome {
    Unchanged,
    Applied,
    WaitingForNodes(Vec<String>),
    WaitingForLocks(Vec<LockHolder>),
    /// No single long transaction held a conflicting lock, but the locks were not granted within the lock timeout.
    LockTimeout,
}

impl fmt::Display for UpgradeOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            UpgradeOutcome::Unchanged => write!(f, "the schema needs no upgrade"),
            UpgradeOutcome::Applied => write!(f, "the schema was upgraded"),
            UpgradeOutcome::WaitingForNodes(nodes) => {
                write!(f, "the schema upgrade waits for these nodes to stop: {}", nodes.join(", "))
            }
            UpgradeOutcome::WaitingForLocks(holders) => {
                write!(f, "the schema upgrade waits for a lock: {}", describe_lock_holders(holders))
            }
            UpgradeOutcome::LockTimeout => write!(
                f,
                "the schema upgrade timed out waiting for its locks; if that continues, run pgjobd migrate --lock-timeout 10s"
            ),
        }
    }
}

pub struct Migrator<'a> {
    client: Client,
    release: &'a Release,
    login_role: String,
    /// The longest time for which one attempt may block other sessions' queries while it waits for its locks.
    pub lock_timeout: Duration,
    has_checked_conflicts: bool,
}

impl<'a> Migrator<'a> {
    pub async fn connect(settings: &Settings, release: &'a Release) -> Result<Migrator<'a>, Error> {
        let (client, connection) = connect::open_writable_client(settings).await?;
        tokio::spawn(connection);
        let login_role = settings.user().to_owned();
        Ok(Migrator { client, release, login_role, lock_timeout: DEFAULT_LOCK_TIMEOUT, has_checked_conflicts: false })
    }

    /// Computes the upgrade plan without writing, and without any lock that blocks a query.
    pub async fn plan(&mut self) -> Result<UpgradePlan, Error> {
        let (release, lock_timeout) = (self.release, self.lock_timeout);
        let plan_future = async {
            let (transaction, installed, requirement) = begin_upgrade(&mut self.client, release).await?;
            let missing_indexes = match requirement {
                Requirement::NewerCompatible => Vec::new(),
                _ => indexes::list_missing(&transaction, release).await?,
            };
            let mut plan = UpgradePlan {
                blocking_nodes: installed.list_blocking_nodes(&transaction, release, requirement).await?,
                installed,
                requirement,
                definition_changes: BTreeSet::new(),
                locked_relations: Vec::new(),
                lock_holders: Vec::new(),
                missing_indexes: missing_indexes.iter().map(|index| index.name.to_owned()).collect(),
                refusal: None,
            };
            if !requirement.is_satisfied() {
                let definitions = DefinitionPlan::compute(&transaction, &release.definitions).await?;
                let relations = list_locked_relations(&transaction, requirement, &definitions).await?;
                plan.lock_holders = locks::find_long_lock_holders(&transaction, &relations, lock_timeout).await?;
                plan.locked_relations = relations.into_iter().map(|relation| relation.name).collect();
                plan.definition_changes = definitions.describe_changes();
                plan.refusal = definitions.check_conflicts().err();
            }
            transaction.rollback().await?;
            Ok(plan)
        };
        plan_future.await.map_err(|error| self.explain_error(error))
    }

    /// Attempts the upgrade once. The caller retries until the outcome is `Applied` or `Unchanged`.
    pub async fn try_upgrade(&mut self) -> Result<UpgradeOutcome, Error> {
        match self.upgrade_in_transaction().await {
            Err(error) if is_lock_conflict(&error) => {
                let mut holders = self.sample_lock_holders(&mut LockMonitor::default()).await?;
                holders.retain(LockHolder::is_vacuum);
                Ok(if holders.is_empty() {
                    UpgradeOutcome::LockTimeout
                } else {
                    UpgradeOutcome::WaitingForLocks(holders)
                })
            }
            outcome => outcome.map_err(|error| self.explain_error(error)),
        }
    }

    pub async fn sample_lock_holders(&self, monitor: &mut LockMonitor) -> Result<Vec<LockHolder>, Error> {
        monitor.sample_holders(&self.client).await
    }

    async fn upgrade_in_transaction(&mut self) -> Result<UpgradeOutcome, Error> {
        let release = self.release;
        let (transaction, installed, requirement) = begin_upgrade(&mut self.client, release).await?;
        if requirement.is_satisfied() {
            transaction.rollback().await?;
            return Ok(UpgradeOutcome::Unchanged);
        }
        let nodes = installed.list_blocking_nodes(&transaction, release, requirement).await?;
        if !nodes.is_empty() && self.has_checked_conflicts {
            return Ok(UpgradeOutcome::WaitingForNodes(nodes));
        }
        // Check for conflicts before waiting for nodes too, so that a rolling restart fails at its first node and not
        // after its last.
        let mut definitions = DefinitionPlan::compute(&transaction, &release.definitions).await?;
        definitions.check_conflicts()?;
        self.has_checked_conflicts = true;
        if !nodes.is_empty() {
            return Ok(UpgradeOutcome::WaitingForNodes(nodes));
        }

        let relations = list_locked_relations(&transaction, requirement, &definitions).await?;
        let holders = locks::find_long_lock_holders(&transaction, &relations, self.lock_timeout).await?;
        if !holders.is_empty() {
            return Ok(UpgradeOutcome::WaitingForLocks(holders));
        }
        locks::lock_relations(&transaction, &relations, self.lock_timeout).await?;
        // A node may have renewed its lease before `_node` was locked.
        let nodes = installed.list_blocking_nodes(&transaction, release, requirement).await?;
        if !nodes.is_empty() {
            return Ok(UpgradeOutcome::WaitingForNodes(nodes));
        }

        let has_migrations = requirement == Requirement::Migrations;
        if has_migrations {
            apply_migrations(&transaction, release, installed.version).await?;
            definitions = DefinitionPlan::compute(&transaction, &release.definitions).await?;
        }
        definitions.apply(&transaction, has_migrations).await?;
        record_release(&transaction, release).await?;
        transaction.commit().await?;
        Ok(UpgradeOutcome::Applied)
    }

    /// Drops the routines and views that an upgrade has made obsolete, once the calls that may use them have ended.
    pub async fn drop_obsolete_objects(&mut self) -> Result<(), Error> {
        let (transaction, _, requirement) = begin_upgrade(&mut self.client, self.release).await?;
        if requirement == Requirement::UpToDate && definitions::has_obsolete_objects(&transaction).await? {
            let relations = locks::list_relations(&transaction, None).await?;
            locks::find_long_lock_holders(&transaction, &relations, MAX_OLD_CALL_DURATION).await?;
            DefinitionPlan::compute(&transaction, &self.release.definitions).await?.drop_obsolete(&transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Builds the missing indexes and returns their names, or `None` if another session is building them. The build
    /// waits for open transactions, and blocks none.
    pub async fn build_indexes(&mut self) -> Result<Option<Vec<String>>, Error> {
        let (transaction, _, requirement) = begin_upgrade(&mut self.client, self.release).await?;
        let is_complete = indexes::list_missing(&transaction, self.release).await?.is_empty();
        transaction.rollback().await?;
        // A later release may have dropped an index that this release defines.
        if is_complete || requirement != Requirement::UpToDate {
            return Ok(Some(Vec::new()));
        }
        self.client.batch_execute(&SETTINGS.replace(" local ", " ")).await?;
        let built_names = indexes::build_missing(&self.client, self.release).await?;
        self.client.batch_execute("reset all").await?;
        Ok(built_names)
    }

    fn explain_error(&self, error: Error) -> Error {
        match error.code() {
            Some("42501") => Error::Refused(format!(
                "{error}; role \"{}\" must be able to create the schema pgjobd, or be a member of the role that did",
                self.login_role
            )),
            Some(_) if !error.is_transient() => Error::Refused(format!("cannot install the schema: {error}")),
            _ => error,
        }
    }
}

/// A lock timeout, a statement timeout while locking, a deadlock, or a GRANT that committed concurrently. PostgreSQL
/// reports the last as an internal error, whose message it does not translate.
fn is_lock_conflict(error: &Error) -> bool {
    matches!(error.code(), Some("55P03" | "57014" | "40P01")) || error.to_string() == "tuple concurrently updated"
}

/// Begins a transaction that holds the upgrade lock and has the role that owns the tables.
async fn begin_upgrade<'a>(
    client: &'a mut Client,
    release: &Release,
) -> Result<(Transaction<'a>, InstalledSchema, Requirement), Error> {
    let transaction = client.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start().await?;
    let lock = format!("{SETTINGS} select pg_advisory_xact_lock({UPGRADE_LOCK}); set local lock_timeout = '2s'");
    transaction.batch_execute(&lock).await?;
    let sql = "select current_setting('server_version_num')::integer,
                      (select relowner::regrole::text from pg_class
                       where relnamespace = to_regnamespace('pgjobd') and relname = '_schema')";
    let server = transaction.query_one(sql, &[]).await?;
    if server.get::<_, i32>(0) < 140_000 {
        return Err(Error::Refused("pgjobd needs PostgreSQL 14 or later".into()));
    }
    if let Some(owner) = server.get::<_, Option<&str>>(1) {
        transaction.batch_execute(&format!("set local role {owner}")).await?;
    }
    let installed = InstalledSchema::load(&transaction).await?;
    let mut requirement = installed.get_requirement(release, &release.compute_digest())?;
    installed.verify_checksums(release)?;
    // A restore without privileges leaves every function executable by PUBLIC until the grants are applied again.
    let sql =
        "select exists (select from pg_proc where pronamespace = to_regnamespace('pgjobd') and proname = '_renew_lease'
                              and has_function_privilege('public', oid, 'execute'))";
    if requirement == Requirement::UpToDate && transaction.query_one(sql, &[]).await?.get(0) {
        requirement = Requirement::Definitions;
    }
    Ok((transaction, installed, requirement))
}

async fn list_locked_relations(
    transaction: &Transaction<'_>,
    requirement: Requirement,
    definitions: &DefinitionPlan<'_>,
) -> Result<Vec<locks::Relation>, Error> {
    let names = (requirement != Requirement::Migrations).then(|| definitions.list_locked_relations());
    locks::list_relations(transaction, names.as_deref()).await
}

async fn apply_migrations(transaction: &Transaction<'_>, release: &Release, from_version: i32) -> Result<(), Error> {
    if from_version == 0 {
        // CREATE SCHEMA IF NOT EXISTS would need CREATE on the database even if the schema exists.
        if transaction.query_one("select to_regnamespace('pgjobd') is null", &[]).await?.get(0) {
            transaction.batch_execute("create schema pgjobd").await?;
        }
        let sql = "create table _schema (version integer not null, digest bytea not null, release integer[] not null)";
        transaction.batch_execute(sql).await?;
    }
    for migration in &release.migrations[from_version as usize..] {
        transaction.batch_execute(&migration.sql).await?;
    }
    if from_version == 0 {
        transaction.batch_execute(&release.concurrent_indexes).await?;
    }
    let sql = "insert into _migration (version, checksum, older_nodes_may_continue) values ($1, $2, $3)
               on conflict do nothing";
    for (version, migration) in (1..).zip(&release.migrations) {
        let version: i32 = version;
        transaction
            .execute(sql, &[&version, &migration.compute_checksum(), &migration.older_nodes_may_continue])
            .await?;
    }
    Ok(())
}

async fn record_release(transaction: &Transaction<'_>, release: &Release) -> Result<(), Error> {
    transaction.batch_execute("delete from _schema where true").await?;
    let sql = "insert into _schema (version, digest, release) values ($1, $2, $3)";
    transaction.execute(sql, &[&release.get_schema_version(), &release.compute_digest(), &release.number]).await?;
    Ok(())
}
