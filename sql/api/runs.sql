-- Public API: reading runs. Each view and function returns only the runs that are visible to the caller.

create or replace function can_access(run bigint) returns boolean language sql stable
return exists (select from _list_visible_runs() r where r.id = can_access.run);

create or replace view waiting with (security_barrier) as
select q.id, coalesce(
    case when q.stage = 'parked' then (
        select format('its children: %s of %s have ended', total - pending, total) from _lane where id = -q.id
    ) end,
    (select g.reason from _graph_wait_reason g where g.id = q.id),
    case when q.stage = 'deferred' and q.holds then (
        select 'a connection: ' || l.problem from _login_problem l where l.role = q.run_as and _is_connection_shortage(l.problem) limit 1
    ) end,
    case when q.due <= statement_timestamp() then _describe_row_lock(q.id, q.xmax) end,
    case when q.stage = 'deferred' then
        case when q.failures > 0 then
            format('its retry at %s, after: %s', q.due,
                   (select error from _attempt a where a.run = q.id order by a.attempt desc limit 1))
        else format('its time, %s', q.due) end
    end,
    (select reason from _pause),
    (select case
        when not r.enabled then 'its job to be enabled'
        when r.problem is not null then 'a fix to its job: ' || r.problem
        when q.id <> all (r.holders) and r.slots <= (
            select count(*) from _queue h where h.id = any (r.holders) and (h.node is not null or h.holds)
        ) then format('a place under the concurrency limit of %s', r.slots)
        when r.slots = 1 then coalesce(
            (select _describe_row_lock(n.id, n.xmax) from _queue n
             where n.id = (select l.locked_run from _lane l where l.id = q.lane) and n.stage = 'deferred'),
            (select _describe_row_lock(n.id, n.xmax) from _queue n
             where n.stage = 'ready' and n.rank = q.rank and n.lane between q.lane and q.lane
             order by n.lane, n.id limit 1)
        )
        when q.xmax <> 0 then _describe_row_lock(q.id, q.xmax)
     end from _lane_rule r where r.lane = q.lane),
    case when exists (select from node where alive) then 'a free worker' else 'a node: no daemon is running' end
) as reason
from _queue q
where q.node is null and exists (select from _list_visible_runs() r where r.id = q.id offset 0);

-- A function's output columns have the default collation, and an index supports only comparisons in the index's
-- collation.
create or replace view run as
select r.id, r.job collate "C" as job, r.state collate "C" as state,
       case when r.state = 'waiting' then _get_wait_reason(r.id) end as waiting_for,
       r.trigger, r.description, r.priority, coalesce(r.params, _get_large_params(r.id)) as params, r.result, r.error,
       r.warnings, r.row_count,
       case when r.state = 'succeeded' then 100 else coalesce(
           (select 100.0::float8 * (l.total - l.pending) / nullif(l.total, 0) from _lane l where l.id = -r.id),
           (select p.percent from _progress p where p.run = r.id)
       ) end as progress,
       (select p.message from _progress p where p.run = r.id) as progress_message,
       r.attempt, r.parent, r.key, r.created, r.scheduled, r.started, r.completed,
       round(date_part('epoch', r.completed - greatest(
           r.scheduled, r.restarted, case when r.trigger <> 'schedule' then r.created end
       )) * 1e6::float8) / 1000 as total_ms,
       round(date_part('epoch', r.completed - r.started) * 1e6::float8) / 1000 as run_ms,
       (select n.name from _node n where n.id = r.node) as node,
       r.run_by collate "C" as run_by, r.run_as, r.exactly_once,
       (select t.version from _text t where t.id = r.text_id) as version,
       r.owner, r.item, r.checkpoint, r.vars, r.refresh, r.restarted
from _list_visible_runs() r;

create or replace view run_log with (security_barrier) as
select l.run, l.at, l.level, l.message, l.attempt, l.id
from _log l
where (select _is_admin(current_user)) or exists (select from _list_visible_runs() r where r.id = l.run offset 0);

create or replace view run_event with (security_barrier) as
select r.id as run, e.at, e.state, e.attempt, (select n.name from _node n where n.id = e.node) as node, e.error
from _list_visible_runs() r, lateral (
    select r.created, 'waiting', 0, null::integer, null::text where r.state <> 'skipped'
    union all
    select r.restarted, 'waiting', 0, null, 'restarted' where r.restarted is not null
    union all
    select v.at, v.state, a.attempt, a.node, v.error
    from _attempt a, lateral (values (a.started, 'running', null), (a.ended, 'waiting', a.error)) v (at, state, error)
    where a.run = r.id
    union all
    select r.started, 'running', r.attempt, r.node, null where r.started is not null
    union all
    select r.completed, r.state, r.attempt, r.node, r.error where r.completed is not null
) e (at, state, attempt, node, error);

create or replace view job_metrics as
select job, owner,
       count(*) as runs,
       count(*) filter (where state = 'failed') as failures,
       max(completed) filter (where state = 'succeeded') as last_success,
       avg(run_ms) as mean_ms,
       percentile_cont(0.95) within group (order by run_ms) as p95_ms,
       sum(run_ms) as sum_ms
