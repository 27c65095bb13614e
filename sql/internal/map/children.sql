-- Map/reduce, checkpoints and output. A parent run has the stage 'parked' and no node until its child lane has no
-- pending run.

create or replace function _get_last_chunk(run_id bigint, chunk_kind text) returns integer language sql stable
return (select chunk from _output where run = run_id and kind = chunk_kind order by chunk desc limit 1);

-- Returns the new chunk's number. If `is_cache_output`, also stores the row count and a digest, for cheap change
-- detection.
create or replace function _insert_chunk(run bigint, kind text, rows jsonb, is_cache_output boolean) returns integer
language plpgsql as $$
declare
    chunk_number integer := coalesce(_get_last_chunk(run, kind), 0) + 1;
begin
    insert into _output (run, kind, chunk, rows, row_count, digest)
    values (run, kind, chunk_number, rows, case when is_cache_output then jsonb_array_length(rows) end,
            case when is_cache_output then sha256(jsonb_send(rows)) end);
    return chunk_number;
end
$$;

create or replace function _append_chunk(run bigint, attempt_fence bigint, kind text, rows jsonb) returns integer
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off as $$
begin
    return _insert_chunk(run, kind, rows, (_lock_fenced_run(run, attempt_fence)).vars is not null);
end
$$;

-- Saves a checkpoint and retains the output up to `last_chunk`, because a retry resumes from the checkpoint. The node
-- passes `last_chunk`, because a REPEATABLE READ transaction may not see that chunk. A checkpoint proves progress, so
-- it resets `takeovers`, and a long run does not fail because of infrequent takeovers.
create or replace function _save_checkpoint(
    run bigint, attempt_fence bigint, checkpoint_state jsonb, last_chunk integer
) returns void language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off as $$
begin
    perform _lock_fenced_run(run, attempt_fence);
    update _queue set checkpoint = checkpoint_state, kept_output = greatest(kept_output, last_chunk), takeovers = 0
    where id = run;
end
$$;

-- Parks `parent_run` until the `pending_count` children that the caller has enqueued have finished. Adds `head` to its
-- `map`: the number of the last output chunk that precedes the children's output.
create or replace function _park_parent(parent_run _queue, pending_count bigint) returns void language plpgsql as $$
declare
    head_chunk integer := coalesce(_get_last_chunk(parent_run.id, 'row'), 0);
begin
    update _queue
    set stage = 'parked', node = null, fence = 0, holds = true, continued = true, step = null, checkpoint = null,
        takeovers = 0, kept_output = head_chunk, map = parent_run.map || jsonb_build_object('head', head_chunk)
    where id = parent_run.id;
    insert into _lane (id, job_id, root, depth, slots, retries, fails, total, pending)
    select -parent_run.id, parent_run.job_id, coalesce(parent_lane.root, parent_run.id),
           coalesce(parent_lane.depth, 0) + 1, (parent_run.map ->> 'concurrency')::integer,
           (parent_run.map ->> 'retries')::integer, not (parent_run.map ->> 'continueOnError')::boolean,
           (parent_run.map ->> 'items')::bigint, pending_count
    from (select) single_row
    left join _lane parent_lane on parent_lane.id = parent_run.lane;
    if pending_count = 0 then
        perform _count_ended_children(parent_run.id, 0, null);
    else
        perform _notify_run_ready(_compute_rank(parent_run.priority, 'parent'), -parent_run.id, parent_run.id);
    end if;
end
$$;

-- Atomically creates a child run for each item that the attempt has appended, and parks the parent.
create or replace function _start_map(run_id bigint, attempt_fence bigint, options jsonb) returns void language plpgsql as $$
declare
    parent_run _queue := _lock_fenced_run(run_id, attempt_fence);
    call_time timestamptz := clock_timestamp();
    max_bytes bigint := (select max_params from _setting);
    item_count bigint := 0;
    inserted_count bigint;
    item_chunk jsonb;
