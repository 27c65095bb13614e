-- Notifications to the nodes. A lost notification only delays a run, because the nodes also poll. PostgreSQL
-- deduplicates identical notifications within a transaction.

-- A transaction that has executed NOTIFY cannot be prepared. On a server that allows prepared transactions, only
-- sessions that set `pgjobd.notify` therefore send notifications, and the nodes poll more often.
create or replace function _notify_nodes(payload text) returns void language plpgsql as $$
begin
    perform pg_notify(notification_channel, payload) from _setting
    where single = true
      and (current_setting('max_prepared_transactions') = '0' or current_setting('pgjobd.notify', true) = 'on');
end
$$;

-- Notifies that `lane` has a ready run with at least `id`. The id is rounded down, so that the notifications of
-- consecutive submits are deduplicated.
create or replace function _notify_run_ready(rank bigint, lane bigint, id bigint) returns void language sql volatile
return _notify_nodes('ready ' || rank::text || ' ' || lane::text || ' ' || (id & ~255::bigint)::text);

-- A run that is due in 5 seconds or more needs no notification, because polling finds it in time.
create or replace function _notify_run_waiting(rank bigint, lane bigint, id bigint, due timestamptz) returns void
language sql volatile
return case
    when due is null then _notify_run_ready(rank, lane, id)
    when due < clock_timestamp() + interval '5 seconds' then _notify_nodes('due')
end;
