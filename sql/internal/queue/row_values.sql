-- Converting rows and characters for storage in pgjobd's tables.

-- Appends to each repeated name the lowest suffix, from `_2` on, that gives a name which no other column has. Returns
-- null if no name is repeated. `deduplicate_names` in src/executor/rows/columns.rs implements the same rule.
create or replace function _deduplicate_names(names text[]) returns text[]
language plpgsql immutable set search_path = pgjobd, pg_temp as $$
declare
    unique_names text[] := names;
    suffix integer;
begin
    for i in 2 .. cardinality(names) loop
        continue when array_position(names, names[i]) = i;
        suffix := 2;
        while names[i] || '_' || suffix::text = any (unique_names) loop
            suffix := suffix + 1;
        end loop;
        unique_names[i] := names[i] || '_' || suffix::text;
    end loop;
    return nullif(unique_names, names);
end
$$;

-- Like to_jsonb, but independent of the job's output settings, and with `unique_names` as the keys unless that is
-- null. Runs under the job's search_path, hence the qualified names.
create or replace function _convert_row(source_row record, unique_names text[]) returns jsonb
language plpgsql set extra_float_digits = 1 set bytea_output = hex as $$
declare
    row_json text := pg_catalog.to_json(source_row);
    time_zone text;
begin
    -- ISO 8601 has no offsets with seconds, which local mean times have.
    if row_json like '%+__:__:__"%' or row_json like '%-__:__:__"%' then
        time_zone := pg_catalog.current_setting('timezone');
        perform pg_catalog.set_config('timezone', 'UTC', true);
        row_json := pg_catalog.to_json(source_row);
        perform pg_catalog.set_config('timezone', time_zone, true);
    end if;
    if unique_names is null then
        return row_json::jsonb;
    end if;
    return (
        select pg_catalog.jsonb_object_agg(unique_names[field.number], field.value::jsonb)
        from pg_catalog.json_each(row_json::json) with ordinality field (key, value, number)
    );
end
$$;

-- Returns, for each UTF-8 encoded character, whether the database's encoding has it.
create or replace function _check_storable(characters bytea[]) returns boolean[] language plpgsql stable as $$
declare
    encoded bytea;
    is_storable boolean[] := '{}';
begin
    foreach encoded in array characters loop
        begin
            is_storable := is_storable || (convert_from(encoded, 'UTF8') is not null);
        exception when untranslatable_character or character_not_in_repertoire then
            is_storable := is_storable || false;
        end;
    end loop;
    return is_storable;
end
$$;