begin
    if parent_run.map is not null then
        raise invalid_parameter_value using message = 'a run can map only once; let its children map instead';
    elsif (select depth from _lane where id = parent_run.lane) >= 8 then
        raise program_limit_exceeded using message = 'maps nest at most 8 deep';
    end if;
    for item_chunk in select rows from _output where run = run_id and kind = 'item' order by chunk loop
        if pg_column_size(item_chunk || '[]') > max_bytes then
            perform _check_size(format('item %s', item_count + n - 1), octet_length(item::text), 'params')
            from jsonb_array_elements(item_chunk) with ordinality i (item, n);
        end if;
        insert into _queue (lane, rank, created, scheduled, job_id, text_id, parent, item, priority, job, owner,
                            trigger, run_by, run_as, params)
        select -parent_run.id, _compute_rank(parent_run.priority, 'parent'), call_time, parent_run.scheduled,
               parent_run.job_id, parent_run.text_id, parent_run.id, item_count + n - 1,
               parent_run.priority, parent_run.job, parent_run.owner, 'parent', parent_run.run_by, parent_run.run_as,
               item
        from jsonb_array_elements(item_chunk) with ordinality i (item, n);
        get diagnostics inserted_count = row_count;
        item_count := item_count + inserted_count;
    end loop;
    delete from _output where run = run_id and kind = 'item';
    parent_run.map := options || jsonb_build_object('items', item_count);
    perform _park_parent(parent_run, item_count);
end
$$;

-- `is true` prevents the planner from scanning `_history_unsuccessful` once per parent.
create or replace function _list_unsuccessful_children(parent_id bigint) returns table (id bigint) language sql stable
begin atomic
    select h.id from _history h where h.parent = parent_id and (h.state <> 'succeeded') is true;
end;

-- The step 'children' of a restarted parent: requeues the unsuccessful children and parks the parent again.
create or replace function _restart_children(run_id bigint, attempt_fence bigint) returns void language plpgsql as $$
declare
    parent_run _queue := _lock_fenced_run(run_id, attempt_fence);
    child_ids bigint[] := array(select id from _list_unsuccessful_children(run_id));
begin
    delete from _output where run = run_id and kind = 'row' and chunk > (parent_run.map ->> 'head')::integer;
    perform _requeue_runs(child_ids, true);
    perform _park_parent(parent_run, cardinality(child_ids));
end
$$;

-- Subtracts `ended_count` from the child lane's `pending`. The first failure closes the lane, unless the map has
-- `continueOnError`. The last child makes the parent ready or archives it. The row lock on the lane ensures that this
-- happens once.
create or replace function _count_ended_children(parent_id bigint, ended_count bigint, failed_run_id bigint)
returns void language plpgsql as $$
declare
    child_lane _lane;
    parent_run _queue;
begin
    update _lane set pending = pending - ended_count where id = -parent_id returning * into child_lane;
    if failed_run_id is not null and child_lane.fails and not child_lane.closed then
        update _lane
        set closed = true, failure = (
            select format('item %s (%s, run %s) %s: %s', item, left(params::text, 200), id, state, error)
            from _history where id = failed_run_id
        )
        where id = child_lane.id
        returning * into child_lane;
        perform _notify_nodes('stop');
    end if;
    if child_lane.pending > 0 then
        return;
    end if;

    delete from _lane where id = child_lane.id;
    if child_lane.closed then
        perform _archive_runs(array[parent_id], array[0::bigint], array['failed_permanently'],
            array[child_lane.failure]);
        perform _notify_nodes('survey');
    else
        update _queue
        set stage = 'ready', step = case when map ->> 'onMapped' is null then 'reduce' else 'onMapped' end
        where id = parent_id
        returning * into parent_run;
        insert into _progress (run, percent) values (parent_id, 100) on conflict (run) do update set percent = 100;
        perform _notify_run_ready(parent_run.rank, parent_run.lane, parent_run.id);
    end if;
end
$$;

-- Cancels up to `max_count` children of a closed lane. Returns the number canceled.
create or replace function _cancel_children(lane_id bigint, max_count integer) returns integer language plpgsql as $$
begin
    return _cancel_runs(array(
        select id from _queue where parent = -lane_id and not canceled limit max_count for update skip locked
    ), 'its parent was canceled, or a sibling failed');
end
$$;

-- Returns a JSON array of the children's results, starting at `first_item` and ending once it exceeds about 1 MB. The
-- loop avoids detoasting large results that do not fit in the page.
create or replace function _get_child_results(parent_id bigint, first_item bigint) returns text language plpgsql stable as $$
declare
    result jsonb;
    page text[] := '{}';
    result_json text;
    byte_count bigint := 0;
begin
    for result in
        select case when h.state = 'succeeded' then h.result
                    else jsonb_build_object('success', false, 'message', h.error, 'item', h.params) end
        from _history h
        where h.parent = parent_id and h.item >= first_item
        order by h.item limit 5000
    loop
        result_json := coalesce(result::text, 'null');
        page := array_append(page, result_json);
        byte_count := byte_count + octet_length(result_json);
        exit when byte_count >= 1000000;
    end loop;
    return '[' || array_to_string(page, ',') || ']';
end
$$;
