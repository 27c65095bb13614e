-- Who is who, and the one rule for who sees a run.
--
-- A body written with RETURN or BEGIN ATOMIC is bound when it is created, so no caller's search_path can change it.
-- Other functions either fix their search_path or are reached only through one that does. That pg_catalog comes first
-- is no defence: a function in `public` wins over one there if its argument types fit better.

create or replace function _daemon_role() returns text language sql stable
return pg_get_userbyid((select relowner from pg_class where oid = '_schema'::regclass));

-- False for a role that has been dropped, where pg_has_role would raise.
create or replace function _is_member(who text, role_name text) returns boolean language sql stable
return coalesce(pg_has_role(to_regrole(quote_ident(who)), to_regrole(quote_ident(role_name)), 'member'), false);

create or replace function _is_admin(who text) returns boolean language sql stable
return coalesce(has_table_privilege(to_regrole(quote_ident(who)), '_schema'::regclass, 'insert'), false);

create or replace function _acts_for(who text, role_name text) returns boolean language sql stable
return who = role_name or _is_admin(who) or _is_member(who, role_name);

create or replace function _is_member_of_any(who text, role_names text[]) returns boolean language plpgsql stable as $$
declare
    role_name text;
begin
    foreach role_name in array role_names loop
        if _is_member(who, role_name) then
            return true;
        end if;
    end loop;
    return false;
end
$$;

-- It tries every role of the server, so it is for queries over many rows and not for a check of one.
create or replace function _roles_of(who text) returns text[] language sql stable
return array(select rolname::text from pg_roles where pg_has_role(to_regrole(quote_ident(who)), oid, 'member'));

-- A row if the current user acts for this role, as `_acts_for` has it: the rule by which views show what a role owns.
-- It returns a table because only then is a body with subqueries inlined, so that they run once for the whole query.
create or replace function _if_mine(role_name text) returns table (mine boolean) language sql stable
begin atomic
    select true where (select _is_admin(current_user)) or role_name = any ((select _roles_of(current_user))::text[]);
end;

-- The roles that grant_access has been called for. USAGE on the schema is no sign of that: it is often given to all.
create or replace view _tenant as
select pg_get_userbyid(acl.grantee)::text as role
from pg_class c, aclexplode(c.relacl) acl
where c.oid = 'job'::regclass and acl.privilege_type = 'INSERT' and acl.grantee not in (0, c.relowner);

create or replace function _has_access(role_name text) returns boolean language sql stable
return coalesce(has_schema_privilege(to_regrole(quote_ident(role_name)), 'pgjobd', 'usage'), false);

-- The owner of what `who` writes without naming one; null if there is no single choice.
create or replace function _default_owner(who text) returns text
language plpgsql stable security definer set search_path = pgjobd, pg_temp as $$
begin
    if _is_admin(who) then
        return _daemon_role();
    end if;
    return (
        select case when bool_or(role = who) then who when count(*) = 1 then min(role) end
        from _tenant
        where _is_member(who, role)
    );
end
$$;

create or replace function _owner_for(who text, named text) returns text language plpgsql stable as $$
declare
    chosen text := coalesce(named, pgjobd._default_owner(who));
begin
    if chosen is null then
        raise invalid_parameter_value using
            message = format('role "%s" belongs to several tenants', who), hint = 'Name the owner.';
    elsif not pgjobd._acts_for(who, chosen) then
        raise insufficient_privilege using message = format('role "%s" is not a member of "%s"', who, chosen);
    end if;
    return chosen;
end
$$;

-- The role of a run that `who` chooses one for. No job's problem would hold that run back, so its access is checked here.
create or replace function _runs_as(who text, named text) returns text language plpgsql stable as $$
declare
    chosen text := _owner_for(who, named);
begin
    if not _has_access(chosen) then
        raise insufficient_privilege using message = format('role "%s" has no access, or does not exist', chosen),
            hint = format('An administrator can call pgjobd.grant_access(%L).', chosen);
    end if;
    return chosen;
end
$$;

create or replace function _me() returns _caller language sql stable
return row(current_user, statement_timestamp())::_caller;

create or replace function _role_of(caller _caller) returns text language plpgsql stable as $$
begin
    if (caller.at = statement_timestamp() and caller.role is not null) is not true then
        raise insufficient_privilege using message = 'leave out the argument "caller"';
    end if;
    return caller.role;
end
$$;

-- A job's callers see its ticks, but not those that update a cache, which may be another subscriber's, nor
-- those from before it had callers that hold its params.
create or replace function _may_see(
    roles text[], callable bigint[], owner text, run_by text, trigger text, job_id bigint, vars jsonb, params jsonb
) returns boolean language sql immutable
return owner = any (roles) or run_by = any (roles)
    or (trigger = 'schedule' and vars is null and job_id = any (callable) and coalesce(params, '{}') = '{}');

create or replace view _callable with (security_barrier) as
select id from job where callers <> '{}' and callers && (select _roles_of(current_user));

-- The jobs that the current user may submit.
create or replace view callable_job with (security_barrier) as
select j.name, j.owner, mine is not null as own
from job j left join _if_mine(j.owner) on true
where mine or j.id in (select id from _callable);

-- The runs that the current user may see. The planner inlines this as the caller, so that row-level security applies
-- and ORDER BY with LIMIT still uses the indexes, which a security_barrier view would prevent. For that, each
-- branch must remain a plain scan of one table, with no WHERE and no join.
create or replace function _visible_runs() returns table (
    id bigint, job text, state text, trigger text, description text, priority integer, params jsonb, result jsonb,
    error text, warnings integer, row_count bigint, attempt integer, parent bigint, item bigint, key text,
    created timestamptz, scheduled timestamptz, started timestamptz, completed timestamptz, node integer,
    owner text, run_by text, run_as text, exactly_once boolean, text_id bigint, checkpoint jsonb, job_id bigint,
    vars jsonb, refresh text
) language sql stable
begin atomic
    select id, job, (case when node is null then 'waiting' else 'running' end) collate "C", trigger, description,
           priority, params, null::jsonb, null::text, 0, null::bigint, attempt - (started is null)::integer, parent,
           item, key, created, scheduled, started, null::timestamptz, node, owner, run_by, run_as, null::boolean,
           text_id, checkpoint, job_id, vars, null::text collate "C"
    from _queue
    union all
    select id, job, state, trigger, description, priority, params, result, error, warnings, row_count, attempt, parent,
           item, key, created, scheduled, started, completed, node, owner, run_by, run_as, exactly_once, text_id,
           checkpoint, job_id, vars, refresh
    from _history;
end;

create or replace function can_access(run bigint) returns boolean language sql stable
return exists (select from _visible_runs() r where r.id = can_access.run);

-- Whether `who` may cancel, restart or clean up a run: seeing a job's ticks as its caller is not enough.
create or replace function _may_change(who text, owner text, run_by text) returns boolean language sql stable
return _acts_for(who, run_by) or _acts_for(who, owner);
-- Finding a job by name, and the nearest name when there is none.

create or replace function _edit_distance(a text, b text) returns integer
language plpgsql immutable set search_path = pgjobd, pg_temp as $$
declare
    x text[] := string_to_array(a, null);
    y text[] := string_to_array(b, null);
    above integer[] := array(select generate_series(0, cardinality(y)));
    here integer[];
begin
    for i in 1 .. cardinality(x) loop
        here := array[i];
        for j in 1 .. cardinality(y) loop
            here[j + 1] := least(above[j + 1] + 1, here[j] + 1, above[j] + (x[i] <> y[j])::integer);
        end loop;
        above := here;
    end loop;
    return above[cardinality(above)];
end
$$;

-- ' (did you mean "x"?)', or ''. Only names of about the same length that share their start or end are measured,
-- so that a typo stays cheap among many thousands.
create or replace function _did_you_mean(wanted text, names text[]) returns text language sql immutable
return coalesce((
    select format(' (did you mean "%s"?)', name)
    from (
        select name, _edit_distance(lower(wanted), lower(name)) as distance
        from (
            select name
            from unnest(names) name, lower(name) n, lower(left(wanted, 200)) w, greatest(length(w) / 2, 1) half
            where abs(length(name) - length(wanted)) <= 3
            order by left(n, half) = left(w, half) or right(n, half) = right(w, half) desc,
                     length(translate(n, w, '')) + length(translate(w, n, ''))
            limit 20
        ) likely
        offset 0
    ) measured
    where distance <= greatest(case when length(wanted) > 3 then 2 else 1 end, length(wanted) / 3)
    order by distance, name
    limit 1
), '');

create or replace function _may_submit(who text, j job) returns boolean language sql stable
return _acts_for(who, j.owner) or (j.callers <> '{}' and _is_member_of_any(who, j.callers));

-- The job that `who` means by `wanted`, which is a name or, where several owners use that name, 'owner/name'.
create or replace function _find_job(who text, wanted text) returns job language plpgsql stable as $$
declare
    matches job[];
    found_job job;
begin
    select * into found_job from job j where j.name = btrim(wanted) and j.owner = who;
    if found then
        return found_job;
    end if;
    -- A full name comes before other owners' plain names, or any of them could take it over by naming a job so.
    if strpos(wanted, '/') > 0 then
        select j.* into found_job
        from (
            select 0, btrim(wanted), _default_owner(who)
            union all
            select slash, substr(w, slash + 1), left(w, slash - 1)
            from btrim(wanted) w, generate_series(1, 64) slash where substr(w, slash, 1) = '/'
        ) meant (slash, name, owner),
        lateral (select * from job j where (j.name, j.owner) = (meant.name, meant.owner) offset 0) j
        where _may_submit(who, j::job)
        order by meant.slash limit 1;
        if found then
            return found_job;
        end if;
    end if;
    select array_agg(j) into matches from job j where j.name = btrim(wanted) and _may_submit(who, j);
    if cardinality(matches) = 1 then
        return matches[1];
    end if;

    select * into found_job from unnest(matches) j where j.owner = _default_owner(who);
    if found then
        return found_job;
    elsif matches is not null then
        raise ambiguous_alias using
            message = format('several owners have a job "%s"', wanted),
            hint = (select 'Use one of: ' || string_agg(j.owner || '/' || j.name, ', ') from unnest(matches) j);
    end if;
    raise undefined_object using message = format('there is no job "%s"%s', wanted,
        _did_you_mean(wanted, array(
            select n.name from job j, unnest(array[j.name, case when wanted ~ '[/.]' then j.owner || '/' || j.name end]) n (name)
            where _may_submit(who, j) and n.name is not null
        )));
end
$$;
-- Hints to the nodes, read by src/model/hint.rs. A lost hint costs time, never a run: a poll stands behind each.
-- PostgreSQL sends equal notifications of one transaction once.

create or replace function _hint(hint text) returns void language sql volatile
return pg_notify('pgjobd', hint);

-- The lane has a ready run with at least this id. Rounding the id down makes a loop of submits send few hints.
create or replace function _hint_ready(rank bigint, lane bigint, id bigint) returns void language sql volatile
return _hint('ready ' || rank::text || ' ' || lane::text || ' ' || (id & ~255::bigint)::text);

-- The poll finds a run that is due later than this in good time.
create or replace function _hint_waiting(rank bigint, lane bigint, id bigint, due timestamptz) returns void
language sql volatile
return case
    when due is null then _hint_ready(rank, lane, id)
    when due < clock_timestamp() + interval '5 seconds' then _hint('due')
end;
-- The record of who did what.

-- The run whose SQL this is. Anyone can set the variable, so it counts only for a run that has this login.
create or replace function _current_run() returns bigint language plpgsql stable as $$
declare
    claimed text := current_setting('pgjobd.run', true);
begin
    if claimed ~ '^\d{1,18}$' then
        return (select id from _queue where id = claimed::bigint and run_as = session_user and node is not null);
    end if;
    return null;
end
$$;

create or replace function _session_role() returns text language sql stable
return coalesce(nullif(current_setting('role'), 'none'), session_user);

create or replace function _audit_run(who text, action text, run bigint, owner text, job text) returns void
language sql volatile
begin atomic
    insert into _audit (role, owner, action, kind, name, run, by_run)
    values (who, owner, action, 'run', job, run, _current_run());
end;

create or replace function _audit_admin(action text, kind text, name text, message text) returns void
language sql volatile
begin atomic
    insert into _audit (role, owner, action, kind, name, message, by_run)
    values (current_user, _daemon_role(), action, kind, name, message, _current_run());
end;

-- An update records only the columns that changed.
create or replace function _audit_row() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    was jsonb := to_jsonb(old) - 'id';
    becomes jsonb := to_jsonb(new) - 'id';
begin
    if tg_op = 'UPDATE' then
        select jsonb_object_agg(key, value), jsonb_object_agg(key, becomes -> key) into was, becomes
        from jsonb_each(was)
        where value <> becomes -> key;
        if was is null then
            return null;
        end if;
    end if;
    insert into _audit (role, owner, action, kind, name, by_run, old, new)
    values (_session_role(), coalesce(old.owner, new.owner), lower(tg_op), tg_table_name,
            coalesce(new.name, old.name), _current_run(), was, becomes);
    return null;
end
$$;

create or replace trigger audit after insert or update or delete on job
for each row execute function _audit_row();

create or replace trigger audit after insert or update or delete on textresource
for each row execute function _audit_row();

-- TRUNCATE fires no row trigger.
create or replace function _audit_truncate() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    execute format($insert$
        insert into _audit (role, owner, action, kind, name, by_run, old)
        select _session_role(), owner, 'delete', %1$L, name, _current_run(), to_jsonb(t) - 'id' from %1$I t
    $insert$, tg_table_name);
    return null;
end
$$;

create or replace trigger audit_truncate before truncate on job
for each statement execute function _audit_truncate();

create or replace trigger audit_truncate before truncate on textresource
for each statement execute function _audit_truncate();

create or replace view audit with (security_barrier) as
select id, at, role, owner, action, kind, name, run, by_run, message, old, new, login
from _audit
where exists (select from _if_mine(owner));
-- Text resources, and the immutable versions that runs pin.

create or replace function _check_size(what text, bytes bigint, setting text) returns void
language plpgsql stable security definer set search_path = pgjobd, pg_temp as $$
declare
    most bigint := (select case setting when 'text' then max_text else max_params end from _setting);
begin
    if bytes > most then
        raise program_limit_exceeded using
            message = format('%s: %s bytes is over the limit of %s', what, bytes, pg_size_pretty(most)),
            hint = format('The daemon''s --max-%s sets the limit.', setting);
    end if;
end
$$;

-- Editors put a byte order mark before a file's text, and it is not part of the code.
create or replace function _code(value text) returns text language sql stable
return case when substr(convert_to(left(value, 1), 'UTF8'), 1, 3) = '\xefbbbf' then substr(value, 2) else value end;

-- Returns the id of this version, which is stored once.
create or replace function _store_text(owner text, name text, type text, value text) returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    code text := _code(value);
    hash text := left(encode(sha256(convert_to(type || ' ' || code, 'UTF8')), 'hex'), 20);
    stored bigint;
begin
    perform _check_size(format('text "%s"', name), octet_length(code), 'text');
    loop
        -- A version is kept for at least two days after its last use, so a daily write is enough.
        select t.id into stored from _text t
        where (t.name, t.owner, t.version) = (name, owner, hash) and t.used > now() - interval '1 day';
        exit when found;
        update _text t set used = now()
        where (t.name, t.owner, t.version) = (name, owner, hash)
        returning t.id into stored;
        exit when found;
        insert into _text (owner, name, type, version, value) values (owner, name, type, hash, code)
        on conflict do nothing
        returning id into stored;
        exit when found;
    end loop;
    return stored;
end
$$;

-- The version of a script that the run's tree goes by: the one that any part of it first got. Null if there is none.
create or replace function _require(run_id bigint, of_owner text, wanted text) returns bigint language plpgsql as $$
declare
    root_id bigint := coalesce((select l.root from _lane l where l.id = (select q.lane from _queue q where q.id = run_id)), run_id);
begin
    -- Whatever this leads to is committed later, and so brings it to the disk.
    set local synchronous_commit = off;
    insert into _required
    select root_id, name, text_id from _resource
    where (name, owner, type) = (wanted, of_owner, 'script') and text_id is not null and exists (select from _queue where id = root_id)
    on conflict do nothing;
    return (select text_id from _required where (run, name) = (root_id, wanted));
end
$$;

-- Records what a `url` row's file holds, or why it could not be read. An unreadable file keeps the last good text.
create or replace function _resolve_url(owner text, name text, url text, value text, problem text) returns void
language plpgsql as $$
#variable_conflict use_variable
begin
    update _resource r
    set text_id = case when value is null then r.text_id else _store_text(owner, name, r.type, value) end,
        problem = problem
    where (r.name, r.owner) = (name, owner)
      and exists (select from textresource t where (t.name, t.owner, t.method, t.value) = (name, owner, 'url', url));
    perform _hint('survey');
end
$$;

create or replace function _textresource_defaults() returns trigger
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    new.uuid := coalesce(new.uuid, gen_random_uuid());
    new.name := btrim(new.name);
    new.type := lower(btrim(new.type));
    new.method := coalesce(lower(btrim(new.method)), 'inline');
    new.owner := _owner_for(current_user, new.owner);
    if new.method = 'url' and not _is_admin(current_user) then
        raise insufficient_privilege using message = 'only an administrator may write a text resource with method url';
    end if;
    perform _check_size(format('text "%s"', new.name), octet_length(new.value), 'text');
    return new;
end
$$;

create or replace trigger defaults before insert or update on textresource
for each row execute function _textresource_defaults();

-- The penalty on the scan of `_setting` would otherwise have that query compiled at every call.
create or replace function _textresource_changed() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    if tg_op = 'TRUNCATE' then
        delete from _resource;
        return null;
    elsif (old.name, old.owner, old.type, old.method, old.value)
        = (new.name, new.owner, new.type, new.method, new.value) then
        return null;
    end if;
    if tg_op <> 'INSERT' then
        delete from _resource where (name, owner) = (old.name, old.owner);
    end if;
    if tg_op <> 'DELETE' then
        insert into _resource (name, owner, type, text_id)
        values (new.name, new.owner, new.type,
                case when new.method = 'inline' then _store_text(new.owner, new.name, new.type, new.value) end);
        perform _hint(case new.method when 'url' then 'url' else 'survey' end);
    end if;
    return null;
end
$$;

create or replace trigger changed after insert or update or delete on textresource
for each row execute function _textresource_changed();

create or replace trigger truncated after truncate on textresource
for each statement execute function _textresource_changed();

-- Catches up with text resources that were written while triggers were off, as in a restore or by replication.
create or replace function _reload_texts() returns void language plpgsql as $$
declare
    stale record;
begin
    delete from _resource r where not exists (select from textresource t where (t.name, t.owner) = (r.name, r.owner));
    -- The lock keeps a writer from storing a newer version in between.
    for stale in
        select t.*, octet_length(t.value) <= (select max_text from _setting) as fits
        from textresource t
        left join _resource r on (r.name, r.owner) = (t.name, t.owner)
        left join _text x on x.id = r.text_id
        where r.type is distinct from t.type or (t.method = 'inline' and x.value is distinct from _code(t.value))
        for share of t skip locked
    loop
        insert into _resource (name, owner, type, text_id, problem)
        values (stale.name, stale.owner, stale.type,
                case when stale.method = 'inline' and stale.fits
                     then _store_text(stale.owner, stale.name, stale.type, stale.value) end,
                case when not stale.fits then 'its text is over the limit that --max-text sets' end)
        on conflict (name, owner) do update set type = excluded.type, text_id = excluded.text_id, problem = excluded.problem;
        perform _hint(case stale.method when 'url' then 'url' else 'survey' end);
    end loop;
end
$$;
-- The graph that `after` and `sources` make. It is read from the jobs as they are, so it is never out of date.

-- The shortest way from a job back to itself, as 'a -> b -> a'. There must be one.
create or replace function _cycle(j job, with_after boolean) returns text
language plpgsql stable set search_path = pgjobd, pg_temp as $$
declare
    paths jsonb := jsonb_build_object(j.name, j.name);
    seen text[] := '{}';
begin
    loop
        select jsonb_object_agg(name, path), seen || array_agg(name) into paths, seen
        from (
            select e.name, min(p.value || ' -> ' || e.name) as path
            from jsonb_each_text(paths) p
            join job u on (u.name, u.owner) = (p.key, j.owner),
            unnest(u.sources || case when with_after then u.after end) e (name)
            where e.name <> all (seen)
            group by e.name
        ) reached;
        exit when paths is null or paths ? j.name;
    end loop;
    return paths ->> j.name;
end
$$;

-- The caller's jobs that lie on a cycle or between two, in time proportional to the graph's size: those that are left
-- when jobs with nothing above them are taken away again and again, and then those with nothing below.
create or replace function _tangled_jobs() returns bigint[]
language plpgsql stable set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    ids bigint[] := array(select id from job where after <> '{}' or sources <> '{}' order by id);
    gone boolean[] := array_fill(false, array[cardinality(ids)]);
    -- The two ends of each edge, as places in `ids`.
    tails integer[];
    heads integer[];
    incoming integer[];
    -- For each job, a linked list of the edges that leave it.
    first_edge integer[];
    next_edge integer[];
    free integer[];
    top integer;
    edge integer;
begin
    select array_agg(width_bucket(u.id, ids)), array_agg(width_bucket(d.id, ids)) into tails, heads
    from job d, unnest(d.sources || d.after) e (name),
         lateral (select * from job u where (u.name, u.owner) = (e.name, d.owner) offset 0) u
    where d.id = any (ids) and (u.after <> '{}' or u.sources <> '{}');
    if tails is null then
        return '{}';
    end if;
    for direction in 1 .. 2 loop
        incoming := array_fill(0, array[cardinality(ids)]);
        first_edge := incoming;
        next_edge := array_fill(0, array[cardinality(tails)]);
        for e in 1 .. cardinality(tails) loop
            continue when gone[tails[e]] or gone[heads[e]];
            incoming[heads[e]] := incoming[heads[e]] + 1;
            next_edge[e] := first_edge[tails[e]];
            first_edge[tails[e]] := e;
        end loop;
        free := array_positions(incoming, 0);
        top := cardinality(free);
        while top > 0 loop
            gone[free[top]] := true;
            edge := first_edge[free[top]];
            top := top - 1;
            while edge > 0 loop
                incoming[heads[edge]] := incoming[heads[edge]] - 1;
                if incoming[heads[edge]] = 0 then
                    top := top + 1;
                    free[top] := heads[edge];
                end if;
                edge := next_edge[edge];
            end loop;
        end loop;
        select heads, tails into tails, heads;
    end loop;
    return array(select ids[place] from unnest(array_positions(gone, false)) place);
end
$$;

-- What is wrong with a job's own edges, or null. It runs as the caller, and so tells a tenant of its own jobs only.
create or replace function _graph_problem(job_id bigint, with_after boolean, tangled boolean default true) returns text
language plpgsql stable set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    j job;
    names text[];
    e record;
begin
    select * into j from job where id = job_id;
    names := j.sources || case when with_after then j.after end;
    if not j.dataset and j.sources <> '{}' then
        return 'it has sources but is no dataset: set dataset = true, or use after';
    elsif j.dataset and j.type = 'sql' and j.database <> current_database() then
        return 'a SQL dataset must run in the daemon''s own database: read the other one with a script';
    end if;
    for e in
        select n.name, (select u.dataset from job u where (u.name, u.owner) = (n.name, j.owner)) as dataset
        from unnest(names) n (name)
    loop
        if e.dataset is null then
            return format('it depends on a job that does not exist: %s -> %s%s', j.name, e.name,
                          _did_you_mean(e.name, array(select u.name from job u where u.owner = j.owner and u.id <> j.id)));
        elsif not e.dataset and e.name = any (j.sources) then
            return format('one of its sources is no dataset: %s -> %s; set dataset = true there, or use after', j.name, e.name);
        end if;
    end loop;
    if not tangled then
        return null;
    elsif exists (
        with recursive above (name) as (
            select unnest(names)
            union
            select unnest((select u.sources || case when with_after then u.after end
                           from job u where (u.name, u.owner) = (above.name, j.owner)))
            from above
        )
        select from above where name = j.name
    ) then
        return 'it depends on itself: ' || _cycle(j, with_after);
    end if;
    return null;
end
$$;

-- A list of names as people type it: trimmed, and without blanks or repeats.
create or replace function _name_list(names text[]) returns text[] language sql immutable
return case when coalesce(names, '{}') = '{}' then '{}' else array(
    select btrim(name) from unnest(names) with ordinality n (name, position)
    where btrim(name) <> '' group by 1 order by min(position)
) end;
-- Jobs: their defaults, what follows from a change, and what keeps one from running.

create or replace function _check_params(params jsonb) returns jsonb language plpgsql stable as $$
declare
    bytes bigint := octet_length(params::text);
begin
    if jsonb_typeof(params) <> 'object' then
        raise invalid_parameter_value using
            message = format('params must be a JSON object, not %s', jsonb_typeof(params)),
            hint = 'Wrap the value: {"value": ...}';
    elsif bytes > 1024 then
        perform pgjobd._check_size('params', bytes, 'params');
    end if;
    return params;
end
$$;

create or replace function _job_defaults() returns trigger
language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    caller text;
begin
    new.uuid := coalesce(new.uuid, gen_random_uuid());
    new.name := btrim(new.name);
    new.type := lower(btrim(new.type));
    if new.interval !~* '^\s*(every|cron\s*:)' then
        raise check_violation using message = format(
            'job "%s": interval must start with every or cron:, so write %s', new.name, case
                when new.interval ~ '^\s*$' then 'null for a job that runs on demand'
                when new.interval ~* '^\s*(@\w+|[\d*]\S*(\s+\S+){4,6})\s*$' then quote_literal('cron:' || btrim(new.interval))
                when new.interval ~* '^\s*(hour|dai|week|month|year)ly\s*$' then quote_literal('cron:@' || btrim(new.interval))
                when new.interval ~* '^\s*\d+\s*(sec|min|h(ou)?r|day)\w*\s*$' then quote_literal('every ' || btrim(new.interval))
                else $x$for example 'every 5 minutes' or 'cron:0 3 * * *'$x$
            end);
    end if;
    new.enabled := coalesce(new.enabled, true);
    new.resource := nullif(btrim(new.resource), '');
    new.timezone := coalesce(btrim(new.timezone), 'UTC');
    new.catch_up := coalesce(lower(btrim(new.catch_up)), 'once');
    new.params := _check_params(coalesce(nullif(new.params, 'null'), '{}'));
    new.retries := coalesce(new.retries, 0);
    new.on_crash := coalesce(lower(btrim(new.on_crash)), 'retry');
    new.priority := coalesce(new.priority, 0);
    new.owner := _owner_for(current_user, new.owner);
    new.callers := coalesce(new.callers, '{}');
    if new.callers <> coalesce(old.callers, '{}') then
        -- No error, since jobs may be deployed before their callers' roles are made.
        foreach caller in array new.callers loop
            if not exists (select from pg_roles where rolname = caller) then
                raise warning 'job "%": its caller "%" is not a role%', new.name, caller,
                    _did_you_mean(caller, array(select rolname::text from pg_roles));
            end if;
        end loop;
    end if;
    new.database := nullif(btrim(new.database), '');
    new.on_failure := nullif(btrim(new.on_failure), '');
    new.after := _name_list(new.after);
    new.dataset := coalesce(new.dataset, false);
    new.sources := _name_list(new.sources);
    new.vars := _name_list(new.vars);
    -- With a new owner it is a new job, so that no waiting run executes one role's text as another.
    new.id := case when new.owner = old.owner then old.id else nextval('_lane_id') end;
    return new;
