//! Decides when a login may open another connection, and how long a run waits for one.
//!
//! While logins succeed, any number may be in progress. After one has failed, they are made one at a time and with
//! backoff: PostgreSQL counts concurrent logins against each other's CONNECTION LIMIT, and logs every rejection.

use std::time::{Duration, Instant};

/// A waiting run holds a worker, so it is rejected once no connection of its login has become available for this long.
const PROGRESS_TIMEOUT: Duration = Duration::from_millis(250);
/// The first retry delay is short, since a closed connection counts against a limit only until its backend has exited.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long after a failure the connection attempts of a login stay serialized.
const SERIALIZATION_PERIOD: Duration = Duration::from_secs(60);

pub enum AdmissionDecision {
    Open,
    Wait(Duration),
    /// Holds the message of the last failure.
    Reject(String),
}

struct FailedLogin {
    message: String,
    failed_at: Instant,
    retry_at: Instant,
    retry_delay: Duration,
}

/// The admission state of one role in one database.
#[derive(Default)]
pub struct AdmissionState {
    pub opening_count: usize,
    pub checked_out_count: usize,
    last_failure: Option<FailedLogin>,
    /// When a connection was last opened or released.
    last_progress: Option<Instant>,
}

impl AdmissionState {
    /// Decides whether a run that has found no idle connection since `waiting_since` may open one.
    pub fn decide_admission(&self, waiting_since: Instant, now: Instant) -> AdmissionDecision {
        let Some(failure) = self.last_failure.as_ref().filter(|failure| now < failure.failed_at + SERIALIZATION_PERIOD)
        else {
            return AdmissionDecision::Open;
        };
        let deadline = waiting_since.max(self.last_progress.unwrap_or(waiting_since)) + PROGRESS_TIMEOUT;
        let would_miss_deadline = self.opening_count + self.checked_out_count == 0 && failure.retry_at > deadline;
        // A run that has waited for a slow failure does not start another login.
        let has_waited_for_failure = now >= deadline && failure.failed_at > waiting_since;
        if self.opening_count == 0 && now >= failure.retry_at && !has_waited_for_failure {
            AdmissionDecision::Open
        } else if now >= deadline || would_miss_deadline {
            AdmissionDecision::Reject(failure.message.clone())
        } else {
            AdmissionDecision::Wait(MIN_RETRY_DELAY.min(deadline - now))
        }
    }

    /// Records a failed login. `is_concurrent` means that other logins were in progress, which may be the only cause.
    pub fn record_failure(&mut self, message: String, is_concurrent: bool, now: Instant) {
        let previous_failure =
            self.last_failure.take().filter(|failure| now < failure.failed_at + SERIALIZATION_PERIOD);
        let retry_delay = match previous_failure {
            Some(previous_failure) if !is_concurrent => {
                (previous_failure.retry_delay * 2).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY)
            }
            _ => MIN_RETRY_DELAY,
        };
        self.last_failure = Some(FailedLogin { message, failed_at: now, retry_at: now + retry_delay, retry_delay });
    }

    /// Records that a connection was returned to the pool.
    pub fn record_progress(&mut self, now: Instant) {
        self.last_progress = Some(now);
    }

    /// Records that a connection was opened or closed, after which the next login is likely to succeed.
    pub fn reset_backoff(&mut self, now: Instant) {
        self.record_progress(now);
        if let Some(failure) = &mut self.last_failure {
            (failure.retry_at, failure.retry_delay) = (now, Duration::ZERO);
        }
    }
}
