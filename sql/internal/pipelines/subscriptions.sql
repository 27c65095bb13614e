-- Subscriptions, and the creation and garbage collection of their caches.
--
-- A subscriber's transaction may stay open, so it only inserts rows and takes key-share locks, which prevent a cache's
-- deletion and block no update. `_reconcile_caches` makes all other changes, and compares each subscription's
-- `definition_hash` with the hash of the owner's jobs, so it detects every change regardless of commit order.

-- A hash of all definitions that determine a subscription's cache and that cache's inputs.
create or replace function _compute_definition_hash(owner_name text) returns text language plpgsql stable as $$
begin
    return encode(_hash_json(jsonb_build_array(
        (select jsonb_agg(jsonb_build_array(j.id, j.name, j.type, j.sources, j.vars, j.params, j.callers, j.database, (
                    select r.text_id from _resource r where (r.name, r.owner) = (coalesce(j.resource, j.name), j.owner)
                )) order by j.id)
         from job j where j.dataset and j.owner = owner_name),
        (select jsonb_agg(name order by name) from _secured_var),
        (select jsonb_agg(v order by name, role) from _secured_value v),
        (select jsonb_agg(m order by roleid, member, grantor) from pg_auth_members m),
        (select relacl::text from pg_class where oid = 'job'::regclass)
    )), 'base64');
end
$$;

-- Returns the id of the job's cache for `all_vars`, and creates it and its source caches if necessary. Only
-- `_reconcile_caches` passes `new_hash`; the dependencies of a cache with a different `definition_hash` are then
-- rebuilt.
create or replace function _ensure_cache(job_row job, all_vars jsonb, new_hash text) returns bigint
language plpgsql as $$
declare
    job_vars jsonb := (
        select coalesce(jsonb_object_agg(v.name, all_vars -> v.name), '{}') from _list_job_vars(job_row) v
    );
    cache_row _cache;
    problem text;
    source_ids bigint[];
    cache_depth integer;
begin
    select * into cache_row from _cache where job_id = job_row.id and key = _hash_json(job_vars) for key share;
    if found and (new_hash is null or cache_row.definition_hash = new_hash) then
        return cache_row.id;
    end if;
    problem := _get_graph_problem(job_row.id, false);
    if problem is not null then
        raise invalid_object_definition using message = format('job "%s" has a problem: %s', job_row.name, problem);
    end if;
    source_ids := array(
        select _ensure_cache((select u from job u where (u.name, u.owner) = (n.name, job_row.owner)), all_vars,
            new_hash)
        from unnest(job_row.sources) n (name)
    );
    cache_depth := coalesce((select max(depth) + 1 from _cache where id = any (source_ids)), 0);

    if cache_row.id is null then
        insert into _cache (job_id, key, owner, vars, depth, definition_hash)
        values (job_row.id, _hash_json(job_vars), job_row.owner, job_vars, cache_depth, coalesce(new_hash, ''))
        on conflict do nothing
        returning * into cache_row;
        if not found then
            return _ensure_cache(job_row, all_vars, new_hash);
        end if;
        insert into _lane (id, job_id, slots) values (cache_row.id, job_row.id, 1);
    else
        update _cache set definition_hash = new_hash, depth = cache_depth, is_dirty = true where id = cache_row.id;
    end if;

    if (select jsonb_object_agg(name, source) from _cache_dependency where cache = cache_row.id)
        is distinct from (select jsonb_object_agg(name, id) from unnest(job_row.sources, source_ids) s (name, id)) then
        with removed_edges as (delete from _cache_dependency where cache = cache_row.id returning source)
        update _cache set is_gc_candidate = true where id = any (array(select source from removed_edges));
        insert into _cache_dependency (cache, name, source)
        select cache_row.id, name, id from unnest(job_row.sources, source_ids) s (name, id);
        update _cache set ready_inputs = null where id = cache_row.id and ready_inputs is not null;
    end if;
    -- A feed reads no other cache, so its first update can be enqueued without the owner's pipeline lock.
    if cache_depth = 0 then
        perform _recompute_ready_inputs(array[cache_row.id]);
    end if;
    return cache_row.id;
end
$$;

create or replace function _compute_expiry(ttl interval) returns timestamptz language plpgsql as $$
begin
    if ttl <= interval '0' then
        raise invalid_parameter_value using message = format('ttl must be positive, not %s', ttl);
    end if;
    return clock_timestamp() + ttl;
