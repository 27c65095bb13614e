-- Claiming ready runs for nodes.
--
-- The size of `_queue` changes between zero and millions of rows faster than its statistics do, so each query here has
-- only one possible plan on the daemon's internal connections, where sequential scans are disabled.
-- `lane between x and x` with `order by lane, id` makes the planner choose `_queue_ready` over the primary key, and
-- `(stage = 'ready') is true` does the opposite.
--
-- `enqueue.sql` defines the `_queue` column `holds`.

-- Each (rank, lane) group of ready runs whose lane is not blocked, with its lowest id. Takes one index probe per group.
create or replace function _list_ready_lanes() returns table (rank bigint, lane bigint, id bigint) language sql stable
begin atomic
    with recursive head as (
        (select q.rank, q.lane, q.id from _queue q where q.stage = 'ready' and q.node is null
         order by q.rank, q.lane, q.id limit 1)
        union all
        select next_head.* from head, lateral (
            select q.rank, q.lane, q.id from _queue q
            where q.stage = 'ready' and q.node is null and (q.rank, q.lane) > (head.rank, head.lane)
            order by q.rank, q.lane, q.id limit 1
        ) next_head
    )
    select head.rank, head.lane, head.id from head
    where (select r.enabled is false or r.problem is not null from _lane_rule r where r.lane = head.lane) is not true;
end;

-- Makes due deferred runs ready. Returns the seconds until the next deferred run is due, or null.
create or replace function _stage_due_runs() returns double precision language plpgsql as $$
declare
    call_time timestamptz := clock_timestamp();
    ready_group record;
    next_due timestamptz;
begin
    for ready_group in
        with due as (
            update _queue set stage = 'ready', due = null
            where ctid = any (array(
                select ctid from _queue where stage = 'deferred' and due <= call_time order by due limit 2000
                for update skip locked
            ))
            returning rank, lane, id
        )
        select rank, lane, min(id) as id from due group by rank, lane
    loop
        perform _notify_run_ready(ready_group.rank, ready_group.lane, ready_group.id);
    end loop;
    next_due := (select due from _queue where stage = 'deferred' order by due limit 1);
    if next_due <= call_time then
        update _lane l set locked_run = skipped.id
        from (
            select lane, min(id) as id
            from (select lane, id from _queue where stage = 'deferred' and due <= call_time order by due limit 2000) q
            group by lane
        ) skipped
        where l.ctid = (
            select x.ctid from _lane x where x.id = skipped.lane and x.locked_run is distinct from skipped.id
            for no key update skip locked
        );
    end if;
    return extract(epoch from next_due - clock_timestamp());
end
$$;

-- Cancels up to 2,000 ready runs of a lane whose job or cache has been deleted. Returns the number canceled.
create or replace function _cancel_orphaned_runs(claim_rank bigint, lane_id bigint) returns integer
language plpgsql as $$
begin
    return _cancel_runs(array(
        select q.id from _queue q
        where q.stage = 'ready' and q.rank = claim_rank and q.lane = lane_id and q.node is null
        limit 2000 for update skip locked
    ), 'its job was deleted');
end
$$;

