//! The cutover and its undo: each job that is enabled in one scheduler is disabled there, and enabled in the other.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::migration::{CRON_JOBS_QUERY, CronJob, ImportEntry, PgCronMigration};
use crate::client::control::Submission;
use crate::client::error::{Error, ErrorKind, Result};
use crate::client::transaction::Transaction;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const PROBE_JOB_NAME: &str = "pg_cron login check";

/// Switches avoid minute boundaries, so that both schedulers see the change on the same side of a tick.
const IS_BETWEEN_TICKS_SQL: &str = "extract(second from clock_timestamp()) between 2 and 57";
/// pg_cron cancels a running job when the job is disabled.
const RUNNING_IN_PG_CRON_SQL: &str = "
    array(select distinct jobid from cron.job_run_details
          where jobid = any ($1) and status in ('starting', 'sending', 'running'))";
const RUNNING_IN_PGJOBD_SQL: &str = "
    array(select j.name from pgjobd.job j where (j.uuid, j.owner) in (select * from unnest($1::uuid[], $2::text[]))
          and (j.name, j.owner) in (select job, owner from pgjobd.run where state = 'running'))";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SwitchDirection {
    Cutover,
    Undo,
}

impl SwitchDirection {
    fn applies_to(self, entry: &ImportEntry) -> bool {
        match self {
            SwitchDirection::Cutover => entry.movable && entry.on_in_pg_cron,
            SwitchDirection::Undo => entry.on_in_pgjobd,
        }
    }
}

/// The keys of the jobs to switch.
struct JobKeys {
    jobids: Vec<i64>,
    uuids: Vec<Uuid>,
    owners: Vec<String>,
}

impl PgCronMigration {
    fn collect_keys(&self, direction: SwitchDirection) -> JobKeys {
        let entries = self.entries.iter().filter(|entry| direction.applies_to(entry));
        let (jobids, uuids, owners) =
            entries.map(|entry| (entry.jobid, entry.get_job_uuid(), entry.owner.clone())).collect();
        JobKeys { jobids, uuids, owners }
    }

    /// Fails unless a daemon can run every job that a cutover would enable.
    pub async fn check_ready(&self, timeout: Duration) -> Result<()> {
        let conflict_error =
            |reason: String| Error::new(ErrorKind::Conflict, format!("nothing was switched: {reason}"));
        if self.is_launching_disabled {
            return Err(conflict_error(
                "cron.launch_active_jobs is off, so these jobs do not run now; --force starts them".into(),
            ));
        } else if self.is_run_log_disabled {
            return Err(conflict_error(
                "cron.log_run is off, so a running job cannot be seen, and pg_cron would cancel it; \
                 use --force at a time when none runs"
                    .into(),
            ));
        }
        let mut logins = BTreeSet::new();
        for (entry, problem) in self.entries.iter().zip(self.list_problems().await?) {
            match problem {
                _ if !SwitchDirection::Cutover.applies_to(entry) => {}
                Some(problem) => {
                    return Err(conflict_error(format!("job \"{}\" could not run: {problem}", entry.name)));
                }
                None => drop(logins.insert((&entry.owner, &entry.database))),
            }
        }
        for (owner, database) in logins {
            if let Some(error) = self.probe_login(owner, database.as_deref(), timeout).await? {
                return Err(conflict_error(format!("a trial run as \"{owner}\" did not succeed: {error}")));
            }
        }
        Ok(())
    }

