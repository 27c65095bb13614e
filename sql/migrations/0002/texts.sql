-- The language of scripts, and the results of their syntax checks.

-- Null stands for the default, which depends on `method` and `value`. See `_get_text_type`.
alter table textresource
    add language text,
    add constraint "language must be javascript or typescript" check (language in ('javascript', 'typescript')),
    add constraint "language must be null unless type is script" check (language is null or type = 'script');

-- `imports` has the names of the text resources that the script imports statically. It is null until a node has checked
-- the script's syntax. One-off texts are not checked.
alter table _text add is_typescript boolean not null default false, add imports text[];
create index _text_unchecked on _text (id) where imports is null and type = 'script' and name <> '';
create index _text_imports on _text using gin (imports) with (fastupdate = off) where imports <> '{}';

-- A table of its own, so that `job_status` can tell at once that no text has an error.
create table _syntax_error (text_id bigint primary key, message text not null);
