-- Input: [routine oids, view oids]. The objects may depend on each other in any order, so each pass drops those that
-- have no dependents left.
do $$
declare
    input jsonb := current_setting('pgjobd.migrator_input');
    remaining text[] := array(
        select 'drop routine ' || id::oid::regprocedure from jsonb_array_elements_text(input -> 0) id
        union all
        select 'drop view ' || id::oid::regclass from jsonb_array_elements_text(input -> 1) id
    );
    count_before integer;
    statement text;
begin
    while remaining <> '{}' loop
        count_before := cardinality(remaining);
        foreach statement in array remaining loop
            begin
                execute statement;
                remaining := array_remove(remaining, statement);
            exception when dependent_objects_still_exist then
                null;
            end;
        end loop;
        if cardinality(remaining) = count_before then
            -- Raises the error that names the dependents.
            execute remaining[1];
        end if;
    end loop;
end
$$
