//! The queries of a running attempt. Each write checks the attempt's fencing token.

use super::columns::collect_column;
use crate::domain::attempt::{ClaimedRun, Source};
use crate::domain::ids::{FencingToken, LaneId, Rank, RunId};
use crate::domain::notification::QueueCursor;
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

/// The SQLSTATE of a write that came after a cancel or a takeover.
pub const SUPERSEDED: &str = "PJ002";
/// The SQLSTATE of a write that another transaction prevented. The attempt ends without using a retry or a takeover.
pub const INTERRUPTED: &str = "PJ003";

/// A SQL expression for the params of the run `q` as text, whether they are stored inline or in `_params`.
const PARAMS_SQL: &str = "coalesce(q.params::text, (select value from _params where run = q.id))";

/// Returns the stored sources among `ids`, up to the one with which their total size reaches `max_bytes`.
pub async fn load_sources(db: &InternalPool, ids: &[i64], max_bytes: i64) -> Result<Vec<Source>, Error> {
    let sql = "select id, name, type = 'script', value, is_typescript
               from (
                   select *, sum(octet_length(value)) over (rows unbounded preceding) - octet_length(value) as before
                   from _text where id = any ($1)
               ) t
               where before < $2";
    let read_source = |row: &tokio_postgres::Row| Source {
        id: row.get(0),
        name: row.get(1),
        is_script: row.get(2),
        text: row.get(3),
        is_typescript: row.get(4),
    };
    Ok(db.query(sql, &[&ids, &max_bytes]).await?.iter().map(read_source).collect())
}

/// Returns the source id of `owner`'s script `name`, pinned for the run, or else a suggestion of the closest name.
pub async fn pin_required_script(
    db: &InternalPool,
    run_id: RunId,
    owner: &str,
    name: &str,
) -> Result<Result<i64, String>, Error> {
    let row = db
        .query_one(
            "select text_id, case when text_id is null then _suggest_name($2, array(
                        select name from _resource where owner = $1 and type = 'script'
                    )) end
             from _pin_first_script(array[$3::bigint], $1, array[$2])",
            &[&owner, &name, &run_id],
        )
        .await?;
    Ok(row.get::<_, Option<i64>>(0).ok_or_else(|| row.get(1)))
}

/// Pins, for each of `runs`, the first of `names` that is a script of their role. Returns its name and source id.
pub async fn pin_first_script(
    db: &InternalPool,
    runs: &[ClaimedRun],
    names: &[String],
) -> Result<Vec<Option<(String, i64)>>, Error> {
    let run_ids = collect_column(runs, |run| run.id);
    let rows = db.query("select * from _pin_first_script($1, $2, $3)", &[&run_ids, &&*runs[0].role, &names]).await?;
    Ok(rows.iter().map(|row| row.get::<_, Option<String>>(0).zip(row.get(1))).collect())
}

/// Loads the params and checkpoints that the claim omitted. A run that has left the queue keeps `params: None`.
pub async fn load_params(db: &InternalPool, runs: &mut [ClaimedRun]) -> Result<(), Error> {
    let ids = collect_column(runs.iter().filter(|run| run.params.is_none()), |run| run.id);
    let sql = format!("select id, {PARAMS_SQL}, checkpoint::text from _queue q where id = any ($1)");
    for row in db.query(&sql, &[&ids]).await? {
        if let Some(run) = runs.iter_mut().find(|run| run.id == row.get::<_, RunId>(0)) {
            (run.params, run.checkpoint) = (row.get(1), row.get(2));
        }
    }
    Ok(())
}

/// Returns the map function's name for a lane of children, and the params of the tree's root run.
pub async fn get_map_context(db: &InternalPool, lane: LaneId) -> Result<Option<(String, String)>, Error> {
    let sql = format!(
        "select (select map ->> 'map' from _queue where id = -l.id), (select {PARAMS_SQL} from _queue q where id = l.root)
         from _lane l where l.id = $1"
    );
    let rows = db.query(&sql, &[&lane.0]).await?;
    Ok(rows.first().and_then(|row| row.get::<_, Option<String>>(0).zip(row.get(1))))
}

/// Returns whether the job of `lane` has `on_crash = 'fail'`.
pub async fn is_at_most_once(db: &InternalPool, lane: LaneId) -> Result<bool, Error> {
    Ok(db
        .query_one("select exists (select from _lane_rule where lane = $1 and on_crash = 'fail')", &[&lane.0])
        .await?
        .get(0))
}

