-- Fence checks: an attempt may write only while `_queue.fence` holds the fencing token of its claim.
--
-- `enqueue.sql` defines the `_queue` column `marked`.

create or replace function _raise_superseded() returns void language plpgsql as $$
begin
    raise sqlstate 'PJ002' using message = 'this attempt has been canceled, released or taken over';
end
$$;

-- Locks the run until commit, or raises if the attempt has been superseded. A job's connection can lock only runs of
-- its own role. Raises PJ003 if another transaction holds the row lock for 0.5 s. Polls, because catching a lock
-- timeout would need a subtransaction in every call.
create or replace function _lock_fenced_run(run bigint, attempt_fence bigint) returns _queue language plpgsql as $$
declare
    queue_row _queue;
    deadline timestamptz := clock_timestamp() + interval '0.5 seconds';
    is_administrator boolean := _is_admin(session_user);
begin
    loop
        select * into queue_row from _queue
        where id = run and fence = attempt_fence and node is not null and not canceled
          and (run_as = session_user or is_administrator)
        for no key update skip locked;
        if found then
            return queue_row;
        elsif not exists (
            select from _queue
            where id = run and fence = attempt_fence and node is not null and not canceled
              and (run_as = session_user or is_administrator)
        ) then
            perform _raise_superseded();
        elsif clock_timestamp() > deadline then
            raise sqlstate 'PJ003' using message =
                'an open transaction, such as one that has canceled this run, locked its row for over 0.5 s';
        end if;
        perform pg_sleep(0.01);
    end loop;
end
$$;

-- The last statement of a SQL job's transaction. If the attempt no longer owns the run, an error rolls back the
-- job's writes. Returns false in a read-only transaction, which needs no commit marker. A null `run` only warms
-- up a new connection's caches. Raises lock_not_available if another transaction holds the row lock for 1 s.
create or replace function _set_commit_marker(
    run bigint, attempt_fence bigint, first_rows jsonb, total_row_count bigint
) returns boolean
language plpgsql security definer set search_path = pgjobd, pg_temp set enable_seqscan = off set lock_timeout = 0 as $$
declare
    is_marked boolean;
begin
    if current_setting('transaction_read_only') = 'on' and pg_current_xact_id_if_assigned() is null then
        return false;
    end if;
    -- The timeout applies only to the row lock: a job must not fail because an upgrade has locked the table.
    lock table _queue in row exclusive mode;
    set local lock_timeout = '1s';
    if current_setting('transaction_isolation') <> 'serializable' or run is null then
        update _queue set marked = true, result = first_rows, row_count = total_row_count
        where id = run and fence = attempt_fence and node is not null and run_as = session_user and not canceled and not marked
        returning marked into is_marked;
    else
        -- An UPDATE's index scan takes a predicate lock on the index page, which conflicts with the commit markers of
        -- other runs. ON CONFLICT finds the row without a predicate lock. If the row no longer exists, the error below
        -- rolls back the insert.
        insert into _queue as q (id, lane, rank, created, scheduled, priority, owner, trigger, run_by, run_as)
        values (run, 0, 0, now(), now(), 0, '', '', '', '')
        on conflict (id) do update set marked = true, result = first_rows, row_count = total_row_count
        where q.fence = attempt_fence and q.node is not null and q.run_as = session_user and not q.canceled and not q.marked
        returning q.marked into is_marked;
    end if;
    if is_marked is not true and run is not null then
        perform _raise_superseded();
    end if;
    return true;
end
$$;
