//! The SQL that one release of pgjobd installs.

use sha2::{Digest, Sha256};

macro_rules! concat_files {
    ($directory:literal: $($name:literal),* $(,)?) => {
        concat!($(include_str!(concat!("../../../sql/", $directory, "/", $name, ".sql"))),*)
    };
}

/// Each file follows those that its views and bound function bodies refer to.
const DEFINITIONS: &str = concat_files!(".":
    "internal/access/logins", "internal/queue/row_values", "internal/nodes/copies", "internal/access/roles",
    "internal/jobs/names", "internal/queue/notifications", "internal/access/audit", "internal/jobs/texts",
    "internal/jobs/syntax_checks",
    "internal/pipelines/graph", "internal/jobs/jobs", "internal/modules/removed_jobs", "internal/access/role_changes",
    "internal/scheduling/notices", "internal/queue/params", "internal/queue/enqueue", "internal/scheduling/ticks",
    "internal/queue/fences", "internal/map/children", "internal/queue/complete", "internal/queue/claim",
    "internal/queue/locks", "internal/nodes/leases", "internal/queue/control", "internal/pipelines/dependencies",
    "internal/pipelines/upstream_results", "internal/pipelines/caches", "internal/pipelines/cache_rows",
    "internal/pipelines/vars", "internal/pipelines/subscriptions", "internal/events/partitions",
    "internal/events/observer_chains", "internal/events/changes", "internal/events/observers",
    "internal/events/alerts", "internal/queue/run_details", "internal/jobs/status", "internal/pipelines/status",
    "internal/modules/install", "internal/modules/deploy", "internal/queue/retention", "internal/queue/lookup",
    "internal/access/tokens", "api/nodes", "api/runs", "api/jobs", "api/submit", "api/control", "api/run_context",
    "api/pipelines", "api/events", "api/modules", "api/access", "internal/access/grants",
);

/// The table changes of one schema version.
#[derive(Clone)]
pub struct Migration {
    pub sql: String,
    /// False if nodes of an earlier schema version cannot use the result, including its functions. The migration is
    /// then deferred until all of them have stopped.
    pub older_nodes_may_continue: bool,
}

impl Migration {
    pub fn compute_checksum(&self) -> Vec<u8> {
        compute_checksum(&self.sql)
    }
}

#[derive(Clone)]
pub struct Release {
    /// Major, minor and patch.
    pub number: Vec<i32>,
    /// The migration at index `n` produces schema version `n + 1`.
    pub migrations: Vec<Migration>,
    /// Every function, view, trigger and policy, and the statements that grant access to them.
    pub definitions: String,
    /// CREATE INDEX statements that an upgrade executes concurrently, after its transaction.
    pub concurrent_indexes: String,
}

impl Release {
    /// The release that this binary belongs to.
    pub fn current() -> Release {
        let number =
            [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
        let migrations = [
            concat_files!("migrations/0001": "jobs", "runs", "pipelines", "events", "nodes", "administration"),
            concat_files!("migrations/0002": "upgrades", "renames", "identity", "runs", "texts"),
        ];
        Release {
            number: number.map(|part| part.parse().expect("Cargo checks the version")).into(),
            migrations: vec![
                Migration { sql: migrations[0].into(), older_nodes_may_continue: false },
                Migration { sql: migrations[1].into(), older_nodes_may_continue: false },
            ],
            definitions: DEFINITIONS.into(),
            concurrent_indexes: include_str!("../../../sql/concurrent_indexes.sql").into(),
        }
    }

    pub fn get_schema_version(&self) -> i32 {
        self.migrations.len() as i32
    }

    /// Distinguishes two builds that have the same release number and different SQL.
    pub fn compute_digest(&self) -> Vec<u8> {
        compute_checksum(&format!("{}{}", self.definitions, self.concurrent_indexes))
    }
}

/// SHA-256 with LF line endings, so that a checkout with CRLF gives the same value.
pub(super) fn compute_checksum(sql: &str) -> Vec<u8> {
    Sha256::digest(sql.replace("\r\n", "\n")).to_vec()
}

pub fn format_release_number(number: &[i32]) -> String {
    number.iter().map(i32::to_string).collect::<Vec<_>>().join(".")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// By schema version. Append a checksum when its migration is released; never change one.
    const RELEASED_CHECKSUMS: &[&str] = &["0ee8d5cbb50280ff1b700f36273f1958b7205a795855d3ef779e904c668f9603"];

    #[test]
    fn released_migrations_are_unchanged() {
        let migrations = Release::current().migrations;
        for (index, expected) in RELEASED_CHECKSUMS.iter().enumerate() {
            let checksum: String =
                migrations[index].compute_checksum().iter().map(|byte| format!("{byte:02x}")).collect();
            assert_eq!(checksum, *expected, "migration {} is released: put the change in a new migration", index + 1);
        }
    }
}
