-- Caches, and the update runs that refresh them. A cache has a lane with one slot and the same id.
--
-- The version of a cache's rows is the id of the run that produced them. An update's *inputs* are the text, the params
-- and the version of each source. A cache stores three sets of inputs:
--
--   ready_inputs    the newest consistent inputs
--   pinned_inputs   the inputs of the running update
--   built_inputs    the inputs of the last successful update
--
-- `version_vector` has the cache's own version and that of every upstream cache from which its rows derive. Sources are
-- consistent if their version vectors agree on every common key, which is sufficient for a diamond dependency.
--
-- One lock per owner serializes changes to caches. Only the daemon takes it: a subscriber inserts rows and updates none.

create or replace function _lock_pipeline(owner_name text) returns void language plpgsql as $$
begin
    perform from _pipeline where owner = owner_name for no key update;
end
$$;

create or replace function _hash_json(vars jsonb) returns bytea language sql immutable
return sha256(jsonb_send(vars));

create or replace function _build_cache_inputs(text_id bigint, params jsonb, sources jsonb) returns jsonb language sql stable
return jsonb_build_object('text', text_id, 'params', encode(_hash_json(params), 'base64'), 'sources', sources);

create or replace function _is_queued(run bigint) returns boolean language plpgsql stable strict as $$
begin
    return exists (select from _queue where id = run and not canceled);
end
$$;

-- Enqueues an update for each cache in `cache_ids` that has `ready_inputs` and no waiting update. Returns the number
-- enqueued.
create or replace function _queue_updates(
    cache_ids bigint[], run_trigger text, due_at timestamptz default null, requesting_run_id bigint default null
) returns bigint language plpgsql as $$
declare
    call_time timestamptz := clock_timestamp();
    queued_count bigint;
    run_ids bigint[];
begin
    with due as (
        update _cache c set waiting_run = nextval('_run_id')
        where c.id = any (cache_ids) and c.ready_inputs is not null and _is_queued(c.waiting_run) is not true
        returning c.id, c.job_id, c.vars, c.waiting_run,
                  coalesce(run_trigger, case c.depth when 0 then 'submit' else 'upstream' end) as trigger
    ), inserted as (
        insert into _queue (id, lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by,
                            run_as, params, vars)
        select d.waiting_run, d.id, _compute_rank(j.priority, d.trigger), call_time, coalesce(due_at, call_time), j.id,
               j.priority, j.name, j.owner, d.trigger, j.owner, j.owner, j.params || d.vars, d.vars
        from due d, lateral (select * from job j where j.id = d.job_id offset 0) j
        returning rank, lane, id
    )
    select count(_notify_run_ready(rank, lane, id)::text), array_agg(id) into queued_count, run_ids from inserted;
    if requesting_run_id is not null then
        perform _propagate_lineage(array[requesting_run_id], run_ids);
    end if;
    return queued_count;
end
$$;

create or replace function _list_dependent_caches(cache_ids bigint[]) returns bigint[] language plpgsql stable as $$
begin
    return array(select cache from _cache_dependency where source = any (cache_ids));
end
$$;

-- Recomputes `ready_inputs` for `cache_ids`, sources first, and enqueues an update where they have changed. A cache
-- that needs no update still propagates its newer version vector, so that a join does not wait for an unchanged branch.
-- After 2,000 caches, the remainder is marked dirty for `_reconcile_caches`, so that a wide graph does not delay the
-- completion of other runs.
create or replace function _recompute_ready_inputs(cache_ids bigint[]) returns void language plpgsql as $$
declare
    remaining_count integer := 2000;
    current_level_ids bigint[];
    outdated_ids bigint[];
    advanced_ids bigint[];
    cache_row record;
