//! Synchronizes the database with the modules directory, and executes full reloads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::modules::directory::{ModuleDirectory, SyncScope};
use crate::node::{Node, POLL_INTERVAL, ReloadReplySender, ThrottledErrorLog};
use crate::postgres::Error;
use crate::store::events;
use crate::store::schedules::{self, ReloadCounts};

const HANDLER_CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub struct Reloader {
    pub node: Arc<Node>,
    pub directory: Option<ModuleDirectory>,
    pub requests: mpsc::Receiver<ReloadReplySender>,
}

impl Reloader {
    pub async fn run(mut self) {
        let mut error_log = ThrottledErrorLog::new("reload");
        let (mut is_full_reload_pending, mut next_handler_check_at) = (false, Instant::now());
        loop {
            let mut reply_senders = Vec::new();
            let directory_changed = async {
                match &mut self.directory {
                    Some(directory) => directory.wait_for_change().await,
                    None => std::future::pending().await,
                }
            };
            let scope = tokio::select! {
                () = self.node.wakeups.reload.notified() => SyncScope::Full,
                _ = self.requests.recv_many(&mut reply_senders, 64) => SyncScope::Requested,
                () = self.node.wakeups.modules.notified() => SyncScope::Files,
                () = directory_changed => SyncScope::Files,
                () = sleep(POLL_INTERVAL) => if is_full_reload_pending { SyncScope::Full } else { SyncScope::Database },
            };
            let mut reload_result = self.sync_database(scope).await.map(|()| ReloadCounts::default());
            if reload_result.is_ok() && !reply_senders.is_empty() {
                reload_result = self.broadcast_and_wait().await;
            }
            // Check the default handler after the sync, since a module may install it.
            if reload_result.is_ok()
                && next_handler_check_at <= Instant::now()
                && let Ok(problem) = events::get_default_handler_problem(&self.node.db).await
            {
                problem.inspect(|problem| tracing::warn!("{problem}"));
                next_handler_check_at = Instant::now() + HANDLER_CHECK_INTERVAL;
            }
            is_full_reload_pending = reload_result.is_err()
                && (is_full_reload_pending || matches!(scope, SyncScope::Full | SyncScope::Requested));
            reload_result.as_ref().err().into_iter().for_each(|error| error_log.log_error(error));
            reply_senders.into_iter().for_each(|reply_sender| drop(reply_sender.send(reload_result.clone())));
        }
    }

    async fn sync_database(&mut self, scope: SyncScope) -> Result<(), Error> {
        let lease = self.node.get_lease().ok_or(Error::Unavailable("no database connection".into()))?;
        if let Some(directory) = &mut self.directory {
            directory.sync(&self.node.db, lease.node_id, scope).await?;
        }
        if matches!(scope, SyncScope::Full | SyncScope::Requested) {
            schedules::reload_jobs(&self.node.db).await?;
        }
        Ok(())
    }

    /// Notifies the other nodes to reload, waits until the pending schedule changes are applied, and returns the
    /// counts.
    async fn broadcast_and_wait(&self) -> Result<ReloadCounts, Error> {
        let db = &self.node.db;
        schedules::broadcast_reload(db, &self.node.name).await?;
        let mut max_change_id = i64::MAX;
        while let Some(change_id) = schedules::find_last_change_id(db, max_change_id).await? {
            max_change_id = change_id;
            sleep(Duration::from_millis(10)).await;
        }
        schedules::get_reload_counts(db).await
    }
}
