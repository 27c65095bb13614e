//! Tests the logins that jobs require, so that a rejected login becomes the job's problem before a run fails, and the
//! problem is cleared once the login works.

use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::postgres::pool::job_connections::Login;
use crate::postgres::protocol::JobConnection;
use crate::store::logins;

/// Each rejected login adds a line to the server's log, so retries back off to this interval.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// A connection slot may become free at any time, so a login that got no slot is retried at least this often.
const MAX_UNAVAILABLE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct LoginChecker {
    verified_logins: Vec<Login>,
    failing_since: Option<Instant>,
}

impl PeriodicTask for LoginChecker {
    const OPERATION: &str = "check jobs' logins";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.logins)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let started_at = Instant::now();
        let mut verified_logins = Vec::new();
        let (mut has_failure, mut max_interval) = (false, MAX_RETRY_INTERVAL);
        for (login, has_problem) in logins::list_required_logins(&node.db).await? {
            if has_problem || !self.verified_logins.contains(&login) {
                match JobConnection::open(&node.server, &login.role, login.database.as_deref()).await {
                    Ok(session) => {
                        // Close the session first, since it may occupy the last slot of its role's connection limit.
                        drop(session);
                        logins::set_login_problem(&node.db, &login, None).await?;
                    }
                    Err(login_error @ Error::Refused(_)) => {
                        has_failure = true;
                        let problem = logins::describe_login_error(&login, &login_error);
                        if logins::set_login_problem(&node.db, &login, Some(&problem)).await? {
                            tracing::warn!("{problem}");
                        }
                        continue;
                    }
                    // A login with a recorded problem blocks its jobs, so an inconclusive test is retried soon.
                    Err(_) => {
                        if has_problem {
                            (has_failure, max_interval) = (true, MAX_UNAVAILABLE_INTERVAL);
                        }
                        continue;
                    }
                }
            }
            verified_logins.push(login);
        }
        self.verified_logins = verified_logins;
        self.failing_since = has_failure.then(|| self.failing_since.unwrap_or(started_at));
        // Limit the duty cycle, since every job change wakes this task.
        tokio::time::sleep((started_at.elapsed() * 10).min(max_interval)).await;
        Ok(self
            .failing_since
            .map_or(MAX_RETRY_INTERVAL, |since| (since.elapsed() / 4).clamp(POLL_INTERVAL, max_interval)))
    }
}
