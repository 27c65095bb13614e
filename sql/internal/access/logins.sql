-- Deferring runs for whose role no connection is available.

-- Whether `problem` is the message that src/store/logins.rs stores for a transient connection failure.
create or replace function _is_connection_shortage(problem text) returns boolean language sql immutable
return starts_with(problem, 'the daemon gets no connection as role');

-- Requeues claimed runs that have not started, deferred by a quarter of their wait time, clamped to 1 to 30 seconds.
create or replace function _postpone_runs(run_ids bigint[], attempt_fence bigint) returns void language plpgsql as $$
begin
    update _queue
    set node = null, fence = 0, holds = true, started = case when continued then started end, stage = 'deferred',
        due = now() + make_interval(secs => least(30, greatest(1, date_part('epoch', now() - greatest(created, scheduled)) / 4)))
    where id = any (array(
        select id from _queue
        where id = any (run_ids) and fence = attempt_fence and not canceled for no key update skip locked
    ));
    perform _notify_nodes('due');
end
$$;