begin
    while cache_ids <> '{}' and remaining_count > 0 loop
        select array_agg(id order by id) filter (where depth = min_depth),
               array_agg(id) filter (where depth > min_depth)
        into current_level_ids, cache_ids
        from (select id, depth, min(depth) over () as min_depth from _cache where id = any (cache_ids)) pending;
        cache_ids := cache_ids || current_level_ids[remaining_count + 1:];
        current_level_ids := current_level_ids[:remaining_count];
        remaining_count := remaining_count - cardinality(current_level_ids);
        outdated_ids := '{}';
        advanced_ids := '{}';

        for cache_row in
            select x.id, x.ready_inputs, x.built_inputs, x.version_vector, x.output,
                   b.merged_vector as ready_version_vector,
                   case when _is_queued(x.running_run) then x.pinned_inputs else x.built_inputs end as expected_inputs,
                   case when s.is_complete and b.is_inconsistent then b.shared_ids end as inconsistent_upstream_ids,
                   case when s.is_complete and not b.is_inconsistent
                       then _build_cache_inputs(j.text_id, j.params || x.vars, s.versions) end as inputs
            from _cache x,
            lateral (select j.text_id, j.params from _job j where j.id = x.job_id offset 0) j,
            lateral (
                select coalesce(jsonb_object_agg(w.name, s.output), '{}') as versions,
                       array_agg(s.version_vector) as source_vectors,
                       bool_and(s.output is not null) is not false as is_complete
                from _cache_dependency w, lateral (select * from _cache s where s.id = w.source offset 0) s
                where w.cache = x.id
            ) s,
            lateral (
                select coalesce(jsonb_object_agg(key, max_version), '{}') as merged_vector,
                       bool_or(min_version < max_version) is true as is_inconsistent,
                       array_agg(key::bigint) filter (where path_count > 1) as shared_ids
                from (
                    select key, min(value::bigint) as min_version, max(value::bigint) as max_version,
                           count(*) as path_count
                    from unnest(s.source_vectors) source_vector, jsonb_each(source_vector) group by key
                ) ancestors
            ) b
            where x.id = any (current_level_ids)
        loop
            if cache_row.inputs = cache_row.built_inputs and cache_row.version_vector <> cache_row.ready_version_vector
                || jsonb_build_object(cache_row.id, cache_row.output) then
                cache_row.version_vector := cache_row.ready_version_vector
                    || jsonb_build_object(cache_row.id, cache_row.output);
                advanced_ids := advanced_ids || cache_row.id;
            end if;
            if cache_row.inputs is not null and cache_row.inputs is distinct from cache_row.ready_inputs
                and cache_row.inputs is distinct from cache_row.expected_inputs then
                outdated_ids := outdated_ids || cache_row.id;
            end if;
            update _cache
            set ready_inputs = coalesce(cache_row.inputs, ready_inputs), version_vector = cache_row.version_vector,
                inconsistent_upstream_ids = cache_row.inconsistent_upstream_ids, is_dirty = false,
                ready_version_vector = case when cache_row.inputs is null then ready_version_vector
                    else cache_row.ready_version_vector end
            where id = cache_row.id;
        end loop;

        if outdated_ids <> '{}' then
            perform _queue_updates(outdated_ids, null);
        end if;
        if advanced_ids <> '{}' then
            cache_ids := cache_ids || _list_dependent_caches(advanced_ids);
        end if;
    end loop;
    if cache_ids <> '{}' then
        update _cache set is_dirty = true where id = any (cache_ids);
        perform _notify_nodes('pipelines');
    end if;
end
$$;

-- Whether a downstream join is waiting for a branch that is still processing rows of `feed` or of another shared
-- upstream cache. If the feed were updated again, the faster branch could stay ahead indefinitely. A branch that has
-- failed or cannot run is ignored.
create or replace function _is_ahead_of_join(feed _cache) returns boolean language plpgsql stable as $$
begin
    return exists (
        select from _cache join_cache, lateral (
            with recursive ancestors (id) as (
                select w.source from _cache_dependency w where w.cache = join_cache.id
                union
                select w.source
                from ancestors, lateral (select * from _cache_dependency w where w.cache = ancestors.id offset 0) w
            )
            select from ancestors, lateral (select * from _cache x where x.id = ancestors.id offset 0) x
            where x.depth > 0 and x.error is null
              and (select bool_or(q.stage <> 'deferred') from _queue q
                  where q.id = any (array[x.waiting_run, x.running_run]))
              and (select bool_or((x.version_vector -> s.id::text)::bigint <> s.output) from _cache s
                  where s.id = any (join_cache.inconsistent_upstream_ids))
              and (select j.enabled and j.problem is null from _job j where j.id = x.job_id)
        ) active_branch
        where join_cache.owner = feed.owner and join_cache.inconsistent_upstream_ids is not null
          and feed.id = any (join_cache.inconsistent_upstream_ids)
    );
