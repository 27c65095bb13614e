-- Adding and removing observers, and their triggers. The triggers are created with the caller's privileges. All
-- observers of a table share its triggers, which have no effect without a row in `_observer`.

-- The table and its partitions.
create or replace function _list_partition_tree(relation regclass) returns table (member regclass) language sql stable
begin atomic
    select relation union select relid from pg_partition_tree(relation);
end;

-- The triggers that `events` require. A statement trigger fires only for the table that the statement names, so each
-- partition gets its own. A partition that is added later inherits only row triggers, which therefore serve as the
-- fallback.
create or replace function _list_required_triggers(relation regclass, events text[])
returns table (member regclass, name text, definition text) language sql stable
begin atomic
    select t.member, 'pgjobd_' || event, format('after %s on %s %s execute function pgjobd._capture_change()', event, t.member, case event
        when 'insert' then 'referencing new table as new_rows'
        when 'update' then 'referencing old table as old_rows new table as new_rows'
        when 'delete' then 'referencing old table as old_rows' end)
    from _list_partition_tree(relation) t, unnest(events) event
    union all
    select t.member, 'pgjobd_' || timing,
           format('%s insert or update or delete on %s execute function pgjobd._track_statement_trigger()', timing,
               t.member)
    from _list_partition_tree(relation) t, unnest('{before, after}'::text[]) timing
    where events <> '{}' and pg_partition_root(relation) is not null
    union all
    select relation, 'pgjobd_row_' || event, format(
        $$after %s on %s for each row
          when (current_setting('pgjobd.observing_' || pg_partition_root(%s.tableoid)::oid::text, true) is distinct from 'BEFORE')
          execute function pgjobd._capture_change()$$, event, relation, case event when 'insert' then 'new' else 'old' end)
    from unnest(events) event
    where event <> 'truncate' and pg_partition_root(relation) is not null;
end;

create or replace function _sync_triggers(relation regclass, events text[], create_missing boolean) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    trigger_row record;
begin
    for trigger_row in
        select member, name, required.definition, installed.name is not null as is_installed
        from _list_required_triggers(relation, events) required
        full join (
            select tgrelid::regclass as member, tgname::text as name, tgenabled
            from pg_trigger
            where tgrelid = any (array(select member::oid from _list_partition_tree(relation))) and tgparentid = 0
              and tgfoid in ('_capture_change'::regproc, '_track_statement_trigger'::regproc)
        ) installed using (member, name)
        where required.name is null or (create_missing and coalesce(installed.tgenabled, 'D') = 'D')
        order by member = relation desc, member
    loop
        if trigger_row.definition is not null then
            execute format('create or replace trigger %I %s', trigger_row.name, trigger_row.definition);
        elsif pg_has_role((select relowner from pg_class where oid = trigger_row.member), 'usage') then
            execute format('drop trigger %I on %s', trigger_row.name, trigger_row.member);
        else
            raise notice 'the trigger % on % is now unused; only the table''s owner can drop it', trigger_row.name,
                trigger_row.member;
        end if;
    end loop;
end
$$;

-- Takes the advisory lock that serializes changes to a table's observers, and returns the events that they observe.
create or replace function _lock_observed_events(observed_table regclass) returns text[] language plpgsql as $$
begin
    perform pg_advisory_xact_lock('_observer'::regclass::oid::integer, observed_table::oid::integer);
    return array(select distinct unnest(events) from _observer where relation = observed_table);
end
$$;

create or replace function _check_observable(acting_role text, relation regclass) returns void
language plpgsql stable as $$
declare
    class_row pg_class;
begin
    select * into class_row from pg_class where oid = relation;
    if (class_row.relkind in ('r', 'p') and class_row.relpersistence <> 't'
        and class_row.relnamespace <> 'pgjobd'::regnamespace) is not true then
        raise wrong_object_type using message = format('%s cannot be observed', coalesce(relation::text, 'null')),
            hint = 'It must be a table that is neither temporary nor pgjobd''s own.';
    elsif not has_table_privilege(acting_role, relation, 'trigger') then
        raise insufficient_privilege using
            message = format('role "%s" needs the TRIGGER privilege on %s', acting_role, relation);
    elsif class_row.relispartition then
        raise wrong_object_type using message = format('%s is a partition', relation),
            hint = format('Observe %s.', pg_partition_root(relation));
    elsif exists (select from _list_partition_tree(relation) t join pg_class p on p.oid = t.member where p.relkind = 'f') then
        raise wrong_object_type using message = format('%s has a foreign table as a partition', relation);
    end if;
