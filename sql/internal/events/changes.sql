-- Creating runs from changes to observed tables. `observers.sql` creates the triggers.
--
-- The trigger code runs inside a writer's statement, so it locks no row, and every operation that can fail is either
-- caught or deferred to a node: a change that cannot be enqueued immediately is stored in `_event`.

-- Enqueues an event run. No user could handle an error here, so nothing is validated: the caller must keep `details`
-- small.
create or replace function _submit_event(job_row job, details jsonb, description text) returns bigint
language plpgsql as $$
declare
    rank bigint := _compute_rank(job_row.priority, 'event');
    created_at timestamptz := clock_timestamp();
    run_id bigint;
begin
    insert into _queue (lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params, description)
    values (job_row.id, rank, created_at, created_at, job_row.id, job_row.priority, job_row.name, job_row.owner,
        'event', job_row.owner, job_row.owner, job_row.params || details, description)
    returning id into run_id;
    if current_setting('pgjobd.run', true) <> '' then
        perform _propagate_current_lineage(array[run_id]);
    end if;
    perform _notify_run_ready(rank, job_row.id, run_id);
    return run_id;
end
$$;

create or replace function _build_change_params(relation regclass, event text, keys jsonb) returns jsonb language plpgsql stable as $$
begin
    return jsonb_build_object('table', relation::text, 'event', event, 'keys', keys);
end
$$;

-- Enqueues one run per element of `key_batches`; a null element means that the keys are unknown. `chain` is null unless
-- a run made the change.
create or replace function _submit_change(
    job_row job, relation regclass, event text, key_batches jsonb[], chain bigint[] default null,
    causing_handlers bigint[] default null
) returns void language plpgsql as $$
declare
    keys jsonb;
    new_run_id bigint;
begin
    foreach keys in array key_batches loop
        new_run_id := _submit_event(job_row, _build_change_params(relation, event, keys),
            format('%s on %s', event, relation));
        if causing_handlers is not null then
            insert into _run_lineage values (new_run_id, causing_handlers) on conflict do nothing;
        end if;
        if chain is not null then
            perform _record_observer_chain(new_run_id, job_row, relation, chain);
        end if;
    end loop;
end
$$;

-- The bytes available for keys: the params size limit minus the size of the other params.
create or replace function _get_max_key_bytes(job_row job, relation regclass) returns bigint
language plpgsql stable as $$
begin
    return (select max_params
        from _setting) - octet_length((job_row.params || _build_change_params(relation, 'truncate', null))::text);
end
$$;

-- Builds a query that splits the distinct values of `source_query` into JSON arrays of at most $1 bytes each. The query
-- returns a single null element if any value is too long.
create or replace function _build_key_batches_query(source_query text) returns text language sql stable
return format($query$
    select array(
        select case when batch is not null then jsonb_agg(key order by key) end
        from (
            select key, (sum(bytes) over (order by key rows unbounded preceding) - 1)
                        / nullif(greatest($1 - max(bytes) over (), 0), 0) as batch
            from (select key, octet_length(key::text) + 2 as bytes from (select distinct key from (%s) s (key)) d) sized
        ) batched
        group by batch order by batch
    )$query$, source_query);

-- Builds the expression for a row's key, or returns null if the table has no key. to_jsonb would execute a user-defined
-- cast to json with the daemon's privileges, so a type that is not built in is converted by its output function.
-- `coalesce` resolves a domain to its base type.
create or replace function _build_key_expression(observer_row _observer) returns text language plpgsql stable as $$
begin
    return (
        select 'jsonb_build_object(' || string_agg(format($key$%1$L, case
            when pg_typeof(coalesce(%1$I, null))::oid < 16384 and pg_typeof(%1$I) <> 'record'::regtype then to_jsonb(%1$I)
            when num_nulls(%1$I) = 0 then to_jsonb(format('%%s', %1$I))
        end$key$, name), ', ') || ')'
        from unnest(coalesce(observer_row.keys, array(
            select a.attname::text from pg_constraint c join pg_attribute a on a.attrelid = c.conrelid and a.attnum = any (c.conkey)
            where c.conrelid = observer_row.relation and c.contype = 'p'
        ))) name
    );
end
$$;

-- Fires after a statement, and after each row that is written directly to a partition without statement triggers.
create or replace function _capture_change() returns trigger language plpgsql security definer
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off
set lock_timeout = 0 as $$
declare
    event text := lower(tg_op);
    old_source text := case tg_level when 'ROW' then '(select ($2).*) r' else 'old_rows' end;
    new_source text := case tg_level when 'ROW' then '(select ($3).*) r' else 'new_rows' end;
    changed_count integer := 1;
    observer_job record;
    key_expression text;
    keys_query text;
    max_key_bytes bigint;
    statement_epoch text;
    key_batches jsonb[];
    causing_handlers bigint[];
    chain bigint[] := _get_current_observer_chain();