end
$$;

create or replace function _archive_run(queue_row _queue, outcome text, reason text) returns void language plpgsql as $$
begin
    perform _archive_runs(array[queue_row.id], array[queue_row.fence], array[outcome], array[reason]);
end
$$;

-- Returns a claimed run that has not started to the queue, in `target_lane`.
create or replace function _unclaim_run(queue_row _queue, target_lane bigint, due_at timestamptz) returns void
language plpgsql as $$
begin
    update _queue
    set lane = target_lane, vars = queue_row.vars, params = queue_row.params, entry = null, text_id = null, node = null,
        fence = 0, started = null, due = due_at, stage = _get_stage(due_at)
    where id = queue_row.id;
    update _lane set holders = array_remove(holders, queue_row.id) where id = queue_row.lane and id <> target_lane;
    perform _notify_run_waiting(queue_row.rank, target_lane, queue_row.id, due_at);
end
$$;

-- A run in a dataset job's own lane is a request to update the job's caches. The run becomes the update of one cache,
-- and the other caches get new updates. The run's params only select caches, so they never affect shared rows. A caller
-- can read its run, so that run is assigned only to a cache that the caller subscribes to or whose vars it has all
-- specified.
create or replace function _assign_run_to_cache(queue_row _queue, job_row job) returns void language plpgsql as $$
declare
    selected_vars jsonb := (
        select jsonb_object_agg(key, value) from jsonb_each(queue_row.params)
        where value is distinct from job_row.params -> key
    );
    is_run_by_owner boolean := _acts_for(queue_row.run_by, queue_row.owner);
    cache_ids bigint[];
    cache_row _cache;
begin
    if queue_row.continued or queue_row.run_as <> queue_row.owner then
        perform _archive_run(queue_row, 'failed_permanently',
            'its job is a dataset, whose runs are updates of shared caches and run as its owner');
        return;
    elsif not is_run_by_owner then
        selected_vars := coalesce(selected_vars, '{}') || (
            select coalesce(jsonb_object_agg(name, _get_secured_value(queue_row.run_by, name)), '{}')
            from _secured_var);
    end if;
    cache_ids := array(
        select x.id from _cache x
        where x.job_id = job_row.id and not exists (select from jsonb_each(x.vars) where value <> selected_vars -> key)
    );
    select * into cache_row from _cache x
    where x.id = any (cache_ids) and x.ready_inputs is not null
      and (queue_row.trigger = 'submit' or _is_queued(x.waiting_run) is not true)
      and (is_run_by_owner or not exists (select from jsonb_each(x.vars)
          where value is distinct from (queue_row.params || selected_vars) -> key)
           or exists (select from _subscription s where s.cache = x.id and _acts_for(queue_row.run_by, s.role)))
    order by x.id limit 1;
    if not found then
        perform _archive_run(queue_row, 'skipped', case
            when _queue_updates(cache_ids, queue_row.trigger, queue_row.scheduled, queue_row.id) > 0
                then 'its caches belong to other subscribers, and separate updates were queued'
            when cache_ids = '{}' then 'nothing is subscribed to this dataset, or not with these vars'
            else 'each of its caches has an update waiting, or waits for its sources' end);
        return;
    end if;
    queue_row.vars := cache_row.vars;
    queue_row.params := _replace_params(queue_row, job_row, cache_row.vars);
    -- A caller may cancel or postpone its run, so only an owner's run is recorded as the cache's waiting update.
    update _cache set waiting_run = queue_row.id where id = cache_row.id and is_run_by_owner;
    perform _unclaim_run(queue_row, cache_row.id, null),
            _queue_updates(array_remove(cache_ids, cache_row.id), queue_row.trigger, queue_row.scheduled, queue_row.id);
