-- Public API: listing and undeploying modules.

create or replace view module with (security_barrier) as
select coalesce(m.name, f.name, regexp_replace(f.source, '^.*/|[.]json$', '', 'gi')) as name, m.version,
       coalesce(m.source, f.source) as source, m.installed, f.error
from _module m
full join (
    select source, min(name) as name, min(error) as error from _live_module_file where error is not null group by source
) f on f.source = m.source,
_filter_by_owner(m.owner);

-- Removes a deployed module with its jobs and text resources. A tenant may omit its own 'role/' prefix from `name`.
create or replace function undeploy(name text, caller _caller default _me()) returns void
language plpgsql security definer set search_path = pgjobd, pg_temp set lock_timeout = '10s' as $$
declare
    caller_role text := _get_caller_role(caller);
    module_row _module;
begin
    perform _lock_modules();
    select * into module_row from _module x
    where x.name in (btrim($1), _default_owner(caller_role) || '/' || btrim($1))
      and (_is_admin(caller_role) or _is_member(caller_role, x.owner));
    if not found then
        raise undefined_object using message = format('there is no module "%s"%s', $1, _suggest_name($1, array(
            select x.name from _module x where _is_admin(caller_role) or _is_member(caller_role, x.owner)
        )));
    end if;
    perform _check_not_in_directory(module_row.name), _drop_module_rows(module_row.name, '[]');
    delete from _module x where x.name = module_row.name;
    insert into _audit (role, owner, action, kind, name, message, by_run)
    values (caller_role, coalesce(module_row.owner, _get_daemon_role()), 'undeploy', 'module', module_row.name,
        module_row.version, _get_current_run());
end
$$;
