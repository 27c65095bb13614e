//! The loop that runs a periodic task while the node holds a lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::error_log::ThrottledErrorLog;
use super::handle::Node;
use super::wakeups::Wakeups;
use crate::domain::time::Lease;
use crate::postgres::Error;

/// The default interval at which a loop polls the database, whether or not a notification has arrived.
pub const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The body of a loop that [`run_periodically`] drives.
pub trait PeriodicTask: Send + 'static {
    /// A verb phrase that follows "cannot" in the task's error messages.
    const OPERATION: &str;

    /// Returns the signal that ends the delay between two iterations early, if the task has one.
    fn get_wakeup(_: &Wakeups) -> Option<&Notify> {
        None
    }

    /// Executes one iteration, and returns the delay before the next.
    fn run_once(&mut self, node: &Node, lease: &Lease) -> impl Future<Output = Result<Duration, Error>> + Send;
}

/// Runs `task` whenever `node` holds a lease and either the task's wakeup fires or its delay has elapsed.
pub async fn run_periodically<T: PeriodicTask>(node: Arc<Node>, mut task: T) {
    let mut error_log = ThrottledErrorLog::new(T::OPERATION);
    loop {
        let lease = node.wait_for_lease().await;
        let delay = match task.run_once(&node, &lease).await {
            Ok(delay) => delay,
            Err(error) => {
                error_log.log_error(&error);
                sleep(POLL_INTERVAL / 10).await;
                POLL_INTERVAL
            }
        };
        match T::get_wakeup(&node.wakeups) {
            _ if delay.is_zero() => tokio::task::yield_now().await,
            Some(wakeup) => drop(timeout(delay, wakeup.notified()).await),
            None => sleep(delay).await,
        }
    }
}
