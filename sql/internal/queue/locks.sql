-- Detecting locks that other transactions hold, so that the nodes can skip the locked rows instead of blocking.

-- The runs among `run_ids` on which `_complete_attempts` would block, because another transaction has locked the run's
-- row, its parent's row or lane, or, for a cache update, its owner's pipeline. Locks those rows for the other runs.
create or replace function _find_locked_runs(run_ids bigint[]) returns bigint[] language plpgsql as $$
declare
    unlocked_ids bigint[] := array(select id from _queue where id = any (run_ids) order by id for update skip locked);
begin
    return array(
        with queued as materialized (
            select id, parent, case when vars is not null then owner end as pipeline_owner from _queue
            where id = any (run_ids)
        ), locked_parent as materialized (
            select p.id from (select distinct parent from queued where parent is not null) p (id)
            where not exists (select from _lane l where l.id = -p.id for no key update skip locked)
               or not exists (select from _queue q where q.id = p.id for no key update skip locked)
        )
        select id from queued
        where id is distinct from unlocked_ids[width_bucket(id, unlocked_ids)]
           or parent in (select id from locked_parent)
           or case when pipeline_owner is not null then not _try_lock_pipeline(pipeline_owner) end
        order by id
    );
end
$$;

create or replace function _try_lock_pipeline(owner_name text) returns boolean language plpgsql as $$
begin
    perform from _pipeline where owner = owner_name for no key update skip locked;
    return found or not exists (select from _pipeline where owner = owner_name);
end
$$;

-- Whether a table lock, held or requested, would make a node wait.
create or replace function _is_any_table_locked() returns boolean language plpgsql as $$
begin
    lock table job, textresource in access share mode nowait;
    lock table _queue, _history, _lane, _log, _schedule, _setting, _text, _resource in row exclusive mode nowait;
    return false;
exception when lock_not_available then
    return true;
end
$$;

-- The run's wait reason if the transaction `locker_xid`, the xmax of its row, is still open; otherwise null.
create or replace function _describe_row_lock(run_id bigint, locker_xid xid) returns text
language plpgsql stable set search_path = pgjobd, pg_temp as $$
begin
    return (
        select format('the open transaction of backend %s, which has changed run %s', pid, run_id)
        -- When the transaction ends, each backend that waited for it briefly holds a ShareLock on the same id.
        from pg_locks where locker_xid <> 0 and granted and mode = 'ExclusiveLock' and transactionid = locker_xid
    );
end
$$;
