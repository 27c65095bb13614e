-- Completing attempts. Every run that leaves `_queue` passes through `_archive_runs`.
--
-- `_archive_runs` and `_complete_attempts` take parallel arrays sorted by id. width_bucket finds a row's array index by
-- binary search, which avoids a join that the planner could plan badly. An attempt whose fence differs from the run's
-- is ignored. The outcomes are:
--
--   succeeded           the attempt succeeded
--   committed           succeeded if the commit marker is set, otherwise lost
--   failed              the attempt failed, and the run may be retried
--   failed_permanently  the attempt failed, and the run is not retried
--   canceled            the run was canceled
--   lost                the attempt's node or connection failed
--   interrupted         a shutdown stopped the attempt
--   returned            the run was claimed but not started
--   resumed             a slice ended; the result is the checkpoint
--   advanced            onMapped has finished; reduce is next
--   skipped             a dataset's run had no cache to update
--
-- `enqueue.sql` defines the `_queue` columns `marked`, `holds`, `continued` and `kept_output`.

create or replace function _count_logged_warnings(run_id bigint, attempt_number integer) returns integer
language plpgsql stable as $$
begin
    return (select count(*) from _log where run = run_id and attempt = attempt_number and level = 'warn');
end
$$;

create or replace function _archive_runs(
    ids bigint[], fences bigint[], outcomes text[], errors text[], start_times timestamptz[] default null,
    end_times timestamptz[] default null, results jsonb[] default null, row_counts bigint[] default null,
    warning_counts integer[] default null, exactly_once_flags boolean[] default null
) returns bigint[] language plpgsql as $$
declare
    -- Subscripting a local array takes constant time, whereas subscripting an argument scans the array.
    local_outcomes text[] := outcomes;
    local_errors text[] := errors;
    local_results jsonb[] := results;
    local_start_times timestamptz[] := start_times;
    local_row_counts bigint[] := row_counts;
    local_exactly_once_flags boolean[] := exactly_once_flags;
    archived_ids bigint[];
    child_counts jsonb;
    has_run_in_dependency_graph boolean;
    child_count record;
begin
    with deleted as (
        delete from _queue q
        where q.id = any (ids) and q.fence = fences[width_bucket(q.id, ids)]
          and (q.marked or q.canceled
              or local_outcomes[width_bucket(q.id, ids)]
                  in ('succeeded', 'canceled', 'skipped', 'failed_permanently'))
        returning q.*, width_bucket(q.id, ids) as i,
                  case when q.marked then 'succeeded' when q.canceled then 'canceled'
                       else replace(local_outcomes[width_bucket(q.id, ids)], 'failed_permanently', 'failed')
                  end as state
    ), archived as (
        insert into _history (
            id, created, scheduled, completed, started, job_id, text_id, row_count, parent, item, node, priority,
            attempt, warnings, kept_output, exactly_once, state, job, owner, trigger, run_by, run_as, params, result,
            error, description, key, entry, step, map, checkpoint, vars, restarted
        )
        select id, created, scheduled, coalesce(end_times[i], clock_timestamp()),
               case when continued then started else coalesce(local_start_times[i], started) end, job_id, text_id,
               coalesce(row_count, local_row_counts[i]), parent, item, node, priority,
               attempt - (started is null)::integer,
               -- The node's count covers only the last slice or step.
               case when continued then greatest(_count_logged_warnings(id, attempt), warning_counts[i])
                    else coalesce(warning_counts[i], 0) end,
               kept_output, case when marked then true else local_exactly_once_flags[i] end, state, job,
               owner, trigger, run_by, run_as, params, case when not canceled
                   then coalesce(result, local_results[i]) end,
               case when state = 'succeeded' then null when canceled then 'canceled' else local_errors[i] end,
               description, key, entry, step, map, checkpoint, vars, restarted
        from deleted
    )
    select array(select id from deleted), (
        select jsonb_agg(f order by f.parent) from (
            select parent, count(*) as ended_count, min(id) filter (where state <> 'succeeded') as failed_run_id
            from deleted where parent is not null group by parent
        ) f
    ), case when exists (select from _pipeline) or exists (select from _dependency_state) then exists (
        select from (
            select distinct job, owner, vars is not null as is_cache_update from deleted where parent is null
        ) g
        where is_cache_update
           or (select true from _job_dependency a where (a.upstream, a.owner) = (g.job, g.owner) limit 1)
    ) end into archived_ids, child_counts, has_run_in_dependency_graph;

    if has_run_in_dependency_graph then
        perform _propagate_completions(archived_ids);
    end if;

    if 'failed_permanently' = any (local_outcomes) then
        perform _submit_failure_alerts(archived_ids);
    end if;
    if child_counts is not null then
        for child_count in select *
            from jsonb_to_recordset(child_counts) f (parent bigint, ended_count bigint, failed_run_id bigint) loop
            perform _count_ended_children(child_count.parent, child_count.ended_count, child_count.failed_run_id);
        end loop;
    end if;
    return archived_ids;
