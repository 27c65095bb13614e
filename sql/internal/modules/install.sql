-- Installing and removing modules. One table lock serializes these operations across all nodes.

create or replace function _lock_modules() returns void language plpgsql as $$
begin
    lock table _module in exclusive mode;
end
$$;

-- The uuid of the job or text resource with `row_name` and `row_owner`.
create or replace function _find_name_holder(kind text, row_name text, row_owner text) returns table (uuid uuid)
language sql stable
begin atomic
    select j.uuid from job j where kind = 'job' and (j.name, j.owner) = (row_name, row_owner)
    union all
    select t.uuid from textresource t where kind = 'textresource' and (t.name, t.owner) = (row_name, row_owner)
    offset 0;
end;

-- Deletes the module's rows, except those in `retained_rows`, an array of {kind, uuid, owner}.
create or replace function _drop_module_rows(module_name text, retained_rows jsonb) returns void language plpgsql as $$
begin
    perform _remember_removed_jobs(array(
        select j from job j where (j.uuid, j.owner) in (
            select uuid, owner from _module_row where module = module_name and kind = 'job'
            except select uuid, owner from jsonb_to_recordset(retained_rows) k (kind text, uuid uuid, owner text)
                where kind = 'job'
        ) for update
    ));
    with dropped as (
        delete from _module_row r
        where r.module = module_name and (r.kind, r.uuid, r.owner) not in (
            select * from jsonb_to_recordset(retained_rows) k (kind text, uuid uuid, owner text)
        )
        returning *
    ), deleted_jobs as (
        delete from job where (uuid, owner) in (select uuid, owner from dropped where kind = 'job')
        returning uuid, owner, enabled
    ), saved_overrides as (
        insert into _disabled_job (uuid, owner, expires)
        select uuid, owner, now() + interval '30 days' from (
            select uuid, owner from deleted_jobs where not enabled
            except select uuid, owner from dropped where kind = 'job' and not enabled
        ) disabled_by_operator
        on conflict (uuid, owner) do update set expires = excluded.expires
    )
    delete from textresource where (uuid, owner) in (select uuid, owner from dropped where kind = 'textresource');
end
$$;

-- Updates a job's uuid in place if the module no longer has the old uuid and assigns the job's name to a new one.
create or replace function _update_job_uuids(module_name text, entries jsonb) returns void language plpgsql as $$
begin
    with entry as (
        select * from jsonb_to_recordset(entries) e (kind text, uuid uuid, owner text, name text) where kind = 'job'
    ), changed as materialized (
        select j.id, j.owner, j.uuid as old_uuid, e.uuid as new_uuid
        from entry e
        join job j on (j.name, j.owner) = (e.name, e.owner) and j.uuid <> e.uuid
        join _module_row r on (r.kind, r.uuid, r.owner, r.module) = ('job', j.uuid, j.owner, module_name)
        where not exists (select from entry other where (other.uuid, other.owner) = (j.uuid, j.owner))
          and not exists (select from _module_row other where (other.kind, other.uuid, other.owner) = ('job', e.uuid, e.owner))
          and not exists (select from job other where (other.uuid, other.owner) = (e.uuid, e.owner))
    ), updated_jobs as (
        update job j set uuid = c.new_uuid from changed c where j.id = c.id
    )
    update _module_row r set uuid = c.new_uuid from changed c where (r.kind, r.uuid, r.owner) = ('job', c.old_uuid, c.owner);
end
$$;

create or replace function _check_names_are_free(entries jsonb) returns void language plpgsql as $$
declare
    conflicting_row record;
begin
    select case e.kind when 'job' then 'job' else 'text resource' end as kind, e.name, e.owner,
           (select r.module from _module_row r where (r.kind, r.uuid, r.owner) = (e.kind, h.uuid, e.owner)) as module
    into conflicting_row
    from jsonb_to_recordset(entries) e (kind text, uuid uuid, owner text, name text), _find_name_holder(e.kind, e.name, e.owner) h
    where h.uuid <> e.uuid
    order by e.kind, e.name limit 1;
    if found then
        raise unique_violation using
            message = format('role "%s" already has a %s named "%s", which %s', conflicting_row.owner,
                conflicting_row.kind, conflicting_row.name,
                             coalesce('belongs to module "' || conflicting_row.module || '"', 'no module installed')),
            hint = 'Rename or remove one of the two, or give the entry the uuid of the existing row.';
    end if;
end
$$;

