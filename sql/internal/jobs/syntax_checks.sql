-- The results of the nodes' syntax checks. A syntax error is shown as a job's problem, but is not in `_job.problem`: runs
-- still start, and fail with that error, so their results do not depend on whether the check came first.

-- `results` is an array of {text_id, imports, error}. A text that another transaction has locked stays unchecked.
create or replace function _record_syntax_checks(results jsonb) returns void language plpgsql as $$
declare
    result record;
begin
    for result in select * from jsonb_to_recordset(results) r (text_id bigint, imports text[], error text) loop
        update _text set imports = result.imports
        where id = (select id from _text where id = result.text_id and imports is null for no key update skip locked);
        if found and result.error is not null then
            insert into _syntax_error values (result.text_id, result.error) on conflict do nothing;
        end if;
    end loop;
end
$$;

-- Maps the id of each of the caller's current texts to its own syntax error or that of a text that it imports, directly or
-- indirectly. The search starts at the errors, so its cost does not depend on the number of valid texts.
create or replace function _propagate_syntax_errors(caller _caller) returns jsonb
language plpgsql stable security definer cost 1 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
begin
    return (
        with recursive affected (text_id, owner, name, message) as (
            select t.id, t.owner, t.name, e.message
            from _syntax_error e, lateral (select * from _text t where t.id = e.text_id offset 0) t
            where t.id = (select r.text_id from _resource r where (r.name, r.owner) = (t.name, t.owner))
              and _acts_for(caller_role, t.owner)
            union
            select t.id, t.owner, t.name, a.message
            from affected a, unnest('{"", .js, .mjs, .cjs, .ts, .mts, .cts}'::text[]) extension,
                 lateral (
                     select * from _text t where t.imports <> '{}' and t.imports @> array[a.name || extension collate "default"]
                     offset 0
                 ) t
            where t.owner = a.owner
              and t.id = (select r.text_id from _resource r where (r.name, r.owner) = (t.name, t.owner))
              -- An import names a script without the extension only if no script has the whole name.
              and (extension = '' or (select r.type from _resource r where (r.name, r.owner) = (a.name || extension, a.owner))
                                     is distinct from 'script')
        )
        select jsonb_object_agg(text_id, message order by message desc) from affected
    );
end
$$;

-- The problem of the jobs whose text is `text_id`, or null.
create or replace view _syntax_problem as
select t.id as text_id, coalesce(
    (select 'its text does not compile: ' || e.message from _syntax_error e where e.text_id = t.id),
    case when t.imports <> '{}' then
        'a text that it imports does not compile: ' || ((select _propagate_syntax_errors(_me())) ->> t.id::text)
    end
) as problem
from _text t
where exists (select from _syntax_error);
