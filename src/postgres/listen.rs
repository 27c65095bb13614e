//! The node's LISTEN connection. The heartbeat runs on the same connection, which detects when it becomes unresponsive.

use std::future::poll_fn;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::{AsyncMessage, Client, Notification};
use tokio_util::task::AbortOnDropHandle;

use super::connect;
use super::connector::NodeConnector;
use super::error::Error;

pub const RELOAD_CHANNEL: &str = "pgjobd_reload";

pub struct Listener {
    pub client: Client,
    driver: AbortOnDropHandle<()>,
}

impl Listener {
    pub async fn open(
        connector: &NodeConnector,
        on_notification: impl Fn(Notification) + Send + 'static,
    ) -> Result<Listener, Error> {
        let (client, mut connection) = connect::open_writable_client(&connector.settings).await?;
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message {
                    on_notification(notification);
                }
            }
        }));
        connector.configure_session(&client, &format!("set synchronous_commit = off; listen {RELOAD_CHANNEL}")).await?;
        let notification_channel: String =
            client.query_one("select notification_channel from _setting", &[]).await?.get(0);
        client.batch_execute(&format!("listen {}", escape_identifier(&notification_channel))).await?;
        Ok(Listener { client, driver })
    }

    /// Waits until the connection has closed. Must not be called again after it has returned.
    pub async fn wait_until_closed(&mut self) {
        let _ = (&mut self.driver).await;
    }
}