end
$$;

-- A node calls this before it executes a run of a dataset job. Pins the update's inputs and returns its params. Returns
-- null if there is nothing to execute, in which case the run has been archived or requeued.
create or replace function _begin_update(run_id bigint, attempt_fence bigint) returns jsonb language plpgsql as $$
declare
    queue_row _queue;
    cache_row _cache;
    job_row job;
    inputs jsonb;
begin
    -- Any effect of this transaction is committed later, and that commit also flushes this one.
    set local synchronous_commit = off;
    select * into queue_row from _queue
    where id = run_id and fence = attempt_fence and node is not null and not canceled for update;
    if not found then
        return null;
    end if;
    perform _lock_pipeline(queue_row.owner);
    select * into job_row from job where id = queue_row.job_id;
    select * into cache_row from _cache where id = queue_row.lane;
    if job_row.id is null or (queue_row.vars is not null and cache_row.id is null) then
        perform _archive_run(queue_row, 'canceled', 'its cache was dropped');
        return null;
    elsif queue_row.vars is null then
        queue_row.params := coalesce(queue_row.params, _get_large_params(queue_row.id));
        perform _assign_run_to_cache(queue_row, job_row);
        return null;
    elsif cache_row.running_run = queue_row.id
        and (queue_row.continued or queue_row.checkpoint is not null or queue_row.map is not null) then
        return coalesce(queue_row.params, _get_large_params(queue_row.id));
    elsif cache_row.ready_inputs is null then
        perform _archive_run(queue_row, 'skipped', 'one of its sources has no rows yet');
        return null;
    elsif queue_row.text_id is distinct from (select text_id from _job where id = job_row.id) then
        perform _unclaim_run(queue_row, cache_row.id, null);
        return null;
    elsif cache_row.depth = 0 and _is_ahead_of_join(cache_row) then
        perform _unclaim_run(queue_row, cache_row.id,
                          clock_timestamp() + least(interval '5 ms' + (clock_timestamp() - queue_row.created) / 4,
                              interval '1 s'));
        return null;
    end if;

    inputs := _build_cache_inputs(queue_row.text_id, job_row.params || cache_row.vars,
        cache_row.ready_inputs -> 'sources');
    update _cache set running_run = queue_row.id, waiting_run = nullif(waiting_run, queue_row.id),
        pinned_inputs = inputs, pinned_version_vector = ready_version_vector
    where id = cache_row.id;
    -- A version is a run id, and the newest source version is the run that triggered this update.
    if queue_row.trigger = 'upstream' and exists (select from _run_lineage) then
        perform _propagate_lineage(array(select max(value::bigint) from jsonb_each(inputs -> 'sources')),
            array[queue_row.id]);
    end if;
    if cache_row.depth > 0 and inputs = cache_row.built_inputs then
        perform _archive_run(queue_row, 'succeeded', null);
        return null;
    elsif coalesce(queue_row.params, _get_large_params(queue_row.id)) <> job_row.params || cache_row.vars then
        update _queue set params = _replace_params(queue_row, job_row, cache_row.vars) where id = queue_row.id;
    end if;
    return job_row.params || cache_row.vars;
end
$$;

create or replace function _notify_subscriber(subscription bigint) returns void language sql volatile
return pg_notify('pgjobd_data', subscription::text);

-- Publishes the output of the cache updates among the finished `run_ids`. This runs in the transaction that archives
-- them, so a run's success, the cache's new rows and the downstream updates commit atomically.
create or replace function _publish_cache_updates(run_ids bigint[]) returns void language plpgsql as $$
declare
    finished_run record;
    cache_row _cache;
    new_output record;
    outcome text;
    refreshed_ids bigint[] := '{}';
    changed_ids bigint[] := '{}';
