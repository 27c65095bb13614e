-- Resolving job names, and suggesting a similar name if none matches.

create or replace function _compute_edit_distance(source_text text, target_text text) returns integer
language plpgsql immutable set search_path = pgjobd, pg_temp as $$
declare
    source_chars text[] := string_to_array(source_text, null);
    target_chars text[] := string_to_array(target_text, null);
    previous_row integer[] := array(select generate_series(0, cardinality(target_chars)));
    current_row integer[];
begin
    for i in 1 .. cardinality(source_chars) loop
        current_row := array[i];
        for j in 1 .. cardinality(target_chars) loop
            current_row[j + 1] := least(previous_row[j + 1] + 1, current_row[j] + 1,
                previous_row[j] + (source_chars[i] <> target_chars[j])::integer);
        end loop;
        previous_row := current_row;
    end loop;
    return previous_row[cardinality(previous_row)];
end
$$;

-- Returns ' (did you mean "x"?)', or ''. The edit distance is computed only for 20 candidates of similar length,
-- preferring those with the same prefix or suffix, which bounds the cost with thousands of names.
create or replace function _suggest_name(requested_name text, names text[]) returns text language sql immutable
return coalesce((
    select format(' (did you mean "%s"?)', name)
    from (
        select name, _compute_edit_distance(lower(requested_name), lower(name)) as distance
        from (
            select name
            from unnest(names) name, lower(name) n, lower(left(requested_name, 200)) w,
                 greatest(length(w) / 2, 1) half_length
            where abs(length(name) - length(requested_name)) <= 3
            order by left(n, half_length) = left(w, half_length) or right(n, half_length) = right(w, half_length) desc,
                     length(translate(n, w, '')) + length(translate(w, n, ''))
            limit 20
        ) candidates
        offset 0
    ) scored
    where distance <= greatest(case when length(requested_name) > 3 then 2 else 1 end, length(requested_name) / 3)
    order by distance, name
    limit 1
), '');

create or replace function _may_submit(acting_role text, job_row job) returns boolean language sql stable
return _acts_for(acting_role, job_row.owner)
    or (job_row.callers <> '{}' and _is_member_of_any(acting_role, job_row.callers));

-- Resolves `requested_name` for `acting_role`. The format is 'name' or, if several owners use that name, 'owner/name'.
create or replace function _find_job(acting_role text, requested_name text) returns job language plpgsql stable as $$
declare
    matches job[];
    found_job job;
begin
    select * into found_job from job j where j.name = btrim(requested_name) and j.owner = acting_role;
    if found then
        return found_job;
    end if;
    -- A qualified name takes precedence over other owners' unqualified names. Otherwise any owner could hijack it by
    -- naming a job 'owner/name'.
    if strpos(requested_name, '/') > 0 then
        select j.* into found_job
        from (
            select 0, btrim(requested_name), _default_owner(acting_role)
            union all
            select slash_index, substr(w, slash_index + 1), left(w, slash_index - 1)
            from btrim(requested_name) w, generate_series(1, 64) slash_index where substr(w, slash_index, 1) = '/'
        ) candidate (slash_index, name, owner),
        lateral (select * from job j where (j.name, j.owner) = (candidate.name, candidate.owner) offset 0) j
        where _may_submit(acting_role, j::job)
        order by candidate.slash_index limit 1;
        if found then
            return found_job;
        end if;
    end if;
    select array_agg(j) into matches from job j where j.name = btrim(requested_name) and _may_submit(acting_role, j);
    if cardinality(matches) = 1 then
        return matches[1];
    end if;

    select * into found_job from unnest(matches) j where j.owner = _default_owner(acting_role);
    if found then
        return found_job;
    elsif matches is not null then
        raise ambiguous_alias using
            message = format('several owners have a job "%s"', requested_name),
            hint = (select 'Use one of: ' || string_agg(j.owner || '/' || j.name, ', ') from unnest(matches) j);
    end if;
    raise undefined_object using message = format('there is no job "%s"%s', requested_name,
        _suggest_name(requested_name, array(
            select n.name from job j,
                   unnest(array[j.name, case when requested_name ~ '[/.]' then j.owner || '/' || j.name end]) n (name)
            where _may_submit(acting_role, j) and n.name is not null
        )));
end
$$;