end
$$;

-- Whether the subscription's cache was built for secured var values that differ from its role's current values.
create or replace function _has_stale_secured_vars(subscription bigint, caller _caller) returns boolean
language plpgsql stable security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
begin
    return exists (
        select from _subscription s, lateral (select vars from _cache c where c.id = s.cache offset 0) c, _secured_var v
        where s.id = $1 and _acts_for(caller_role, s.role)
          and c.vars ? v.name and c.vars -> v.name is distinct from _get_secured_value(s.role, v.name)
    );
end
$$;

-- STABLE, to read the cache and its rows in one snapshot. This function checks privileges and secured vars itself,
-- because changes to them must take effect at commit, before a node has reconciled the subscription.
create or replace function _list_data_chunks(subscription bigint, caller _caller) returns setof jsonb
language plpgsql stable security definer rows 10 set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
    subscription_row _subscription;
    cache_row _cache;
begin
    select * into subscription_row from _subscription
    where id = $1 and (expires > clock_timestamp()) is true and _acts_for(caller_role, role);
    if not found then
        raise undefined_object using message = format('there is no subscription %s', $1),
            hint = 'It may have expired. Subscribe again.';
    end if;
    subscription_row.problem := coalesce(subscription_row.problem,
        _get_access_problem(subscription_row.role, subscription_row.job_id));
    if subscription_row.problem is not null then
        raise object_not_in_prerequisite_state using
            message = format('subscription %s has a problem: %s', $1, subscription_row.problem);
    end if;
    select * into cache_row from _cache where id = subscription_row.cache;
    if not _has_stale_secured_vars($1, caller) then
        return query select rows from _output where run = cache_row.output and kind = 'row' order by chunk;
    end if;
end
$$;

create or replace function _get_access_problem(acting_role text, target_job_id bigint) returns text
language plpgsql stable as $$
begin
    return case (select j.owner = acting_role or _may_submit(acting_role, j) from job j where j.id = target_job_id)
        when true then case when not _has_access(acting_role)
            then format('role "%s" has lost its access', acting_role) end
        when false then format('role "%s" is no longer among the job''s callers', acting_role)
        else 'its job was deleted'
    end;
end
$$;

-- Assigns the correct cache to a batch of subscriptions whose `definition_hash` differs from `new_hash`. Returns
-- whether it found any. Processes at most 50 groups, because each needs a subtransaction.
create or replace function _attach_subscriptions(owner_name text, new_hash text) returns boolean language plpgsql as $$
declare
    subscription_group record;
    job_row job;
    new_cache bigint;
    new_problem text;
begin
    for subscription_group in
        -- Subscriptions of a role that has just been renamed are left for `_reconcile_role`, so that they keep their
        -- caches.
        with renamed as materialized (
            select n.name from _reused_role_name n join _role r using (name) where r.id in (select oid from pg_roles)
        ), lower_hash as (
            select * from _subscription s
            where owner = owner_name and definition_hash < new_hash
              and not exists (select from renamed where name in (s.role, s.owner))
            limit 500 for update skip locked
        ), higher_hash as (
            select * from _subscription s
            where owner = owner_name and definition_hash > new_hash
              and not exists (select from renamed where name in (s.role, s.owner))
            limit 500 for update skip locked
        )
        select job_id, role, requested_vars, cache, problem, array_agg(id) as ids
        from (table lower_hash union all table higher_hash) s
        group by job_id, role, requested_vars, requested_vars::text, cache, problem
        limit 50
    loop
        select * into job_row from job where id = subscription_group.job_id;
        new_cache := null;
        new_problem := _get_access_problem(subscription_group.role, subscription_group.job_id);
        if new_problem is null then
            begin
                new_cache := _ensure_cache(job_row, _resolve_vars(subscription_group.role, job_row,
                    subscription_group.requested_vars, false), new_hash);
            exception when wrong_object_type or insufficient_privilege or invalid_parameter_value
                    or invalid_object_definition or statement_too_complex then
                new_problem := sqlerrm;
            end;
        end if;
        update _subscription set definition_hash = new_hash, cache = new_cache, problem = new_problem
        where id = any (subscription_group.ids);
        if (new_cache, new_problem) is distinct from (subscription_group.cache, subscription_group.problem) then
            update _cache set is_gc_candidate = true where id = subscription_group.cache;
            perform _notify_subscriber(id) from unnest(subscription_group.ids) id;
        end if;
    end loop;
    return found;
