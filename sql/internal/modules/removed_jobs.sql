-- Jobs that a module change has removed. For 15 minutes such a job's id is reserved, which preserves its runs and
-- idempotency keys across a rollback or a temporarily missing file.

create or replace function _remember_removed_jobs(removed_jobs job[]) returns void language sql volatile
begin atomic
    insert into _removed_job (id, uuid, name, owner, expires, slots, retries, on_crash)
    select j.id, j.uuid, j.name, j.owner, clock_timestamp() + interval '15 minutes', _get_concurrency_limit(j.concurrency, j.interval),
           j.retries, j.on_crash
    from unnest(removed_jobs) j;
end;

-- Fires after the trigger `defaults`, which has normalized the name and the owner. `_handle_job_statement` deletes the
-- matching row of `_removed_job`.
create or replace function _restore_job_id() returns trigger
language plpgsql security definer set search_path = pgjobd, pg_temp as $$
begin
    if exists (select from _removed_job) then
        new.id := coalesce((
            select r.id from _removed_job r
            where (r.uuid = new.uuid or r.name = new.name) and r.owner = new.owner
              and not exists (select from job j where j.id = r.id)
            order by r.uuid = new.uuid desc, r.expires desc limit 1 for update
        ), new.id);
    end if;
    return new;
end
$$;

create or replace trigger restore_id before insert on job
for each row execute function _restore_job_id();

-- Cancels the runs of removed jobs that were not restored before `expires`.
create or replace function _expire_removed_jobs() returns void language plpgsql as $$
declare
    expired_ids bigint[] := array(
        select id from _removed_job where expires <= clock_timestamp() for update skip locked
    );
begin
    if expired_ids <> '{}' then
        delete from _removed_job where id = any (expired_ids);
        set local enable_seqscan = on;
        perform _cancel_runs_of_deleted_jobs(expired_ids), _notify_nodes('changed');
    end if;
end
$$;
