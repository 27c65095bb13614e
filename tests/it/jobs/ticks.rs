//! Ticks fired by the daemon: each tick creates one run or is counted in a skipped run.

use std::fs;
use std::process::Command;

use chrono::{DateTime, Utc};
use rustix::process::Signal;

use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::postgres::run_process;

/// Waits until `job` has succeeded for `tick_count` ticks that are due after this call.
#[track_caller]
pub fn wait_for_ticks(test_db: &TestDatabase, job: &str, tick_count: usize) {
    let now = test_db.query("select now()");
    let from_clause = format!("from run where job = '{job}' and state = 'succeeded' and scheduled > '{now}'");
    test_db.wait_for_rows(&format!("select count(*) >= {tick_count} {from_clause}"), "t");
}

/// Asserts that exactly one run or skipped range covers each second between the first and last tick of `job`.
#[track_caller]
pub fn assert_ticks_contiguous(test_db: &TestDatabase, job: &str) {
    let violations = test_db.query(&format!(
        "select id, state, scheduled, result from (
             select *, lag(scheduled + (ticks - 1) * interval '1s') over (order by scheduled) as previous
             from run, lateral (select case state when 'skipped' then row_count else 1 end as ticks) t
             where job = '{job}'
         ) r
         where scheduled <> previous + interval '1s' or started < scheduled
            or (result ->> 'last')::timestamptz <> scheduled + (ticks - 1) * interval '1s'"
    ));
    assert_eq!(
        violations,
        "",
        "{}",
        test_db.query(&format!("select state, scheduled, result from run where job = '{job}'"))
    );
}

/// Simulates `seconds` of downtime by moving every tick time back, and returns the time at which the downtime began.
/// No daemon may be running.
fn simulate_downtime(test_db: &TestDatabase, seconds: u32) -> String {
    let downtime = format!("interval '{seconds} seconds'");
    test_db.query(&format!(
        "update _schedule set next_tick = next_tick - {downtime}, last_tick = last_tick - {downtime};
         update _queue set scheduled = scheduled - {downtime};
         update _history set scheduled = scheduled - {downtime};
         update _history set result = result || jsonb_build_object(
             'first', scheduled, 'last', (result ->> 'last')::timestamptz - {downtime})
         where state = 'skipped';
         select now() - {downtime}"
    ))
}

fn stop_daemon(mut daemon: Daemon) {
    daemon.send_signal(Signal::TERM);
    assert!(daemon.wait_for_exit().success());
}

#[test]
fn invalid_job_does_not_affect_other_jobs() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let invalid_intervals = [
        ("cron:99 5 6 * * ?", "second"),
        ("cron:0 5 6xy * * ?", "hour"),
        ("cron:5/0 * * * * ?", "second"),
        ("cron:0 0 8 ? * 0", "day-of-week"),
        ("cron:0 0 6 30 2 ?", "never"),
        ("cron:0 0 6 * * ? 2030 1", "fields"),
    ];
    for (interval, _) in invalid_intervals {
        test_db.query(&format!("select schedule('{interval}', '{interval}', 'select 1')"));
    }
    let role = test_db.create_role("gone");
    test_db.superuser.query(&format!(
        "select grant_access('{role}');
         insert into textresource (name, type, value, owner) values ('orphan', 'sql', 'select 1', '{role}');
         insert into job (name, type, interval, owner) values ('orphan', 'sql', 'every hour', '{role}');
         drop owned by {role}; drop role {role}"
    ));
    test_db.query(
        "select schedule('good', 'every 1 second', 'select 1');
         insert into job (name, type, interval, resource, timezone) values
             ('zone', 'sql', 'every 1 second', 'good', 'Europe/Berlinn'),
             ('typo', 'sql', 'every 1 second', 'goood', null), ('kind', 'script', null, 'good', null)",
    );
    let other_problems =
        [("orphan", "does not exist"), ("zone", "Europe/Berlin\""), ("typo", "mean \"good\""), ("kind", "its type is")];
    let assert_problems_reported = |daemon: &Daemon| {
        assert_eq!(daemon.reload(), "reloaded: 11 jobs, 10 problems, 0 failed modules\n");
        for (job, expected_problem) in invalid_intervals.iter().chain(&other_problems) {
            let problem = test_db.query(&format!("select problem from job_status where name = '{job}'"));
            assert!(problem.contains(expected_problem), "{job}: {problem}");
        }
        wait_for_ticks(&test_db, "good", 2);
        assert_eq!(test_db.query("select name from job_status where problem is null"), "good");
    };
    assert_problems_reported(&daemon);
    stop_daemon(daemon);
    assert!(test_db.query("select problem from job_status where name = 'good'").contains("no daemon is running"));
    let daemon = test_db.start_daemon(&[]);
    assert_problems_reported(&daemon);

    let skipped_ranges_sql =
        "select count(*), bool_and(state = 'skipped') from run where job = 'typo' and error like '%missing%'";
    assert!(test_db.query(skipped_ranges_sql).ends_with("|t"));
    test_db.query("update job set timezone = 'Europe/Berlin', resource = 'good' where name in ('zone', 'typo')");
    wait_for_ticks(&test_db, "zone", 1);
    wait_for_ticks(&test_db, "typo", 1);
    assert_ticks_contiguous(&test_db, "typo");
}

