-- Input: statements that each take one exclusive lock. The caller's statement_timeout bounds the whole block.
--
-- A session that has locked one of the relations may be waiting for another that this block has locked already. So only
-- the first statement waits long. If a later one times out, all locks are released and that statement goes first.
do $$
declare
    statements text[] := array(select jsonb_array_elements_text(current_setting('pgjobd.migrator_input')::jsonb));
    statement text;
begin
    loop
        begin
            foreach statement in array statements loop
                perform set_config('lock_timeout', case statement when statements[1] then '0' else '30ms' end, true);
                execute statement;
            end loop;
            return;
        exception when lock_not_available then
            statements := statement || array_remove(statements, statement);
        end;
    end loop;
end
$$