-- `bundle` is a validated module, with the content of each text resource in `text`. Unchanged rows are not written. If
-- `bundle` has `"partial": true`, installed rows that it omits are kept.
create or replace function _install_module(bundle jsonb, module_source text, is_fallback boolean default false)
returns void language plpgsql
set enable_seqscan = on set enable_sort = on set plan_cache_mode = force_custom_plan set lock_timeout = '10s' as $$
declare
    module_name text := bundle ->> 'name';
    daemon_role text := _get_daemon_role();
    entries jsonb;
begin
    perform _lock_modules();
    select coalesce(jsonb_agg(jsonb_build_object(
        'kind', kind, 'uuid', e -> 'uuid', 'owner', coalesce(e ->> 'owner', daemon_role), 'enabled', e -> 'enabled',
        'name', e -> 'name'
    )), '[]') into entries
    from (values ('job', bundle -> 'jobs'), ('textresource', bundle -> 'textresources')) s (kind, section_entries),
         jsonb_array_elements(section_entries) e;
    if bundle -> 'partial' is distinct from 'true' then
        perform _update_job_uuids(module_name, entries);
        perform _drop_module_rows(module_name, entries);
    end if;

    -- The unique constraint is checked per row, so a row whose name moves to another entry first gets its uuid as a
    -- temporary name.
    with entry as (
        select * from jsonb_to_recordset(entries) e (kind text, uuid uuid, owner text, name text)
    ), renamed_row as (
        select e.kind, h.uuid, e.owner
        from entry e, _find_name_holder(e.kind, e.name, e.owner) h
        where h.uuid <> e.uuid
        intersect
        select kind, uuid, owner from entry
    ), updated_jobs as (
        update job set name = uuid where (uuid, owner) in (select uuid, owner from renamed_row where kind = 'job')
    )
    update textresource set name = uuid
    where (uuid, owner) in (select uuid, owner from renamed_row where kind = 'textresource');
    perform _check_names_are_free(entries);

    insert into textresource as t (uuid, name, type, language, method, value, module, owner)
    select uuid, name, type, language, method, value, module, owner
    from jsonb_populate_recordset(null::textresource, bundle -> 'textresources')
    on conflict (uuid, owner) do update
    set (name, type, language, method, value, module)
      = (excluded.name, excluded.type, excluded.language, excluded.method, excluded.value, excluded.module)
    where t is distinct from excluded;

    perform _resolve_url(coalesce(t.owner, daemon_role), t.name, t.value, t.text, null)
    from jsonb_to_recordset(bundle -> 'textresources') t (owner text, name text, method text, value text, text text)
    where t.method = 'url';

    -- `enabled` is overwritten only if the module's own value has changed, which preserves an operator's override.
    insert into job as j (uuid, name, type, "interval", enabled, module, resource, timezone, catch_up, params,
                          concurrency, timeout, retries, on_crash, priority, owner, callers, database,
                          after, dataset, sources, vars, on_failure)
    select e.uuid, e.name, e.type, e.interval,
           case when r.uuid is null
               then coalesce(e.enabled, true) and coalesce(existing.enabled, d.expires < now(), true)
                when coalesce(r.enabled, true) = coalesce(e.enabled, true) then coalesce(existing.enabled, e.enabled)
                else e.enabled end,
           e.module, e.resource, e.timezone, e.catch_up, e.params, e.concurrency, e.timeout, e.retries, e.on_crash,
           e.priority, e.owner, e.callers, e.database, e.after, e.dataset, e.sources, e.vars, e.on_failure
    from jsonb_populate_recordset(null::job, bundle -> 'jobs') e
    left join _module_row r on (r.kind, r.uuid, r.owner) = ('job', e.uuid, coalesce(e.owner, daemon_role))
    left join job existing on (existing.uuid, existing.owner) = (e.uuid, coalesce(e.owner, daemon_role))
    left join _disabled_job d on (d.uuid, d.owner) = (e.uuid, coalesce(e.owner, daemon_role))
    on conflict (uuid, owner) do update
    set (name, type, "interval", enabled, module, resource, timezone, catch_up, params, concurrency, timeout, retries,
         on_crash, priority, after, dataset, sources, vars, on_failure, callers, database)
      = (excluded.name, excluded.type, excluded.interval, excluded.enabled, excluded.module, excluded.resource,
         excluded.timezone, excluded.catch_up, excluded.params, excluded.concurrency, excluded.timeout,
         excluded.retries, excluded.on_crash, excluded.priority, excluded.after, excluded.dataset,
         excluded.sources, excluded.vars, excluded.on_failure, excluded.callers, excluded.database)
    where to_jsonb(j) - 'id' <> to_jsonb(excluded) - 'id';

    delete from _disabled_job where (uuid, owner) in (
        select uuid, owner from jsonb_to_recordset(entries) e (kind text, uuid uuid, owner text) where kind = 'job'
    );

    insert into _module_row as r (kind, uuid, owner, module, enabled)
    select kind, uuid, owner, module_name, enabled
    from jsonb_to_recordset(entries) e (kind text, uuid uuid, owner text, enabled boolean)
    on conflict (kind, uuid, owner) do update set module = excluded.module, enabled = excluded.enabled
    where r is distinct from excluded;

    insert into _module as m (name, version, source, digest, installed, is_fallback)
    values (module_name, bundle ->> 'version', module_source, bundle ->> 'digest', clock_timestamp(), is_fallback)
    on conflict (name) do update
    set version = excluded.version, source = excluded.source, digest = excluded.digest, deployed_by = null, owner = null,
        installed = case when m.digest = excluded.digest then m.installed else excluded.installed end,
        is_fallback = case when m.digest = excluded.digest then m.is_fallback else excluded.is_fallback end;