#[test]
fn catch_up_mode_selects_ticks_to_run_after_downtime() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    test_db.query(
        "insert into textresource (name, type, value) values ('text', 'sql', 'select 1');
         insert into job (name, type, interval, resource, catch_up)
         select mode, 'sql', 'every 1 second', 'text', mode from unnest('{once,skip,all}'::text[]) mode",
    );
    wait_for_ticks(&test_db, "all", 1);
    stop_daemon(daemon);
    let stop_time = simulate_downtime(&test_db, 4);
    let restart_time = test_db.query("select now()");
    let _daemon = test_db.start_daemon(&[]);

    let missed_condition = format!("scheduled > '{stop_time}' and scheduled < '{restart_time}'");
    for job in ["once", "skip", "all"] {
        wait_for_ticks(&test_db, job, 1);
        assert_ticks_contiguous(&test_db, job);
    }
    let skipped_ranges_sql =
        "select job, row_count >= 3 from run where error = 'missed while no node was running' order by 1";
    assert_eq!(test_db.query(skipped_ranges_sql), "once|t\nskip|t");
    let count_succeeded = |job: &str, condition: &str| -> u32 {
        test_db
            .query(&format!("select count(*) from run where job = '{job}' and state = 'succeeded' and {condition}"))
            .parse()
            .unwrap()
    };
    assert!(count_succeeded("all", &missed_condition) >= 4 && count_succeeded("once", &missed_condition) <= 1);
    assert_eq!(
        count_succeeded("skip", &format!("scheduled > '{stop_time}' and scheduled < (select started from node)")),
        0
    );
}

#[test]
fn catch_up_after_long_downtime_is_limited_to_1000_runs() {
    let test_db = TestDatabase::new();
    // The yearly jobs have no tick due during the test. The job `all` fires every minute, to miss more than 1000 ticks.
    test_db.query(
        "insert into textresource (name, type, value) values ('text', 'sql', 'select 1');
         insert into job (name, type, interval, resource, catch_up) values
             ('once', 'sql', 'cron:@yearly', 'text', 'once'), ('skip', 'sql', 'cron:@yearly', 'text', 'skip'),
             ('all', 'sql', 'cron:0 * * 1 1 ? 2020', 'text', 'all');
         update _schedule_change set at = '2019-12-31Z'",
    );
    let year_count: i32 = test_db.query("select extract(year from now() at time zone 'UTC') - 2019").parse().unwrap();
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows(
        "select job, state, count(*), sum(row_count) from run group by 1, 2 order by 1, 2",
        &format!(
            "all|skipped|1|440\nall|succeeded|1000|1000\nonce|skipped|1|{}\nonce|succeeded|1|1\nskip|skipped|1|{year_count}",
            year_count - 1
        ),
    );
    let out_of_order_sql = "select count(*) from (
        select started < lag(completed) over (order by scheduled) as early from run where job = 'all') r where early";
    assert_eq!(test_db.query(out_of_order_sql), "0");
}

#[test]
fn slow_job_queues_one_tick_and_skips_the_rest() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.superuser.query("select pg_advisory_lock(1)");
    test_db.query("select schedule('slow', 'every 1 second', 'select pg_advisory_lock_shared(1)')");
    test_db.query("select schedule('quick', 'every 1 second', 'select 1')");
    test_db.wait_for_rows(
        "select state from run where job = 'slow' and state <> 'skipped' order by id",
        "running\nwaiting",
    );
    test_db.wait_for_rows(
        "select max(row_count) >= 3 from run where error = 'an earlier tick was still waiting to start'",
        "t",
    );
    wait_for_ticks(&test_db, "quick", 1);
    let unfinished_runs_sql =
        "select state, waiting_for from run where job = 'slow' and state <> 'skipped' order by id";
    assert_eq!(test_db.query(unfinished_runs_sql), "running|\nwaiting|a place under the concurrency limit of 1");
    test_db.superuser.query("select pg_advisory_unlock(1)");
    wait_for_ticks(&test_db, "slow", 1);
    assert_ticks_contiguous(&test_db, "slow");
    let overlap_count_sql = "select count(*) from run a join run b using (job)
                    where a.id < b.id and b.started < a.completed and a.state = 'succeeded'";
    assert_eq!(test_db.query(overlap_count_sql), "0");
}

