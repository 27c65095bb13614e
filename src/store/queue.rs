//! The queries that find, claim and complete runs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::columns::collect_column;
use crate::domain::attempt::{ClaimContext, ClaimedRun, Completion, Level, LogRecord, Step};
use crate::domain::claim_planner::{ClaimRequest, ClaimStatus};
use crate::domain::ids::{FencingToken, LaneId, Rank, RunId};
use crate::domain::notification::QueueCursor;
use crate::domain::time::DatabaseClock;
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

pub struct ReadyLanes {
    pub cursors: Vec<QueueCursor>,
    /// The query's duration, as measured by the server.
    pub query_duration: Duration,
    /// False on a server that allows prepared transactions, where a submit sends no notification.
    pub is_notify_enabled: bool,
}

/// Returns a cursor for every group of ready runs.
pub async fn list_ready_lanes(db: &InternalPool) -> Result<ReadyLanes, Error> {
    let sql = "select array_agg(rank), array_agg(lane), array_agg(id),
                      date_part('epoch', clock_timestamp() - statement_timestamp()),
                      current_setting('max_prepared_transactions') = '0'
               from _list_ready_lanes()";
    let row = db.query_one(sql, &[]).await?;
    let [ranks, lanes, ids] = [0, 1, 2].map(|index| row.get::<_, Option<Vec<i64>>>(index).unwrap_or_default());
    let cursors = (0..ids.len())
        .map(|index| QueueCursor { rank: Rank(ranks[index]), lane: LaneId(lanes[index]), from_id: ids[index] })
        .collect();
    Ok(ReadyLanes {
        cursors,
        query_duration: Duration::try_from_secs_f64(row.get(3)).unwrap_or_default(),
        is_notify_enabled: row.get(4),
    })
}

/// Moves due runs to the ready stage. Returns the duration until the next run is due.
pub async fn stage_due_runs(db: &InternalPool) -> Result<Option<Duration>, Error> {
    let seconds: Option<f64> = db.query_one("select _stage_due_runs()", &[]).await?.get(0);
    Ok(seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()))
}

/// The result of a claim in one lane.
pub struct LaneClaim {
    pub context: Arc<ClaimContext>,
    pub status: ClaimStatus,
    pub next_from_id: i64,
    /// Whether each run must have its own worker.
    pub is_batching_disabled: bool,
    pub clock: DatabaseClock,
    pub runs: Vec<ClaimedRun>,
}

/// Returns one claim for each lane of `request`, in the same order.
pub async fn claim_runs(
    db: &InternalPool,
    node_id: i32,
    fence: FencingToken,
    request: &ClaimRequest,
) -> Result<Vec<LaneClaim>, Error> {
    let lanes = &request.lanes;
    let rows = db
        .query(
            "select * from _claim_runs($1, $2, $3, $4, $5, $6, $7)",
            &[
                &node_id,
                &fence,
                &request.rank.0,
                &collect_column(lanes, |lane_request| lane_request.lane.0),
                &collect_column(lanes, |lane_request| lane_request.from_id),
                &collect_column(lanes, |lane_request| lane_request.worker_count as i32),
                &collect_column(lanes, |lane_request| lane_request.batch_size as i32),
            ],
        )
        .await?;
    let (runs_row, lane_rows) = rows.split_last().expect("_claim_runs always returns a final row with the runs");
    let clock = DatabaseClock::new(runs_row.get("claimed_at"));
    let mut claims: Vec<LaneClaim> =
        lane_rows.iter().map(|row| read_claim(row, fence, clock, request.rank.is_tick())).collect();
    claims.sort_unstable_by_key(|claim| claim.context.lane_id);
    claims.iter_mut().zip(lanes).for_each(|(claim, lane_request)| claim.next_from_id = lane_request.from_id);
    if let Some(ids) = runs_row.get::<_, Option<Vec<i64>>>("ids") {
        assign_runs(runs_row, &ids, &mut claims);
    }
    Ok(claims)
}

