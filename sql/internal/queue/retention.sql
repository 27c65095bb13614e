-- Retention: deleting expired rows in small batches that block no other work.

-- The maximum retention settings among the nodes. A stopped node counts for one hour, so that a restart does not
-- shorten the retention.
create or replace view _retention as
select max(retention) as runs, max(audit_retention) as audit from _node
where heartbeat > (select max(heartbeat) from _node where retention is not null) - interval '1 hour';

-- A null argument keeps the node's setting, or else inherits that of earlier nodes.
create or replace function _set_node_retention(node_id integer, new_retention interval, new_audit_retention interval)
returns void language sql volatile
begin atomic
    update _node
    set retention = coalesce(new_retention, retention, (select runs from _retention), interval '30 days'),
        audit_retention = coalesce(new_audit_retention, audit_retention, (select audit from _retention),
            interval '400 days')
    where id = node_id;
end;

-- Scans up to 1,000 runs after `after_id`, and deletes the trees among them that completed before the retention cutoff.
-- Returns the `after_id` for the next call, or null if all scanned runs were created after the cutoff.
create or replace function _expire_runs(after_id bigint) returns bigint language plpgsql as $$
declare
    cutoff timestamptz := clock_timestamp() - (select runs from _retention);
    page record;
begin
    select max(id) as last_id, bool_or(created < cutoff) as has_old_run,
           array_agg(id) filter (where parent is null and completed < cutoff) as expired_ids,
           array_agg(distinct job_id) as job_ids
    into page
    from (select id, job_id, parent, created, completed from _history where id > after_id order by id limit 1000) h;

    perform _delete_runs(array(
        select id from _history
        where id = any (page.expired_ids) and completed < cutoff and id <> all (array(
            select coalesce((select r.id from _get_last_run(j.id, j.name) r), (select last_run from _lane where id = j.id), 0)
            from job j where j.id = any (page.job_ids)
        ))
          and (refresh is distinct from 'updated' or not _is_output_referenced(id))
          and id <> all (array(select run from _job_dependency where run = any (page.expired_ids)))
        for update skip locked
    ));
    return case when page.has_old_run then page.last_id end;
end
$$;

-- Deletes expired audit rows, and rows that only deleted runs or stopped nodes referred to.
create or replace function _expire_unreferenced_rows() returns void language plpgsql
set enable_seqscan = on set plan_cache_mode = force_custom_plan as $$
declare
    max_retention _retention := (select r from _retention r);
    cutoff timestamptz := clock_timestamp() - greatest(max_retention.runs, interval '2 days');
begin
    delete from _audit where id = any (array(
        select id from (select id, at from _audit order by id limit 50000) a
        where at < clock_timestamp() - max_retention.audit
    ));
    delete from _disabled_job where expires < now();
    delete from _looping_job x where not exists (select from _job j where j.id = x.job_id and j.text_id = x.text_id);
    delete from _module_file f using _node n where n.id = f.node and n.stopped < cutoff;
    -- Updating `used` on referenced texts avoids scanning the runs again until those texts can next expire.
    if exists (select from _text where used < cutoff) then
        update _text set used = now()
        where used < cutoff
          and id in (select text_id from _resource union select text_id from _queue union select text_id from _history
                     union select text_id from _pinned_script);
        delete from _text where used < cutoff;
        delete from _syntax_error e where not exists (select from _text t where t.id = e.text_id);
    end if;
    if exists (select from _node where stopped < cutoff) then
        update _node set stopped = now() where stopped < cutoff and id in (select node from _history);
        delete from _node where stopped < cutoff;
    end if;
end
$$;
