-- `upstream`: the results that a run reads from the jobs in its `after`. They are copied when the run first starts, so
-- they are the same in all its attempts, slices, children and restarts.

-- `_claim_runs` calls this for runs of jobs that have `after`. A run that was claimed earlier without starting gets the
-- current values.
create or replace function _pin_upstream_results(run_ids bigint[]) returns void language plpgsql as $$
begin
    delete from _upstream_result
    where run = any (array(
        select id from _queue where id = any (run_ids) and attempt = 1 and not continued and restarted is null
    ));
    insert into _upstream_result (run, upstream, result, scheduled, schedule_id, is_tick)
    select q.id, a.upstream, (select h.result from _history h where h.id = a.run), a.scheduled, a.schedule_id, a.is_tick
    from _queue q, lateral (select * from _job_dependency a where a.job_id = q.job_id offset 0) a
    where q.id = any (run_ids)
    on conflict do nothing;
end
$$;

create or replace function _get_upstream_result(run_id bigint, name text) returns jsonb language plpgsql stable as $$
declare
    queue_row _queue := (select x from _queue x where x.id = run_id);
    root_id bigint := coalesce((select l.root from _lane l where l.id = queue_row.lane), run_id);
    pinned_result jsonb;
    upstream_run bigint;
begin
    if not _acts_for(queue_row.run_as, queue_row.owner) then
        raise insufficient_privilege using message = 'a run with a caller''s rights cannot read the owner''s other runs';
    end if;
    select result into pinned_result from _upstream_result where run = root_id and upstream = btrim(name);
    if found then
        return pinned_result;
    end if;
    -- The name was added to `after` since the root was last claimed.
    select run into upstream_run from _job_dependency where job_id = queue_row.job_id and upstream = btrim(name);
    if not found then
        raise undefined_object using message = format('"%s" is not in this job''s after%s', name,
            _suggest_name(name, array(select upstream from _job_dependency where job_id = queue_row.job_id)));
    end if;
    return (select result from _history where id = upstream_run);
end
$$;

create or replace function _require_current_run(function_name text) returns bigint language plpgsql stable as $$
declare
    run_id bigint := _get_current_run();
begin
    if run_id is null then
        raise object_not_in_prerequisite_state using
            message = format('pgjobd.%s can be called only inside a job', function_name);
    end if;
    return run_id;
end
$$;
