-- Public API: creating, finding and listing jobs.

-- The jobs that the current user may submit.
create or replace view callable_job with (security_barrier) as
select j.name, j.owner, is_owner is not null as own
from job j left join _filter_by_owner(j.owner) on true
where is_owner or j.id in (select id from _callable);

-- The `type` 'typescript' stands for a script in that language.
create or replace function schedule(name text, schedule text, text text, type text default 'sql') returns uuid
language plpgsql set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
declare
    text_language text := case when lower(btrim($4)) = 'typescript' then 'typescript' end;
    job_type text := case when text_language is null then $4 else 'script' end;
    job_uuid uuid;
begin
    insert into textresource (name, type, language, value) values ($1, job_type, text_language, $3)
    on conflict (name, owner) do update
    set type = excluded.type, language = excluded.language, method = 'inline', value = excluded.value;
    insert into job (name, type, "interval") values ($1, job_type, $2)
    on conflict (name, owner) do update set type = excluded.type, "interval" = excluded.interval, resource = null
    returning uuid into job_uuid;
    return job_uuid;
end
$$;

-- Deletes a job and the text resource of the same name, unless another job uses that text resource.
create or replace function unschedule(name text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    found_job record := find_job($1);
    module_name text;
    dependent_names text;
begin
    -- Without this check, an administrator's repeated call would delete a tenant's job of the same name.
    if found_job.name = btrim($1)
        and (found_job.owner in (current_user, _default_owner(current_user))) is not true then
        raise undefined_object using
            message = format('you have no job "%s", but role "%s" has', found_job.name, found_job.owner),
            hint = format('To delete that job, pass %L as name.', found_job.owner || '/' || found_job.name);
    end if;
    select m.module into module_name from _module_job m
    where m.owner = found_job.owner
      and m.uuid = (select j.uuid from job j where (j.name, j.owner) = (found_job.name, found_job.owner));
    if found then
        raise object_not_in_prerequisite_state using
            message = format('job "%s" belongs to module "%s", whose next install would re-create it',
                found_job.name, module_name),
            hint = 'Disable the job (set enabled = false), or remove it from the module.';
    end if;
    delete from job j where (j.name, j.owner) = (found_job.name, found_job.owner);
    if not found then
        raise insufficient_privilege using message = 'only a job''s owner may delete it';
    end if;
    delete from textresource t
    where (t.name, t.owner) = (found_job.name, found_job.owner)
      and not exists (select from job j where (j.resource, j.owner) = (t.name, t.owner));
    select string_agg('"' || j.name || '"', ', ' order by j.name) into dependent_names
    from job j where j.owner = found_job.owner
      and (found_job.name = any (j.after) or found_job.name = any (j.sources));
    if dependent_names is not null then
        raise warning 'job "%" is still in the after or sources of %, which cannot run until you remove it',
            found_job.name, dependent_names;
    end if;
end
$$;

-- Two of pg_cron's signatures, defined only to raise an error with a hint. An untyped argument still resolves to the
-- overload that takes a name, because PostgreSQL prefers the type text.
create or replace function schedule(schedule text, command text) returns uuid
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    raise invalid_parameter_value using message = 'schedule takes a name, a schedule and a text',
        hint = $x$For example: schedule('nightly', 'cron:0 3 * * *', 'select 1')$x$;
end
$$;

create or replace function unschedule(job_id bigint) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    raise invalid_parameter_value using message = 'unschedule takes a job''s name, not a number',
        hint = 'The names are in pgjobd.job_status. Put the name in single quotes.';
end
$$;

create or replace view job_status with (security_barrier) as
select j.name, j.enabled, j.interval,
       case when j.enabled and (j.interval, j.timezone) = (s.interval, s.timezone) then s.next_tick end as next_run,
       h.at as last_run, h.state collate "C" as last_state, h.error as last_error, h.warnings as last_warnings,
       coalesce(
           s.problem,
           j.listed_problem || coalesce(case when j.missing_text is not null then
               (select _build_name_suggestions()) ->> ('text', j.owner, j.missing_text)::text
           end, ''),
           case when j.type = 'script' then (select x.problem from _syntax_problem x where x.text_id = j.text_id) end,
           (select reason from _pause),
           case when not exists (select from node where alive) then 'no daemon is running: start pgjobd serve' end,
           case when j.on_failure is not null then (
               select m.problem || coalesce((select _build_name_suggestions()) ->> ('job', j.owner, j.on_failure)::text, '')
               from _missing_handler m where m.job_id = j.id
           ) end
       ) as problem,
       j.owner, h.id as last_run_id,
       -- Skip `_is_overdue` for the majority of jobs, which have no tick that could be late.
       case when s.next_tick < statement_timestamp() or s.skip_run is not null or j.ticks_in_graph or cardinality(s.ticks) > 1
                 or (select true from _queue q where q.id = s.ticks[1])
            then _is_overdue(j.id) else false end as overdue,
       case when j.ticks_in_graph then _describe_dependency_status(j.id, _me()) end as waiting_for
from _job j
left join _schedule s on s.job_id = j.id
-- The aggregates have at most one input row. They let the planner remove this join from a query that does not use it.
left join lateral (
    select min(id) as id, min(state) as state, min(at) as at, min(error) as error, min(warnings) as warnings
    from (
        -- An index scan reads all of the job's entries on an index page, regardless of the LIMIT. The first branch
        -- therefore searches only the newest 1% of `_history`, which contains the last run of most jobs that have many
        -- runs.
        select r.* from (select (select max(id) - (max(id) - min(id)) / 100 from _history) offset 0) recent (id),
                        _get_last_run(j.id, j.name, recent.id) r
        union all
        select * from _get_last_run(j.id, j.name)
        union all
        select h.id, h.state, coalesce(h.started, h.completed), h.error, h.warnings
        from _history h where h.id = (select l.last_run from _lane l where l.id = j.id)
        limit 1
    ) latest
) h on true
-- The cast to integer lowers the planner's row estimate. Otherwise JIT compilation takes ten times as long as the
-- query.
where exists (select from _filter_by_owner(j.owner))::integer = 1;

-- Resolves the name `job` as `submit` does, and raises the same errors.
create or replace function find_job(job text, caller _caller default _me(), out name text, out owner text)
language plpgsql stable security definer set search_path = pgjobd, pg_temp as $$
begin
    select j.name, j.owner into name, owner from _find_job(_get_caller_role(caller), job) j;
end
$$;

-- Each text version that is current or that a retained run has used, including those read from files. A one-off text
-- has an empty name.
create or replace view text_version with (security_barrier) as
select t.name, t.owner, t.type, t.version, t.value as text,
       t.id is not distinct from (select r.text_id from _resource r where (r.name, r.owner) = (t.name, t.owner)) as current,
       case when t.is_typescript then 'typescript' when t.type = 'script' then 'javascript' end as language
from _text t
where exists (select from _filter_by_owner(t.owner));
