-- Input: [[name, header]], where a header is a routine's CREATE OR REPLACE up to LANGUAGE.
-- Output: the oid that each header gets. PostgreSQL keeps the oid of a routine that it can replace in place, so every
-- header is tried with an empty body and rolled back.
do $$
declare
    routine jsonb;
    oids oid[] := '{}';
begin
    for routine in select jsonb_array_elements(current_setting('pgjobd.migrator_input')::jsonb) loop
        begin
            set local check_function_bodies = off;
            execute (routine ->> 1) || $body$language plpgsql as 'probe'$body$;
            oids := oids || array(
                select oid from pg_proc
                where proname = (routine ->> 0)::name and pronamespace = 'pgjobd'::regnamespace and prosrc = 'probe'
            );
            raise invalid_function_definition;
        exception when invalid_function_definition or wrong_object_type or undefined_object or undefined_function then
            null;
        end;
    end loop;
    perform set_config('pgjobd.migrator_output', oids::text, true);
end
$$
