-- Raises a NOTICE when a job gets a Quartz expression with weekday numbers, which Spring and crontab read one day later.
-- `src/domain/schedule/weekday_numbers.rs` produces the same text for modules and for `pgjobd next`.

create or replace function _notify_weekday_numbers() returns trigger
language plpgsql set search_path = pgjobd, pg_temp as $$
declare
    weekday_names constant text[] := '{SUN,MON,TUE,WED,THU,FRI,SAT}';
    expression text := substring(upper(new.interval collate "C") from '^[[:space:]]*CRON[[:space:]]*:(.*)$');
    fields text[];
    sunday_first text;
    monday_first text;
    number_pattern text;
begin
    if new.interval is not distinct from old.interval then
        return null;
    end if;
    -- Whitespace inside a list, a range or a step does not separate fields.
    expression := regexp_replace(expression, '[[:space:]]*([,#-]|/(?=[[:space:]]))[[:space:]]*', E'\\1', 'g');
    fields := array_remove(regexp_split_to_array(expression, '[[:space:]]+'), '');
    if (cardinality(fields) in (6, 7) and fields[4] = '?') is not true then
        return null;
    end if;

    sunday_first := fields[6];
    -- Where Monday is 1, a step with no end value continues to 7, which is Sunday.
    monday_first := regexp_replace(fields[6], '(^|,)([0-9]+)/', E'\\1\\2-7/', 'g');
    for weekday_number in 1..7 loop
        -- A number after "/" or "#" is not a weekday.
        number_pattern := format('(^|[,-])0*%s(?![0-9])', weekday_number);
        sunday_first := regexp_replace(sunday_first, number_pattern, E'\\1' || weekday_names[weekday_number], 'g');
        monday_first := regexp_replace(monday_first, number_pattern, E'\\1' || weekday_names[weekday_number % 7 + 1], 'g');
    end loop;
    -- A remaining weekday number is out of range, which `job_status.problem` reports.
    if sunday_first = fields[6] or sunday_first ~ '(^|[,-])[0-9]' then
        return null;
    end if;

    raise notice 'job "%": the day-of-week field "%" means %, as Quartz numbers Sunday 1; write "cron:%" to keep that, or "cron:%" if Monday is 1, as in Spring and crontab',
        new.name, fields[6], sunday_first,
        array_to_string(fields[:5] || sunday_first || fields[7:], ' '),
        array_to_string(fields[:5] || monday_first || fields[7:], ' ');
    return null;
end
$$;

create or replace trigger weekday_numbers after insert or update on job
for each row when (new.interval like '%?%') execute function _notify_weekday_numbers();
