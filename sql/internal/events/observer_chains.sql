-- Detecting a job that triggers itself indefinitely through observed tables, directly or through other jobs.
--
-- A run's chain has one element for each observer event that led to the run. Submits, `after` and caches propagate the
-- chain unchanged, so a job may submit itself any number of times.

-- The longest chain among `cause_run_ids` and the root of the first run's tree; '{}' if there is none.
create or replace function _get_observer_chain(cause_run_ids bigint[]) returns bigint[] language plpgsql stable as $$
begin
    return coalesce((
        select a.observer_chain from _run_lineage a
        where a.run = any (cause_run_ids || array(select l.root from _lane l
            where l.id = (select q.lane from _queue q where q.id = cause_run_ids[1])))
        order by cardinality(a.observer_chain) desc limit 1
    ), '{}');
end
$$;

-- The chain of the current run, or null outside a run.
create or replace function _get_current_observer_chain() returns bigint[] language sql stable
return case when current_setting('pgjobd.run', true) <> '' then _get_observer_chain(array[_get_current_run()]) end;

-- Stores the chain of a new run of `job_row`, and records a job problem if the job occurs 12 times in the chain. An
-- element combines the job id and the text id, so the count restarts when the text changes.
create or replace function _record_observer_chain(run_id bigint, job_row job, relation regclass, chain bigint[])
returns void language plpgsql as $$
declare
    current_text_id bigint := (
        select text_id from _resource where (name, owner) = (coalesce(job_row.resource, job_row.name), job_row.owner)
    );
    element bigint := job_row.id # coalesce(current_text_id, 0);
begin
    chain := chain || element;
    insert into _run_lineage (run, handlers, observer_chain) values (run_id, '{}', chain)
    on conflict (run) do update set observer_chain = excluded.observer_chain;
    if cardinality(array_positions(chain, element)) >= 12 then
        insert into _looping_job (job_id, text_id, relation)
        select job_row.id, current_text_id, relation::text
        where not exists (select from _looping_job where job_id = job_row.id and text_id = current_text_id);
    end if;
end
$$;

-- Clears the job's problem and the chains of its queued runs.
create or replace function _reset_observer_chains(target_job_id bigint) returns void language plpgsql as $$
begin
    delete from _looping_job where job_id = target_job_id;
    if found then
        update _run_lineage set observer_chain = '{}' where run in (select id from _queue where job_id = target_job_id);
        perform _notify_nodes('survey');
    end if;
end
$$;
