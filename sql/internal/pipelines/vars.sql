-- Vars: listing those that a job depends on, and resolving their values for a subscriber.

-- The value for `acting_role`, or else the only distinct value among the roles that it is a member of; otherwise null.
create or replace function _get_secured_value(acting_role text, var_name text) returns jsonb language sql stable
return coalesce(
    (select value from _secured_value where name = var_name and role = acting_role),
    (select (array_agg(value))[1] from _secured_value
        where name = var_name and _is_member(acting_role, role) having count(distinct value) = 1)
);

-- The vars of a job and of its transitive sources. `default_value` comes from the params of the nearest job that has
-- one.
create or replace function _list_job_vars(job_row job) returns table (name text, default_value jsonb)
language plpgsql stable as $$
#variable_conflict use_column
begin
    return query
    with recursive ancestors (name) as (
        select job_row.name::text collate "C"
        union
        select unnest((select u.sources from job u where (u.name, u.owner) = (ancestors.name, job_row.owner)))
        from ancestors
    ), jobs as materialized (
        select row_number() over () as position, u.vars, u.params
        from ancestors,
             lateral (select * from job u where (u.name, u.owner) = (ancestors.name, job_row.owner) offset 0) u
    )
    select v.name, (select params -> v.name from jobs where params ? v.name order by position limit 1)
    from (select distinct unnest(vars) as name from jobs) v;
end
$$;

-- Resolves every var that a subscription of `acting_role` depends on. If `is_new_subscription`, raises if
-- `requested_vars` has an unknown var or overrides a secured one. An existing subscription adapts to such changes
-- instead.
create or replace function _resolve_vars(
    acting_role text, job_row job, requested_vars jsonb, is_new_subscription boolean
) returns jsonb language plpgsql stable as $$
declare
    job_var record;
    var_value jsonb;
    resolved_vars jsonb := '{}';
    missing_var text;
    unknown_var text;
begin
    if not job_row.dataset then
        raise wrong_object_type using
            message = format('job "%s" is not a dataset', job_row.name),
            hint = 'Set dataset = true.';
    end if;
    for job_var in select o.*, (select true from _secured_var s where s.name = o.name) as is_secured
        from _list_job_vars(job_row) o loop
        var_value := case when job_var.is_secured then _get_secured_value(acting_role, job_var.name)
            else coalesce(requested_vars -> job_var.name, job_var.default_value) end;
        if job_var.is_secured and var_value is null then
            raise insufficient_privilege using
                message = format('var "%s" is secured, and role "%s" has no value for it, or several', job_var.name,
                    acting_role),
                hint = 'An administrator sets one with pgjobd.set_secured_var.';
        elsif is_new_subscription and requested_vars -> job_var.name <> var_value then
            raise insufficient_privilege using
                message = format('var "%s" is secured, so its value comes from your role', job_var.name),
                    hint = 'Omit it from vars.';
        elsif var_value is null then
            missing_var := job_var.name;
        end if;
        resolved_vars := resolved_vars || jsonb_build_object(job_var.name, var_value);
    end loop;

    select min(key) into unknown_var from jsonb_object_keys(requested_vars) key
    where is_new_subscription and not resolved_vars ? key;
    if unknown_var is not null then
        raise invalid_parameter_value using message = format('job "%s" has no var "%s"%s', job_row.name, unknown_var,
            _suggest_name(unknown_var, array(select jsonb_object_keys(resolved_vars))));
    elsif missing_var is not null then
        raise invalid_parameter_value using
            message = format('job "%s" needs a value for its var "%s"', job_row.name, missing_var);
    end if;
    return resolved_vars;
end
$$;
