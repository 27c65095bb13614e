-- Role membership, caller identity, and the rule for run visibility.
--
-- A body written with RETURN or BEGIN ATOMIC is bound at creation, so the caller's search_path cannot affect it. Every
-- other function sets its search_path or is called only by one that does. The precedence of pg_catalog is not
-- sufficient: a function in `public` is chosen over a built-in one if its argument types match better.

create or replace function _get_daemon_role() returns text language sql stable
return pg_get_userbyid((select relowner from pg_class where oid = '_schema'::regclass));

-- Role names whose stored rows belong to a dropped role, or to a role other than the one that now has the name. In a
-- copy of the database, the oids are invalid until `_pause_if_copy` has resolved them again.
create or replace view _reused_role_name as
select name from _role
where case when id is distinct from to_regrole(quote_ident(name))::oid then _get_copy_pause_reason() is null end;

create or replace function _is_reused_role_name(role_name text) returns boolean
language plpgsql stable security definer set search_path = pgjobd, pg_temp set jit = off as $$
begin
    return exists (select from _reused_role_name where name = role_name);
end
$$;

-- Whether `acting_role` may SET ROLE to `role_name`. From PostgreSQL 16 on, the grant must have the SET option.
-- False for a role that has been dropped, where pg_has_role would raise.
create or replace function _is_member(acting_role text, role_name text) returns boolean language sql stable
return case
    when pg_has_role(to_regrole(quote_ident(acting_role)), to_regrole(quote_ident(role_name)),
                     case when current_setting('server_version_num')::integer < 160000 then 'member' else 'set' end)
    then not _is_reused_role_name(role_name)
    else false
end;

create or replace function _is_admin(acting_role text) returns boolean language sql stable
return coalesce(has_table_privilege(to_regrole(quote_ident(acting_role)), '_schema'::regclass, 'insert'), false);

create or replace function _acts_for(acting_role text, role_name text) returns boolean language sql stable
return acting_role = role_name or _is_admin(acting_role) or _is_member(acting_role, role_name);

create or replace function _is_member_of_any(acting_role text, role_names text[]) returns boolean
language plpgsql stable as $$
declare
    role_name text;
begin
    foreach role_name in array role_names loop
        if _is_member(acting_role, role_name) then
            return true;
        end if;
    end loop;
    return false;
end
$$;

-- Scans every role of the server, so use it in queries over many rows and `_is_member` for a single check.
create or replace function _list_member_roles(acting_role text) returns text[] language sql stable
return array(
    select rolname::text from pg_roles
    where case when pg_has_role(to_regrole(quote_ident(acting_role)), oid, 'member')
        then _is_member(acting_role, rolname) end
);

-- Returns one row if the current user acts for `role_name`, as defined by `_acts_for`. Views use it to filter by owner.
-- It returns a table because only a table function with subqueries is inlined, so that the subqueries run once per
-- query.
create or replace function _filter_by_owner(role_name text) returns table (is_owner boolean) language sql stable
begin atomic
    select true where (select _is_admin(current_user)) or role_name = any ((select _list_member_roles(current_user))::text[]);
end;

-- The roles for which `grant_access` has been called. USAGE on the schema does not identify them, because it is often
-- granted to PUBLIC.
create or replace view _tenant as
select pg_get_userbyid(acl.grantee)::text as role
from pg_class c, aclexplode(c.relacl) acl
where c.oid = 'job'::regclass and acl.privilege_type = 'INSERT' and acl.grantee not in (0, c.relowner);

create or replace function _has_access(role_name text) returns boolean language sql stable
return coalesce(has_schema_privilege(to_regrole(quote_ident(role_name)), 'pgjobd', 'usage'), false);

-- The owner of rows that `acting_role` writes without specifying one; null if that is ambiguous.
create or replace function _default_owner(acting_role text) returns text
language plpgsql stable security definer set search_path = pgjobd, pg_temp as $$
begin
    if _is_admin(acting_role) then
        return _get_daemon_role();
    end if;
    return (
        select case when bool_or(role = acting_role) then acting_role when count(*) = 1 then min(role) end
        from _tenant
        where _is_member(acting_role, role)
    );
end
$$;

