//! Notifies event streams when their subscription may have changed. All streams share one `LISTEN` connection, which is
//! open only while a stream exists.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::postgres::Error;
use crate::postgres::listen::Listener;
use crate::postgres::pool::internal::NodeConnector;

const CHANNEL: &str = "pgjobd_data";
/// The interval between liveness checks of the connection, and the timeout of each check.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SubscriptionListener {
    senders: Mutex<HashMap<i64, watch::Sender<()>>>,
    receiver_added: Notify,
}

impl SubscriptionListener {
    pub fn watch_subscription(&self, subscription_id: i64) -> watch::Receiver<()> {
        self.receiver_added.notify_one();
        self.lock_senders().entry(subscription_id).or_default().subscribe()
    }

    pub async fn listen_forever(self: Arc<Self>, server: &NodeConnector) -> ! {
        loop {
            while !self.has_receivers() {
                self.receiver_added.notified().await;
            }
            if let Err(error) = self.listen(server).await {
                tracing::debug!("cannot listen for subscription changes: {error}");
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn listen(self: &Arc<Self>, server: &NodeConnector) -> Result<(), Error> {
        let this = self.clone();
        let mut listener = Listener::open(server, move |notification| {
            if let Some(sender) = this.lock_senders().get(&notification.payload().parse().unwrap_or(0)) {
                sender.send_replace(());
            }
        })
        .await?;
        listener.client.batch_execute(&format!("unlisten *; listen {CHANNEL}")).await?;
        // Wake every stream, because notifications sent before `LISTEN` took effect were missed.
        self.lock_senders().values().for_each(|sender| sender.send_replace(()));
        while timeout(KEEPALIVE_INTERVAL, listener.wait_until_closed()).await.is_err() && self.has_receivers() {
            let result = timeout(KEEPALIVE_INTERVAL, listener.client.batch_execute("")).await;
            result.map_err(|_| {
                Error::ConnectionLost(format!("keepalive query timed out after {KEEPALIVE_INTERVAL:?}"))
            })??;
        }
        Ok(())
    }

    fn has_receivers(&self) -> bool {
        let mut senders = self.lock_senders();
        senders.retain(|_, sender| !sender.is_closed());
        !senders.is_empty()
    }

    fn lock_senders(&self) -> MutexGuard<'_, HashMap<i64, watch::Sender<()>>> {
        self.senders.lock().expect("the senders mutex is never poisoned")
    }
}
