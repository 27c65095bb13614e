-- `after`: starting a job when its upstream jobs have succeeded.
--
-- A job's row in `_dependency_state` is the lock for its rows in `_job_dependency`. A tick that waits for upstream jobs
-- has the stage 'deferred' and no due time.

-- The upstream jobs that each job still waits for. `_start_if_dependencies_met` clears `succeeded` for the runs that it
-- starts. Other starts are looked up here, so that a claim need not record them.
create or replace view _unmet_dependency as
select j.id as job_id, a.upstream
from job j,
lateral (
    select greatest(
        (select h.started from _history h
         where h.id = (select r.id from _get_last_run(j.id, j.name) r) and h.trigger not in ('upstream', 'schedule')),
        (select max(q.started) filter (where q.trigger not in ('upstream', 'schedule')) from (
            select q.started, q.trigger from _queue q
            where q.stage = 'ready' and q.rank = _compute_rank(j.priority, 'submit') and q.lane between j.id and j.id
            order by q.lane, q.id limit 100
        ) q),
        '-infinity') as started
    offset 0
) last_start,
lateral (select * from _job_dependency a where a.job_id = j.id offset 0) a
where a.succeeded is null or a.succeeded < last_start.started;

-- Locks the job's row in `_dependency_state`, and locks and returns that row's run if it has not started. The run lock
-- prevents a claim from starting the run before this transaction's changes are visible.
create or replace function _lock_dependency_state(dependent_job_id bigint) returns _queue language plpgsql as $$
declare
    pending_run_id bigint;
    queue_row _queue;
begin
    select run into pending_run_id from _dependency_state where job_id = dependent_job_id for update;
    select * into queue_row from _queue
    where id = pending_run_id and node is null and not continued and restarted is null for update;
    return queue_row;
end
$$;

-- Takes the locks of `_lock_dependency_state`, or returns false if another transaction holds one. With `may_wait` it
-- waits up to 50 ms, enough for a node's transaction. The first statement is a fast path without a subtransaction.
create or replace function _try_lock_dependency_state(dependent_job_id bigint, may_wait boolean) returns boolean
language plpgsql set lock_timeout = '1ms' as $$
begin
    perform from _dependency_state g
    where g.job_id = dependent_job_id
      and not exists (select from _queue q where q.id = g.run and q.node is null offset 0)
    for update skip locked;
    if found then
        return true;
    elsif may_wait then
        perform set_config('lock_timeout', '50ms', true);
    end if;
    begin
        perform _lock_dependency_state(dependent_job_id);
        return true;
    exception when lock_not_available then
        return false;
    end;
end
$$;

create or replace function _is_waiting_for_upstream(queue_row _queue) returns boolean language sql immutable
return (queue_row.stage = 'deferred' and queue_row.due is null) is true;

-- If all upstream jobs have succeeded, enqueues a run or makes the waiting tick ready. `pending_run` is the result of
-- `_lock_dependency_state`.
create or replace function _start_if_dependencies_met(dependent_job_id bigint, pending_run _queue) returns void
language plpgsql as $$
declare
    job_row job;
    new_run_id bigint;
    tick_midpoint timestamptz;
begin
    select * into job_row from job where id = dependent_job_id;
    -- A retry keeps the upstream results of its first attempt, so it cannot consume a later success.
    if pending_run.attempt > 1 then
        pending_run := null;
    end if;
    if pending_run.id is null or _is_waiting_for_upstream(pending_run) then
        if exists (select from _unmet_dependency where job_id = dependent_job_id) then
            return;
        elsif pending_run.id is not null then
            update _queue set stage = 'ready' where id = pending_run.id;
            -- A success that is nearer to the next tick than to this one counts for both ticks. Otherwise, after one
            -- failure, every tick would wait for the next round and might start with successes from two rounds.
            select g.tick + (s.next_tick - g.tick) / 2 into tick_midpoint
            from _dependency_state g, _schedule s
            where g.job_id = dependent_job_id and s.job_id = dependent_job_id and job_row.interval is not null
              and s.next_tick > g.tick;
        elsif job_row.interval is null and job_row.after <> '{}' then
            update _dependency_state set run = _enqueue_run(job_row, job_row.owner, '{}', 'upstream')
            where job_id = dependent_job_id returning run into new_run_id;
            if exists (select from _run_lineage) then
                perform _propagate_lineage(array(select run from _job_dependency where job_id = dependent_job_id),
                    array[new_run_id]);
            end if;
        else
            return;
        end if;
    end if;
    -- The run has not started, so it will read every success so far. Mark them as consumed.
    update _job_dependency set succeeded = null
    where job_id = dependent_job_id and succeeded <= coalesce(tick_midpoint, 'infinity');
    if pending_run.id is not null then
        perform _notify_run_waiting(pending_run.rank, pending_run.lane, pending_run.id, pending_run.due);
    end if;
end
$$;

