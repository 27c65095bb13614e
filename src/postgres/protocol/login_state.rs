//! [`LoginState`]: the catalog state that determines whether a login succeeds, and how its session starts.
//!
//! PostgreSQL applies that state only at login, so a pooled connection is valid only while the state is unchanged.

/// Returns one row, unless the role has been dropped. Its columns are the fields of [`LoginState`].
pub(super) const LOGIN_STATE_SQL: &str = "
    select row(
               r.oid, r.rolname, r.rolcanlogin, r.rolsuper, r.rolconnlimit, r.rolvaliduntil < pg_catalog.now(),
               d.datallowconn, d.datconnlimit, pg_catalog.has_database_privilege(r.oid, d.oid, 'connect'),
               extract(epoch from pg_catalog.pg_conf_load_time()),
               array(select s.setconfig::text from pg_catalog.pg_db_role_setting s
                     where s.setdatabase in (0, d.oid) and s.setrole in (0, r.oid) order by s.setdatabase, s.setrole)
           )::text,
           not r.rolsuper and (r.rolconnlimit >= 0 or d.datconnlimit >= 0),
           (select p.pronamespace::pg_catalog.regnamespace::text || '.dblink_get_connections' from pg_catalog.pg_proc p
            where p.proname = 'dblink_get_connections' and p.probin like '%dblink' and p.pronargs = 0
              and pg_catalog.has_schema_privilege(p.pronamespace, 'usage')
              and pg_catalog.has_function_privilege(p.oid, 'execute')
            limit 1)
    from pg_catalog.pg_roles r, pg_catalog.pg_database d
    where r.rolname = session_user and d.datname = pg_catalog.current_database()";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LoginState {
    /// The role's and the database's attributes and settings, and the time of the last configuration reload.
    fingerprint: String,
    /// The role or the database has a CONNECTION LIMIT.
    pub has_connection_limit: bool,
    /// The qualified name of `dblink_get_connections`, if dblink is installed and the role may call it.
    pub dblink_function: Option<String>,
}

impl LoginState {
    pub(super) fn from_row(row: Vec<Option<String>>) -> Option<LoginState> {
        let [fingerprint, has_connection_limit, dblink_function] = row.try_into().ok()?;
        Some(LoginState {
            fingerprint: fingerprint?,
            has_connection_limit: has_connection_limit? == "t",
            dblink_function,
        })
    }
}
