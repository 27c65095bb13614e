//! The SQL that returns a job connection to its initial state, and detects state that it cannot remove.

use postgres_protocol::escape::escape_literal;

/// The `classid` of the advisory lock that marks a job connection as a node's: "pgjo" in ASCII.
const NODE_LOCK_CLASS_ID: i32 = 1_885_825_647;

/// The equivalent of DISCARD ALL, in a form that may run inside a transaction. [`ResetSelectList`] completes the reset.
///
/// Plans are discarded because those of PL/pgSQL functions contain literals such as `'today'`, constant-folded under an
/// earlier run's settings and time.
pub(super) const RESET_STATEMENTS: [&str; 8] = [
    "close all",
    "set session authorization default",
    "reset all",
    "deallocate all",
    "unlisten *",
    "discard plans",
    "discard temp",
    "discard sequences",
];

/// The select list that ends a reset.
#[derive(Default)]
pub(super) struct ResetSelectList {
    /// Expressions that are evaluated for their side effects.
    pub side_effects: String,
    /// A boolean expression: whether the connection has state that a reset cannot remove.
    pub has_residual_state: String,
}

impl ResetSelectList {
    /// `dblink_function` is the qualified name of `dblink_get_connections`, if the role may call it.
    pub fn new(
        search_path: &str,
        application_name: &str,
        row_security: bool,
        check_interval_millis: u32,
        dblink_function: Option<&str>,
    ) -> ResetSelectList {
        let [search_path, name] = [search_path, application_name].map(escape_literal);
        // The advisory lock identifies the node if the job changes `application_name`. `gen_random_uuid` does not
        // depend on the seed that an earlier run may have set.
        let side_effects = format!(
            "pg_catalog.pg_advisory_unlock_all(), pg_catalog.set_config('search_path', {search_path}, false),
             pg_catalog.set_config('application_name', {name}, false),
             pg_catalog.set_config('row_security', '{row_security}', false),
             pg_catalog.set_config('client_connection_check_interval', '{check_interval_millis}', false),
             pg_catalog.set_config('idle_session_timeout', '0', false),
             pg_catalog.setseed(pg_catalog.uuid_hash_extended(pg_catalog.gen_random_uuid(), 0) / 9.3e18::float8),
             pg_catalog.pg_try_advisory_lock_shared({NODE_LOCK_CLASS_ID}, pg_catalog.hashtext({name}))"
        );
        let has_residual_state = dblink_function.map_or("false".into(), |function| format!("{function}() is not null"));
        ResetSelectList { side_effects, has_residual_state }
    }
}

/// Returns a condition on `pg_stat_activity` that matches a node's connections. `name_placeholder` is the query
/// parameter, such as `$1`, that has the node's `application_name`.
pub fn build_node_connection_filter(name_placeholder: &str) -> String {
    format!(
        "(application_name = {name_placeholder} or pid in (
             select l.pid from pg_catalog.pg_locks l
             where l.locktype = 'advisory' and l.objsubid = 2 and l.classid = {NODE_LOCK_CLASS_ID}::oid
               and l.objid = pg_catalog.hashtext({name_placeholder})::oid))"
    )
}