-- Called when `tick` of the job `tick_schedule_id` has succeeded. Discards the dependent job's other upstream successes
-- that belong to an earlier round, which means that their job has a later tick nearer to `tick`. Otherwise, after one
-- failed round, every later run would combine results from two rounds. A job that ticks much more often, or not again
-- before the next tick of `tick_schedule_id`, shares no round with it.
create or replace function _discard_earlier_round(dependent_job_id bigint, tick_schedule_id bigint, tick timestamptz)
returns void language plpgsql as $$
begin
    update _job_dependency a set succeeded = null
    where a.job_id = dependent_job_id and a.succeeded is not null and a.scheduled < tick and exists (
        select from (select * from _schedule where job_id = a.schedule_id offset 0) upstream_schedule,
                    (select * from _schedule where job_id = tick_schedule_id offset 0) tick_schedule,
                    unnest(array[upstream_schedule.last_tick, upstream_schedule.next_tick]) later (tick_time)
        where later.tick_time > a.scheduled and later.tick_time - tick < tick - a.scheduled
          and later.tick_time < tick_schedule.next_tick
          and (upstream_schedule.next_tick - upstream_schedule.last_tick) * 4 > tick_schedule.next_tick - tick_schedule.last_tick
    );
end
$$;

-- Records the upstream successes in `run_ids` and in `_pending_success`. The caller has locked the job's dependency
-- state.
create or replace function _record_successes(dependent_job_id bigint, run_ids bigint[]) returns void
language plpgsql as $$
declare
    pending_run _queue := _lock_dependency_state(dependent_job_id);
    newest_success record;
begin
    with deferred as (
        delete from _pending_success where job_id = dependent_job_id returning run
    ), latest as (
        -- A run triggered by `after` inherits the newest tick among its own upstream results. A dataset may be
        -- unchanged for many ticks, so its success belongs to no round.
        select distinct on (h.job) h.id, h.job, coalesce(inherited.scheduled, h.scheduled) as scheduled,
               case when h.vars is null then coalesce(inherited.schedule_id, h.job_id) end as schedule_id,
               h.trigger = 'schedule' or inherited.scheduled is not null as is_tick
        from _history h
        left join lateral (
            select r.scheduled, r.schedule_id from _upstream_result r
            where h.trigger = 'upstream' and r.run = h.id and r.is_tick order by r.scheduled desc limit 1
        ) inherited on true
        where h.id = any (run_ids || array(select run from deferred)) and (h.state = 'succeeded') is true
        order by h.job, h.completed desc
    ), recorded as (
        update _job_dependency a
        set run = l.id, succeeded = clock_timestamp(), scheduled = l.scheduled, schedule_id = l.schedule_id, is_tick = l.is_tick
        from latest l
        where a.job_id = dependent_job_id and a.upstream = l.job
        returning a.scheduled, a.schedule_id, a.is_tick
    )
    select * into newest_success from recorded order by is_tick desc, scheduled desc limit 1;
    if found then
        if newest_success.is_tick then
            perform _discard_earlier_round(dependent_job_id, newest_success.schedule_id, newest_success.scheduled);
        end if;
        perform _start_if_dependencies_met(dependent_job_id, pending_run);
    end if;
end
$$;

-- Records the successes among the finished `run_ids`. Never blocks on a user's transaction, which would delay the
-- completion of the whole batch.
create or replace function _record_upstream_successes(run_ids bigint[]) returns void language plpgsql as $$
declare
    dependent record;
    may_wait boolean := true;
begin
    for dependent in
        select a.job_id, array_agg(s.run) as run_ids,
               exists (select from _pending_success p where p.job_id = a.job_id) as has_pending
        from (
            select job, owner, (array_agg(id order by completed desc))[1] as run from _history
            where id = any (run_ids) and parent is null and state = 'succeeded'
              and coalesce(refresh, 'updated') = 'updated'
            group by job, owner
        ) s, lateral (select * from _job_dependency a where (a.upstream, a.owner) = (s.job, s.owner) offset 0) a
        group by a.job_id
        order by a.job_id
    loop
        if _try_lock_dependency_state(dependent.job_id, may_wait and not dependent.has_pending) then
            perform _record_successes(dependent.job_id, dependent.run_ids);
        else
            may_wait := false;
            insert into _pending_success (job_id, run)
            select dependent.job_id, unnest(dependent.run_ids) on conflict do nothing;
            perform _notify_nodes('pipelines');
        end if;
    end loop;
end
$$;

create or replace function _record_pending_successes() returns void language plpgsql as $$
declare
    dependent_job_id bigint;
begin
    for dependent_job_id in select distinct job_id from _pending_success order by job_id loop
        if _try_lock_dependency_state(dependent_job_id, false) then
            perform _record_successes(dependent_job_id, '{}');
        end if;
    end loop;
end
$$;

