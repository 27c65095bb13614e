-- Detecting the TRUNCATE of a partition that was added after `observe`. Such a partition has no TRUNCATE trigger, and
-- only a superuser could add one automatically. TRUNCATE assigns a new relfilenode, however, and a table's initial
-- relfilenode equals its oid.

-- The partitions whose relfilenode is not in `_partition_file`. Reads the catalog directly, because pg_partition_tree
-- would lock them.
create or replace function _list_new_partition_files(relation regclass) returns setof _partition_file language sql stable
begin atomic
    with recursive descendants (member) as (
        select i.inhrelid from pg_inherits i where i.inhparent = relation
        union all
        select i.inhrelid from descendants,
               lateral (select inhrelid from pg_inherits i where i.inhparent = descendants.member offset 0) i
    )
    select c.oid, c.relfilenode
    from descendants, lateral (select oid, relfilenode from pg_class c
        where c.oid = descendants.member and c.relispartition offset 0) c
    where c.relfilenode not in (0, c.oid)
      and not exists (select from _partition_file f where (f.member, f.file) = (c.oid, c.relfilenode) offset 0);
end;

-- Records the current relfilenodes. The caller has already handled any truncation.
create or replace function _record_partition_files(relation regclass) returns void language sql volatile
begin atomic
    insert into _partition_file select * from _list_new_partition_files(relation);
end;

-- Inserts an event if a partition without a TRUNCATE trigger has been truncated. The caller has locked the table's
-- observers.
create or replace function _detect_truncation(observed_table regclass) returns void language sql volatile
begin atomic
    with recorded as (insert into _partition_file select * from _list_new_partition_files(observed_table)
        returning member)
    insert into _event (observer, at, event)
    select o.id, clock_timestamp(), 'truncate' from _observer o
    where o.relation = observed_table and 'truncate' = any (o.events) and exists (
        select from recorded
        where not exists (select from pg_trigger t
            where (t.tgrelid, t.tgname) = (recorded.member, 'pgjobd_truncate') offset 0)
    );
end;

create or replace function _detect_truncations() returns void language plpgsql as $$
declare
    observed_table regclass;
begin
    for observed_table in select distinct relation from _observer where 'truncate' = any (events) loop
        continue when not exists (select from _list_new_partition_files(observed_table));
        if pg_try_advisory_xact_lock('_observer'::regclass::oid::integer, observed_table::oid::integer) then
            perform _detect_truncation(observed_table);
        end if;
    end loop;
    delete from _partition_file f
    where not exists (select from pg_class c where c.oid = f.member and c.relfilenode = f.file offset 0);
end
$$;
