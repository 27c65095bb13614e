-- Deploying modules directly into the database. A deployed module is on no node's disk, so no directory sync removes
-- it.
--
-- An administrator may deploy any module. A tenant's module contains the rows of one role that the tenant acts for, and
-- is stored as 'role/name', so each tenant has a private namespace.

-- Raises if the module comes from a modules directory, whose next sync would undo the change. If no node is running,
-- the directories' contents are unknown, so every module that was installed from one counts.
create or replace function _check_not_in_directory(module_name text) returns void language plpgsql as $$
declare
    source_file text := coalesce(
        (select min(source) from _live_module_file where name = module_name),
        (select source from _module where name = module_name and deployed_by is null and not exists (select from node))
    );
begin
    if source_file is not null then
        raise object_not_in_prerequisite_state using
            message = format('module "%s" comes from %s in a modules directory', module_name, source_file),
            hint = 'Change or delete that file instead, with a node running.';
    end if;
end
$$;

-- `bundle` has the format that `_install_module` takes. Returns the stored module name, and whether anything changed.
create or replace function _deploy(bundle jsonb, caller _caller default _me(), out module_name text, out changed boolean)
language plpgsql security definer set search_path = pgjobd, pg_temp set lock_timeout = '10s' as $$
declare
    caller_role text := _get_caller_role(caller);
    default_owner text := _default_owner(caller_role);
    tenant text;
    owners text[];
    section text;
    conflicting_row record;
    last_audit_id bigint;
begin
    module_name := bundle ->> 'name';
    if (module_name ~ '^[^/]+$') is not true then
        raise invalid_parameter_value using message = 'a deployed module needs a name, with no "/" in it';
    end if;
    -- No node has the files that `url` text resources refer to, so their content is stored inline, with the
    -- language that the url implies.
    foreach section in array array['jobs', 'textresources'] loop
        bundle := bundle || jsonb_build_object(section, (
            select coalesce(jsonb_agg(
                e || jsonb_build_object('owner', coalesce(e ->> 'owner', default_owner))
                  || case section when 'jobs' then '{}' else jsonb_build_object('method', 'inline', 'value', e -> 'text') end
                  || case _get_text_type(e ->> 'type', e ->> 'language', e ->> 'method', e ->> 'value')
                         when 'typescript' then jsonb_build_object('language', 'typescript') else '{}' end
            ), '[]')
            from jsonb_array_elements(bundle -> section) e
        ));
    end loop;
    owners := array(
        select _resolve_owner(caller_role, owner)
        from (select distinct e ->> 'owner' from jsonb_array_elements((bundle -> 'jobs') || (bundle -> 'textresources')) e) o (owner)
    );
    if not _is_admin(caller_role) then
        if cardinality(owners) > 1 then
            raise insufficient_privilege using message = 'only an administrator may deploy a module with several owners';
        end if;
        tenant := _resolve_owner(caller_role, owners[1]);
        module_name := tenant || '/' || module_name;
    end if;

    perform _lock_modules(), _check_not_in_directory(module_name);
    select e ->> 'name' as name, r.module into conflicting_row
    from (values ('job', bundle -> 'jobs'), ('textresource', bundle -> 'textresources')) s (kind, entries),
         jsonb_array_elements(entries) e,
         lateral (select * from _module_row r where (r.kind, r.uuid, r.owner) = (s.kind, (e ->> 'uuid')::uuid, e ->> 'owner') offset 0) r
    where r.module <> module_name
    limit 1;
    if found then
        raise unique_violation using
            message = format('the uuid of "%s" belongs to module "%s"', conflicting_row.name, conflicting_row.module),
            hint = 'Give the entry a new uuid, or remove that module first.';
    end if;

    changed := not exists (select from _module where (name, digest) = (module_name, bundle ->> 'digest'));
    last_audit_id := (select max(id) from _audit);
    perform _install_module(bundle || jsonb_build_object('name', module_name), 'deployed by ' || caller_role);
    update _module set deployed_by = caller_role, owner = tenant where name = module_name;
    -- Installing an unchanged module may still have reverted manually edited rows.
    changed := changed or exists (select from _audit where id > last_audit_id and xmin = pg_current_xact_id()::xid);
    if changed then
        insert into _audit (role, owner, action, kind, name, message, by_run)
        values (caller_role, coalesce(tenant, _get_daemon_role()), 'deploy', 'module', module_name,
            bundle ->> 'version', _get_current_run());
    end if;
end
$$;
