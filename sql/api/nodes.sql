-- Public API: the node list, and pausing and resuming the daemon.

create or replace view node as
select name, version, workers, started, heartbeat, heartbeat + lease > clock_timestamp() as alive
from _node
where stopped is null;

create or replace function pause(reason text default null, until timestamptz default null) returns void
language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    if until <= clock_timestamp() then
        raise invalid_parameter_value using message = format('until is in the past: %s', until);
    end if;
    perform _pause_if_copy();
    update _setting set paused_until = coalesce(until, 'infinity'), pause_reason = reason where single;
    perform _audit_admin('pause', 'daemon', null, reason), _notify_nodes('changed');
end
$$;

create or replace function resume() returns void language plpgsql set search_path = pgjobd, pg_temp as $$
begin
    perform _pause_if_copy();
    update _setting set paused_until = clock_timestamp() where paused_until > clock_timestamp();
    if found then
        perform _audit_admin('resume', 'daemon', null, null), _notify_nodes('changed');
    end if;
end
$$;

create or replace view status as
select current_user::text as role, _is_admin(current_user) as administrator, (select reason from _pause) as paused,
       (select count(*) from node where alive) as nodes, clock_timestamp() as now;
