//! Per-job gauges for monitoring. The cost grows with the number of jobs and unfinished runs, not with the history.

use serde::Deserialize;

use super::error::Result;
use super::handle::Client;

/// Durations are in seconds, and timestamps in seconds since the Unix epoch.
#[derive(Debug, Deserialize)]
pub struct JobGauges {
    pub id: i64,
    pub name: String,
    pub owner: String,
    pub enabled: bool,
    pub problem: bool,
    pub overdue: bool,
    pub last_failed: Option<bool>,
    pub last_success: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct QueueGauges {
    /// Empty for one-off texts.
    pub name: String,
    pub owner: String,
    /// The number of waiting runs that are due.
    pub waiting: i64,
    /// The number of waiting runs that are scheduled in the future.
    pub future: i64,
    pub running: i64,
    /// The age in seconds of the oldest run that is due and has never started.
    pub age: f64,
}

impl Client {
    pub async fn list_job_gauges(&self) -> Result<Vec<JobGauges>> {
        let sql = "
            select j.id, name, owner, j.enabled, s.problem is not null as problem, s.overdue,
                   s.last_state = 'failed' as last_failed,
                   case when s.last_state = 'succeeded' then (
                       select date_part('epoch', completed) from pgjobd.run r where r.id = s.last_run_id
                   ) when s.last_state is not null then (
                       select date_part('epoch', completed) from pgjobd.recent_runs(name, owner, '{succeeded}', 1)
                   ) end as last_success
            from pgjobd.job j join pgjobd.job_status s using (name, owner)
            order by name, owner";
        self.query_rows(sql, &[]).await
    }

    /// Returns the gauges of the jobs that have unfinished runs.
    pub async fn list_queue_gauges(&self) -> Result<Vec<QueueGauges>> {
        let sql = "
            select coalesce(job, '') as name, owner,
                   count(*) filter (where state = 'waiting' and scheduled <= now()) as waiting,
                   count(*) filter (where state = 'waiting' and scheduled > now()) as future,
                   count(*) filter (where state = 'running') as running,
                   greatest(date_part('epoch', now() - min(greatest(scheduled, created, restarted)) filter (where attempt = 0)), 0) as age
            from pgjobd.run
            where state in ('waiting', 'running')
            group by job, owner
            order by job, owner";
        self.query_rows(sql, &[]).await
    }
}
