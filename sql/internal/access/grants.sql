-- Tenants' privileges and row-level security policies. Members of the daemon's role own the tables and are not
-- restricted.

create policy tenant on job using (owner = any ((select _list_member_roles(current_user))::text[]));

create policy tenant on textresource using (owner = any ((select _list_member_roles(current_user))::text[]));

create policy tenant on _queue
using (_may_see((select _list_member_roles(current_user)), array(select id from _callable), owner, run_by, trigger, job_id, vars, params));

create policy tenant on _history
using (_may_see((select _list_member_roles(current_user)), array(select id from _callable), owner, run_by, trigger, job_id, vars, params));

-- One statement for all roles and objects, because an upgrade grants to every tenant while it holds its locks.
create or replace function _grant_tenant_privileges(role_names text[]) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    grantees text := (select string_agg(quote_ident(name), ', ') from unnest(role_names) name);
begin
    if grantees is null then
        return;
    end if;
    execute format($grants$
        grant usage on schema pgjobd to %1$s;
        grant select, insert, update, delete on job, textresource to %1$s;
        grant usage on sequence _lane_id to %1$s;
        grant select on run, run_log, run_event, job_status, job_metrics, node, module, audit, _history, _callable,
            _visible_output, _visible_params, waiting, callable_job, text_version, status, token to %1$s;
        grant select on subscription, dataset, dataset_metrics, topology, secured_var, observer, _overdue_job, _module_job to %1$s;
        grant select (%2$s) on _queue to %1$s
    $grants$, grantees, (
        select string_agg(quote_ident(attname), ', ') from pg_attribute
        where attrelid = '_queue'::regclass and attnum > 0 and not attisdropped and attname <> 'fence'
    ));
    execute format('grant execute on routine %s to %s', (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'pgjobd'::regnamespace and proname = any (array[
            'schedule', 'unschedule', 'submit', 'submit_many', 'submit_text', 'update_run', 'cancel', 'restart', 'run_as_new',
            'cleanup', 'wait', 'search', 'output', 'params', 'progress', 'can_access',
            'find_job', 'can_change', 'run_scope', 'recent_runs', 'create_token', 'revoke_token', 'undeploy', '_deploy',
            'upstream', 'source', 'subscribe', 'renew', 'unsubscribe', 'data',
            'observe', 'unobserve', '_add_observer', '_remove_observer', '_sync_triggers', '_list_required_triggers', '_list_partition_tree',
            '_track_statement_trigger', '_is_overdue',
            -- Called by views, policies and triggers as the tenant.
            '_me', '_is_member', '_is_admin', '_acts_for', '_list_member_roles', '_default_owner', '_resolve_owner', '_may_see',
            '_list_visible_runs', '_list_run_tree', '_get_last_run', '_get_concurrency_limit', '_suggest_name', '_compute_edit_distance', '_check_params',
            '_check_size', '_get_large_params', '_raise_run_not_found', '_get_wait_reason', '_may_change', '_get_token_problem', '_has_access',
            '_normalize_names', '_get_graph_problem', '_describe_cycle', '_compute_rank', '_list_source_chunks', '_list_data_chunks', '_has_stale_secured_vars',
            '_find_cyclic_jobs', '_filter_by_owner', '_build_name_suggestions', '_describe_dependency_status', '_is_reused_role_name',
            '_get_copy_pause_reason', '_describe_row_lock', '_propagate_syntax_errors',
            -- Called by the daemon on a job's connection, with the attempt's fence.
            '_append_dataset_chunk', '_store_query_rows', '_set_commit_marker', '_save_checkpoint', '_append_chunk', '_raise_superseded',
            '_convert_row', '_deduplicate_names', '_is_connection_shortage'
        ])
    ), grantees);
end
$$;

-- `grantee` is a list of quoted names, which may include public.
create or replace function _revoke_privileges(grantee text) returns void language plpgsql as $$
begin
    execute format($revokes$
        revoke all on all tables in schema pgjobd from %1$s;
        revoke all on all sequences in schema pgjobd from %1$s;
        revoke all on all routines in schema pgjobd from %1$s;
        revoke all on schema pgjobd from %1$s
    $revokes$, grantee);
end
$$;

-- Two transactions cannot GRANT on one object at once: the second fails with "tuple concurrently updated".
create or replace function _lock_grants() returns void language plpgsql as $$
begin
    perform from _origin for no key update;
end
$$;

create or replace function _check_tenant(role_name text) returns void language plpgsql stable as $$
begin
    if to_regrole(quote_ident(role_name)) is null then
        raise undefined_object using message = format('there is no role "%s"%s', role_name,
            _suggest_name(role_name, array(select rolname::text from pg_roles)));
    elsif role_name = _get_daemon_role() then
        raise invalid_parameter_value using message = format('"%s" is the daemon''s own role', role_name);
    end if;
end
$$;

-- Revokes the privileges that PostgreSQL's defaults or ALTER DEFAULT PRIVILEGES have granted, then grants this
-- release's privileges to the tenants.
do $$
declare
    tenants text[] := array(select role from _tenant where role <> _get_daemon_role());
    grantees text := (
        select string_agg(distinct case acl.grantee when 0 then 'public' else acl.grantee::regrole::text end, ', ')
        from (
            select relacl, relowner from pg_class where relnamespace = 'pgjobd'::regnamespace
            union all
            select coalesce(proacl, acldefault('f', proowner)), proowner from pg_proc where pronamespace = 'pgjobd'::regnamespace
            union all
            select nspacl, nspowner from pg_namespace where nspname = 'pgjobd'
        ) o (list, owner), aclexplode(o.list) acl
        where acl.grantee not in (o.owner, to_regrole(quote_ident(_get_daemon_role())))
    );
begin
    perform _revoke_privileges(grantees) where grantees is not null;
    -- At the first install, a role in `_tenant` is listed only because of default privileges.
    if exists (select from _schema) then
        perform _grant_tenant_privileges(tenants);
    end if;
end
$$;

-- Adding a partition to an observed table clones the row triggers, which requires EXECUTE on the trigger function. The
-- function has no effect on a table without an observer.
grant execute on function _capture_change to public;