end
$$;

-- Exponential backoff from 1 second to 1 hour, plus up to 25% jitter.
create or replace function _compute_retry_delay(failure_count integer) returns interval language sql volatile
return make_interval(secs => least(2 ^ least(failure_count, 12), 3600) * (1 + random() / 4));

create or replace function _needs_new_attempt(outcome text) returns boolean language sql immutable
return outcome in ('failed', 'lost', 'interrupted');

-- Returns a run to the queue after an attempt, slice or step that ended with `outcome`. The caller has locked the run.
create or replace function _requeue_claimed_run(
    run_id bigint, outcome text, retry_at timestamptz, lane_slots integer, slice_result jsonb
) returns void language plpgsql as $$
declare
    is_new_attempt boolean := _needs_new_attempt(outcome);
begin
    update _queue
    set node = null, fence = 0, due = retry_at, stage = _get_stage(retry_at),
        attempt = attempt + is_new_attempt::integer,
        failures = failures + (outcome = 'failed')::integer,
        takeovers = case when outcome in ('resumed', 'advanced') then 0
            else takeovers + (outcome = 'lost')::integer end,
        holds = outcome <> 'failed' or lane_slots is not distinct from 1,
        continued = not is_new_attempt and (continued or outcome <> 'returned'),
        started = case when not is_new_attempt and (continued or outcome <> 'returned') then started end,
        step = case when outcome = 'advanced' then 'reduce' else step end,
        checkpoint = case outcome when 'resumed' then slice_result when 'advanced' then null else checkpoint end,
        kept_output = case when outcome in ('resumed', 'advanced') then _get_last_chunk(id, 'row') else kept_output end
    where id = run_id;
end
$$;

-- Archives the runs whose outcome is final and requeues the others. Returns the ids of both groups.
create or replace function _complete_attempts(
    ids bigint[], fences bigint[], outcomes text[], errors text[], start_times timestamptz[] default null,
    end_times timestamptz[] default null, results jsonb[] default null, row_counts bigint[] default null,
    warning_counts integer[] default null, exactly_once_flags boolean[] default null,
    out archived_ids bigint[], out requeued_ids bigint[]
) language plpgsql as $$
declare
    local_outcomes text[] := outcomes;
    local_errors text[] := errors;
    local_results jsonb[] := results;
    has_permanent_failure boolean;
    claimed_run record;
    outcome text;
    retry_at timestamptz;
