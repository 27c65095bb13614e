//! Waits for runs to end. One task per role polls all awaited runs in a single query, and holds no connection between
//! polls.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::error::{ErrorKind, Result};
use super::handle::Client;
use super::runs::Run;
use super::waiters::AwaitedRuns;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Client {
    /// Returns run `id` once it has ended, or in its current state after `max_wait`.
    pub async fn wait_for_run(&self, id: i64, max_wait: Option<Duration>) -> Result<Run> {
        let wait_for_end = async {
            loop {
                let _ = self.register_waiter(id).changed().await;
                let run = self.get_run(id).await?;
                // The run may have been restarted after the wakeup.
                if run.state.has_ended() {
                    return Ok(run);
                }
            }
        };
        let mut wait_for_end = std::pin::pin!(wait_for_end);
        match timeout(max_wait.unwrap_or(Duration::MAX), &mut wait_for_end).await {
            Ok(run) => run,
            // Keep polling `wait_for_end`, since it may hold the only connection.
            Err(_) => tokio::select! { run = wait_for_end => run, run = self.get_run(id) => run },
        }
    }

    fn register_waiter(&self, id: i64) -> watch::Receiver<()> {
        let mut runs = self.0.waiters.lock_runs();
        let runs = runs.get_or_insert_with(|| {
            tokio::spawn(self.clone().poll_awaited_runs());
            AwaitedRuns::new()
        });
        self.0.waiters.waiter_added.notify_one();
        runs.entry(id).or_default().subscribe()
    }

    async fn poll_awaited_runs(self) {
        let waiters = &self.0.waiters;
        let mut last_added_at = Instant::now();
        while let Some(ids) = waiters.list_awaited_ids() {
            let poll_started = Instant::now();
            let sql = "array(select id from pgjobd.run where id = any ($1) and state in ('waiting', 'running'))";
            let unfinished_ids: Vec<i64> = match self.query_value(sql, &[&ids]).await {
                Ok(unfinished_ids) => unfinished_ids,
                Err(error) if error.kind == ErrorKind::Busy => continue,
                // Wake all waiters, so that each gets the error from its own query.
                Err(_) => Vec::new(),
            };
            waiters.wake_finished(ids, unfinished_ids);
            // Limits polling to a fifth of one connection's time.
            sleep((poll_started.elapsed() * 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
            if timeout((last_added_at.elapsed() / 10).min(MAX_POLL_INTERVAL), waiters.waiter_added.notified())
                .await
                .is_ok()
            {
                last_added_at = Instant::now();
            }
        }
    }
}
