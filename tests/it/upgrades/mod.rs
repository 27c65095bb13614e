//! Schema upgrades: from released versions, and to releases that the tests derive from the current one.

mod command;
mod definitions;
mod from_0_1_0;
mod older_nodes;

use pgjobd::postgres::Error;
use pgjobd::postgres::config::settings::Settings;
use pgjobd::store::migrate::{Migration, Migrator, Release, UpgradeOutcome};

use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, run_process};

/// A database as `pgjobd migrate` of release 0.1.0 leaves it.
fn install_0_1_0() -> TestDatabase {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    test_db.query(&format!(
        "begin; set local search_path = pgjobd, pg_temp; create schema pgjobd;
         create table _schema (version integer not null, digest bytea not null, release integer[] not null);
         {} {} insert into _schema values (1, '', '{{0, 1, 0}}'); commit",
        Release::current().migrations[0].sql,
        include_str!("../../data/releases/0.1.0-functions.sql"),
    ));
    test_db
}

/// Registers a node of release 0.1.0 whose lease outlasts the test. Returns its id.
fn register_0_1_0_node(test_db: &TestDatabase) -> String {
    test_db.query("select _heartbeat('old', '0.1.0', 16, '1 hour', true)")
}

/// The current release with the next minor number, and each `(from, to)` replaced in its definitions.
#[track_caller]
fn derive_release(replacements: &[(&str, &str)]) -> Release {
    let mut release = Release::current();
    release.number[1] += 1;
    for (from, to) in replacements {
        assert!(release.definitions.contains(from), "the definitions lack {from:?}");
        release.definitions = release.definitions.replace(from, to);
    }
    release
}

fn add_migration(mut release: Release, sql: &str, older_nodes_may_continue: bool) -> Release {
    release.migrations.push(Migration { sql: sql.into(), older_nodes_may_continue });
    release
}

fn with_migrator<T>(url: &str, release: &Release, action: impl AsyncFnOnce(&mut Migrator<'_>) -> T) -> T {
    let settings = Settings::with_environment(Some(url), [("PGCONNECT_TIMEOUT".into(), "60".into())]).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { action(&mut Migrator::connect(&settings, release).await.unwrap()).await })
}

fn try_upgrade(test_db: &TestDatabase, release: &Release) -> Result<UpgradeOutcome, Error> {
    with_migrator(&test_db.build_url(&test_db.name), release, async |migrator| migrator.try_upgrade().await)
}

/// Repeats the attempt as a node does, since a node's own query may briefly hold a lock.
#[track_caller]
fn upgrade(test_db: &TestDatabase, release: &Release) {
    crate::support::wait_until(|| match try_upgrade(test_db, release).unwrap() {
        UpgradeOutcome::Applied => Ok(()),
        UpgradeOutcome::Unchanged => panic!("the release changes nothing"),
        outcome => Err(outcome.to_string()),
    });
    with_migrator(&test_db.build_url(&test_db.name), release, async |migrator| {
        migrator.drop_obsolete_objects().await.unwrap()
    });
}

/// The entries of pg_dump's script for the schema pgjobd, sorted and without the database's name.
fn dump_catalog(test_db: &TestDatabase) -> Vec<String> {
    let mut command = Postgres::get_shared().build_client_command("pg_dump");
    let script =
        run_process(command.args(["--schema-only", "--schema=pgjobd", "--dbname", &test_db.build_url(&test_db.name)]));
    let script = script.replace(&test_db.name, "site");
    let mut entries: Vec<String> =
        script.split("\n\n").filter(|entry| !entry.trim().starts_with('\\')).map(str::to_owned).collect();
    entries.sort();
    entries
}

#[track_caller]
fn assert_same_catalog(actual: &TestDatabase, expected: &TestDatabase) {
    let (actual, expected) = (dump_catalog(actual), dump_catalog(expected));
    let extra_entries: Vec<_> = actual.iter().filter(|entry| !expected.contains(entry)).collect();
    let missing_entries: Vec<_> = expected.iter().filter(|entry| !actual.contains(entry)).collect();
    assert!(
        extra_entries.is_empty() && missing_entries.is_empty(),
        "extra: {extra_entries:#?}\nmissing: {missing_entries:#?}"
    );
    assert_eq!(actual.len(), expected.len());
}