#[test]
fn single_worker_runs_ten_jobs_due_simultaneously() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--workers", "1", "--max-connections", "1"]);
    test_db.query(
        "select schedule('sql' || n, 'every 1 second', $x$do $$ begin raise notice '1'; end $$$x$),
                schedule('script' || n, 'every 1 second', $$function run() { print(db.query('select 1 n')[0].n) }$$, 'script')
         from generate_series(1, 5) n",
    );
    let succeeded_count_sql = "select count(distinct job) from run r join run_log l on l.run = r.id
                where state = 'succeeded' and message = '1'";
    test_db.wait_for_rows(succeeded_count_sql, "10");
}

#[test]
fn tick_due_during_sigstop_runs_once_with_its_scheduled_time() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--lease", "5min"]);
    daemon.send_signal(Signal::STOP);
    let due_time = test_db.query("select date_trunc('second', now()) + interval '3s'");
    test_db.query(&format!(
        "select schedule('one', to_char(timestamptz '{due_time}' at time zone 'UTC', '\"cron:\"SS MI HH24 * * ?'), 'select 1');
         update job set catch_up = 'skip'; update _schedule_change set at = timestamptz '{due_time}' - interval '3s'"
    ));
    daemon.send_signal(Signal::CONT);
    test_db.wait_for_rows("select count(next_run) from job_status", "1");
    daemon.send_signal(Signal::STOP);
    test_db.query(&format!("select pg_sleep_until(timestamptz '{due_time}' + interval '1s')"));
    daemon.send_signal(Signal::CONT);
    test_db.wait_for_rows("select state, scheduled from run", &format!("succeeded|{due_time}"));
    assert_eq!(test_db.query(&format!("select next_run - '{due_time}' from job_status")), "1 day");
}

#[test]
fn reloads_and_schedule_changes_neither_add_nor_lose_ticks() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let daily_interval =
        test_db.query("select to_char((now() - interval '1 hour') at time zone 'UTC', '\"cron:\"0 MI HH24 * * ?')");
    test_db.query(&format!(
        "select schedule('steady', 'every 1 second', 'select 1'), schedule('daily', '{daily_interval}', 'select 1')"
    ));
    wait_for_ticks(&test_db, "steady", 1);
    let next_run_sql = "select next_run from job_status where name = 'daily'";
    let expected_next_run = test_db.query(next_run_sql);
    for _ in 0..100 {
        daemon.reload();
    }
    assert_eq!(test_db.query(next_run_sql), expected_next_run);

    let start_time = test_db.query("update job set interval = 'every 1 second' where name = 'daily' returning now()");
    wait_for_ticks(&test_db, "daily", 2);
    test_db.query(&format!("update job set interval = '{daily_interval}' where name = 'daily'"));
    let end_time = test_db.query("select now()");
    test_db.wait_for_rows(next_run_sql, &expected_next_run);
    wait_for_ticks(&test_db, "steady", 2);
    let unexpected_runs_sql =
        format!("select id from run where job = 'daily' and scheduled not between '{start_time}' and '{end_time}'");
    assert_eq!(test_db.query(&unexpected_runs_sql), "");
    assert_ticks_contiguous(&test_db, "daily");
    assert_ticks_contiguous(&test_db, "steady");
}

#[test]
fn disabled_job_has_no_ticks_and_no_catch_up() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("select schedule(name, 'every 1 second', 'select 1') from unnest('{toggled,steady}'::text[]) name");
    test_db.query("update job set catch_up = 'all'");
    wait_for_ticks(&test_db, "toggled", 1);
    test_db.query("update job set enabled = false where name = 'toggled'");
    let disable_time = test_db.query("select now()");
    let run_id = test_db.query("select submit('toggled')");
    wait_for_ticks(&test_db, "steady", 2);
    let status_sql = "select enabled, next_run, last_state, problem from job_status where name = 'toggled'";
    assert_eq!(test_db.query(status_sql), "f||succeeded|");
    assert_eq!(test_db.query(&format!("select waiting_for from run where id = {run_id}")), "its job to be enabled");
    let enable_time = test_db.query("update job set enabled = true where name = 'toggled' returning now()");
    assert_eq!(test_db.wait_for_run(&run_id, "state"), "succeeded");
    wait_for_ticks(&test_db, "toggled", 1);
    let ticks_sql = "select id from run where job = 'toggled' and trigger = 'schedule'";
    assert_eq!(test_db.query(&format!("{ticks_sql} and scheduled between '{disable_time}' and '{enable_time}'")), "");
}

