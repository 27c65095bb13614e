//! `pgjobd import pg_cron`, against the real extension.

use std::path::Path;

use pgjobd::client::pg_cron::schedule::{Translation, translate_schedule};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use super::{CommandOutput, read_line, run_pgjobd_as, spawn_pgjobd, wait_for_output};
use crate::connections::poolers::transaction_mode::PgBouncer;
use crate::modules::check::LIMITS;
use crate::support::database::{SqlClient, TestDatabase, quote_literal};
use crate::support::postgres::Postgres;

/// Uses the system's PostgreSQL installation if the shared server's installation has no pg_cron.
fn start_server_with_pg_cron() -> Postgres {
    if Postgres::get_shared().run_psql("postgres", "select name from pg_available_extensions where name = 'pg_cron'")
        == "pg_cron"
    {
        return Postgres::start_private();
    }
    let installations = (14..30).rev().map(|major| Path::new("/usr/lib/postgresql").join(major.to_string()));
    let mut pg_cron_installations = installations.filter(|directory| directory.join("lib/pg_cron.so").exists());
    Postgres::start_with_binaries(
        &pg_cron_installations.next().expect("pg_cron is missing: run scripts/setup --test").join("bin"),
    )
}

struct PgCronFixture {
    test_db: TestDatabase,
    /// A superuser connection to pg_cron's database.
    cron: SqlClient,
    postgres: Postgres,
}

impl PgCronFixture {
    /// Installs pg_cron in the test database or, with `separate_database`, in `postgres`.
    fn new(separate_database: bool) -> PgCronFixture {
        let mut postgres = start_server_with_pg_cron();
        let test_db = TestDatabase::create_empty(&postgres);
        let database = if separate_database { "postgres" } else { &test_db.name };
        let config_path = postgres.data_directory().join("postgresql.auto.conf");
        let config_text =
            format!("shared_preload_libraries = pg_cron\ncron.database_name = {database}\ncron.host = '127.0.0.1'\n");
        std::fs::write(config_path, config_text).unwrap();
        postgres.stop();
        postgres.start();
        let cron = SqlClient::new(postgres.build_url("postgres", database));
        cron.query("create extension pg_cron");
        super::run_pgjobd(&test_db, "migrate").assert_exit(0, "");
        PgCronFixture { test_db, cron, postgres }
    }

    fn schedule_cron_job(&self, name: &str, schedule: &str, command: &str, role: &str) {
        let (command, database) = (quote_literal(command), &self.test_db.name);
        self.cron.query(&format!(
            "select cron.schedule_in_database('{name}', '{schedule}', {command}, '{database}', '{role}')"
        ));
    }

    fn run_import(&self, flags: &str) -> CommandOutput {
        run_pgjobd_as(&self.test_db, "postgres", &format!("import pg_cron {flags}"))
    }

    /// Returns the names of the jobs that are active in pg_cron, and of those that are enabled in pgjobd.
    fn list_enabled_jobs(&self) -> [String; 2] {
        [
            self.cron.query("select string_agg(jobname, ' ' order by jobname) from cron.job where active"),
            self.test_db.query("select string_agg(name, ' ' order by name) from job where enabled"),
        ]
    }
}

