//! The schema that a database has, and what a release must do before it can use that schema.

use tokio_postgres::{GenericClient, Row};

use super::release::Release;
use crate::postgres::Error;

/// The columns that [`InstalledSchema::from_row`] reads. Valid from schema version 2 on.
pub const INSTALLED_SCHEMA_QUERY: &str = "
    select version, digest, release,
           array(select checksum from _migration order by version) as checksums,
           array(select older_nodes_may_continue from _migration order by version) as compatible
    from _schema";

/// Schema version 1 has no table `_migration`.
const VERSION_1_QUERY: &str =
    "select version, digest, release, '{}'::bytea[] as checksums, '{}'::boolean[] as compatible from _schema";

#[derive(Debug, Clone, Default)]
pub struct InstalledSchema {
    /// 0 if there is no schema.
    pub version: i32,
    /// The number of the release that installed the definitions.
    pub release: Vec<i32>,
    digest: Vec<u8>,
    /// For each applied migration, in order: its checksum, and `older_nodes_may_continue`.
    checksums: Vec<Vec<u8>>,
    compatible: Vec<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Requirement {
    /// This build installed the schema.
    UpToDate,
    /// A later release installed the schema, and this release can use it unchanged.
    NewerCompatible,
    Migrations,
    /// The tables are current, and the definitions are those of an earlier release.
    Definitions,
    /// The definitions are those of another build of this release. Neither build is known to be the newer one, or to
    /// work with the other's definitions.
    OtherBuild,
}

impl Requirement {
    pub fn is_satisfied(self) -> bool {
        matches!(self, Requirement::UpToDate | Requirement::NewerCompatible)
    }
}

impl InstalledSchema {
    pub fn from_row(row: &Row) -> InstalledSchema {
        InstalledSchema {
            version: row.get("version"),
            release: row.get("release"),
            digest: row.get("digest"),
            checksums: row.get("checksums"),
            compatible: row.get("compatible"),
        }
    }

    pub(super) async fn load(client: &impl GenericClient) -> Result<InstalledSchema, Error> {
        let sql = "select to_regclass('_schema') is not null, to_regclass('_migration') is not null";
        let tables = client.query_one(sql, &[]).await?;
        let query = match (tables.get(0), tables.get(1)) {
            (false, _) => return Ok(InstalledSchema::default()),
            (true, false) => VERSION_1_QUERY,
            (true, true) => INSTALLED_SCHEMA_QUERY,
        };
        let row = client.query_opt(query, &[]).await?;
        let build_empty_table_error =
            || Error::Unavailable("the table pgjobd._schema is empty; is a restore in progress?".into());
        row.as_ref().map(InstalledSchema::from_row).ok_or_else(build_empty_table_error)
    }

    /// `digest` is the digest of `release`. Fails if a migration that `release` lacks excludes older nodes.
    pub fn get_requirement(&self, release: &Release, digest: &[u8]) -> Result<Requirement, Error> {
        let release_schema_version = release.get_schema_version();
        if self.version > release_schema_version {
            let is_compatible = |version: i32| self.compatible.get(version as usize - 1) == Some(&true);
            return match (release_schema_version + 1..=self.version).all(is_compatible) {
                true => Ok(Requirement::NewerCompatible),
                false => Err(Error::NewerSchema { found: self.version, known: release_schema_version }),
            };
        }
        Ok(if self.version < release_schema_version {
            Requirement::Migrations
        } else if self.digest == digest {
            Requirement::UpToDate
        } else {
            match self.release.cmp(&release.number) {
                std::cmp::Ordering::Less => Requirement::Definitions,
                std::cmp::Ordering::Equal => Requirement::OtherBuild,
                std::cmp::Ordering::Greater => Requirement::NewerCompatible,
            }
        })
    }

    pub(super) fn verify_checksums(&self, release: &Release) -> Result<(), Error> {
        let mut pairs = self.checksums.iter().zip(&release.migrations);
        match pairs.position(|(applied, migration)| *applied != migration.compute_checksum()) {
            None => Ok(()),
            Some(index) => Err(Error::Refused(format!(
                "the checksum of migration {} in the database differs from this build's, so the tables may differ too; \
                 use the build that applied the migration, or restore a backup from before it",
                index + 1
            ))),
        }
    }

    /// The live nodes that must stop before `release` is installed, as "name (version)".
    pub(super) async fn list_blocking_nodes(
        &self,
        client: &impl GenericClient,
        release: &Release,
        requirement: Requirement,
    ) -> Result<Vec<String>, Error> {
        let last_incompatible = release.migrations.iter().rposition(|migration| !migration.older_nodes_may_continue);
        let min_version = last_incompatible.map_or(0, |index| index as i32 + 1);
        if self.version == 0 || (min_version <= self.version && requirement != Requirement::OtherBuild) {
            return Ok(Vec::new());
        }
        let other_digest = (requirement == Requirement::OtherBuild).then_some(&self.digest);
        // Use to_jsonb, because schema version 1 lacks these two columns. In a copy of a database, `database`
        // identifies the nodes of the original.
        let sql = "select format('%s (%s)', name, version) from _node n, to_jsonb(n) columns
                   where stopped is null and heartbeat + lease > clock_timestamp() and database = current_database()
                     and (coalesce((columns -> 'schema_version')::integer, 1) < $1
                          or columns -> 'sql_digest' = to_jsonb($2::bytea))
                   order by name";
        Ok(client.query(sql, &[&min_version, &other_digest]).await?.iter().map(|row| row.get(0)).collect())
    }
}
