//! The error messages and hints for common user errors.

mod hints;
mod script_arguments;

use crate::support::database::TestDatabase;
use crate::support::tenants::MultiTenantFixture;

fn assert_run_fails(test_db: &TestDatabase, kind: &str, text: &str, expected_error: &str) {
    let outcome = test_db.run_text(kind, text, "state, error");
    assert!(outcome.starts_with("failed|") && outcome.contains(expected_error), "{text}: {outcome}");
}

#[test]
fn discarded_map_resume_or_results_fail_the_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let map_script = "function run() { return job.map([1, 2]) } function map(n) { return n }";
    for (text, expected_error) in [
        ("function run() { job.map([1]) } function map() {}".into(), "write return job.map("),
        ("async function run() { await job.map([1]); return {success: true} } function map() {}".into(), "job.map("),
        ("function run() { job.resume(1) }".into(), "write return job.resume("),
        (format!("{map_script} function onMapped() {{ job.resume(1) }}"), "write return job.resume("),
        (format!("{map_script} function reduce(r) {{ for (let i = 0; i < r.length; i++); }}"), "results.toArray()"),
        (format!("{map_script} function reduce(r) {{ return r[0] }}"), "results.toArray()"),
    ] {
        assert_run_fails(&test_db, "script", &text, expected_error);
    }
    let valid_script =
        format!("{map_script} function reduce(r) {{ logger.info('{{}}', r); return [r, Array.from(r), r.toArray()] }}");
    assert_eq!(test_db.run_text("script", &valid_script, "error, result"), "|[[1, 2], [1, 2], [1, 2]]");
}

#[test]
fn idioms_of_other_platforms_get_hints() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for (kind, text, expected_error) in [
        ("sql", "select params()", "put pgjobd. before it"),
        ("sql", "select $1", "pgjobd.params() ->>"),
        ("sql", "\nfunction run() { return 1 }", "must be 'script'"),
        ("script", "export function run() { db.query('') }", "receives it in its context"),
        ("script", "import fs from 'fs'; function run() {}", "esbuild --bundle --format=esm"),
        ("script", "function run() { Buffer.from('a') }", "use Uint8Array"),
        ("script", "function run() { return process.env.KEY }", "job.secret(name)"),
    ] {
        assert_run_fails(&test_db, kind, text, expected_error);
    }
    assert_eq!(test_db.run_text("sql", "select nothing()", "error ~ 'pgjobd'"), "f");
}

#[test]
fn durations_have_microsecond_precision() {
    let test_db = TestDatabase::new();
    test_db.create_job("j", "sql", "select");
    test_db.query("select submit('j') from generate_series(1, 100)");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select count(*) from run where state = 'succeeded'", "100");
    assert_eq!(test_db.query(r"select run_ms, total_ms from run where concat(run_ms, ' ', total_ms) ~ '\.\d{4}'"), "");
}

#[test]
fn run_waits_when_its_database_is_missing() {
    let MultiTenantFixture { test_db, shop, .. } = MultiTenantFixture::new();
    let other_database = format!("{}_other", test_db.name);
    test_db.superuser.query(&format!("create database {other_database}"));
    shop.create_job("there", "sql", "select pgjobd.params()");
    shop.query(&format!("update job set database = '{other_database}'"));
    let _daemon = test_db.start_daemon(&[]);
    let has_hint_sql = "error ~ 'current_setting'";
    assert_eq!(shop.wait_for_run(&shop.query("select submit('there')"), has_hint_sql), "t");

    test_db.superuser.query(&format!("drop database {other_database} with (force)"));
    let run = shop.query("select submit('there')");
    shop.wait_for_rows(
        &format!("select state, waiting_for from run where id = {run}"),
        &format!(
            "waiting|a fix to its job: its database \"{other_database}\" does not exist: \
             create it, or correct the job's database"
        ),
    );
    test_db.superuser.query(&format!("create database {other_database}"));
    assert_eq!(shop.wait_for_run(&run, has_hint_sql), "t");
}