/// Returns claimed `runs` to the queue, to be claimed again after a delay.
pub async fn postpone_runs(db: &InternalPool, runs: &[ClaimedRun], fence: FencingToken) -> Result<(), Error> {
    db.query("select _postpone_runs($1, $2)", &[&collect_column(runs, |run| run.id), &fence]).await.map(drop)
}

pub async fn can_store_every_character(db: &InternalPool) -> Result<bool, Error> {
    Ok(db.query_one("select getdatabaseencoding() in ('UTF8', 'SQL_ASCII')", &[]).await?.get(0))
}

/// Returns, for each of `characters`, whether the database's encoding has it.
pub async fn check_storable(db: &InternalPool, characters: &[char]) -> Result<Vec<bool>, Error> {
    let encoded = collect_column(characters, |character| character.to_string().into_bytes());
    Ok(db.query_one("select _check_storable($1)", &[&encoded]).await?.get(0))
}

/// Appends a chunk of output and returns its number. `kind` is `row` or `item`, and `rows` is a JSON array.
pub async fn append_chunk(
    db: &InternalPool,
    run_id: RunId,
    fence: FencingToken,
    kind: &str,
    rows: &str,
) -> Result<i32, Error> {
    Ok(db
        .query_one("select _append_chunk($1, $2, $3, $4::text::jsonb)", &[&run_id, &fence, &kind, &rows])
        .await?
        .get(0))
}

/// Deletes the run's output rows from `first_chunk` onward.
pub async fn delete_output_from_chunk(
    db: &InternalPool,
    run_id: RunId,
    fence: FencingToken,
    first_chunk: i32,
) -> Result<(), Error> {
    let sql =
        "delete from _output where run = (select id from _lock_fenced_run($1, $2)) and kind = 'row' and chunk >= $3";
    db.query_with_long_timeout(sql, &[&run_id, &fence, &first_chunk]).await.map(drop)
}

pub async fn save_checkpoint(
    db: &InternalPool,
    run_id: RunId,
    fence: FencingToken,
    state: &str,
    last_chunk: i32,
) -> Result<(), Error> {
    db.query("select _save_checkpoint($1, $2, $3::text::jsonb, $4)", &[&run_id, &fence, &state, &last_chunk])
        .await
        .map(drop)
}

pub async fn restart_children(db: &InternalPool, run_id: RunId, fence: FencingToken) -> Result<(), Error> {
    db.query_with_long_timeout("select _restart_children($1, $2)", &[&run_id, &fence]).await.map(drop)
}

pub async fn start_map(db: &InternalPool, run_id: RunId, fence: FencingToken, options: &str) -> Result<(), Error> {
    db.query_with_long_timeout("select _start_map($1, $2, $3::text::jsonb)", &[&run_id, &fence, &options])
        .await
        .map(drop)
}

pub async fn get_child_results(db: &InternalPool, parent_id: RunId, from_position: i64) -> Result<String, Error> {
    Ok(db.query_one("select _get_child_results($1, $2)", &[&parent_id, &from_position]).await?.get(0))
}

pub async fn insert_audit_note(
    db: &InternalPool,
    run_id: RunId,
    fence: FencingToken,
    message: &str,
    data: Option<&str>,
) -> Result<(), Error> {
    db.query(
        "insert into _audit (role, owner, action, kind, name, run, by_run, message, new)
         select run_as, owner, 'note', 'run', job, id, id, $3, _check_params(jsonb_build_object('data', $4::text::jsonb)) -> 'data'
         from _lock_fenced_run($1, $2)",
        &[&run_id, &fence, &message, &data],
    )
    .await
    .map(drop)
}

/// The state of a run that a script waits for.
pub struct AwaitedRun {
    pub has_ended: bool,
    /// The run's state, result and error as JSON.
    pub summary_json: String,
    /// The cursor of a ready run that must execute before the awaited run can end.
    pub ready_dependency: Option<QueueCursor>,
}

pub async fn get_awaited_run(db: &InternalPool, role: &str, run_id: RunId) -> Result<AwaitedRun, Error> {
    let row = db
        .query_one("select ended, answer::text, rank, lane, id from _get_awaited_run($1, $2)", &[&role, &run_id])
        .await?;
    let ready_dependency = row.get::<_, Option<i64>>(2).map(|rank| QueueCursor {
        rank: Rank(rank),
        lane: LaneId(row.get(3)),
        from_id: row.get(4),
    });
    Ok(AwaitedRun { has_ended: row.get(0), summary_json: row.get(1), ready_dependency })
}
