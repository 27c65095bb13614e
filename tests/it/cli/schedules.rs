//! Each command that shows or accepts a `cron:` interval describes it in English.

use serde_json::{Value, json};

use super::run_pgjobd;
use crate::support::daemon::create_http_client;
use crate::support::database::TestDatabase;

const INTERVAL: &str = "cron:0 30 9 ? * 1-5";
const DESCRIPTION: &str = "at 09:30 on Sunday to Thursday";
const EXPECTED_SUGGESTION: &str = r#""cron:0 30 9 ? * MON-FRI" if Monday is 1"#;

#[test]
fn next_describes_the_interval_on_standard_error() {
    let test_db = TestDatabase::new();
    let output = run_pgjobd(
        &test_db,
        &format!("next '{INTERVAL}' --timezone asia/tokyo --after 2027-01-01T00:30:00Z --count 1"),
    );
    assert_eq!(output.stdout, "2027-01-03T00:30:00Z  Sun 2027-01-03 09:30:00 JST\n");
    output.assert_exit(0, &format!("{DESCRIPTION} (Asia/Tokyo)")).assert_exit(0, EXPECTED_SUGGESTION);
    assert_eq!(run_pgjobd(&test_db, "next 'cron:30 9 * * 1-5'").stderr, "at 09:30 on Monday to Friday (UTC)\n");
}

#[test]
fn check_and_deploy_warn_once_about_weekday_numbers() {
    let (test_db, directory) = (TestDatabase::new(), tempfile::tempdir().unwrap());
    let module = json!({
        "jobs": {"00000000-0000-4000-8000-000000000001": {"name": "report", "type": "sql", "interval": INTERVAL}},
        "textresources": {"00000000-0000-4000-8000-000000000002": {"name": "report", "type": "sql", "value": "select"}},
    });
    let path = directory.path().join("shop.json");
    std::fs::write(&path, module.to_string()).unwrap();
    let [check, deploy] =
        ["check", "deploy"].map(|command| run_pgjobd(&test_db, &format!("{command} {}", path.display())));
    for output in [&check, &deploy] {
        assert_eq!(
            (output.exit_code, output.stdout.lines().count(), output.stderr.matches(EXPECTED_SUGGESTION).count()),
            (0, 1, 1),
            "{output:?}"
        );
    }
    check.assert_exit(0, &format!("job \"report\": {DESCRIPTION} (UTC)"));
}

#[test]
fn jobs_show_and_the_http_api_describe_the_interval() {
    let test_db = TestDatabase::new();
    test_db.query(&format!(
        "select schedule('report', '{INTERVAL}', 'select'), schedule('typo', 'cron:0 99 9 ? * 1', 'select')"
    ));
    run_pgjobd(&test_db, "jobs").assert_exit(0, INTERVAL).assert_exit(0, DESCRIPTION);
    run_pgjobd(&test_db, "show report")
        .assert_exit(0, &format!("interval     {INTERVAL}\nmeaning      {DESCRIPTION}\n"));

    let daemon = test_db.start_daemon(&[]);
    let authorization = format!("Bearer {}", test_db.query("select create_token('test')"));
    let get_json = |path: &str| -> Value {
        let mut response =
            create_http_client().get(daemon.build_url(path)).header("authorization", &authorization).call().unwrap();
        serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap()
    };
    assert_eq!(get_json("/api/jobs/report")["interval_description"], DESCRIPTION);
    let page = get_json("/api/jobs");
    assert_eq!(page["items"][0]["interval_description"], DESCRIPTION);
    assert_eq!(page["items"][1].get("interval_description"), Some(&Value::Null));
}
