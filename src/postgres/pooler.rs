//! Support for connection poolers. Detects transaction mode, in which a connection does not keep its backend process as
//! LISTEN, prepared statements and a job's session require.

use tokio_postgres::{Client, SimpleQueryMessage};
use tokio_util::task::AbortOnDropHandle;

use super::config::settings::Settings;
use super::connect;
use super::error::Error;

/// Returns the pid of the backend that runs a query on `client`, after the statements in `prefix_sql`.
async fn query_backend_pid(client: &Client, prefix_sql: &str) -> Result<Option<String>, Error> {
    let messages = client.simple_query(&format!("{prefix_sql} select pg_catalog.pg_backend_pid()")).await?;
    Ok(messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
        _ => None,
    }))
}

/// Rewrites pgjobd's own COMMIT and ROLLBACK to begin the next transaction, for `Settings::with_pinned_backend`.
///
/// A pooler keeps a client on one backend while a transaction is open, and closes that backend if the client
/// disconnects meanwhile. So the client's session state is neither lost nor passed to another client.
pub(super) fn chain_transaction(sql: &str) -> &str {
    match sql {
        "commit" => "commit and chain",
        "rollback" => "rollback and chain",
        other => other,
    }
}

/// Fails if connections go through a pooler in transaction mode, which is detected when two clients get the same
/// backend, or when a client's backend changes.
pub async fn reject_transaction_pooler(settings: &Settings) -> Result<(), Error> {
    let open_client = || async {
        let (client, connection) = connect::open_user_client(settings).await?;
        Ok::<_, Error>((client, AbortOnDropHandle::new(tokio::spawn(connection))))
    };
    let (first_client, second_client) = (open_client().await?, open_client().await?);
    let first_pid = query_backend_pid(&first_client.0, "").await?;
    let second_pid = query_backend_pid(&second_client.0, "").await?;
    let is_transaction_mode = second_pid == first_pid
        || query_backend_pid(&second_client.0, "begin;").await? != second_pid
        || query_backend_pid(&first_client.0, "").await? != first_pid;
    second_client.0.batch_execute("rollback").await?;
    for (client, driver) in [first_client, second_client] {
        drop(client);
        let _ = driver.await;
    }
    if is_transaction_mode {
        return Err(Error::Refused(
            "the connection goes through a pooler in transaction mode, such as PgBouncer, which breaks LISTEN and \
             jobs' sessions; connect to PostgreSQL directly, or through a pool in session mode"
                .into(),
        ));
    }
    Ok(())
}
