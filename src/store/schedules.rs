//! The queries for schedule changes, upcoming ticks and reloads.

use chrono::{DateTime, Utc};

use super::columns::collect_column;
use crate::domain::attempt::PrewarmRequirements;
use crate::domain::tick::TickPlan;
use crate::domain::time::DatabaseClock;
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

type Timestamp = DateTime<Utc>;

/// The unprocessed schedule changes of one job. For a deleted job, `enabled` is `None`.
pub struct ScheduleChange {
    pub ids: Vec<i64>,
    pub job_id: i64,
    pub changed_at: Timestamp,
    pub interval: Option<String>,
    pub timezone: Option<String>,
    pub enabled: Option<bool>,
    /// The stored interval, time zone and next tick.
    pub previous: Option<(String, String, Timestamp)>,
    pub last_tick: Option<Timestamp>,
}

/// Returns the time just before the query, and the oldest `max_count` changes, grouped by job.
pub async fn list_changes(db: &InternalPool, max_count: i64) -> Result<(Timestamp, Vec<ScheduleChange>), Error> {
    let rows = db
        .query(
            "select statement_timestamp(), c.ids, c.job_id, c.at, j.interval, j.timezone, j.enabled,
                    s.interval, s.timezone, s.next_tick, s.last_tick
             from (select) one
             left join (
                 select job_id, array_agg(id) as ids, max(at) as at
                 from (select * from _schedule_change order by id limit $1) oldest
                 group by job_id
             ) c on true
             left join lateral (select * from job j where j.id = c.job_id offset 0) j on true
             left join lateral (select * from _schedule s where s.job_id = c.job_id offset 0) s on true",
            &[&max_count],
        )
        .await?;
    let changes = rows.iter().filter_map(|row| {
        Some(ScheduleChange {
            ids: row.get::<_, Option<_>>(1)?,
            job_id: row.get(2),
            changed_at: row.get(3),
            interval: row.get(4),
            timezone: row.get(5),
            enabled: row.get(6),
            previous: row.get::<_, Option<Timestamp>>(9).map(|next_tick| (row.get(7), row.get(8), next_tick)),
            last_tick: row.get(10),
        })
    });
    Ok((rows[0].get(0), changes.collect()))
}

pub struct ScheduleUpdate {
    pub change: ScheduleChange,
    pub next_tick: Option<Timestamp>,
    pub problem: Option<String>,
    /// The number of the previous schedule's ticks that were already due, and the last of them.
    pub missed_ticks: (u64, Option<Timestamp>),
}

pub async fn apply_updates(db: &InternalPool, updates: &[ScheduleUpdate]) -> Result<(), Error> {
    let ids: Vec<i64> = updates.iter().flat_map(|update| &update.change.ids).copied().collect();
    db.query(
        "select _apply_schedule_changes($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        &[
            &ids,
            &collect_column(updates, |update| update.change.job_id),
            &collect_column(updates, |update| &update.change.interval),
            &collect_column(updates, |update| &update.change.timezone),
            &collect_column(updates, |update| update.change.enabled),
            &collect_column(updates, |update| update.next_tick),
            &collect_column(updates, |update| &update.problem),
            &collect_column(updates, |update| update.change.previous.as_ref().map(|previous| previous.2)),
            &collect_column(updates, |update| update.missed_ticks.0 as i64),
            &collect_column(updates, |update| update.missed_ticks.1),
        ],
    )
    .await
    .map(drop)
}

pub async fn reload_jobs(db: &InternalPool) -> Result<(), Error> {
    db.query_with_long_timeout("select _reload_jobs(), _notify_nodes('changed')", &[]).await.map(drop)
}

/// Notifies all nodes to reload. The payload is `node_name`, so that the sender can ignore its own notification.
pub async fn broadcast_reload(db: &InternalPool, node_name: &str) -> Result<(), Error> {
    db.query("select pg_notify('pgjobd_reload', $1)", &[&node_name]).await.map(drop)
}

/// Returns the highest id of a pending change that is at most `max_id`.
pub async fn find_last_change_id(db: &InternalPool, max_id: i64) -> Result<Option<i64>, Error> {
    Ok(db.query_one("select max(id) from _schedule_change where id <= $1", &[&max_id]).await?.get(0))
}

/// The totals that a reload reports.
#[derive(Debug, Clone, Copy, Default)]
pub struct ReloadCounts {
    pub job_count: i64,
    /// The number of jobs that have a problem.
    pub problem_count: i64,
    pub failed_module_count: i64,
}