begin
    for finished_run in
        select id, owner, job_id, vars, state, error, completed from _history
        where id = any (run_ids) and vars is not null and started is not null
        order by owner, id
    loop
        perform _lock_pipeline(finished_run.owner);
        select * into cache_row from _cache where job_id = finished_run.job_id and key = _hash_json(finished_run.vars);
        select sha256(coalesce(string_agg(digest, '' order by chunk), '')) as digest, coalesce(sum(row_count), 0) as row_count
        into new_output from _output where run = finished_run.id and kind = 'row';

        outcome := case
            when finished_run.state <> 'succeeded' or cache_row.running_run is distinct from finished_run.id then null
            when cache_row.depth > 0 and cache_row.pinned_inputs = cache_row.built_inputs then 'sources_unchanged'
            when new_output.digest = cache_row.digest then 'unchanged'
            else 'updated' end;
        if outcome = 'updated' then
            insert into _obsolete_output select cache_row.output where cache_row.output is not null;
            select finished_run.id, new_output.digest, new_output.row_count, finished_run.completed
            into cache_row.output, cache_row.digest, cache_row.row_count, cache_row.changed;
            changed_ids := changed_ids || cache_row.id;
        elsif new_output.row_count > 0 then
            insert into _obsolete_output values (finished_run.id);
        end if;

        if outcome is not null then
            update _cache
            set output = cache_row.output, digest = cache_row.digest, row_count = cache_row.row_count,
                changed = cache_row.changed, updated = finished_run.completed,
                built_inputs = pinned_inputs,
                version_vector = pinned_version_vector || jsonb_build_object(id, cache_row.output), error = null,
                running_run = null, pinned_inputs = null, pinned_version_vector = null
            where id = cache_row.id;
            update _history set refresh = outcome, row_count = cache_row.row_count where id = finished_run.id;
            refreshed_ids := refreshed_ids || cache_row.id;
        else
            update _cache
            set error = case finished_run.state when 'failed' then finished_run.error
                else error end, running_run = nullif(running_run, finished_run.id),
                pinned_inputs = case when running_run <> finished_run.id then pinned_inputs end
            where id = cache_row.id;
        end if;
    end loop;

    if refreshed_ids <> '{}' then
        perform _notify_subscriber(id) from _subscription where cache = any (changed_ids);
        perform _recompute_ready_inputs(refreshed_ids || _list_dependent_caches(refreshed_ids));
    end if;
end
$$;

-- Called by `_archive_runs` for batches that contain a run of a job in a dependency graph.
create or replace function _propagate_completions(run_ids bigint[]) returns void language plpgsql as $$
begin
    perform _publish_cache_updates(run_ids);
    perform _record_upstream_successes(run_ids);
end
$$;

-- Called by `_fire_ticks` for ticks of datasets and of jobs with `after`. The lock order is that of
-- `_propagate_completions`.
create or replace function _fire_graph_ticks(job_ids bigint[], ticks timestamptz[]) returns void language plpgsql as $$
declare
    job_row job;
    tick timestamptz;
    cache_ids bigint[];
begin
    for job_row in
        select * from job x where x.id = any (job_ids) order by x.after <> '{}', case when x.after = '{}' then x.owner end, x.id
    loop
        tick := ticks[array_position(job_ids, job_row.id)];
        cache_ids := array(select id from _cache where job_id = job_row.id);
        if job_row.dataset and cache_ids = '{}' then
            continue;
        elsif job_row.after <> '{}' then
            perform _fire_dependent_tick(job_row, tick);
            continue;
        end if;
        perform _lock_pipeline(job_row.owner);
        if _queue_updates(cache_ids, 'schedule', tick) > 0 then
            update _schedule set skip_run = null where job_id = job_row.id and skip_run is not null;
        else
            perform _record_skipped_ticks(array[job_row.id], array[1::bigint], array[tick], array[tick],
                          array['each of its caches had an update waiting, or waited for its sources']);
        end if;
    end loop;
end
$$;