-- Claims runs of `claim_rank` from each of the sorted `lanes`, starting at the ids in `min_ids`. Each of a lane's
-- `worker_counts` workers gets up to `batch_sizes` runs, or one run if the lane has a concurrency limit or
-- `on_crash = 'fail'`. Returns one row per lane, then one row whose arrays contain the claimed runs of all lanes.
--
--   status      'more' (the request was filled), 'empty', 'full' (no free slot), 'busy' (another transaction has
--               locked the lane, or the next run of a sequential lane), or 'stopped' (disabled, paused, or a problem)
--   holds_slot  whether the run held a concurrency slot before this claim
--   params      null if they are large or the run has a checkpoint; the node loads them just before it starts the run
--
-- Statement startup costs more than execution here, so each lane executes only the small statements that it needs, and
-- all lanes share the write statements. The claim commits asynchronously: if a crash loses it, the fence is lost too
-- and the run is waiting again. The claim commits synchronously for a lane with `on_crash = 'fail'`, whose runs must
-- not start twice.
create or replace function _claim_runs(
    claim_node integer, claim_fence bigint, claim_rank bigint, lanes bigint[], min_ids bigint[],
    worker_counts integer[], batch_sizes integer[]
) returns table (
    lane bigint, status text, has_concurrency_limit boolean, is_batching_disabled boolean, is_at_most_once boolean,
    job text, timeout double precision, database text, dataset boolean, claimed_at timestamptz, ids bigint[],
    run_lanes bigint[], holds_slot boolean[], attempts integer[], scheduled timestamptz[], text_ids bigint[], roles text[],
    as_owner boolean[], params text[], steps text[], functions text[]
) language plpgsql set enable_sort = off as $$
#variable_conflict use_variable
declare
    call_time timestamptz := clock_timestamp();
    worker_count integer;
    capacity integer;
    slots integer;
    current_text_id bigint;
    is_orphaned boolean;
    has_upstream_jobs boolean;
    first_id bigint;
    -- In a lane with a concurrency limit: the runs that hold a slot, and those of them that are ready to resume.
    slot_holder_ids bigint[];
    resumed_tids tid[];
    candidate_tids tid[];
    -- Accumulated over all lanes. `current_text_ids` is parallel to `lanes`, and `holder_lanes` to `holder_ids`.
    selected_tids tid[];
    current_text_ids bigint[];
    limited_lanes bigint[];
    lanes_with_upstream_jobs bigint[];
    holder_ids bigint[];
    holder_lanes bigint[];
