//! The Rust client layer, called without HTTP.

use futures_util::TryStreamExt;
use pgjobd::client::control::Submission;
use pgjobd::client::jobs::JobFilter;
use pgjobd::client::output::OutputFormat;
use pgjobd::client::runs::{RunFilter, RunState};
use pgjobd::client::{Client, ErrorKind};
use pgjobd::postgres::config::settings::Settings;

use crate::support::database::TestDatabase;

fn create_client(test_db: &TestDatabase, role: &str) -> Client {
    Client::new(Settings::with_environment(Some(&test_db.build_url(role)), []).unwrap())
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

#[test]
fn one_connection_serves_every_call_of_a_tenant() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let role = test_db.create_role("shop");
    test_db.query(&format!("select grant_access('{role}')"));
    let text = "function run() { logger.warn('low'); job.emit({a: 1}); job.emit({b: '=1'}); return 7; }";
    test_db.connect(&role).create_job("export", "script", text);

    block_on(async {
        let shop = create_client(&test_db, &role);
        let params = r#"{"n": 12345678901234567890.10}"#;
        let submission = Submission { job: "export".into(), params: params.parse().ok(), ..Submission::default() };
        let id = shop.submit_run(&submission).await.unwrap();
        let run = shop.wait_for_run(id, None).await.unwrap();
        assert_eq!((run.state, run.params.as_str()), (RunState::Succeeded, params));
        assert_eq!(shop.get_text_version(&role, &run.version.unwrap()).await.unwrap().unwrap().text, text);

        let job = shop.get_job("export").await.unwrap();
        assert_eq!((job.definition.text.as_deref(), job.job.recent[0].id), (Some(text), id));
        assert_eq!(shop.list_jobs(&JobFilter::default()).await.unwrap().items[0].last_run_id, Some(id));
        let filter = RunFilter { search: Some("LOW".into()), ..RunFilter::default() };
        assert_eq!(shop.list_runs(&filter).await.unwrap().items[0].id, id);
        assert_eq!(shop.count_runs(&filter, 10).await.unwrap().count, 1);
        assert_eq!(shop.list_log_lines(id, &Default::default()).await.unwrap().items[0].message, "low");
        let states: Vec<_> = shop.list_run_events(id).await.unwrap().iter().map(|event| event.state).collect();
        assert_eq!(states, [RunState::Waiting, RunState::Running, RunState::Succeeded]);
        let csv: Vec<_> = shop.stream_output(id, OutputFormat::Csv, &[]).await.unwrap().try_collect().await.unwrap();
        assert_eq!(String::from_utf8(csv.concat()).unwrap(), "a,b\n1,\n,'=1\n");

        shop.set_job_enabled("export", false).await.unwrap();
        shop.restart_run(id, false).await.unwrap();
        assert_eq!(shop.delete_run(id).await.unwrap_err().kind, ErrorKind::Conflict);
        assert!(shop.cancel_run(id).await.unwrap());
        assert!(shop.run_as_new(id).await.unwrap() > id);
        shop.delete_run(id).await.unwrap();
        assert_eq!(shop.get_run(id).await.unwrap_err().kind, ErrorKind::NotFound);
        assert_eq!(shop.list_audit_items(&Default::default()).await.unwrap().items[0].action, "cleanup");

        shop.create_token("ci", None, None).await.unwrap();
        assert_eq!(shop.list_tokens().await.unwrap()[0].role, role);
        shop.revoke_token("ci", None).await.unwrap();
        assert_eq!((shop.list_nodes().await.unwrap().len(), shop.list_modules().await.unwrap().len()), (1, 0));
        assert_eq!(shop.pause_nodes(None, None).await.unwrap_err().kind, ErrorKind::Forbidden);
        create_client(&test_db, &test_db.name).pause_nodes(Some("upgrade"), None).await.unwrap();
        assert!(shop.get_status().await.unwrap().paused.unwrap().contains("upgrade"));
    });
}

#[test]
fn parameters_preserve_special_characters_and_extreme_dates() {
    let test_db = TestDatabase::new();
    let name = r#"a "b" \c, {NULL}"#;
    test_db.create_job(name, "sql", "select 1");
    let id: i64 =
        test_db.query(&format!("select submit({})", crate::support::database::quote_literal(name))).parse().unwrap();
    block_on(async {
        let admin = create_client(&test_db, &test_db.name);
        assert_eq!(admin.list_jobs_by_name(&[name], &[&test_db.name]).await.unwrap()[0].name, name);
        let [since, until] = ["-0044-03-15T00:00:00Z", "+12000-01-01T00:00:00Z"].map(|time| time.parse().ok());
        assert!(since.is_some() && until.is_some());
        assert_eq!(admin.list_runs(&RunFilter { since, until, ..RunFilter::default() }).await.unwrap().items[0].id, id);
    });
}

#[test]
fn role_without_access_gets_grant_access_hint() {
    let test_db = TestDatabase::new();
    let unprivileged_client = create_client(&test_db, &test_db.create_role("unprivileged"));
    let error = block_on(unprivileged_client.list_nodes()).unwrap_err();
    assert!(error.kind == ErrorKind::Forbidden && error.message.contains("grant_access"), "{error:?}");
}
