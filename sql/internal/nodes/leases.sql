-- Node leases: heartbeats, and taking over the runs of a node whose lease has expired.

-- `is_new_connection` is true if the node has just connected or reconnected to the database. Returns the node's id.
create or replace function _renew_lease(
    node_name text, node_version text, node_workers integer, node_lease interval, is_new_connection boolean,
    node_schema_version integer, node_sql_digest bytea
) returns integer language plpgsql as $$
declare
    node_id integer;
begin
    update _node
    set heartbeat = clock_timestamp(), stopped = null, database = current_database(),
        started = case when is_new_connection or heartbeat < clock_timestamp() - lease then clock_timestamp()
            else started end
    where name = node_name
    returning id into node_id;
    if not found then
        -- Commit synchronously, so that the id cannot be assigned to another node after a crash.
        set local synchronous_commit to default;
        insert into _node (name, version, workers, lease, started, heartbeat, schema_version, sql_digest)
        values (node_name, node_version, node_workers, node_lease, clock_timestamp(), clock_timestamp(),
                node_schema_version, node_sql_digest)
        returning id into node_id;
    end if;
    return node_id;
end
$$;

-- Completes a node's attempts with `outcome`, optionally only those with `claim_fence` or in `run_ids`. This scans
-- `_queue`, because `node` is unindexed so that a claim updates no index.
create or replace function _release_node_runs(
    node_id integer, claim_fence bigint, outcome text, reason text, run_ids bigint[] default null
) returns integer language plpgsql set enable_seqscan = on as $$
declare
    claimed_runs record;
begin
    select array_agg(id order by id) as ids, array_agg(fence order by id) as fences, array_agg(outcome) as outcomes,
           array_agg(reason) as errors
    into claimed_runs
    from _queue
    where node = node_id and fence = coalesce(claim_fence, fence)
      and (run_ids is null or id in (select unnest(run_ids)));
    if claimed_runs.ids is not null then
        set local enable_seqscan = off;
        perform _complete_attempts(claimed_runs.ids, claimed_runs.fences, claimed_runs.outcomes, claimed_runs.errors);
    end if;
    return coalesce(cardinality(claimed_runs.ids), 0);
end
$$;

-- Deregisters a node and takes over its runs, if its lease has expired or `is_shutdown` is true. A run that another
-- transaction has locked, such as a cancel, is left for a later call, and the node stays registered until then. Returns
-- the number of runs taken over, or null if nothing changed.
create or replace function _deregister_node(node_id integer, is_shutdown boolean) returns integer
language plpgsql set enable_seqscan = on as $$
declare
    node_name text;
    unlocked_run_ids bigint[];
begin
    select name into node_name from _node
    where id = node_id and stopped is null and (is_shutdown or heartbeat + lease < clock_timestamp())
    for update;
    if not found then
        return null;
    elsif not is_shutdown then
        unlocked_run_ids := array(select id from _queue where node = node_id);
        unlocked_run_ids := array(
            select unnest(unlocked_run_ids) except select unnest(_find_locked_runs(unlocked_run_ids))
        );
    end if;
    if is_shutdown or cardinality(unlocked_run_ids) = (select count(*) from _queue where node = node_id) then
        update _node set stopped = clock_timestamp() where id = node_id;
    elsif unlocked_run_ids = '{}' then
        return null;
    end if;
    perform _notify_nodes('survey');
    return _release_node_runs(node_id, null, 'lost',
        format('node %s crashed or lost its database connection', node_name), unlocked_run_ids);
end
$$;
