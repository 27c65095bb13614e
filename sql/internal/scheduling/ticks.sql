-- Creating runs from schedule ticks. The nodes compute the tick times. These functions apply them only if the
-- `_schedule` row is unchanged since the node read it, so any number of nodes may call them concurrently.

-- Records skipped ticks, as one skipped run per consecutive sequence with the same reason. The caller has locked the
-- schedules.
create or replace function _record_skipped_ticks(
    job_ids bigint[], tick_counts bigint[], first_ticks timestamptz[], last_ticks timestamptz[], reasons text[]
) returns void language plpgsql as $$
declare
    skipped record;
begin
    for skipped in
        select d.*, (select x.skip_run from _schedule x where x.job_id = d.job_id) as skip_run_id
        from unnest(job_ids, tick_counts, first_ticks, last_ticks, reasons) d (job_id, ticks, first_tick, last_tick,
            reason)
    loop
        update _history
        set row_count = row_count + skipped.ticks, completed = clock_timestamp(),
            result = result || jsonb_build_object('ticks', row_count + skipped.ticks, 'last', skipped.last_tick)
        where id = (select h.id from _history h
            where h.id = skipped.skip_run_id and h.error = skipped.reason for update skip locked);
        continue when found;

        with inserted as (
            insert into _history (id, created, scheduled, completed, job_id, row_count, priority, attempt, warnings,
                                  state, job, owner, trigger, run_by, run_as, params, result, error)
            select nextval('_run_id'), clock_timestamp(), skipped.first_tick, clock_timestamp(), j.id, skipped.ticks,
                   j.priority, 0, 0, 'skipped', j.name, j.owner, 'schedule', j.owner, j.owner, '{}',
                   jsonb_build_object('ticks', skipped.ticks, 'first', skipped.first_tick, 'last', skipped.last_tick),
                   skipped.reason
            from job j
            where j.id = skipped.job_id
            returning id
        )
        update _schedule set skip_run = (select id from inserted) where job_id = skipped.job_id;
    end loop;
end
$$;

-- For each job, skips `missed_counts` ticks from `expected_ticks` to `last_missed`, enqueues the tick in `ticks` if it
-- is not null, and sets `next_tick` from `next_ticks`. `job_ids` must be sorted. Returns the number of schedules
-- advanced.
create or replace function _fire_ticks(
    job_ids bigint[], expected_ticks timestamptz[], missed_counts bigint[], last_missed timestamptz[],
    ticks timestamptz[], next_ticks timestamptz[], missed_reason text
) returns integer language plpgsql as $$
declare
    call_time timestamptz := clock_timestamp();
    locked_job_ids bigint[];
    remaining record;
begin
    if (select paused_until > call_time from _setting) then
        return 0;
    end if;
    locked_job_ids := array(
        select s.job_id
        from unnest(job_ids, expected_ticks, last_missed, ticks) d (job_id, expected_tick, last_missed, tick),
        lateral (
            select * from _schedule s where s.job_id = d.job_id and (s.next_tick = d.expected_tick) is true
            for update skip locked
        ) s
        where coalesce(d.tick, d.last_missed) <= call_time
          and (
              -- A tick that would block on a user's transaction is left for a later call, so that it delays no other
              -- tick.
              select j.enabled and (j.interval, j.timezone) = (s.interval, s.timezone) and case
                  when j.after <> '{}' then _try_lock_dependency_state(j.id, false)
                  when j.dataset then _try_lock_pipeline(j.owner)
                  else true end
              from job j where j.id = s.job_id
          )
    );

    if 0 < any (missed_counts) then
        perform _record_skipped_ticks(array_agg(id), array_agg(missed_counts[i]), array_agg(expected_ticks[i]),
                      array_agg(last_missed[i]), array_agg(missed_reason))
        from unnest(locked_job_ids) id, width_bucket(id, job_ids) i
        where missed_counts[i] > 0;
    end if;

    with due as materialized (
        select j.id as job_id, j.name, j.owner, j.params, j.callers, j.priority, _compute_rank(j.priority, 'schedule') as rank,
               ticks[i] as tick, w.waiting_run_ids, r.reason,
               case when ticks[i] is not null and r.reason is null and not j.ticks_in_graph
                   then nextval('_run_id') end as run_id
        from unnest(locked_job_ids) id, width_bucket(id, job_ids) i,
        lateral (select j.*, case j.catch_up when 'all' then 1000 else 1 end as max_waiting from _job j
            where j.id = id.id offset 0) j,
        lateral (
            select case when cardinality(s.ticks) < j.max_waiting then s.ticks else array(
                select q.id from _queue q where q.id = any (s.ticks) and q.node is null and not q.continued and q.restarted is null
            ) end as waiting_run_ids
            from _schedule s where s.job_id = id.id offset 0
        ) w,
        -- A connection shortage does not skip the tick: its run waits, as it would for a worker.
        lateral (select coalesce(case when not _is_connection_shortage(j.problem) then j.problem end, case
            when cardinality(w.waiting_run_ids) >= j.max_waiting then 'an earlier tick was still waiting to start'
        end) as reason offset 0) r
    ), queued as (
        insert into _queue (id, lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params)
        select run_id, job_id, rank, call_time, tick, job_id, priority, name, owner, 'schedule', owner, owner,
               case when callers <> '{}' and params <> '{}' then _store_hidden_params(run_id, params) else params end
        from due
        where run_id is not null
    ), advanced as (
        -- An upsert, because it finds each row by primary key regardless of the planner's estimate of the table size.
        insert into _schedule as s (job_id, "interval", timezone, next_tick, last_tick, ticks, skip_run)
        select job_id, '', '', next_ticks[i], coalesce(tick, last_missed[i]),
               array_remove(waiting_run_ids || run_id, null), run_id
        from due, width_bucket(job_id, job_ids) i
        on conflict (job_id) do update
        set next_tick = excluded.next_tick, last_tick = excluded.last_tick, ticks = excluded.ticks,
            skip_run = case when excluded.skip_run is null then s.skip_run end
    )
    select array_agg(job_id) filter (where reason is not null) as job_ids,
           array_agg(tick) filter (where reason is not null) as ticks,
           array_agg(reason) filter (where reason is not null) as reasons,
           array_agg(job_id) filter (where reason is null and run_id is null) as graph_jobs,
           array_agg(tick) filter (where reason is null and run_id is null) as graph_ticks,
           count(case when run_id is not null then _notify_run_ready(rank, job_id, run_id)::text end)
    into remaining
    from due
    where tick is not null;

    if remaining.job_ids is not null then
        perform _record_skipped_ticks(remaining.job_ids, array_fill(1::bigint, array[cardinality(remaining.job_ids)]),
                      remaining.ticks, remaining.ticks, remaining.reasons);
    end if;
    if remaining.graph_jobs is not null then
        perform _fire_graph_ticks(remaining.graph_jobs, remaining.graph_ticks);
    end if;
    return cardinality(locked_job_ids);
