-- Jobs: column defaults, the triggers that react to changes, and the problems that block a job's runs.

create or replace function _check_params(params jsonb) returns jsonb language plpgsql stable as $$
declare
    byte_count bigint := octet_length(params::text);
begin
    if jsonb_typeof(params) <> 'object' then
        raise invalid_parameter_value using
            message = format('params must be a JSON object, not %s', jsonb_typeof(params)),
            hint = 'Wrap the value: {"value": ...}';
    elsif byte_count > 1024 then
        perform pgjobd._check_size('params', byte_count, 'params');
    end if;
    return params;
end
$$;

create or replace function _normalize_job() returns trigger
language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    caller_name text;
begin
    new.uuid := coalesce(new.uuid, gen_random_uuid());
    new.name := btrim(new.name);
    new.type := lower(btrim(new.type));
    if new.interval !~* E'^\\s*(every|cron\\s*:)' then
        raise check_violation using message = format(
            'job "%s": interval must start with every or cron:, so write %s', new.name, case
                when new.interval ~ E'^\\s*$' then 'null for a job that runs on demand'
                when new.interval ~* E'^\\s*(@\\w+|[\\d*]\\S*(\\s+\\S+){4,6})\\s*$' then quote_literal('cron:' || btrim(new.interval))
                when new.interval ~* E'^\\s*(hour|dai|week|month|year)ly\\s*$' then quote_literal('cron:@' || btrim(new.interval))
                when new.interval ~* E'^\\s*\\d+\\s*(sec|min|h(ou)?r|day)\\w*\\s*$' then quote_literal('every ' || btrim(new.interval))
                else $x$for example 'every 5 minutes' or 'cron:0 3 * * *'$x$
            end);
    end if;
    new.enabled := coalesce(new.enabled, true);
    new.resource := nullif(btrim(new.resource), '');
    new.timezone := coalesce(btrim(new.timezone), 'UTC');
    new.catch_up := coalesce(lower(btrim(new.catch_up)), 'once');
    if (new.params = old.params) is not true then
        new.params := _check_params(coalesce(nullif(new.params, 'null'), '{}'));
    end if;
    new.retries := coalesce(new.retries, 0);
    new.on_crash := coalesce(lower(btrim(new.on_crash)), 'retry');
    new.priority := coalesce(new.priority, 0);
    new.owner := _resolve_owner(current_user, new.owner);
    new.callers := coalesce(new.callers, '{}');
    if new.callers <> coalesce(old.callers, '{}') then
        -- Only a warning, because a job may be deployed before the roles in `callers` are created.
        foreach caller_name in array new.callers loop
            if not exists (select from pg_roles where rolname = caller_name) then
                raise warning 'job "%": its caller "%" is not a role%', new.name, caller_name,
                    _suggest_name(caller_name, array(select rolname::text from pg_roles));
            end if;
        end loop;
    end if;
    new.database := nullif(btrim(new.database), '');
    new.on_failure := nullif(btrim(new.on_failure), '');
    new.after := _normalize_names(new.after);
    new.dataset := coalesce(new.dataset, false);
    new.sources := _normalize_names(new.sources);
    new.vars := _normalize_names(new.vars);
    -- A new owner gets a new job id, so that no waiting run executes one role's text as another role.
    new.id := case when new.owner = old.owner then old.id else nextval('_lane_id') end;
    return new;
end
$$;

create or replace trigger defaults before insert or update on job
for each row execute function _normalize_job();

create or replace function _get_concurrency_limit(concurrency integer, schedule text) returns integer language sql immutable
return coalesce(concurrency, case when schedule is not null then 1 end);

-- The job's latest run that is visible to the caller, was not skipped and has an id of at least `min_id`. Retention
-- keeps this run. With `= ANY` instead of `=`, `job` stays in the ORDER BY, which then only `_history_job` can satisfy.
-- COALESCE hides the filter's selectivity: with many jobs, the planner would otherwise expect one row and sort all of
-- the job's runs.
create or replace function _get_last_run(job_id bigint, job_name text, min_id bigint default 0)
returns table (id bigint, state text, at timestamptz, error text, warnings integer) language sql stable
begin atomic
    select h.id, h.state, coalesce(h.started, h.completed), h.error, h.warnings from _history h
    where h.job = any (array[job_name]) and h.id >= min_id and h.parent is null
      and coalesce(h.job_id = _get_last_run.job_id and h.state <> 'skipped', false)
    order by h.job desc, h.id desc limit 1;
end;

create or replace function _create_job_lanes(job_ids bigint[]) returns void language sql volatile
begin atomic
    insert into _lane (id, job_id) select id, id from unnest(job_ids) id on conflict do nothing;
end;

create or replace function _cancel_runs_of_deleted_jobs(job_ids bigint[]) returns void language plpgsql as $$
begin
    if cardinality(job_ids) > 0 then
        insert into _schedule_change (job_id) select unnest(job_ids);
        -- The runs of a job in `_removed_job` are kept, except a tick that waits for `after`, because the job's row in
        -- `_dependency_state` has been deleted.
        perform _cancel_runs(array(
            select id from _queue q
            where lane in (select unnest(job_ids)) and node is null
              and (_is_waiting_for_upstream(q) or not exists (select from _removed_job r where r.id = q.lane))
            order by id for update
        ), 'its job was deleted');
    end if;
end
$$;

