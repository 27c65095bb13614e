-- Renames private tables, columns and indexes. Renamed functions and views are created from their definitions instead.

-- Each table's indexes and sequences begin with its name, and are renamed with it.
do $$
declare
    names text[];
    relation record;
begin
    foreach names slice 1 in array '{
        {_trash, _pending_delete},
        {_wire, _cache_dependency},
        {_gate, _dependency_state},
        {_trouble, _alert_state},
        {_alerted, _run_lineage},
        {_after, _job_dependency},
        {_old_output, _obsolete_output},
        {_required, _pinned_script},
        {_secured, _secured_var},
        {_change, _schedule_change},
        {_login, _login_problem}
    }'::text[] loop
        for relation in
            select oid::regclass as name, names[2] || substr(relname, length(names[1]) + 1) as new_name from pg_class
            where oid = names[1]::regclass or oid = to_regclass(names[1] || '_id_seq')
               or oid in (select indexrelid from pg_index where indrelid = names[1]::regclass)
        loop
            execute format('alter table %s rename to %I', relation.name, relation.new_name);
        end loop;
    end loop;
end
$$;

alter table _cache rename shape to definition_hash;
alter table _cache rename waiting to waiting_run;
alter table _cache rename running to running_run;
alter table _cache rename ready to ready_inputs;
alter table _cache rename pinned to pinned_inputs;
alter table _cache rename built to built_inputs;
alter table _cache rename basis to version_vector;
alter table _cache rename ready_basis to ready_version_vector;
alter table _cache rename pinned_basis to pinned_version_vector;
alter table _cache rename torn to inconsistent_upstream_ids;
alter table _cache rename unsettled to is_dirty;
alter table _cache rename doubted to is_gc_candidate;
alter table _subscription rename shape to definition_hash;
alter table _subscription rename asked to requested_vars;
alter table _alert_state rename sent to is_sent;

alter index _cache_torn rename to _cache_inconsistent;
alter index _cache_unsettled rename to _cache_dirty;
alter index _cache_doubted rename to _cache_gc_candidate;
alter index _subscription_shape rename to _subscription_definition_hash;

-- A new install does not have the functions of 0.1.0.
do $$
begin
    if to_regproc('_observed') is not null then
        -- Triggers on users' tables execute these two functions, so they must keep their oids.
        alter function _observed rename to _capture_change;
        alter function _observing rename to _track_statement_trigger;
        -- A submit that is waiting for this migration's locks continues in the old function, which uses the old name.
        -- The view is dropped with the obsolete functions.
        create view _alerted as select * from _run_lineage;
    end if;
end
$$;
