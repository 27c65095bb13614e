//! The daemon logs in as each job's role: with each authentication method, in other databases, and within its limits.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use crate::connections::login::write_with_mode;
use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, run_process};
use crate::support::tenants::{MultiTenantFixture, Role};

/// Starts a private server with a tenant whose job `who` returns its login and its certificate's DN. The test's own
/// connections are already open, so they survive a change of pg_hba.conf.
fn start_server_with_tenant() -> (Postgres, TestDatabase, Role) {
    let postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    let shop = Role::create_tenant(&test_db, "shop");
    shop.create_job(
        "who",
        "sql",
        "select concat(session_user, client_dn) as who from pg_stat_ssl where pid = pg_backend_pid()",
    );
    (postgres, test_db, shop)
}

fn get_job_login(role: &Role) -> String {
    role.wait_for_run(&role.query("select submit('who')"), "coalesce(result -> 0 ->> 'who', error)")
}

fn spawn_daemon(test_db: &TestDatabase, url: &str) -> Daemon {
    Daemon::spawn(test_db.build_command(&test_db.name).args(["serve", "--database-url", url]))
}

#[test]
fn password_file_is_read_for_each_connection() {
    let (postgres, test_db, shop) = start_server_with_tenant();
    let password_file = tempfile::NamedTempFile::new().unwrap();
    test_db
        .superuser
        .query(&format!("alter role {} password 'first'; alter role {shop} password 'first'", test_db.name));
    postgres.set_hba("host all all 127.0.0.1/32 scram-sha-256");
    // The daemon's own password is also valid for the tenant, but the daemon must not try it.
    let daemon = spawn_daemon(
        &test_db,
        &format!("{}?password=first&passfile={}", test_db.build_url(&test_db.name), password_file.path().display()),
    );
    shop.wait_for_rows("select problem ~ 'cannot log in as role .* password file' from job_status", "t");
    let waiting_run = shop.query("select submit('who')");
    assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded");
    assert_eq!(shop.query("select state, waiting_for ~ 'cannot log in' from run"), "waiting|t");

    write_with_mode(password_file.path(), format!("*:*:*:{shop}:first\r\n"), 0o600);
    assert_eq!(shop.wait_for_run(&waiting_run, "result -> 0 ->> 'who'"), shop.to_string());
    assert_eq!(shop.query("select problem from job_status"), "");

    write_with_mode(password_file.path(), format!("*:*:*:{shop}:second\n"), 0o600);
    test_db.superuser.query(&format!("alter role {shop} password 'second'"));
    test_db.superuser.query(&format!(
        "select pg_terminate_backend(pid, 60000) from pg_stat_activity where usename = '{shop}' and application_name ~ '^pgjobd '"
    ));
    assert_eq!(get_job_login(&shop), shop.to_string());
    assert!(!daemon.read_log().contains("first") && !daemon.read_log().contains("=second"));
}

#[test]
fn daemon_logs_in_with_peer_mapping() {
    let (postgres, test_db, shop) = start_server_with_tenant();
    let os_user = run_process(Command::new("id").arg("-un"));
    let write_ident_map = |roles: &[&str]| {
        let lines: Vec<_> = roles.iter().map(|role| format!("m {os_user} {role}\n")).collect();
        fs::write(postgres.data_directory().join("pg_ident.conf"), lines.concat()).unwrap();
        postgres.set_hba("local all all peer map=m");
    };
    write_ident_map(&[&test_db.name]);
    let _daemon = spawn_daemon(&test_db, &postgres.build_socket_url(&test_db.name, &test_db.name));
    shop.wait_for_rows("select problem ~ 'Peer authentication failed.* peer mapping' from job_status", "t");
    write_ident_map(&[&test_db.name, &shop.to_string()]);
    assert_eq!(get_job_login(&shop), shop.to_string());
}

