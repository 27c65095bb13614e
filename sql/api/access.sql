-- Public API: tenants, tokens and the audit trail.

create or replace view audit with (security_barrier) as
select id, at, role, owner, action, kind, name, run, by_run, message, old, new, login
from _audit
where exists (select from _filter_by_owner(owner));

create or replace view token with (security_barrier) as
select name, role, created_by, created, expires, last_used, _get_token_problem(t) as problem
from _token t
where exists (select from _filter_by_owner(t.role));

-- Returns the secret, which cannot be retrieved later. An invalid token with the same name is replaced.
create or replace function create_token(
    name text, valid_for interval default null, role text default null, caller _caller default _me()
) returns text language plpgsql security definer set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
declare
    caller_role text := _get_caller_role(caller);
    token_row _token;
    secret text := 'pgjobd_' || replace(gen_random_uuid()::text || gen_random_uuid()::text, '-', '');
begin
    token_row.name := btrim($1);
    token_row.role := _resolve_owner(caller_role, coalesce(btrim($3), caller_role));
    if (length(token_row.name) between 1 and 200) is not true then
        raise invalid_parameter_value using message = 'a token''s name must have 1 to 200 characters';
    elsif valid_for <= interval '0' or valid_for > interval '1000 years' then
        raise invalid_parameter_value using message = 'valid_for must be positive and at most 1000 years';
    end if;
    token_row.hash := sha256(convert_to(secret, 'UTF8'));
    token_row.role_id := to_regrole(quote_ident(token_row.role));
    token_row.created_by := caller_role;
    token_row.creator_id := to_regrole(quote_ident(caller_role));
    token_row.created := clock_timestamp();
    token_row.expires := token_row.created + valid_for;
    if token_row.role_id is null then
        raise undefined_object using message = format('there is no role "%s"', token_row.role);
    elsif _get_token_problem(token_row) is not null then
        raise invalid_parameter_value using
            message = format('a token for role "%s" would be invalid: %s', token_row.role,
                _get_token_problem(token_row));
    end if;

    delete from _token existing where (existing.role, existing.name) = (token_row.role, token_row.name)
        and _get_token_problem(existing) is not null;
    insert into _token select token_row.* on conflict (role, name) do nothing;
    if not found then
        raise duplicate_object using
            message = format('role "%s" already has a token "%s"', token_row.role, token_row.name),
            hint = 'Revoke it, or choose another name.';
    end if;
    insert into _audit (role, owner, action, kind, name, by_run)
    values (caller_role, token_row.role, 'create', 'token', token_row.name, _get_current_run());
    return secret;
end
$$;

create or replace function revoke_token(name text, role text default null, caller _caller default _me()) returns void
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
declare
    caller_role text := _get_caller_role(caller);
    token_name text := btrim($1);
    matching_roles text[] := array(
        select role from _token
        where name = token_name and role = coalesce(btrim($2), role) and _acts_for(caller_role, role) order by role
    );
    token_role text := case when caller_role = any (matching_roles)
        then caller_role when cardinality(matching_roles) = 1 then matching_roles[1] end;
begin
    if matching_roles = '{}' then
        raise undefined_object using message = format('there is no token "%s"%s', token_name,
            _suggest_name(token_name,
                array(select name from _token where name <> token_name and _acts_for(caller_role, role))));
    elsif token_role is null then
        raise ambiguous_alias using message = format('several roles have a token "%s"', token_name),
            hint = 'Name one of: ' || array_to_string(matching_roles, ', ');
    end if;
    delete from _token where (role, name) = (token_role, token_name);
    insert into _audit (role, owner, action, kind, name, by_run)
    values (caller_role, token_role, 'revoke', 'token', token_name, _get_current_run());
end
$$;

create or replace function grant_access(role text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    perform _check_tenant(role), _lock_grants(), _reconcile_role_named(role);
    perform _grant_tenant_privileges(array[role]), _register_roles(), _audit_admin('grant', 'role', role, null), _notify_nodes('changed');
    -- GRANT raises only a warning if the grantor lacks the grant option.
    if not _has_access(role) then
        raise insufficient_privilege using message = 'the daemon''s role may not grant usage on the schema pgjobd',
            hint = format('Have its owner run: alter schema pgjobd owner to %I', _get_daemon_role());
    end if;
end
$$;

-- The role's jobs and runs are kept, and its jobs report a problem. Runs that no job problem blocks are canceled.
create or replace function revoke_access(role text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    perform _check_tenant(role), _lock_grants();
    perform _revoke_privileges(quote_ident(role));
    delete from _token t where t.role = revoke_access.role;
    perform _audit_admin('revoke', 'role', role, null), _notify_nodes('changed');
    perform _cancel_runs(array(
        select id from _queue
        where parent is null and (job_id is null or run_as <> owner) and not canceled and not _has_access(run_as)
        order by id for update
    ), 'its role has lost its access');
    if _has_access(role) then
        raise warning 'role "%" still has access, as a member of a role that has', role;
    end if;
end
$$;
