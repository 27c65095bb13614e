-- Deleting and requeuing runs, and the permission checks of the functions in sql/api/control.sql.

create or replace function _delete_run_logs(run_ids bigint[]) returns void language plpgsql as $$
begin
    delete from _log where run = any (run_ids);
    delete from _attempt where run = any (run_ids);
    delete from _progress where run = any (run_ids);
end
$$;

-- Deletes finished runs and all their data. `_delete_pending_children` deletes their children later.
create or replace function _delete_runs(run_ids bigint[]) returns void language plpgsql as $$
declare
    deleted_run record;
begin
    for deleted_run in
        with deleted as (delete from _history where id = any (run_ids) returning id, job_id, key, map)
        select * from deleted where key is not null or map is not null
    loop
        delete from _key where (job_id, key) = (deleted_run.job_id, deleted_run.key) and run = deleted_run.id;
        insert into _pending_delete select deleted_run.id where deleted_run.map is not null on conflict do nothing;
    end loop;
    perform _delete_run_logs(run_ids);
    delete from _output where run = any (run_ids);
    delete from _params where run = any (run_ids);
    delete from _run_lineage where run = any (run_ids);
    delete from _pinned_script where run = any (run_ids);
    delete from _upstream_result where run = any (run_ids);
end
$$;

-- Deletes about `max_count` children of deleted runs. Returns whether more may remain.
create or replace function _delete_pending_children(max_count integer) returns boolean language plpgsql as $$
declare
    pending_delete _pending_delete;
    child_ids bigint[];
begin
    while max_count > 0 loop
        select * into pending_delete from _pending_delete order by parent desc limit 1 for update skip locked;
        if not found then
            return false;
        end if;
        child_ids := array(
            select id from _history where parent = pending_delete.parent and item >= pending_delete.item
            order by item limit max_count
        );
        perform _delete_runs(child_ids);
        if cardinality(child_ids) < max_count then
            delete from _pending_delete where parent = pending_delete.parent;
        else
            update _pending_delete set item = item + max_count where parent = pending_delete.parent;
        end if;
        max_count := max_count - cardinality(child_ids) - 1;
    end loop;
    return true;
end
$$;

create or replace function _raise_run_not_found(run bigint) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    raise undefined_object using message = format('there is no run %s', run);
end
$$;

-- One statement, so that a run that is moving between `_queue` and `_history` is found.
create or replace function _run_exists_for(acting_role text, run bigint) returns boolean language sql stable
return exists (select from _list_visible_runs() r where r.id = run and _may_change(acting_role, r.owner, r.run_by));

-- A run whose `run_as` is not the job's owner can be changed only by a role that acts for `run_as`.
create or replace function _check_run_as(acting_role text, owner text, run_as text) returns void
language plpgsql stable as $$
begin
    if run_as <> owner then
        perform _resolve_run_as(acting_role, run_as);
    end if;
end
$$;

-- Returns the job of a run that `acting_role` is repeating. For a one-off text, only `owner` is set.
create or replace function _get_job_to_repeat(
    acting_role text, run bigint, job_id bigint, owner text, run_as text, parent bigint
) returns job language plpgsql as $$
declare
    job_row job;
begin
    if parent is not null then
        raise wrong_object_type using message = format('run %s is a child of run %s', run, parent),
            hint = 'Use restart(parent, failed_only => true).';
    end if;
    perform _check_run_as(acting_role, owner, run_as);
    if job_id is null then
        job_row.owner := _resolve_run_as(acting_role, owner);
        return job_row;
    end if;
    select * into job_row from job x where x.id = job_id and _may_submit(acting_role, x);
    if not found then
        raise undefined_object using
            message = format('the job of run %s was deleted, or is no longer yours to submit', run);
    end if;
    return job_row;
end
$$;

-- Whether `acting_role` may run an earlier version of the job's text. A caller may do so only with its own privileges,
-- because the owner may have replaced that version deliberately.
create or replace function _may_pin_text(acting_role text, owner text, run_as text) returns boolean language sql stable
return run_as <> owner or _acts_for(acting_role, owner);

-- Moves finished runs back to `_queue`. With `keep_progress` they keep their text, checkpoint and map. A parent
-- requeues its unsuccessful children only when it is claimed, so that its lane's concurrency limit applies. A tick
-- keeps its `scheduled` time, from which the job may derive its input, and gets the rank of a submitted run.
create or replace function _requeue_runs(run_ids bigint[], keep_progress boolean) returns void language plpgsql as $$
begin
    perform _delete_run_logs(run_ids);
    delete from _output o
    where o.run = any (run_ids)
      and (not keep_progress or o.kind = 'item'
          or o.chunk > coalesce((select kept_output from _history where id = o.run), 0));
    delete from _pinned_script r
    where r.run = any (run_ids)
      and not (keep_progress and (select map is not null or checkpoint is not null from _history where id = r.run));
    with deleted as (delete from _history where id = any (run_ids) returning *)
    insert into _queue (id, lane, rank, created, scheduled, job_id, text_id, parent, item, priority, kept_output, job,
                        owner, trigger, run_by, run_as, params, description, key, entry, step, map, checkpoint, restarted)
    select id, coalesce(-parent, job_id, 0), _compute_rank(priority, 'submit'), created, least(scheduled, clock_timestamp()), job_id,
           case when (keep_progress and (map is not null or checkpoint is not null)) or parent is not null
               or job_id is null
                     or run_as <> owner then text_id end,
           parent, item, priority, case when keep_progress
               then kept_output end, job, owner, trigger, run_by, run_as, params,
           description, key, entry,
           case when not keep_progress or map is null then null
                when step is null then 'children'
                when (map -> 'continueOnError')::boolean
                    and exists (select from _list_unsuccessful_children(deleted.id)) then 'children'
                else step end,
           case when keep_progress then map end, case when keep_progress then checkpoint end, clock_timestamp()
    from deleted;
end
$$;
