-- Storage of run params. Large params are stored in `_params`, so that they are not copied when the run moves to
-- `_history`, and as text, because serializing them would dominate the cost of a short run. The run's `params` column
-- is then null, and readers use `coalesce(params, _get_large_params(id))`. Params that are partly hidden from a caller
-- are stored the same way.

-- A value that is not an object is returned unchanged, for `_check_params` to reject.
create or replace function _merge_params(defaults jsonb, overrides jsonb) returns jsonb language sql immutable
return case
    when jsonb_typeof(overrides) = 'object'
        then case when defaults <> '{}' then defaults || overrides else overrides end
    else coalesce(nullif(overrides, 'null'), defaults, '{}')
end;

-- Whether the job has params that must be hidden from `acting_role` in the runs that it submits.
create or replace function _hides_params(job_row job, acting_role text) returns boolean language plpgsql stable as $$
begin
    return (job_row.params <> '{}' and not _acts_for(acting_role, job_row.owner)) is true;
end
$$;

create or replace function _store_large_params(run bigint, params jsonb, visible_params jsonb) returns jsonb
language plpgsql as $$
declare
    params_text text := params;
begin
    perform _check_size('params', octet_length(params_text), 'params');
    insert into _params values (run, visible_params, params_text);
    return null;
end
$$;

-- Validates a new run's params, and returns the value for `_queue.params`.
create or replace function _prepare_run_params(run bigint, params jsonb, visible_params jsonb) returns jsonb
language sql volatile
return case when (visible_params is not null or pg_column_size(params) > 8192) and jsonb_typeof(params) = 'object'
            then _store_large_params(run, params, visible_params) else _check_params(params) end;

-- Stores the params of a tick that is visible to the job's callers, and returns null for `_queue.params`. Does not
-- validate them, because an error would abort the other ticks in the batch.
create or replace function _store_hidden_params(run bigint, params jsonb) returns jsonb language plpgsql as $$
begin
    insert into _params values (run, '{}', params);
    return null;
end
$$;

-- Like `_prepare_run_params`, for replacing the params of a queued run.
create or replace function _replace_params(queue_row _queue, job_row job, overrides jsonb) returns jsonb
language plpgsql as $$
begin
    delete from _params where run = queue_row.id;
    return _prepare_run_params(queue_row.id, _merge_params(job_row.params, overrides),
        case when _hides_params(job_row, queue_row.run_by) then overrides end);
end
$$;

create or replace view _visible_params with (security_barrier) as
select p.run, case when _acts_for(current_user, r.owner) then p.value when r.trigger = 'schedule' then '{}'
                   else coalesce(p.shown::text, p.value) end as value
from _params p, lateral (select r.owner, r.trigger from _list_visible_runs() r where r.id = p.run offset 0) r;

-- This is a function so that the planner does not add the subquery's cost to every row of `run`.
create or replace function _get_large_params(run_id bigint) returns jsonb
language plpgsql stable cost 1 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    return (select value::jsonb from _visible_params where run = run_id);
end
$$;
