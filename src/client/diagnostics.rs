//! The diagnostic queries of `pgjobd doctor`. Only the administrator-only queries require the schema.

use std::future::poll_fn;
use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};
use serde::Deserialize;
use tokio_postgres::AsyncMessage;
use tokio_util::task::AbortOnDropHandle;

use super::error::{Error, Result};
use super::handle::Client;
use crate::postgres::connect;

#[derive(Debug, Deserialize)]
pub struct ServerInfo {
    pub version: String,
    pub version_number: i32,
    /// The role that owns pgjobd's tables, or `None` if the schema is not installed.
    pub daemon_role: Option<String>,
    /// Whether the role may use the schema or, if there is none, create it.
    pub has_access: bool,
    pub free_connections: i64,
    /// The used fraction of the notification queue, from 0 to 1.
    pub notification_queue: f64,
    /// The pid and the age in minutes of the oldest transaction that holds back VACUUM, among those visible to the
    /// role.
    pub oldest_transaction: Option<[i64; 2]>,
}

const SERVER_INFO_QUERY: &str = "(
    select s from (
        select split_part(current_setting('server_version'), ' ', 1) as version,
               current_setting('server_version_num')::integer as version_number,
               pg_get_userbyid(c.relowner) as daemon_role,
               coalesce(has_schema_privilege(n.oid, case when c.oid is null then 'create' else 'usage' end),
                        has_database_privilege(current_database(), 'create')) as has_access,
               current_setting('max_connections')::integer - current_setting('superuser_reserved_connections')::integer
                   - (select sum(numbackends) from pg_stat_database) as free_connections,
               pg_notification_queue_usage() as notification_queue,
               (select array[pid, extract(epoch from now() - xact_start)::bigint / 60] from pg_stat_activity
                where datname = current_database() and backend_type = 'client backend' and xact_start is not null
                  and coalesce(backend_xmin, backend_xid) is not null
                order by xact_start limit 1) as oldest_transaction
        from (select) one
        left join pg_namespace n on n.nspname = 'pgjobd'
        left join pg_class c on (c.relnamespace, c.relname) = (n.oid, '_schema')
    ) s
)";

/// The names of pgjobd's private tables start with an underscore.
const FOREIGN_OBJECTS_QUERY: &str = "array(
    select relname::text from pg_class
    where relnamespace = 'pgjobd'::regnamespace and relkind in ('r', 'p', 'v', 'm', 'f')
      and not starts_with(relname, '_') and relname not in ('job', 'textresource')
    union
    select proname::text from pg_proc where pronamespace = 'pgjobd'::regnamespace
    except select name from pgjobd._definition
    order by 1
)";

impl Client {
    pub async fn get_server_info(&self) -> Result<ServerInfo> {
        self.query_value(SERVER_INFO_QUERY, &[]).await
    }

    /// The tables, views and routines in the schema pgjobd that pgjobd did not create. Administrators only.
    pub async fn list_foreign_objects(&self) -> Result<Vec<String>> {
        self.query_value(FOREIGN_OBJECTS_QUERY, &[]).await
    }

    pub async fn is_schema_owner(&self) -> Result<bool> {
        self.query_value("pgjobd._is_member(current_user, (select pg_get_userbyid(relowner) from pg_class where oid = 'pgjobd._schema'::regclass))", &[]).await
    }

    /// Returns the problem with the `--on-failure` job, if any. Administrators only.
    pub async fn get_default_handler_problem(&self) -> Result<Option<String>> {
        self.query_value("(select problem from pgjobd._default_handler_problem)", &[]).await
    }

    /// Returns a lower bound on the database clock's offset from this host's clock. Positive means that the database is
    /// ahead.
    pub async fn measure_clock_offset(&self) -> Result<TimeDelta> {
        let sent_at = Utc::now();
        let database_time: DateTime<Utc> = self.query_value("clock_timestamp()", &[]).await?;
        Ok(database_time - database_time.min(Utc::now()).max(sent_at))
    }

    /// Returns the latency of a notification between two connections, or `None` if it does not arrive within `timeout`.
    pub async fn measure_notification_latency(&self, timeout: Duration) -> Result<Option<Duration>> {
        let (listener, mut connection) = connect::open_user_client(&self.0.settings).await?;
        let receiver_task = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(_) = message {
                    return true;
                }
            }
            false
        }));
        let channel = format!("pgjobd_doctor_{}", fastrand::u64(..));
        listener.batch_execute(&format!("listen {channel}")).await.map_err(Error::from)?;
        let sent_at = Instant::now();
        self.acquire_connection().await?.execute("select pg_notify($1, '')", &[&channel]).await?;
        Ok(matches!(tokio::time::timeout(timeout, receiver_task).await, Ok(Ok(true))).then(|| sent_at.elapsed()))
    }
}