-- Fires a tick of a job that has `after`. Reuses the run of an earlier tick that is still waiting for upstream jobs.
create or replace function _fire_dependent_tick(job_row job, due_at timestamptz) returns void language plpgsql as $$
declare
    pending_run _queue := _lock_dependency_state(job_row.id);
    new_run_id bigint;
begin
    if _is_waiting_for_upstream(pending_run) then
        perform _record_skipped_ticks(array[job_row.id], array[1::bigint], array[pending_run.scheduled],
            array[pending_run.scheduled], array[(
            select format('the next tick came before %s had succeeded',
                          string_agg('"' || upstream || '"', ', ' order by upstream))
            from _unmet_dependency where job_id = job_row.id
        )]);
        update _queue set scheduled = due_at where id = pending_run.id returning * into pending_run;
    elsif pending_run.id is not null then
        perform _record_skipped_ticks(array[job_row.id], array[1::bigint], array[due_at], array[due_at],
                      array['an earlier tick was still waiting to start']);
    else
        new_run_id := _enqueue_run(job_row, job_row.owner, '{}', 'schedule');
        update _queue set stage = 'deferred', scheduled = due_at where id = new_run_id returning * into pending_run;
        update _schedule set skip_run = null where job_id = job_row.id;
    end if;
    update _job_dependency set succeeded = null
    where job_id = job_row.id and succeeded < (select tick from _dependency_state where job_id = job_row.id);
    update _dependency_state set run = pending_run.id, tick = due_at where job_id = job_row.id;
    perform _start_if_dependencies_met(job_row.id, pending_run);
end
$$;

-- Synchronizes `_dependency_state` and `_job_dependency` with the job's `after`. A new dependency starts with the
-- upstream job's latest result, but is unmet.
create or replace function _sync_dependencies(job_row job) returns void language plpgsql as $$
declare
    pending_run _queue;
begin
    insert into _dependency_state (job_id) values (job_row.id) on conflict do nothing;
    pending_run := _lock_dependency_state(job_row.id);
    delete from _job_dependency where job_id = job_row.id and upstream <> all (job_row.after);
    insert into _job_dependency (job_id, upstream, owner, run)
    select job_row.id, n.name, job_row.owner, (
        select h.id from _history h
        where h.job between n.name and n.name and h.owner = job_row.owner and h.parent is null and h.state = 'succeeded'
        order by h.job desc, h.id desc limit 1
    )
    from unnest(job_row.after) n (name)
    on conflict do nothing;
    perform _start_if_dependencies_met(job_row.id, pending_run);
    delete from _dependency_state where job_id = job_row.id and job_row.after = '{}';
end
$$;

-- Synchronizes the dependencies of jobs that were written while triggers were disabled.
create or replace function _reload_dependencies() returns void language plpgsql as $$
begin
    delete from _job_dependency where job_id not in (select id from job);
    delete from _dependency_state where job_id not in (select id from job);
    perform _sync_dependencies(j::job) from (
        select j.* from job j
        left join (select job_id, array_agg(upstream collate "default") as names from _job_dependency group by job_id) a on a.job_id = j.id
        where not (j.after <@ coalesce(a.names, '{}') and j.after @> coalesce(a.names, '{}'))
        order by j.id for share of j skip locked
    ) j;
end
$$;

create or replace function _handle_after_change() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    if tg_op = 'TRUNCATE' then
        delete from _dependency_state where true;
        delete from _job_dependency where true;
        return null;
    elsif old.id is distinct from new.id then
        delete from _dependency_state where job_id = old.id;
        delete from _job_dependency where job_id = old.id;
    end if;
    if tg_op <> 'DELETE' then
        perform _sync_dependencies(new);
    end if;
    return null;
end
$$;

create or replace trigger after_inserted after insert on job
for each row when (new.after <> '{}') execute function _handle_after_change();

create or replace trigger after_updated after update on job
for each row when (old.after <> new.after
                   or (new.after <> '{}' and (old.id, old.interval) is distinct from (new.id, new.interval)))
execute function _handle_after_change();

create or replace trigger after_deleted after delete on job
for each row when (old.after <> '{}') execute function _handle_after_change();

create or replace trigger after_truncated after truncate on job
for each statement execute function _handle_after_change();

-- A run's wait reason, if it results from `after` or `sources`.
create or replace view _graph_wait_reason as
select q.id, case
    when q.stage = 'deferred' and q.due is null then (
        select string_agg('"' || u.upstream || '"', ', ' order by u.upstream) || ' to succeed'
        from _unmet_dependency u where u.job_id = q.job_id
    )
    when q.vars is null then null
    when q.due > q.scheduled and q.failures = 0 then 'a slower branch downstream to finish with its last rows'
    else (
        select format('run %s, the update before it', h.id)
        from _cache c, _queue h
        where c.id = q.lane and h.id = c.running_run and h.id <> q.id
    )
end as reason
from _queue q;
