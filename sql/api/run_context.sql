-- Public API: the functions that a SQL job calls during its run.

create or replace function upstream(name text) returns jsonb
language plpgsql stable security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    return _get_upstream_result(_require_current_run('upstream'), name);
end
$$;

create or replace function source(name text) returns setof jsonb language sql stable
begin atomic
    select jsonb_array_elements(chunk) from _list_source_chunks(name) chunk;
end;

create or replace function params() returns jsonb language sql stable
return nullif(current_setting('pgjobd.params', true), '')::jsonb;

-- Reports progress as an INFO message, which reaches the daemon from an open transaction regardless of
-- client_min_messages.
create or replace function progress(percent double precision, message text default null) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    if current_setting('pgjobd.run', true) <> '' then
        raise info using errcode = 'PJ001', message = json_build_array(
            case when percent <> 'NaN' then greatest(0, least(100, percent)) end, left(message, 1000));
    end if;
end
$$;