#[test]
fn updating_one_job_does_not_scan_other_jobs() {
    const JOB_COUNT: u32 = 1_000;
    let test_db = TestDatabase::new();
    test_db.query(&format!(
        "insert into textresource (name, type, value) values ('text', 'sql', 'select 1');
         insert into job (name, type, interval, resource)
         select 'job' || n, 'sql', 'cron:0 0 0 1 1 ? 2099', 'text' from generate_series(1, {JOB_COUNT}) n; analyze"
    ));
    let daemon = test_db.start_daemon(&[]);
    for n in 1..=60 {
        test_db.query(&format!("update job set timezone = 'Asia/Tokyo' where name = 'job{n}'"));
        let next_run_sql = format!("select next_run at time zone 'UTC' from job_status where name = 'job{n}'");
        test_db.wait_for_rows(&next_run_sql, "2098-12-31 15:00:00");
    }
    // A backend flushes its statistics when it exits.
    stop_daemon(daemon);
    let from_clause = "from pg_stat_activity where datname = current_database() and application_name like 'pgjobd%'";
    test_db.wait_for_rows(&format!("select count(*) {from_clause}"), "0");
    let rows_read = test_db.query("select seq_tup_read + idx_tup_fetch from pg_stat_user_tables where relname = 'job'");
    // Startup reads each job a few times.
    assert!(rows_read.parse::<u32>().unwrap() < 10 * JOB_COUNT, "{rows_read} rows were read");
}

#[test]
fn host_clock_jump_does_not_affect_ticks() {
    let test_db = TestDatabase::new();
    let directory = tempfile::tempdir().unwrap();
    let offset_file = directory.path().join("offset");
    let set_clock_offset = |hours: i64| {
        fs::write(directory.path().join("next"), format!("{hours:+}h\n")).unwrap();
        fs::rename(directory.path().join("next"), &offset_file).unwrap();
    };
    set_clock_offset(0);
    let mut command = test_db.build_command(&test_db.name);
    command.env("LD_PRELOAD", run_process(Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"])));
    command.env("FAKETIME_TIMESTAMP_FILE", &offset_file).env("FAKETIME_NO_CACHE", "1");
    command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    let daemon = Daemon::spawn(command.args(["serve", "--log", "info,pgjobd::run=debug"]));
    test_db.query("select schedule('steady', 'every 1 second', 'select 1'); update job set catch_up = 'all'");
    for hours in [0, 5, -5] {
        set_clock_offset(hours);
        wait_for_ticks(&test_db, "steady", 2);
        let log_time: DateTime<Utc> =
            daemon.read_log().lines().rev().find_map(|line| line.get(..27)?.parse().ok()).unwrap();
        assert!(
            ((log_time - Utc::now()).num_minutes() - hours * 60).abs() < 10,
            "expected a clock offset of {hours} h, but the daemon logged at {log_time}"
        );
    }
    assert_ticks_contiguous(&test_db, "steady");
    assert_eq!(test_db.query("select count(*) from run where state = 'skipped' or completed > now() + '1 min'"), "0");
}

/// Simulates the step by shifting `_schedule` as if the server's clock had been three hours ahead until now.
#[test]
fn database_clock_step_back_neither_stalls_nor_repeats_ticks() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    test_db.query(
        "select schedule('steady', 'every 1 second', 'select 1'), schedule('nightly',
             to_char((now() + interval '2 hours') at time zone 'UTC', '\"cron:\"0 MI HH24 * * ?'), 'select 1')",
    );
    wait_for_ticks(&test_db, "steady", 1);
    stop_daemon(daemon);
    test_db.query(
        "update _schedule set last_tick = last_tick + '3h', next_tick = next_tick + '3h' where last_tick is not null;
         update _schedule set last_tick = next_tick, next_tick = next_tick + '24h' where last_tick is null",
    );
    let _daemon = test_db.start_daemon(&[]);
    wait_for_ticks(&test_db, "steady", 2);
    assert_eq!(test_db.query("select next_run > now() + '24h' from job_status where name = 'nightly'"), "t");
}