begin
    archived_ids := _archive_runs(ids, fences, local_outcomes, local_errors, start_times, end_times, local_results,
        row_counts, warning_counts, exactly_once_flags);
    requeued_ids := '{}';
    if cardinality(archived_ids) = cardinality(ids) then
        return;
    end if;

    for claimed_run in
        select q.*, r.retries, r.on_crash, r.slots
        from (
            select q.id, q.lane, q.rank, q.attempt, q.failures, q.takeovers, q.node, q.started, q.continued,
                   q.kept_output, q.marked or q.canceled as is_final, width_bucket(q.id, ids) as i
            from _queue q
            where q.id = any (ids) and q.fence = fences[width_bucket(q.id, ids)]
            for update
        ) q
        left join lateral (select * from _lane_rule r where r.lane = q.lane offset 0) r on true
    loop
        outcome := local_outcomes[claimed_run.i];
        if outcome = 'committed' then
            outcome := 'lost';
            local_errors[claimed_run.i] := 'the database lost its commit in a crash or failover';
        end if;
        if outcome in ('lost', 'interrupted') and claimed_run.on_crash = 'fail' then
            local_errors[claimed_run.i] := local_errors[claimed_run.i] || ', and on_crash is fail';
            outcome := 'failed_permanently';
        elsif outcome = 'lost' and claimed_run.takeovers >= 2 then
            local_errors[claimed_run.i] := local_errors[claimed_run.i] || '; that was its third takeover';
            outcome := 'failed_permanently';
        end if;
        if claimed_run.is_final or outcome = 'failed_permanently'
            or (outcome = 'failed' and claimed_run.failures >= coalesce(claimed_run.retries, 0)) then
            local_outcomes[claimed_run.i] := 'failed_permanently';
            has_permanent_failure := true;
            continue;
        end if;

        retry_at := case when outcome = 'failed'
            then clock_timestamp() + _compute_retry_delay(claimed_run.failures) end;
        if _needs_new_attempt(outcome) then
            insert into _attempt (run, attempt, node, started, ended, error)
            values (claimed_run.id, claimed_run.attempt, claimed_run.node,
                    case when claimed_run.continued then claimed_run.started
                        else coalesce(start_times[claimed_run.i], claimed_run.started) end,
                    coalesce(end_times[claimed_run.i], clock_timestamp()), local_errors[claimed_run.i]);
            delete from _output
            where run = claimed_run.id and (kind = 'item' or chunk > coalesce(claimed_run.kept_output, 0));
        end if;
        perform _requeue_claimed_run(claimed_run.id, outcome, retry_at, claimed_run.slots,
            local_results[claimed_run.i]);
        perform _notify_run_waiting(claimed_run.rank, claimed_run.lane, claimed_run.id, retry_at);
        requeued_ids := requeued_ids || claimed_run.id;
    end loop;

    if has_permanent_failure then
        archived_ids := archived_ids || _archive_runs(ids, fences, local_outcomes, local_errors, start_times,
            end_times, local_results, row_counts, warning_counts, exactly_once_flags);
    end if;
end
$$;

-- Cancels `run_ids`, which the caller has locked. A waiting run is archived immediately. A running run is flagged, so
-- that it cannot commit, and keeps its slot until its node has stopped it. A parent is archived with its last child.
create or replace function _cancel_runs(run_ids bigint[], reason text) returns integer language plpgsql as $$
declare
    waiting_ids bigint[];
    child_lane_ids bigint[];
    flagged_count integer;
begin
    if cardinality(run_ids) = 0 then
        return 0;
    end if;
    with flagged as (
        update _queue set canceled = true
        where id = any (run_ids) and (node is not null or stage = 'parked') and not marked
        returning id, stage
    )
    select array_agg(-id) filter (where stage = 'parked'), count(*) into child_lane_ids, flagged_count from flagged;
    if flagged_count > 0 then
        update _lane set closed = true where id = any (child_lane_ids);
        perform _notify_nodes('stop');
    end if;

    waiting_ids := array(
        select id from _queue where id = any (run_ids) and node is null and stage <> 'parked' order by id
    );
    if cardinality(waiting_ids) > 0 then
        perform _archive_runs(waiting_ids, array_fill(0::bigint, array[cardinality(waiting_ids)]),
                       array_fill('canceled'::text, array[cardinality(waiting_ids)]),
                       array_fill(reason, array[cardinality(waiting_ids)]));
        -- A canceled run may have been blocking its lane.
        perform _notify_nodes('survey');
    end if;
    return flagged_count + cardinality(waiting_ids);
end
$$;

-- Stores log records and progress, except those of superseded attempts.
create or replace function _insert_logs(
    run_ids bigint[], fences bigint[], timestamps timestamptz[], levels text[], messages text[],
    percents double precision[]
) returns void language sql volatile
begin atomic
    with entry as materialized (
        select *
        from (
            select n.*, (select q.attempt from _queue q where q.id = n.run and q.fence = n.fence) as attempt
            from unnest(run_ids, fences, timestamps, levels, messages, percents) with ordinality
                n (run, fence, at, level, message, percent, position)
            offset 0
        ) n
        where attempt is not null
    ), logged as (
        insert into _log (run, at, attempt, level, message)
        select run, at, attempt, level::log_level, message from entry where level is not null
    )
    insert into _progress (run, percent, message)
    select distinct on (run) run, percent, message from entry where level is null order by run, position desc
    on conflict (run) do update
    set percent = coalesce(excluded.percent, _progress.percent), message = coalesce(excluded.message, _progress.message);
end;
