-- Enqueuing runs. A run is a row of `_queue` until `_archive_runs` moves it to `_history`.
--
-- These columns of `_queue` keep their names from release 0.1.0, because a client's call of that release's `cancel`,
-- `update_run` or `restart` may continue after the migration:
--
--   marked       the commit marker: set in a SQL job's own transaction, so it is true exactly if the job has committed
--   holds        the run keeps its concurrency slot while no node has claimed it
--   continued    the attempt has completed a slice or a map step, and the next claim continues the same attempt
--   kept_output  the number of the last chunk in `_output` that a failed attempt does not discard

-- A lower rank starts first. A tick precedes other runs of the same priority.
create or replace function _compute_rank(priority integer, trigger text) returns bigint language sql immutable
return -2 * priority::bigint - (trigger = 'schedule')::integer;

create or replace function _get_stage(due timestamptz) returns _stage language sql immutable
return case when due is null then 'ready'::_stage else 'deferred'::_stage end;

-- The value of `_queue.due` for `run_at`: null if `run_at` is not in the future.
create or replace function _get_due_time(run_at timestamptz) returns timestamptz language plpgsql as $$
begin
    if not isfinite(run_at) then
        raise invalid_parameter_value using message = 'run_at must be a finite time';
    end if;
    return case when run_at > clock_timestamp() then run_at end;
end
$$;

-- Enqueues one run. For a one-off text, `job_row` has only an owner and a type.
create or replace function _enqueue_run(
    job_row job, acting_role text, params jsonb, trigger text default 'submit', run_at timestamptz default null,
    key text default null, priority integer default null, description text default null,
    text_id bigint default null, entry text default null, run_as text default null
) returns bigint language plpgsql as $$
#variable_conflict use_variable
declare
    run_id bigint := nextval('_run_id');
    existing_run_id bigint;
    visible_params jsonb;
    tenant text := '';
    lane bigint := coalesce(job_row.id, 0);
    rank bigint := _compute_rank(coalesce(priority, job_row.priority, 0), trigger);
    created_at timestamptz := clock_timestamp();
    due_at timestamptz;
begin
    if run_at is not null then
        due_at := _get_due_time(run_at);
    end if;
    if octet_length(key) > 1000 or octet_length(description) > 10000 then
        raise program_limit_exceeded using
            message = 'key may have at most 1000 bytes, and description at most 10000 bytes';
    elsif entry is not null and job_row.type <> 'script' then
        raise invalid_parameter_value using message = 'entry names a function of a script, and this is SQL';
    end if;
    if (acting_role <> job_row.owner and _hides_params(job_row, acting_role))
        or (trigger = 'schedule' and job_row.callers <> '{}' and job_row.params <> '{}') then
        visible_params := _merge_params('{}', params);
    end if;
    params := _merge_params(job_row.params, params);

    while key is not null loop
        if acting_role <> job_row.owner then
            tenant := case when _acts_for(acting_role, job_row.owner) then ''
                else coalesce(_default_owner(acting_role), acting_role) end;
        end if;
        insert into _key (job_id, key, tenant, run) values (job_row.id, key, tenant, run_id)
        on conflict do nothing;
        exit when found;
        select k.run into existing_run_id from _key k where (k.job_id, k.key, k.tenant) = (job_row.id, key, tenant);
        if found then
            return existing_run_id;
        end if;
    end loop;

    insert into _queue (id, lane, rank, created, scheduled, job_id, text_id, due, stage, priority, job, owner,
                        trigger, run_by, run_as, params, description, key, entry)
    values (run_id, lane, rank, created_at, coalesce(run_at, created_at), job_row.id, text_id, due_at,
            _get_stage(due_at), coalesce(priority, job_row.priority, 0), job_row.name, job_row.owner, trigger,
            acting_role, coalesce(run_as, job_row.owner), _prepare_run_params(run_id, params, visible_params),
            description, key, entry);
    if current_setting('pgjobd.run', true) <> '' then
        perform _propagate_current_lineage(array[run_id]);
    end if;
    perform _notify_run_waiting(rank, lane, run_id, due_at);
    return run_id;
end
$$;
