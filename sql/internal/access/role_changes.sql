-- Handling roles that are renamed, dropped, or created with the name of a dropped role.
--
-- Rows refer to a role by name, so that a dump preserves their owners. `_role` stores the oid that each name referred
-- to. If a name's oid changes, `_reused_role_name` denies access to its rows until the functions here have moved them.

-- Records the roles that have access. Returns the names that no longer refer to the recorded role.
create or replace function _register_roles() returns text[] language plpgsql
set enable_seqscan = on set plan_cache_mode = force_custom_plan as $$
begin
    insert into _role (name, id)
    select rolname, oid from pg_roles p
    where has_schema_privilege(oid, 'pgjobd', 'usage') and not starts_with(rolname, 'pg_')
      and not exists (select from _role r where r.id = p.oid) and not exists (select from _role r where r.name = p.rolname::text)
    on conflict do nothing;
    return array(
        select name from _reused_role_name
        where name in (select name from _role where id is not null union all select rolname::text from pg_roles)
    );
end
$$;

-- Moves everything that is stored under `old_name` to `new_name`. Jobs keep their ids, and so their runs and keys.
create or replace function _move_role_rows(old_name text, new_name text) returns void language plpgsql
set enable_seqscan = on set plan_cache_mode = force_custom_plan set client_min_messages = error as $$
declare
    role_column text[];
begin
    -- A tick holds its schedule's lock, and a completion its run's lock, while it inserts runs under `old_name`. Waiting
    -- for those locks first makes the inserted runs visible to the updates below.
    perform from _schedule where job_id in (select id from job where owner = old_name) order by job_id for update;
    perform from _queue where old_name in (owner, run_by, run_as) order by id for update;
    insert into _role (name, renamed_to) values (old_name, new_name) on conflict (name) do update set renamed_to = new_name;
    update job set callers = array_replace(callers, old_name, new_name) where old_name = any (callers);
    update _module_row set module = new_name || substr(module, length(old_name) + 1)
    where module in (select name from _module where owner = old_name);
    update _module set name = new_name || substr(name, length(old_name) + 1) where owner = old_name;
    delete from _login_problem where role = old_name;
    -- `_audit` is last, because the updates of `job` and `textresource` add to it.
    foreach role_column slice 1 in array '{
        {job, owner}, {textresource, owner}, {_text, owner}, {_resource, owner}, {_removed_job, owner},
        {_queue, owner}, {_queue, run_by}, {_queue, run_as}, {_key, tenant},
        {_module, owner}, {_module, deployed_by}, {_module_row, owner}, {_disabled_job, owner},
        {_job_dependency, owner}, {_pipeline, owner}, {_cache, owner}, {_subscription, owner}, {_subscription, role},
        {_secured_value, role}, {_observer, owner}, {_token, role}, {_token, created_by}, {_audit, owner}
    }'::text[] loop
        execute format('update %1$I set %2$I = $2 where %2$I = $1', role_column[1], role_column[2]) using old_name, new_name;
    end loop;
    -- Each condition matches an index.
    update _history
    set owner = case owner when old_name then new_name else owner end,
        run_by = case run_by when old_name then new_name else run_by end,
        run_as = case run_as when old_name then new_name else run_as end
    where run_by = old_name or (owner = old_name and owner <> run_by) or (run_as = old_name and run_as <> owner);
    update _role set name = new_name, renamed_to = null where name = old_name;
    perform _audit_admin('rename', 'role', new_name, format('from %s', old_name)), _notify_nodes('changed');
end
$$;

-- Frees a name for another role, by moving its rows to a name such as "(dropped 1) billing".
create or replace function _release_role_name(role_name text) returns void language plpgsql as $$
begin
    perform _move_role_rows(role_name, (
        select format('(dropped %s) %s', n, role_name)
        from generate_series(1, (select count(*) + 1 from _role)) n
        where not exists (select from _role where name = format('(dropped %s) %s', n, role_name))
        limit 1
    ));
end
$$;

-- Applies a rename or drop of the role that was recorded as `role_name`.
create or replace function _reconcile_role(role_name text) returns void language plpgsql set enable_seqscan = on as $$
declare
    role_id oid := (select id from _role where name = role_name for update);
    current_name text := (select rolname from pg_roles where oid = role_id);
begin
    if not exists (select from _reused_role_name where name = role_name) then
        return;
    elsif current_name is null then
        update _role set id = null where name = role_name;
        -- Cancel the runs that no job problem would block.
        perform _cancel_runs(array(
            select id from _queue
            where run_as = role_name and parent is null and (job_id is null or run_as <> owner) and not canceled
            order by id for update
        ), 'its role was dropped');
        if to_regrole(quote_ident(role_name)) is not null then
            perform _release_role_name(role_name);
        end if;
        return;
    end if;

    -- If the rows under `current_name` belong to a role that was also renamed, a later call moves them again.
    if exists (select from _role where name = current_name) then
        perform _release_role_name(current_name);
    end if;
    begin
        perform _move_role_rows(role_name, current_name);
    exception when unique_violation then
        -- Rows were written under `current_name` before a role had that name.
        perform _release_role_name(current_name);
        perform _move_role_rows(role_name, current_name);
    end;
end
$$;

-- Reconciles one role immediately, for callers such as `grant_access` that must not wait for a node.
create or replace function _reconcile_role_named(role_name text) returns void language plpgsql as $$
begin
    perform _pause_if_copy();
    perform _reconcile_role(name) from _role where name = role_name or id = to_regrole(quote_ident(role_name));
end
$$;

-- `_normalize_job` assigns a new id when a job's owner changes. This restores the id if the owner was only renamed.
create or replace function _keep_job_id() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    if _is_role_rename(old.owner, new.owner) then
        new.id := old.id;
    end if;
    return new;
end
$$;

create or replace trigger keep_id before update on job
for each row when (old.owner <> new.owner) execute function _keep_job_id();

create or replace function _is_role_rename(old_name text, new_name text) returns boolean language sql stable
return exists (select from _role where name = old_name and renamed_to = new_name);
