-- Private views behind the public pipeline views. A role sees the caches of its own jobs and those that it subscribes
-- to.

create or replace view _visible_subscription as
select * from _subscription
where expires > statement_timestamp()
  and (exists (select from _filter_by_owner(role)) or exists (select from _filter_by_owner(owner)));

-- Only a failed source's name is shown, because its error message may reveal rows that the subscriber must not read.
create or replace view _cache_state as
select c.id, c.job_id, c.owner, c.vars, c.output, c.row_count, c.updated, c.changed, c.error, coalesce(
    (select coalesce(_get_wait_reason(q.id), 'its update to start') from _queue q
     where q.id = any (array[c.running_run, c.waiting_run]) and q.node is null order by q.id limit 1),
    (select 'the first rows of '
            || string_agg(format('"%s"%s', w.name, case when s.error is not null then ', which has failed' end), ', ' order by w.name)
     from _cache_dependency w, lateral (select * from _cache s where s.id = w.source offset 0) s
     where w.cache = c.id and s.output is null),
    case
        when c.inconsistent_upstream_ids is not null then 'a branch upstream that is behind the others, or has failed'
        when c.is_dirty and c.output is null then 'a node to queue its update'
        when c.output is null and c.error is null
            and not exists (select from _queue q where q.id = any (array[c.running_run, c.waiting_run]))
            then 'a tick or a submit, since its first update was canceled'
    end,
    (with recursive ancestors (name, id) as (
         select w.name, w.source from _cache_dependency w where w.cache = c.id
         union
         select w.name, w.source
         from ancestors a, lateral (select * from _cache_dependency w where w.cache = a.id offset 0) w
     )
     select 'fresh rows of ' || string_agg(format('"%s"', a.name), ', ' order by a.name) || ', whose last update failed'
     from ancestors a where (select s.error is not null from _cache s where s.id = a.id))
) as waiting_for
from _cache c;