#[test]
fn daemon_logs_in_with_client_certificate_of_role() {
    let (postgres, test_db, shop) = start_server_with_tenant();
    let (certificate_directory, data_directory) = (tempfile::tempdir().unwrap(), postgres.data_directory());
    let create_certificate = |name: &str, signer_arguments: &str| {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} -keyout {name}.key \
             -out {name}.crt {signer_arguments}"
        );
        run_process(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&certificate_directory));
    };
    let ca_arguments = "-CA server.crt -CAkey server.key";
    create_certificate("server", "");
    create_certificate(&test_db.name, ca_arguments);
    for file in ["server.crt", "server.key"] {
        write_with_mode(&data_directory.join(file), fs::read(certificate_directory.path().join(file)).unwrap(), 0o600);
        chown(data_directory.join(file), Some(data_directory.metadata().unwrap().uid()), None).unwrap();
    }
    postgres.run_psql("postgres", "alter system set ssl = on");
    postgres.run_psql("postgres", "alter system set ssl_ca_file = 'server.crt'");
    postgres.set_hba("hostssl all all 127.0.0.1/32 cert");

    let certificate_prefix = certificate_directory.path().join(&test_db.name).display().to_string();
    let _daemon = spawn_daemon(
        &test_db,
        &format!(
            "{}?sslmode=require&sslcert={certificate_prefix}.crt&sslkey={certificate_prefix}.key",
            test_db.build_url(&test_db.name)
        ),
    );
    shop.wait_for_rows(
        "select problem ~ 'certificate authentication failed.* client certificate' from job_status",
        "t",
    );
    create_certificate(&shop.to_string(), ca_arguments);
    assert_eq!(get_job_login(&shop), format!("{shop}/CN={shop}"));
}

#[test]
fn dropped_or_nologin_role_affects_only_its_own_jobs() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    for tenant in [&shop, &bank, &caller] {
        tenant.create_job("who", "sql", "select session_user as who");
    }
    test_db.query(&format!("update job set callers = '{{{bank}, {caller}}}' where owner = '{shop}'"));
    test_db.query(&format!("select revoke_access('{bank}')"));
    test_db.superuser.query(&format!("drop role {bank}; alter role {caller} nologin"));
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows(
        "select substring(problem from 'does not exist|give the role LOGIN') from job_status order by owner",
        "does not exist\ngive the role LOGIN\n",
    );
    assert_eq!(get_job_login(&shop), shop.to_string());
    let rejected_run = caller.query(&format!("select submit('{shop}/who', run_as => '{caller}')"));
    assert!(caller.wait_for_run(&rejected_run, "state, error").starts_with("failed|the daemon cannot log in"));
    assert_eq!(get_job_login(&shop), shop.to_string());
}