end
$$;

-- Deletes up to 500 unreferenced GC candidates and marks their upstream caches as candidates. Returns whether there
-- were any candidates.
create or replace function _delete_unreferenced_caches(owner_name text) returns boolean language plpgsql as $$
declare
    -- Lock first, so that the DELETE's snapshot includes every subscription that has acquired one of the candidates.
    candidate_ids bigint[] := array(
        select id from _cache where owner = owner_name and is_gc_candidate limit 500 for update skip locked
    );
    cache_row _cache;
begin
    update _cache set is_gc_candidate = false where id = any (candidate_ids);
    for cache_row in
        delete from _cache x
        where x.id = any (candidate_ids) and (select true from _subscription s where s.cache = x.id limit 1) is null
          and (select true from _cache_dependency w where w.source = x.id limit 1) is null
        returning x.*
    loop
        with removed_edges as (delete from _cache_dependency where cache = cache_row.id returning source)
        update _cache set is_gc_candidate = true
        where id = any (array(select source from removed_edges)) and not is_gc_candidate;
        insert into _obsolete_output select cache_row.output where cache_row.output is not null;
        -- A run that is skipped here is canceled at its claim, because its lane no longer exists.
        perform _cancel_runs(array(
            select id from _queue where id = any (array[cache_row.waiting_run, cache_row.running_run] || array(
                select q.id from _queue q
                where q.stage = 'ready' and q.lane between cache_row.id and cache_row.id
                  and q.rank = (select _compute_rank(priority, 'submit') from job where id = cache_row.job_id)
                order by q.lane, q.id
            )) for update skip locked
        ), 'its cache was dropped, as nothing is subscribed to it');
        delete from _lane where id = cache_row.id;
    end loop;
    return candidate_ids <> '{}';
end
$$;

-- The owners for which `_reconcile_caches` has work. Takes no lock.
create or replace function _list_owners_to_reconcile() returns setof text language plpgsql stable as $$
begin
    return query
    select p.owner::text collate "default"
    from _pipeline p, lateral (
        select (select min(definition_hash) from _subscription where owner = p.owner) as min_hash,
               (select max(definition_hash) from _subscription where owner = p.owner) as max_hash,
               (select min(expires) from _subscription where owner = p.owner) as expires
        offset 0
    ) s
    where case
        when s.expires <= clock_timestamp() or s.min_hash <> s.max_hash then true
        when (select true from _cache where owner = p.owner and is_gc_candidate limit 1) then true
        when (select true from _cache where owner = p.owner and is_dirty limit 1) then true
        when s.min_hash is not null then s.min_hash <> _compute_definition_hash(p.owner)
    end;
end
$$;

-- Performs one batch of reconciling an owner's caches with its subscriptions and jobs. Returns whether it found any
-- work.
create or replace function _reconcile_caches(owner_name text) returns boolean language plpgsql as $$
declare
    call_time timestamptz := clock_timestamp();
    released_cache_ids bigint[];
    dirty_cache_ids bigint[];
    has_found_work boolean;
begin
    perform _lock_pipeline(owner_name);
    with deleted as (
        delete from _subscription where id = any (array(
            select id from _subscription where owner = owner_name and expires <= call_time order by expires limit 5000
            for update skip locked
        ))
        returning cache
    )
    select array_agg(distinct cache) into released_cache_ids from deleted;
    update _cache set is_gc_candidate = true where id = any (released_cache_ids);

    has_found_work := _attach_subscriptions(owner_name, _compute_definition_hash(owner_name));
    for gc_pass in 1 .. 20 loop
        exit when not _delete_unreferenced_caches(owner_name);
        has_found_work := true;
    end loop;
    dirty_cache_ids := array(select id from _cache where owner = owner_name and is_dirty limit 2000);
    -- `_recompute_ready_inputs` skips a cache whose job was deleted, so clear the flag here to avoid selecting it
    -- again.
    update _cache set is_dirty = false where id = any (dirty_cache_ids);
    perform _recompute_ready_inputs(dirty_cache_ids);
    return has_found_work or released_cache_ids is not null or dirty_cache_ids <> '{}';
end
$$;
