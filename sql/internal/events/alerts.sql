-- Alerts: submitting a handler job for failed runs, job problems and overdue jobs.

-- Scheduled jobs that should have run at `due` and have not. The grace period is the schedule's period, clamped to
-- between 10 seconds and 1 minute, and starts no earlier than the end of the last pause.
create or replace view _overdue_job with (security_barrier) as
select j.id as job_id, late.due
from job j
join _schedule s on s.job_id = j.id,
_filter_by_owner(j.owner),
lateral (select (select g.run from _dependency_state g
    where j.after <> '{}' and g.job_id = j.id) as run offset 0) dependency_state,
lateral (select least(
    -- No node has fired the tick.
    s.next_tick,
    -- The tick's run has not started.
    (select min(q.scheduled) from _queue q
     where q.id = any (s.ticks || dependency_state.run
         || array(select c.waiting_run from _cache c where j.dataset and c.job_id = j.id))
       and (q.stage = 'ready' and q.trigger = 'schedule' and q.started is null and q.attempt = 1
            and q.restarted is null) is true),
    -- Ticks are being skipped because of a job problem or unmet `after` dependencies.
    case when s.skip_run is not null then (
        select h.scheduled from _history h
        where h.id = s.skip_run and ((select p.problem is not null from _job p where p.id = j.id)
                                     or (select q.stage = 'deferred' and q.due is null from _queue q
                                         where q.id = dependency_state.run))
    ) end
) as due offset 0) late
where j.enabled and (j.interval, j.timezone) = (s.interval, s.timezone) and late.due is not null
  and greatest(late.due, (select paused_until from _setting))
      < statement_timestamp() - greatest(interval '10 seconds', least(interval '1 minute', s.next_tick - s.last_tick));

-- This is a function so that `job_status` neither plans `_overdue_job` nor adds its cost to every row.
create or replace function _is_overdue(job bigint) returns boolean language plpgsql stable cost 1
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
    return exists (select from _overdue_job where job_id = job);
end
$$;

-- The `--on-failure` handler of the newest node that has one, preferring running nodes. A stopped node counts for one
-- hour, so that no alert is lost during a restart.
create or replace view _default_handler as
select on_failure as name from _node
where on_failure is not null and (stopped is null or stopped > statement_timestamp() - interval '1 hour')
order by stopped is null desc, id desc limit 1;

-- Reports a running node's default handler that names no job. The view calls only functions that every administrator
-- may execute.
create or replace view _default_handler_problem as
select format('--on-failure names no job of the daemon''s role, so its alerts will be lost: "%s"%s', d.name,
              _suggest_name(d.name, array(select j.name from job j where j.owner = daemon.role))) as problem
from _default_handler d, (select pg_get_userbyid(relowner)::text from pg_class where oid = '_schema'::regclass) daemon (role)
where exists (select from _node n where n.on_failure = d.name and n.stopped is null)
  and not exists (select from job j where (j.name, j.owner) = (d.name, daemon.role));

create or replace view _missing_handler as
select j.id as job_id, format('it runs, but its on_failure names no job of its owner: "%s"', j.on_failure) as problem
from job j
where j.on_failure is not null and not exists (select from job h where (h.name, h.owner) = (j.on_failure, j.owner) offset 0);

-- The ids of the handler jobs in the lineage of `cause_run_ids` or of the roots of their trees; null if there are none.
create or replace function _get_causing_handlers(cause_run_ids bigint[]) returns bigint[] language plpgsql stable as $$
begin
    return (
        select array_agg(distinct h.id) from _run_lineage a, unnest(a.handlers) h (id)
        where a.run = any (cause_run_ids || array(select l.root from _lane l
            where l.id = (select q.lane from _queue q where q.id = cause_run_ids[1])))
    );
end
$$;

-- Copies the handlers and the observer chain of `cause_run_ids` to the new `run_ids`.
create or replace function _propagate_lineage(cause_run_ids bigint[], run_ids bigint[]) returns void
language plpgsql as $$
declare
    causing_handlers bigint[] := coalesce(_get_causing_handlers(cause_run_ids), '{}');
    chain bigint[] := _get_observer_chain(cause_run_ids);
begin
    if causing_handlers <> '{}' or chain <> '{}' then
        insert into _run_lineage (run, handlers, observer_chain)
        select unnest(run_ids), causing_handlers, chain on conflict do nothing;
    end if;
end
$$;

-- Calls `_propagate_lineage` for runs that the current run has enqueued.
create or replace function _propagate_current_lineage(run_ids bigint[]) returns void language plpgsql as $$
begin
    if exists (select from _run_lineage) then
        perform _propagate_lineage(array[_get_current_run()], run_ids);
    end if;
end
$$;

