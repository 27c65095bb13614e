//! Acquires job connections, and postpones runs, which frees their worker, while no connection is available.
//!
//! A failed login is recorded in `_login_problem`, which sets `problem` on the role's jobs, so that no node claims their
//! runs. Runs that no job's problem covers, such as one-off texts, are postponed individually.

use std::time::Duration;

use super::batch::Batch;
use super::resources::ExecutorResources;
use crate::domain::attempt::ClaimedRun;
use crate::postgres::Error;
use crate::postgres::pool::job_connections::{Login, PooledJobConnection};
use crate::store::{attempts, logins};

/// The maximum age of a connection's validation, for a script that first uses the database long after its claim.
const MAX_VALIDATION_AGE: Duration = Duration::from_secs(1);

impl ExecutorResources {
    /// Returns a connection for a run of `batch`. With `changes_temp_buffers`, the connection has never had a temporary
    /// table.
    ///
    /// `Error::Refused` and `Error::Unavailable` have been recorded as the login's problem. `Error::Lost` means that
    /// recording the problem failed too.
    pub async fn acquire_connection(
        &self,
        batch: &Batch,
        login: &Login,
        changes_temp_buffers: bool,
    ) -> Result<PooledJobConnection, Error> {
        let validated_after = batch.claimed_at + batch.claimed_at.elapsed().saturating_sub(MAX_VALIDATION_AGE);
        let error = loop {
            match self.job_pool.acquire_connection(login, validated_after).await {
                Ok(mut session) if changes_temp_buffers && session.has_temp_schema() => session.mark_for_discard(),
                Ok(session) => return Ok(session),
                Err(error) => break error,
            }
        };
        let (problem, checked_out_count) =
            (logins::describe_login_error(login, &error), self.job_pool.count_checked_out(login));
        logins::set_login_problem(&self.db, login, Some(&problem))
            .await
            .map_err(|error| Error::ConnectionLost(error.to_string()))?;
        self.login_problems.throttle_warning(login, || tracing::warn!("{problem}"));
        if matches!(error, Error::Refused(_)) {
            return Err(Error::Refused(problem));
        } else if checked_out_count + self.job_pool.count_idle(login) > 0 {
            self.login_problems.lock().awaiting_release.insert(login.clone(), checked_out_count);
        }
        Err(Error::Unavailable(problem))
    }

    /// Clears the problem of each login for which a run of this node has since released a connection.
    pub async fn clear_login_problems(&self) {
        let is_released = |login: &Login, checked_out_count: &mut usize| {
            self.job_pool.count_checked_out(login) < (*checked_out_count).max(1) || self.job_pool.count_idle(login) > 0
        };
        let released_logins: Vec<_> = self.login_problems.lock().awaiting_release.extract_if(is_released).collect();
        for (login, _) in released_logins {
            // If this query fails, the periodic login check clears the problem.
            let _ = logins::set_login_problem(&self.db, &login, None).await;
        }
    }

    /// Returns whether a problem of the login that `run` needs stops claims in the run's lane.
    pub fn is_job_login(&self, batch: &Batch, run: &ClaimedRun) -> bool {
        batch.claim.job_name.is_some()
            && run.runs_as_owner
            && self.get_login(batch, &run.role).database == batch.claim.database
    }
}

/// Releases `runs`, whose shared role cannot connect, so that they are not claimed again immediately.
pub(super) async fn postpone_runs(resources: &ExecutorResources, batch: &Batch, runs: Vec<ClaimedRun>) {
    let completer = &resources.completer;
    if runs.first().is_some_and(|run| resources.is_job_login(batch, run)) {
        completer.release_runs(batch, batch.take_remaining_runs());
    } else if attempts::postpone_runs(&resources.db, &runs, batch.claim.fence).await.is_err() {
        return completer.back_off(batch, runs).await;
    }
    completer.release_runs(batch, runs);
}