begin
    -- One statement reads the lane settings and selects the runs, so that no run uses settings older than the run
    -- itself.
    for lane, worker_count, capacity, job, timeout, database, dataset, current_text_id, slots, has_concurrency_limit,
        is_batching_disabled, is_at_most_once, is_orphaned, has_upstream_jobs, first_id, slot_holder_ids, status,
        candidate_tids in
        select o.lane, o.worker_count, s.capacity, r.job, date_part('epoch', r.timeout), r.database, r.dataset is true,
               r.text_id, r.slots, r.slots is not null, (r.slots is not null or r.on_crash = 'fail') is true,
               r.on_crash = 'fail', r.orphaned is not false, r.has_upstream_jobs, o.min_id, s.slot_holder_ids,
               case when s.stopped then 'stopped' when s.slot_holder_ids is null then 'busy' end,
               -- In a limited lane, select one extra run to detect whether more are ready.
               case when not s.stopped and s.slot_holder_ids is not null then array(
                   select q.ctid from _queue q
                   where q.stage = 'ready' and q.rank = claim_rank and q.lane between o.lane and o.lane
                     and q.id >= o.min_id
                     and q.node is null and (not q.holds or q.id <> all (s.slot_holder_ids))
                   order by q.lane, q.id limit s.capacity + (r.slots is not null)::integer for update skip locked
               ) end
        from unnest(lanes, min_ids, worker_counts, batch_sizes) o (lane, min_id, worker_count, batch_size)
        left join lateral (select * from _lane_rule r where r.lane = o.lane offset 0) r on true,
        lateral (
            select case when r.slots is not null or r.on_crash = 'fail' then least(o.worker_count, r.slots)
                        else o.worker_count * o.batch_size end as capacity,
                   case when r.slots is null then '{}' else (
                       select l.holders from _lane l where l.id = o.lane and not l.closed for no key update skip locked
                   ) end as slot_holder_ids,
                   r.orphaned is not false or r.closed or r.enabled is false or r.problem is not null or (
                       -- The lock makes a takeover of this node wait for the claim's commit, so that the takeover sees
                       -- the claimed runs.
                       select x.paused_until <= call_time from _node n, _setting x
                       where n.id = claim_node and n.stopped is null for key share of n
                   ) is not true as stopped
            offset 0
        ) s
    loop
        resumed_tids := '{}';
        if is_orphaned then
            if _cancel_orphaned_runs(claim_rank, lane) > 0 then
                status := 'more';
            end if;
        elsif has_concurrency_limit and status is null then
            if slot_holder_ids <> '{}' then
                select coalesce(array_agg(q.id), '{}'), count(*) filter (where q.node is null and q.stage = 'ready')
                into slot_holder_ids, capacity
                from _queue q where q.id = any (slot_holder_ids) and (q.node is not null or q.holds);
                if capacity > 0 then
                    resumed_tids := array(
                        select q.ctid from _queue q
                        where q.id = any (slot_holder_ids) and (q.stage = 'ready') is true and q.node is null
                        limit worker_count for update skip locked);
                end if;
            end if;
            capacity := greatest(0,
                least(worker_count - cardinality(resumed_tids), slots - cardinality(slot_holder_ids)));
            -- SKIP LOCKED may have skipped the next run in order, here or in `_stage_due_runs`.
            if slots = 1 and capacity > 0 then
                status := (
                    select case when q.ctid is distinct from candidate_tids[1] or (
                        select b.stage = 'deferred' and b.due <= call_time and (b.rank, b.id) < (q.rank, q.id)
                        from _queue b
                        where b.id = (select l.locked_run from _lane l where l.id = lane)
                    ) then 'busy' end
                    from _queue q
                    where q.stage = 'ready' and q.rank = claim_rank and q.lane between lane and lane and q.id >= first_id
                      and q.node is null
                    order by q.lane, q.id limit 1
                );
            end if;
        end if;

        if status is null then
            status := case
                when cardinality(candidate_tids) < capacity + has_concurrency_limit::integer
                     and cardinality(resumed_tids) < worker_count then 'empty'
                when cardinality(slot_holder_ids) + capacity >= slots
                     and cardinality(resumed_tids) < worker_count then 'full'
                else 'more' end;
            candidate_tids := resumed_tids || candidate_tids[:capacity];
            if candidate_tids <> '{}' then
                selected_tids := selected_tids || candidate_tids;
                current_text_ids[width_bucket(lane, lanes)] := current_text_id;
                if has_concurrency_limit then
                    limited_lanes := limited_lanes || lane;
                    holder_ids := holder_ids || slot_holder_ids;
                    holder_lanes := holder_lanes || array_fill(lane, array[cardinality(slot_holder_ids)]);
                end if;
                if has_upstream_jobs then
                    lanes_with_upstream_jobs := lanes_with_upstream_jobs || lane;
                end if;
                if is_at_most_once then
                    set local synchronous_commit to default;
                end if;
            end if;
        end if;
        return next;
    end loop;

    if selected_tids is not null then
        with claimed as (
            update _queue q
            set node = claim_node, fence = claim_fence, started = coalesce(q.started, call_time),
                text_id = coalesce(q.text_id, current_text_ids[width_bucket(q.lane, lanes)])
            where q.ctid = any (selected_tids)
            returning q.id, q.lane, q.holds, q.attempt, q.scheduled, q.text_id, q.run_as, q.step,
                      q.run_as = q.owner as as_owner,
                      coalesce(q.map ->> q.step, case when q.step is null then q.entry end) as function,
                      case when q.checkpoint is null and pg_column_size(q.params) <= 2000
                                and pg_column_compression(q.params) is null then q.params::text end as params
        )
        select array_agg(c.id), array_agg(c.lane), array_agg(c.holds), array_agg(c.attempt), array_agg(c.scheduled),
               array_agg(c.text_id), array_agg(c.run_as), array_agg(c.as_owner), array_agg(c.params), array_agg(c.step),
               array_agg(c.function)
        into ids, run_lanes, holds_slot, attempts, scheduled, text_ids, roles, as_owner, params, steps, functions
        from claimed c;
        if lanes_with_upstream_jobs is not null then
            perform _pin_upstream_results(array(
                select c.id from unnest(ids, run_lanes) c (id, lane_id)
                where c.lane_id = any (lanes_with_upstream_jobs)
            ));
        end if;
        if limited_lanes is not null then
            update _lane l
            set holders = array(
                select distinct h.id from unnest(holder_ids || ids, holder_lanes || run_lanes) h (id, lane_id)
                where h.lane_id = l.id)
            where l.id = any (limited_lanes);
        end if;
    end if;
    claimed_at := clock_timestamp();
    return next;
end
$$;
