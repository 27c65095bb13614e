-- The database's identity, the oid of each stored role name, and the nodes' notification channel.

-- Any role may LISTEN on a channel whose name it knows, and a notification names a job.
alter table _setting add notification_channel text not null default 'pgjobd_' || replace(gen_random_uuid()::text, '-', '');

-- One row: the identity of the database that last contained the schema. See sql/internal/nodes/copies.sql.
create table _origin (
    single       boolean primary key default true check (single),
    system_id    bigint not null,
    database_oid oid not null,
    table_oid    oid not null,
    -- This row's own xmin.
    row_xmin     xid not null
);

-- A `database_oid` of 0 marks a copy of a 0.1.0 database, which stored no origin. The database is a copy if its name
-- has changed since a node ran, or if it was restored and no node has run since. A restore creates the tables that
-- no function depends on in alphabetical order, and their primary keys after their rows.
insert into _origin (system_id, database_oid, table_oid, row_xmin)
select (select system_identifier from pg_control_system()),
       case when (select database from _node order by heartbeat desc limit 1) <> datname then 0
            when '_attempt'::regclass::oid < '_text'::regclass::oid and not exists (
                select from _node n, pg_constraint k
                where k.conrelid = '_node'::regclass and k.contype = 'p' and age(k.xmin) not between 0 and age(n.xmin)
            ) then 0
            else oid end,
       '_origin'::regclass, pg_current_xact_id()::xid
from pg_database
where datname = current_database();

-- The role that each name in the other tables refers to. `id` is not a regrole, whose restore would fail on a server
-- that lacks the role. See sql/internal/access/role_changes.sql.
create table _role (
    name       text collate "C" primary key,
    -- Null once the role has been dropped.
    id         oid unique,
    -- Set only inside the transaction that moves this name's rows.
    renamed_to text collate "C"
);

insert into _role (name, id)
select rolname, oid from pg_roles where has_schema_privilege(oid, 'pgjobd', 'usage') and not starts_with(rolname, 'pg_');

-- An owner with started runs once had access, and may have been dropped since. Any other owner may not have been
-- created yet.
insert into _role (name, id)
select o.name, to_regrole(quote_ident(o.name))
from (select owner from job union select owner from textresource) o (name)
where exists (select from _history h where h.run_by = o.name and h.started is not null)
   or exists (select from _history h where h.owner = o.name and h.owner <> h.run_by and h.started is not null)
on conflict do nothing;
