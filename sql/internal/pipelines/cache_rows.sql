-- The rows of caches: storing them in an update, reading them in a transform, and deleting obsolete versions.

-- Appends a chunk to a SQL update's output. Unless `is_autocommit`, the run is not locked, so that it can be canceled
-- concurrently; the commit marker then decides whether the rows are committed.
create or replace function _append_dataset_chunk(run_id bigint, attempt_fence bigint, rows jsonb, is_autocommit boolean)
returns void
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    if is_autocommit or not exists (
        select from _queue where id = run_id and fence = attempt_fence and node is not null and run_as = session_user
    ) then
        perform _lock_fenced_run(run_id, attempt_fence);
    end if;
    perform _insert_chunk(run_id, 'row', rows, true);
end
$$;

-- Executes the last statement of a SQL dataset and stores its rows in chunks of about 256 kB. Runs with the job's
-- privileges and search_path, so names are schema-qualified.
create or replace function _store_query_rows(run_id bigint, attempt_fence bigint, query text, is_autocommit boolean)
returns void language plpgsql as $$
declare
    result_row record;
    row_json jsonb;
    column_names text[];
    unique_names text[];
    chunk jsonb[] := '{}';
    byte_count integer := 0;
begin
    for result_row in execute query loop
        if column_names is null then
            column_names := array(select pg_catalog.json_object_keys(pg_catalog.to_json(result_row)));
            unique_names := pgjobd._deduplicate_names(column_names);
        end if;
        row_json := pgjobd._convert_row(result_row, unique_names);
        if pg_catalog.cardinality(column_names) = 1
            and pg_catalog.jsonb_typeof(row_json -> column_names[1]) = 'object' then
            row_json := row_json -> column_names[1];
        end if;
        chunk := pg_catalog.array_append(chunk, row_json);
        byte_count := byte_count + pg_catalog.pg_column_size(row_json);
        if byte_count > 262144 then
            perform pgjobd._append_dataset_chunk(run_id, attempt_fence, pg_catalog.to_jsonb(chunk), is_autocommit);
            chunk := '{}';
            byte_count := 0;
        end if;
    end loop;
    if byte_count > 0 then
        perform pgjobd._append_dataset_chunk(run_id, attempt_fence, pg_catalog.to_jsonb(chunk), is_autocommit);
    end if;
end
$$;

-- The version of `source_name` that the run, or the update at the root of its tree, has pinned.
create or replace function _get_pinned_source(run_id bigint, source_name text) returns bigint
language plpgsql stable as $$
declare
    root_id bigint := coalesce(
        (select l.root from _lane l where l.id = (select q.lane from _queue q where q.id = run_id)), run_id);
    source_versions jsonb := (
        select c.pinned_inputs -> 'sources' from _cache c
        where c.id = (select q.lane from _queue q where q.id = root_id) and c.running_run = root_id
    );
begin
    if source_versions ? btrim(source_name) then
        return source_versions -> btrim(source_name);
    end if;
    raise undefined_object using message = format('"%s" is not among this job''s sources%s', source_name,
        _suggest_name(source_name, array(select jsonb_object_keys(source_versions))));
end
$$;

-- For scripts: returns the source's chunk `chunk_number` (1-based), or null after the last chunk.
create or replace function _get_source_chunk(run_id bigint, source_name text, chunk_number integer) returns jsonb
language plpgsql stable as $$
declare
    version bigint := _get_pinned_source(run_id, source_name);
begin
    return (select rows from _output where (run, kind, chunk) = (version, 'row', chunk_number));
end
$$;

create or replace function _list_source_chunks(source_name text) returns setof jsonb
language plpgsql stable security definer rows 10 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    version bigint := _get_pinned_source(_require_current_run('source'), source_name);
begin
    return query select rows from _output where run = version and kind = 'row' order by chunk;
end
$$;

-- Whether the run's output is a cache's current version, or an older version that an update may still read.
create or replace function _is_output_referenced(run_id bigint) returns boolean language sql stable
return exists (select from _cache where output = run_id) or exists (select from _obsolete_output where run = run_id);

-- Deletes about 2,000 chunks that no update can still read. Returns whether more may remain. A replaced version never
-- gains a new reference, so one snapshot is sufficient.
create or replace function _delete_obsolete_output() returns boolean language plpgsql as $$
declare
    remaining_count integer := 2000;
    obsolete_run_id bigint;
    deleted_count integer;
begin
    if not exists (select from _obsolete_output) then
        return false;
    end if;
    foreach obsolete_run_id in array array(
        select o.run from _obsolete_output o
        where o.run not in (
            select version::bigint
            from _cache c, unnest(array[c.ready_inputs, c.pinned_inputs]) inputs,
                 jsonb_each(inputs -> 'sources') s (name, version)
            where c.depth > 0
        )
        order by o.run limit remaining_count for update skip locked
    ) loop
        delete from _output
        where run = obsolete_run_id and kind = 'row'
          and chunk > (select _get_last_chunk(obsolete_run_id, 'row')) - remaining_count;
        get diagnostics deleted_count = row_count;
        if deleted_count < remaining_count then
            delete from _obsolete_output where run = obsolete_run_id;
        end if;
        remaining_count := remaining_count - greatest(deleted_count, 1);
        if remaining_count <= 0 then
            return true;
        end if;
    end loop;
    return false;
end
$$;
