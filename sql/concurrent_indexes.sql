-- Indexes on tables that may be large. An upgrade builds the missing ones with CREATE INDEX CONCURRENTLY after it has
-- committed, so no query may need one for a correct result. To change an index, give it a new name here and drop the
-- old one in a migration.

-- Finds a renamed role's runs.
create index _history_run_as on _history (run_as) where run_as <> owner;
