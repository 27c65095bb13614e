//! The read-only commands: jobs, runs, show, logs and output.

use serde_json::json;

use super::{read_line, run_pgjobd, run_pgjobd_as, spawn_pgjobd, wait_for_output};
use crate::support::database::TestDatabase;
use crate::support::postgres::find_free_port;
use crate::support::synchronization::{GATE_SQL, Gate, wait_until_drained};
use crate::support::tenants::Role;

#[test]
fn jobs_and_runs_are_filtered_and_paginated() {
    let test_db = TestDatabase::new();
    run_pgjobd(&test_db, "jobs").assert_exit(0, "no jobs yet");
    assert_eq!(run_pgjobd(&test_db, "runs --json").parse_json(), json!({ "items": [], "next": null }));
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("divide", "sql", "select 1 / (pgjobd.params() ->> 'by')::int");
    test_db.query("insert into job (name, type) select 'textless' || i, 'sql' from generate_series(1, 1100) i");
    test_db.query("select submit('divide', jsonb_build_object('by', i % 3)) from generate_series(1, 30) i");
    wait_until_drained(&test_db);

    assert_eq!(run_pgjobd(&test_db, "jobs").assert_exit(0, "its text is missing").stdout.lines().count(), 1 + 1101);
    assert_eq!(
        run_pgjobd(&test_db, "jobs --json --health problem").parse_json()["items"].as_array().unwrap().len(),
        1100
    );
    assert_eq!(run_pgjobd(&test_db, "jobs DIV").assert_exit(0, "division by zero").stdout.lines().count(), 2);

    assert_eq!(run_pgjobd(&test_db, "runs divide --state Failed --count").stdout, "10\n");
    assert_eq!(
        run_pgjobd(&test_db, &format!("runs {}/divide --since 1h --search zero --count", test_db.name)).stdout,
        "10\n"
    );
    assert_eq!(run_pgjobd(&test_db, "runs --until '2020-01-01 10:00' --count").stdout, "0\n");
    let first_page = run_pgjobd(&test_db, "runs").assert_exit(0, "there are more: add --cursor 11");
    let second_page = run_pgjobd(&test_db, "runs --cursor 11");
    let ids = [first_page, second_page]
        .map(|page| page.stdout.lines().skip(1).map(|line| line[..2].trim().to_owned()).collect::<Vec<_>>());
    assert_eq!(ids.concat().join("\n"), test_db.query("select id from run order by id desc"));
    assert_eq!(run_pgjobd(&test_db, "runs --all --json").parse_json()["items"].as_array().unwrap().len(), 30);

    run_pgjobd(&test_db, "show 3")
        .assert_exit(0, "division by zero")
        .assert_exit(0, r#"{"by": 0}"#)
        .assert_exit(0, "running on");
    assert_eq!(run_pgjobd(&test_db, "show 3 --json").parse_json()["events"][2]["state"], "failed");
    run_pgjobd(&test_db, "show divide").assert_exit(0, "select 1 /").assert_exit(0, "on demand");
    test_db.query("delete from job where name = 'divide'");
    assert_eq!(run_pgjobd(&test_db, "runs divide --count").stdout, "30\n");
}

#[test]
fn exit_code_identifies_error_class() {
    let test_db = TestDatabase::new();
    test_db.create_job("nightly", "sql", "select");
    run_pgjobd(&test_db, "runs --state lost").assert_exit(2, "possible values");
    run_pgjobd(&test_db, "runs --since yesterday").assert_exit(2, "such as 2h");
    for arguments in ["runs nightyl", "show nightyl", "submit nightyl", "logs nightyl", "disable nightly nightyl"] {
        run_pgjobd(&test_db, arguments).assert_exit(3, r#"did you mean "nightly""#);
    }
    assert_eq!(test_db.query("select enabled from job"), "t");
    for arguments in ["show 99", "logs 99 --follow", "cancel 99", "restart 99", "output 99"] {
        run_pgjobd(&test_db, arguments).assert_exit(3, "there is no run 99");
    }
    run_pgjobd(&test_db, &format!("jobs --database-url postgres://x@127.0.0.1:{}/x", find_free_port()))
        .assert_exit(4, "refused");
    run_pgjobd_as(&test_db, &test_db.create_role("unprivileged"), "jobs").assert_exit(5, "grant_access");
    run_pgjobd(&test_db, "submit nightly --params [1]").assert_exit(1, "must be a JSON object");
    run_pgjobd(&test_db, "submit nightly --params {a:1}").assert_exit(1, "is not JSON");
}

#[test]
fn control_characters_in_user_text_are_escaped() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let name = "a\u{1b}[2J\u{9b}\u{202e}\rb";
    test_db.create_job(
        name,
        "script",
        &format!("// {}\nfunction run() {{ logger.info(job.name + '\\nforged'); throw job.name }}", &name[..4]),
    );
    let commands = [
        format!("submit '{name}' --wait --description '{name}'"),
        format!("show '{name}'"),
        format!("show '{name}x'"),
        format!("disable '{name}'"),
    ];
    for arguments in commands.iter().map(String::as_str).chain(["jobs", "runs", "show 1", "logs 1"]) {
        for format_flag in ["", "--json"] {
            test_db.query("update job set enabled = true");
            let output = run_pgjobd(&test_db, &format!("{arguments} {format_flag}"));
            let combined_output = output.stdout + &output.stderr;
            assert!(
                combined_output.contains("[2J") && !combined_output.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']),
                "{arguments}: {combined_output:?}"
            );
            assert!(!combined_output.contains("\nforged"), "{arguments}: {combined_output:?}");
        }
    }
    assert_eq!(run_pgjobd(&test_db, "jobs --json").parse_json()["items"][0]["name"], name);
}

#[test]
fn logs_follow_streams_lines_of_running_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = format!(
        "function run() {{
           logger.debug('early'); db.query('{GATE_SQL}');
           for (let i = 0; i < 2500; i++) logger.warn('line ' + i);
           throw 'the end';
         }}"
    );
    test_db.create_job("talk", "script", &text);
    let gate = Gate::close(&test_db);
    test_db.query("select submit('talk')");
    let mut follow_process = spawn_pgjobd(&test_db, &test_db.name, "logs talk --follow");
    assert!(read_line(&mut follow_process.stdout).ends_with("debug early"));
    gate.open();
    let output = wait_for_output(follow_process).assert_exit(1, "the end");
    assert!(
        output
            .stdout
            .lines()
            .map(|line| line["09:30:02.114+00:00 warn  line ".len()..].parse::<i32>().unwrap())
            .eq(0..2500)
    );
    assert_eq!(
        run_pgjobd(&test_db, "logs 1 --level warn --json")
            .assert_exit(0, r#""message":"line 2499""#)
            .stdout
            .lines()
            .count(),
        2500
    );
}