fn read_claim(row: &tokio_postgres::Row, fence: FencingToken, clock: DatabaseClock, is_tick: bool) -> LaneClaim {
    let context = ClaimContext {
        lane_id: LaneId(row.get("lane")),
        fence,
        job_name: row.get("job"),
        timeout: row.get::<_, Option<f64>>("timeout").and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        database: row.get("database"),
        has_concurrency_limit: row.get("has_concurrency_limit"),
        is_at_concurrency_limit: row.get::<_, &str>("status") == "full",
        is_dataset: row.get("dataset"),
        is_at_most_once: row.get::<_, Option<bool>>("is_at_most_once") == Some(true),
        is_tick,
    };
    let status = match row.get("status") {
        "more" => ClaimStatus::More,
        "empty" => ClaimStatus::Empty,
        "full" => ClaimStatus::Full,
        "busy" => ClaimStatus::Busy,
        _ => ClaimStatus::Stopped,
    };
    LaneClaim {
        context: Arc::new(context),
        status,
        next_from_id: 0,
        is_batching_disabled: row.get("is_batching_disabled"),
        clock,
        runs: Vec::new(),
    }
}

/// Assigns each run in `row` to its lane's claim, sorted by id. Advances the claim's cursor past the runs that did not
/// already hold a concurrency slot.
fn assign_runs(row: &tokio_postgres::Row, ids: &[i64], claims: &mut [LaneClaim]) {
    let [lanes, source_ids]: [Vec<i64>; 2] = ["run_lanes", "text_ids"].map(|name| row.get(name));
    let [holds_slot, as_owner]: [Vec<bool>; 2] = ["holds_slot", "as_owner"].map(|name| row.get(name));
    let attempts: Vec<i32> = row.get("attempts");
    let scheduled_times: Vec<DateTime<Utc>> = row.get("scheduled");
    let roles: Vec<&str> = row.get("roles");
    let [params, steps, functions]: [Vec<Option<&str>>; 3] = ["params", "steps", "functions"].map(|name| row.get(name));
    let mut role: Arc<str> = roles[0].into();
    for index in 0..ids.len() {
        let claim = &mut claims[claims.partition_point(|claim| claim.context.lane_id < LaneId(lanes[index]))];
        if !holds_slot[index] {
            claim.next_from_id = claim.next_from_id.max(ids[index] + 1);
        }
        if *role != *roles[index] {
            role = roles[index].into();
        }
        claim.runs.push(ClaimedRun {
            id: RunId(ids[index]),
            attempt: attempts[index],
            scheduled_at: scheduled_times[index],
            source_id: source_ids[index],
            role: role.clone(),
            runs_as_owner: as_owner[index],
            params: params[index].map(str::to_owned),
            checkpoint: None,
            step: match steps[index] {
                None => Step::Start,
                Some("children") => Step::Children,
                Some("onMapped") => Step::OnMapped,
                Some(_) => Step::Reduce,
            },
            function: functions[index].map(str::to_owned),
        });
    }
    claims.iter_mut().for_each(|claim| claim.runs.sort_unstable_by_key(|run| run.id));
}

/// Releases the runs of the claim with `fence`, whose response was lost.
pub async fn release_claim(db: &InternalPool, node_id: i32, fence: FencingToken) -> Result<(), Error> {
    db.query_with_long_timeout("select _release_node_runs($1, $2, 'returned', null)", &[&node_id, &fence])
        .await
        .map(drop)
}

/// Returns the fencing tokens of the runs that the node owns. The query scans the queue.
pub async fn list_node_fences(db: &InternalPool, node_id: i32) -> Result<Vec<FencingToken>, Error> {
    Ok(db
        .query_with_long_timeout("select array(select distinct fence from _queue where node = $1)", &[&node_id])
        .await?[0]
        .get(0))
}

/// Takes over the remaining runs of the claims with `fences`, and returns their number.
pub async fn take_over_claims(db: &InternalPool, node_id: i32, fences: &[FencingToken]) -> Result<i64, Error> {
    let sql =
        "select coalesce(sum(_release_node_runs($1, fence, 'lost', 'the database lost its completion in a failover')), 0)
               from (select distinct fence from _queue where node = $1 and fence = any ($2)) claims";
    Ok(db.query_with_long_timeout(sql, &[&node_id, &fences]).await?[0].get(0))
}

/// The sorted ids of the runs that left the queue and of those that were requeued. Other completions were superseded.
pub struct CompletedRuns {
    pub archived_ids: Vec<RunId>,
    pub requeued_ids: Vec<RunId>,
}