#[test]
fn misspelled_role_and_job_names_get_suggestions() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    shop.create_job("invoice", "sql", "select");
    let (warning_sender, warnings) = std::sync::mpsc::channel();
    let mut config: postgres::Config = test_db.build_url(&test_db.name).parse().unwrap();
    config.notice_callback(move |notice| warning_sender.send(notice.message().to_owned()).unwrap());
    let update_sql =
        format!("update pgjobd.job set callers = '{{{caller}, {caller}x}}'; update pgjobd.job set retries = 1");
    config.connect(postgres::NoTls).unwrap().batch_execute(&update_sql).unwrap();
    assert_eq!(
        warnings.try_iter().collect::<Vec<_>>(),
        [format!(r#"job "invoice": its caller "{caller}x" is not a role (did you mean "{caller}"?)"#)]
    );

    for misspelled_name in [format!("{shop}/invoise"), format!("{shop}.invoice")] {
        let submit_sql = format!("select submit('{misspelled_name}')");
        caller.assert_query_fails(&submit_sql, &format!("did you mean \"{shop}/invoice\""));
        assert!(!bank.try_query(&submit_sql).unwrap_err().contains("did you mean"));
    }
    shop.create_job("a", "sql", "select");
    assert!(!shop.try_query("select submit('zz')").unwrap_err().contains("did you mean"));
}

#[test]
fn interval_in_foreign_syntax_is_rejected_with_translation() {
    let test_db = TestDatabase::new();
    for (interval, expected_hint) in [
        ("0 3 * * *", "'cron:0 3 * * *'"),
        (" */5 * * * * ?", "'cron:*/5 * * * * ?'"),
        ("@daily", "'cron:@daily'"),
        ("hourly", "'cron:@hourly'"),
        ("30 seconds", "'every 30 seconds'"),
        ("", "null"),
        ("soon", "for example 'every 5 minutes'"),
    ] {
        let expected_error = format!("job \"x\": interval must start with every or cron:, so write {expected_hint}");
        test_db.assert_query_fails(&format!("select schedule('x', '{interval}', 'select')"), &expected_error);
        test_db.assert_query_fails(
            &format!("insert into job (name, type, interval) values ('x', 'sql', '{interval}')"),
            &expected_error,
        );
    }
    assert_eq!(test_db.query("select name from job union select name from textresource"), "");
}

#[test]
fn misspelled_handler_or_resource_gets_suggestion_from_same_owner() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("insert into job (name, type) select 'textless' || n, 'sql' from generate_series(1, 30) n");
    shop.create_job("notify", "sql", "select");
    for role in [&shop, &bank] {
        role.create_job("work", "sql", "select");
        role.query(
            "update job set on_failure = 'notfy' where name = 'work';
             insert into job (name, type, resource) values ('again', 'sql', 'notfy')",
        );
    }
    let problem_suffix_sql = "select substring(problem from '\"notfy.*') from job_status where name <> 'notify'";
    shop.wait_for_rows(problem_suffix_sql, &[r#""notfy" (did you mean "notify"?)"#; 2].join("\n"));
    bank.wait_for_rows(problem_suffix_sql, "\"notfy\"\n\"notfy\"");
    assert_eq!(
        test_db.query("select count(*) from job_status where name ~ 'textless' and problem ~ 'is missing'"),
        "30"
    );
}

#[test]
fn pg_cron_signatures_get_hints_and_valid_calls_still_resolve() {
    let test_db = TestDatabase::new();
    test_db.assert_query_fails(
        "select schedule('0 3 * * *', 'select 1')",
        "schedule('nightly', 'cron:0 3 * * *', 'select 1')",
    );
    test_db.assert_query_fails("select unschedule(3)", "takes a job's name");
    test_db.query("select schedule(n::text, null, 'select') from generate_series(1, 4) n");
    test_db.query("select unschedule('1'), unschedule(name => '2'), unschedule('3'::varchar)");
    test_db.query("prepare untyped as select unschedule($1); execute untyped('4')");
    assert_eq!(test_db.query("select count(*) from job"), "0");
}

#[test]
fn unschedule_warns_about_dependent_jobs() {
    let test_db = TestDatabase::new();
    test_db.query(
        "select schedule(name, null, 'select') from unnest('{feed,report,view,alone}'::text[]) name;
         update job set after = '{feed}' where name = 'report';
         update job set sources = '{feed}' where name = 'view'",
    );
    let (warning_sender, warnings) = std::sync::mpsc::channel();
    let mut config: postgres::Config = test_db.build_url(&test_db.name).parse().unwrap();
    config.notice_callback(move |notice| warning_sender.send(notice.message().to_owned()).unwrap());
    let mut client = config.connect(postgres::NoTls).unwrap();
    client.batch_execute("select pgjobd.unschedule('alone'), pgjobd.unschedule('feed')").unwrap();
    assert_eq!(
        warnings.try_iter().collect::<Vec<_>>(),
        [r#"job "feed" is still in the after or sources of "report", "view", which cannot run until you remove it"#]
    );
}