end
$$;

create or replace view _live_module_file as
select f.* from _module_file f join _node n on n.id = f.node where n.stopped is null;

-- Replaces a node's list of module files. Files that this node no longer has are also removed from the lists of stopped
-- nodes.
create or replace function _save_module_files(
    node_id integer, node_directory text, sources text[], names text[], digests text[], errors text[]
) returns void language plpgsql set enable_seqscan = on set plan_cache_mode = force_custom_plan as $$
begin
    delete from _module_file f using _node n, _module_file previous
    where n.id = f.node and n.stopped is not null and n.id <> node_id and previous.node = node_id
      and not coalesce(previous.name = any (names), false)
      and (f.name = previous.name
          or (f.error is not null and f.source = previous.source and previous.source <> all (sources)));
    delete from _module_file where node = node_id;
    insert into _module_file select node_id, * from unnest(sources, names, digests, errors);
    update _node set folder = node_directory where id = node_id and folder is distinct from node_directory;
end
$$;

-- Whether a stopped node may restart with its files. False once a later node has read the same directory. If host names
-- change, a node with a new directory may be either its replacement or an additional node; it counts as a replacement
-- after 15 minutes.
create or replace function _may_node_restart(node_row _node) returns boolean language sql stable
return not exists (select from _node later where later.folder = node_row.folder and later.joined > node_row.heartbeat)
   and not exists (
       select from _node replacement
       where replacement.id > node_row.id and replacement.folder <> node_row.folder
         and replacement.joined > node_row.heartbeat - interval '15 minutes'
         and greatest(replacement.joined, node_row.stopped) < statement_timestamp() - interval '15 minutes'
         and not exists (select from _node earlier
             where earlier.folder = replacement.folder and earlier.id < replacement.id)
   );

-- Modules installed from a directory that no running or restartable node has. An invalid file counts as the module that
-- was installed from it.
create or replace view _abandoned_module as
select m.name from _module m
where m.deployed_by is null and not exists (
    select from (
        select n from _module_file f join _node n on n.id = f.node
        where f.name = m.name or (f.source = m.source and f.error is not null)
        order by n.id desc offset 0
    ) reporting_node
    where (n).stopped is null or _may_node_restart(n)
);

-- Removes the modules in `names` that are still abandoned, and returns their names.
create or replace function _remove_modules(names text[]) returns setof text language plpgsql
set enable_seqscan = on set plan_cache_mode = force_custom_plan set lock_timeout = '10s' as $$
declare
    module_name text;
begin
    perform _lock_modules();
    for module_name in select name from _abandoned_module where name = any (names) loop
        perform _drop_module_rows(module_name, '[]');
        delete from _module where name = module_name;
        return next module_name;
    end loop;
end
$$;

-- The jobs that their module's next install would re-create. Excludes jobs imported from pg_cron, which have no file to
-- edit.
create or replace view _module_job with (security_barrier) as
select r.uuid, r.owner, r.module
from _module_row r join _module m on m.name = r.module, _filter_by_owner(r.owner)
where r.kind = 'job' and (m.deployed_by is null or m.name !~ '(^|/)pg_cron$');