#[test]
fn output_is_streamed_and_closed_pipe_is_not_an_error() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job(
        "export",
        "script",
        "function run(p) {
           for (let n = 0; n < 20000; n++) { job.emit({ n, text: 'a,b' }); if (n < 5000) logger.info('row ' + n) }
           if (p.fail) throw 'no';
         }",
    );
    test_db.wait_for_run(&test_db.query("select submit('export')"), "state");
    let csv = run_pgjobd(&test_db, "output export").assert_exit(0, "").stdout;
    assert!(csv.starts_with("n,text\n0,\"a,b\"\n") && csv.lines().count() == 20_001);
    assert_eq!(run_pgjobd(&test_db, "output 1 --columns n,txet").assert_exit(1, r#"did you mean "text"?"#).stdout, "");
    assert!(run_pgjobd(&test_db, "output 1 --columns 'text, n'").stdout.starts_with("text,n\n\"a,b\",0\n"));
    assert!(run_pgjobd(&test_db, "output 1 --format jsonl").stdout.ends_with("{\"n\": 19999, \"text\": \"a,b\"}\n"));

    for arguments in ["output 1", "logs 1", "runs", "jobs --json", "show 1", "completions bash", "man"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = super::CommandOutput::from(
            super::build_command(&test_db, &test_db.name, arguments).stdout(writer).output().unwrap(),
        );
        assert_eq!((output.exit_code, output.stderr.as_str()), (0, ""), "{arguments}");
    }
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut closed_pipe_command =
        super::build_command(&test_db, &test_db.name, r#"submit export --wait --json -p '{"fail": 1}'"#);
    assert_eq!(
        closed_pipe_command.stderr(writer.try_clone().unwrap()).stdout(writer).status().unwrap().code(),
        Some(1)
    );
    run_pgjobd(&test_db, "output export").assert_exit(1, "only a run that has succeeded has output");
}

#[test]
fn jobs_lists_overdue_and_callable_jobs() {
    let test_db = TestDatabase::new();
    let caller = Role::create_tenant(&test_db, "caller").to_string();
    test_db.query(&format!(
        "select schedule(name, 'every day', 'select') from unnest('{{late,punctual}}'::text[]) name;
         update job set callers = '{{{caller}}}' where name = 'late';
         insert into _schedule (job_id, interval, timezone, next_tick)
         select id, interval, timezone, now() + case name when 'late' then interval '-1 hour' else '1 day' end from job"
    ));
    let overdue_output = run_pgjobd(&test_db, "jobs --health overdue").assert_exit(0, "late");
    assert!(!overdue_output.stdout.contains("punctual"));
    let caller_stderr = run_pgjobd_as(&test_db, &caller, "jobs").stderr;
    assert!(caller_stderr.ends_with(&format!("you may submit: {}/late\n", test_db.name)), "{caller_stderr}");
    assert_eq!(run_pgjobd(&test_db, "jobs").stderr, "");
}

#[test]
fn runs_shows_same_wait_reasons_with_and_without_all() {
    let test_db = TestDatabase::new();
    let shop = Role::create_tenant(&test_db, "shop");
    shop.create_job("on", "sql", "select");
    shop.create_job("off", "sql", "select");
    shop.query(
        "update job set enabled = false where name = 'off';
         select submit('on'), submit('off'), submit('on', run_at => '2100-01-01Z'), cancel(submit('on'))",
    );
    let [unlimited_output, limited_output] =
        ["--all", "-n 4"].map(|limit_flag| run_pgjobd_as(&test_db, &shop.to_string(), &format!("runs {limit_flag}")));
    assert_eq!(unlimited_output.stdout, limited_output.stdout);
    unlimited_output
        .assert_exit(0, "for a node")
        .assert_exit(0, "for its job to be enabled")
        .assert_exit(0, "for its time");
}