begin
    if tg_level = 'STATEMENT' and tg_op in ('INSERT', 'UPDATE') then
        select count(*) into changed_count from (select from new_rows limit 2) r;
    elsif tg_level = 'STATEMENT' and tg_op = 'DELETE' then
        select count(*) into changed_count from (select from old_rows limit 2) r;
    end if;
    if changed_count = 0 then
        return null;
    end if;

    for observer_job in
        select o as observer_row, j as job_row, o.id, o.relation, o.debounce
        from _observer o, lateral (select j from job j where (j.name, j.owner) = (o.job, o.owner) offset 0) j
        where o.relation = any (array[tg_relid, pg_partition_root(tg_relid)]::regclass[]) and event = any (o.events)
    loop
        key_batches := '{null}';
        if tg_op = 'TRUNCATE' then
            -- The trigger fires for the table and for each of its partitions; handle only the first call.
            statement_epoch := extract(epoch from statement_timestamp());
            continue when current_setting('pgjobd.truncated_' || observer_job.id, true) = statement_epoch;
            perform set_config('pgjobd.truncated_' || observer_job.id, statement_epoch, true),
                    _record_partition_files(observer_job.relation);
        else
            begin
                key_expression := _build_key_expression(observer_job.observer_row);
                if key_expression is not null then
                    keys_query := concat_ws(' union all ',
                        case when tg_op <> 'INSERT' then format('select %s from %s', key_expression, old_source) end,
                        case when tg_op <> 'DELETE' then format('select %s from %s', key_expression, new_source) end);
                    max_key_bytes := _get_max_key_bytes(observer_job.job_row, observer_job.relation);
                    -- Fast path: most statements change one row, and planning the batching query would double their
                    -- cost.
                    if changed_count = 1 then
                        execute format('select array[jsonb_agg(distinct key)] from (%s) s (key)', keys_query)
                        into key_batches using max_key_bytes, old, new;
                    end if;
                    if changed_count > 1 or octet_length(key_batches[1]::text) > max_key_bytes then
                        execute _build_key_batches_query(keys_query) into key_batches using max_key_bytes, old, new;
                    end if;
                end if;
            exception when others then
                key_batches := '{null}';
                raise warning 'pgjobd cannot read the keys of the changed rows of %: %', observer_job.relation, sqlerrm;
            end;
        end if;

        if observer_job.debounce is null and tg_level = 'STATEMENT' then
            -- Only a transaction's first submit has an exception handler: that submit acquires all the locks, and many
            -- subtransactions would slow the server.
            if current_setting('pgjobd.has_submitted', true) = 'on' then
                perform _submit_change(observer_job.job_row, observer_job.relation, event, key_batches, chain);
                continue;
            end if;
            begin
                perform _submit_change(observer_job.job_row, observer_job.relation, event, key_batches, chain),
                        set_config('pgjobd.has_submitted', 'on', true);
                continue;
            exception when others then
                null;
            end;
        end if;
        if current_setting('pgjobd.run', true) <> '' then
            causing_handlers := _get_causing_handlers(array[_get_current_run()]);
        end if;
        insert into _event (observer, at, event, keys, handlers, observer_chain)
        select observer_job.id, clock_timestamp(), event, unnest(key_batches), causing_handlers, chain;
        if observer_job.debounce is null then
            perform _notify_nodes('events');
        end if;
    end loop;
    return null;
end
$$;

-- Sets a variable that disables a partitioned table's row triggers while a statement trigger will capture the rows.
create or replace function _track_statement_trigger() returns trigger language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    perform set_config('pgjobd.observing_' || coalesce(pg_partition_root(tg_relid)::oid, 0), tg_when, true);
    return null;
end
$$;

-- Enqueues runs for an observer's rows in `_event`. The caller has locked the observer.
create or replace function _submit_waiting_changes(observer_row _observer) returns void language plpgsql as $$
declare
    event_ids bigint[];
    event_type text;
    has_all_keys boolean;
    is_caused_by_handlers boolean;
    key_batches jsonb[] := '{null}';
    job_row job;
begin
    select array_agg(id), case when min(event) = max(event) then min(event) else 'mixed' end, bool_and(keys is not null),
           bool_and(handlers is not null)
    into event_ids, event_type, has_all_keys, is_caused_by_handlers
    from _event where observer = observer_row.id;
    select * into job_row from job where (name, owner) = (observer_row.job, observer_row.owner);
    if found and event_ids is not null then
        if has_all_keys then
            execute _build_key_batches_query('select jsonb_array_elements(keys) from _event where id = any ($2)')
            into key_batches using _get_max_key_bytes(job_row, observer_row.relation), event_ids;
        end if;
        -- Handlers are propagated only if handlers caused every change. Otherwise the run would exist without them, and
        -- they must be alerted if it fails. For the same reason, the shortest chain is used.
        perform _submit_change(
            job_row, observer_row.relation, event_type, key_batches,
            (select observer_chain from _event where id = any (event_ids)
                order by cardinality(observer_chain) nulls first limit 1),
            case when is_caused_by_handlers
                then array(select distinct unnest(handlers) from _event where id = any (event_ids)) end);
    end if;
    delete from _event where id = any (event_ids);
end
$$;

-- Submits the changes whose debounce interval has elapsed, and deletes the observers of dropped tables. Returns the
-- seconds until the next debounce interval elapses, or null.
create or replace function _submit_due_changes() returns double precision language plpgsql as $$
declare
    pending_observer record;
    observer_row _observer;
    next_due timestamptz;
begin
    for pending_observer in
        with recursive observer_ids (id) as (
            select min(observer) from _event
            union all
            select (select min(observer) from _event where observer > observer_ids.id) from observer_ids
            where id is not null
        )
        select observer_ids.id, (select least(max(at) + w.debounce, min(at) + 10 * w.debounce) from _event
            where observer = observer_ids.id) as due,
               w.id is null as is_orphaned
        from observer_ids left join _observer w on w.id = observer_ids.id
        where observer_ids.id is not null
    loop
        if pending_observer.is_orphaned then
            delete from _event where observer = pending_observer.id;
        elsif pending_observer.due > clock_timestamp() then
            next_due := least(next_due, pending_observer.due);
        else
            for observer_row in select * from _observer where id = pending_observer.id for update skip locked loop
                perform _submit_waiting_changes(observer_row);
            end loop;
        end if;
    end loop;
    delete from _observer w where not exists (select from pg_class c where c.oid = w.relation offset 0)
      and not exists (select from _event e where e.observer = w.id offset 0);
    return extract(epoch from next_due - clock_timestamp());
end
$$;