    /// Submits an empty statement that runs as `owner` in `database`, since only a real run proves that the login
    /// works. Returns the error if the run does not succeed.
    async fn probe_login(&self, owner: &str, database: Option<&str>, timeout: Duration) -> Result<Option<String>> {
        let insert_sql = "with text as (
                       insert into pgjobd.textresource (name, type, value, owner) values ($1, 'sql', 'select', $2)
                       on conflict (name, owner) do update set value = 'select'
                   )
                   insert into pgjobd.job (name, type, owner, database) values ($1, 'sql', $2, $3)
                   on conflict (name, owner) do update set database = $3";
        let delete_sql = "with text as (delete from pgjobd.textresource where (name, owner) = ($1, $2))
                      delete from pgjobd.job where (name, owner) = ($1, $2)";
        self.pgjobd_client
            .acquire_connection()
            .await?
            .execute(insert_sql, &[&PROBE_JOB_NAME, &owner, &database])
            .await?;
        let (job, started_at) = (format!("{owner}/{PROBE_JOB_NAME}"), Instant::now());
        let id = self
            .pgjobd_client
            .submit_run(&Submission { job, priority: Some(i32::MAX), ..Submission::default() })
            .await?;
        let error = loop {
            let run = self.pgjobd_client.wait_for_run(id, Some(POLL_INTERVAL)).await?;
            let is_blocked = run.waiting_for.as_ref().is_some_and(|reason| reason.contains("has a problem"));
            if run.state.has_ended() {
                break run.error;
            } else if is_blocked || started_at.elapsed() > timeout {
                break Some(format!("it is waiting for {}", run.waiting_for.as_deref().unwrap_or("its end")));
            }
        };
        self.pgjobd_client.acquire_connection().await?.execute(delete_sql, &[&PROBE_JOB_NAME, &owner]).await?;
        self.pgjobd_client.query_value::<bool>("pgjobd.cleanup($1)", &[&id]).await?;
        Ok(error)
    }

    /// Waits until none of the jobs is running or about to start. Calls `on_waiting` once with the names of the running
    /// jobs.
    pub async fn wait_until_idle(
        &self,
        direction: SwitchDirection,
        timeout: Duration,
        on_waiting: impl Fn(&str),
    ) -> Result<()> {
        let (keys, started_at, mut has_reported) = (self.collect_keys(direction), Instant::now(), false);
        while !keys.jobids.is_empty() {
            let is_between_ticks: bool = self.pgjobd_client.query_value(IS_BETWEEN_TICKS_SQL, &[]).await?;
            let running_job_names: Vec<String> = match direction {
                SwitchDirection::Undo => {
                    self.pgjobd_client.query_value(RUNNING_IN_PGJOBD_SQL, &[&keys.uuids, &keys.owners]).await?
                }
                SwitchDirection::Cutover => {
                    let ids: Vec<i64> =
                        self.get_cron_client().query_value(RUNNING_IN_PG_CRON_SQL, &[&keys.jobids]).await?;
                    self.entries
                        .iter()
                        .filter(|entry| ids.contains(&entry.jobid))
                        .map(|entry| entry.name.clone())
                        .collect()
                }
            };
            if running_job_names.is_empty() && is_between_ticks {
                break;
            } else if !running_job_names.is_empty() && started_at.elapsed() >= timeout {
                let message =
                    format!("nothing was switched, as these are still running: {}", running_job_names.join(", "));
                return Err(Error::new(ErrorKind::Timeout, message));
            } else if !running_job_names.is_empty() && !std::mem::replace(&mut has_reported, true) {
                on_waiting(&running_job_names.join(", "));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns the number of jobs switched. With two databases, the side that is enabled commits first, so that a retry
    /// after a crash between the commits can still tell which jobs were enabled.
    pub async fn switch_jobs(&mut self, direction: SwitchDirection) -> Result<usize> {
        let (keys, is_cutover) = (self.collect_keys(direction), direction == SwitchDirection::Cutover);
        let mut pgjobd_connection = self.pgjobd_client.acquire_long_call_connection().await?;
        let mut cron_connection = match &self.cron_client {
            Some(cron_client) => Some(cron_client.acquire_long_call_connection().await?),
            None => None,
        };
        let pgjobd_transaction = pgjobd_connection.begin_transaction().await?;
        let cron_transaction = match &mut cron_connection {
            Some(connection) => Some(connection.begin_transaction().await?),
            None => None,
        };

        self.set_cron_jobs_active(cron_transaction.as_ref().unwrap_or(&pgjobd_transaction), &keys.jobids, !is_cutover)
            .await?;
        let sql =
            "update pgjobd.job set enabled = $3 where (uuid, owner) in (select * from unnest($1::uuid[], $2::text[]))";
        if pgjobd_transaction.execute(sql, &[&keys.uuids, &keys.owners, &is_cutover]).await? != keys.jobids.len() as u64
        {
            return Err(concurrent_change_error());
        }
        let [first_transaction, second_transaction] = if is_cutover {
            [Some(pgjobd_transaction), cron_transaction]
        } else {
            [cron_transaction, Some(pgjobd_transaction)]
        };
        for transaction in first_transaction.into_iter().chain(second_transaction) {
            transaction.commit().await.map_err(|error| Error {
                message: format!("{error}; the jobs may be on in both schedulers, so run this command again"),
                ..error
            })?;
        }
        for entry in self.entries.iter_mut().filter(|entry| direction.applies_to(entry)) {
            (entry.on_in_pgjobd, entry.on_in_pg_cron) = (is_cutover, !is_cutover);
        }
        Ok(keys.jobids.len())
    }

    async fn set_cron_jobs_active(&self, transaction: &Transaction<'_>, jobids: &[i64], active: bool) -> Result<()> {
        let sql = format!(
            "select coalesce(json_agg(j), '[]')::text, has_table_privilege('cron.job', 'update') from ({CRON_JOBS_QUERY}) j"
        );
        let row = transaction.query_one(&sql, &[]).await?;
        if serde_json::from_str::<Vec<CronJob>>(row.get(0))? != self.cron_jobs {
            return Err(concurrent_change_error());
        }
        // `cron.alter_job` changes only the caller's own jobs, unless the caller is a superuser.
        let sql = match row.get(1) {
            true => "update cron.job set active = $2 where jobid = any ($1)",
            false => "select cron.alter_job(id, active => $2) from unnest($1::bigint[]) id",
        };
        if transaction.execute(sql, &[&jobids, &active]).await? != jobids.len() as u64 {
            return Err(concurrent_change_error());
        }
        Ok(())
    }
}

fn concurrent_change_error() -> Error {
    Error::new(
        ErrorKind::Conflict,
        "nothing was switched, as someone changed the jobs meanwhile; run this command again",
    )
}
