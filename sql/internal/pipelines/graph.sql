-- The dependency graph of `after` and `sources`. The graph is read directly from `job`, so it is never stale.

-- The shortest cycle through `job_row`, formatted as 'a -> b -> a'. The job must be on a cycle.
create or replace function _describe_cycle(job_row job, include_after boolean) returns text
language plpgsql stable set search_path = pgjobd, pg_temp as $$
declare
    paths jsonb := jsonb_build_object(job_row.name, job_row.name);
    visited text[] := '{}';
begin
    loop
        select jsonb_object_agg(name, path), visited || array_agg(name) into paths, visited
        from (
            select e.name, min(p.value || ' -> ' || e.name) as path
            from jsonb_each_text(paths) p
            join job u on (u.name, u.owner) = (p.key, job_row.owner),
            unnest(u.sources || case when include_after then u.after end) e (name)
            where e.name <> all (visited)
            group by e.name
        ) reached;
        exit when paths is null or paths ? job_row.name;
    end loop;
    return paths ->> job_row.name;
end
$$;

-- The caller's jobs that are on a cycle or on a path between two cycles. Applies Kahn's algorithm in both directions
-- and returns the remaining jobs, in time linear in the graph's size.
create or replace function _find_cyclic_jobs() returns bigint[]
language plpgsql stable set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    job_ids bigint[] := array(select id from job where after <> '{}' or sources <> '{}' order by id);
    is_removed boolean[] := array_fill(false, array[cardinality(job_ids)]);
    -- The endpoints of each edge, as indexes into `job_ids`.
    edge_sources integer[];
    edge_targets integer[];
    in_degree integer[];
    -- For each job, a linked list of its outgoing edges.
    first_edge integer[];
    next_edge integer[];
    stack integer[];
    stack_size integer;
    edge_index integer;
begin
    select array_agg(width_bucket(u.id, job_ids)), array_agg(width_bucket(d.id, job_ids))
    into edge_sources, edge_targets
    from job d, unnest(d.sources || d.after) e (name),
         lateral (select * from job u where (u.name, u.owner) = (e.name, d.owner) offset 0) u
    where d.id = any (job_ids) and (u.after <> '{}' or u.sources <> '{}');
    if edge_sources is null then
        return '{}';
    end if;
    for direction in 1 .. 2 loop
        in_degree := array_fill(0, array[cardinality(job_ids)]);
        first_edge := in_degree;
        next_edge := array_fill(0, array[cardinality(edge_sources)]);
        for e in 1 .. cardinality(edge_sources) loop
            continue when is_removed[edge_sources[e]] or is_removed[edge_targets[e]];
            in_degree[edge_targets[e]] := in_degree[edge_targets[e]] + 1;
            next_edge[e] := first_edge[edge_sources[e]];
            first_edge[edge_sources[e]] := e;
        end loop;
        stack := array_positions(in_degree, 0);
        stack_size := cardinality(stack);
        while stack_size > 0 loop
            is_removed[stack[stack_size]] := true;
            edge_index := first_edge[stack[stack_size]];
            stack_size := stack_size - 1;
            while edge_index > 0 loop
                in_degree[edge_targets[edge_index]] := in_degree[edge_targets[edge_index]] - 1;
                if in_degree[edge_targets[edge_index]] = 0 then
                    stack_size := stack_size + 1;
                    stack[stack_size] := edge_targets[edge_index];
                end if;
                edge_index := next_edge[edge_index];
            end loop;
        end loop;
        select edge_targets, edge_sources into edge_sources, edge_targets;
    end loop;
    return array(select job_ids[job_index] from unnest(array_positions(is_removed, false)) job_index);
end
$$;

-- Validates a job's own edges, and returns the problem or null. Runs as the caller, so a tenant sees only its own
-- jobs.
create or replace function _get_graph_problem(job_id bigint, include_after boolean, may_be_cyclic boolean default true)
returns text language plpgsql stable set search_path = pgjobd, pg_temp set enable_seqscan = off set jit = off as $$
declare
    job_row job;
    upstream_names text[];
    upstream_job record;
begin
    select * into job_row from job where id = job_id;
    upstream_names := job_row.sources || case when include_after then job_row.after end;
    if not job_row.dataset and job_row.sources <> '{}' then
        return 'it has sources but is not a dataset: set dataset = true, or use after';
    elsif job_row.dataset and job_row.type = 'sql' and job_row.database <> current_database() then
        return 'a SQL dataset must run in the daemon''s own database: read the other one with a script';
    end if;
    for upstream_job in
        select n.name, (select u.dataset from job u where (u.name, u.owner) = (n.name, job_row.owner)) as dataset
        from unnest(upstream_names) n (name)
    loop
        if upstream_job.dataset is null then
            return format('it depends on a job that does not exist: %s -> %s%s', job_row.name, upstream_job.name,
                          _suggest_name(upstream_job.name,
                              array(select u.name from job u where u.owner = job_row.owner and u.id <> job_row.id)));
        elsif not upstream_job.dataset and upstream_job.name = any (job_row.sources) then
            return format('one of its sources is not a dataset: %s -> %s; set dataset = true there, or use after',
                job_row.name, upstream_job.name);
        end if;
    end loop;
    if not may_be_cyclic then
        return null;
    elsif exists (
        with recursive ancestors (name) as (
            select unnest(upstream_names)
            union
            select unnest((select u.sources || case when include_after then u.after end
                           from job u where (u.name, u.owner) = (ancestors.name, job_row.owner)))
            from ancestors
        )
        select from ancestors where name = job_row.name
    ) then
        return 'it depends on itself: ' || _describe_cycle(job_row, include_after);
    end if;
    return null;
end
$$;

-- Trims each name, and removes empty names and duplicates.
create or replace function _normalize_names(names text[]) returns text[] language sql immutable
return case when coalesce(names, '{}') = '{}' then '{}' else array(
    select btrim(name) from unnest(names) with ordinality n (name, position)
    where btrim(name) <> '' group by 1 order by min(position)
) end;
