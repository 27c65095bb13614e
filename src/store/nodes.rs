//! The queries for heartbeats, takeovers and role changes.

use std::time::Duration;

use tokio_postgres::{Client, Statement};

use super::migrate::{INSTALLED_SCHEMA_QUERY, InstalledSchema};
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;
use crate::postgres::protocol::{JobConnection, build_node_connection_filter};

/// The values that a heartbeat stores in the node's row.
pub struct Registration<'a> {
    pub name: &'a str,
    pub worker_count: usize,
    pub lease_duration: Duration,
    pub schema_version: i32,
    pub sql_digest: &'a [u8],
}

pub async fn prepare_heartbeat(client: &Client) -> Result<Statement, Error> {
    let sql = format!(
        "select _renew_lease($1, $2, $3, make_interval(secs => $4), $5, $6, $7), s.* from ({INSTALLED_SCHEMA_QUERY}) s"
    );
    Ok(client.prepare(&sql).await?)
}

/// Returns the node's id and the installed schema.
pub async fn renew_lease(
    client: &Client,
    statement: &Statement,
    registration: &Registration<'_>,
    is_new_lease: bool,
) -> Result<(i32, InstalledSchema), Error> {
    let Registration { name, worker_count, lease_duration, schema_version, sql_digest } = registration;
    let (version, worker_count, lease_seconds) =
        (env!("CARGO_PKG_VERSION"), *worker_count as i32, lease_duration.as_secs_f64());
    let row = client
        .query_one(
            statement,
            &[name, &version, &worker_count, &lease_seconds, &is_new_lease, schema_version, sql_digest],
        )
        .await?;
    Ok((row.get(0), InstalledSchema::from_row(&row)))
}

pub async fn is_any_table_locked(client: &Client) -> Result<bool, Error> {
    Ok(client.query_typed_one("select _is_any_table_locked()", &[]).await?.get(0))
}

/// Pauses the database if it is a restored or template copy, and returns whether it did.
pub async fn pause_if_copy(db: &InternalPool) -> Result<bool, Error> {
    Ok(db.query_one("select _pause_if_copy()", &[]).await?.get(0))
}

/// Reconciles each changed role in its own transaction, so that a lock on one role's rows delays no other role.
pub async fn reconcile_roles(db: &InternalPool) -> Result<(), Error> {
    let mut reconcile_result = Ok(());
    for name in db.query_one("select _register_roles()", &[]).await?.get::<_, Vec<String>>(0) {
        reconcile_result =
            reconcile_result.and(db.query_with_long_timeout("select _reconcile_role($1)", &[&name]).await.map(drop));
    }
    reconcile_result
}

/// Stores the limits that SQL functions and triggers enforce.
pub async fn publish_limits(db: &InternalPool, max_text_bytes: u64, max_params_bytes: u64) -> Result<(), Error> {
    let sql = "update _setting set max_text = $1, max_params = $2 where single and (max_text, max_params) <> ($1, $2)";
    db.query(sql, &[&(max_text_bytes as i64), &(max_params_bytes as i64)]).await.map(drop)
}

/// Returns the id and name of each node, other than `own_node_id`, whose lease has expired.
pub async fn list_expired_nodes(db: &InternalPool, own_node_id: i32) -> Result<Vec<(i32, String)>, Error> {
    let sql = "select id, name from _node where stopped is null and heartbeat + lease < clock_timestamp() and id <> $1";
    Ok(db.query(sql, &[&own_node_id]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
}

/// Returns the role and database of the node's connections, which have `application_name`. Returns none if the node's
/// row was copied from another database, which the node may still be serving.
pub async fn list_node_logins(
    db: &InternalPool,
    node_id: i32,
    application_name: &str,
) -> Result<Vec<(String, String)>, Error> {
    let sql = format!(
        "select distinct on (usename) usename::text, datname::text from pg_stat_activity
         where {} and usename is not null and datname is not null
           and exists (select from _node where id = $2 and database = current_database())",
        build_node_connection_filter("$1")
    );
    Ok(db.query(&sql, &[&application_name, &node_id]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
}

/// Terminates the connections with `application_name` that have the role of `session`, since a role may terminate only
/// its own.
pub async fn terminate_connections(session: &mut JobConnection, application_name: &str) -> Result<(), Error> {
    let sql = format!(
        "select pg_catalog.count(pg_catalog.pg_terminate_backend(pid)) from pg_catalog.pg_stat_activity
         where {} and usename = session_user",
        build_node_connection_filter("$1")
    );
    session.query_last_row(&sql, &[Some(application_name)]).await.map(drop)
}

/// Deregisters the node and releases its runs. Returns their number, or `None` if the node has renewed its lease or
/// another node deregistered it first.
pub async fn deregister_node(db: &InternalPool, node_id: i32, is_graceful: bool) -> Result<Option<i32>, Error> {
    Ok(db.query_with_long_timeout("select _deregister_node($1, $2)", &[&node_id, &is_graceful]).await?[0].get(0))
}
