-- Public API: observing tables. These functions run with the caller's privileges, because they create and drop triggers
-- on the caller's table.

create or replace function observe(
    job text, relation regclass, events text[] default null, debounce interval default null, keys text[] default null
) returns void language sql volatile
return _sync_triggers(relation, _add_observer(job, relation, events, debounce, keys), true);

-- Accepts `events` as 'insert, update' or as '{insert, update}'.
create or replace function observe(
    job text, relation regclass, events text, debounce interval default null, keys text[] default null
) returns void language sql volatile
return observe(job, relation, regexp_split_to_array(btrim(events, '{ }'), E'\\s*,\\s*'), debounce, keys);

-- Returns whether the job observed the table.
create or replace function unobserve(job text, relation regclass) returns boolean
language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    removal record := _remove_observer(job, relation);
begin
    if removal.remaining_events is not null then
        perform _sync_triggers(relation, removal.remaining_events, false);
    end if;
    return removal.removed;
end
$$;

create or replace view observer with (security_barrier) as
select o.job, o.owner, o.relation, o.events, o.debounce, o.keys, case
    when not exists (select from job j where (j.name, j.owner) = (o.job, o.owner)) then
        'its job no longer exists: add it again, or call pgjobd.unobserve'
    when c.relispartition then format('the table has become a partition: observe %s', pg_partition_root(c.oid))
    when exists (select from pg_foreign_table f where pg_partition_root(f.ftrelid) = c.oid) then
        'a foreign table has become a partition, so writes to it through the root fail: detach it, or call pgjobd.unobserve'
    when (select count(*) from pg_trigger t, unnest(o.events) event
          where t.tgrelid = c.oid and t.tgname = 'pgjobd_' || event and t.tgenabled in ('O', 'A')) < cardinality(o.events) then
        'a trigger has been dropped or disabled: call pgjobd.observe again'
    when not o.keys <@ array(select attname::text from pg_attribute where attrelid = c.oid and not attisdropped) then
        'a column of its keys no longer exists: call pgjobd.observe again'
end as problem
from _observer o
join pg_class c on c.oid = o.relation,
_filter_by_owner(o.owner);
