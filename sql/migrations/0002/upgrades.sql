-- The migrator's bookkeeping tables, and the replica identities that logical replication needs.

create table _migration (
    version                  integer primary key,
    checksum                 bytea not null,
    older_nodes_may_continue boolean not null
);

-- The routines, views, triggers and policies that the installed release defines. An upgrade drops only objects that are
-- listed here, since users may have objects of their own in this schema.
create table _definition (
    kind     text collate "C",
    name     text collate "C",
    -- The checksum of the CREATE statement. Empty if the object is obsolete and has not been dropped yet.
    checksum bytea,
    primary key (kind, name, checksum)
);

-- The schema version and the definitions that the node's binary has.
alter table _node add schema_version integer not null default 1, add sql_digest bytea;

alter table job enable row level security;
alter table textresource enable row level security;
alter table _queue enable row level security;
alter table _history enable row level security;

-- Under a publication FOR ALL TABLES, a table with no primary key accepts UPDATE and DELETE only with REPLICA IDENTITY
-- FULL.
alter table _schema replica identity full;
alter table _partition_file replica identity full;