from run
where state in ('succeeded', 'failed') and parent is null
group by job, owner;

-- Rows that a parent emits before it maps precede the rows of its children; its other rows follow them. A tree returns
-- no rows until its root has succeeded, so that partial output is never mistaken for complete output.
create or replace function output(run bigint) returns setof jsonb language sql stable set jit = off
begin atomic
    select jsonb_array_elements(chunks.rows)
    from (
        select o.rows
        from _list_run_tree(output.run) t, lateral (select * from _visible_output o where o.run = t.id offset 0) o
        where t.state = 'succeeded' and (select h.state = 'succeeded' from _history h where h.id = output.run)
        order by case when o.chunk > t.head then t.path || null::bigint else t.path end, o.chunk
    ) chunks;
end;

-- Each term of `query` is a word or a "quoted phrase"; a leading minus excludes the term. Matching is case-insensitive.
-- Searches the tree of `run` if given, else the runs in `among` if given, else all runs.
create or replace function search(query text, run bigint default null, among bigint[] default null)
returns table (id bigint, job text, place text, at timestamptz, text text)
language plpgsql stable set search_path = pgjobd, pg_temp set plan_cache_mode = force_custom_plan as $$
#variable_conflict use_column
declare
    required_patterns text[];
    excluded_patterns text[];
    scope_run_ids bigint[] := among;
begin
    select coalesce(array_agg(pattern) filter (where m[1] <> '-'), '{}'),
           coalesce(array_agg(pattern) filter (where m[1] = '-'), '{}')
    into required_patterns, excluded_patterns
    from regexp_matches(query, E'([-+]?)(?:"([^"]+)"|([^\\s"]+))', 'g') m,
         concat('%', regexp_replace(coalesce(m[2], m[3]), E'([%_\\\\])', E'\\\\\\1', 'g'), '%') pattern;
    if required_patterns = '{}' then
        raise invalid_parameter_value using message = 'the query needs a term that must occur',
            hint = 'For example: timeout "order 17" -retry';
    end if;
    if $2 is not null then
        scope_run_ids := array(select t.id from _list_run_tree($2) t);
    end if;

    return query
    select r.id, r.job collate "default", f.field, f.at, f.content
    from _list_visible_runs() r, lateral (values
        ('params', r.created, coalesce(r.params, _get_large_params(r.id))::text),
        ('result', r.completed, r.result::text), ('error', r.completed, r.error)
    ) f (field, at, content)
    where (scope_run_ids is null or r.id = any (scope_run_ids)) and f.content ilike all (required_patterns)
      and not f.content ilike any (excluded_patterns)
    union all
    select l.run, (select r.job collate "default" from _list_visible_runs() r where r.id = l.run), 'log', l.at, l.message
    from run_log l
    where (scope_run_ids is null or l.run = any (scope_run_ids)) and l.message ilike all (required_patterns)
      and not l.message ilike any (excluded_patterns)
    order by 1 desc, 4;
end
$$;

-- Whether the caller may cancel, restart or clean up `run`. Null if the run is not visible to the caller.
create or replace function can_change(run bigint) returns boolean language sql stable
return (select _may_change(current_user, r.owner, r.run_by) from _list_visible_runs() r where r.id = can_change.run);

-- Returns search bounds for the caller's runs that were created between `since` and `until`, either of which may be
-- null. The ids lie between `first` and `last`. Unless `roles` is null, each run is owned or run by one of `roles`, or
-- belongs to one of `jobs`. Id order can deviate from creation order by a statement's duration or a clock step, so the
-- bounds have a margin of one hour.
create or replace function run_scope(
    since timestamptz default null, until timestamptz default null, caller _caller default _me(),
    out first bigint, out last bigint, out roles text[], out jobs text[]
) language plpgsql stable security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
begin
    first := coalesce(least((select min(id) from _queue), (select min(id) from _history)), 1);
    last := coalesce(greatest((select max(id) from _queue), (select max(id) from _history)), 0);
    if since is not null then
        first := greatest(first, _find_first_run_at(since - interval '1 hour'));
    end if;
    if until is not null then
        last := least(last, (select min(id) from _history where id >= (select _find_first_run_at(until + interval '1 hour'))));
    end if;
    last := greatest(last, first - 1);
    roles := case when not _is_admin(caller_role) then _list_member_roles(caller_role) end;
    jobs := array(
        select name from job j
        where callers <> '{}' and roles is not null and _may_submit(caller_role, j) and owner <> all (roles)
    );
end
$$;

-- A job's latest finished root runs that are in one of `states`, newest first. The query has the form of
-- `_get_last_run`, which forces a scan of `_history_job` regardless of the statistics. A join to the view `run` would
-- not.
create or replace function recent_runs(job text, owner text, states text[], most integer)
returns table (id bigint, state text, completed timestamptz, run_ms double precision) language sql stable
begin atomic
    select h.id, h.state, h.completed, date_part('epoch', h.completed - h.started) * 1000
    from _history h
    where h.job = any (array[recent_runs.job]) and h.parent is null
      and coalesce(h.owner = recent_runs.owner and h.state = any (states), false)
    order by h.job desc, h.id desc limit most;
end;
