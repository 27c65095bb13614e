-- Writing the audit trail.

-- The id of the run that is executing in this session, or null. Any role can set `pgjobd.run`, so the value is accepted
-- only for a claimed run whose `run_as` is the session user.
create or replace function _get_current_run() returns bigint language plpgsql stable as $$
declare
    run_setting text := current_setting('pgjobd.run', true);
begin
    if run_setting ~ '^[0-9]{1,18}$' then
        return (select id from _queue where id = run_setting::bigint and run_as = session_user and node is not null);
    end if;
    return null;
end
$$;

create or replace function _get_session_role() returns text language sql stable
return coalesce(nullif(current_setting('role'), 'none'), session_user);

create or replace function _audit_run(acting_role text, action text, run bigint, owner text, job text) returns void
language sql volatile
begin atomic
    insert into _audit (role, owner, action, kind, name, run, by_run)
    values (acting_role, owner, action, 'run', job, run, _get_current_run());
end;

create or replace function _audit_admin(action text, kind text, name text, message text) returns void
language sql volatile
begin atomic
    insert into _audit (role, owner, action, kind, name, message, by_run)
    values (current_user, _get_daemon_role(), action, kind, name, message, _get_current_run());
end;

-- An update records only the columns that changed.
create or replace function _audit_row() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
declare
    old_values jsonb := to_jsonb(old) - 'id';
    new_values jsonb := to_jsonb(new) - 'id';
begin
    if tg_op = 'UPDATE' then
        select jsonb_object_agg(key, value), jsonb_object_agg(key, new_values -> key) into old_values, new_values
        from jsonb_each(old_values)
        where value <> new_values -> key;
        if old_values is null then
            return null;
        end if;
    end if;
    insert into _audit (role, owner, action, kind, name, by_run, old, new)
    values (_get_session_role(), coalesce(old.owner, new.owner), lower(tg_op), tg_table_name,
            coalesce(new.name, old.name), _get_current_run(), old_values, new_values);
    return null;
end
$$;

create or replace trigger audit after insert or update or delete on job
for each row execute function _audit_row();

create or replace trigger audit after insert or update or delete on textresource
for each row execute function _audit_row();

-- TRUNCATE fires no row trigger.
create or replace function _audit_truncate() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    execute format($insert$
        insert into _audit (role, owner, action, kind, name, by_run, old)
        select _get_session_role(), owner, 'delete', %1$L, name, _get_current_run(), to_jsonb(t) - 'id' from %1$I t
    $insert$, tg_table_name);
    return null;
end
$$;

create or replace trigger audit_truncate before truncate on job
for each statement execute function _audit_truncate();

create or replace trigger audit_truncate before truncate on textresource
for each statement execute function _audit_truncate();