-- Submits the job's `on_failure` handler if it has one and `use_job_handler` is true, and otherwise `default_handler`.
-- The job itself and the handlers in `causing_handlers`, which led to this alert, are excluded. The default handler
-- belongs to the daemon's role and typically forwards its params, so it does not receive a tenant's `message`.
create or replace function _submit_alert(
    job_row job, use_job_handler boolean, default_handler text, alert text, message text, details jsonb,
    causing_handlers bigint[] default null
) returns void language plpgsql as $$
declare
    handler job;
    alert_run_id bigint;
begin
    select * into handler from job h where use_job_handler and (h.name, h.owner) = (job_row.on_failure, job_row.owner)
        and h.id <> all (causing_handlers || job_row.id);
    if not found then
        select * into handler from job h where (h.name, h.owner) = (default_handler, _get_daemon_role())
            and h.id <> all (causing_handlers || job_row.id);
    end if;
    if handler.id is not null then
        alert_run_id := _submit_event(handler, details || jsonb_build_object(
            'alert', alert, 'job', job_row.name, 'owner', job_row.owner, 'at', clock_timestamp(),
            'message', case when handler.owner = job_row.owner then left(message, 2000) end
        ), format('alert: %s, %s', job_row.name, alert));
        insert into _run_lineage values (alert_run_id, causing_handlers || handler.id)
        on conflict (run) do update set handlers = excluded.handlers;
    end if;
end
$$;

-- Submits alerts for the failed root runs among the archived `run_ids`. The failure of an alert's own run goes only to
-- the default handler.
create or replace function _submit_failure_alerts(run_ids bigint[]) returns void language plpgsql as $$
declare
    default_handler text := (select name from _default_handler);
begin
    perform _submit_alert(j.j, (h.trigger = 'event' and starts_with(h.description, 'alert: ')) is not true,
                   default_handler, 'failed', h.error, jsonb_build_object('run', h.id, 'attempts', h.attempt),
                   (select a.handlers from _run_lineage a where a.run = h.id))
    from _history h, lateral (select j from job j where j.id = h.job_id offset 0) j
    where h.id = any (run_ids) and (h.state = 'failed' and h.parent is null) is true
      and coalesce((j.j).on_failure, default_handler) is not null;
end
$$;

-- The alert condition of each enabled job. A problem takes precedence over 'overdue', because it is the cause.
create or replace view _job_alert_condition as
select j.id as job_id, j.on_failure, case when p.problem is null then 'overdue' else 'problem' end as alert, p.problem, o.due
from job j,
lateral (select coalesce(
    (select s.problem from _schedule s where s.job_id = j.id),
    (select coalesce(x.listed_problem, case when x.type = 'script' then
                (select e.problem from _syntax_problem e where e.text_id = x.text_id)
            end) from _job x where x.id = j.id),
    (select m.problem from _missing_handler m where m.job_id = j.id)
) as problem offset 0) p,
lateral (select case when p.problem is null then (select o.due from _overdue_job o where o.job_id = j.id) end as due offset 0) o
where j.enabled and (p.problem is not null or o.due is not null);

-- Submits one alert for each condition that has lasted 3 seconds. The delay avoids alerts for a job whose text is about
-- to be inserted.
create or replace function _submit_problem_alerts() returns void language plpgsql as $$
declare
    call_time timestamptz := clock_timestamp();
    default_handler text := (select name from _default_handler);
    affected_job_ids bigint[];
    due_alert _alert_state;
begin
    if not pg_try_advisory_xact_lock('_alert_state'::regclass::oid::integer, 0) then
        return;
    end if;
    with conditions as materialized (
        select * from _job_alert_condition where default_handler is null and on_failure is not null
        union all
        select * from _job_alert_condition where default_handler is not null
    ), upserted as (
        insert into _alert_state as t (job_id, alert, problem, due, since)
        select job_id, alert, problem, due, call_time from conditions
        on conflict (job_id) do update
        set alert = excluded.alert, problem = excluded.problem, due = excluded.due, since = call_time, ended = null,
            is_sent = t.is_sent and t.problem is not distinct from excluded.problem
        where t.problem is distinct from excluded.problem or t.ended is not null
    )
    select array(select job_id from conditions) into affected_job_ids;

    -- If a job is overdue again within one minute, the earlier condition continues and no new alert is sent.
    update _alert_state set ended = call_time where ended is null and job_id not in (select unnest(affected_job_ids));
    delete from _alert_state
    where ended is not null and (alert = 'problem' or not is_sent or ended < call_time - interval '1 minute');

    for due_alert in update _alert_state set is_sent = true
        where not is_sent and since <= call_time - interval '3 seconds' returning * loop
        perform _submit_alert(j, true, default_handler, due_alert.alert,
            coalesce(due_alert.problem, format('it was due at %s', due_alert.due)),
                       jsonb_strip_nulls(jsonb_build_object('due', due_alert.due)))
        from job j where j.id = due_alert.job_id;
    end loop;
end
$$;
