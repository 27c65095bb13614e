-- Public API: submitting runs.

create or replace function submit(
    job text, params jsonb default '{}', run_at timestamptz default null, key text default null,
    priority integer default null, description text default null, version text default null,
    entry text default null, run_as text default null, caller _caller default _me()
) returns bigint language plpgsql security definer
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
#variable_conflict use_variable
declare
    caller_role text := _get_caller_role(caller);
    job_row job := _find_job(caller_role, job);
    pinned_text_id bigint;
begin
    if version is not null then
        if not _acts_for(caller_role, job_row.owner) then
            raise insufficient_privilege using message = 'only a job''s owner may run an earlier text';
        end if;
        select t.id into pinned_text_id from _text t
        where (t.name, t.owner, t.version, t.type) = (coalesce(job_row.resource, job_row.name), job_row.owner,
            btrim(version), job_row.type);
        if not found then
            raise undefined_object using
                message = format('job "%s" has no text of version "%s"', job_row.name, version),
                hint = 'The column "version" of pgjobd.run shows the versions that have run.';
        end if;
    end if;
    if entry is not null and not _acts_for(caller_role, job_row.owner) then
        raise insufficient_privilege using message = 'only a job''s owner may choose its entry';
    end if;
    if run_as <> job_row.owner then
        perform _resolve_run_as(caller_role, run_as);
        -- Pin the text now, so that the job's owner cannot replace the text that will run with the privileges of
        -- `run_as`.
        pinned_text_id := coalesce(pinned_text_id, (select r.text_id from _job r where r.id = job_row.id));
        if pinned_text_id is null then
            raise object_not_in_prerequisite_state using
                message = format('job "%s" has no text yet, so run_as cannot pin one', job_row.name);
        end if;
    end if;
    return _enqueue_run(job_row, caller_role, params, 'submit', run_at, key, priority, description, pinned_text_id,
        entry, run_as);
end
$$;

-- Returns the ids in the order of `params`.
create or replace function submit_many(job text, params jsonb[], caller _caller default _me()) returns bigint[]
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
#variable_conflict use_variable
declare
    caller_role text := _get_caller_role(caller);
    job_row job := _find_job(caller_role, job);
    rank bigint := _compute_rank(job_row.priority, 'submit');
    created_at timestamptz := clock_timestamp();
    hides_job_params boolean := _hides_params(job_row, caller_role);
    run_ids bigint[];
begin
    with inserted as (
        insert into _queue (id, lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params)
        select run_id, job_row.id, rank, created_at, created_at, job_row.id, job_row.priority, job_row.name,
               job_row.owner, 'submit', caller_role, job_row.owner,
               _prepare_run_params(run_id, merged_params, visible_params)
        from (
            select nextval('_run_id') as run_id, _merge_params(job_row.params, p) as merged_params,
                   case when hides_job_params then _merge_params('{}', p) end as visible_params
            from unnest(params) p offset 0
        ) new_runs
        returning id
    )
    select coalesce(array_agg(id), '{}') into run_ids from inserted;
    if run_ids <> '{}' then
        perform _notify_run_ready(rank, job_row.id, run_ids[1]), _propagate_current_lineage(run_ids);
    end if;
    return run_ids;
end
$$;

-- The `type` 'typescript' stands for a script in that language.
create or replace function submit_text(
    type text, text text, params jsonb default '{}', entry text default null, run_as text default null,
    caller _caller default _me()
) returns bigint language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    caller_role text := _get_caller_role(caller);
    text_type text := lower(btrim($1));
    job_row job;
begin
    job_row.type := case text_type when 'typescript' then 'script' else text_type end;
    job_row.owner := _resolve_run_as(caller_role, run_as);
    if (job_row.type in ('sql', 'script') and $2 is not null) is not true then
        raise invalid_parameter_value using message = 'type must be sql, script or typescript, and text must not be null';
    end if;
    return _enqueue_run(job_row, caller_role, params, text_id => _store_text(job_row.owner, '', text_type, $2),
        entry => entry);
end
$$;
