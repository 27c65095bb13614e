-- Restarts, removed jobs, upstream results and chains of observer events.

-- The time of the last restart, which leaves `scheduled` unchanged.
alter table _queue add restarted timestamptz;
alter table _history add restarted timestamptz;

-- The lane's first due run that could not be made ready, because another transaction had locked it.
alter table _lane add locked_run bigint;

-- A job that a module change has removed. Until `expires`, its runs wait, and a new job with the same uuid or name
-- inherits its id, runs and idempotency keys. The other columns apply to the attempts that were running.
create table _removed_job (
    id       bigint primary key,
    uuid     uuid not null,
    name     text collate "C" not null,
    owner    text collate "C" not null,
    expires  timestamptz not null,
    slots    integer,
    retries  integer not null,
    on_crash text not null
);
create index _removed_job_uuid on _removed_job (uuid);
create index _removed_job_name on _removed_job (name);

-- True if this content was installed only because no node still had the previous content.
alter table _module add is_fallback boolean not null default false;

-- The scheduled time of the success in `run`, the job whose schedule that time refers to, and whether the time is a
-- tick of that schedule.
alter table _job_dependency add scheduled timestamptz, add schedule_id bigint, add is_tick boolean not null default false;

update _job_dependency a
set (scheduled, schedule_id, is_tick) = (
    select h.scheduled, h.job_id, h.trigger = 'schedule' from _history h where h.id = a.run
)
where exists (select from _history h where h.id = a.run and h.vars is null);

-- The results that `upstream` returns in a run and its children, with the columns of `_job_dependency` as of the run's
-- start.
create table _upstream_result (
    run         bigint,
    upstream    text collate "C",
    result      jsonb,
    scheduled   timestamptz,
    schedule_id bigint,
    is_tick     boolean not null,
    primary key (run, upstream)
);

-- Successes not yet recorded in `_job_dependency`, because another transaction had locked the job's row in
-- `_dependency_state`.
create table _pending_success (job_id bigint, run bigint, primary key (job_id, run));

-- An element for each observer event between a user's write and this run or change. See `_record_observer_chain`.
alter table _run_lineage add observer_chain bigint[] not null default '{}';
alter table _event add observer_chain bigint[];

-- Jobs that have triggered themselves too often with this text. Writers only append, so a job may have several rows.
create table _looping_job (job_id bigint not null, text_id bigint, relation text not null);
create index _looping_job_id on _looping_job (job_id);
alter table _looping_job replica identity full;