create or replace function _resolve_owner(acting_role text, requested_role text) returns text
language plpgsql stable as $$
declare
    resolved_role text := coalesce(requested_role, pgjobd._default_owner(acting_role));
begin
    if resolved_role is null then
        raise invalid_parameter_value using
            message = format('role "%s" belongs to several tenants', acting_role), hint = 'Specify the owner.';
    elsif not pgjobd._acts_for(acting_role, resolved_role) then
        raise insufficient_privilege using
            message = format('role "%s" is not a member of "%s"', acting_role, resolved_role);
    end if;
    return resolved_role;
end
$$;

-- Resolves the `run_as` that `acting_role` requests. No job problem would block such a run, so the role's access is
-- checked here.
create or replace function _resolve_run_as(acting_role text, requested_role text) returns text
language plpgsql stable as $$
declare
    resolved_role text := _resolve_owner(acting_role, requested_role);
begin
    if not _has_access(resolved_role) then
        raise insufficient_privilege using
            message = format('role "%s" has no access, or does not exist', resolved_role),
            hint = format('An administrator can call pgjobd.grant_access(%L).', resolved_role);
    end if;
    return resolved_role;
end
$$;

create or replace function _me() returns _caller language sql stable
return row(current_user, statement_timestamp())::_caller;

create or replace function _get_caller_role(caller _caller) returns text language plpgsql stable as $$
begin
    if (caller.at = statement_timestamp() and caller.role is not null) is not true then
        raise insufficient_privilege using message = 'omit the argument "caller"';
    elsif exists (select from _reused_role_name where name = caller.role::text) then
        raise object_not_in_prerequisite_state using
            message = format('role "%s" has the name of an earlier role, whose jobs and runs are yet to be moved', caller.role),
            hint = 'A running node moves them within seconds, and so does pgjobd.grant_access.';
    end if;
    return caller.role;
end
$$;

-- A job's callers see its ticks, except cache updates, which may belong to another subscriber, and ticks that predate
-- the job's callers and therefore contain its params.
create or replace function _may_see(
    roles text[], callable bigint[], owner text, run_by text, trigger text, job_id bigint, vars jsonb, params jsonb
) returns boolean language sql immutable
return owner = any (roles) or run_by = any (roles)
    or (trigger = 'schedule' and vars is null and job_id = any (callable) and coalesce(params, '{}') = '{}');

create or replace view _callable with (security_barrier) as
select id from job where callers <> '{}' and callers && (select _list_member_roles(current_user));

-- The runs that are visible to the current user. The planner inlines this function with the caller's privileges, so
-- row-level security applies and ORDER BY with LIMIT can use indexes, which a security_barrier view would prevent. This
-- requires each branch to remain a plain scan of one table, with no WHERE and no join.
create or replace function _list_visible_runs() returns table (
    id bigint, job text, state text, trigger text, description text, priority integer, params jsonb, result jsonb,
    error text, warnings integer, row_count bigint, attempt integer, parent bigint, item bigint, key text,
    created timestamptz, scheduled timestamptz, started timestamptz, completed timestamptz, node integer,
    owner text, run_by text, run_as text, exactly_once boolean, text_id bigint, checkpoint jsonb, job_id bigint,
    vars jsonb, refresh text, restarted timestamptz
) language sql stable
begin atomic
    select id, job, (case when node is null then 'waiting' else 'running' end) collate "C", trigger, description,
           priority, params, null::jsonb, null::text, 0, null::bigint, attempt - (started is null)::integer, parent,
           item, key, created, scheduled, started, null::timestamptz, node, owner, run_by, run_as, null::boolean,
           text_id, checkpoint, job_id, vars, null::text collate "C", restarted
    from _queue
    union all
    select id, job, state, trigger, description, priority, params, result, error, warnings, row_count, attempt, parent,
           item, key, created, scheduled, started, completed, node, owner, run_by, run_as, exactly_once, text_id,
           checkpoint, job_id, vars, refresh, restarted
    from _history;
end;

-- Whether `acting_role` may cancel, restart or clean up a run. Visibility of a job's ticks as a caller is not
-- sufficient.
create or replace function _may_change(acting_role text, owner text, run_by text) returns boolean language sql stable
return _acts_for(acting_role, run_by) or _acts_for(acting_role, owner);
