-- Public API: subscriptions, datasets and secured vars.

create or replace function set_secured_var(role text, name text, value jsonb) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
begin
    if value is not null and role is distinct from _get_daemon_role() then
        perform _check_tenant(role);
    end if;
    perform _reconcile_role_named(role);
    if not exists (select from job j where btrim($2) = any (j.vars)) then
        raise warning 'no job has a var "%" yet%', btrim($2),
            _suggest_name(btrim($2), array(select distinct unnest(j.vars) from job j));
    end if;
    insert into _secured_var values (btrim($2)) on conflict do nothing;
    delete from _secured_value where (name, role) = (btrim($2), $1);
    insert into _secured_value select btrim($2), $1, $3 where $3 is not null;
    perform _audit_admin('secure', 'var', btrim(name), format('%s: %s', role, value)), _notify_nodes('pipelines');
end
$$;

create or replace function unsecure_var(name text) returns void language plpgsql set search_path = pgjobd, pg_temp as $$
#variable_conflict use_column
begin
    delete from _secured_var where name = btrim($1);
    if not found then
        raise undefined_object using message = format('there is no secured var "%s"%s', $1,
            _suggest_name($1, array(select s.name from _secured_var s)));
    end if;
    delete from _secured_value where name = btrim($1);
    perform _audit_admin('unsecure', 'var', btrim(name), null), _notify_nodes('pipelines');
end
$$;

create or replace view secured_var with (security_barrier) as
select v.role, s.name, v.value
from _secured_var s
left join _secured_value v using (name),
_filter_by_owner(v.role);

create or replace function subscribe(
    job text, vars jsonb default '{}', ttl interval default '1 hour', caller _caller default _me()
) returns bigint language plpgsql security definer
set search_path = pgjobd, pg_temp set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
#variable_conflict use_variable
declare
    caller_role text := _get_caller_role(caller);
    job_row job := _find_job(caller_role, job);
    all_vars jsonb;
    cache bigint;
    subscription_id bigint;
begin
    vars := coalesce(nullif(vars, 'null'), '{}');
    ttl := coalesce(ttl, '1 hour');
    if jsonb_typeof(vars) <> 'object' then
        raise invalid_parameter_value using message = format('vars must be a JSON object, not %s', jsonb_typeof(vars));
    elsif octet_length(vars::text) > 8192 then
        raise program_limit_exceeded using message = 'vars may have at most 8 kB';
    end if;
    all_vars := _resolve_vars(caller_role, job_row, vars, true);
    select c.id into cache from _cache c where c.job_id = job_row.id and c.key = _hash_json(all_vars) for key share;
    if not found then
        insert into _pipeline values (job_row.owner) on conflict do nothing;
        cache := _ensure_cache(job_row, all_vars, null);
    end if;
    insert into _subscription (job_id, owner, role, requested_vars, cache, ttl, expires)
    values (job_row.id, job_row.owner, caller_role, vars, cache, ttl, _compute_expiry(ttl))
    returning id into subscription_id;
    perform _notify_nodes('pipelines');
    return subscription_id;
end
$$;

create or replace function renew(subscription bigint, ttl interval default null, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
begin
    update _subscription s set ttl = coalesce($2, s.ttl), expires = _compute_expiry(coalesce($2, s.ttl))
    where s.id = $1 and (s.expires > clock_timestamp()) is true and _acts_for(caller_role, s.role);
    return found;
end
$$;

create or replace function unsubscribe(subscription bigint, caller _caller default _me()) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    caller_role text := _get_caller_role(caller);
begin
    update _subscription s set expires = '-infinity'
    where s.id = $1 and (s.expires > clock_timestamp()) is true and _acts_for(caller_role, s.role);
    if not found then
        return false;
    end if;
    perform _notify_nodes('pipelines');
    return true;
end
$$;

create or replace function data(subscription bigint) returns setof jsonb language sql stable
begin atomic
    select jsonb_array_elements(chunk) from _list_data_chunks(subscription, _me()) chunk;
end;

create or replace view subscription with (security_barrier) as
select s.id, (select j.name from job j where j.id = s.job_id) as job, s.owner, s.role as subscriber,
       coalesce(c.vars, s.requested_vars) as vars, s.created, s.expires, c.output as version, c.row_count,
       c.updated as last_update, c.changed as last_change, c.error,
       case when s.cache is not null and c.id is null then 'a node to apply the change of a secured var' else c.waiting_for end
           as waiting_for,
       s.problem, c.id as cache
from _visible_subscription s
-- The lateral subquery depends only on the cache id, so its state is computed once for all subscriptions that share the
-- cache.
left join lateral (select * from _cache_state c where c.id = s.cache offset 0) c
    on case when exists (select from _secured_var) then not _has_stale_secured_vars(s.id, _me()) else true end,
_filter_by_owner(s.role);

create or replace view dataset with (security_barrier) as
with recursive reachable (cache, subscribed_cache, subscribers) as (
    select cache, cache, count(*) from _visible_subscription group by cache
    union
    select w.source, s.subscribed_cache, s.subscribers
    from reachable s, lateral (select * from _cache_dependency w where w.cache = s.cache offset 0) w
)
select j.name as job, c.vars, c.row_count, c.updated as last_update, u.subscribers, c.changed as last_change,
       c.output as version, c.error, c.waiting_for, c.owner, c.id as cache
from (
    select cache, sum(subscribers)::bigint as subscribers, bool_or(cache = subscribed_cache) as is_direct
    from reachable group by cache
) u,
lateral (select * from _cache_state c where c.id = u.cache offset 0) c,
lateral (select * from job j where j.id = c.job_id offset 0) j
where u.is_direct or exists (select from _filter_by_owner(c.owner));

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
from job j, _filter_by_owner(j.owner),
lateral (select 'after', unnest(j.after) union all select 'source', unnest(j.sources)) e (kind, upstream)
where j.after <> '{}' or j.sources <> '{}'
union all
select 'subscription', j.name, null, s.owner, s.id, s.role,
       coalesce((select c.vars from _cache c where c.id = s.cache), s.requested_vars)
from _visible_subscription s, lateral (select * from job j where j.id = s.job_id offset 0) j;