end
$$;

-- Deletes `change_ids` from `_schedule_change` and stores each job's next tick, unless the job has changed again.
-- `missed_counts` ticks of the old schedule, from `expected_ticks` to `last_missed`, were due before the change.
create or replace function _apply_schedule_changes(
    change_ids bigint[], job_ids bigint[], intervals text[], timezones text[], enabled_flags boolean[],
    next_ticks timestamptz[], problems text[], expected_ticks timestamptz[], missed_counts bigint[],
    last_missed timestamptz[]
) returns void language plpgsql as $$
declare
    deleted_count bigint;
begin
    with deleted as (delete from _schedule_change where id = any (change_ids) returning id)
    select count(*) into deleted_count from deleted;
    if deleted_count < cardinality(change_ids) then
        raise serialization_failure using message = 'another node has already applied some of change_ids';
    end if;

    if 0 < any (missed_counts) then
        perform _record_skipped_ticks(array_agg(d.job_id), array_agg(d.missed_count), array_agg(d.expected_tick),
                      array_agg(d.last_missed),
                      array_agg('the job was disabled or rescheduled before they could run'::text))
        from unnest(job_ids, expected_ticks, missed_counts, last_missed) d (job_id, expected_tick, missed_count,
            last_missed),
        lateral (select from _schedule s
            where s.job_id = d.job_id and (s.next_tick = d.expected_tick) is true for update) s
        where d.missed_count > 0;
    end if;

    insert into _schedule as s (job_id, "interval", timezone, next_tick, problem)
    select d.job_id, d.schedule, d.timezone, d.next_tick, d.problem
    from unnest(job_ids, intervals, timezones, enabled_flags, next_ticks, problems)
        d (job_id, schedule, timezone, enabled, next_tick, problem)
    where (select (j.interval, j.timezone, j.enabled) = (d.schedule, d.timezone, d.enabled) from job j where j.id = d.job_id)
    on conflict (job_id) do update
    set "interval" = excluded.interval, timezone = excluded.timezone, problem = excluded.problem, skip_run = null,
        -- A tick that has fired since the node read the row must not fire again. A `last_tick` in the future predates a
        -- backward clock step and is ignored.
        next_tick = case when s.last_tick between excluded.next_tick and now() + interval '1 minute' then s.next_tick
                         else excluded.next_tick end;

    delete from _schedule
    where job_id = any (array(select id from unnest(job_ids, intervals) d (id, schedule) where schedule is null))
      and (select j.interval from job j where j.id = job_id) is null;
    delete from _lane l
    where id = any (array(select id from unnest(job_ids, enabled_flags) d (id, enabled) where enabled is null))
      and not exists (select from _removed_job r where r.id = l.id) and not exists (select from job j where j.id = l.id);
    perform _notify_nodes('ticks');
end
$$;

-- Adds to `_schedule_change` every job whose schedule differs from the stored one, has a problem, or has a `last_tick`
-- in the future. This repairs the effects of disabled triggers and of a wrong clock, and changes no other job's next
-- tick.
create or replace function _reload_jobs() returns void language plpgsql
set enable_seqscan = on set enable_hashjoin = on as $$
begin
    perform _reload_texts(), _reload_dependencies();
    perform _create_job_lanes(array(select id from job j where not exists (select from _lane l where l.id = j.id)));
    insert into _schedule_change (job_id)
    select coalesce(j.id, s.job_id)
    from job j
    full join _schedule s on s.job_id = j.id
    where ((j.interval, case when j.interval is not null then j.timezone end) is distinct from (s.interval, s.timezone)
           or (j.interval is not null and j.enabled <> (s.next_tick is not null))
           or s.last_tick > now() + interval '1 minute')
      and not exists (select from _schedule_change c where c.job_id = coalesce(j.id, s.job_id));
end
$$;