end
$$;

create or replace trigger defaults before insert or update on job
for each row execute function _job_defaults();

create or replace function _slots(concurrency integer, schedule text) returns integer language sql immutable
return coalesce(concurrency, case when schedule is not null then 1 end);

-- The latest run of a job that was not skipped, from the id `since` on, as far as the caller can see. Retention spares it.
-- With ANY for =, the job stays in the ORDER BY, which then only the job's index serves.
-- COALESCE hides how selective the test is: with many jobs, the planner would expect one row and sort them all.
create or replace function _last_run(job_id bigint, job_name text, since bigint default 0)
returns table (id bigint, state text, at timestamptz, error text, warnings integer) language sql stable
begin atomic
    select h.id, h.state, coalesce(h.started, h.completed), h.error, h.warnings from _history h
    where h.job = any (array[job_name]) and h.id >= since and h.parent is null
      and coalesce(h.job_id = _last_run.job_id and h.state <> 'skipped', false)
    order by h.job desc, h.id desc limit 1;
end;

create or replace function _jobs_added(ids bigint[]) returns void language sql volatile
begin atomic
    insert into _lane (id, job_id) select id, id from unnest(ids) id on conflict do nothing;
end;

create or replace function _jobs_removed(ids bigint[]) returns void language plpgsql as $$
begin
    if cardinality(ids) > 0 then
        insert into _change (job_id) select unnest(ids);
        perform _cancel(array(
            select id from _queue where lane in (select unnest(ids)) and node is null order by id for update
        ), 'its job was deleted');
    end if;
end
$$;

create or replace function _jobs_changed() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    if tg_op = 'INSERT' then
        perform _jobs_added(array(select id from new_rows));
        insert into _change (job_id) select id from new_rows where "interval" is not null;
    elsif tg_op = 'DELETE' then
        perform _jobs_removed(array(select id from old_rows));
    else
        perform _jobs_removed(array(select id from _lane where id = job_id));
    end if;
    perform _hint('changed');
    return null;
end
$$;

create or replace trigger inserted after insert on job referencing new table as new_rows
for each statement execute function _jobs_changed();

create or replace trigger deleted after delete on job referencing old table as old_rows
for each statement execute function _jobs_changed();

create or replace trigger truncated after truncate on job
for each statement execute function _jobs_changed();

create or replace function _job_updated() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    if new.id <> old.id then
        perform _jobs_removed(array[old.id]), _jobs_added(array[new.id]);
    elsif new.name <> old.name then
        update _lane set last_run = coalesce((select r.id from _last_run(old.id, old.name) r), last_run) where id = new.id;
    end if;
    -- A run with a caller's rights has pinned its text, but there the same names would mean other objects.
    if new.database is distinct from old.database then
        perform _cancel(array(
            select id from _queue where lane = new.id and run_as <> owner and not canceled order by id for update
        ), 'its job was moved to another database');
    end if;
    if _slots(old.concurrency, old.interval) is null and _slots(new.concurrency, new.interval) is not null then
        update _lane
        set holders = array(select q.id from _queue q where q.lane = new.id and (q.node is not null or q.continued))
        where id = new.id;
    end if;
    if (new.id, new.interval, new.timezone, new.enabled)
        is distinct from (old.id, old.interval, old.timezone, old.enabled) then
        insert into _change (job_id) values (new.id);
    end if;
    perform _hint('changed');
    return null;
end
$$;

create or replace trigger updated after update on job
for each row execute function _job_updated();

-- Each job with its current text, and `problem`: why none of its runs can start. `listed_problem` is the same for
-- queries over many jobs: it looks for cycles once in the whole graph, and not above each job.
create or replace view _job as
select j.id, j.name, j.owner, j.type, j.interval, j.timezone, j.enabled, j.catch_up, j.params, j.priority, j.timeout,
       j.retries, j.on_crash, j.database, _slots(j.concurrency, j.interval) as slots, r.text_id,
       case when r.type is null then coalesce(j.resource, j.name) end as missing_text,
       coalesce(p.problem, case when p.in_graph then _graph_problem(j.id, true) end) as problem,
       coalesce(p.problem, case when p.in_graph then
           _graph_problem(j.id, true, j.id = any ((select _tangled_jobs())::bigint[]))
       end) as listed_problem,
       j.dataset, j.dataset or j.after <> '{}' as ticks_in_graph, j.on_failure, j.callers
from job j
left join lateral (
    select * from _resource r where (r.name, r.owner) = (coalesce(j.resource, j.name), j.owner) offset 0
) r on true,
lateral (
    select case
        when to_regrole(quote_ident(j.owner)) is null then
            format('its owner, role "%s", does not exist: give the job and its text another owner', j.owner)
        when not has_schema_privilege(j.owner, 'pgjobd', 'usage') then
            format('its owner has no access: call pgjobd.grant_access(%L)', j.owner)
        when r.type is null then
            format('its text is missing: insert a textresource named "%s"', coalesce(j.resource, j.name))
        when r.type <> j.type then
            format('its type is %s but that of its text resource is %s: make them the same', j.type, r.type)
        when r.text_id is null then
            coalesce(r.problem, 'its text has not been read yet: start a node with --modules')
        else (select l.problem from _login l where (l.role, l.database) = (j.owner, coalesce(j.database, '')))
    end as problem, j.dataset or j.after <> '{}' or j.sources <> '{}' as in_graph
) p;

-- The rules that each lane's runs go by. OFFSET 0 keeps each lookup an index probe whatever the statistics say.
create or replace view _rule as
select l.id as lane, l.holders, l.closed, j.name as job, j.enabled, j.problem, j.text_id, j.timeout, j.database,
       l.job_id is not null and j.id is null as orphaned,
       case when l.id = l.job_id then j.slots else l.slots end as slots,
       coalesce(l.retries, j.retries, 0) as retries,
       coalesce(j.on_crash, 'retry') as on_crash,
       (l.id > 0 and (j.dataset or l.id <> l.job_id)) is true as dataset
from _lane l
left join lateral (select * from _job j where j.id = l.job_id offset 0) j on true;

create or replace function schedule(name text, schedule text, text text, type text default 'sql') returns uuid
language plpgsql set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
declare
    job_uuid uuid;
begin
    insert into textresource (name, type, value) values ($1, $4, $3)
    on conflict (name, owner) do update set type = excluded.type, method = 'inline', value = excluded.value;
    insert into job (name, type, "interval") values ($1, $4, $2)
    on conflict (name, owner) do update set type = excluded.type, "interval" = excluded.interval, resource = null
    returning uuid into job_uuid;
    return job_uuid;
end
$$;

