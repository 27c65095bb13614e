-- Text resources, and the immutable versions that runs pin.

create or replace function _check_size(subject text, byte_count bigint, limit_name text) returns void
language plpgsql stable security definer set search_path = pgjobd, pg_temp as $$
declare
    max_bytes bigint := (select case limit_name when 'text' then max_text else max_params end from _setting);
begin
    if byte_count > max_bytes then
        raise program_limit_exceeded using
            message = format('%s: %s bytes is over the limit of %s', subject, byte_count, pg_size_pretty(max_bytes)),
            hint = format('The daemon''s --max-%s sets the limit.', limit_name);
    end if;
end
$$;

-- Editors may write a byte order mark at the start of a file. The mark is not part of the source code.
create or replace function _strip_byte_order_mark(value text) returns text language sql stable
return case when substr(convert_to(left(value, 1), 'UTF8'), 1, 3) = decode('efbbbf', 'hex') then substr(value, 2) else value end;

-- Combines the columns of a text resource into the `type` of `_store_text`: 'sql', 'script' or 'typescript'.
create or replace function _get_text_type(type text, language_name text, method text, value text) returns text
language sql immutable
return case
    when type = 'script' and coalesce(language_name = 'typescript', method = 'url' and value ~* '[.]m?ts[[:space:]]*$')
        then 'typescript'
    else type
end;

-- Stores a text version unless it already exists, and returns its id. `type` is 'sql', 'script' or 'typescript'.
create or replace function _store_text(owner text, name text, type text, value text) returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    source_code text := _strip_byte_order_mark(value);
    content_hash text := left(encode(sha256(convert_to(type || ' ' || source_code, 'UTF8')), 'hex'), 20);
    stored_id bigint;
begin
    perform _check_size(format('text "%s"', name), octet_length(source_code), 'text');
    loop
        -- A version is retained for at least two days after its last use, so updating `used` once a day is sufficient.
        select t.id into stored_id from _text t
        where (t.name, t.owner, t.version) = (name, owner, content_hash) and t.used > now() - interval '1 day';
        exit when found;
        update _text t set used = now()
        where (t.name, t.owner, t.version) = (name, owner, content_hash)
        returning t.id into stored_id;
        exit when found;
        insert into _text (owner, name, type, is_typescript, version, value)
        values (owner, name, case type when 'sql' then 'sql' else 'script' end, type = 'typescript', content_hash, source_code)
        on conflict do nothing
        returning id into stored_id;
        if found then
            perform _notify_nodes('script') where type <> 'sql' and name <> '';
            exit;
        end if;
    end loop;
    return stored_id;
end
$$;

-- Returns a row for each of `run_ids`, in order: the first of `script_names` that the run's tree has pinned, and that
-- version. A tree that has pinned none pins the first that exists. Both columns are null if none exists.
create or replace function _pin_first_script(run_ids bigint[], owner_name text, script_names text[])
returns table (script_name text, text_id bigint) language plpgsql as $$
#variable_conflict use_column
declare
    root_ids bigint[] := array(
        select coalesce((select l.root from _lane l where l.id = (select q.lane from _queue q where q.id = r.id)), r.id)
        from unnest(run_ids) with ordinality r (id, n) order by r.n
    );
begin
    -- Any effect of this transaction is committed later, and that commit also flushes this one.
    set local synchronous_commit = off;
    insert into _pinned_script
    select root.id, script.name, script.text_id
    from (
        select r.name, r.text_id from _resource r
        where r.name = any (script_names) and (r.owner, r.type) = (owner_name, 'script') and r.text_id is not null
        order by array_position(script_names, r.name collate "default") limit 1
    ) script, (select distinct unnest(root_ids) order by 1) root (id)
    where (select true from _queue q where q.id = root.id)
      and (select true from _pinned_script p where p.run = root.id and p.name = any (script_names) limit 1) is null
    on conflict do nothing;
    return query
    select pinned.name::text collate "default", pinned.text_id
    from unnest(root_ids) with ordinality root (id, n)
    left join lateral (
        select p.name, p.text_id from _pinned_script p where p.run = root.id and p.name = any (script_names)
        order by array_position(script_names, p.name collate "default") limit 1
    ) pinned on true
    order by root.n;
end
$$;

