-- Public API: canceling, updating, restarting, deleting and waiting for runs.

-- Returns whether the run was canceled by this call.
create or replace function cancel(run bigint, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
    queue_row _queue;
begin
    select * into queue_row from _queue
    where id = run and _may_change(caller_role, owner, run_by) and not marked and not canceled
    for update;
    if not found then
        return false;
    end if;
    perform _cancel_runs(array[run], 'canceled'),
            _audit_run(caller_role, 'cancel', run, queue_row.owner, queue_row.job);
    if queue_row.stage = 'parked' then
        perform _cancel_children(-run, 1000);
    end if;
    return true;
end
$$;

-- A null argument leaves its column unchanged. Returns false if the run is not waiting.
create or replace function update_run(
    run bigint, params jsonb default null, run_at timestamptz default null, priority integer default null,
    caller _caller default _me()
) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    caller_role text := _get_caller_role(caller);
    queue_row _queue;
begin
    select * into queue_row from _queue w
    where w.id = run and _may_change(caller_role, w.owner, w.run_by) and w.node is null and not w.continued
      and w.parent is null
    for update;
    if not found then
        return false;
    end if;
    perform _check_run_as(caller_role, queue_row.owner, queue_row.run_as);
    if params is not null then
        queue_row.params := _replace_params(queue_row, (select j from job j where j.id = queue_row.job_id),
            _check_params(params));
    end if;
    if run_at is not null then
        queue_row.scheduled := run_at;
        queue_row.due := _get_due_time(run_at);
    end if;
    queue_row.priority := coalesce(priority, queue_row.priority);
    queue_row.rank := _compute_rank(queue_row.priority, case when queue_row.restarted is null then queue_row.trigger
        else 'submit' end);
    update _queue w
    set params = queue_row.params, scheduled = queue_row.scheduled, due = queue_row.due, priority = queue_row.priority,
        rank = queue_row.rank, stage = case when run_at is null then queue_row.stage else _get_stage(queue_row.due) end
    where w.id = run;
    perform _notify_run_waiting(queue_row.rank, queue_row.lane, run, queue_row.due),
            _audit_run(caller_role, 'update', run, queue_row.owner, queue_row.job);
    return true;
end
$$;

-- Returns false if the run has not finished.
create or replace function restart(run bigint, failed_only boolean default false, caller _caller default _me())
returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
    history_row _history;
begin
    select * into history_row from _history where id = run and _may_change(caller_role, owner, run_by) for update;
    if not found then
        if not _run_exists_for(caller_role, run) then
            perform _raise_run_not_found(run);
        end if;
        return false;
    elsif history_row.vars is not null then
        raise wrong_object_type using message = format('run %s is an update of a cache', run), hint = 'Submit the job.';
    elsif history_row.state = 'skipped' then
        raise wrong_object_type using message = format('run %s is a record of skipped ticks', run), hint = 'Submit the job.';
    end if;
    perform _get_job_to_repeat(caller_role, run, history_row.job_id, history_row.owner, history_row.run_as,
        history_row.parent);
    if failed_only and (history_row.map is not null or history_row.checkpoint is not null)
        and not _may_pin_text(caller_role, history_row.owner, history_row.run_as)
        and (history_row.text_id is distinct from (select j.text_id from _job j where j.id = history_row.job_id)
            or exists (
            select from _pinned_script p
            where p.run = history_row.id and p.text_id is distinct from (select r.text_id from _resource r
                where (r.name, r.owner) = (p.name, history_row.owner))
        )) then
        raise insufficient_privilege using message = 'only a job''s owner may run an earlier text',
            hint = 'The text has changed since this run. Restart it without failed_only.';
    end if;

    if history_row.map is not null and failed_only is not true then
        perform _delete_runs(array(select t.id from _list_run_tree(run) t where t.id <> run));
    end if;
    perform _requeue_runs(array[run], failed_only is true),
            _audit_run(caller_role, 'restart', run, history_row.owner, history_row.job);
    perform _notify_run_ready(_compute_rank(history_row.priority, 'submit'), coalesce(history_row.job_id, 0), run);
    return true;
end
$$;

create or replace function run_as_new(run bigint, caller _caller default _me()) returns bigint
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
    original_run record;
    job_row job;
begin
    select * into original_run from (
        select job_id, owner, run_by, run_as, parent, params, priority, description, text_id, entry, scheduled, created
        from _queue where id = run
        union all
        select job_id, owner, run_by, run_as, parent, params, priority, description, text_id, entry, scheduled, created
        from _history where id = run
    ) found_run
    where _may_change(caller_role, owner, run_by);
    if not found then
        perform _raise_run_not_found(run);
    end if;
    job_row := _get_job_to_repeat(caller_role, run, original_run.job_id, original_run.owner,
        original_run.run_as, original_run.parent);
    -- For a caller, copy only the params that are visible to it. `_enqueue_run` merges the job's params again.
    original_run.params := coalesce(original_run.params,
        (select p.shown from _params p where p.run = $1 and not _acts_for(caller_role, original_run.owner)));
    if not _hides_params(job_row, caller_role) then
        job_row.params := '{}';
    end if;
    if not _may_pin_text(caller_role, original_run.owner, original_run.run_as) then
        original_run.text_id := null;
        original_run.entry := null;
    end if;
    -- If `scheduled` precedes `created`, the run is a tick or was submitted with a past `run_at`, so the new run keeps
    -- that time.
    return _enqueue_run(job_row, caller_role, coalesce(original_run.params, _get_large_params(run)),
        priority => original_run.priority, description => original_run.description,
                    text_id => original_run.text_id, entry => original_run.entry, run_as => original_run.run_as,
                    run_at => case when original_run.scheduled < original_run.created then original_run.scheduled end);
end
$$;

create or replace function cleanup(run bigint, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
    history_row _history;
begin
    select * into history_row from _history where id = run and _may_change(caller_role, owner, run_by) for update;
    if not found then
        return not _run_exists_for(caller_role, run);
    elsif history_row.parent is not null then
        raise wrong_object_type using message = format('run %s is a child of run %s', run, history_row.parent),
            hint = 'Clean up the root of the tree.';
    elsif _is_output_referenced(run) then
        raise wrong_object_type using message = format('the rows of run %s are in use by a cache', run),
            hint = 'The rows are deleted when the cache changes or is dropped.';
    end if;
    perform _delete_runs(array[run]), _audit_run(caller_role, 'cleanup', run, history_row.owner, history_row.job);
    if history_row.map is not null then
        perform _delete_pending_children(1000);
    end if;
    return true;
end
$$;

-- Returns the current state if `timeout` elapses first. A procedure that commits cannot have a SET clause, so names are
-- schema-qualified and operands have exactly the types of pg_catalog's operators.
create or replace procedure wait(
    run bigint, timeout interval default null, inout state text default null, inout result jsonb default null,
    inout error text default null
) language plpgsql as $$
declare
    start_time timestamptz := pg_catalog.clock_timestamp();
    elapsed interval;
    commit_error text;
begin
    loop
        select r.state, r.result, r.error into state, result, error from pgjobd.run r where r.id = wait.run;
        if not found then
            perform pgjobd._raise_run_not_found(run);
        end if;
        elapsed := pg_catalog.clock_timestamp() - start_time;
        exit when state not in ('waiting', 'running') or elapsed >= timeout;
        -- Detect an atomic context. Inside an exception block, COMMIT and ROLLBACK fail with two different messages in
        -- every locale. In a context where the procedure cannot commit at all, both fail with the same message.
        if commit_error is null then
            begin
                commit;
            exception when invalid_transaction_termination then
                commit_error := sqlerrm;
            end;
            begin
                rollback;
            exception when invalid_transaction_termination then
                if sqlerrm = commit_error then
                    raise invalid_transaction_termination using
                        message = 'pgjobd.wait cannot run inside a transaction block or a function',
                        hint = 'Commit first, since no node sees a run before that. Then send the CALL alone, with autocommit on.';
                end if;
            end;
        end if;
        perform pg_catalog.pg_sleep(least(0.001 + extract(epoch from elapsed) / 10.0, 0.05));
        commit;
    end loop;
end
$$;