#[test]
fn job_runs_in_another_database() {
    let MultiTenantFixture { test_db, shop, .. } = MultiTenantFixture::new();
    let other_database = format!("{}_other", test_db.name);
    test_db.superuser.query(&format!("create database {other_database}"));
    test_db.superuser.query(&format!("revoke connect on database {other_database} from public"));
    let _daemon = test_db.start_daemon(&[]);
    let session_info_sql =
        "select concat_ws(' ', current_database(), session_user, current_setting('pgjobd.params')) as place";
    shop.create_job("there", "sql", session_info_sql);
    shop.create_job("vacuum", "sql", "vacuum pg_am");
    shop.create_job(
        "script",
        "script",
        "function run({ map }) {
           if (map) return job.map({ sql: 'select 1' });
           db.transaction(() => job.save(1));
           job.audit('away');
           return [db.query('select current_database() d')[0].d, job.wait(job.submit('here')).result[0].place];
         }
         function map() {}",
    );
    shop.query(&format!("update job set database = '{other_database}'"));
    shop.create_job("here", "sql", session_info_sql);
    shop.wait_for_rows("select name from job_status where problem ~ 'CONNECT' order by 1", "script\nthere\nvacuum");
    test_db.superuser.query(&format!("grant connect on database {other_database} to {shop}"));

    let run_job = |arguments: &str, columns: &str| {
        shop.wait_for_run(&shop.query(&format!("select submit({arguments})")), columns)
    };
    let columns = "result -> 0 ->> 'place', exactly_once";
    assert_eq!(run_job(r#"'there', '{"a": 1}'"#, columns), format!("{other_database} {shop} {{\"a\": 1}}|f"));
    assert_eq!(run_job("'here'", columns), format!("{} {shop} {{}}|t", test_db.name));
    assert_eq!(run_job("'vacuum'", "state"), "succeeded");
    assert_eq!(
        run_job("'script'", "result, checkpoint"),
        format!(r#"["{other_database}", "{} {shop} {{}}"]|1"#, test_db.name)
    );
    assert!(run_job(r#"'script', '{"map": true}'"#, "error").contains("the daemon's own database"));

    shop.query(&format!("update job set database = '{}' where name = 'here'", test_db.name));
    assert_eq!(run_job("'here'", "exactly_once"), "t");
    shop.query(&format!("update job set database = 'dbname={other_database} user=postgres' where name = 'there'"));
    shop.wait_for_rows(
        "select problem ~ 'database \"dbname=.* does not exist' from job_status where name = 'there'",
        "t",
    );
}

fn list_script_pids(daemon: &Daemon) -> HashSet<String> {
    let parse_live_child_pid = |status: String| {
        let get_field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        // A killed process exits only once it is scheduled. SIGKILL stays pending until then.
        let is_killed = u64::from_str_radix(get_field("ShdPnd:")?, 16).ok()? & 1 << 8 != 0;
        let is_live = !is_killed && !get_field("State:")?.starts_with('Z');
        get_field("Pid:")
            .filter(|_| is_live && get_field("PPid:") == Some(&daemon.pid().to_string()))
            .map(str::to_owned)
    };
    let statuses =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| fs::read_to_string(entry.path().join("status")));
    statuses.filter_map(parse_live_child_pid).collect()
}

#[test]
fn roles_share_no_connection_or_process_and_stay_within_limits() {
    let test_db = TestDatabase::new();
    let roles: Vec<_> = (0..12).map(|n| Role::create_tenant(&test_db, &format!("t{n}"))).collect();
    let daemon = test_db.start_daemon(&["--workers", "2", "--max-connections", "2"]);
    let session_info_sql =
        "select session_user as who, pg_backend_pid() as pid, current_setting($$application_name$$) as application";
    let script = format!("function run() {{ return db.query('{session_info_sql}') }}");

    // Run the roles sequentially, so that the previous role's idle process is always available for reuse.
    let mut seen_pids = HashSet::new();
    for role in &roles {
        role.create_job("sql", "sql", session_info_sql);
        role.create_job("script", "script", &script);
        // The syntax check has a process of its own.
        crate::support::synchronization::wait_for_syntax_checks(&test_db);
        role.wait_for_run(&role.query("select submit('script')"), "state");
        let processes = list_script_pids(&daemon);
        assert_eq!(processes.difference(&seen_pids).count(), 1);
        seen_pids.extend(processes);
    }
    test_db.query("select submit(owner || '/' || name) from generate_series(1, 3), job");
    test_db.wait_for_rows("select state, count(*) from run group by 1", "succeeded|84");
    assert_eq!(test_db.query("select count(*) from run where result -> 0 ->> 'who' <> run_as"), "0");
    assert_eq!(test_db.query("select 1 from run group by result -> 0 -> 'pid' having count(distinct run_as) > 1"), "");
    assert_eq!(test_db.query("select bool_and(result -> 0 ->> 'application' = 'pgjobd ' || node) from run"), "t");

    let connection_count_sql = "select count(*) from pg_stat_activity
                       where datname = current_database() and application_name ~ '^pgjobd ' and usename <> current_user";
    test_db.wait_for_rows(&format!("select ({connection_count_sql}) between 1 and 2"), "t");
    // Two workers plus the worker reserved for ticks. An idle process would exit only after 10 seconds.
    assert!(
        list_script_pids(&daemon).len() <= 3 + 1,
        "expected at most one process per worker, plus the one that the last run evicts"
    );
}