#[test]
fn import_creates_disabled_jobs_with_role_database_and_schedule() {
    let fixture = PgCronFixture::new(false);
    let (PgCronFixture { test_db, cron, .. }, shop) = (&fixture, fixture.test_db.create_role("shop"));
    fixture.schedule_cron_job("nightly", "30 3 13 * fri", "select 'a'\r\n-- \\ \"b\"", &shop);
    fixture.schedule_cron_job("taken", "@daily", "vacuum", &test_db.name);
    fixture.schedule_cron_job("boot", "@reboot", "select", &shop);
    fixture.schedule_cron_job("never", "0 0 30 2 *", "select", &shop);
    fixture.schedule_cron_job("remote", "0 0 1 1 *", "select", &shop);
    cron.query("update cron.job set nodename = 'elsewhere.invalid', active = false where jobname = 'remote'");
    cron.query(
        "select cron.schedule('0 0 1 1 * *', 'select 6'); update cron.job set database = 'postgres' where jobid = 6",
    );
    // Only newer pg_cron versions accept these schedules, so insert the rows as such a version would store them.
    cron.query(&format!(
        "insert into cron.job (jobname, schedule, command, username, active)
         values ('often', '30 seconds', 'select', '{shop}', false), ('last', '0 12 $ * *', 'select', '{shop}', false)"
    ));
    test_db.create_job("taken", "sql", "select 'mine'");

    let directory = tempfile::tempdir().unwrap();
    std::fs::write(
        directory.path().join("cron.json"),
        fixture.run_import("--print").assert_exit(0, "left out boot").stdout,
    )
    .unwrap();
    super::run_pgjobd(test_db, &format!("check {}", directory.path().display())).assert_exit(0, "6 jobs");
    assert_eq!(test_db.query("select count(*) from job"), "1");
    let printed_module =
        pgjobd::modules::loader::scan_directory(directory.path(), &LIMITS).unwrap().remove(0).content.unwrap();
    assert!(printed_module.textresources.iter().any(|text| text.text.starts_with("select 'a'\r\n")));

    let output = fixture
        .run_import("--timezone europe/berlin")
        .assert_exit(0, "imported 6 jobs")
        .assert_exit(0, "1 job cannot move");
    output.assert_exit(0, "another server").assert_exit(0, "grant_access").assert_exit(0, "ignores a part");
    assert_eq!(
        test_db.query("select name, interval, owner, database from job where module is not null order by name"),
        format!(
            "last|cron:0 12 $ * *|{shop}|\nnever||{shop}|\nnightly|cron:30 3 13 * FRI|{shop}|\noften|every 30 seconds|{shop}|\n\
             pg_cron-6|cron:0 0 1 1 *|postgres|postgres\ntaken-pg_cron-2|cron:@daily|{}|",
            test_db.name
        )
    );
    let settings_sql = "select distinct enabled, on_crash, catch_up, timezone from job where module is not null";
    assert_eq!(test_db.query(settings_sql), "f|fail|skip|Europe/Berlin");
    let text_matches_sql =
        "select value = command from textresource, cron.job where name = 'nightly' and jobname = name";
    assert_eq!(cron.query(text_matches_sql), "t");
    fixture.run_import("").assert_exit(0, "imported 6 jobs");
    assert_eq!(test_db.query(settings_sql), "f|fail|skip|UTC");

    test_db.query("update job set retries = 3 where name = 'last'");
    cron.query("select cron.alter_job(1, command => 'select 2'); select cron.unschedule(4)");
    fixture.run_import("").assert_exit(0, "imported 1 job,");
    assert_eq!(cron.query(text_matches_sql), "t");
    assert_eq!(
        test_db.query("select name, retries from job where name in ('last', 'never') order by 1"),
        "last|3\nnever|0"
    );
}

#[test]
fn cutover_works_through_a_transaction_pooler_and_with_nonstandard_strings() {
    let fixture = PgCronFixture::new(false);
    let test_db = &fixture.test_db;
    fixture.schedule_cron_job("nightly", "0 0 1 1 *", "select", &test_db.name);
    let _daemon = test_db.start_daemon(&[]);
    test_db.superuser.query("alter role postgres set standard_conforming_strings = off");
    let pgbouncer = PgBouncer::start(fixture.postgres.port(), &test_db.name, "postgres");
    let url = pgbouncer.get_url(&test_db.name);
    for _ in 0..2 {
        fixture.run_import(&format!("--cutover --database-url {url}")).assert_exit(0, "switched 1 job");
        assert_eq!(fixture.list_enabled_jobs(), ["", "nightly"]);
        fixture.run_import(&format!("--undo --database-url {url}")).assert_exit(0, "switched 1 job");
        assert_eq!(fixture.list_enabled_jobs(), ["nightly", ""]);
    }
}

fn assert_cutover_and_undo(separate_database: bool) {
    let fixture = PgCronFixture::new(separate_database);
    let (PgCronFixture { test_db, cron, .. }, shop) = (&fixture, fixture.test_db.create_role("shop"));
    fixture.schedule_cron_job("a", "0 0 1 1 *", "select current_user, current_database()", &shop);
    fixture.schedule_cron_job("off", "0 0 1 1 *", "select", &shop);
    fixture.schedule_cron_job("boot", "@reboot", "select", &shop);
    cron.query("select cron.alter_job(2, active => false)");

    fixture.run_import("--cutover").assert_exit(1, "grant_access");
    fixture.run_import("--cutover --grant-access").assert_exit(1, "no daemon is running");
    let _daemon = test_db.start_daemon(&[]);
    test_db.superuser.query(&format!("alter role {shop} nologin"));
    fixture.run_import("--cutover").assert_exit(1, "cannot log in");
    test_db.superuser.query(&format!("alter role {shop} login"));
    test_db.wait_for_rows("select count(problem) from job_status", "0");
    test_db.query("alter table job add constraint stay_off check (not enabled or name <> 'a')");
    fixture.run_import("--cutover").assert_exit(1, "stay_off");
    test_db.query("alter table job drop constraint stay_off");
    assert_eq!(fixture.list_enabled_jobs(), ["a boot", ""]);

    fixture.run_import("--cutover").assert_exit(0, "switched 1 job to pgjobd");
    fixture.run_import("--cutover --force").assert_exit(0, "switched 0 jobs");
    assert_eq!(fixture.list_enabled_jobs(), ["boot", "a"]);
    assert_eq!(test_db.query("select count(*) from job union all select count(*) from run"), "2\n0");
    test_db.wait_for_rows(
        "select to_char(next_run at time zone 'UTC', 'MM-DD HH24:MI') from job_status where name = 'a'",
        "01-01 00:00",
    );
    super::run_pgjobd(test_db, "submit a --wait --json")
        .assert_exit(0, &shop)
        .assert_exit(0, &format!("\"{}\"}}", test_db.name));

    assert_eq!(fixture.run_import("--undo --json").parse_json()["switched"], 1);
    assert_eq!(fixture.list_enabled_jobs(), ["a boot", ""]);

    fixture.run_import("--cutover --force").assert_exit(0, "switched 1 job");
    cron.query("delete from cron.job");
    fixture.run_import("").assert_exit(0, "imported 0 jobs");
    fixture.run_import("--undo").assert_exit(0, "switched 0 jobs");
    assert_eq!(fixture.list_enabled_jobs(), ["", "a"]);
}