/// Counts the jobs, the jobs that have a problem, and the modules that failed to install.
pub async fn get_reload_counts(db: &InternalPool) -> Result<ReloadCounts, Error> {
    let sql =
        "select count(*), count(coalesce(j.listed_problem, (select problem from _schedule s where s.job_id = j.id))),
                      (select count(error) from module)
               from _job j";
    let row = db.query_one(sql, &[]).await?;
    Ok(ReloadCounts { job_count: row.get(0), problem_count: row.get(1), failed_module_count: row.get(2) })
}

pub struct UpcomingTick {
    pub job_id: i64,
    pub due_at: Timestamp,
    pub interval: String,
    pub timezone: String,
    pub catch_up: String,
}

pub struct UpcomingTicks {
    pub clock: DatabaseClock,
    pub is_paused: bool,
    /// The time since which some node has been running without a pause.
    pub covered_since: Timestamp,
    /// Whether `covered_since` is the end of a pause.
    pub was_resumed: bool,
    /// The ticks, sorted by due time.
    pub ticks: Vec<UpcomingTick>,
}

/// Returns up to `max_count` ticks that are due between `since` and 1.5 seconds from now.
pub async fn list_upcoming_ticks(db: &InternalPool, since: Timestamp, max_count: i64) -> Result<UpcomingTicks, Error> {
    let rows = db
        .query(
            "select clock_timestamp(), paused_until > now(), least(now(), greatest(paused_until, started)),
                    paused_until >= started, s.*
             from (
                 select paused_until, coalesce(
                     (select min(started) from _node where stopped is null and heartbeat > now() - interval '3 seconds'),
                     (select max(started) from _node where stopped is null), now()) as started
                 from _setting offset 0
             ) state
             left join lateral (
                 select s.job_id, s.next_tick, s.interval, s.timezone, j.catch_up
                 from _schedule s, lateral (select * from job j where j.id = s.job_id offset 0) j
                 where s.next_tick between $1 and now() + interval '1.5 seconds' and paused_until <= now()
                   and j.enabled and (j.interval, j.timezone) = (s.interval, s.timezone)
                 order by s.next_tick limit $2
             ) s on true",
            &[&since, &max_count],
        )
        .await?;
    let last_row = rows.last().expect("the join keeps one row");
    let clock = DatabaseClock::new(last_row.get(0));
    let ticks = rows.iter().filter_map(|row| {
        let job_id = row.get::<_, Option<i64>>(4)?;
        Some(UpcomingTick {
            job_id,
            due_at: row.get(5),
            interval: row.get(6),
            timezone: row.get(7),
            catch_up: row.get(8),
        })
    });
    Ok(UpcomingTicks {
        clock,
        is_paused: last_row.get(1),
        covered_since: last_row.get(2),
        was_resumed: last_row.get(3),
        ticks: ticks.collect(),
    })
}

/// Returns the resources to prewarm for `job_ids`, omitting the jobs that have a problem.
pub async fn list_prewarm_requirements(db: &InternalPool, job_ids: &[i64]) -> Result<Vec<PrewarmRequirements>, Error> {
    let sql = "select owner, database, array_agg(text_id), bool_or(type = 'script')
               from unnest($1::bigint[]) requested_id, lateral (select * from _job j where j.id = requested_id offset 0) j
               where problem is null
               group by owner, database";
    let read_requirements = |row: &tokio_postgres::Row| PrewarmRequirements {
        role: row.get::<_, &str>(0).into(),
        database: row.get(1),
        source_ids: row.get(2),
        has_scripts: row.get(3),
    };
    Ok(db.query(sql, &[&job_ids]).await?.iter().map(read_requirements).collect())
}

/// Applies `plans`, which must be sorted by job id, and returns how many were applied. Each of the others was fired by
/// another node, or its schedule has changed.
pub async fn fire_ticks(
    db: &InternalPool,
    plans: &[(&UpcomingTick, TickPlan)],
    missed_reason: &str,
) -> Result<usize, Error> {
    let row = db
        .query_one(
            "select _fire_ticks($1, $2, $3, $4, $5, $6, $7)",
            &[
                &collect_column(plans, |(tick, _)| tick.job_id),
                &collect_column(plans, |(tick, _)| tick.due_at),
                &collect_column(plans, |(_, plan)| plan.missed_count as i64),
                &collect_column(plans, |(_, plan)| plan.last_missed),
                &collect_column(plans, |(_, plan)| plan.tick),
                &collect_column(plans, |(_, plan)| plan.next_tick),
                &missed_reason,
            ],
        )
        .await?;
    Ok(row.get::<_, i32>(0) as usize)
}

/// Queues the job's schedule for validation. This is for a schedule that only another version of the daemon can parse.
pub async fn request_validation(db: &InternalPool, job_id: i64) -> Result<(), Error> {
    db.query("insert into _schedule_change (job_id) values ($1)", &[&job_id]).await.map(drop)
}