create or replace function _handle_job_statement() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    if tg_op = 'INSERT' then
        perform _create_job_lanes(array(select id from new_rows));
        delete from _removed_job where id in (select id from new_rows);
        insert into _schedule_change (job_id) select id from new_rows where "interval" is not null;
    elsif tg_op = 'DELETE' then
        perform _cancel_runs_of_deleted_jobs(array(select id from old_rows));
    else
        delete from _removed_job where true;
        perform _cancel_runs_of_deleted_jobs(array(select id from _lane where id = job_id));
    end if;
    perform _notify_nodes('changed');
    return null;
end
$$;

create or replace trigger inserted after insert on job referencing new table as new_rows
for each statement execute function _handle_job_statement();

create or replace trigger deleted after delete on job referencing old table as old_rows
for each statement execute function _handle_job_statement();

create or replace trigger truncated after truncate on job
for each statement execute function _handle_job_statement();

create or replace function _handle_job_update() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    if new.id <> old.id then
        perform _cancel_runs_of_deleted_jobs(array[old.id]), _create_job_lanes(array[new.id]);
    elsif new.name <> old.name then
        update _lane set last_run = coalesce((select r.id from _get_last_run(old.id, old.name) r), last_run) where id = new.id;
    end if;
    -- A run with a caller's privileges has a pinned text, whose names would refer to other objects in the new database.
    if new.database is distinct from old.database then
        perform _cancel_runs(array(
            select id from _queue where lane = new.id and run_as <> owner and not canceled order by id for update
        ), 'its job was moved to another database');
    end if;
    if _get_concurrency_limit(old.concurrency, old.interval) is null and _get_concurrency_limit(new.concurrency, new.interval) is not null then
        update _lane
        set holders = array(select q.id from _queue q where q.lane = new.id and (q.node is not null or q.continued))
        where id = new.id;
    end if;
    if (new.id, new.interval, new.timezone, new.enabled)
        is distinct from (old.id, old.interval, old.timezone, old.enabled) then
        insert into _schedule_change (job_id) values (new.id);
    end if;
    perform _notify_nodes('changed');
    return null;
end
$$;

create or replace trigger updated after update on job
for each row execute function _handle_job_update();

-- Each job with its current text and `problem`, the reason why none of its runs can start. `listed_problem` is the
-- variant for queries over many jobs: it detects cycles once for the whole graph instead of once per job.
create or replace view _job as
select j.id, j.name, j.owner, j.type, j.interval, j.timezone, j.enabled, j.catch_up, j.params, j.priority, j.timeout,
       j.retries, j.on_crash, j.database, _get_concurrency_limit(j.concurrency, j.interval) as slots, r.text_id,
       case when r.type is null then coalesce(j.resource, j.name) end as missing_text,
       coalesce(p.problem, case when p.in_graph then _get_graph_problem(j.id, true) end, (
           select 'its owner has been dropped or renamed' from _reused_role_name n where n.name = j.owner
       )) as problem,
       coalesce(p.problem, case when p.in_graph then
           _get_graph_problem(j.id, true, j.id = any ((select _find_cyclic_jobs())::bigint[]))
       end) as listed_problem,
       j.dataset, j.dataset or j.after <> '{}' as ticks_in_graph, j.on_failure, j.callers,
       j.after <> '{}' as has_upstream_jobs
from job j
left join lateral (
    select * from _resource r where (r.name, r.owner) = (coalesce(j.resource, j.name), j.owner) offset 0
) r on true,
lateral (
    select case
        when to_regrole(quote_ident(j.owner)) is null then
            format('its owner, role "%s", does not exist: give the job and its text another owner', j.owner)
        when not has_schema_privilege(j.owner, 'pgjobd', 'usage') then
            format('its owner has no access: call pgjobd.grant_access(%L)', j.owner)
        when r.type is null then
            format('its text is missing: insert a textresource named "%s"', coalesce(j.resource, j.name))
        when r.type <> j.type then
            format('its type is %s but that of its text resource is %s: make them the same', j.type, r.type)
        when r.text_id is null then
            coalesce(r.problem, 'its text has not been read yet: start a node with --modules')
        else coalesce(
            (select l.problem from _login_problem l where (l.role, l.database) = (j.owner, coalesce(j.database, ''))),
            case when exists (select from _looping_job) then (
                select format('its runs have triggered it 12 times in a row through changes of %s: correct its text, '
                              'or call pgjobd.observe again to continue', x.relation)
                from _looping_job x where x.job_id = j.id and x.text_id = r.text_id limit 1
            ) end
        )
    end as problem, j.dataset or j.after <> '{}' or j.sources <> '{}' as in_graph
) p;

-- The settings that apply to each lane's runs. OFFSET 0 keeps each lookup an index probe regardless of the statistics.
create or replace view _lane_rule as
select l.id as lane, l.holders, l.closed, j.name as job, j.enabled,
       coalesce(j.problem, case when removed.id is not null then
           format('a module change has removed it; unless it is back by %s, its runs are canceled', removed.expires)
       end) as problem,
       j.text_id, j.timeout, j.database,
       l.job_id is not null and j.id is null and removed.id is null as orphaned,
       case when l.id = l.job_id then coalesce(j.slots, removed.slots) else l.slots end as slots,
       coalesce(l.retries, j.retries, removed.retries, 0) as retries,
       coalesce(j.on_crash, removed.on_crash, 'retry') as on_crash,
       (l.id > 0 and (j.dataset or l.id <> l.job_id)) is true as dataset,
       (l.id > 0 and j.has_upstream_jobs) is true as has_upstream_jobs
from _lane l
left join lateral (select * from _job j where j.id = l.job_id offset 0) j on true
left join lateral (select * from _removed_job r where j.id is null and r.id = l.job_id offset 0) removed on true;
