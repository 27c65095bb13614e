-- Helpers of the public run views: wait reasons, run trees, output, and awaited runs. They return only what is visible
-- to the caller.

-- A copy counts as paused before any node has paused it.
create or replace view _pause as
select 'paused' || coalesce(' (' || reason || ')', '')
       || case when isfinite(until) then ' until ' || until else ' until pgjobd.resume()' end as reason
from (
    select coalesce(copy_reason, pause_reason), case when copy_reason is null then paused_until else 'infinity' end
    from _setting, _get_copy_pause_reason() copy_reason
) pause (reason, until)
where until > clock_timestamp();

-- This is a function so that it is opaque to the planner. As a subquery of `run` it would be planned for every query,
-- its per-row cost would trigger JIT, and its volatile clock call would prevent index scans for ORDER BY with LIMIT.
create or replace function _get_wait_reason(run bigint) returns text
language plpgsql stable cost 1 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    return (select reason from waiting where id = run);
end
$$;

-- A run and its descendants. `path` sorts them in item order. `head` is null unless the run has mapped.
create or replace function _list_run_tree(root bigint) returns table (id bigint, state text, path bigint[], head integer)
language sql stable
begin atomic
    with recursive runs as not materialized (
        select q.id, q.parent, q.item, null::text collate "C" as state, q.map from _queue q
        union all
        select h.id, h.parent, h.item, h.state, h.map from _history h
    ), tree as (
        select r.id, r.state, '{}'::bigint[] as path, (r.map -> 'head')::integer as head from runs r where r.id = root
        union all
        select c.id, c.state, tree.path || c.item, (c.map -> 'head')::integer
        from tree, lateral (select * from runs c where c.parent = tree.id offset 0) c
        where tree.head is not null
    )
    select tree.id, tree.state, tree.path, tree.head from tree;
end;

create or replace view _visible_output with (security_barrier) as
select o.run, o.chunk, o.rows
from _output o
where o.kind = 'row' and exists (select from _list_visible_runs() r where r.id = o.run offset 0);

-- For a script that awaits `run_id`: the run's state as visible to `acting_role`, and a ready run that it depends on,
-- which may be `run_id` itself.
create or replace function _get_awaited_run(acting_role text, run_id bigint)
returns table (ended boolean, answer jsonb, rank bigint, lane bigint, id bigint) language plpgsql stable as $$
#variable_conflict use_column
begin
    select r.state not in ('waiting', 'running'), jsonb_build_object('state', r.state, 'result', r.result, 'error', r.error)
    into ended, answer
    from _list_visible_runs() r
    where r.id = run_id and (_is_admin(acting_role) or _may_see(
        _list_member_roles(acting_role),
        array(select j.id from job j where j.id = r.job_id and _may_submit(acting_role, j)),
        r.owner, r.run_by, r.trigger, r.job_id, r.vars, r.params));
    if not found then
        perform _raise_run_not_found(run_id);
    end if;
    with recursive descendants as (
        select q.id, q.rank, q.lane, q.stage, q.node from _queue q where q.id = run_id
        union all
        select c.* from descendants b, lateral (
            select q.id, q.rank, q.lane, q.stage, q.node from _queue q
            where b.stage = 'parked' and q.parent = b.id and q.node is null and q.stage <> 'deferred' limit 100
        ) c
    )
    -- In a lane with a concurrency limit, earlier runs must start first.
    select b.rank, b.lane, case when (select r.slots from _lane_rule r where r.lane = b.lane) is null then b.id else 0 end
    into rank, lane, id
    from descendants b where b.stage = 'ready' and b.node is null limit 1;
    return next;
end
$$;
