-- The routines, views, triggers and policies in the schema. pg_depend records a view's dependencies under its rule.
with relation as (select oid, relname, relkind from pg_class where relnamespace = to_regnamespace('pgjobd'))
select 'routine' as kind, proname::text as name, oid, tableoid as class_id, oid as object_id,
       oid::regprocedure::text as identity
from pg_proc
where pronamespace = to_regnamespace('pgjobd')
union all
select 'view', c.relname::text, c.oid, r.tableoid, r.oid, c.oid::regclass::text
from relation c join pg_rewrite r on r.ev_class = c.oid
where c.relkind = 'v' and r.rulename = '_RETURN'
union all
select 'trigger', t.tgname || ' on ' || c.relname, t.oid, t.tableoid, t.oid, format('%I on %I', t.tgname, c.relname)
from relation c join pg_trigger t on t.tgrelid = c.oid
union all
select 'policy', p.polname || ' on ' || c.relname, p.oid, p.tableoid, p.oid, format('%I on %I', p.polname, c.relname)
from relation c join pg_policy p on p.polrelid = c.oid
