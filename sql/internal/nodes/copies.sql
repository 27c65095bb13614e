-- Detecting that a database is a copy, so that the copy does not repeat the original's waiting runs.
--
--                          system id   database oid   table oid   xmin
--   failover                 same         same          same      same
--   pg_upgrade               new          any           same      same
--   CREATE DATABASE TEMPLATE same         new           same      same
--   dump and restore         any          any           any       new
--
-- Tools that rewrite a table, such as pg_repack, also change xmin, so a new xmin counts only with a new system id.

create or replace view _origin_state as
select o.table_oid <> o.tableoid or case
           when o.system_id = s.system_identifier then o.database_oid <> d.oid
           else not o.row_xmin = o.xmin
       end as is_copy,
       o.system_id <> s.system_identifier as has_new_system_id
from _origin o, pg_control_system() s, pg_database d
where d.datname = current_database();

-- Null unless this database is a copy that has not been paused yet. This is a function because pg_control_system() is
-- volatile, and the planner does not flatten a view that contains a volatile call.
create or replace function _get_copy_pause_reason() returns text
language plpgsql stable security definer set search_path = pgjobd, pg_temp set jit = off as $$
begin
    return (select 'this database is a restored or template copy' from _origin_state where is_copy);
end
$$;

-- A role named pgjobd has this schema as its "$user", so its CREATE TABLE would put users' tables here. This moves the
-- schema to the end of that role's search_path, unless the role has a setting of its own.
create or replace function _move_schema_last_in_search_path() returns void language plpgsql as $$
declare
    entries text[] := (select regexp_split_to_array(reset_val, ' *, *') from pg_settings where name = 'search_path');
begin
    if current_user = 'pgjobd' and '"$user"' = any (entries) and not exists (
        select from pg_db_role_setting s, unnest(s.setconfig) setting
        where s.setrole = to_regrole('pgjobd') and starts_with(setting, 'search_path=')
          and s.setdatabase in (0, (select oid from pg_database where datname = current_database()))
    ) then
        execute format('alter role pgjobd in database %I set search_path = %s', current_database(),
                       array_to_string(array_remove(array_remove(entries, '"$user"'), 'pgjobd') || 'pgjobd'::text, ', '));
    end if;
end
$$;

select _move_schema_last_in_search_path();

-- Pauses a copy, and records this database as the origin. Returns whether it was a copy.
create or replace function _pause_if_copy() returns boolean language plpgsql as $$
declare
    reason text;
begin
    if not (select s.is_copy or s.has_new_system_id from _origin_state s) then
        return false;
    end if;
    perform from _origin for update;
    reason := _get_copy_pause_reason();
    if reason is not null then
        update _setting set paused_until = 'infinity', pause_reason = reason where single;
        -- A dump refers to roles by name, and they may have other oids here.
        with previous as (delete from _role where true returning name, id)
        insert into _role (name, id)
        select name, case when id is not null then to_regrole(quote_ident(name))::oid end from previous order by name;
        perform _move_schema_last_in_search_path(), _audit_admin('pause', 'daemon', null, reason);
    end if;
    update _origin
    set system_id = (select system_identifier from pg_control_system()), table_oid = tableoid,
        database_oid = (select oid from pg_database where datname = current_database())
    where single;
    -- A second statement, because inside a savepoint the row's xmin is not pg_current_xact_id().
    update _origin set row_xmin = xmin where single;
    return reason is not null;
end
$$;