/// `completions` must be sorted by run id, without duplicates.
pub async fn complete_attempts(db: &InternalPool, completions: &[Completion]) -> Result<CompletedRuns, Error> {
    let row = db
        .query_one(
            "select * from _complete_attempts($1, $2, $3, $4, $5, $6, $7::text[]::jsonb[], $8, $9, $10)",
            &[
                &collect_column(completions, |completion| completion.run_id),
                &collect_column(completions, |completion| completion.claim.fence),
                &collect_column(completions, |completion| completion.attempt_result.outcome.as_str()),
                &collect_column(completions, |completion| completion.attempt_result.error.as_deref()),
                &collect_column(completions, |completion| completion.started_at),
                &collect_column(completions, |completion| completion.ended_at),
                &collect_column(completions, |completion| completion.attempt_result.result.as_deref()),
                &collect_column(completions, |completion| completion.attempt_result.row_count),
                &collect_column(completions, |completion| completion.attempt_result.warning_count),
                &collect_column(completions, |completion| completion.attempt_result.exactly_once),
            ],
        )
        .await?;
    let mut completed_runs =
        CompletedRuns { archived_ids: row.get("archived_ids"), requeued_ids: row.get("requeued_ids") };
    completed_runs.archived_ids.sort_unstable();
    completed_runs.requeued_ids.sort_unstable();
    Ok(completed_runs)
}

/// Returns the sorted run ids of the `completions` for which `complete_attempts` would wait on another transaction's
/// lock.
pub async fn find_locked_runs(db: &InternalPool, completions: &[Completion]) -> Result<Vec<RunId>, Error> {
    Ok(db
        .query_one("select _find_locked_runs($1)", &[&collect_column(completions, |completion| completion.run_id)])
        .await?
        .get(0))
}

/// Returns whether an insert of `log_records` has committed. The insert is atomic, so checking each run's last line
/// suffices.
async fn has_inserted_logs(db: &InternalPool, log_records: &[LogRecord]) -> Result<bool, Error> {
    let last_lines: HashMap<RunId, &LogRecord> = log_records
        .iter()
        .filter(|log_record| log_record.level.is_some())
        .map(|log_record| (log_record.run_id, log_record))
        .collect();
    let sql = "select exists (
                   select from unnest($1::bigint[], $2::timestamptz[], $3::text[]) n (run, at, message),
                   lateral (select from _log l where l.run = n.run and l.at = n.at and l.message = n.message limit 1) l
               )";
    let (run_ids, timestamps) = (
        collect_column(last_lines.values(), |log_record| log_record.run_id),
        collect_column(last_lines.values(), |log_record| log_record.logged_at),
    );
    Ok(db
        .query_one(
            sql,
            &[&run_ids, &timestamps, &collect_column(last_lines.values(), |log_record| &log_record.message)],
        )
        .await?
        .get(0))
}

/// Inserts `log_records` once. `may_have_committed` is true if an earlier call lost its connection before the response.
pub async fn insert_logs(db: &InternalPool, log_records: &[LogRecord], may_have_committed: bool) -> Result<(), Error> {
    if may_have_committed && has_inserted_logs(db, log_records).await? {
        return Ok(());
    }
    db.query(
        "select _insert_logs($1, $2, $3, $4, $5, $6)",
        &[
            &collect_column(log_records, |log_record| log_record.run_id),
            &collect_column(log_records, |log_record| log_record.fence),
            &collect_column(log_records, |log_record| log_record.logged_at),
            &collect_column(log_records, |log_record| log_record.level.map(Level::as_str)),
            &collect_column(log_records, |log_record| log_record.message.as_deref()),
            &collect_column(log_records, |log_record| log_record.percent),
        ],
    )
    .await
    .map(drop)
}

/// Returns the `attempts`, each a run id and a fencing token, that have been canceled or taken over.
pub async fn find_superseded_attempts(
    db: &InternalPool,
    attempts: &[(RunId, FencingToken)],
) -> Result<Vec<(RunId, FencingToken)>, Error> {
    let rows = db
        .query(
            "select run, fence from unnest($1::bigint[], $2::bigint[]) a (run, fence)
             where (select q.fence = a.fence and not q.canceled from _queue q where q.id = a.run) is not true",
            &[&collect_column(attempts, |attempt| attempt.0), &collect_column(attempts, |attempt| attempt.1)],
        )
        .await?;
    Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
}

/// Cancels one batch of the children in closed lanes. Returns whether there were any.
pub async fn cancel_closed_lane_children(db: &InternalPool) -> Result<bool, Error> {
    let sql = "select coalesce(sum(_cancel_children(id, 2000)), 0) > 0 from 
               (select id from _lane where closed limit 20 for no key update skip locked) l";
    Ok(db.query_one(sql, &[]).await?.get(0))
}
