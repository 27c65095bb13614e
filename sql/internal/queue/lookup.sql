-- Mapping a creation time to a run id, for `run_scope`.

-- Binary search for the lowest id from which all finished runs were created at or after `min_created`.
create or replace function _find_first_run_at(min_created timestamptz) returns bigint language plpgsql stable as $$
declare
    low bigint := 0;
    high bigint := coalesce((select max(id) from _history), 0) + 1;
    middle bigint;
begin
    while low < high loop
        middle := (low + high) / 2;
        if (select created from _history where id >= middle order by id limit 1) < min_created then
            low := middle + 1;
        else
            high := middle;
        end if;
    end loop;
    return low;
end
$$;