#[test]
fn cutover_is_atomic_and_reversible() {
    assert_cutover_and_undo(false);
}

#[test]
fn cutover_is_atomic_and_reversible_with_pg_cron_in_another_database() {
    assert_cutover_and_undo(true);
}

#[test]
fn cutover_waits_for_running_job() {
    let mut fixture = PgCronFixture::new(false);
    let role = fixture.test_db.name.clone();
    // `@reboot` is the only schedule that pg_cron starts without waiting for the next minute.
    fixture.test_db.query("create table go ()");
    let wait_sql = "do $$begin while not exists (select from go) loop perform pg_sleep(0.01); end loop; end$$";
    fixture.schedule_cron_job("long", "@reboot", wait_sql, &role);
    fixture.postgres.stop();
    fixture.postgres.start();
    let PgCronFixture { test_db, cron, .. } = &fixture;
    // A slow pg_cron launcher may also have started the job before the restart.
    let status_sql = "select status from cron.job_run_details where start_time > pg_postmaster_start_time()";
    cron.wait_for_rows(status_sql, "running");
    test_db.wait_for_rows("select 1", "1");
    cron.query("select cron.alter_job(1, schedule => '0 0 1 1 *')");

    let _daemon = test_db.start_daemon(&[]);
    fixture.run_import("--cutover --timeout 0s").assert_exit(7, "still running: long");
    let mut cutover = spawn_pgjobd(test_db, "postgres", "import pg_cron --cutover");
    assert_eq!(read_line(&mut cutover.stderr), "waiting for these to end: long");
    test_db.query("insert into go default values");
    wait_for_output(cutover).assert_exit(0, "switched 1 job");
    assert_eq!(cron.query(status_sql), "succeeded");
}

#[test]
fn role_imports_only_its_own_jobs_and_schedule_validation_matches_pg_cron() {
    let fixture = PgCronFixture::new(false);
    let (PgCronFixture { test_db, cron, .. }, shop) = (&fixture, fixture.test_db.create_role("shop"));
    fixture.schedule_cron_job("mine", "0 0 1 1 *", "select", &shop);
    fixture.schedule_cron_job("theirs", "0 0 1 1 *", "select", &test_db.name);
    cron.query(&format!(
        "select grant_access('{shop}'); grant usage on schema cron to {shop}; grant execute on function cron.alter_job to {shop}"
    ));
    run_pgjobd_as(test_db, &shop, "import pg_cron --cutover --force --timezone UTC")
        .assert_exit(0, "only its own jobs");
    assert_eq!(fixture.list_enabled_jobs(), ["theirs", "mine"]);

    let mut runner = TestRunner::deterministic();
    let schedule_strategy = super::pg_cron_schedules::generate_schedule(false);
    for iteration in 0..400 {
        let mut text = schedule_strategy.new_tree(&mut runner).unwrap().current().0;
        if iteration % 2 == 1 {
            text.insert(iteration * 7 % text.len(), b"*/,-?x9"[iteration % 7].into());
        }
        let alter_result = cron.try_query(&format!("select cron.alter_job(1, schedule => '{text}')"));
        match translate_schedule(&text) {
            Translation::Impossible(reason) => {
                assert!(alter_result.is_err() || reason.contains("backwards"), "{text:?}: {reason}")
            }
            _ => assert!(alter_result.is_ok(), "{text:?}: {alter_result:?}"),
        }
    }
}

#[test]
fn cutover_fails_when_cron_log_run_is_off() {
    let mut fixture = PgCronFixture::new(false);
    fixture.schedule_cron_job("a", "0 0 1 1 *", "select", &fixture.test_db.name);
    fixture.cron.query("alter system set cron.log_run = off");
    fixture.postgres.stop();
    fixture.postgres.start();
    fixture.run_import("--cutover").assert_exit(1, "cron.log_run is off");
    fixture.cron.wait_for_rows("select active from cron.job", "t");
}
