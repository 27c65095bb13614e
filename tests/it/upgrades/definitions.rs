//! Changes of functions, views, triggers, policies and indexes between releases.

use pgjobd::store::migrate::{Release, UpgradeOutcome};

use super::{add_migration, assert_same_catalog, derive_release, try_upgrade, upgrade, with_migrator};
use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;
use crate::support::tenants::Role;

const NEW_SUBMIT_ARGUMENT: (&str, &str) = (
    "entry text default null, run_as text default null, caller _caller default _me()\n) returns bigint language plpgsql security definer\n",
    "entry text default null, run_as text default null, tag text default null, caller _caller default _me()\n) returns bigint language plpgsql security definer\n",
);

fn install_fresh(release: &Release) -> TestDatabase {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    upgrade(&test_db, release);
    test_db
}

#[test]
fn change_of_function_applies_beside_open_transaction() {
    let test_db = TestDatabase::new();
    test_db.create_job("note", "sql", "select 1");
    let open_transaction = test_db.connect(&test_db.name);
    open_transaction
        .query("begin; select submit('note'); update job set retries = 1; select from run, job_status, textresource");

    let release = derive_release(&[("until is in the past", "until has passed")]);
    let plan =
        with_migrator(&test_db.build_url(&test_db.name), &release, async |migrator| migrator.plan().await.unwrap());
    assert_eq!(Vec::from_iter(plan.definition_changes), ["replace routine pause"]);
    assert_eq!(plan.locked_relations, [""; 0]);
    assert!(matches!(try_upgrade(&test_db, &release), Ok(UpgradeOutcome::Applied)));
    test_db.assert_query_fails("select pause(until => now() - interval '1 day')", "until has passed");
}

#[test]
fn change_of_view_or_policy_locks_only_its_relation() {
    let test_db = TestDatabase::new();
    let release = derive_release(&[
        ("clock_timestamp() as now;", "clock_timestamp() as now, 1 as added;"),
        ("create policy tenant on textresource using (", "create policy tenant on textresource using (true and "),
    ]);
    let plan =
        with_migrator(&test_db.build_url(&test_db.name), &release, async |migrator| migrator.plan().await.unwrap());
    assert_eq!(plan.locked_relations, ["status", "textresource"]);
    upgrade(&test_db, &release);
    assert_same_catalog(&test_db, &install_fresh(&release));
}

#[test]
fn changed_signatures_and_removed_objects_give_catalog_of_fresh_install() {
    let test_db = TestDatabase::new();
    let tenant = Role::create_tenant(&test_db, "shop");
    tenant.create_job("note", "sql", "select 1");
    test_db.query("create view my_runs as select * from run");
    let release = derive_release(&[
        NEW_SUBMIT_ARGUMENT,
        // A renamed parameter of a function that policies use.
        ("roles text[], callable bigint[]", "roles text[], callable_ids bigint[]"),
        ("any (callable)", "any (callable_ids)"),
        // A new return type of the function beneath the view `run`.
        ("restarted timestamptz\n)", "restarted timestamptz, added integer\n)"),
        ("null::text collate \"C\", restarted\n", "null::text collate \"C\", restarted, 1\n"),
        ("refresh, restarted\n    from _history", "refresh, restarted, 1\n    from _history"),
        // A column that is not appended, in a view that other views read.
        (
            "select j.id, j.name, j.owner, j.type, j.interval,",
            "select 1 as added, j.id, j.name, j.owner, j.type, j.interval,",
        ),
        // A function, a view and triggers that the new release no longer defines.
        ("_audit_truncate", "_audit_truncation"),
        ("_default_handler_problem", "_handler_problem"),
        ("trigger audit_truncate", "trigger audit_truncation"),
    ]);
    upgrade(&test_db, &release);

    let run = tenant.query("select submit('note')");
    assert_eq!(test_db.query("select id from my_runs"), run);
    let fresh_db = install_fresh(&release);
    Role::create_tenant(&fresh_db, "shop");
    assert_same_catalog(&test_db, &fresh_db);
}

#[test]
fn upgrade_that_would_drop_users_object_is_refused_before_nodes_stop() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create view submit_note as select submit('note')");
    let release = add_migration(derive_release(&[NEW_SUBMIT_ARGUMENT]), "create table _added ()", false);
    let error = try_upgrade(&test_db, &release).unwrap_err().to_string();
    assert!(error.contains("view public.submit_note depends on function submit("), "{error}");
    assert_eq!(test_db.query("select to_regclass('submit_note'), to_regclass('_added')"), "submit_note|");
}

#[test]
fn edited_migration_is_refused() {
    let test_db = TestDatabase::new();
    let mut release = derive_release(&[]);
    release.migrations[0].sql.push_str("alter table job add added integer;");
    let error = try_upgrade(&test_db, &release).unwrap_err().to_string();
    assert!(error.contains("checksum of migration 1"), "{error}");
}

#[test]
fn history_index_is_built_while_runs_complete_and_again_after_interruption() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let mut release = derive_release(&[]);
    release.concurrent_indexes.push_str("create index _history_added on _history (description);");
    upgrade(&test_db, &release);

    let writer = test_db.connect(&test_db.name);
    writer.query("begin; lock table _history in row exclusive mode");
    let url = test_db.build_url(&test_db.name);
    let build_indexes = || with_migrator(&url, &release, async |migrator| migrator.build_indexes().await);
    let is_valid = "select indisvalid from pg_index where indexrelid = to_regclass('_history_added')";
    std::thread::scope(|scope| {
        let build = scope.spawn(build_indexes);
        test_db.wait_for_rows(is_valid, "f");
        assert_eq!(test_db.run_text("sql", "select 1", "state"), "succeeded");
        test_db.query(
            "select pg_cancel_backend(pid) from pg_stat_progress_create_index where datname = current_database()",
        );
        assert!(build.join().unwrap().is_err());
    });
    writer.query("commit");

    let built_names =
        crate::support::wait_until(|| build_indexes().unwrap().ok_or("the first build still has the lock".into()));
    assert_eq!(built_names, ["_history_added"]);
    assert_eq!(test_db.query(is_valid), "t");
}
