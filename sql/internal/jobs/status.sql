-- Helper functions of the view `job_status`.

-- Suggestions for the unresolved names in the caller's jobs, keyed by (kind, owner, name). Each search reads all of an
-- owner's names, so the result is limited to 20 entries.
create or replace function _build_name_suggestions() returns jsonb
language plpgsql stable set search_path = pgjobd, pg_temp set jit = off as $$
begin
    return (
        with known (kind, owner, name) as not materialized (
            select 'text', owner, name from textresource union all select 'job', owner, name from job
        )
        select jsonb_object_agg(missing::text, _suggest_name(missing.name, array(
            select k.name from known k
            where (k.kind, k.owner) = (missing.kind, missing.owner) and abs(length(k.name) - length(missing.name)) <= 3
        )))
        from (
            (select 'text' as kind, owner, coalesce(resource, name) as name from job
             union all
             select 'job', owner, on_failure from job where on_failure is not null)
            except select * from known
            order by 1, 2, 3 limit 20
        ) missing
    );
end
$$;

-- Describes which jobs in `after` have succeeded and which the next run still waits for. This is a function with a low
-- cost, so that it adds nothing to the planning time of `job_status`.
create or replace function _describe_dependency_status(dependent_job_id bigint, caller _caller) returns text
language plpgsql stable security definer cost 1 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    job_row job := (select x from job x where x.id = dependent_job_id and _acts_for(_get_caller_role(caller), x.owner));
    unmet_names text[] := array(select upstream from _unmet_dependency where job_id = job_row.id);
    -- Unless a tick is currently waiting, the next tick ignores successes that precede the last tick.
    min_success_time timestamptz := (
        select g.tick from _dependency_state g
        where g.job_id = job_row.id and job_row.interval is not null
          and not exists (select from _queue q where q.id = g.run and _is_waiting_for_upstream(q))
    );
begin
    return (
        select coalesce(string_agg(name, ', ' order by name) filter (where not is_met) || ' to succeed',
            'its next tick')
            || coalesce('; ' || string_agg(name, ', ' order by name) filter (where is_met)
                        || case count(*) filter (where is_met) when 1 then ' has' else ' have' end || ' succeeded', '')
        from (
            select '"' || upstream || '"', upstream <> all (unmet_names) and (succeeded < min_success_time) is not true
            from _job_dependency where job_id = job_row.id
        ) a (name, is_met)
        having count(*) > 0
    );
end
$$;
