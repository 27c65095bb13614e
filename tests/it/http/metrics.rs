//! `GET /metrics`.

use std::collections::HashMap;

use super::requests::{create_bearer_header, send_request};
use crate::support::database::TestDatabase;
use crate::support::wait_until;

#[test]
fn metrics_report_node_counters_and_database_gauges() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let token = create_bearer_header(&test_db);
    test_db.create_job("good \"one\"\n", "sql", "select pg_sleep(0.05)");
    test_db.create_job("bad", "sql", "select 1 / 0");
    test_db.create_job("held", "sql", "select 1");
    test_db.query("update job set retries = 1 where name = 'bad'; update job set enabled = false where name = 'held'");
    test_db.query("insert into job (name, type) values ('textless', 'sql')");
    test_db.query("select submit('held'), submit('held'), submit('held', run_at => now() + '1 day')");
    for job in ["E'good \"one\"\\n'", "E'good \"one\"\\n'", "'bad'"] {
        test_db.wait_for_run(&test_db.query(&format!("select submit({job})")), "id");
    }

    let scrape_metrics = || {
        let response = send_request(&daemon, "GET /metrics", &[("authorization", &token)], "");
        assert!(
            response.get_header("content-type").starts_with("application/openmetrics-text")
                && response.text.ends_with("# EOF\n")
        );
        let text = response.text.replace(&format!(",owner=\"{}\"", test_db.name), "").replace("pgjobd_", "");
        let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
        samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect::<HashMap<String, f64>>()
    };
    let metrics = wait_until(|| {
        Some(scrape_metrics())
            .filter(|samples| samples["run_duration_seconds_count"] == 4.0)
            .ok_or("run_duration_seconds_count is not 4".into())
    });
    let succeeding_job_label = r#"job_name="good \"one\"\n""#;
    for (series, value) in [
        (r#"runs_total{outcome="succeeded"}"#, 2),
        (r#"runs_total{outcome="failed"}"#, 1),
        (r#"runs_total{outcome="retried"}"#, 1),
        (r#"run_duration_seconds_bucket{le="+Inf"}"#, 4),
        (&format!(r#"job_runs_total{{{succeeding_job_label},outcome="succeeded"}}"#), 2),
        (&format!(r#"job_runs_total{{{succeeding_job_label},outcome="failed"}}"#), 0),
        (r#"job_last_failed{job_name="bad"}"#, 1),
        (r#"job_problem{job_name="textless"}"#, 1),
        (r#"job_problem{job_name="bad"}"#, 0),
        (r#"queue_runs{job_name="held",state="waiting"}"#, 2),
        (r#"queue_runs{job_name="held",state="future"}"#, 1),
        ("tick_lateness_seconds_count", 0),
        ("nodes", 1),
        ("paused", 0),
    ] {
        assert_eq!(metrics.get(series), Some(&f64::from(value)), "{series} in {metrics:#?}");
    }
    assert!(metrics[&format!("job_run_seconds_total{{{succeeding_job_label}}}")] >= 0.1);
    assert!(metrics[r#"queue_age_seconds{job_name="held"}"#] >= 1.0);
    let last_success_epoch: f64 =
        test_db.query("select date_part('epoch', max(completed)) from run where state = 'succeeded'").parse().unwrap();
    assert!(
        (metrics[&format!("job_last_success_timestamp_seconds{{{succeeding_job_label}}}")] - last_success_epoch).abs()
            < 0.001
    );
    assert!(!metrics.contains_key(r#"job_last_success_timestamp_seconds{job_name="bad"}"#));

    test_db.query("select schedule('tick', 'every 1 seconds', 'select 1')");
    wait_until(|| (scrape_metrics()["tick_lateness_seconds_count"] > 0.0).then_some(()).ok_or("no tick yet".into()));
}