-- Stores the file content of a `url` text resource, or the read error in `problem`. After a read error the previous
-- version stays current.
create or replace function _resolve_url(owner text, name text, url text, value text, problem text) returns void
language plpgsql as $$
#variable_conflict use_variable
begin
    update _resource r
    set text_id = case when value is null then r.text_id
                       else _store_text(owner, name, _get_text_type(t.type, t.language, t.method, t.value), value) end,
        problem = problem
    from textresource t
    where (r.name, r.owner) = (name, owner) and (t.name, t.owner, t.method, t.value) = (name, owner, 'url', url);
    perform _notify_nodes('survey');
end
$$;

create or replace function _normalize_textresource() returns trigger
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    new.uuid := coalesce(new.uuid, gen_random_uuid());
    new.name := btrim(new.name);
    new.type := lower(btrim(new.type));
    new.language := lower(btrim(new.language));
    new.method := coalesce(lower(btrim(new.method)), 'inline');
    new.owner := _resolve_owner(current_user, new.owner);
    if new.method = 'url' and not _is_admin(current_user) then
        raise insufficient_privilege using message = 'only an administrator may write a text resource with method url';
    end if;
    if new.value is distinct from old.value then
        perform _check_size(format('text "%s"', new.name), octet_length(new.value), 'text');
    end if;
    return new;
end
$$;

create or replace trigger defaults before insert or update on textresource
for each row execute function _normalize_textresource();

-- JIT is off because the cost penalty on the sequential scan of `_setting` would trigger compilation at every call.
create or replace function _handle_textresource_change() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    old_type text := _get_text_type(old.type, old.language, old.method, old.value);
    new_type text := _get_text_type(new.type, new.language, new.method, new.value);
begin
    if tg_op = 'TRUNCATE' then
        delete from _resource where true;
        return null;
    elsif (old.name, old.owner, old_type, old.method, old.value)
        = (new.name, new.owner, new_type, new.method, new.value)
        or (old.owner <> new.owner and _is_role_rename(old.owner, new.owner)) then
        return null;
    end if;
    if tg_op <> 'INSERT' then
        delete from _resource where (name, owner) = (old.name, old.owner);
    end if;
    if tg_op <> 'DELETE' then
        insert into _resource (name, owner, type, text_id)
        values (new.name, new.owner, new.type,
                case when new.method = 'inline' then _store_text(new.owner, new.name, new_type, new.value) end);
        perform _notify_nodes(case new.method when 'url' then 'url' else 'survey' end);
    end if;
    return null;
end
$$;

create or replace trigger changed after insert or update or delete on textresource
for each row execute function _handle_textresource_change();

create or replace trigger truncated after truncate on textresource
for each statement execute function _handle_textresource_change();

-- Synchronizes `_resource` with text resources that were written while triggers were disabled, as in a restore or by
-- replication.
create or replace function _reload_texts() returns void language plpgsql as $$
declare
    stale record;
begin
    delete from _resource r where not exists (select from textresource t where (t.name, t.owner) = (r.name, r.owner));
    -- The row lock prevents a concurrent writer from storing a newer version during the loop.
    for stale in
        select t.*, text_type, octet_length(t.value) <= (select max_text from _setting) as is_within_limit
        from textresource t
        cross join lateral (select _get_text_type(t.type, t.language, t.method, t.value) as text_type) resolved
        left join _resource r on (r.name, r.owner) = (t.name, t.owner)
        left join _text x on x.id = r.text_id
        where r.type is distinct from t.type or (t.method = 'inline' and x.value is distinct from _strip_byte_order_mark(t.value))
           or x.is_typescript <> (text_type = 'typescript')
        for share of t skip locked
    loop
        insert into _resource (name, owner, type, text_id, problem)
        values (stale.name, stale.owner, stale.type,
                case when stale.method = 'inline' and stale.is_within_limit
                     then _store_text(stale.owner, stale.name, stale.text_type, stale.value) end,
                case when not stale.is_within_limit then 'its text is over the limit that --max-text sets' end)
        on conflict (name, owner) do update set type = excluded.type, text_id = excluded.text_id, problem = excluded.problem;
        perform _notify_nodes(case stale.method when 'url' then 'url' else 'survey' end);
    end loop;
end
$$;
