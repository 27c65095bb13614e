//! Every printed time has its UTC offset, and is accepted as input.

use super::{CommandOutput, build_command};
use crate::support::database::TestDatabase;

/// Runs a command in UTC+05:30. A POSIX rule needs no time zone database.
fn run_with_utc_offset(test_db: &TestDatabase, arguments: &str) -> CommandOutput {
    build_command(test_db, &test_db.name, arguments).env("TZ", "IST-5:30").output().unwrap().into()
}

/// The text that follows each `HH:MM:SS` and its fraction, up to the next whitespace.
fn list_time_suffixes(output: &str) -> Vec<&str> {
    let is_time = |word: &&str| word.len() >= 8 && word.as_bytes()[2] == b':' && word.as_bytes()[5] == b':';
    let times = output.split_whitespace().filter(is_time);
    times.map(|word| word[8..].trim_start_matches(|c: char| c == '.' || c.is_ascii_digit())).collect()
}

#[test]
fn every_time_has_the_local_offset() {
    let (test_db, directory) = (TestDatabase::new(), tempfile::tempdir().unwrap());
    let script = "function run() { logger.info('line') }";
    let path = directory.path().join("log.js");
    std::fs::write(&path, script).unwrap();
    test_db.create_job("log", "script", script);
    test_db.query("update job set interval = 'cron:0 0 9 1 1 ? 2090', timezone = 'Asia/Tokyo'");
    test_db.query("select create_token('test', valid_for => '1 day')");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select next_run is not null from job_status", "t");
    let try_command = format!("try {}", path.display());
    for arguments in ["submit log --wait", "jobs", "show log", "runs", "show 1", "logs 1", "token list", &try_command] {
        let output = run_with_utc_offset(&test_db, arguments);
        let text = output.stdout + &output.stderr;
        let suffixes = list_time_suffixes(&text);
        assert!(!suffixes.is_empty() && suffixes.iter().all(|suffix| *suffix == "+05:30"), "{arguments}: {text}");
    }
    run_with_utc_offset(&test_db, "jobs").assert_exit(0, "2090-01-01 05:30:00+05:30");
}

#[test]
fn time_is_accepted_with_or_without_an_offset() {
    let test_db = TestDatabase::new();
    test_db.create_job("idle", "sql", "select");
    for time in [
        "2090-01-01 05:30:00+05:30",
        "2090-01-01 01:00+01:00",
        "2090-01-01T01:00 +0100",
        "2090-01-01 09:00:00+09",
        "2090-01-01 00:00:00 UTC",
        "2090-01-01T00:00Z",
        "2090-01-01 05:30",
    ] {
        let id = run_with_utc_offset(&test_db, &format!("submit idle --run-at '{time}'")).assert_exit(0, "").stdout;
        assert_eq!(test_db.query(&format!("select scheduled = '2090-01-01Z' from run where id = {id}")), "t", "{time}");
    }
}