-- Deletes a job and the text of its name, unless another job uses that.
create or replace function unschedule(name text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    meant record := find_job($1);
    brought_by text;
    dependents text;
begin
    -- Or else an administrator's second call would delete a tenant's job of the same name.
    if meant.name = btrim($1) and (meant.owner in (current_user, _default_owner(current_user))) is not true then
        raise undefined_object using message = format('you have no job "%s", but role "%s" has', meant.name, meant.owner),
            hint = format('If you mean that one, write %L.', meant.owner || '/' || meant.name);
    end if;
    select m.module into brought_by from _module_job m
    where m.owner = meant.owner and m.uuid = (select j.uuid from job j where (j.name, j.owner) = (meant.name, meant.owner));
    if found then
        raise object_not_in_prerequisite_state using
            message = format('job "%s" belongs to module "%s", whose next install would bring it back', meant.name, brought_by),
            hint = 'Disable the job (set enabled = false), or take it out of the module.';
    end if;
    delete from job j where (j.name, j.owner) = (meant.name, meant.owner);
    if not found then
        raise insufficient_privilege using message = 'only a job''s owner may delete it';
    end if;
    delete from textresource t
    where (t.name, t.owner) = (meant.name, meant.owner)
      and not exists (select from job j where (j.resource, j.owner) = (t.name, t.owner));
    select string_agg('"' || j.name || '"', ', ' order by j.name) into dependents
    from job j where j.owner = meant.owner and (meant.name = any (j.after) or meant.name = any (j.sources));
    if dependents is not null then
        raise warning 'job "%" is still in the after or sources of %, which cannot run until you take it out', meant.name, dependents;
    end if;
end
$$;

-- Two of pg_cron's forms, for the advice alone. An untyped argument still means a name, as PostgreSQL prefers text.
create or replace function schedule(schedule text, command text) returns uuid
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    raise invalid_parameter_value using message = 'schedule takes a name, a schedule and a text',
        hint = $x$For example: schedule('nightly', 'cron:0 3 * * *', 'select 1')$x$;
end
$$;

create or replace function unschedule(job_id bigint) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    raise invalid_parameter_value using message = 'unschedule takes a job''s name, not a number',
        hint = 'The names are in pgjobd.job_status. Put the name in single quotes.';
end
$$;
-- Large params are kept apart, so that they are not copied when their run moves to the history, and as text, since
-- printing them costs more than all else that a quick run does. The run's own column is then null, and its readers
-- write `coalesce(params, _large_params(id))`. The same goes for params that a caller must not see in full.

-- What is no object stays as it is, for `_check_params` to refuse.
create or replace function _merged_params(defaults jsonb, given jsonb) returns jsonb language sql immutable
return case when jsonb_typeof(given) = 'object' then case when defaults <> '{}' then defaults || given else given end
            else coalesce(nullif(given, 'null'), defaults, '{}') end;

-- Whether a run of this role's would show it params of the job that are not its to read.
create or replace function _hides_params(j job, who text) returns boolean language plpgsql stable as $$
begin
    return (j.params <> '{}' and not _acts_for(who, j.owner)) is true;
end
$$;

create or replace function _set_aside(run bigint, params jsonb, shown jsonb) returns jsonb language plpgsql as $$
declare
    printed text := params;
begin
    perform _check_size('params', octet_length(printed), 'params');
    insert into _params values (run, shown, printed);
    return null;
end
$$;

-- Checks a new run's params, and returns what its column gets.
create or replace function _stored_params(run bigint, params jsonb, shown jsonb) returns jsonb language sql volatile
return case when (shown is not null or pg_column_size(params) > 8192) and jsonb_typeof(params) = 'object'
            then _set_aside(run, params, shown) else _check_params(params) end;

-- What a tick's column gets if its job has callers, who see the tick. It checks nothing, as that would fail other ticks.
create or replace function _hidden_params(run bigint, params jsonb) returns jsonb language plpgsql as $$
begin
    insert into _params values (run, '{}', params);
    return null;
end
$$;

-- As `_stored_params`, for a queued run that gets other params.
create or replace function _replace_params(q _queue, j job, given jsonb) returns jsonb language plpgsql as $$
begin
    delete from _params where run = q.id;
    return _stored_params(q.id, _merged_params(j.params, given), case when _hides_params(j, q.run_by) then given end);
end
$$;

create or replace view _visible_params with (security_barrier) as
select p.run, case when _acts_for(current_user, r.owner) then p.value when r.trigger = 'schedule' then '{}'
                   else coalesce(p.shown::text, p.value) end as value
from _params p, lateral (select r.owner, r.trigger from _visible_runs() r where r.id = p.run offset 0) r;

-- A function, so that no query on `run` is charged for it with every row.
create or replace function _large_params(run_id bigint) returns jsonb
language plpgsql stable cost 1 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    return (select value::jsonb from _visible_params where run = run_id);
end
$$;
-- Putting runs in the queue.

-- Lower starts first. A tick goes before other runs of its priority.
create or replace function _rank(priority integer, trigger text) returns bigint language sql immutable
return -2 * priority::bigint - (trigger = 'schedule')::integer;

create or replace function _stage_for(due timestamptz) returns _stage language sql immutable
return case when due is null then 'ready'::_stage else 'deferred'::_stage end;

-- When a run that is to start at `run_at` is due: null if it already is.
create or replace function _due_for(run_at timestamptz) returns timestamptz language plpgsql as $$
begin
    if not isfinite(run_at) then
        raise invalid_parameter_value using message = 'run_at must be a finite time';
    end if;
    return case when run_at > clock_timestamp() then run_at end;
end
$$;

-- Queues one run. `j` may hold no more than an owner, for a one-off text.
create or replace function _enqueue(
    j job, who text, params jsonb, trigger text default 'submit', run_at timestamptz default null,
    key text default null, priority integer default null, description text default null,
    text_id bigint default null, entry text default null, run_as text default null
) returns bigint language plpgsql as $$
#variable_conflict use_variable
declare
    run bigint := nextval('_run_id');
    earlier bigint;
    shown jsonb;
    tenant text := '';
    lane bigint := coalesce(j.id, 0);
    rank bigint := _rank(coalesce(priority, j.priority, 0), trigger);
    created timestamptz := clock_timestamp();
    due timestamptz;
begin
    if run_at is not null then
        due := _due_for(run_at);
    end if;
    if octet_length(key) > 1000 or octet_length(description) > 10000 then
        raise program_limit_exceeded using message = 'a key may have at most 1000 bytes, and a description 10000';
    elsif entry is not null and j.type <> 'script' then
        raise invalid_parameter_value using message = 'entry names a function of a script, and this is SQL';
    end if;
    if (who <> j.owner and _hides_params(j, who)) or (trigger = 'schedule' and j.callers <> '{}' and j.params <> '{}') then
        shown := _merged_params('{}', params);
    end if;
    params := _merged_params(j.params, params);

    while key is not null loop
        if who <> j.owner then
            tenant := case when _acts_for(who, j.owner) then '' else coalesce(_default_owner(who), who) end;
        end if;
        insert into _key (job_id, key, tenant, run) values (j.id, key, tenant, run) on conflict do nothing;
        exit when found;
        select k.run into earlier from _key k where (k.job_id, k.key, k.tenant) = (j.id, key, tenant);
        if found then
            return earlier;
        end if;
    end loop;

    insert into _queue (id, lane, rank, created, scheduled, job_id, text_id, due, stage, priority, job, owner,
                        trigger, run_by, run_as, params, description, key, entry)
    values (run, lane, rank, created, coalesce(run_at, created), j.id, text_id, due, _stage_for(due),
            coalesce(priority, j.priority, 0), j.name, j.owner, trigger, who, coalesce(run_as, j.owner),
            _stored_params(run, params, shown), description, key, entry);
    if current_setting('pgjobd.run', true) <> '' then
        perform _submitted_by_run(array[run]);
    end if;
    perform _hint_waiting(rank, lane, run, due);
    return run;
end
$$;

create or replace function submit(
    job text, params jsonb default '{}', run_at timestamptz default null, key text default null,
    priority integer default null, description text default null, version text default null,
    entry text default null, run_as text default null, caller _caller default _me()
) returns bigint language plpgsql security definer
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
#variable_conflict use_variable
declare
    who text := _role_of(caller);
    j job := _find_job(who, job);
    pinned bigint;
begin
    if version is not null then
        if not _acts_for(who, j.owner) then
            raise insufficient_privilege using message = 'only a job''s owner may run an earlier text';
        end if;
        select t.id into pinned from _text t
        where (t.name, t.owner, t.version, t.type) = (coalesce(j.resource, j.name), j.owner, btrim(version), j.type);
        if not found then
            raise undefined_object using message = format('job "%s" has no text of version "%s"', j.name, version),
                hint = 'The column "version" of pgjobd.run shows the versions that have run.';
        end if;
    end if;
    if entry is not null and not _acts_for(who, j.owner) then
        raise insufficient_privilege using message = 'only a job''s owner may choose its entry';
    end if;
    if run_as <> j.owner then
        perform _runs_as(who, run_as);
        -- Pinned now, so that the owner cannot swap the text that will have this role's rights.
        pinned := coalesce(pinned, (select r.text_id from _job r where r.id = j.id));
        if pinned is null then
            raise object_not_in_prerequisite_state using message = format('job "%s" has no text yet', j.name);
        end if;
    end if;
    return _enqueue(j, who, params, 'submit', run_at, key, priority, description, pinned, entry, run_as);
end
$$;

-- Returns the ids in the order of `params`.
create or replace function submit_many(job text, params jsonb[], caller _caller default _me()) returns bigint[]
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
#variable_conflict use_variable
declare
    who text := _role_of(caller);
    j job := _find_job(who, job);
    rank bigint := _rank(j.priority, 'submit');
    created timestamptz := clock_timestamp();
    hides boolean := _hides_params(j, who);
    ids bigint[];
begin
    with added as (
        insert into _queue (id, lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params)
        select run, j.id, rank, created, created, j.id, j.priority, j.name, j.owner, 'submit', who, j.owner,
               _stored_params(run, merged, shown)
        from (
            select nextval('_run_id') as run, _merged_params(j.params, p) as merged,
                   case when hides then _merged_params('{}', p) end as shown
            from unnest(params) p offset 0
        ) given
        returning id
    )
    select coalesce(array_agg(id), '{}') into ids from added;
    if ids <> '{}' then
        perform _hint_ready(rank, j.id, ids[1]), _submitted_by_run(ids);
    end if;
    return ids;
end
$$;

create or replace function submit_text(
    type text, text text, params jsonb default '{}', entry text default null, run_as text default null,
    caller _caller default _me()
) returns bigint language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    who text := _role_of(caller);
    j job;
begin
    j.type := lower(btrim($1));
    j.owner := _runs_as(who, run_as);
    if (j.type in ('sql', 'script') and $2 is not null) is not true then
        raise invalid_parameter_value using message = 'type must be sql or script, and text must not be null';
    end if;
    return _enqueue(j, who, params, text_id => _store_text(j.owner, '', j.type, $2), entry => entry);
end
$$;
-- Turning due times into runs. The nodes compute the times; these functions apply them only if the row is still as
-- the node saw it, so any number of nodes may try.

-- Records dropped ticks: one skipped run for each stretch with the same reason. The caller has locked the schedules.
create or replace function _skip(
    job_ids bigint[], counts bigint[], firsts timestamptz[], lasts timestamptz[], reasons text[]
) returns void language plpgsql as $$
declare
    s record;
begin
    for s in
        select d.*, (select x.skip_run from _schedule x where x.job_id = d.job_id) as open_run
        from unnest(job_ids, counts, firsts, lasts, reasons) d (job_id, ticks, first_tick, last_tick, reason)
    loop
        update _history
        set row_count = row_count + s.ticks, completed = clock_timestamp(),
            result = result || jsonb_build_object('ticks', row_count + s.ticks, 'last', s.last_tick)
        where id = s.open_run and error = s.reason;
        continue when found;

        with added as (
            insert into _history (id, created, scheduled, completed, job_id, row_count, priority, attempt, warnings,
                                  state, job, owner, trigger, run_by, run_as, params, result, error)
            select nextval('_run_id'), clock_timestamp(), s.first_tick, clock_timestamp(), j.id, s.ticks, j.priority,
                   0, 0, 'skipped', j.name, j.owner, 'schedule', j.owner, j.owner, '{}',
                   jsonb_build_object('ticks', s.ticks, 'first', s.first_tick, 'last', s.last_tick), s.reason
            from job j
            where j.id = s.job_id
            returning id
        )
        update _schedule set skip_run = (select id from added) where job_id = s.job_id;
    end loop;
end
$$;

-- For each job: `missed` ticks from `seen` to `last_missed` are dropped, `tick` (if any) runs, and `next` follows.
-- `job_ids` is sorted. Returns how many schedules moved on.
create or replace function _fire(
    job_ids bigint[], seen timestamptz[], missed bigint[], last_missed timestamptz[], ticks timestamptz[],
    nexts timestamptz[], missed_reason text
) returns integer language plpgsql as $$
declare
    moment timestamptz := clock_timestamp();
    locked bigint[];
    dropped record;
begin
    if (select paused_until > moment from _setting) then
        return 0;
    end if;
    locked := array(
        select s.job_id
        from unnest(job_ids, seen, last_missed, ticks) d (job_id, seen, last_missed, tick),
        lateral (
            select * from _schedule s where s.job_id = d.job_id and (s.next_tick = d.seen) is true
            for update skip locked
        ) s
        where coalesce(d.tick, d.last_missed) <= moment
          and (select j.enabled and (j.interval, j.timezone) = (s.interval, s.timezone) from job j where j.id = s.job_id)
    );

    if 0 < any (missed) then
        perform _skip(array_agg(id), array_agg(missed[i]), array_agg(seen[i]), array_agg(last_missed[i]),
                      array_agg(missed_reason))
        from unnest(locked) id, width_bucket(id, job_ids) i
        where missed[i] > 0;
    end if;

    with due as materialized (
        select j.id as job_id, j.name, j.owner, j.params, j.callers, j.priority, _rank(j.priority, 'schedule') as rank,
               ticks[i] as tick, w.waiting, r.reason,
               case when ticks[i] is not null and r.reason is null and not j.ticks_in_graph then nextval('_run_id') end as run
        from unnest(locked) id, width_bucket(id, job_ids) i,
        lateral (select j.*, case j.catch_up when 'all' then 1000 else 1 end as most from _job j where j.id = id.id offset 0) j,
        lateral (
            select case when cardinality(s.ticks) < j.most then s.ticks else array(
                select q.id from _queue q where q.id = any (s.ticks) and q.node is null and not q.continued
            ) end as waiting
            from _schedule s where s.job_id = id.id offset 0
        ) w,
        lateral (select coalesce(j.problem, case
            when cardinality(w.waiting) >= j.most then 'an earlier tick was still waiting to start'
        end) as reason offset 0) r
    ), queued as (
        insert into _queue (id, lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params)
        select run, job_id, rank, moment, tick, job_id, priority, name, owner, 'schedule', owner, owner,
               case when callers <> '{}' and params <> '{}' then _hidden_params(run, params) else params end
        from due
        where run is not null
    ), moved as (
        -- An upsert, since it finds each row by its key whatever the planner believes of the table's size.
        insert into _schedule as s (job_id, "interval", timezone, next_tick, last_tick, ticks, skip_run)
        select job_id, '', '', nexts[i], coalesce(tick, last_missed[i]), array_remove(waiting || run, null), run
        from due, width_bucket(job_id, job_ids) i
        on conflict (job_id) do update
        set next_tick = excluded.next_tick, last_tick = excluded.last_tick, ticks = excluded.ticks,
            skip_run = case when excluded.skip_run is null then s.skip_run end
    )
    select array_agg(job_id) filter (where reason is not null) as job_ids,
           array_agg(tick) filter (where reason is not null) as ticks,
           array_agg(reason) filter (where reason is not null) as reasons,
           array_agg(job_id) filter (where reason is null and run is null) as graph_jobs,
           array_agg(tick) filter (where reason is null and run is null) as graph_ticks,
           count(case when run is not null then _hint_ready(rank, job_id, run)::text end)
    into dropped
    from due
    where tick is not null;

    if dropped.job_ids is not null then
        perform _skip(dropped.job_ids, array_fill(1::bigint, array[cardinality(dropped.job_ids)]),
                      dropped.ticks, dropped.ticks, dropped.reasons);
    end if;
    if dropped.graph_jobs is not null then
        perform _graph_ticks(dropped.graph_jobs, dropped.graph_ticks);
    end if;
    return cardinality(locked);
end
$$;

-- Takes the changes off the list and stores each job's next tick, unless the job has changed again.
-- `missed` ticks of the old schedule, from `seen` to `last_missed`, had come due before the change.
create or replace function _reschedule(
    change_ids bigint[], job_ids bigint[], intervals text[], timezones text[], enableds boolean[],
    nexts timestamptz[], problems text[], seen timestamptz[], missed bigint[], last_missed timestamptz[]
) returns void language plpgsql as $$
declare
    taken bigint;
begin
    with gone as (delete from _change where id = any (change_ids) returning id)
    select count(*) into taken from gone;
    if taken < cardinality(change_ids) then
        raise serialization_failure using message = 'another node has taken these changes';
    end if;

    if 0 < any (missed) then
        perform _skip(array_agg(d.job_id), array_agg(d.missed), array_agg(d.seen), array_agg(d.last_missed),
                      array_agg('the job was disabled or rescheduled before they could run'::text))
        from unnest(job_ids, seen, missed, last_missed) d (job_id, seen, missed, last_missed),
        lateral (select from _schedule s where s.job_id = d.job_id and (s.next_tick = d.seen) is true for update) s
        where d.missed > 0;
    end if;

    insert into _schedule as s (job_id, "interval", timezone, next_tick, problem)
    select d.job_id, d.schedule, d.timezone, d.next_tick, d.problem
    from unnest(job_ids, intervals, timezones, enableds, nexts, problems)
        d (job_id, schedule, timezone, enabled, next_tick, problem)
    where (select (j.interval, j.timezone, j.enabled) = (d.schedule, d.timezone, d.enabled) from job j where j.id = d.job_id)
    on conflict (job_id) do update
    set "interval" = excluded.interval, timezone = excluded.timezone, problem = excluded.problem, skip_run = null,
        -- A tick that fired since the node looked must not come again. One in the future is from before the clock was set back.
        next_tick = case when s.last_tick between excluded.next_tick and now() + interval '1 minute' then s.next_tick
                         else excluded.next_tick end;

    delete from _schedule
    where job_id = any (array(select id from unnest(job_ids, intervals) d (id, schedule) where schedule is null))
      and (select j.interval from job j where j.id = job_id) is null;
    delete from _lane l
    where id = any (array(select id from unnest(job_ids, enableds) d (id, enabled) where enabled is null));
    perform _hint('ticks');
end
$$;

-- Lists as changed every job whose schedule is not the stored one, has a problem or last ticked in the future. That
-- repairs what happened while triggers were off or the clock was wrong, and leaves all other ticks where they are.
create or replace function _reload() returns void language plpgsql
set enable_seqscan = on set enable_hashjoin = on as $$
begin
    perform _reload_texts(), _reload_after();
    perform _jobs_added(array(select id from job j where not exists (select from _lane l where l.id = j.id)));
    insert into _change (job_id)
    select coalesce(j.id, s.job_id)
    from job j
    full join _schedule s on s.job_id = j.id
    where ((j.interval, case when j.interval is not null then j.timezone end) is distinct from (s.interval, s.timezone)
           or (j.interval is not null and j.enabled <> (s.next_tick is not null))
           or s.last_tick > now() + interval '1 minute')
      and not exists (select from _change c where c.job_id = coalesce(j.id, s.job_id));
end
$$;
-- Map/reduce, checkpoints and output. A parent is parked, with no node, until its lane has no pending child.

create or replace function _last_chunk(run_id bigint, of_kind text) returns integer language sql stable
return (select chunk from _output where run = run_id and kind = of_kind order by chunk desc limit 1);

create or replace function _superseded() returns void language plpgsql as $$
begin
    raise sqlstate 'PJ002' using message = 'this attempt has been canceled, handed back or taken over';
end
$$;

-- Locks the run until commit, or fails if the attempt has been superseded. A job's connection can only reach runs of
-- its own role.
create or replace function _own(run bigint, attempt_fence bigint) returns _queue language plpgsql as $$
declare
    q _queue;
begin
    select * into q from _queue
    where id = run and fence = attempt_fence and node is not null and not canceled
      and (run_as = session_user or _is_admin(session_user))
    for no key update;
    if not found then
        perform _superseded();
    end if;
    return q;
end
$$;

-- Returns the number of the new chunk. Those of a cache are counted and hashed, so that a change is quick to see.
create or replace function _add_chunk(run bigint, kind text, rows jsonb, cached boolean) returns integer language plpgsql as $$
declare
    added integer := coalesce(_last_chunk(run, kind), 0) + 1;
begin
    insert into _output (run, kind, chunk, rows, row_count, digest)
    values (run, kind, added, rows, case when cached then jsonb_array_length(rows) end,
            case when cached then sha256(jsonb_send(rows)) end);
    return added;
end
$$;

create or replace function _append(run bigint, attempt_fence bigint, kind text, rows jsonb) returns integer
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off as $$
begin
    return _add_chunk(run, kind, rows, (_own(run, attempt_fence)).vars is not null);
end
$$;

-- A checkpoint also keeps the output up to `last_chunk`, since a retry goes on from here. The node says which that is,
-- because a REPEATABLE READ transaction may not see it. A checkpoint shows progress, so that a long run is not failed
-- for takeovers that lie far apart.
create or replace function _save(run bigint, attempt_fence bigint, state jsonb, last_chunk integer) returns void
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off as $$
begin
    perform _own(run, attempt_fence);
    update _queue set checkpoint = state, kept_output = greatest(kept_output, last_chunk), takeovers = 0 where id = run;
end
$$;

-- Parks `p` until the `unfinished` children that the caller has queued are done. Its `map` gets `head`, the last chunk
-- of the output that comes before theirs.
create or replace function _park(p _queue, unfinished bigint) returns void language plpgsql as $$
declare
    head integer := coalesce(_last_chunk(p.id, 'row'), 0);
begin
    update _queue
    set stage = 'parked', node = null, fence = 0, holds = true, continued = true, step = null, checkpoint = null,
        takeovers = 0, kept_output = head, map = p.map || jsonb_build_object('head', head)
    where id = p.id;
    insert into _lane (id, job_id, root, depth, slots, retries, fails, total, pending)
    select -p.id, p.job_id, coalesce(above.root, p.id), coalesce(above.depth, 0) + 1, (p.map ->> 'concurrency')::integer,
           (p.map ->> 'retries')::integer, not (p.map ->> 'continueOnError')::boolean, (p.map ->> 'items')::bigint, unfinished
    from (select) one
    left join _lane above on above.id = p.lane;
    if unfinished = 0 then
        perform _children_ended(p.id, 0, null);
    else
        perform _hint_ready(_rank(p.priority, 'parent'), -p.id, p.id);
    end if;
end
$$;

-- Turns the items that the attempt has appended into children and parks the parent, all or nothing.
create or replace function _map(run_id bigint, attempt_fence bigint, options jsonb) returns void language plpgsql as $$
declare
    p _queue := _own(run_id, attempt_fence);
    moment timestamptz := clock_timestamp();
    most bigint := (select max_params from _setting);
    items bigint := 0;
    added bigint;
    batch jsonb;
begin
    if p.map is not null then
        raise invalid_parameter_value using message = 'a run can map only once; let its children map instead';
    elsif (select depth from _lane where id = p.lane) >= 8 then
        raise program_limit_exceeded using message = 'maps nest at most 8 deep';
    end if;
    for batch in select rows from _output where run = run_id and kind = 'item' order by chunk loop
        if pg_column_size(batch || '[]') > most then
            perform _check_size(format('item %s', items + n - 1), octet_length(item::text), 'params')
            from jsonb_array_elements(batch) with ordinality i (item, n);
        end if;
        insert into _queue (lane, rank, created, scheduled, job_id, text_id, parent, item, priority, job, owner,
                            trigger, run_by, run_as, params)
        select -p.id, _rank(p.priority, 'parent'), moment, moment, p.job_id, p.text_id, p.id, items + n - 1,
               p.priority, p.job, p.owner, 'parent', p.run_by, p.run_as, item
        from jsonb_array_elements(batch) with ordinality i (item, n);
        get diagnostics added = row_count;
        items := items + added;
    end loop;
    delete from _output where run = run_id and kind = 'item';
    p.map := options || jsonb_build_object('items', items);
    perform _park(p, items);
end
$$;

-- `is true` keeps the planner from reading the index of all unsuccessful runs once for each parent.
create or replace function _unsuccessful_children(parent_id bigint) returns table (id bigint) language sql stable
begin atomic
    select h.id from _history h where h.parent = parent_id and (h.state <> 'succeeded') is true;
end;

-- The step 'children' of a restarted parent: queues the children that did not succeed, and waits for them again.
create or replace function _remap(run_id bigint, attempt_fence bigint) returns void language plpgsql as $$
declare
    p _queue := _own(run_id, attempt_fence);
    children bigint[] := array(select id from _unsuccessful_children(run_id));
begin
    delete from _output where run = run_id and kind = 'row' and chunk > (p.map ->> 'head')::integer;
    perform _requeue(children, true);
    perform _park(p, cardinality(children));
end
$$;

-- Counts children off. The first that fails closes the lane, unless the map goes on after errors; the last one
-- wakes or ends the parent. The lock on the lane makes that happen once.
create or replace function _children_ended(parent_id bigint, ended bigint, failed bigint) returns void
language plpgsql as $$
declare
    l _lane;
    p _queue;
begin
    update _lane set pending = pending - ended where id = -parent_id returning * into l;
    if failed is not null and l.fails and not l.closed then
        update _lane
        set closed = true, failure = (
            select format('item %s (%s, run %s) %s: %s', item, left(params::text, 200), id, state, error)
            from _history where id = failed
        )
        where id = l.id
        returning * into l;
        perform _hint('stop');
    end if;
    if l.pending > 0 then
        return;
    end if;

    delete from _lane where id = l.id;
    if l.closed then
        perform _close(array[parent_id], array[0::bigint], array['dead'], array[l.failure]);
        perform _hint('survey');
    else
        update _queue
        set stage = 'ready', step = case when map ->> 'onMapped' is null then 'reduce' else 'onMapped' end
        where id = parent_id
        returning * into p;
        insert into _progress (run, percent) values (parent_id, 100) on conflict (run) do update set percent = 100;
        perform _hint_ready(p.rank, p.lane, p.id);
    end if;
end
$$;

-- Cancels up to `most` children of a closed lane. Returns how many.
create or replace function _drain(lane_id bigint, most integer) returns integer language plpgsql as $$
begin
    return _cancel(array(
        select id from _queue where parent = -lane_id and not canceled limit most for update skip locked
    ), 'its parent was canceled, or a sibling failed');
end
$$;

-- A JSON array of the children's results from `first_item` on, of at most about a megabyte beyond the first. A loop,
-- so that no large result is unpacked only to be left out.
create or replace function _results(parent_id bigint, first_item bigint) returns text language plpgsql stable as $$
declare
    result jsonb;
    page text[] := '{}';
    value text;
    bytes bigint := 0;
begin
    for result in
        select case when h.state = 'succeeded' then h.result
                    else jsonb_build_object('success', false, 'message', h.error, 'item', h.params) end
        from _history h
        where h.parent = parent_id and h.item >= first_item
        order by h.item limit 5000
    loop
        value := coalesce(result::text, 'null');
        page := array_append(page, value);
        bytes := bytes + octet_length(value);
        exit when bytes >= 1000000;
    end loop;
    return '[' || array_to_string(page, ',') || ']';
end
$$;
-- Ending attempts. Every run that leaves the queue goes through `_close`.
--
-- Both functions take parallel arrays, sorted by id, so that width_bucket finds a row's place in them by bisection
-- and there is no join for the planner to get wrong. An attempt whose fence is not the run's is passed over.
--
--   succeeded    as it says                        committed    succeeded if the mark is there, else lost
--   failed       may be retried                    lost         its node or connection went away
--   interrupted  stopped by a shutdown             returned     claimed, but never started
--   resumed      a slice ended; the result is the checkpoint    advanced     onMapped is done; reduce is next
--   canceled     as it says                        dead         failed for good
--   skipped      a dataset's run that had no cache to update

create or replace function _logged_warnings(run_id bigint, of_attempt integer) returns integer language plpgsql stable as $$
begin
    return (select count(*) from _log where run = run_id and attempt = of_attempt and level = 'warn');
end
$$;

create or replace function _close(
    ids bigint[], fences bigint[], outcomes text[], errors text[], starts timestamptz[] default null,
    ends timestamptz[] default null, results jsonb[] default null, row_counts bigint[] default null,
    warning_counts integer[] default null, once boolean[] default null
) returns bigint[] language plpgsql as $$
declare
    -- Subscripts of a local variable take constant time, where those of an argument walk the array.
    outcome_at text[] := outcomes;
    error_at text[] := errors;
    result_at jsonb[] := results;
    start_at timestamptz[] := starts;
    row_count_at bigint[] := row_counts;
    once_at boolean[] := once;
    closed bigint[];
    families jsonb;
    in_graph boolean;
    family record;
begin
    with gone as (
        delete from _queue q
        where q.id = any (ids) and q.fence = fences[width_bucket(q.id, ids)]
          and (q.marked or q.canceled or outcome_at[width_bucket(q.id, ids)] in ('succeeded', 'canceled', 'skipped', 'dead'))
        returning q.*, width_bucket(q.id, ids) as i,
                  case when q.marked then 'succeeded' when q.canceled then 'canceled'
                       else replace(outcome_at[width_bucket(q.id, ids)], 'dead', 'failed') end as state
    ), kept as (
        insert into _history (
            id, created, scheduled, completed, started, job_id, text_id, row_count, parent, item, node, priority,
            attempt, warnings, kept_output, exactly_once, state, job, owner, trigger, run_by, run_as, params, result,
            error, description, key, entry, step, map, checkpoint, vars
        )
        select id, created, scheduled, coalesce(ends[i], clock_timestamp()),
               case when continued then started else coalesce(start_at[i], started) end, job_id, text_id,
               coalesce(row_count, row_count_at[i]), parent, item, node, priority, attempt - (started is null)::integer,
               -- The node has counted only the last slice or step.
               case when continued then greatest(_logged_warnings(id, attempt), warning_counts[i])
                    else coalesce(warning_counts[i], 0) end,
               kept_output, case when marked then true else once_at[i] end, state, job,
               owner, trigger, run_by, run_as, params, case when not canceled then coalesce(result, result_at[i]) end,
               case when state = 'succeeded' then null when canceled then 'canceled' else error_at[i] end,
               description, key, entry, step, map, checkpoint, vars
        from gone
    )
    select array(select id from gone), (
        select jsonb_agg(f order by f.parent) from (
            select parent, count(*) as ended, min(id) filter (where state <> 'succeeded') as failed
            from gone where parent is not null group by parent
        ) f
    ), case when exists (select from _pipeline) or exists (select from _gate) then exists (
        select from (select distinct job, owner, vars is not null as is_update from gone where parent is null) g
        where is_update or (select true from _after a where (a.upstream, a.owner) = (g.job, g.owner) limit 1)
    ) end into closed, families, in_graph;

    if in_graph then
        perform _graph_runs_ended(closed);
    end if;

    if 'dead' = any (outcome_at) then
        perform _alert_failures(closed);
    end if;
    if families is not null then
        for family in select * from jsonb_to_recordset(families) f (parent bigint, ended bigint, failed bigint) loop
            perform _children_ended(family.parent, family.ended, family.failed);
        end loop;
    end if;
    return closed;
end
$$;

-- One second, doubling with each failure up to an hour, and up to a quarter more by chance.
create or replace function _backoff(failures integer) returns interval language sql volatile
return make_interval(secs => least(2 ^ least(failures, 12), 3600) * (1 + random() / 4));

create or replace function _finish(
    ids bigint[], fences bigint[], outcomes text[], errors text[], starts timestamptz[] default null,
    ends timestamptz[] default null, results jsonb[] default null, row_counts bigint[] default null,
    warning_counts integer[] default null, once boolean[] default null, out closed bigint[], out requeued bigint[]
) language plpgsql as $$
declare
    outcome_at text[] := outcomes;
    error_at text[] := errors;
    result_at jsonb[] := results;
    any_dead boolean;
    a record;
    outcome text;
    new_attempt boolean;
    retry_at timestamptz;
begin
    closed := _close(ids, fences, outcome_at, error_at, starts, ends, result_at, row_counts, warning_counts, once);
    requeued := '{}';
    if cardinality(closed) = cardinality(ids) then
        return;
    end if;

    for a in
        select q.*, r.retries, r.on_crash, r.slots
        from (
            select q.id, q.lane, q.rank, q.attempt, q.failures, q.takeovers, q.node, q.started, q.continued,
                   q.kept_output, q.marked or q.canceled as settled, width_bucket(q.id, ids) as i
            from _queue q
            where q.id = any (ids) and q.fence = fences[width_bucket(q.id, ids)]
            for update
        ) q
        left join lateral (select * from _rule r where r.lane = q.lane offset 0) r on true
    loop
        outcome := outcome_at[a.i];
        if outcome = 'committed' then
            outcome := 'lost';
            error_at[a.i] := 'the database lost its commit in a crash or failover';
        end if;
        if outcome in ('lost', 'interrupted') and a.on_crash = 'fail' then
            error_at[a.i] := error_at[a.i] || ', and on_crash is fail';
            outcome := 'dead';
        elsif outcome = 'lost' and a.takeovers >= 2 then
            error_at[a.i] := error_at[a.i] || '; that was its third takeover';
            outcome := 'dead';
        end if;
        if a.settled or outcome = 'dead' or (outcome = 'failed' and a.failures >= coalesce(a.retries, 0)) then
            outcome_at[a.i] := 'dead';
            any_dead := true;
            continue;
        end if;

        new_attempt := outcome in ('failed', 'lost', 'interrupted');
        retry_at := case when outcome = 'failed' then clock_timestamp() + _backoff(a.failures) end;
        if new_attempt then
            insert into _attempt (run, attempt, node, started, ended, error)
            values (a.id, a.attempt, a.node, case when a.continued then a.started else coalesce(starts[a.i], a.started) end,
                    coalesce(ends[a.i], clock_timestamp()), error_at[a.i]);
            delete from _output where run = a.id and (kind = 'item' or chunk > coalesce(a.kept_output, 0));
        end if;
        update _queue
        set node = null, fence = 0, due = retry_at, stage = _stage_for(retry_at),
            attempt = attempt + new_attempt::integer,
            failures = failures + (outcome = 'failed')::integer,
            takeovers = case when outcome in ('resumed', 'advanced') then 0 else takeovers + (outcome = 'lost')::integer end,
            holds = outcome <> 'failed' or a.slots is not distinct from 1,
            continued = not new_attempt and (continued or outcome <> 'returned'),
            started = case when not new_attempt and (continued or outcome <> 'returned') then started end,
            step = case when outcome = 'advanced' then 'reduce' else step end,
            checkpoint = case outcome when 'resumed' then result_at[a.i] when 'advanced' then null else checkpoint end,
            kept_output = case when outcome in ('resumed', 'advanced') then _last_chunk(id, 'row') else kept_output end
        where id = a.id;
        perform _hint_waiting(a.rank, a.lane, a.id, retry_at);
        requeued := requeued || a.id;
    end loop;

    if any_dead then
        closed := closed || _close(ids, fences, outcome_at, error_at, starts, ends, result_at, row_counts, warning_counts, once);
    end if;
end
$$;

-- Cancels the given runs, which the caller has locked. A waiting run ends at once. A running one is flagged, so that
-- it cannot commit and keeps its place until its node has stopped it. A parent ends with its last child.
create or replace function _cancel(runs bigint[], reason text) returns integer language plpgsql as $$
declare
    waiting bigint[];
    parents bigint[];
    n integer;
begin
    if cardinality(runs) = 0 then
        return 0;
    end if;
    with flagged as (
        update _queue set canceled = true
        where id = any (runs) and (node is not null or stage = 'parked') and not marked
        returning id, stage
    )
    select array_agg(-id) filter (where stage = 'parked'), count(*) into parents, n from flagged;
    if n > 0 then
        update _lane set closed = true where id = any (parents);
        perform _hint('stop');
    end if;

    waiting := array(select id from _queue where id = any (runs) and node is null and stage <> 'parked' order by id);
    if cardinality(waiting) > 0 then
        perform _close(waiting, array_fill(0::bigint, array[cardinality(waiting)]),
                       array_fill('canceled'::text, array[cardinality(waiting)]),
                       array_fill(reason, array[cardinality(waiting)]));
        -- One of them may have held up its lane.
        perform _hint('survey');
    end if;
    return n + cardinality(waiting);
end
$$;

-- Stores log lines and progress, but none of an attempt that has been superseded.
create or replace function _record(
    runs bigint[], fences bigint[], ats timestamptz[], levels text[], messages text[], percents double precision[]
) returns void language sql volatile
begin atomic
    with note as materialized (
        select *
        from (
            select n.*, (select q.attempt from _queue q where q.id = n.run and q.fence = n.fence) as attempt
            from unnest(runs, fences, ats, levels, messages, percents) with ordinality
                n (run, fence, at, level, message, percent, position)
            offset 0
        ) n
        where attempt is not null
    ), logged as (
        insert into _log (run, at, attempt, level, message)
        select run, at, attempt, level::log_level, message from note where level is not null
    )
    insert into _progress (run, percent, message)
    select distinct on (run) run, percent, message from note where level is null order by run, position desc
    on conflict (run) do update
    set percent = coalesce(excluded.percent, _progress.percent), message = coalesce(excluded.message, _progress.message);
end;
-- Handing ready runs to nodes.
--
-- The queue swings between empty and millions of rows faster than its statistics follow, so each query here is
-- written to have one possible plan on a control connection, where sequential scans are off.
-- `lane between x and x` with `order by lane, id` keeps the primary key from competing with `_queue_ready`, and
-- `(stage = 'ready') is true` does the opposite.

-- Each group of ready runs whose lane may start any, with its first id: one index probe per group.
create or replace function _survey() returns table (rank bigint, lane bigint, id bigint) language sql stable
begin atomic
    with recursive head as (
        (select q.rank, q.lane, q.id from _queue q where q.stage = 'ready' and q.node is null
         order by q.rank, q.lane, q.id limit 1)
        union all
        select following.* from head, lateral (
            select q.rank, q.lane, q.id from _queue q
            where q.stage = 'ready' and q.node is null and (q.rank, q.lane) > (head.rank, head.lane)
            order by q.rank, q.lane, q.id limit 1
        ) following
    )
    select head.rank, head.lane, head.id from head
    where (select r.enabled is false or r.problem is not null from _rule r where r.lane = head.lane) is not true;
end;

-- Makes deferred runs ready once they are due. Returns the seconds until the next one is, or null.
create or replace function _wake() returns double precision language plpgsql as $$
declare
    moment timestamptz := clock_timestamp();
    woken record;
begin
    for woken in
        with due as (
            update _queue set stage = 'ready', due = null
            where ctid = any (array(
                select ctid from _queue where stage = 'deferred' and due <= moment order by due limit 2000
                for update skip locked
            ))
            returning rank, lane, id
        )
        select rank, lane, min(id) as id from due group by rank, lane
    loop
        perform _hint_ready(woken.rank, woken.lane, woken.id);
    end loop;
    return extract(epoch from (select due from _queue where stage = 'deferred' order by due limit 1) - clock_timestamp());
end
$$;

-- Claims, from each of the sorted `lanes`, runs of `claim_rank` with ids from `froms` on: up to `sizes` runs for each
-- of `workers`, or one each if the lane is limited or must never start twice. Returns a row for each lane, and then
-- one whose arrays hold the runs of all.
--
--   status   'more' if the offer was filled, 'empty', 'full' (no free place), 'busy' (another node is claiming),
--            or 'stopped' (disabled, paused, a problem)
--   params   null where they are large or there is a checkpoint; the node reads those when it is about to start
--
-- The server spends more on starting a statement than on running it, so each lane gets only the small statements
-- that it needs, and all lanes share the writes. The claim's commit does not wait for the disk: if a crash loses it,
-- the fence is lost too and the run waits again. It does wait where starting again would break a promise.
create or replace function _claim(
    claim_node integer, claim_fence bigint, claim_rank bigint, lanes bigint[], froms bigint[], workers integer[],
    sizes integer[]
) returns table (
    lane bigint, status text, limited boolean, single boolean, job text, timeout double precision, database text,
    dataset boolean, claimed_at timestamptz, ids bigint[], run_lanes bigint[], holding boolean[], attempts integer[],
    scheduled timestamptz[], text_ids bigint[], roles text[], params text[], steps text[], functions text[]
) language plpgsql set enable_sort = off as $$
#variable_conflict use_variable
declare
    moment timestamptz := clock_timestamp();
    offered integer;
    room integer;
    slots integer;
    current_text bigint;
    never_twice boolean;
    orphaned boolean;
    -- In a limited lane: the runs that have a place, and those of them that are ready to go on.
    held bigint[];
    returners tid[];
    fresh tid[];
    -- Of all lanes. The texts are in the order of `lanes`, and each holder has its lane beside it.
    picked tid[];
    current_texts bigint[];
    limited_lanes bigint[];
    holder_ids bigint[];
    holder_lanes bigint[];
begin
    -- One statement reads the rules and picks the runs, so that a run never goes by rules older than itself.
    for lane, offered, room, job, timeout, database, dataset, current_text, slots, limited, single, never_twice, orphaned,
        held, status, fresh in
        select o.lane, o.workers, s.room, r.job, date_part('epoch', r.timeout), r.database, r.dataset is true, r.text_id,
               r.slots, r.slots is not null, (r.slots is not null or r.on_crash = 'fail') is true, r.on_crash = 'fail',
               r.orphaned is not false, s.held, case when s.stopped then 'stopped' when s.held is null then 'busy' end,
               -- One more than a limited lane has room for shows whether any is left.
               case when not s.stopped and s.held is not null then array(
                   select q.ctid from _queue q
                   where q.stage = 'ready' and q.rank = claim_rank and q.lane between o.lane and o.lane and q.id >= o.first
                     and q.node is null and (not q.holds or q.id <> all (s.held))
                   order by q.lane, q.id limit s.room + (r.slots is not null)::integer for update skip locked
               ) end
        from unnest(lanes, froms, workers, sizes) o (lane, first, workers, size)
        left join lateral (select * from _rule r where r.lane = o.lane offset 0) r on true,
        lateral (
            select case when r.slots is not null or r.on_crash = 'fail' then least(o.workers, r.slots)
                        else o.workers * o.size end as room,
                   case when r.slots is null then '{}' else (
                       select l.holders from _lane l where l.id = o.lane and not l.closed for no key update skip locked
                   ) end as held,
                   r.orphaned is not false or r.closed or r.enabled is false or r.problem is not null or (
                       -- The lock makes a takeover of this node wait for the claim, and so see it.
                       select x.paused_until <= moment from _node n, _setting x
                       where n.id = claim_node and n.stopped is null for key share of n
                   ) is not true as stopped
            offset 0
        ) s
    loop
        returners := '{}';
        if orphaned then
            if _cancel(array(
                select q.id from _queue q
                where q.stage = 'ready' and q.rank = claim_rank and q.lane = lane and q.node is null
                limit 2000 for update skip locked
            ), 'its job was deleted') > 0 then
                status := 'more';
            end if;
        elsif limited and status is null then
            if held <> '{}' then
                select coalesce(array_agg(q.id), '{}'), count(*) filter (where q.node is null and q.stage = 'ready')
                into held, room
                from _queue q where q.id = any (held) and (q.node is not null or q.holds);
                if room > 0 then
                    returners := array(
                        select q.ctid from _queue q
                        where q.id = any (held) and (q.stage = 'ready') is true and q.node is null
                        limit offered for update skip locked);
                end if;
            end if;
            room := greatest(0, least(offered - cardinality(returners), slots - cardinality(held)));
        end if;

        if status is null then
            status := case when cardinality(fresh) < room + limited::integer and cardinality(returners) < offered then 'empty'
                           when cardinality(held) + room >= slots and cardinality(returners) < offered then 'full'
                           else 'more' end;
            fresh := returners || fresh[:room];
            if fresh <> '{}' then
                picked := picked || fresh;
                current_texts[width_bucket(lane, lanes)] := current_text;
                if limited then
                    limited_lanes := limited_lanes || lane;
                    holder_ids := holder_ids || held;
                    holder_lanes := holder_lanes || array_fill(lane, array[cardinality(held)]);
                end if;
                if never_twice then
                    set local synchronous_commit to default;
                end if;
            end if;
        end if;
        return next;
    end loop;

    if picked is not null then
        with claimed as (
            update _queue q
            set node = claim_node, fence = claim_fence, started = coalesce(q.started, moment),
                text_id = coalesce(q.text_id, current_texts[width_bucket(q.lane, lanes)])
            where q.ctid = any (picked)
            returning q.id, q.lane, q.holds, q.attempt, q.scheduled, q.text_id, q.run_as, q.step,
                      coalesce(q.map ->> q.step, case when q.step is null then q.entry end) as function,
                      case when q.checkpoint is null and pg_column_size(q.params) <= 2000
                                and pg_column_compression(q.params) is null then q.params::text end as params
        )
        select array_agg(c.id), array_agg(c.lane), array_agg(c.holds), array_agg(c.attempt), array_agg(c.scheduled),
               array_agg(c.text_id), array_agg(c.run_as), array_agg(c.params), array_agg(c.step), array_agg(c.function)
        into ids, run_lanes, holding, attempts, scheduled, text_ids, roles, params, steps, functions
        from claimed c;
        if limited_lanes is not null then
            update _lane l
            set holders = array(
                select distinct h.id from unnest(holder_ids || ids, holder_lanes || run_lanes) h (id, lane_id)
                where h.lane_id = l.id)
            where l.id = any (limited_lanes);
        end if;
    end if;
    claimed_at := clock_timestamp();
    return next;
end
$$;

-- What a SQL job's transaction runs last. It fails, and takes the job's effects with it, unless the attempt still
-- owns the run. Returns false in a read-only transaction, which has no effects to tie to a mark. With no run it only
-- makes a new connection load what a mark needs.
create or replace function _mark(run bigint, attempt_fence bigint, first_rows jsonb, all_rows bigint) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off as $$
begin
    if current_setting('transaction_read_only') = 'on' and pg_current_xact_id_if_assigned() is null then
        return false;
    end if;
    update _queue set marked = true, result = first_rows, row_count = all_rows
    where id = run and fence = attempt_fence and node is not null and run_as = session_user and not canceled and not marked;
    if not found and run is not null then
        perform _superseded();
    end if;
    return true;
end
$$;
-- Heartbeats, and taking over from a node whose heartbeat has stopped.

-- `fresh` says that the node has only just gained the database.
create or replace function _heartbeat(
    node_name text, node_version text, node_workers integer, node_lease interval, fresh boolean
) returns integer language plpgsql as $$
declare
    node integer;
begin
    update _node
    set heartbeat = clock_timestamp(), stopped = null, database = current_database(),
        started = case when fresh or heartbeat < clock_timestamp() - lease then clock_timestamp() else started end
    where name = node_name
    returning id into node;
    if not found then
        -- So that no crash can give this id to another node.
        set local synchronous_commit to default;
        insert into _node (name, version, workers, lease, started, heartbeat)
        values (node_name, node_version, node_workers, node_lease, clock_timestamp(), clock_timestamp())
        returning id into node;
    end if;
    return node;
end
$$;

-- Ends the attempts of a node, or only those of one of its claims, or only some runs. This scans the queue, which is the
-- price of claiming without touching an index.
create or replace function _release(node_id integer, claim_fence bigint, outcome text, reason text, runs bigint[] default null)
returns integer language plpgsql set enable_seqscan = on as $$
declare
    held record;
begin
    select array_agg(id order by id) as ids, array_agg(fence order by id) as fences, array_agg(outcome) as outcomes,
           array_agg(reason) as errors
    into held
    from _queue
    where node = node_id and fence = coalesce(claim_fence, fence) and (runs is null or id in (select unnest(runs)));
    if held.ids is not null then
        set local enable_seqscan = off;
        perform _finish(held.ids, held.fences, held.outcomes, held.errors);
    end if;
    return coalesce(cardinality(held.ids), 0);
end
$$;

-- Retires a node and takes over its runs: if its lease has run out, or whatever the lease if it is `leaving`.
-- A run that another transaction has locked, as by a cancel, is left for a later call, and the node stays until then.
-- Returns how many runs it took, or null if it did nothing.
create or replace function _retire(node_id integer, leaving boolean) returns integer
language plpgsql set enable_seqscan = on as $$
declare
    node_name text;
    free bigint[];
begin
    select name into node_name from _node
    where id = node_id and stopped is null and (leaving or heartbeat + lease < clock_timestamp())
    for update;
    if not found then
        return null;
    elsif not leaving then
        free := array(select id from _queue where node = node_id for update skip locked);
    end if;
    if leaving or cardinality(free) = (select count(*) from _queue where node = node_id) then
        update _node set stopped = clock_timestamp() where id = node_id;
    elsif free = '{}' then
        return null;
    end if;
    perform _hint('survey');
    return _release(node_id, null, 'lost', format('node %s died or lost the database', node_name), free);
end
$$;

create or replace view node as
select name, version, workers, started, heartbeat, heartbeat + lease > clock_timestamp() as alive
from _node
where stopped is null;

create or replace function pause(reason text default null, until timestamptz default null) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    if until <= clock_timestamp() then
        raise invalid_parameter_value using message = format('until is in the past: %s', until);
    end if;
    update _setting set paused_until = coalesce(until, 'infinity'), pause_reason = reason;
    perform _audit_admin('pause', 'daemon', null, reason), _hint('changed');
end
$$;

create or replace function resume() returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    update _setting set paused_until = clock_timestamp() where paused_until > clock_timestamp();
    if found then
        perform _audit_admin('resume', 'daemon', null, null), _hint('changed');
    end if;
end
$$;
-- Changing runs that exist: cancel, update, restart and clean up.

create or replace function _forget(runs bigint[]) returns void language plpgsql as $$
begin
    delete from _log where run = any (runs);
    delete from _attempt where run = any (runs);
    delete from _progress where run = any (runs);
end
$$;

-- Deletes finished runs and all their data. Their children follow through `_empty_trash`.
create or replace function _purge(runs bigint[]) returns void language plpgsql as $$
declare
    h record;
begin
    for h in
        with gone as (delete from _history where id = any (runs) returning id, job_id, key, map)
        select * from gone where key is not null or map is not null
    loop
        delete from _key where (job_id, key) = (h.job_id, h.key) and run = h.id;
        insert into _trash select h.id where h.map is not null on conflict do nothing;
    end loop;
    perform _forget(runs);
    delete from _output where run = any (runs);
    delete from _params where run = any (runs);
    delete from _alerted where run = any (runs);
    delete from _required where run = any (runs);
end
$$;

-- Deletes about `most` children of deleted runs. Returns whether any may be left.
create or replace function _empty_trash(most integer) returns boolean language plpgsql as $$
declare
    trashed _trash;
    children bigint[];
begin
    while most > 0 loop
        select * into trashed from _trash order by parent desc limit 1 for update skip locked;
        if not found then
            return false;
        end if;
        children := array(select id from _history where parent = trashed.parent and item >= trashed.item order by item limit most);
        perform _purge(children);
        if cardinality(children) < most then
            delete from _trash where parent = trashed.parent;
        else
            update _trash set item = item + most where parent = trashed.parent;
        end if;
        most := most - cardinality(children) - 1;
    end loop;
    return true;
end
$$;

create or replace function _no_such_run(run bigint) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    raise undefined_object using message = format('there is no run %s', run);
end
$$;

-- One statement, so that a run on its way between the two tables is seen.
create or replace function _exists_for(who text, run bigint) returns boolean language sql stable
return exists (select from _visible_runs() r where r.id = run and _may_change(who, r.owner, r.run_by));

-- Returns whether it stopped anything.
create or replace function cancel(run bigint, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
    q _queue;
begin
    select * into q from _queue
    where id = run and _may_change(who, owner, run_by) and not marked and not canceled
    for update;
    if not found then
        return false;
    end if;
    perform _cancel(array[run], 'canceled'), _audit_run(who, 'cancel', run, q.owner, q.job);
    if q.stage = 'parked' then
        perform _drain(-run, 1000);
    end if;
    return true;
end
$$;

-- A null leaves that part as it is. Returns false if the run is not waiting.
create or replace function update_run(
    run bigint, params jsonb default null, run_at timestamptz default null, priority integer default null,
    caller _caller default _me()
) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    who text := _role_of(caller);
    q _queue;
begin
    select * into q from _queue w
    where w.id = run and _may_change(who, w.owner, w.run_by) and w.node is null and not w.continued and w.parent is null
    for update;
    if not found then
        return false;
    end if;
    perform _check_run_as(who, q.owner, q.run_as);
    if params is not null then
        q.params := _replace_params(q, (select j from job j where j.id = q.job_id), _check_params(params));
    end if;
    if run_at is not null then
        q.scheduled := run_at;
        q.due := _due_for(run_at);
    end if;
    q.priority := coalesce(priority, q.priority);
    q.rank := _rank(q.priority, q.trigger);
    update _queue w
    set params = q.params, scheduled = q.scheduled, due = q.due, priority = q.priority, rank = q.rank,
        stage = case when run_at is null then q.stage else _stage_for(q.due) end
    where w.id = run;
    perform _hint_waiting(q.rank, q.lane, run, q.due), _audit_run(who, 'update', run, q.owner, q.job);
    return true;
end
$$;

-- A run that has another role's rights can be steered only by that role, not by the job's owner.
create or replace function _check_run_as(who text, owner text, run_as text) returns void language plpgsql stable as $$
begin
    if run_as <> owner then
        perform _runs_as(who, run_as);
    end if;
end
$$;

-- The job of a run that `who` wants to run again, or for a one-off text just its owner.
create or replace function _job_to_repeat(who text, run bigint, job_id bigint, owner text, run_as text, parent bigint)
returns job language plpgsql as $$
declare
    j job;
begin
    if parent is not null then
        raise wrong_object_type using message = format('run %s is a child of run %s', run, parent),
            hint = 'Use restart(parent, failed_only => true).';
    end if;
    perform _check_run_as(who, owner, run_as);
    if job_id is null then
        j.owner := _runs_as(who, owner);
        return j;
    end if;
    select * into j from job x where x.id = job_id and _may_submit(who, x);
    if not found then
        raise undefined_object using message = format('the job of run %s is gone, or no longer yours to submit', run);
    end if;
    return j;
end
$$;

-- Whether `who` may run a text that is not the job's current one. A caller may only with its own rights, since the
-- owner may have replaced that text for a reason.
create or replace function _may_pin(who text, owner text, run_as text) returns boolean language sql stable
return run_as <> owner or _acts_for(who, owner);

-- Moves finished runs back to the queue. With `go_on` they keep their text, checkpoint and map. A parent that has
-- children to repeat queues them only once it is claimed, so that it keeps to the limit of its lane.
create or replace function _requeue(runs bigint[], go_on boolean) returns void language plpgsql as $$
begin
    perform _forget(runs);
    delete from _output o
    where o.run = any (runs)
      and (not go_on or o.kind = 'item' or o.chunk > coalesce((select kept_output from _history where id = o.run), 0));
    delete from _required r
    where r.run = any (runs) and not (go_on and (select map is not null or checkpoint is not null from _history where id = r.run));
    with gone as (delete from _history where id = any (runs) returning *)
    insert into _queue (id, lane, rank, created, scheduled, job_id, text_id, parent, item, priority, kept_output, job,
                        owner, trigger, run_by, run_as, params, description, key, entry, step, map, checkpoint)
    select id, coalesce(-parent, job_id, 0), _rank(priority, trigger), created, clock_timestamp(), job_id,
           case when (go_on and (map is not null or checkpoint is not null)) or parent is not null or job_id is null
                     or run_as <> owner then text_id end,
           parent, item, priority, case when go_on then kept_output end, job, owner, trigger, run_by, run_as, params,
           description, key, entry,
           case when not go_on or map is null then null
                when step is null then 'children'
                when (map -> 'continueOnError')::boolean and exists (select from _unsuccessful_children(gone.id)) then 'children'
                else step end,
           case when go_on then map end, case when go_on then checkpoint end
    from gone;
end
$$;

-- Returns false if the run has not finished.
create or replace function restart(run bigint, failed_only boolean default false, caller _caller default _me())
returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
    h _history;
begin
    select * into h from _history where id = run and _may_change(who, owner, run_by) for update;
    if not found then
        if not _exists_for(who, run) then
            perform _no_such_run(run);
        end if;
        return false;
    elsif h.vars is not null then
        raise wrong_object_type using message = format('run %s is an update of a cache', run), hint = 'Submit the job.';
    elsif h.state = 'skipped' then
        raise wrong_object_type using message = format('run %s is a record of skipped ticks', run), hint = 'Submit the job.';
    end if;
    perform _job_to_repeat(who, run, h.job_id, h.owner, h.run_as, h.parent);
    if failed_only and (h.map is not null or h.checkpoint is not null) and not _may_pin(who, h.owner, h.run_as)
        and (h.text_id is distinct from (select j.text_id from _job j where j.id = h.job_id) or exists (
            select from _required p
            where p.run = h.id and p.text_id is distinct from (select r.text_id from _resource r where (r.name, r.owner) = (p.name, h.owner))
        )) then
        raise insufficient_privilege using message = 'only a job''s owner may run an earlier text',
            hint = 'The text has changed since this run. Restart it without failed_only.';
    end if;

    if h.map is not null and failed_only is not true then
        perform _purge(array(select t.id from _tree(run) t where t.id <> run));
    end if;
    perform _requeue(array[run], failed_only is true), _audit_run(who, 'restart', run, h.owner, h.job);
    perform _hint_ready(_rank(h.priority, h.trigger), coalesce(h.job_id, 0), run);
    return true;
end
$$;

create or replace function run_as_new(run bigint, caller _caller default _me()) returns bigint
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
    r record;
    j job;
begin
    select * into r from (
        select job_id, owner, run_by, run_as, parent, params, priority, description, text_id, entry from _queue where id = run
        union all
        select job_id, owner, run_by, run_as, parent, params, priority, description, text_id, entry from _history where id = run
    ) found_run
    where _may_change(who, owner, run_by);
    if not found then
        perform _no_such_run(run);
    end if;
    j := _job_to_repeat(who, run, r.job_id, r.owner, r.run_as, r.parent);
    -- A caller repeats only what it can see, and the job adds its own params again.
    r.params := coalesce(r.params, (select p.shown from _params p where p.run = $1 and not _acts_for(who, r.owner)));
    if not _hides_params(j, who) then
        j.params := '{}';
    end if;
    if not _may_pin(who, r.owner, r.run_as) then
        r.text_id := null;
        r.entry := null;
    end if;
    return _enqueue(j, who, coalesce(r.params, _large_params(run)), priority => r.priority, description => r.description,
                    text_id => r.text_id, entry => r.entry, run_as => r.run_as);
end
$$;

create or replace function cleanup(run bigint, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
    h _history;
begin
    select * into h from _history where id = run and _may_change(who, owner, run_by) for update;
    if not found then
        return not _exists_for(who, run);
    elsif h.parent is not null then
        raise wrong_object_type using message = format('run %s is a child of run %s', run, h.parent),
            hint = 'Clean up the root of the tree.';
    elsif _holds_rows(run) then
        raise wrong_object_type using message = format('the rows of run %s are in use by a cache', run),
            hint = 'They go when the cache changes or is dropped.';
    end if;
    perform _purge(array[run]), _audit_run(who, 'cleanup', run, h.owner, h.job);
    if h.map is not null then
        perform _empty_trash(1000);
    end if;
    return true;
end
$$;
-- `after`: starting a job when others have succeeded.
--
-- A job's row in `_gate` is the lock for its rows in `_after`. A tick that waits for them is deferred with no due time.

-- The jobs that each job still waits for. A start that the gate made has cleared `succeeded`; any other start is
-- looked up, since a claim must not pay for recording it.
create or replace view _unmet as
select j.id as job_id, a.upstream
from job j,
lateral (
    select greatest(
        (select h.started from _history h
         where h.id = (select r.id from _last_run(j.id, j.name) r) and h.trigger not in ('upstream', 'schedule')),
        (select max(q.started) filter (where q.trigger not in ('upstream', 'schedule')) from (
            select q.started, q.trigger from _queue q
            where q.stage = 'ready' and q.rank = _rank(j.priority, 'submit') and q.lane between j.id and j.id
            order by q.lane, q.id limit 100
        ) q),
        '-infinity') as started
    offset 0
) own,
lateral (select * from _after a where a.job_id = j.id offset 0) a
where a.succeeded is null or a.succeeded < own.started;

-- Locks the job's gate and, if it has not started, the run that came from it, which it returns. That keeps a claim
-- from starting the run before it can see what this transaction has done.
create or replace function _lock_gate(gated bigint) returns _queue language plpgsql as $$
declare
    pending bigint;
    q _queue;
begin
    select run into pending from _gate where job_id = gated for update;
    select * into q from _queue where id = pending and node is null and not continued for update;
    return q;
end
$$;

create or replace function _is_held(q _queue) returns boolean language sql immutable
return (q.stage = 'deferred' and q.due is null) is true;

-- Starts the job, or lets its tick go, if all that it comes after have succeeded. `pending` is from `_lock_gate`.
create or replace function _open_gate(gated bigint, pending _queue) returns void language plpgsql as $$
declare
    j job;
    started bigint;
    halfway timestamptz;
begin
    select * into j from job where id = gated;
    if pending.id is null or _is_held(pending) then
        if exists (select from _unmet where job_id = gated) then
            return;
        elsif pending.id is not null then
            update _queue set stage = 'ready' where id = pending.id;
            -- Successes that are nearer to the next tick than to this one count for both. Or else, after one failure,
            -- every tick would wait for the next round, and might start with successes of two rounds.
            select g.tick + (s.next_tick - g.tick) / 2 into halfway
            from _gate g, _schedule s
            where g.job_id = gated and s.job_id = gated and j.interval is not null and s.next_tick > g.tick;
        elsif j.interval is null and j.after <> '{}' then
            update _gate set run = _enqueue(j, j.owner, '{}', 'upstream') where job_id = gated returning run into started;
            if exists (select from _alerted) then
                perform _pass_on_handlers(array(select run from _after where job_id = gated), array[started]);
            end if;
        else
            return;
        end if;
    end if;
    -- The run has yet to start, so it serves every success so far, and uses them up.
    update _after set succeeded = null where job_id = gated and succeeded <= coalesce(halfway, 'infinity');
    if pending.id is not null then
        perform _hint_waiting(pending.rank, pending.lane, pending.id, pending.due);
    end if;
end
$$;

-- Notes the successes among these finished runs.
create or replace function _upstream_ended(runs bigint[]) returns void language plpgsql as $$
declare
    d record;
    pending _queue;
begin
    for d in
        select a.job_id, jsonb_object_agg(s.job, s.run) as latest
        from (
            select job, owner, (array_agg(id order by completed desc))[1] as run from _history
            where id = any (runs) and parent is null and state = 'succeeded' and coalesce(refresh, 'updated') = 'updated'
            group by job, owner
        ) s, lateral (select * from _after a where (a.upstream, a.owner) = (s.job, s.owner) offset 0) a
        group by a.job_id
        order by a.job_id
    loop
        pending := _lock_gate(d.job_id);
        update _after set run = (d.latest ->> upstream)::bigint, succeeded = clock_timestamp()
        where job_id = d.job_id and upstream = any (array(select jsonb_object_keys(d.latest)));
        perform _open_gate(d.job_id, pending);
    end loop;
end
$$;

-- A tick of a job that has `after`. It takes over the run of an earlier tick that still waits for them.
create or replace function _gated_tick(j job, due_at timestamptz) returns void language plpgsql as $$
declare
    pending _queue := _lock_gate(j.id);
    new_run bigint;
begin
    if _is_held(pending) then
        perform _skip(array[j.id], array[1::bigint], array[pending.scheduled], array[pending.scheduled], array[(
            select format('the next tick came before %s had succeeded',
                          string_agg('"' || upstream || '"', ', ' order by upstream))
            from _unmet where job_id = j.id
        )]);
        update _queue set scheduled = due_at where id = pending.id returning * into pending;
    elsif pending.id is not null then
        perform _skip(array[j.id], array[1::bigint], array[due_at], array[due_at],
                      array['an earlier tick was still waiting to start']);
    else
        new_run := _enqueue(j, j.owner, '{}', 'schedule');
        update _queue set stage = 'deferred', scheduled = due_at where id = new_run returning * into pending;
        update _schedule set skip_run = null where job_id = j.id;
    end if;
    update _after set succeeded = null where job_id = j.id and succeeded < (select tick from _gate where job_id = j.id);
    update _gate set run = pending.id, tick = due_at where job_id = j.id;
    perform _open_gate(j.id, pending);
end
$$;

-- Makes the gate and its rows agree with the job. A new name starts with that job's latest result, but no success.
create or replace function _set_after(j job) returns void language plpgsql as $$
declare
    pending _queue;
begin
    insert into _gate (job_id) values (j.id) on conflict do nothing;
    pending := _lock_gate(j.id);
    delete from _after where job_id = j.id and upstream <> all (j.after);
    insert into _after (job_id, upstream, owner, run)
    select j.id, n.name, j.owner, (
        select h.id from _history h
        where h.job between n.name and n.name and h.owner = j.owner and h.parent is null and h.state = 'succeeded'
        order by h.job desc, h.id desc limit 1
    )
    from unnest(j.after) n (name)
    on conflict do nothing;
    perform _open_gate(j.id, pending);
    delete from _gate where job_id = j.id and j.after = '{}';
end
$$;

-- Catches up with jobs that were written while triggers were off.
create or replace function _reload_after() returns void language plpgsql as $$
begin
    delete from _after where job_id not in (select id from job);
    delete from _gate where job_id not in (select id from job);
    perform _set_after(j::job) from (
        select j.* from job j
        left join (select job_id, array_agg(upstream collate "default") as names from _after group by job_id) a on a.job_id = j.id
        where not (j.after <@ coalesce(a.names, '{}') and j.after @> coalesce(a.names, '{}'))
        order by j.id for share of j skip locked
    ) j;
end
$$;

create or replace function _after_changed() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    if tg_op = 'TRUNCATE' then
        delete from _gate;
        delete from _after;
        return null;
    elsif old.id is distinct from new.id then
        delete from _gate where job_id = old.id;
        delete from _after where job_id = old.id;
    end if;
    if tg_op <> 'DELETE' then
        perform _set_after(new);
    end if;
    return null;
end
$$;

create or replace trigger after_inserted after insert on job
for each row when (new.after <> '{}') execute function _after_changed();

create or replace trigger after_updated after update on job
for each row when (old.after <> new.after
                   or (new.after <> '{}' and (old.id, old.interval) is distinct from (new.id, new.interval)))
execute function _after_changed();

create or replace trigger after_deleted after delete on job
for each row when (old.after <> '{}') execute function _after_changed();

create or replace trigger after_truncated after truncate on job
for each statement execute function _after_changed();

-- The result of the latest success of a job that the run's job comes after.
create or replace function _upstream(run_id bigint, wanted text) returns jsonb language plpgsql stable as $$
declare
    gated bigint := (select job_id from _queue where id = run_id);
    a _after;
begin
    if not (select _acts_for(run_as, owner) from _queue where id = run_id) then
        raise insufficient_privilege using message = 'a run with a caller''s rights cannot read the owner''s other runs';
    end if;
    select * into a from _after where job_id = gated and upstream = btrim(wanted);
    if not found then
        raise undefined_object using message = format('"%s" is not in this job''s after%s', wanted,
            _did_you_mean(wanted, array(select upstream from _after where job_id = gated)));
    end if;
    return (select result from _history where id = a.run);
end
$$;

create or replace function _calling_run(what text) returns bigint language plpgsql stable as $$
declare
    run_id bigint := _current_run();
begin
    if run_id is null then
        raise object_not_in_prerequisite_state using message = format('pgjobd.%s works only inside a job', what);
    end if;
    return run_id;
end
$$;

create or replace function upstream(name text) returns jsonb
language plpgsql stable security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    return _upstream(_calling_run('upstream'), name);
end
$$;

-- What a run waits for, where that is a matter of the graph.
create or replace view _waiting_in_graph as
select q.id, case
    when q.stage = 'deferred' and q.due is null then (
        select string_agg('"' || u.upstream || '"', ', ' order by u.upstream) || ' to succeed'
        from _unmet u where u.job_id = q.job_id
    )
    when q.vars is null then null
    when q.due > q.scheduled and q.failures = 0 then 'a slower branch downstream to finish with its last rows'
    else (
        select format('run %s, the update before it', h.id)
        from _cache c, _queue h
        where c.id = q.lane and h.id = c.running and h.id <> q.id
    )
end as reason
from _queue q;
-- Caches, and the updates that keep them current. A cache is a lane with one place, and its id is the lane's.
--
-- The version of a cache's rows is the id of the run that made them. What an update goes by is its *inputs*: the text,
-- the params and the version of each source. A cache keeps three of those:
--
--   ready    the newest that are consistent        pinned   those of the update that runs
--   built    those of the last successful update
--
-- Its `basis` has the version of every cache upstream that its rows stem from, and its own. Sources are consistent
-- when their bases agree wherever they overlap, which is all that a diamond needs.
--
-- An owner's caches change under one lock, which only the daemon takes: a subscriber adds rows and changes none.

create or replace function _lock_pipeline(of_owner text) returns void language plpgsql as $$
begin
    perform from _pipeline where owner = of_owner for no key update;
end
$$;

create or replace function _cache_key(vars jsonb) returns bytea language sql immutable
return sha256(jsonb_send(vars));

create or replace function _inputs(text_id bigint, params jsonb, sources jsonb) returns jsonb language sql stable
return jsonb_build_object('text', text_id, 'params', encode(_cache_key(params), 'base64'), 'sources', sources);

create or replace function _is_queued(run bigint) returns boolean language plpgsql stable strict as $$
begin
    return exists (select from _queue where id = run and not canceled);
end
$$;

-- Queues an update of each of these caches that has its inputs and none waiting. Returns how many.
create or replace function _queue_updates(caches bigint[], cause text, due_at timestamptz default null, asked_by bigint default null)
returns bigint language plpgsql as $$
declare
    moment timestamptz := clock_timestamp();
    queued bigint;
    runs bigint[];
begin
    with due as (
        update _cache c set waiting = nextval('_run_id')
        where c.id = any (caches) and c.ready is not null and _is_queued(c.waiting) is not true
        returning c.id, c.job_id, c.vars, c.waiting,
                  coalesce(cause, case c.depth when 0 then 'submit' else 'upstream' end) as trigger
    ), added as (
        insert into _queue (id, lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by,
                            run_as, params, vars)
        select d.waiting, d.id, _rank(j.priority, d.trigger), moment, coalesce(due_at, moment), j.id, j.priority, j.name,
               j.owner, d.trigger, j.owner, j.owner, j.params || d.vars, d.vars
        from due d, lateral (select * from job j where j.id = d.job_id offset 0) j
        returning rank, lane, id
    )
    select count(_hint_ready(rank, lane, id)::text), array_agg(id) into queued, runs from added;
    if asked_by is not null then
        perform _pass_on_handlers(array[asked_by], runs);
    end if;
    return queued;
end
$$;

create or replace function _readers(caches bigint[]) returns bigint[] language plpgsql stable as $$
begin
    return array(select cache from _wire where source = any (caches));
end
$$;

-- Works out `ready` for these caches, sources first, and queues an update where it has changed. Rows that need none
-- pass their newer basis on, so a join is not left waiting for a branch that had nothing to do. After 2,000 caches
-- the rest is left to `_tend`, so that a wide graph does not hold up the recording of other runs.
create or replace function _settle(caches bigint[]) returns void language plpgsql as $$
declare
    budget integer := 2000;
    level bigint[];
    due bigint[];
    moved bigint[];
    c record;
begin
    while caches <> '{}' and budget > 0 loop
        select array_agg(id order by id) filter (where depth = lowest), array_agg(id) filter (where depth > lowest)
        into level, caches
        from (select id, depth, min(depth) over () as lowest from _cache where id = any (caches)) todo;
        caches := caches || level[budget + 1:];
        level := level[:budget];
        budget := budget - cardinality(level);
        due := '{}';
        moved := '{}';

        for c in
            select x.id, x.ready, x.built, x.basis, x.output, b.basis as ready_basis,
                   case when _is_queued(x.running) then x.pinned else x.built end as expected,
                   case when s.complete and b.torn then b.shared end as torn,
                   case when s.complete and not b.torn then _inputs(j.text_id, j.params || x.vars, s.versions) end as inputs
            from _cache x,
            lateral (select j.text_id, j.params from _job j where j.id = x.job_id offset 0) j,
            lateral (
                select coalesce(jsonb_object_agg(w.name, s.output), '{}') as versions, array_agg(s.basis) as bases,
                       bool_and(s.output is not null) is not false as complete
                from _wire w, lateral (select * from _cache s where s.id = w.source offset 0) s
                where w.cache = x.id
            ) s,
            lateral (
                select coalesce(jsonb_object_agg(key, newest), '{}') as basis, bool_or(oldest < newest) is true as torn,
                       array_agg(key::bigint) filter (where paths > 1) as shared
                from (
                    select key, min(value::bigint) as oldest, max(value::bigint) as newest, count(*) as paths
                    from unnest(s.bases) basis, jsonb_each(basis) group by key
                ) above
            ) b
            where x.id = any (level)
        loop
            if c.inputs = c.built and c.basis <> c.ready_basis || jsonb_build_object(c.id, c.output) then
                c.basis := c.ready_basis || jsonb_build_object(c.id, c.output);
                moved := moved || c.id;
            end if;
            if c.inputs is not null and c.inputs is distinct from c.ready and c.inputs is distinct from c.expected then
                due := due || c.id;
            end if;
            update _cache
            set ready = coalesce(c.inputs, ready), basis = c.basis, torn = c.torn, unsettled = false,
                ready_basis = case when c.inputs is null then ready_basis else c.ready_basis end
            where id = c.id;
        end loop;

        if due <> '{}' then
            perform _queue_updates(due, null);
        end if;
        if moved <> '{}' then
            caches := caches || _readers(moved);
        end if;
    end loop;
    if caches <> '{}' then
        update _cache set unsettled = true where id = any (caches);
        perform _hint('pipelines');
    end if;
end
$$;

-- Whether a join waits for a branch that is still at work on this feed's rows, or on others that it shares. If the
-- feed went on, the faster branch could stay ahead for ever. A branch that fails or cannot run holds up nothing.
create or replace function _is_ahead(feed _cache) returns boolean language plpgsql stable as $$
begin
    return exists (
        select from _cache joining, lateral (
            with recursive above (id) as (
                select w.source from _wire w where w.cache = joining.id
                union
                select w.source from above, lateral (select * from _wire w where w.cache = above.id offset 0) w
            )
            select from above, lateral (select * from _cache x where x.id = above.id offset 0) x
            where x.depth > 0 and x.error is null
              and (select bool_or(q.stage <> 'deferred') from _queue q where q.id = any (array[x.waiting, x.running]))
              and (select bool_or((x.basis -> s.id::text)::bigint <> s.output) from _cache s where s.id = any (joining.torn))
              and (select j.enabled and j.problem is null from _job j where j.id = x.job_id)
        ) busy
        where joining.owner = feed.owner and joining.torn is not null and feed.id = any (joining.torn)
    );
end
$$;

create or replace function _end_now(q _queue, outcome text, reason text) returns void language plpgsql as $$
begin
    perform _close(array[q.id], array[q.fence], array[outcome], array[reason]);
end
$$;

-- Puts a run that has been claimed but not started back in the queue.
create or replace function _put_back(q _queue, into_lane bigint, due_at timestamptz) returns void language plpgsql as $$
begin
    update _queue
    set lane = into_lane, vars = q.vars, params = q.params, entry = null, text_id = null, node = null, fence = 0,
        started = null, due = due_at, stage = _stage_for(due_at)
    where id = q.id;
    update _lane set holders = array_remove(holders, q.id) where id = q.lane and id <> into_lane;
    perform _hint_waiting(q.rank, into_lane, q.id, due_at);
end
$$;

-- A run in a dataset job's own lane asks for its caches to be updated. It becomes the update of one of them, and the
-- others get their own. Its params only choose caches, so nobody's params reach rows that others share. A caller sees
-- its run, so that becomes the update only of a cache that it has subscribed to, or all of whose vars it has given.
create or replace function _adopt(q _queue, j job) returns void language plpgsql as $$
declare
    chosen jsonb := (select jsonb_object_agg(key, value) from jsonb_each(q.params) where value is distinct from j.params -> key);
    by_owner boolean := _acts_for(q.run_by, q.owner);
    caches bigint[];
    c _cache;
begin
    if q.continued or q.run_as <> q.owner then
        perform _end_now(q, 'dead', 'its job is a dataset, whose runs are updates of shared caches and run as its owner');
        return;
    elsif not by_owner then
        chosen := coalesce(chosen, '{}') || (
            select coalesce(jsonb_object_agg(name, _secured_for(q.run_by, name)), '{}') from _secured);
    end if;
    caches := array(
        select x.id from _cache x
        where x.job_id = j.id and not exists (select from jsonb_each(x.vars) where value <> chosen -> key)
    );
    select * into c from _cache x
    where x.id = any (caches) and x.ready is not null and (q.trigger = 'submit' or _is_queued(x.waiting) is not true)
      and (by_owner or not exists (select from jsonb_each(x.vars) where value is distinct from (q.params || chosen) -> key)
           or exists (select from _subscription s where s.cache = x.id and _acts_for(q.run_by, s.role)))
    order by x.id limit 1;
    if not found then
        perform _end_now(q, 'skipped', case
            when _queue_updates(caches, q.trigger, q.scheduled, q.id) > 0 then 'its caches are other subscribers'', and got their own updates'
            when caches = '{}' then 'nothing is subscribed to this dataset, or not with these vars'
            else 'each of its caches has an update waiting, or waits for its sources' end);
        return;
    end if;
    q.vars := c.vars;
    q.params := _replace_params(q, j, c.vars);
    -- A caller may cancel or postpone its run, so no later change may rely on that.
    update _cache set waiting = q.id where id = c.id and by_owner;
    perform _put_back(q, c.id, null), _queue_updates(array_remove(caches, c.id), q.trigger, q.scheduled, q.id);
end
$$;

-- What a node calls before it executes a run of a dataset job. Pins the update's inputs and returns its params, or
-- returns null if there is nothing to execute now: the run has then ended or gone back to the queue.
create or replace function _begin_update(run_id bigint, attempt_fence bigint) returns jsonb language plpgsql as $$
declare
    q _queue;
    c _cache;
    j job;
    inputs jsonb;
begin
    -- Whatever this leads to is committed later, and so brings it to the disk.
    set local synchronous_commit = off;
    select * into q from _queue where id = run_id and fence = attempt_fence and node is not null and not canceled for update;
    if not found then
        return null;
    end if;
    perform _lock_pipeline(q.owner);
    select * into j from job where id = q.job_id;
    select * into c from _cache where id = q.lane;
    if j.id is null or (q.vars is not null and c.id is null) then
        perform _end_now(q, 'canceled', 'its cache was dropped');
        return null;
    elsif q.vars is null then
        q.params := coalesce(q.params, _large_params(q.id));
        perform _adopt(q, j);
        return null;
    elsif c.running = q.id and (q.continued or q.checkpoint is not null or q.map is not null) then
        return coalesce(q.params, _large_params(q.id));
    elsif c.ready is null then
        perform _end_now(q, 'skipped', 'one of its sources has no rows yet');
        return null;
    elsif q.text_id is distinct from (select text_id from _job where id = j.id) then
        perform _put_back(q, c.id, null);
        return null;
    elsif c.depth = 0 and _is_ahead(c) then
        perform _put_back(q, c.id,
                          clock_timestamp() + least(interval '5 ms' + (clock_timestamp() - q.created) / 4, interval '1 s'));
        return null;
    end if;

    inputs := _inputs(q.text_id, j.params || c.vars, c.ready -> 'sources');
    update _cache set running = q.id, waiting = nullif(waiting, q.id), pinned = inputs, pinned_basis = ready_basis
    where id = c.id;
    -- A version is a run's id, and the newest is the one that has set this update off.
    if q.trigger = 'upstream' and exists (select from _alerted) then
        perform _pass_on_handlers(array(select max(value::bigint) from jsonb_each(inputs -> 'sources')), array[q.id]);
    end if;
    if c.depth > 0 and inputs = c.built then
        perform _end_now(q, 'succeeded', null);
        return null;
    elsif coalesce(q.params, _large_params(q.id)) <> j.params || c.vars then
        update _queue set params = _replace_params(q, j, c.vars) where id = q.id;
    end if;
    return j.params || c.vars;
end
$$;

create or replace function _tell(subscription bigint) returns void language sql volatile
return pg_notify('pgjobd_data', subscription::text);

-- Publishes what the updates among these finished runs have made. It is part of the transaction that closes them, so
-- no crash can come between a success, the cache's new rows and the updates downstream.
create or replace function _updates_ended(runs bigint[]) returns void language plpgsql as $$
declare
    h record;
    c _cache;
    made record;
    outcome text;
    moved bigint[] := '{}';
    changed bigint[] := '{}';
begin
    for h in
        select id, owner, job_id, vars, state, error, completed from _history
        where id = any (runs) and vars is not null and started is not null
        order by owner, id
    loop
        perform _lock_pipeline(h.owner);
        select * into c from _cache where job_id = h.job_id and key = _cache_key(h.vars);
        select sha256(coalesce(string_agg(digest, '' order by chunk), '')) as digest, coalesce(sum(row_count), 0) as row_count
        into made from _output where run = h.id and kind = 'row';

        outcome := case
            when h.state <> 'succeeded' or c.running is distinct from h.id then null
            when c.depth > 0 and c.pinned = c.built then 'sources_unchanged'
            when made.digest = c.digest then 'unchanged'
            else 'updated' end;
        if outcome = 'updated' then
            insert into _old_output select c.output where c.output is not null;
            select h.id, made.digest, made.row_count, h.completed into c.output, c.digest, c.row_count, c.changed;
            changed := changed || c.id;
        elsif made.row_count > 0 then
            insert into _old_output values (h.id);
        end if;

        if outcome is not null then
            update _cache
            set output = c.output, digest = c.digest, row_count = c.row_count, changed = c.changed, updated = h.completed,
                built = pinned, basis = pinned_basis || jsonb_build_object(id, c.output), error = null,
                running = null, pinned = null, pinned_basis = null
            where id = c.id;
            update _history set refresh = outcome, row_count = c.row_count where id = h.id;
            moved := moved || c.id;
        else
            update _cache
            set error = case h.state when 'failed' then h.error else error end, running = nullif(running, h.id),
                pinned = case when running <> h.id then pinned end
            where id = c.id;
        end if;
    end loop;

    if moved <> '{}' then
        perform _tell(id) from _subscription where cache = any (changed);
        perform _settle(moved || _readers(moved));
    end if;
end
$$;

-- The hook in `_close`, for batches with a run of a job in a graph.
create or replace function _graph_runs_ended(runs bigint[]) returns void language plpgsql as $$
begin
    perform _updates_ended(runs);
    perform _upstream_ended(runs);
end
$$;

-- The hook in `_fire`, for ticks of datasets and of jobs with `after`. It locks in the same order as the one above.
create or replace function _graph_ticks(job_ids bigint[], ticks timestamptz[]) returns void language plpgsql as $$
declare
    j job;
    tick timestamptz;
    caches bigint[];
begin
    for j in
        select * from job x where x.id = any (job_ids) order by x.after <> '{}', case when x.after = '{}' then x.owner end, x.id
    loop
        tick := ticks[array_position(job_ids, j.id)];
        caches := array(select id from _cache where job_id = j.id);
        if j.dataset and caches = '{}' then
            continue;
        elsif j.after <> '{}' then
            perform _gated_tick(j, tick);
            continue;
        end if;
        perform _lock_pipeline(j.owner);
        if _queue_updates(caches, 'schedule', tick) > 0 then
            update _schedule set skip_run = null where job_id = j.id and skip_run is not null;
        else
            perform _skip(array[j.id], array[1::bigint], array[tick], array[tick],
                          array['each of its caches had an update waiting, or waited for its sources']);
        end if;
    end loop;
end
$$;
-- The rows of caches: how an update stores them, how a transform reads them, and when they go.

-- Adds a chunk to a SQL update's rows. Unless its statement commits `alone`, that takes no lock, so that the run can be
-- canceled meanwhile; the mark then decides whether the rows stay.
create or replace function _keep(run_id bigint, attempt_fence bigint, rows jsonb, alone boolean) returns void
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    if alone or not exists (
        select from _queue where id = run_id and fence = attempt_fence and node is not null and run_as = session_user
    ) then
        perform _own(run_id, attempt_fence);
    end if;
    perform _add_chunk(run_id, 'row', rows, true);
end
$$;

-- Executes the last statement of a SQL dataset and keeps its rows, in chunks of about 256 kB. It has the job's own
-- rights and search_path, hence the qualified names.
create or replace function _keep_query(run_id bigint, attempt_fence bigint, query text, alone boolean) returns void
language plpgsql as $$
declare
    found_row record;
    value jsonb;
    names text[];
    chunk jsonb[] := '{}';
    bytes integer := 0;
begin
    for found_row in execute query loop
        value := pg_catalog.to_jsonb(found_row);
        if names is null then
            names := array(select pg_catalog.jsonb_object_keys(value));
        end if;
        if pg_catalog.cardinality(names) = 1 and pg_catalog.jsonb_typeof(value -> names[1]) = 'object' then
            value := value -> names[1];
        end if;
        chunk := pg_catalog.array_append(chunk, value);
        bytes := bytes + pg_catalog.pg_column_size(value);
        if bytes > 262144 then
            perform pgjobd._keep(run_id, attempt_fence, pg_catalog.to_jsonb(chunk), alone);
            chunk := '{}';
            bytes := 0;
        end if;
    end loop;
    if bytes > 0 then
        perform pgjobd._keep(run_id, attempt_fence, pg_catalog.to_jsonb(chunk), alone);
    end if;
end
$$;

-- The version of a source that the run, or the update at the root of its tree, has pinned.
create or replace function _pinned_source(run_id bigint, wanted text) returns bigint language plpgsql stable as $$
declare
    root_id bigint := coalesce(
        (select l.root from _lane l where l.id = (select q.lane from _queue q where q.id = run_id)), run_id);
    sources jsonb := (
        select c.pinned -> 'sources' from _cache c
        where c.id = (select q.lane from _queue q where q.id = root_id) and c.running = root_id
    );
begin
    if sources ? btrim(wanted) then
        return sources -> btrim(wanted);
    end if;
    raise undefined_object using message = format('"%s" is not among this job''s sources%s', wanted,
        _did_you_mean(wanted, array(select jsonb_object_keys(sources))));
end
$$;

-- For a script: the chunk with this number, from 1 on, or null after the last.
create or replace function _source_chunk(run_id bigint, wanted text, number integer) returns jsonb
language plpgsql stable as $$
declare
    version bigint := _pinned_source(run_id, wanted);
begin
    return (select rows from _output where (run, kind, chunk) = (version, 'row', number));
end
$$;

create or replace function _source_chunks(wanted text) returns setof jsonb
language plpgsql stable security definer rows 10 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    version bigint := _pinned_source(_calling_run('source'), wanted);
begin
    return query select rows from _output where run = version and kind = 'row' order by chunk;
end
$$;

create or replace function source(name text) returns setof jsonb language sql stable
begin atomic
    select jsonb_array_elements(chunk) from _source_chunks(name) chunk;
end;

-- Whether a cache has this run's rows, or an update may still read them.
create or replace function _holds_rows(run_id bigint) returns boolean language sql stable
return exists (select from _cache where output = run_id) or exists (select from _old_output where run = run_id);

-- Deletes about 2,000 chunks that no update can read any more. Returns whether there may be more. Nothing comes to
-- refer to a version that has been replaced, so one snapshot is enough.
create or replace function _drop_old_output() returns boolean language plpgsql as $$
declare
    budget integer := 2000;
    old bigint;
    deleted integer;
begin
    if not exists (select from _old_output) then
        return false;
    end if;
    foreach old in array array(
        select o.run from _old_output o
        where o.run not in (
            select version::bigint
            from _cache c, unnest(array[c.ready, c.pinned]) inputs, jsonb_each(inputs -> 'sources') s (name, version)
            where c.depth > 0
        )
        order by o.run limit budget for update skip locked
    ) loop
        delete from _output
        where run = old and kind = 'row' and chunk > (select _last_chunk(old, 'row')) - budget;
        get diagnostics deleted = row_count;
        if deleted < budget then
            delete from _old_output where run = old;
        end if;
        budget := budget - greatest(deleted, 1);
        if budget <= 0 then
            return true;
        end if;
    end loop;
    return false;
end
$$;
-- Vars: which a job depends on, and what values a subscriber gets.

-- The role's own value, or else the only one among the roles that it is a member of; otherwise null.
create or replace function _secured_for(who text, var text) returns jsonb language sql stable
return coalesce(
    (select value from _secured_value where name = var and role = who),
    (select (array_agg(value))[1] from _secured_value where name = var and _is_member(who, role) having count(distinct value) = 1)
);

create or replace function set_secured_var(role text, name text, value jsonb) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
begin
    if value is not null and role is distinct from _daemon_role() then
        perform _check_tenant(role);
    end if;
    if not exists (select from job j where btrim($2) = any (j.vars)) then
        raise warning 'no job has a var "%" yet%', btrim($2),
            _did_you_mean(btrim($2), array(select distinct unnest(j.vars) from job j));
    end if;
    insert into _secured values (btrim($2)) on conflict do nothing;
    delete from _secured_value where (name, role) = (btrim($2), $1);
    insert into _secured_value select btrim($2), $1, $3 where $3 is not null;
    perform _audit_admin('secure', 'var', btrim(name), format('%s: %s', role, value)), _hint('pipelines');
end
$$;

create or replace function unsecure_var(name text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
begin
    delete from _secured where name = btrim($1);
    if not found then
        raise undefined_object using message = format('there is no secured var "%s"%s', $1,
            _did_you_mean($1, array(select s.name from _secured s)));
    end if;
    delete from _secured_value where name = btrim($1);
    perform _audit_admin('unsecure', 'var', btrim(name), null), _hint('pipelines');
end
$$;

create or replace view secured_var with (security_barrier) as
select v.role, s.name, v.value
from _secured s
left join _secured_value v using (name),
_if_mine(v.role);

-- The vars of a job and of all its sources, each with its value in the params of the nearest job that has one.
create or replace function _vars_of(j job) returns table (name text, fallback jsonb) language plpgsql stable as $$
#variable_conflict use_column
begin
    return query
    with recursive above (name) as (
        select j.name::text collate "C"
        union
        select unnest((select u.sources from job u where (u.name, u.owner) = (above.name, j.owner))) from above
    ), jobs as materialized (
        select row_number() over () as position, u.vars, u.params
        from above, lateral (select * from job u where (u.name, u.owner) = (above.name, j.owner) offset 0) u
    )
    select v.name, (select params -> v.name from jobs where params ? v.name order by position limit 1)
    from (select distinct unnest(vars) as name from jobs) v;
end
$$;

-- The value of every var that a subscription of `who` depends on. A `new` one is refused if it asks for a var that the
-- job does not have or that is not its to choose; one that exists follows what has changed around it.
create or replace function _vars_for(who text, j job, asked jsonb, new boolean) returns jsonb language plpgsql stable as $$
declare
    v record;
    value jsonb;
    vars jsonb := '{}';
    missing text;
    unknown text;
begin
    if not j.dataset then
        raise wrong_object_type using message = format('job "%s" is no dataset', j.name), hint = 'Set dataset = true.';
    end if;
    for v in select o.*, (select true from _secured s where s.name = o.name) as secured from _vars_of(j) o loop
        value := case when v.secured then _secured_for(who, v.name) else coalesce(asked -> v.name, v.fallback) end;
        if v.secured and value is null then
            raise insufficient_privilege using
                message = format('var "%s" is secured, and role "%s" has no value for it, or several', v.name, who),
                hint = 'An administrator sets one with pgjobd.set_secured_var.';
        elsif new and asked -> v.name <> value then
            raise insufficient_privilege using
                message = format('var "%s" is secured, so its value comes from your role', v.name), hint = 'Leave it out.';
        elsif value is null then
            missing := v.name;
        end if;
        vars := vars || jsonb_build_object(v.name, value);
    end loop;

    select min(key) into unknown from jsonb_object_keys(asked) key where new and not vars ? key;
    if unknown is not null then
        raise invalid_parameter_value using message = format('job "%s" has no var "%s"%s', j.name, unknown,
            _did_you_mean(unknown, array(select jsonb_object_keys(vars))));
    elsif missing is not null then
        raise invalid_parameter_value using message = format('job "%s" needs a value for its var "%s"', j.name, missing);
    end if;
    return vars;
end
$$;
-- Subscriptions, and bringing caches up and down with them.
--
-- A subscriber's transaction may stay open, so it only adds rows and holds key-share locks, which keep a cache from
-- being dropped and block no update. `_tend` does the rest. It compares each subscription's `shape` with that of the
-- owner's jobs, so it cannot miss a change whichever transaction commits first.

-- A hash of everything that decides which cache a subscription gets, and what goes into that.
create or replace function _shape(of_owner text) returns text language plpgsql stable as $$
begin
    return encode(_cache_key(jsonb_build_array(
        (select jsonb_agg(jsonb_build_array(j.id, j.name, j.type, j.sources, j.vars, j.params, j.callers, j.database, (
                    select r.text_id from _resource r where (r.name, r.owner) = (coalesce(j.resource, j.name), j.owner)
                )) order by j.id)
         from job j where j.dataset and j.owner = of_owner),
        (select jsonb_agg(name order by name) from _secured),
        (select jsonb_agg(v order by name, role) from _secured_value v),
        (select jsonb_agg(array[roleid, member] order by roleid, member) from pg_auth_members),
        (select relacl::text from pg_class where oid = 'job'::regclass)
    )), 'base64');
end
$$;

-- The job's cache for these values of the vars, which is made if need be, after those of its sources. Only `_tend`
-- passes a shape: caches that were wired for another are then wired again.
create or replace function _bring_up(j job, all_vars jsonb, new_shape text) returns bigint language plpgsql as $$
declare
    own jsonb := (select coalesce(jsonb_object_agg(v.name, all_vars -> v.name), '{}') from _vars_of(j) v);
    c _cache;
    problem text;
    sources bigint[];
    level integer;
begin
    select * into c from _cache where job_id = j.id and key = _cache_key(own) for key share;
    if found and (new_shape is null or c.shape = new_shape) then
        return c.id;
    end if;
    problem := _graph_problem(j.id, false);
    if problem is not null then
        raise invalid_object_definition using message = format('job "%s" has a problem: %s', j.name, problem);
    end if;
    sources := array(
        select _bring_up((select u from job u where (u.name, u.owner) = (n.name, j.owner)), all_vars, new_shape)
        from unnest(j.sources) n (name)
    );
    level := coalesce((select max(depth) + 1 from _cache where id = any (sources)), 0);

    if c.id is null then
        insert into _cache (job_id, key, owner, vars, depth, shape)
        values (j.id, _cache_key(own), j.owner, own, level, coalesce(new_shape, ''))
        on conflict do nothing
        returning * into c;
        if not found then
            return _bring_up(j, all_vars, new_shape);
        end if;
        insert into _lane (id, job_id, slots) values (c.id, j.id, 1);
    else
        update _cache set shape = new_shape, depth = level, unsettled = true where id = c.id;
    end if;

    if (select jsonb_object_agg(name, source) from _wire where cache = c.id)
        is distinct from (select jsonb_object_agg(name, id) from unnest(j.sources, sources) s (name, id)) then
        with cut as (delete from _wire where cache = c.id returning source)
        update _cache set doubted = true where id = any (array(select source from cut));
        insert into _wire (cache, name, source) select c.id, name, id from unnest(j.sources, sources) s (name, id);
        update _cache set ready = null where id = c.id and ready is not null;
    end if;
    -- A feed reads no other cache, so its first update can be queued without the owner's lock.
    if level = 0 then
        perform _settle(array[c.id]);
    end if;
    return c.id;
end
$$;

create or replace function _expiry(ttl interval) returns timestamptz language plpgsql as $$
begin
    if ttl <= interval '0' then
        raise invalid_parameter_value using message = format('ttl must be positive, not %s', ttl);
    end if;
    return clock_timestamp() + ttl;
end
$$;

create or replace function subscribe(
    job text, vars jsonb default '{}', ttl interval default '1 hour', caller _caller default _me()
) returns bigint language plpgsql security definer
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
#variable_conflict use_variable
declare
    who text := _role_of(caller);
    j job := _find_job(who, job);
    all_vars jsonb;
    cache bigint;
    added bigint;
begin
    vars := coalesce(nullif(vars, 'null'), '{}');
    ttl := coalesce(ttl, '1 hour');
    if jsonb_typeof(vars) <> 'object' then
        raise invalid_parameter_value using message = format('vars must be a JSON object, not %s', jsonb_typeof(vars));
    elsif octet_length(vars::text) > 8192 then
        raise program_limit_exceeded using message = 'vars may have at most 8 kB';
    end if;
    all_vars := _vars_for(who, j, vars, true);
    select c.id into cache from _cache c where c.job_id = j.id and c.key = _cache_key(all_vars) for key share;
    if not found then
        insert into _pipeline values (j.owner) on conflict do nothing;
        cache := _bring_up(j, all_vars, null);
    end if;
    insert into _subscription (job_id, owner, role, asked, cache, ttl, expires)
    values (j.id, j.owner, who, vars, cache, ttl, _expiry(ttl))
    returning id into added;
    perform _hint('pipelines');
    return added;
end
$$;

create or replace function renew(subscription bigint, ttl interval default null, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
begin
    update _subscription s set ttl = coalesce($2, s.ttl), expires = _expiry(coalesce($2, s.ttl))
    where s.id = $1 and (s.expires > clock_timestamp()) is true and _acts_for(who, s.role);
    return found;
end
$$;

create or replace function unsubscribe(subscription bigint, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
begin
    update _subscription s set expires = '-infinity'
    where s.id = $1 and (s.expires > clock_timestamp()) is true and _acts_for(who, s.role);
    if not found then
        return false;
    end if;
    perform _hint('pipelines');
    return true;
end
$$;

-- Whether the subscription still has a cache for other values of secured vars than its role has now.
create or replace function _is_displaced(subscription bigint, caller _caller) returns boolean
language plpgsql stable security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
begin
    return exists (
        select from _subscription s, lateral (select vars from _cache c where c.id = s.cache offset 0) c, _secured v
        where s.id = $1 and _acts_for(who, s.role)
          and c.vars ? v.name and c.vars -> v.name is distinct from _secured_for(s.role, v.name)
    );
end
$$;

-- Being stable, it sees a cache and its rows in one snapshot. It checks rights and secured vars itself, since they
-- must count from their commit and not from when a node gets round to them.
create or replace function _data_chunks(subscription bigint, caller _caller) returns setof jsonb
language plpgsql stable security definer rows 10 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
    s _subscription;
    c _cache;
begin
    select * into s from _subscription where id = $1 and (expires > clock_timestamp()) is true and _acts_for(who, role);
    if not found then
        raise undefined_object using message = format('there is no subscription %s', $1),
            hint = 'It may have expired. Subscribe again.';
    end if;
    s.problem := coalesce(s.problem, _access_problem(s.role, s.job_id));
    if s.problem is not null then
        raise object_not_in_prerequisite_state using message = format('subscription %s has a problem: %s', $1, s.problem);
    end if;
    select * into c from _cache where id = s.cache;
    if not _is_displaced($1, caller) then
        return query select rows from _output where run = c.output and kind = 'row' order by chunk;
    end if;
end
$$;

create or replace function data(subscription bigint) returns setof jsonb language sql stable
begin atomic
    select jsonb_array_elements(chunk) from _data_chunks(subscription, _me()) chunk;
end;

create or replace function _access_problem(who text, of_job bigint) returns text language plpgsql stable as $$
begin
    return case (select j.owner = who or _may_submit(who, j) from job j where j.id = of_job)
        when true then case when not _has_access(who) then format('role "%s" has lost its access', who) end
        when false then format('role "%s" is no longer among the job''s callers', who)
        else 'its job was deleted'
    end;
end
$$;

-- Gives some subscriptions that are new, or older than the shape, the cache that they should have. Returns whether it
-- found any. At most 50 groups, as each takes a subtransaction.
create or replace function _attach(of_owner text, new_shape text) returns boolean language plpgsql as $$
declare
    g record;
    j job;
    new_cache bigint;
    new_problem text;
begin
    for g in
        with older as (select * from _subscription where owner = of_owner and shape < new_shape limit 500 for update skip locked),
             newer as (select * from _subscription where owner = of_owner and shape > new_shape limit 500 for update skip locked)
        select job_id, role, asked, cache, problem, array_agg(id) as ids
        from (table older union all table newer) s
        group by job_id, role, asked, asked::text, cache, problem
        limit 50
    loop
        select * into j from job where id = g.job_id;
        new_cache := null;
        new_problem := _access_problem(g.role, g.job_id);
        if new_problem is null then
            begin
                new_cache := _bring_up(j, _vars_for(g.role, j, g.asked, false), new_shape);
            exception when wrong_object_type or insufficient_privilege or invalid_parameter_value
                    or invalid_object_definition or statement_too_complex then
                new_problem := sqlerrm;
            end;
        end if;
        update _subscription set shape = new_shape, cache = new_cache, problem = new_problem where id = any (g.ids);
        if (new_cache, new_problem) is distinct from (g.cache, g.problem) then
            update _cache set doubted = true where id = g.cache;
            perform _tell(id) from unnest(g.ids) id;
        end if;
    end loop;
    return found;
end
$$;

-- Drops those of some doubted caches that nothing needs, and doubts their sources in turn. Returns whether it found any.
create or replace function _drop_caches(of_owner text) returns boolean language plpgsql as $$
declare
    -- The lock comes first, so that the next statement sees every subscriber that has got hold of one of them.
    doubts bigint[] := array(select id from _cache where owner = of_owner and doubted limit 500 for update skip locked);
    c _cache;
begin
    update _cache set doubted = false where id = any (doubts);
    for c in
        delete from _cache x
        where x.id = any (doubts) and (select true from _subscription s where s.cache = x.id limit 1) is null
          and (select true from _wire w where w.source = x.id limit 1) is null
        returning x.*
    loop
        with cut as (delete from _wire where cache = c.id returning source)
        update _cache set doubted = true where id = any (array(select source from cut)) and not doubted;
        insert into _old_output select c.output where c.output is not null;
        -- Any that is missed here is canceled when it is claimed, as it has no lane.
        perform _cancel(array(
            select id from _queue where id = any (array[c.waiting, c.running] || array(
                select q.id from _queue q
                where q.stage = 'ready' and q.lane between c.id and c.id
                  and q.rank = (select _rank(priority, 'submit') from job where id = c.job_id)
                order by q.lane, q.id
            )) for update skip locked
        ), 'its cache was dropped, as nothing is subscribed to it');
        delete from _lane where id = c.id;
    end loop;
    return doubts <> '{}';
end
$$;

-- The owners for which `_tend` has something to do. Looking takes no lock.
create or replace function _untended() returns setof text language plpgsql stable as $$
begin
    return query
    select p.owner::text collate "default"
    from _pipeline p, lateral (
        select (select min(shape) from _subscription where owner = p.owner) as lowest,
               (select max(shape) from _subscription where owner = p.owner) as highest,
               (select min(expires) from _subscription where owner = p.owner) as expires
        offset 0
    ) s
    where case
        when s.expires <= clock_timestamp() or s.lowest <> s.highest then true
        when (select true from _cache where owner = p.owner and doubted limit 1) then true
        when (select true from _cache where owner = p.owner and unsettled limit 1) then true
        when s.lowest is not null then s.lowest <> _shape(p.owner)
    end;
end
$$;

-- One step of keeping an owner's caches in line with its subscriptions and jobs. Returns whether it did anything.
create or replace function _tend(of_owner text) returns boolean language plpgsql as $$
declare
    moment timestamptz := clock_timestamp();
    ended bigint[];
    behind bigint[];
    busy boolean;
begin
    perform _lock_pipeline(of_owner);
    with gone as (
        delete from _subscription where id = any (array(
            select id from _subscription where owner = of_owner and expires <= moment order by expires limit 5000
            for update skip locked
        ))
        returning cache
    )
    select array_agg(distinct cache) into ended from gone;
    update _cache set doubted = true where id = any (ended);

    busy := _attach(of_owner, _shape(of_owner));
    for step in 1 .. 20 loop
        exit when not _drop_caches(of_owner);
        busy := true;
    end loop;
    behind := array(select id from _cache where owner = of_owner and unsettled limit 2000);
    -- A cache whose job is gone is not settled, and must not come up again.
    update _cache set unsettled = false where id = any (behind);
    perform _settle(behind);
    return busy or ended is not null or behind <> '{}';
end
$$;
-- Noticing the TRUNCATE of a partition that was added after `observe`. No trigger fires for it, and only a superuser
-- could have one added in time. But it gives the partition a new file, where a table's first file is named for its oid.

-- The partitions that have a file which is not known yet. It reads the catalog, since pg_partition_tree would lock them.
create or replace function _new_partition_files(relation regclass) returns setof _partition_file language sql stable
begin atomic
    with recursive below (member) as (
        select i.inhrelid from pg_inherits i where i.inhparent = relation
        union all
        select i.inhrelid from below, lateral (select inhrelid from pg_inherits i where i.inhparent = below.member offset 0) i
    )
    select c.oid, c.relfilenode
    from below, lateral (select oid, relfilenode from pg_class c where c.oid = below.member and c.relispartition offset 0) c
    where c.relfilenode not in (0, c.oid)
      and not exists (select from _partition_file f where (f.member, f.file) = (c.oid, c.relfilenode) offset 0);
end;

-- Notes the files as they are, for a caller that has dealt with all that happened to them.
create or replace function _know_partition_files(relation regclass) returns void language sql volatile
begin atomic
    insert into _partition_file select * from _new_partition_files(relation);
end;

-- Stores a change if a partition that has no trigger for it has been truncated. The caller has locked the observers.
create or replace function _notice_truncation(observed regclass) returns void language sql volatile
begin atomic
    with noted as (insert into _partition_file select * from _new_partition_files(observed) returning member)
    insert into _event (observer, at, event)
    select o.id, clock_timestamp(), 'truncate' from _observer o
    where o.relation = observed and 'truncate' = any (o.events) and exists (
        select from noted
        where not exists (select from pg_trigger t where (t.tgrelid, t.tgname) = (noted.member, 'pgjobd_truncate') offset 0)
    );
end;

create or replace function _notice_truncations() returns void language plpgsql as $$
declare
    observed regclass;
begin
    for observed in select distinct relation from _observer where 'truncate' = any (events) loop
        continue when not exists (select from _new_partition_files(observed));
        if pg_try_advisory_xact_lock('_observer'::regclass::oid::integer, observed::oid::integer) then
            perform _notice_truncation(observed);
        end if;
    end loop;
    delete from _partition_file f
    where not exists (select from pg_class c where c.oid = f.member and c.relfilenode = f.file offset 0);
end
$$;
-- Turning changes of users' tables into runs. `observers.sql` puts the triggers in place.
--
-- All this runs inside a writer's statement, so it locks no row, and whatever can fail is either caught or left to a
-- node: a change that cannot become a run at once waits in `_event`.

-- A transaction that has notified cannot be prepared.
create or replace function _may_notify() returns boolean language sql stable
return current_setting('max_prepared_transactions') = '0';

-- Queues a run that no user has asked for, and so refuses nothing: the caller keeps `details` small.
create or replace function _submit_event(j job, details jsonb, description text) returns bigint language plpgsql as $$
declare
    rank bigint := _rank(j.priority, 'event');
    created timestamptz := clock_timestamp();
    run bigint;
begin
    insert into _queue (lane, rank, created, scheduled, job_id, priority, job, owner, trigger, run_by, run_as, params, description)
    values (j.id, rank, created, created, j.id, j.priority, j.name, j.owner, 'event', j.owner, j.owner, j.params || details, description)
    returning id into run;
    if current_setting('pgjobd.run', true) <> '' then
        perform _submitted_by_run(array[run]);
    end if;
    if _may_notify() then
        perform _hint_ready(rank, j.id, run);
    end if;
    return run;
end
$$;

create or replace function _change_details(relation regclass, event text, keys jsonb) returns jsonb language plpgsql stable as $$
begin
    return jsonb_build_object('table', relation::text, 'event', event, 'keys', keys);
end
$$;

-- A null among `batches` stands for keys that are not known.
create or replace function _submit_change(j job, relation regclass, event text, batches jsonb[], led_by bigint[] default null)
returns void language plpgsql as $$
declare
    keys jsonb;
    submitted bigint;
begin
    foreach keys in array batches loop
        submitted := _submit_event(j, _change_details(relation, event, keys), format('%s on %s', event, relation));
        if led_by is not null then
            insert into _alerted values (submitted, led_by) on conflict do nothing;
        end if;
    end loop;
end
$$;

-- The bytes that the job's params leave for keys.
create or replace function _room_for_keys(j job, relation regclass) returns bigint language plpgsql stable as $$
begin
    return (select max_params from _setting) - octet_length((j.params || _change_details(relation, 'truncate', null))::text);
end
$$;

-- A query for the distinct values of `source`, as JSON arrays of at most $1 bytes each, or one null if one is too long.
create or replace function _batches_query(source text) returns text language sql stable
return format($query$
    select array(
        select case when batch is not null then jsonb_agg(key order by key) end
        from (
            select key, (sum(bytes) over (order by key rows unbounded preceding) - 1)
                        / nullif(greatest($1 - max(bytes) over (), 0), 0) as batch
            from (select key, octet_length(key::text) + 2 as bytes from (select distinct key from (%s) s (key)) d) sized
        ) placed
        group by batch order by batch
    )$query$, source);

-- An expression for a row's key, or null if the table has none. to_jsonb would run a user's cast to json with the
-- daemon's rights, so a type that is not built in goes through its output function. `coalesce` sees through domains.
create or replace function _key_expression(o _observer) returns text language plpgsql stable as $$
begin
    return (
        select 'jsonb_build_object(' || string_agg(format($key$%1$L, case
            when pg_typeof(coalesce(%1$I, null))::oid < 16384 and pg_typeof(%1$I) <> 'record'::regtype then to_jsonb(%1$I)
            when num_nulls(%1$I) = 0 then to_jsonb(format('%%s', %1$I))
        end$key$, name), ', ') || ')'
        from unnest(coalesce(o.keys, array(
            select a.attname::text from pg_constraint c join pg_attribute a on a.attrelid = c.conrelid and a.attnum = any (c.conkey)
            where c.conrelid = o.relation and c.contype = 'p'
        ))) name
    );
end
$$;

-- Fires after a statement, and after each row that is written straight to a partition that has no statement triggers.
create or replace function _observed() returns trigger language plpgsql security definer
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off
set lock_timeout = 0 as $$
declare
    event text := lower(tg_op);
    old_source text := case tg_level when 'ROW' then '(select ($2).*) r' else 'old_rows' end;
    new_source text := case tg_level when 'ROW' then '(select ($3).*) r' else 'new_rows' end;
    changed integer := 1;
    watch record;
    key text;
    source text;
    room bigint;
    truncation text;
    batches jsonb[];
    led_by bigint[];
begin
    if tg_level = 'STATEMENT' and tg_op in ('INSERT', 'UPDATE') then
        select count(*) into changed from (select from new_rows limit 2) r;
    elsif tg_level = 'STATEMENT' and tg_op = 'DELETE' then
        select count(*) into changed from (select from old_rows limit 2) r;
    end if;
    if changed = 0 then
        return null;
    end if;

    for watch in
        select o, j, o.id, o.relation, o.debounce
        from _observer o, lateral (select j from job j where (j.name, j.owner) = (o.job, o.owner) offset 0) j
        where o.relation = any (array[tg_relid, pg_partition_root(tg_relid)]::regclass[]) and event = any (o.events)
    loop
        batches := '{null}';
        if tg_op = 'TRUNCATE' then
            -- This fires for the table and for each of its partitions.
            truncation := extract(epoch from statement_timestamp());
            continue when current_setting('pgjobd.truncated_' || watch.id, true) = truncation;
            perform set_config('pgjobd.truncated_' || watch.id, truncation, true), _know_partition_files(watch.relation);
        else
            begin
                key := _key_expression(watch.o);
                if key is not null then
                    source := concat_ws(' union all ',
                        case when tg_op <> 'INSERT' then format('select %s from %s', key, old_source) end,
                        case when tg_op <> 'DELETE' then format('select %s from %s', key, new_source) end);
                    room := _room_for_keys(watch.j, watch.relation);
                    -- The usual statement changes one row, and planning the split would double its cost.
                    if changed = 1 then
                        execute format('select array[jsonb_agg(distinct key)] from (%s) s (key)', source)
                        into batches using room, old, new;
                    end if;
                    if changed > 1 or octet_length(batches[1]::text) > room then
                        execute _batches_query(source) into batches using room, old, new;
                    end if;
                end if;
            exception when others then
                batches := '{null}';
                raise warning 'pgjobd cannot read the keys of the changed rows of %: %', watch.relation, sqlerrm;
            end;
        end if;

        if watch.debounce is null and tg_level = 'STATEMENT' then
            -- Only a transaction's first run is guarded: it takes all the locks, and many subtransactions slow the server.
            if current_setting('pgjobd.has_submitted', true) = 'on' then
                perform _submit_change(watch.j, watch.relation, event, batches);
                continue;
            end if;
            begin
                perform _submit_change(watch.j, watch.relation, event, batches), set_config('pgjobd.has_submitted', 'on', true);
                continue;
            exception when others then
                null;
            end;
        end if;
        if current_setting('pgjobd.run', true) <> '' then
            led_by := _handlers_behind(array[_current_run()]);
        end if;
        insert into _event (observer, at, event, keys, handlers) select watch.id, clock_timestamp(), event, unnest(batches), led_by;
        if watch.debounce is null and _may_notify() then
            perform _hint('events');
        end if;
    end loop;
    return null;
end
$$;

-- Tells the row triggers of a partitioned table that a statement trigger will see their rows.
create or replace function _observing() returns trigger language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    perform set_config('pgjobd.observing_' || coalesce(pg_partition_root(tg_relid)::oid, 0), tg_when, true);
    return null;
end
$$;

-- Makes runs of an observer's waiting changes. The caller has locked the observer.
create or replace function _submit_waiting_changes(o _observer) returns void language plpgsql as $$
declare
    ids bigint[];
    kind text;
    known boolean;
    all_by_handlers boolean;
    batches jsonb[] := '{null}';
    j job;
begin
    select array_agg(id), case when min(event) = max(event) then min(event) else 'mixed' end, bool_and(keys is not null),
           bool_and(handlers is not null)
    into ids, kind, known, all_by_handlers
    from _event where observer = o.id;
    select * into j from job where (name, owner) = (o.job, o.owner);
    if found and ids is not null then
        if known then
            execute _batches_query('select jsonb_array_elements(keys) from _event where id = any ($2)')
            into batches using _room_for_keys(j, o.relation), ids;
        end if;
        -- With anyone else's change among them, the run would have come anyway, and its failure is news to the handlers.
        perform _submit_change(j, o.relation, kind, batches, case when all_by_handlers then
            array(select distinct unnest(handlers) from _event where id = any (ids)) end);
    end if;
    delete from _event where id = any (ids);
end
$$;

-- Submits the changes whose debounce is over, and forgets tables that have been dropped. Returns the seconds until
-- the next debounce is over, or null.
create or replace function _submit_due_changes() returns double precision language plpgsql as $$
declare
    waiting record;
    o _observer;
    next_due timestamptz;
begin
    for waiting in
        with recursive observed (id) as (
            select min(observer) from _event
            union all
            select (select min(observer) from _event where observer > observed.id) from observed where id is not null
        )
        select observed.id, (select least(max(at) + w.debounce, min(at) + 10 * w.debounce) from _event where observer = observed.id) as due,
               w.id is null as orphaned
        from observed left join _observer w on w.id = observed.id
        where observed.id is not null
    loop
        if waiting.orphaned then
            delete from _event where observer = waiting.id;
        elsif waiting.due > clock_timestamp() then
            next_due := least(next_due, waiting.due);
        else
            for o in select * from _observer where id = waiting.id for update skip locked loop
                perform _submit_waiting_changes(o);
            end loop;
        end if;
    end loop;
    delete from _observer w where not exists (select from pg_class c where c.oid = w.relation offset 0)
      and not exists (select from _event e where e.observer = w.id offset 0);
    return extract(epoch from next_due - clock_timestamp());
end
$$;
-- `observe` and `unobserve`. They have the caller's rights, since the triggers go on the caller's table. All observers
-- of a table share its triggers, which do nothing without a row in `_observer`.

-- The table and its partitions.
create or replace function _tables_of(relation regclass) returns table (member regclass) language sql stable
begin atomic
    select relation union select relid from pg_partition_tree(relation);
end;

-- The triggers that these events need. A statement trigger fires only for the table that the statement names, so each
-- partition gets its own. One that is added later inherits only row triggers, which therefore stand behind the rest.
create or replace function _triggers_for(relation regclass, events text[])
returns table (member regclass, name text, definition text) language sql stable
begin atomic
    select t.member, 'pgjobd_' || event, format('after %s on %s %s execute function pgjobd._observed()', event, t.member, case event
        when 'insert' then 'referencing new table as new_rows'
        when 'update' then 'referencing old table as old_rows new table as new_rows'
        when 'delete' then 'referencing old table as old_rows' end)
    from _tables_of(relation) t, unnest(events) event
    union all
    select t.member, 'pgjobd_' || moment,
           format('%s insert or update or delete on %s execute function pgjobd._observing()', moment, t.member)
    from _tables_of(relation) t, unnest('{before, after}'::text[]) moment
    where events <> '{}' and pg_partition_root(relation) is not null
    union all
    select relation, 'pgjobd_row_' || event, format(
        $$after %s on %s for each row
          when (current_setting('pgjobd.observing_' || pg_partition_root(%s.tableoid)::oid::text, true) is distinct from 'BEFORE')
          execute function pgjobd._observed()$$, event, relation, case event when 'insert' then 'new' else 'old' end)
    from unnest(events) event
    where event <> 'truncate' and pg_partition_root(relation) is not null;
end;

create or replace function _place_triggers(relation regclass, events text[], adding boolean) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    t record;
begin
    for t in
        select member, name, wanted.definition, present.name is not null as present
        from _triggers_for(relation, events) wanted
        full join (
            select tgrelid::regclass as member, tgname::text as name, tgenabled
            from pg_trigger
            where tgrelid = any (array(select member::oid from _tables_of(relation))) and tgparentid = 0
              and tgfoid in ('_observed'::regproc, '_observing'::regproc)
        ) present using (member, name)
        where wanted.name is null or (adding and coalesce(present.tgenabled, 'D') = 'D')
        order by member = relation desc, member
    loop
        if t.definition is not null then
            execute format('create or replace trigger %I %s', t.name, t.definition);
        elsif pg_has_role((select relowner from pg_class where oid = t.member), 'usage') then
            execute format('drop trigger %I on %s', t.name, t.member);
        else
            raise notice 'the trigger % on % is now idle; only the table''s owner can drop it', t.name, t.member;
        end if;
    end loop;
end
$$;

-- Orders the changes to one table's observers, and returns the events that they need.
create or replace function _observed_events(observed regclass) returns text[] language plpgsql as $$
begin
    perform pg_advisory_xact_lock('_observer'::regclass::oid::integer, observed::oid::integer);
    return array(select distinct unnest(events) from _observer where relation = observed);
end
$$;

create or replace function _check_observable(who text, relation regclass) returns void language plpgsql stable as $$
declare
    c pg_class;
begin
    select * into c from pg_class where oid = relation;
    if (c.relkind in ('r', 'p') and c.relpersistence <> 't' and c.relnamespace <> 'pgjobd'::regnamespace) is not true then
        raise wrong_object_type using message = format('%s cannot be observed', coalesce(relation::text, 'null')),
            hint = 'It must be a table that is neither temporary nor pgjobd''s own.';
    elsif not has_table_privilege(who, relation, 'trigger') then
        raise insufficient_privilege using message = format('role "%s" needs the TRIGGER privilege on %s', who, relation);
    elsif c.relispartition then
        raise wrong_object_type using message = format('%s is a partition', relation),
            hint = format('Observe %s.', pg_partition_root(relation));
    elsif exists (select from _tables_of(relation) t join pg_class p on p.oid = t.member where p.relkind = 'f') then
        raise wrong_object_type using message = format('%s has a foreign table as a partition', relation);
    end if;
end
$$;

create or replace function _add_observer(
    job_name text, observed regclass, wanted text[], pause interval, columns text[], caller _caller default _me()
) returns text[] language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    who text := _role_of(caller);
    j job := _find_job(who, job_name);
    known constant text[] := '{insert, update, delete, truncate}';
    names text[] := array(select attname::text from pg_attribute where attrelid = observed and attnum > 0 and not attisdropped);
    unknown text;
begin
    if not _acts_for(who, j.owner) then
        raise insufficient_privilege using message = 'only a job''s owner may have it observe a table';
    end if;
    perform _check_observable(who, observed);
    wanted := array(select distinct lower(btrim(event)) from unnest(coalesce(wanted, known)) event);
    select name into unknown from unnest(columns) name where (name = any (names)) is not true;
    if found then
        raise undefined_column using message = format('%s has no column "%s"%s', observed, unknown, _did_you_mean(unknown, names));
    elsif wanted = '{}' or not wanted <@ known then
        raise invalid_parameter_value using message = format('events must be some of %s, not %s', known, wanted);
    elsif pause not between interval '0' and interval '1 day' then
        raise invalid_parameter_value using message = 'debounce must be between 0 and 1 day';
    end if;

    perform _observed_events(observed), _notice_truncation(observed), _audit_run(who, 'observe', null, j.owner, j.name);
    insert into _observer (relation, job, owner, events, debounce, keys)
    values (observed, j.name, j.owner, wanted, nullif(pause, interval '0'), columns)
    on conflict (relation, job, owner) do update set events = excluded.events, debounce = excluded.debounce, keys = excluded.keys;
    return _observed_events(observed);
end
$$;

-- `remaining` is the events that still need triggers, or null to leave those alone. The job may be gone, so this goes by
-- its name.
create or replace function _remove_observer(
    job_name text, observed regclass, caller _caller default _me(), out removed boolean, out remaining text[]
) language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    who text := _role_of(caller);
    o _observer;
begin
    select * into o from _observer
    where relation = observed and btrim(job_name) in (job, owner || '/' || job) and _acts_for(who, owner)
    order by owner = _default_owner(who) desc limit 1;
    removed := found;
    if removed then
        perform _observed_events(observed), _notice_truncation(observed), _audit_run(who, 'unobserve', null, o.owner, o.job);
        delete from _observer where id = o.id;
        perform _submit_waiting_changes(o);
    end if;
    -- The owner may be after idle triggers, such as those that a partition keeps when it is detached.
    if removed or (select not relispartition and pg_has_role(who, relowner, 'usage') from pg_class where oid = observed) then
        remaining := _observed_events(observed);
    end if;
end
$$;

create or replace function observe(
    job text, relation regclass, events text[] default null, debounce interval default null, keys text[] default null
) returns void language sql volatile
return _place_triggers(relation, _add_observer(job, relation, events, debounce, keys), true);

-- Takes 'insert, update' as well as '{insert, update}'.
create or replace function observe(
    job text, relation regclass, events text, debounce interval default null, keys text[] default null
) returns void language sql volatile
return observe(job, relation, regexp_split_to_array(btrim(events, '{ }'), '\s*,\s*'), debounce, keys);

-- Returns whether the job observed the table.
create or replace function unobserve(job text, relation regclass) returns boolean
language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    outcome record := _remove_observer(job, relation);
begin
    if outcome.remaining is not null then
        perform _place_triggers(relation, outcome.remaining, false);
    end if;
    return outcome.removed;
end
$$;

create or replace function _observer_follows_job() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    -- An observer that a deleted job of the new name has left makes way.
    delete from _observer
    where (job, owner) = (new.name, new.owner)
      and relation in (select relation from _observer where (job, owner) = (old.name, old.owner));
    update _observer set job = new.name where (job, owner) = (old.name, old.owner);
    return null;
end
$$;

create or replace trigger renamed after update on job
for each row when (old.name <> new.name and old.owner = new.owner) execute function _observer_follows_job();

create or replace view observer with (security_barrier) as
select o.job, o.owner, o.relation, o.events, o.debounce, o.keys, case
    when not exists (select from job j where (j.name, j.owner) = (o.job, o.owner)) then
        'its job is gone: add it again, or call pgjobd.unobserve'
    when c.relispartition then format('the table has become a partition: observe %s', pg_partition_root(c.oid))
    when exists (select from pg_foreign_table f where pg_partition_root(f.ftrelid) = c.oid) then
        'a foreign table has become a partition, so writes to it through the root fail: detach it, or call pgjobd.unobserve'
    when (select count(*) from pg_trigger t, unnest(o.events) event
          where t.tgrelid = c.oid and t.tgname = 'pgjobd_' || event and t.tgenabled in ('O', 'A')) < cardinality(o.events) then
        'a trigger has been dropped or disabled: call pgjobd.observe again'
    when not o.keys <@ array(select attname::text from pg_attribute where attrelid = c.oid and not attisdropped) then
        'a column of its keys is gone: call pgjobd.observe again'
end as problem
from _observer o
join pg_class c on c.oid = o.relation,
_if_mine(o.owner);
-- Telling a handler job about failures, problems and overdue jobs.

-- Scheduled jobs that should have run at `due` and have not. A tick may be late by its period, but by at least ten
-- seconds and at most a minute, counted from the end of the last pause.
create or replace view _overdue with (security_barrier) as
select j.id as job_id, late.due
from job j
join _schedule s on s.job_id = j.id,
_if_mine(j.owner),
lateral (select (select g.run from _gate g where j.after <> '{}' and g.job_id = j.id) as run offset 0) gated,
lateral (select least(
    -- No node has made the tick.
    s.next_tick,
    -- Its run has not started.
    (select min(q.scheduled) from _queue q
     where q.id = any (s.ticks || gated.run || array(select c.waiting from _cache c where j.dataset and c.job_id = j.id))
       and (q.stage = 'ready' and q.trigger = 'schedule' and q.started is null and q.attempt = 1) is true),
    -- Ticks are being skipped, for a problem or for want of the jobs that it comes after.
    case when s.skip_run is not null then (
        select h.scheduled from _history h
        where h.id = s.skip_run and ((select p.problem is not null from _job p where p.id = j.id)
                                     or (select q.stage = 'deferred' and q.due is null from _queue q where q.id = gated.run))
    ) end
) as due offset 0) late
where j.enabled and (j.interval, j.timezone) = (s.interval, s.timezone) and late.due is not null
  and greatest(late.due, (select paused_until from _setting))
      < statement_timestamp() - greatest(interval '10 seconds', least(interval '1 minute', s.next_tick - s.last_tick));

-- A function, so that `job_status` neither plans that view nor is charged for it with every row.
create or replace function _is_overdue(job bigint) returns boolean language plpgsql stable cost 1
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
    return exists (select from _overdue where job_id = job);
end
$$;

-- The handler of the newest node that names one. One that has stopped counts for a while, so that no alert is lost
-- during its restart, but after those that run.
create or replace view _default_handler as
select on_failure as name from _node
where on_failure is not null and (stopped is null or stopped > statement_timestamp() - interval '1 hour')
order by stopped is null desc, id desc limit 1;

-- What is wrong with the default handler of a node that has not stopped. It calls only what any administrator may.
create or replace view _default_handler_problem as
select format('--on-failure names no job of the daemon''s role, so its alerts will be lost: "%s"%s', d.name,
              _did_you_mean(d.name, array(select j.name from job j where j.owner = daemon.role))) as problem
from _default_handler d, (select pg_get_userbyid(relowner)::text from pg_class where oid = '_schema'::regclass) daemon (role)
where exists (select from _node n where n.on_failure = d.name and n.stopped is null)
  and not exists (select from job j where (j.name, j.owner) = (d.name, daemon.role));

create or replace view _missing_handler as
select j.id as job_id, format('it runs, but its on_failure names no job of its owner: "%s"', j.on_failure) as problem
from job j
where j.on_failure is not null and not exists (select from job h where (h.name, h.owner) = (j.on_failure, j.owner) offset 0);

-- The handlers that have led to `causes`, or to the roots of their trees; null if none has.
create or replace function _handlers_behind(causes bigint[]) returns bigint[] language plpgsql stable as $$
begin
    return (
        select array_agg(distinct h.id) from _alerted a, unnest(a.handlers) h (id)
        where a.run = any (causes || array(select l.root from _lane l where l.id = (select q.lane from _queue q where q.id = causes[1])))
    );
end
$$;

-- Notes that they have led to these new runs too.
create or replace function _pass_on_handlers(causes bigint[], runs bigint[]) returns void language plpgsql as $$
declare
    passed bigint[] := _handlers_behind(causes);
begin
    if passed <> '{}' then
        insert into _alerted select unnest(runs), passed on conflict do nothing;
    end if;
end
$$;

-- The same for runs that the calling run has queued.
create or replace function _submitted_by_run(runs bigint[]) returns void language plpgsql as $$
begin
    if exists (select from _alerted) then
        perform _pass_on_handlers(array[_current_run()], runs);
    end if;
end
$$;

-- Submits the job's own handler, if it has one and `own` allows it, or else the default one. No job is its own handler,
-- and those that have led to this alert, in `passed`, do not hear of it.
-- The default handler is the daemon's role's, and is apt to pass on what it gets, so it gets no text of a tenant's.
create or replace function _alert(
    j job, own boolean, fallback text, alert text, message text, details jsonb, passed bigint[] default null
) returns void language plpgsql as $$
declare
    handler job;
    submitted bigint;
begin
    select * into handler from job h where own and (h.name, h.owner) = (j.on_failure, j.owner) and h.id <> all (passed || j.id);
    if not found then
        select * into handler from job h where (h.name, h.owner) = (fallback, _daemon_role()) and h.id <> all (passed || j.id);
    end if;
    if handler.id is not null then
        submitted := _submit_event(handler, details || jsonb_build_object(
            'alert', alert, 'job', j.name, 'owner', j.owner, 'at', clock_timestamp(),
            'message', case when handler.owner = j.owner then left(message, 2000) end
        ), format('alert: %s, %s', j.name, alert));
        insert into _alerted values (submitted, passed || handler.id) on conflict (run) do update set handlers = excluded.handlers;
    end if;
end
$$;

-- Alerts for the failed roots among runs that have just ended. The failure of an alert's own run goes only to the
-- default handler.
create or replace function _alert_failures(runs bigint[]) returns void language plpgsql as $$
declare
    fallback text := (select name from _default_handler);
begin
    perform _alert(j.j, (h.trigger = 'event' and starts_with(h.description, 'alert: ')) is not true, fallback, 'failed',
                   h.error, jsonb_build_object('run', h.id, 'attempts', h.attempt),
                   (select a.handlers from _alerted a where a.run = h.id))
    from _history h, lateral (select j from job j where j.id = h.job_id offset 0) j
    where h.id = any (runs) and (h.state = 'failed' and h.parent is null) is true
      and coalesce((j.j).on_failure, fallback) is not null;
end
$$;

-- What is wrong with an enabled job. A problem explains why the job is overdue, so it stands for both.
create or replace view _trouble_now as
select j.id as job_id, j.on_failure, case when p.problem is null then 'overdue' else 'problem' end as alert, p.problem, o.due
from job j,
lateral (select coalesce(
    (select s.problem from _schedule s where s.job_id = j.id),
    (select x.listed_problem from _job x where x.id = j.id),
    (select m.problem from _missing_handler m where m.job_id = j.id)
) as problem offset 0) p,
lateral (select case when p.problem is null then (select o.due from _overdue o where o.job_id = j.id) end as due offset 0) o
where j.enabled and (p.problem is not null or o.due is not null);

-- Alerts once for each trouble that has lasted three seconds, so not for a job whose text is about to arrive.
create or replace function _alert_troubles() returns void language plpgsql as $$
declare
    moment timestamptz := clock_timestamp();
    fallback text := (select name from _default_handler);
    current bigint[];
    lasting _trouble;
begin
    if not pg_try_advisory_xact_lock('_trouble'::regclass::oid::integer, 0) then
        return;
    end if;
    with found as materialized (
        select * from _trouble_now where fallback is null and on_failure is not null
        union all
        select * from _trouble_now where fallback is not null
    ), noted as (
        insert into _trouble as t (job_id, alert, problem, due, since)
        select job_id, alert, problem, due, moment from found
        on conflict (job_id) do update
        set alert = excluded.alert, problem = excluded.problem, due = excluded.due, since = moment, ended = null,
            sent = t.sent and t.problem is not distinct from excluded.problem
        where t.problem is distinct from excluded.problem or t.ended is not null
    )
    select array(select job_id from found) into current;

    -- A job that is overdue again within a minute is still in the same trouble.
    update _trouble set ended = moment where ended is null and job_id not in (select unnest(current));
    delete from _trouble where ended is not null and (alert = 'problem' or not sent or ended < moment - interval '1 minute');

    for lasting in update _trouble set sent = true where not sent and since <= moment - interval '3 seconds' returning * loop
        perform _alert(j, true, fallback, lasting.alert, coalesce(lasting.problem, format('it was due at %s', lasting.due)),
                       jsonb_strip_nulls(jsonb_build_object('due', lasting.due)))
        from job j where j.id = lasting.job_id;
    end loop;
end
$$;
-- Reading runs. Everything here starts from `_visible_runs`, and so shows only what the caller may see.

create or replace view _pause as
select 'paused' || coalesce(' (' || pause_reason || ')', '')
       || case when isfinite(paused_until) then ' until ' || paused_until else ' until pgjobd.resume()' end as reason
from _setting
where paused_until > clock_timestamp();

create or replace view waiting with (security_barrier) as
select q.id, coalesce(
    case when q.stage = 'parked' then (
        select format('its children: %s of %s have ended', total - pending, total) from _lane where id = -q.id
    ) end,
    (select g.reason from _waiting_in_graph g where g.id = q.id),
    case when q.stage = 'deferred' then
        case when q.failures > 0 then
            format('its retry at %s, after: %s', q.due,
                   (select error from _attempt a where a.run = q.id order by a.attempt desc limit 1))
        else format('its time, %s', q.due) end
    end,
    (select reason from _pause),
    (select case
        when not r.enabled then 'its job to be enabled'
        when r.problem is not null then 'a fix to its job: ' || r.problem
        when q.id <> all (r.holders) and r.slots <= (
            select count(*) from _queue h where h.id = any (r.holders) and (h.node is not null or h.holds)
        ) then format('a place under the concurrency limit of %s', r.slots)
     end from _rule r where r.lane = q.lane),
    case when exists (select from node where alive) then 'a free worker' else 'a node: no daemon is running' end
) as reason
from _queue q
where q.node is null and exists (select from _visible_runs() r where r.id = q.id offset 0);

-- A function, so that the planner does not see into it. As a subquery of `run` it would be planned for every query,
-- be charged to every row and so set off JIT, and by reading the clock keep ORDER BY with LIMIT from the indexes.
create or replace function _waiting_for(run bigint) returns text
language plpgsql stable cost 1 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
begin
    return (select reason from waiting where id = run);
end
$$;

-- A function's columns have the default collation, and an index serves only comparisons in its own.
create or replace view run as
select r.id, r.job collate "C" as job, r.state collate "C" as state,
       case when r.state = 'waiting' then _waiting_for(r.id) end as waiting_for,
       r.trigger, r.description, r.priority, coalesce(r.params, _large_params(r.id)) as params, r.result, r.error,
       r.warnings, r.row_count,
       case when r.state = 'succeeded' then 100 else coalesce(
           (select 100.0::float8 * (l.total - l.pending) / nullif(l.total, 0) from _lane l where l.id = -r.id),
           (select p.percent from _progress p where p.run = r.id)
       ) end as progress,
       (select p.message from _progress p where p.run = r.id) as progress_message,
       r.attempt, r.parent, r.key, r.created, r.scheduled, r.started, r.completed,
       round(date_part('epoch', r.completed - r.scheduled) * 1e6::float8) / 1000 as total_ms,
       round(date_part('epoch', r.completed - r.started) * 1e6::float8) / 1000 as run_ms,
       (select n.name from _node n where n.id = r.node) as node,
       r.run_by collate "C" as run_by, r.run_as, r.exactly_once,
       (select t.version from _text t where t.id = r.text_id) as version,
       r.owner, r.item, r.checkpoint, r.vars, r.refresh
from _visible_runs() r;

create or replace view run_log with (security_barrier) as
select l.run, l.at, l.level, l.message, l.attempt, l.id
from _log l
where (select _is_admin(current_user)) or exists (select from _visible_runs() r where r.id = l.run offset 0);

create or replace view run_event with (security_barrier) as
select r.id as run, e.at, e.state, e.attempt, (select n.name from _node n where n.id = e.node) as node, e.error
from _visible_runs() r, lateral (
    select r.created, 'waiting', 0, null::integer, null::text where r.state <> 'skipped'
    union all
    select v.at, v.state, a.attempt, a.node, v.error
    from _attempt a, lateral (values (a.started, 'running', null), (a.ended, 'waiting', a.error)) v (at, state, error)
    where a.run = r.id
    union all
    select r.started, 'running', r.attempt, r.node, null where r.started is not null
    union all
    select r.completed, r.state, r.attempt, r.node, r.error where r.completed is not null
) e (at, state, attempt, node, error);

create or replace view job_metrics as
select job, owner,
       count(*) as runs,
       count(*) filter (where state = 'failed') as failures,
       max(completed) filter (where state = 'succeeded') as last_success,
       avg(run_ms) as mean_ms,
       percentile_cont(0.95) within group (order by run_ms) as p95_ms,
       sum(run_ms) as sum_ms
from run
where state in ('succeeded', 'failed') and parent is null
group by job, owner;

-- A run and all below it. `path` sorts them in item order. `head` is null unless the run has mapped.
create or replace function _tree(root bigint) returns table (id bigint, state text, path bigint[], head integer)
language sql stable
begin atomic
    with recursive runs as not materialized (
        select q.id, q.parent, q.item, null::text collate "C" as state, q.map from _queue q
        union all
        select h.id, h.parent, h.item, h.state, h.map from _history h
    ), tree as (
        select r.id, r.state, '{}'::bigint[] as path, (r.map -> 'head')::integer as head from runs r where r.id = root
        union all
        select c.id, c.state, tree.path || c.item, (c.map -> 'head')::integer
        from tree, lateral (select * from runs c where c.parent = tree.id offset 0) c
        where tree.head is not null
    )
    select tree.id, tree.state, tree.path, tree.head from tree;
end;

create or replace view _visible_output with (security_barrier) as
select o.run, o.chunk, o.rows
from _output o
where o.kind = 'row' and exists (select from _visible_runs() r where r.id = o.run offset 0);

-- What a parent emits before it maps comes before the rows of its children, and the rest after them. A tree has no rows
-- until its root has succeeded, so that a part is never taken for the whole.
create or replace function output(run bigint) returns setof jsonb language sql stable set jit = off
begin atomic
    select jsonb_array_elements(chunks.rows)
    from (
        select o.rows
        from _tree(output.run) t, lateral (select * from _visible_output o where o.run = t.id offset 0) o
        where t.state = 'succeeded' and (select h.state = 'succeeded' from _history h where h.id = output.run)
        order by case when o.chunk > t.head then t.path || null::bigint else t.path end, o.chunk
    ) chunks;
end;

-- A term is a word or a "quoted phrase", and must not occur if it has a minus before it. Letter case is ignored.
-- It looks at the tree of `run`, or else at the runs `among`, or else at all.
create or replace function search(query text, run bigint default null, among bigint[] default null)
returns table (id bigint, job text, place text, at timestamptz, text text)
language plpgsql stable set search_path = pgjobd, pg_temp set plan_cache_mode = force_custom_plan as $$
#variable_conflict use_column
declare
    must text[];
    must_not text[];
    scope bigint[] := among;
begin
    select coalesce(array_agg(pattern) filter (where m[1] <> '-'), '{}'),
           coalesce(array_agg(pattern) filter (where m[1] = '-'), '{}')
    into must, must_not
    from regexp_matches(query, '([-+]?)(?:"([^"]+)"|([^\s"]+))', 'g') m,
         concat('%', regexp_replace(coalesce(m[2], m[3]), '([%_\\])', '\\\1', 'g'), '%') pattern;
    if must = '{}' then
        raise invalid_parameter_value using message = 'the query needs a term that must occur',
            hint = 'For example: timeout "order 17" -retry';
    end if;
    if $2 is not null then
        scope := array(select t.id from _tree($2) t);
    end if;

    return query
    select r.id, r.job collate "default", f.place, f.at, f.content
    from _visible_runs() r, lateral (values
        ('params', r.created, coalesce(r.params, _large_params(r.id))::text),
        ('result', r.completed, r.result::text), ('error', r.completed, r.error)
    ) f (place, at, content)
    where (scope is null or r.id = any (scope)) and f.content ilike all (must) and not f.content ilike any (must_not)
    union all
    select l.run, (select r.job collate "default" from _visible_runs() r where r.id = l.run), 'log', l.at, l.message
    from run_log l
    where (scope is null or l.run = any (scope)) and l.message ilike all (must) and not l.message ilike any (must_not)
    order by 1 desc, 4;
end
$$;

-- Returns the state as it is if `timeout` passes first. A procedure that commits may have no SET clause, hence the
-- qualified names, and operands of exactly the types that pg_catalog's operators take.
create or replace procedure wait(
    run bigint, timeout interval default null, inout state text default null, inout result jsonb default null,
    inout error text default null
) language plpgsql as $$
declare
    began timestamptz := pg_catalog.clock_timestamp();
    waited interval;
    refusal text;
begin
    loop
        select r.state, r.result, r.error into state, result, error from pgjobd.run r where r.id = wait.run;
        if not found then
            perform pgjobd._no_such_run(run);
        end if;
        waited := pg_catalog.clock_timestamp() - began;
        exit when state not in ('waiting', 'running') or waited >= timeout;
        -- An exception block refuses both COMMIT and ROLLBACK, in any language with two different messages. Where the
        -- procedure could not commit anyway, they get the same one.
        if refusal is null then
            begin
                commit;
            exception when invalid_transaction_termination then
                refusal := sqlerrm;
            end;
            begin
                rollback;
            exception when invalid_transaction_termination then
                if sqlerrm = refusal then
                    raise invalid_transaction_termination using
                        message = 'pgjobd.wait cannot run inside a transaction block or a function',
                        hint = 'Commit first, since no node sees a run before that. Then send the CALL alone, with autocommit on.';
                end if;
            end;
        end if;
        perform pg_catalog.pg_sleep(least(0.001 + extract(epoch from waited) / 10.0, 0.05));
        commit;
    end loop;
end
$$;

-- For a script that waits: the run as `who` sees it, and a ready run that it depends on, which may be itself.
create or replace function _awaited(who text, run_id bigint)
returns table (ended boolean, answer jsonb, rank bigint, lane bigint, id bigint) language plpgsql stable as $$
#variable_conflict use_column
begin
    select r.state not in ('waiting', 'running'), jsonb_build_object('state', r.state, 'result', r.result, 'error', r.error)
    into ended, answer
    from _visible_runs() r
    where r.id = run_id and (_is_admin(who) or _may_see(
        _roles_of(who), array(select j.id from job j where j.id = r.job_id and _may_submit(who, j)),
        r.owner, r.run_by, r.trigger, r.job_id, r.vars, r.params));
    if not found then
        perform _no_such_run(run_id);
    end if;
    with recursive below as (
        select q.id, q.rank, q.lane, q.stage, q.node from _queue q where q.id = run_id
        union all
        select c.* from below b, lateral (
            select q.id, q.rank, q.lane, q.stage, q.node from _queue q
            where b.stage = 'parked' and q.parent = b.id and q.node is null and q.stage <> 'deferred' limit 100
        ) c
    )
    -- In a limited lane, the runs before it come first.
    select b.rank, b.lane, case when (select r.slots from _rule r where r.lane = b.lane) is null then b.id else 0 end
    into rank, lane, id
    from below b where b.stage = 'ready' and b.node is null limit 1;
    return next;
end
$$;
-- Each job's last run, next tick and problem.

-- What the names that the caller's jobs give in vain may stand for, by (kind, owner, name). Each search reads all of an
-- owner's names, so there are at most twenty, however many jobs are wrong.
create or replace function _suggestions() returns jsonb
language plpgsql stable set search_path = pgjobd, pg_temp set jit = off as $$
begin
    return (
        with known (kind, owner, name) as not materialized (
            select 'text', owner, name from textresource union all select 'job', owner, name from job
        )
        select jsonb_object_agg(missing::text, _did_you_mean(missing.name, array(
            select k.name from known k
            where (k.kind, k.owner) = (missing.kind, missing.owner) and abs(length(k.name) - length(missing.name)) <= 3
        )))
        from (
            (select 'text' as kind, owner, coalesce(resource, name) as name from job
             union all
             select 'job', owner, on_failure from job where on_failure is not null)
            except select * from known
            order by 1, 2, 3 limit 20
        ) missing
    );
end
$$;

-- Which of the jobs in a job's `after` its next run still needs, and which it has. A function with a low cost, so that
-- it adds nothing to the planning of `job_status`.
create or replace function _after_status(gated bigint, caller _caller) returns text
language plpgsql stable security definer cost 1 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    j job := (select x from job x where x.id = gated and _acts_for(_role_of(caller), x.owner));
    unmet text[] := array(select upstream from _unmet where job_id = j.id);
    -- Unless a tick is waiting now, the next will not count successes from before the last.
    since timestamptz := (
        select g.tick from _gate g
        where g.job_id = j.id and j.interval is not null and not exists (select from _queue q where q.id = g.run and _is_held(q))
    );
begin
    return (
        select coalesce(string_agg(name, ', ' order by name) filter (where not met) || ' to succeed', 'its next tick')
            || coalesce('; ' || string_agg(name, ', ' order by name) filter (where met)
                        || case count(*) filter (where met) when 1 then ' has' else ' have' end || ' succeeded', '')
        from (
            select '"' || upstream || '"', upstream <> all (unmet) and (succeeded < since) is not true from _after where job_id = j.id
        ) a (name, met)
        having count(*) > 0
    );
end
$$;

create or replace view job_status with (security_barrier) as
select j.name, j.enabled, j.interval,
       case when j.enabled and (j.interval, j.timezone) = (s.interval, s.timezone) then s.next_tick end as next_run,
       h.at as last_run, h.state collate "C" as last_state, h.error as last_error, h.warnings as last_warnings,
       coalesce(
           s.problem,
           j.listed_problem || coalesce(case when j.missing_text is not null then
               (select _suggestions()) ->> ('text', j.owner, j.missing_text)::text
           end, ''),
           (select reason from _pause),
           case when not exists (select from node where alive) then 'no daemon is running: start pgjobd serve' end,
           case when j.on_failure is not null then (
               select m.problem || coalesce((select _suggestions()) ->> ('job', j.owner, j.on_failure)::text, '')
               from _missing_handler m where m.job_id = j.id
           ) end
       ) as problem,
       j.owner, h.id as last_run_id,
       -- Most jobs have no tick that could be late.
       case when s.next_tick < statement_timestamp() or s.skip_run is not null or j.ticks_in_graph or cardinality(s.ticks) > 1
                 or (select true from _queue q where q.id = s.ticks[1])
            then _is_overdue(j.id) else false end as overdue,
       case when j.ticks_in_graph then _after_status(j.id, _me()) end as waiting_for
from _job j
left join _schedule s on s.job_id = j.id
-- The aggregates are of one row. They let the planner drop this join from a query that does not use it.
left join lateral (
    select min(id) as id, min(state) as state, min(at) as at, min(error) as error, min(warnings) as warnings
    from (
        -- An index scan reads all of the job's entries on a page, however few are wanted. So it first looks only at the
        -- newest hundredth of the history, where most jobs that have many runs have their last.
        select r.* from (select (select max(id) - (max(id) - min(id)) / 100 from _history) offset 0) recent (id),
                        _last_run(j.id, j.name, recent.id) r
        union all
        select * from _last_run(j.id, j.name)
        union all
        select h.id, h.state, coalesce(h.started, h.completed), h.error, h.warnings
        from _history h where h.id = (select l.last_run from _lane l where l.id = j.id)
        limit 1
    ) latest
) h on true
-- As a number, so that the planner expects few rows. Otherwise it spends ten times longer on JIT than the query takes.
where exists (select from _if_mine(j.owner))::integer = 1;
-- What users see of pipelines. A role sees the caches of its own jobs, and those that it has subscribed to.

create or replace view _visible_subscription as
select * from _subscription
where expires > statement_timestamp()
  and (exists (select from _if_mine(role)) or exists (select from _if_mine(owner)));

-- A source is named and no more, since its error may tell of rows that are not the subscriber's.
create or replace view _cache_state as
select c.id, c.job_id, c.owner, c.vars, c.output, c.row_count, c.updated, c.changed, c.error, coalesce(
    (select coalesce(_waiting_for(q.id), 'its update to start') from _queue q
     where q.id = any (array[c.running, c.waiting]) and q.node is null order by q.id limit 1),
    (select 'the first rows of '
            || string_agg(format('"%s"%s', w.name, case when s.error is not null then ', which has failed' end), ', ' order by w.name)
     from _wire w, lateral (select * from _cache s where s.id = w.source offset 0) s
     where w.cache = c.id and s.output is null),
    case
        when c.torn is not null then 'a branch upstream that is behind the others, or has failed'
        when c.unsettled and c.output is null then 'a node to queue its update'
        when c.output is null and c.error is null
            and not exists (select from _queue q where q.id = any (array[c.running, c.waiting]))
            then 'a tick or a submit, since its first update was canceled'
    end,
    (with recursive above (name, id) as (
         select w.name, w.source from _wire w where w.cache = c.id
         union
         select w.name, w.source from above a, lateral (select * from _wire w where w.cache = a.id offset 0) w
     )
     select 'fresh rows of ' || string_agg(format('"%s"', a.name), ', ' order by a.name) || ', whose last update failed'
     from above a where (select s.error is not null from _cache s where s.id = a.id))
) as waiting_for
from _cache c;

create or replace view subscription with (security_barrier) as
select s.id, (select j.name from job j where j.id = s.job_id) as job, s.owner, s.role as subscriber,
       coalesce(c.vars, s.asked) as vars, s.created, s.expires, c.output as version, c.row_count,
       c.updated as last_update, c.changed as last_change, c.error,
       case when s.cache is not null and c.id is null then 'a node to apply the change of a secured var' else c.waiting_for end
           as waiting_for,
       s.problem, c.id as cache
from _visible_subscription s
-- By the cache alone, so that its state is worked out once for all who share it.
left join lateral (select * from _cache_state c where c.id = s.cache offset 0) c
    on case when exists (select from _secured) then not _is_displaced(s.id, _me()) else true end,
_if_mine(s.role);

create or replace view dataset with (security_barrier) as
with recursive served (cache, subscribed, subscribers) as (
    select cache, cache, count(*) from _visible_subscription group by cache
    union
    select w.source, s.subscribed, s.subscribers
    from served s, lateral (select * from _wire w where w.cache = s.cache offset 0) w
)
select j.name as job, c.vars, c.row_count, c.updated as last_update, u.subscribers, c.changed as last_change,
       c.output as version, c.error, c.waiting_for, c.owner, c.id as cache
from (
    select cache, sum(subscribers)::bigint as subscribers, bool_or(cache = subscribed) as direct from served group by cache
) u,
lateral (select * from _cache_state c where c.id = u.cache offset 0) c,
lateral (select * from job j where j.id = c.job_id offset 0) j
where u.direct or exists (select from _if_mine(c.owner));

create or replace view dataset_metrics as
select job, vars,
       count(*) filter (where state = 'succeeded') as successes,
       count(*) filter (where state = 'failed') as failures,
       count(*) filter (where refresh = 'updated') as updated,
       count(*) filter (where refresh = 'unchanged') as unchanged,
       count(*) filter (where refresh = 'sources_unchanged') as sources_unchanged,
       max(completed) filter (where state = 'succeeded') as last_success,
       avg(run_ms) as mean_ms,
       avg(total_ms) as mean_total_ms,
       owner
from run
where job = any (array(select j.name from job j where j.dataset)) and vars is not null and state in ('succeeded', 'failed')
group by job, vars, owner;

create or replace view topology with (security_barrier) as
select e.kind, e.upstream collate "C" as upstream, j.name as downstream, j.owner, null::bigint as subscription,
       null::text collate "C" as subscriber, null::jsonb as vars
from job j, _if_mine(j.owner),
lateral (select 'after', unnest(j.after) union all select 'source', unnest(j.sources)) e (kind, upstream)
where j.after <> '{}' or j.sources <> '{}'
union all
select 'subscription', j.name, null, s.owner, s.id, s.role, coalesce((select c.vars from _cache c where c.id = s.cache), s.asked)
from _visible_subscription s, lateral (select * from job j where j.id = s.job_id offset 0) j;
-- What a SQL job calls from inside its run.

create or replace function params() returns jsonb language sql stable
return nullif(current_setting('pgjobd.params', true), '')::jsonb;

-- An INFO message reaches the daemon from an open transaction, whatever client_min_messages says.
create or replace function progress(percent double precision, message text default null) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    if current_setting('pgjobd.run', true) <> '' then
        raise info using errcode = 'PJ001', message = json_build_array(
            case when percent <> 'NaN' then greatest(0, least(100, percent)) end, left(message, 1000));
    end if;
end
$$;
-- Installing and removing modules. One lock orders all of it, over all nodes.

create or replace function _lock_modules() returns void language plpgsql as $$
begin
    lock table _module in exclusive mode;
end
$$;

-- Deletes the module's rows, but those in `keep`: an array of {kind, uuid, owner}.
create or replace function _drop_module_rows(module_name text, keep jsonb) returns void language plpgsql as $$
begin
    with dropped as (
        delete from _module_row r
        where r.module = module_name and (r.kind, r.uuid, r.owner) not in (
            select * from jsonb_to_recordset(keep) k (kind text, uuid uuid, owner text)
        )
        returning *
    ), jobs as (
        delete from job where (uuid, owner) in (select uuid, owner from dropped where kind = 'job')
        returning uuid, owner, enabled
    ), remembered as (
        insert into _disabled_job (uuid, owner, expires)
        select uuid, owner, now() + interval '30 days' from (
            select uuid, owner from jobs where not enabled
            except select uuid, owner from dropped where kind = 'job' and not enabled
        ) by_operator
        on conflict (uuid, owner) do update set expires = excluded.expires
    )
    delete from textresource where (uuid, owner) in (select uuid, owner from dropped where kind = 'textresource');
end
$$;

-- `bundle` is a checked module, with the content of each text in `text`. Rows that are as they should be stay untouched.
-- With `"partial": true` in it, so do the module's rows that it lacks.
create or replace function _install_module(bundle jsonb, module_source text) returns void language plpgsql
set enable_seqscan = on set enable_sort = on set plan_cache_mode = force_custom_plan set lock_timeout = '10s' as $$
declare
    module_name text := bundle ->> 'name';
    daemon text := _daemon_role();
    entries jsonb;
begin
    perform _lock_modules();
    select coalesce(jsonb_agg(jsonb_build_object(
        'kind', kind, 'uuid', e -> 'uuid', 'owner', coalesce(e ->> 'owner', daemon), 'enabled', e -> 'enabled',
        'name', e -> 'name'
    )), '[]') into entries
    from (values ('job', bundle -> 'jobs'), ('textresource', bundle -> 'textresources')) s (kind, list),
         jsonb_array_elements(list) e;
    perform _drop_module_rows(module_name, entries) where bundle -> 'partial' is distinct from 'true';

    -- Names are unique after each row, so an entry whose name passes to another makes way first.
    with entry as (
        select * from jsonb_to_recordset(entries) e (kind text, uuid uuid, owner text, name text)
    ), holder as (
        select e.kind, h.uuid, e.owner
        from entry e, lateral (
            select uuid from job where e.kind = 'job' and (name, owner) = (e.name, e.owner)
            union all
            select uuid from textresource where e.kind = 'textresource' and (name, owner) = (e.name, e.owner)
            offset 0
        ) h
        where h.uuid <> e.uuid
        intersect
        select kind, uuid, owner from entry
    ), jobs as (
        update job set name = uuid where (uuid, owner) in (select uuid, owner from holder where kind = 'job')
    )
    update textresource set name = uuid where (uuid, owner) in (select uuid, owner from holder where kind = 'textresource');

    insert into textresource as t (uuid, name, type, method, value, module, owner)
    select uuid, name, type, method, value, module, owner
    from jsonb_populate_recordset(null::textresource, bundle -> 'textresources')
    on conflict (uuid, owner) do update
    set (name, type, method, value, module) = (excluded.name, excluded.type, excluded.method, excluded.value, excluded.module)
    where t is distinct from excluded;

    perform _resolve_url(coalesce(t.owner, daemon), t.name, t.value, t.text, null)
    from jsonb_to_recordset(bundle -> 'textresources') t (owner text, name text, method text, value text, text text)
    where t.method = 'url';

    -- `enabled` follows the module only when the module has changed its mind, so an operator's choice survives.
    insert into job as j (uuid, name, type, "interval", enabled, module, resource, timezone, catch_up, params,
                          concurrency, timeout, retries, on_crash, priority, owner, callers, database,
                          after, dataset, sources, vars, on_failure)
    select e.uuid, e.name, e.type, e.interval,
           case when r.uuid is null then coalesce(e.enabled, true) and coalesce(present.enabled, d.expires < now(), true)
                when coalesce(r.enabled, true) = coalesce(e.enabled, true) then coalesce(present.enabled, e.enabled)
                else e.enabled end,
           e.module, e.resource, e.timezone, e.catch_up, e.params, e.concurrency, e.timeout, e.retries, e.on_crash,
           e.priority, e.owner, e.callers, e.database, e.after, e.dataset, e.sources, e.vars, e.on_failure
    from jsonb_populate_recordset(null::job, bundle -> 'jobs') e
    left join _module_row r on (r.kind, r.uuid, r.owner) = ('job', e.uuid, coalesce(e.owner, daemon))
    left join job present on (present.uuid, present.owner) = (e.uuid, coalesce(e.owner, daemon))
    left join _disabled_job d on (d.uuid, d.owner) = (e.uuid, coalesce(e.owner, daemon))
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

    insert into _module as m (name, version, source, digest, installed)
    values (module_name, bundle ->> 'version', module_source, bundle ->> 'digest', clock_timestamp())
    on conflict (name) do update
    set version = excluded.version, source = excluded.source, digest = excluded.digest, deployed_by = null, owner = null,
        installed = case when m.digest = excluded.digest then m.installed else excluded.installed end;
end
$$;

create or replace view _live_module_file as
select f.* from _module_file f join _node n on n.id = f.node where n.stopped is null;

-- Replaces the list of a node's files. What it has seen deleted no longer counts for nodes that have stopped either.
create or replace function _report_files(node_id integer, node_folder text, sources text[], names text[], digests text[], errors text[])
returns void language plpgsql set enable_seqscan = on set plan_cache_mode = force_custom_plan as $$
begin
    delete from _module_file f using _node n, _module_file own
    where n.id = f.node and n.stopped is not null and n.id <> node_id and own.node = node_id
      and not coalesce(own.name = any (names), false)
      and (f.name = own.name or (f.error is not null and f.source = own.source and own.source <> all (sources)));
    delete from _module_file where node = node_id;
    insert into _module_file select node_id, * from unnest(sources, names, digests, errors);
    update _node set folder = node_folder where id = node_id and folder is distinct from node_folder;
end
$$;

-- Whether a node that has stopped may be back with its files. It is not once a later node has read its folder. Where
-- host names change, a node in a new folder may be its successor, and only time tells that from a second newcomer.
create or replace function _may_return(n _node) returns boolean language sql stable
return not exists (select from _node later where later.folder = n.folder and later.joined > n.heartbeat)
   and not exists (
       select from _node newcomer
       where newcomer.id > n.id and newcomer.folder <> n.folder and newcomer.joined > n.heartbeat - interval '15 minutes'
         and greatest(newcomer.joined, n.stopped) < statement_timestamp() - interval '15 minutes'
         and not exists (select from _node earlier where earlier.folder = newcomer.folder and earlier.id < newcomer.id)
   );

-- Modules from a folder that no node has or may return with. A broken file counts as the module that was installed from it.
create or replace view _abandoned_module as
select m.name from _module m
where m.deployed_by is null and not exists (
    select from (
        select n from _module_file f join _node n on n.id = f.node
        where f.name = m.name or (f.source = m.source and f.error is not null)
        order by n.id desc offset 0
    ) holder
    where (n).stopped is null or _may_return(n)
);

-- Removes those of `names` that are still abandoned, and returns their names.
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

create or replace view module with (security_barrier) as
select coalesce(m.name, f.name, regexp_replace(f.source, '^.*/|\.json$', '', 'gi')) as name, m.version,
       coalesce(m.source, f.source) as source, m.installed, f.error
from _module m
full join (
    select source, min(name) as name, min(error) as error from _live_module_file where error is not null group by source
) f on f.source = m.source,
_if_mine(m.owner);

-- The jobs that their module's next install would bring back. Those imported from pg_cron have no file to change.
create or replace view _module_job with (security_barrier) as
select r.uuid, r.owner, r.module
from _module_row r join _module m on m.name = r.module, _if_mine(r.owner)
where r.kind = 'job' and (m.deployed_by is null or m.name !~ '(^|/)pg_cron$');
-- Modules that are put straight into the database. They are on no node's disk, so no folder removes them.
--
-- An administrator may deploy any module. A tenant's module holds the rows of one role that the tenant acts for, and
-- is stored as 'role/name', so that tenants neither share nor see each other's names.

-- A folder would undo the change. With no node running, nobody knows what the folders hold.
create or replace function _check_not_in_folder(module_name text) returns void language plpgsql as $$
declare
    file text := coalesce(
        (select min(source) from _live_module_file where name = module_name),
        (select source from _module where name = module_name and deployed_by is null and not exists (select from node))
    );
begin
    if file is not null then
        raise object_not_in_prerequisite_state using
            message = format('module "%s" comes from %s in a modules folder', module_name, file),
            hint = 'Change or delete that file instead, with a node running.';
    end if;
end
$$;

-- `bundle` is as for `_install_module`. Returns the module's name as it is stored, and whether anything changed.
create or replace function _deploy(bundle jsonb, caller _caller default _me(), out module_name text, out changed boolean)
language plpgsql security definer set search_path = pgjobd, pg_temp set lock_timeout = '10s' as $$
declare
    who text := _role_of(caller);
    fallback text := _default_owner(who);
    tenant text;
    owners text[];
    section text;
    clash record;
    revision bigint;
begin
    module_name := bundle ->> 'name';
    if (module_name ~ '^[^/]+$') is not true then
        raise invalid_parameter_value using message = 'a deployed module needs a name, with no "/" in it';
    end if;
    -- No node has the files that urls name, so their content goes inline.
    foreach section in array array['jobs', 'textresources'] loop
        bundle := bundle || jsonb_build_object(section, (
            select coalesce(jsonb_agg(
                e || jsonb_build_object('owner', coalesce(e ->> 'owner', fallback))
                  || case section when 'jobs' then '{}' else jsonb_build_object('method', 'inline', 'value', e -> 'text') end
            ), '[]')
            from jsonb_array_elements(bundle -> section) e
        ));
    end loop;
    owners := array(
        select _owner_for(who, owner)
        from (select distinct e ->> 'owner' from jsonb_array_elements((bundle -> 'jobs') || (bundle -> 'textresources')) e) o (owner)
    );
    if not _is_admin(who) then
        if cardinality(owners) > 1 then
            raise insufficient_privilege using message = 'only an administrator may deploy a module with several owners';
        end if;
        tenant := _owner_for(who, owners[1]);
        module_name := tenant || '/' || module_name;
    end if;

    perform _lock_modules(), _check_not_in_folder(module_name);
    select e ->> 'name' as name, r.module into clash
    from (values ('job', bundle -> 'jobs'), ('textresource', bundle -> 'textresources')) s (kind, list),
         jsonb_array_elements(list) e,
         lateral (select * from _module_row r where (r.kind, r.uuid, r.owner) = (s.kind, (e ->> 'uuid')::uuid, e ->> 'owner') offset 0) r
    where r.module <> module_name
    limit 1;
    if found then
        raise unique_violation using message = format('the uuid of "%s" belongs to module "%s"', clash.name, clash.module),
            hint = 'Give the entry a new uuid, or remove that module first.';
    end if;

    changed := not exists (select from _module where (name, digest) = (module_name, bundle ->> 'digest'));
    revision := (select max(id) from _audit);
    perform _install_module(bundle || jsonb_build_object('name', module_name), 'deployed by ' || who);
    update _module set deployed_by = who, owner = tenant where name = module_name;
    -- The same module may have put back rows that were edited by hand.
    changed := changed or exists (select from _audit where id > revision and xmin = pg_current_xact_id()::xid);
    if changed then
        insert into _audit (role, owner, action, kind, name, message, by_run)
        values (who, coalesce(tenant, _daemon_role()), 'deploy', 'module', module_name, bundle ->> 'version', _current_run());
    end if;
end
$$;

-- Removes a deployed module with its jobs and text resources. A tenant may leave out its own 'role/'.
create or replace function undeploy(name text, caller _caller default _me()) returns void
language plpgsql security definer set search_path = pgjobd, pg_temp set lock_timeout = '10s' as $$
declare
    who text := _role_of(caller);
    m _module;
begin
    perform _lock_modules();
    select * into m from _module x
    where x.name in (btrim($1), _default_owner(who) || '/' || btrim($1)) and (_is_admin(who) or _is_member(who, x.owner));
    if not found then
        raise undefined_object using message = format('there is no module "%s"%s', $1, _did_you_mean($1, array(
            select x.name from _module x where _is_admin(who) or _is_member(who, x.owner)
        )));
    end if;
    perform _check_not_in_folder(m.name), _drop_module_rows(m.name, '[]');
    delete from _module x where x.name = m.name;
    insert into _audit (role, owner, action, kind, name, message, by_run)
    values (who, coalesce(m.owner, _daemon_role()), 'undeploy', 'module', m.name, m.version, _current_run());
end
$$;
-- Keeping the tables bounded, in small steps that block no work.

-- The longest settings among the nodes. One that has stopped counts for an hour, so that a restart deletes nothing.
create or replace view _retention as
select max(retention) as runs, max(audit_retention) as audit from _node
where heartbeat > (select max(heartbeat) from _node where retention is not null) - interval '1 hour';

-- A node that is given no setting takes on that of the nodes before it.
create or replace function _ask_retention(node_id integer, keep interval, keep_audit interval) returns void language sql volatile
begin atomic
    update _node
    set retention = coalesce(keep, retention, (select runs from _retention), interval '30 days'),
        audit_retention = coalesce(keep_audit, audit_retention, (select audit from _retention), interval '400 days')
    where id = node_id;
end;

-- Looks at up to 1,000 runs after id `after`, and deletes the trees among them that ended before the retention began.
-- Returns the id to go on from, or null once it has come to runs that are too young.
create or replace function _expire_runs(after bigint) returns bigint language plpgsql as $$
declare
    cutoff timestamptz := clock_timestamp() - (select runs from _retention);
    page record;
begin
    select max(id) as last_id, bool_or(created < cutoff) as old,
           array_agg(id) filter (where parent is null and completed < cutoff) as expired,
           array_agg(distinct job_id) as jobs
    into page
    from (select id, job_id, parent, created, completed from _history where id > after order by id limit 1000) h;

    perform _purge(array(
        select id from _history
        where id = any (page.expired) and completed < cutoff and id <> all (array(
            select coalesce((select r.id from _last_run(j.id, j.name) r), (select last_run from _lane where id = j.id), 0)
            from job j where j.id = any (page.jobs)
        ))
          and (refresh is distinct from 'updated' or not _holds_rows(id))
          and id <> all (array(select run from _after where run = any (page.expired)))
        for update skip locked
    ));
    return case when page.old then page.last_id end;
end
$$;

-- Deletes what only runs or nodes that are gone had needed, and old audit items.
create or replace function _expire_rest() returns void language plpgsql
set enable_seqscan = on set plan_cache_mode = force_custom_plan as $$
declare
    keep _retention := (select r from _retention r);
    cutoff timestamptz := clock_timestamp() - greatest(keep.runs, interval '2 days');
begin
    delete from _audit where id = any (array(
        select id from (select id, at from _audit order by id limit 50000) a where at < clock_timestamp() - keep.audit
    ));
    delete from _disabled_job where expires < now();
    delete from _module_file f using _node n where n.id = f.node and n.stopped < cutoff;
    -- Marking what is still referred to as used spares the scans of the runs until it could have expired again.
    if exists (select from _text where used < cutoff) then
        update _text set used = now()
        where used < cutoff
          and id in (select text_id from _resource union select text_id from _queue union select text_id from _history
                     union select text_id from _required);
        delete from _text where used < cutoff;
    end if;
    if exists (select from _node where stopped < cutoff) then
        update _node set stopped = now() where stopped < cutoff and id in (select node from _history);
        delete from _node where stopped < cutoff;
    end if;
end
$$;
-- What the command line, the HTTP API and the web UI ask beyond jobs and runs.

-- The job that `submit` would take `job` to mean. It raises the same errors.
create or replace function find_job(job text, caller _caller default _me(), out name text, out owner text)
language plpgsql stable security definer set search_path = pgjobd, pg_temp as $$
begin
    select j.name, j.owner into name, owner from _find_job(_role_of(caller), job) j;
end
$$;

-- Whether the caller may cancel, restart or clean up a run. Null if it cannot see the run.
create or replace function can_change(run bigint) returns boolean language sql stable
return (select _may_change(current_user, r.owner, r.run_by) from _visible_runs() r where r.id = can_change.run);

-- Each text that is still in use or that a kept run has used, also those read from files. A one-off text has no name.
create or replace view text_version with (security_barrier) as
select t.name, t.owner, t.type, t.version, t.value as text,
       t.id is not distinct from (select r.text_id from _resource r where (r.name, r.owner) = (t.name, t.owner)) as current
from _text t
where exists (select from _if_mine(t.owner));

create or replace view status as
select current_user::text as role, _is_admin(current_user) as administrator, (select reason from _pause) as paused,
       (select count(*) from node where alive) as nodes, clock_timestamp() as now;

-- By bisection, the least id from which on every finished run was created at or after `moment`.
create or replace function _first_run_at(moment timestamptz) returns bigint language plpgsql stable as $$
declare
    low bigint := 0;
    high bigint := coalesce((select max(id) from _history), 0) + 1;
    middle bigint;
begin
    while low < high loop
        middle := (low + high) / 2;
        if (select created from _history where id >= middle order by id limit 1) < moment then
            low := middle + 1;
        else
            high := middle;
        end if;
    end loop;
    return low;
end
$$;

-- Where to look for the caller's runs that were created between two times, either of which may be null. Their ids
-- lie from `first` to `last`. Unless `roles` is null, they are owned or run by one of those, or belong to one of `jobs`.
-- Ids follow creation times but for the length of a statement or a step of the clock, for which this allows an hour.
create or replace function run_scope(
    since timestamptz default null, until timestamptz default null, caller _caller default _me(),
    out first bigint, out last bigint, out roles text[], out jobs text[]
) language plpgsql stable security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    who text := _role_of(caller);
begin
    first := coalesce(least((select min(id) from _queue), (select min(id) from _history)), 1);
    last := coalesce(greatest((select max(id) from _queue), (select max(id) from _history)), 0);
    if since is not null then
        first := greatest(first, _first_run_at(since - interval '1 hour'));
    end if;
    if until is not null then
        last := least(last, (select min(id) from _history where id >= (select _first_run_at(until + interval '1 hour'))));
    end if;
    last := greatest(last, first - 1);
    roles := case when not _is_admin(who) then _roles_of(who) end;
    jobs := array(
        select name from job j where callers <> '{}' and roles is not null and _may_submit(who, j) and owner <> all (roles)
    );
end
$$;

-- A job's latest ended runs that are in one of `states` and are no children, the newest first. It is written like
-- `_last_run`, to walk the job's index whatever the statistics say, which a join to the view `run` would not.
create or replace function recent_runs(job text, owner text, states text[], most integer)
returns table (id bigint, state text, completed timestamptz, run_ms double precision) language sql stable
begin atomic
    select h.id, h.state, h.completed, date_part('epoch', h.completed - h.started) * 1000
    from _history h
    where h.job = any (array[recent_runs.job]) and h.parent is null
      and coalesce(h.owner = recent_runs.owner and h.state = any (states), false)
    order by h.job desc, h.id desc limit most;
end;
-- Tokens for the admin port. Only the SHA-256 of each is stored; with 244 random bits it needs no salt or stretching.

-- A role counts only while both its name and its oid are what they were, so one that is made again gets no old token.
create or replace function _token_problem(t _token) returns text language sql stable
return case
    when t.expires <= clock_timestamp() then 'it has expired'
    when to_regrole(quote_ident(t.role)) is distinct from t.role_id then 'its role has been dropped or renamed'
    when not _has_access(t.role) then 'its role has lost its access'
    when not (select rolcanlogin from pg_roles where oid = t.role_id) then 'its role may not log in'
    when to_regrole(quote_ident(t.created_by)) is distinct from t.creator_id or not _acts_for(t.created_by, t.role)
        then 'the role that created it no longer acts for its role'
end;

create or replace view token with (security_barrier) as
select name, role, created_by, created, expires, last_used, _token_problem(t) as problem
from _token t
where exists (select from _if_mine(t.role));

-- Returns the secret, which cannot be had again. A token that no longer works gives up its name.
create or replace function create_token(
    name text, valid_for interval default null, role text default null, caller _caller default _me()
) returns text language plpgsql security definer set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
declare
    who text := _role_of(caller);
    t _token;
    secret text := 'pgjobd_' || replace(gen_random_uuid()::text || gen_random_uuid()::text, '-', '');
begin
    t.name := btrim($1);
    t.role := _owner_for(who, coalesce(btrim($3), who));
    if (length(t.name) between 1 and 200) is not true then
        raise invalid_parameter_value using message = 'a token''s name must have 1 to 200 characters';
    elsif valid_for <= interval '0' or valid_for > interval '1000 years' then
        raise invalid_parameter_value using message = 'valid_for must be positive and at most 1000 years';
    end if;
    t.hash := sha256(convert_to(secret, 'UTF8'));
    t.role_id := to_regrole(quote_ident(t.role));
    t.created_by := who;
    t.creator_id := to_regrole(quote_ident(who));
    t.created := clock_timestamp();
    t.expires := t.created + valid_for;
    if t.role_id is null then
        raise undefined_object using message = format('there is no role "%s"', t.role);
    elsif _token_problem(t) is not null then
        raise invalid_parameter_value using
            message = format('a token of "%s" would not work: %s', t.role, _token_problem(t));
    end if;

    delete from _token old where (old.role, old.name) = (t.role, t.name) and _token_problem(old) is not null;
    insert into _token select t.* on conflict (role, name) do nothing;
    if not found then
        raise duplicate_object using message = format('role "%s" already has a token "%s"', t.role, t.name),
            hint = 'Revoke it, or choose another name.';
    end if;
    insert into _audit (role, owner, action, kind, name, by_run) values (who, t.role, 'create', 'token', t.name, _current_run());
    return secret;
end
$$;

create or replace function revoke_token(name text, role text default null, caller _caller default _me()) returns void
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
declare
    who text := _role_of(caller);
    wanted text := btrim($1);
    roles text[] := array(
        select role from _token where name = wanted and role = coalesce(btrim($2), role) and _acts_for(who, role) order by role
    );
    chosen text := case when who = any (roles) then who when cardinality(roles) = 1 then roles[1] end;
begin
    if roles = '{}' then
        raise undefined_object using message = format('there is no token "%s"%s', wanted,
            _did_you_mean(wanted, array(select name from _token where name <> wanted and _acts_for(who, role))));
    elsif chosen is null then
        raise ambiguous_alias using message = format('several roles have a token "%s"', wanted),
            hint = 'Name one of: ' || array_to_string(roles, ', ');
    end if;
    delete from _token where (role, name) = (chosen, wanted);
    insert into _audit (role, owner, action, kind, name, by_run) values (who, chosen, 'revoke', 'token', wanted, _current_run());
end
$$;

-- For the daemon: whose token this is and why it does not work, or null if there is no such token.
create or replace function _use_token(token_hash bytea) returns jsonb language plpgsql as $$
declare
    t _token;
    problem text;
begin
    select * into t from _token where hash = token_hash;
    if not found then
        return null;
    end if;
    problem := _token_problem(t);
    if problem is null and (t.last_used > clock_timestamp() - interval '1 minute') is not true then
        set local synchronous_commit = off;
        update _token set last_used = clock_timestamp()
        where hash = (select hash from _token where hash = token_hash for update skip locked);
    end if;
    return jsonb_build_object('role', t.role, 'oid', t.role_id::oid::bigint, 'problem', problem);
end
$$;
-- What tenants may touch. Members of the daemon's role own the tables, and so are bound by none of this.

do $$
declare
    t text;
begin
    foreach t in array array['job', 'textresource', '_queue', '_history'] loop
        execute format('alter table %I enable row level security', t);
        execute format('drop policy if exists tenant on %I', t);
        execute format('create policy tenant on %I using (%s)', t, case
            when t in ('job', 'textresource') then 'owner = any ((select _roles_of(current_user))::text[])'
            else '_may_see((select _roles_of(current_user)), array(select id from _callable), owner, run_by, trigger, job_id, vars, params)'
        end);
    end loop;
end
$$;

create or replace function _grant(role_name text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    f regprocedure;
begin
    execute format($grants$
        grant usage on schema pgjobd to %1$I;
        grant select, insert, update, delete on job, textresource to %1$I;
        grant usage on sequence _lane_id to %1$I;
        grant select on run, run_log, run_event, job_status, job_metrics, node, module, audit, _history, _callable,
            _visible_output, _visible_params, waiting, callable_job, text_version, status, token to %1$I;
        grant select on subscription, dataset, dataset_metrics, topology, secured_var, observer, _overdue, _module_job to %1$I;
        grant select (%2$s) on _queue to %1$I
    $grants$, role_name, (
        select string_agg(quote_ident(attname), ', ') from pg_attribute
        where attrelid = '_queue'::regclass and attnum > 0 and not attisdropped and attname <> 'fence'
    ));
    for f in
        select oid from pg_proc
        where pronamespace = 'pgjobd'::regnamespace and proname = any (array[
            'schedule', 'unschedule', 'submit', 'submit_many', 'submit_text', 'update_run', 'cancel', 'restart', 'run_as_new',
            'cleanup', 'wait', 'search', 'output', 'params', 'progress', 'can_access',
            'find_job', 'can_change', 'run_scope', 'recent_runs', 'create_token', 'revoke_token', 'undeploy', '_deploy',
            'upstream', 'source', 'subscribe', 'renew', 'unsubscribe', 'data',
            'observe', 'unobserve', '_add_observer', '_remove_observer', '_place_triggers', '_triggers_for', '_tables_of',
            '_observing', '_is_overdue',
            -- Called by views, policies and triggers as the tenant.
            '_me', '_is_member', '_is_admin', '_acts_for', '_roles_of', '_default_owner', '_owner_for', '_may_see',
            '_visible_runs', '_tree', '_last_run', '_slots', '_did_you_mean', '_edit_distance', '_check_params',
            '_check_size', '_large_params', '_no_such_run', '_waiting_for', '_may_change', '_token_problem', '_has_access',
            '_name_list', '_graph_problem', '_cycle', '_rank', '_source_chunks', '_data_chunks', '_is_displaced',
            '_tangled_jobs', '_if_mine', '_suggestions', '_after_status',
            -- Called by the daemon on a job's connection, with the attempt's fence.
            '_keep', '_keep_query', '_mark', '_save', '_append', '_superseded'
        ])
    loop
        execute format('grant execute on routine %s to %I', f, role_name);
    end loop;
end
$$;

-- `grantee` is a quoted name, or public.
create or replace function _revoke(grantee text) returns void language plpgsql as $$
begin
    execute format($revokes$
        revoke all on all tables in schema pgjobd from %1$s;
        revoke all on all sequences in schema pgjobd from %1$s;
        revoke all on all routines in schema pgjobd from %1$s;
        revoke all on schema pgjobd from %1$s
    $revokes$, grantee);
end
$$;

create or replace function _check_tenant(role_name text) returns void language plpgsql stable as $$
begin
    if to_regrole(quote_ident(role_name)) is null then
        raise undefined_object using message = format('there is no role "%s"%s', role_name,
            _did_you_mean(role_name, array(select rolname::text from pg_roles)));
    elsif role_name = _daemon_role() then
        raise invalid_parameter_value using message = format('"%s" is the daemon''s own role', role_name);
    end if;
end
$$;

create or replace function grant_access(role text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    perform _check_tenant(role), _grant(role), _audit_admin('grant', 'role', role, null), _hint('changed');
    -- GRANT only warns if it may not.
    if not _has_access(role) then
        raise insufficient_privilege using message = 'the daemon''s role may not share the schema pgjobd',
            hint = format('Have its owner run: alter schema pgjobd owner to %I', _daemon_role());
    end if;
end
$$;

-- The role's jobs and runs stay, and its jobs get a problem. Runs that no such problem holds back are canceled.
create or replace function revoke_access(role text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    perform _check_tenant(role);
    perform _revoke(quote_ident(role));
    delete from _token t where t.role = revoke_access.role;
    perform _audit_admin('revoke', 'role', role, null), _hint('changed');
    perform _cancel(array(
        select id from _queue
        where parent is null and (job_id is null or run_as <> owner) and not canceled and not _has_access(run_as)
        order by id for update
    ), 'its role has lost its access');
    if _has_access(role) then
        raise warning 'role "%" still has access, as a member of a role that has', role;
    end if;
end
$$;

-- Takes away what PostgreSQL or ALTER DEFAULT PRIVILEGES gave to others, then gives tenants what this version has.
do $$
declare
    tenants text[] := array(select role from _tenant where role <> _daemon_role());
    grantee text;
begin
    for grantee in
        select distinct case acl.grantee when 0 then 'public' else acl.grantee::regrole::text end
        from (
            select relacl, relowner from pg_class where relnamespace = 'pgjobd'::regnamespace
            union all
            select coalesce(proacl, acldefault('f', proowner)), proowner from pg_proc where pronamespace = 'pgjobd'::regnamespace
            union all
            select nspacl, nspowner from pg_namespace where nspname = 'pgjobd'
        ) o (list, owner), aclexplode(o.list) acl
        where acl.grantee not in (o.owner, to_regrole(quote_ident(_daemon_role())))
    loop
        perform _revoke(grantee);
    end loop;
    -- At the first install, those who look like tenants have only had default privileges.
    if exists (select from _schema) then
        perform _grant(tenant) from unnest(tenants) tenant;
    end if;
end
$$;

-- Whoever adds a partition to an observed table copies its row triggers, and for that must be allowed their function.
-- It does nothing for a table that has no observer.
grant execute on function _observed to public;
