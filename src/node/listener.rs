//! Routes PostgreSQL notifications to the loops that they concern.

use std::sync::Arc;

use tokio::sync::Notify;

use super::handle::Node;
use crate::domain::notification::Notification;
use crate::postgres::Error;
use crate::postgres::listen::{Listener, RELOAD_CHANNEL};

/// Opens a connection that listens on the daemon's channels and routes each notification to `node`.
pub(super) async fn open_listener(node: &Arc<Node>) -> Result<Listener, Error> {
    let recipient = node.clone();
    Listener::open(&node.server, move |message| {
        if message.channel() != RELOAD_CHANNEL {
            if let Some(notification) = Notification::parse(message.payload()) {
                route_notification(&recipient, notification);
            }
        } else if message.payload() != recipient.name {
            recipient.wakeups.reload.notify_one();
        }
    })
    .await
}

/// Wakes the loops that may have missed a notification while `node` had no listener or no lease.
pub(super) fn wake_after_reconnect(node: &Node) {
    for notification in [Notification::JobsChanged, Notification::RunCanceled, Notification::RunDue] {
        route_notification(node, notification);
    }
    node.wakeups.reload.notify_one();
    node.wakeups.reconnected.notify_one();
}

fn route_notification(node: &Node, notification: Notification) {
    let wakeups = &node.wakeups;
    let signals: &[&Notify] = match notification {
        Notification::RunsReady(cursor) if node.cursor_sender.try_send(cursor).is_ok() => &[],
        Notification::RunsReady(_) | Notification::LaneUnblocked => &[&wakeups.queue_poller],
        Notification::RunDue => &[&wakeups.deferred_runs],
        Notification::RunCanceled => &[&wakeups.cancellation_watcher, &wakeups.closed_lanes],
        Notification::JobsChanged => {
            &[&wakeups.schedule_changes, &wakeups.ticks, &wakeups.queue_poller, &wakeups.logins, &wakeups.pipelines]
        }
        Notification::TicksChanged => &[&wakeups.ticks],
        Notification::UrlResourceChanged => &[&wakeups.modules],
        Notification::ScriptStored => &[&wakeups.syntax_checks],
        Notification::PipelinesChanged => &[&wakeups.pipelines],
        Notification::TableChanged => &[&wakeups.observed_changes],
    };
    signals.iter().for_each(|signal| signal.notify_one());
}