end
$$;

create or replace function _add_observer(
    job_name text, observed_table regclass, requested_events text[], debounce_interval interval, key_columns text[],
    caller _caller default _me()
) returns text[] language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    caller_role text := _get_caller_role(caller);
    job_row job := _find_job(caller_role, job_name);
    supported_events constant text[] := '{insert, update, delete, truncate}';
    column_names text[] := array(
        select attname::text from pg_attribute where attrelid = observed_table and attnum > 0 and not attisdropped
    );
    unknown_column text;
begin
    if not _acts_for(caller_role, job_row.owner) then
        raise insufficient_privilege using message = 'only a job''s owner may make the job observe a table';
    end if;
    perform _check_observable(caller_role, observed_table);
    requested_events := array(
        select distinct lower(btrim(event)) from unnest(coalesce(requested_events, supported_events)) event
    );
    select name into unknown_column from unnest(key_columns) name where (name = any (column_names)) is not true;
    if found then
        raise undefined_column using
            message = format('%s has no column "%s"%s', observed_table, unknown_column,
                _suggest_name(unknown_column, column_names));
    elsif requested_events = '{}' or not requested_events <@ supported_events then
        raise invalid_parameter_value using
            message = format('events must be some of %s, not %s', supported_events, requested_events);
    elsif debounce_interval not between interval '0' and interval '1 day' then
        raise invalid_parameter_value using message = 'debounce must be between 0 and 1 day';
    end if;

    perform _lock_observed_events(observed_table), _detect_truncation(observed_table),
            _audit_run(caller_role, 'observe', null, job_row.owner, job_row.name);
    perform _reset_observer_chains(job_row.id);
    insert into _observer (relation, job, owner, events, debounce, keys)
    values (observed_table, job_row.name, job_row.owner, requested_events, nullif(debounce_interval, interval '0'),
        key_columns)
    on conflict (relation, job, owner) do update set events = excluded.events, debounce = excluded.debounce, keys = excluded.keys;
    return _lock_observed_events(observed_table);
end
$$;

-- `remaining_events` lists the events that still need triggers, or is null if the triggers must not be changed. The
-- observer is looked up by job name, because the job may have been deleted.
create or replace function _remove_observer(
    job_name text, observed_table regclass, caller _caller default _me(), out removed boolean,
    out remaining_events text[]
) language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    caller_role text := _get_caller_role(caller);
    observer_row _observer;
begin
    select * into observer_row from _observer
    where relation = observed_table and btrim(job_name) in (job, owner || '/' || job) and _acts_for(caller_role, owner)
    order by owner = _default_owner(caller_role) desc limit 1;
    removed := found;
    if removed then
        perform _lock_observed_events(observed_table), _detect_truncation(observed_table),
                _audit_run(caller_role, 'unobserve', null, observer_row.owner, observer_row.job);
        delete from _observer where id = observer_row.id;
        perform _submit_waiting_changes(observer_row);
        perform _reset_observer_chains(j.id) from job j
        where (j.name, j.owner) = (observer_row.job, observer_row.owner);
    end if;
    -- The table's owner may be removing unused triggers, such as those that remain on a detached partition.
    if removed or (select not relispartition and pg_has_role(caller_role, relowner, 'usage') from pg_class
        where oid = observed_table) then
        remaining_events := _lock_observed_events(observed_table);
    end if;
end
$$;

create or replace function _rename_job_observers() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    -- Delete any conflicting observer that remains from a deleted job with the new name.
    delete from _observer
    where (job, owner) = (new.name, new.owner)
      and relation in (select relation from _observer where (job, owner) = (old.name, old.owner));
    update _observer set job = new.name where (job, owner) = (old.name, old.owner);
    return null;
end
$$;

create or replace trigger renamed after update on job
for each row when (old.name <> new.name and old.owner = new.owner) execute function _rename_job_observers();
