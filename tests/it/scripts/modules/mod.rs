//! Script jobs that are ES modules, through the daemon.

mod concurrency;
mod database;
mod imports;
mod interruptions;
mod job_api;

use crate::support::database::{SqlClient, TestDatabase, quote_literal};

/// `waitAtBarrier` records the run in the table `arrival`, and resolves after `open_barrier`. A waiting run holds no
/// connection. `processId` identifies one evaluation of the module.
const BARRIER_SCRIPT: &str = "
    const processId = crypto.randomUUID();
    async function recordArrival({ db, job }) {
      await db.execute('insert into arrival values ($1, $2)', [job.runId, processId]);
    }
    async function waitUntilOpen({ db, job }) {
      while ((await db.query('select 1 as n from barrier where is_open')).length === 0) await job.sleep(50);
    }
    async function waitAtBarrier(context) {
      await recordArrival(context);
      await waitUntilOpen(context);
    }";

/// Returns a database that has the tables of `BARRIER_SCRIPT`, with the barrier closed.
fn create_test_db() -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db
        .query("create table arrival (run bigint, process_id text); create table barrier as select false as is_open");
    test_db
}

/// Creates a job whose module is `text`, followed by `BARRIER_SCRIPT`.
fn create_barrier_job(client: &SqlClient, name: &str, text: &str) {
    client.create_job(name, "script", &format!("{text}\n{BARRIER_SCRIPT}"));
}

fn open_barrier(client: &SqlClient) {
    client.query("update barrier set is_open = true");
}

#[track_caller]
fn submit_run(client: &SqlClient, job: &str, params: &str) -> String {
    client.query(&format!("select submit('{job}', {})", quote_literal(params)))
}

/// Submits a run and waits for its arrival. The process is then available again, so the job's next run shares it.
#[track_caller]
fn submit_to_barrier(client: &SqlClient, job: &str, params: &str) -> String {
    let run_id = submit_run(client, job, params);
    let arrival_sql =
        format!("select exists (select from arrival a where a.run = r.id), error from run r where id = {run_id}");
    client.wait_for_rows(&arrival_sql, "t|");
    run_id
}

/// Waits until `run_id` has finished, and returns its error or else its result.
#[track_caller]
fn wait_for_outcome(client: &SqlClient, run_id: &str) -> String {
    client.wait_for_run(run_id, "case state when 'succeeded' then result::text else concat(state, ': ', error) end")
}

#[track_caller]
fn run_job(client: &SqlClient, job: &str, params: &str) -> String {
    wait_for_outcome(client, &submit_run(client, job, params))
}

#[track_caller]
fn assert_fails_with(outcome: &str, expected_error: &str) {
    assert!(
        outcome.starts_with("failed: ") && outcome.contains(expected_error),
        "expected {expected_error:?}: {outcome}"
    );
}

/// Creates or replaces the script resource `name`, which is TypeScript if `name` ends with `.ts`.
fn write_library(client: &SqlClient, name: &str, text: &str) {
    let (language, text) = (if name.ends_with(".ts") { "typescript" } else { "javascript" }, quote_literal(text));
    if client.query(&format!("update textresource set value = {text} where name = '{name}' returning name")).is_empty()
    {
        client.query(&format!(
            "insert into textresource (name, type, language, value) values ('{name}', 'script', '{language}', {text})"
        ));
    }
}
