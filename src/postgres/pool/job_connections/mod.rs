//! The pool of job connections. Each connection serves one role in one database, and all share one connection limit.

mod admission;

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use admission::{AdmissionDecision, AdmissionState};
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::timeout;

use super::keyed::KeyedPool;
use crate::postgres::connector::NodeConnector;
use crate::postgres::error::Error;
use crate::postgres::protocol::{JobConnection, LoginState};

const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How often an idle connection is compared with its role's and its database's current state.
const IDLE_VALIDATION_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Login {
    pub role: Arc<str>,
    /// `None` selects the daemon's own database.
    pub database: Option<String>,
}

/// The state that the connections of one login share.
#[derive(Default)]
struct LoginGroup {
    admission: Mutex<AdmissionState>,
    /// The login state that the most recently opened connection read.
    login_state: Mutex<Option<LoginState>>,
    connection_released: Notify,
}

fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no panic under this lock")
}

/// Counts a login in `opening_count` until the guard is dropped.
struct OpeningGuard<'a>(&'a LoginGroup);

impl<'a> OpeningGuard<'a> {
    fn new(group: &'a LoginGroup) -> OpeningGuard<'a> {
        lock_mutex(&group.admission).opening_count += 1;
        OpeningGuard(group)
    }
}

impl Drop for OpeningGuard<'_> {
    fn drop(&mut self) {
        lock_mutex(&self.0.admission).opening_count -= 1;
    }
}

#[derive(Clone)]
pub struct JobConnectionPool {
    pub connector: NodeConnector,
    pub max_connections: usize,
    connections: Arc<KeyedPool<Login, JobConnection>>,
    /// Each login's group, and the time of its last request.
    groups: Arc<Mutex<GroupsByLogin>>,
}

type GroupsByLogin = HashMap<Login, (Arc<LoginGroup>, Instant)>;

impl JobConnectionPool {
    pub fn new(connector: NodeConnector, max_connections: usize) -> JobConnectionPool {
        JobConnectionPool {
            connector,
            max_connections,
            connections: Arc::new(KeyedPool::new(max_connections)),
            groups: Arc::default(),
        }
    }

    fn get_group(&self, login: &Login) -> Arc<LoginGroup> {
        let mut groups = lock_mutex(&self.groups);
        let (group, requested_at) = groups.entry(login.clone()).or_insert_with(|| (Arc::default(), Instant::now()));
        *requested_at = Instant::now();
        group.clone()
    }

    /// Returns a connection that reflects every change to its role and database made before `not_before`.
    ///
    /// If the server admits no more connections of `login`, waits for one as long as other runs keep releasing them,
    /// and then returns `Error::Unavailable`.
    pub async fn acquire_connection(&self, login: &Login, not_before: Instant) -> Result<PooledJobConnection, Error> {
        let (group, mut waiting_since) = (self.get_group(login), None);
        loop {
            let permit = self.connections.acquire_permit().await;
            let connection_released = group.connection_released.notified();
            if let Some(session) = self.take_idle(login) {
                let mut pooled_connection = self.check_out(session, login, &group, permit);
                if pooled_connection.validate(not_before).await {
                    return Ok(pooled_connection);
                }
                continue;
            }
            let admission = lock_mutex(&group.admission)
                .decide_admission(*waiting_since.get_or_insert_with(Instant::now), Instant::now());
            match admission {
                AdmissionDecision::Open => {
                    self.connections.evict_excess();
                    match self.open_connection(login, &group).await {
                        Err(Error::Unavailable(_)) => {}
                        open_result => return Ok(self.check_out(open_result?, login, &group, permit)),
                    }
                }
                AdmissionDecision::Wait(delay) => {
                    drop(permit);
                    let _ = timeout(delay, connection_released).await;
                }
                AdmissionDecision::Reject(message) => return Err(Error::Unavailable(message)),
            }
        }
    }

    async fn open_connection(&self, login: &Login, group: &LoginGroup) -> Result<JobConnection, Error> {
        let _guard = OpeningGuard::new(group);
        let state_before_login = lock_mutex(&group.login_state).clone();
        let mut open_result = JobConnection::open(&self.connector, &login.role, login.database.as_deref()).await;
        let mut admission = lock_mutex(&group.admission);
        match &mut open_result {
            Ok(session) => {
                // The state is read after the login, so a change in between would never fail a validation.
                if state_before_login.is_some() && state_before_login.as_ref() != session.get_login_state() {
                    session.shorten_lifetime();
                }
                *lock_mutex(&group.login_state) = session.get_login_state().cloned();
                admission.reset_backoff(Instant::now());
            }
            Err(Error::Unavailable(message)) => {
                let is_concurrent = admission.opening_count > 1;
                admission.record_failure(message.clone(), is_concurrent, Instant::now());
            }
            Err(_) => {}
        }
        drop(admission);
        open_result
    }

    fn check_out(
        &self,
        session: JobConnection,
        login: &Login,
        group: &Arc<LoginGroup>,
        permit: OwnedSemaphorePermit,
    ) -> PooledJobConnection {
        lock_mutex(&group.admission).checked_out_count += 1;
        let (login, group, pool) = (login.clone(), group.clone(), self.clone());
        PooledJobConnection { session: Some(session), login, group, pool, idle_since: None, _permit: permit }
    }

    /// Returns the number of reusable idle connections of `login`.
    pub fn count_idle(&self, login: &Login) -> usize {
        self.close_stale_connections();
        self.connections.count_idle(login)
    }

    /// Returns the number of connections of `login` that runs on this node have checked out.
    pub fn count_checked_out(&self, login: &Login) -> usize {
        lock_mutex(&self.get_group(login).admission).checked_out_count
    }

    /// Opens a connection for prewarming. Returns `None` if that would evict another one or `login` is in backoff.
    pub async fn try_open_connection(&self, login: &Login) -> Result<Option<PooledJobConnection>, Error> {
        let group = self.get_group(login);
        let is_admitted = matches!(
            lock_mutex(&group.admission).decide_admission(Instant::now(), Instant::now()),
            AdmissionDecision::Open
        );
        let can_open = is_admitted && self.connections.has_spare_capacity();
        let Some(permit) = self.connections.try_acquire_permit().filter(|_| can_open) else { return Ok(None) };
        let session = self.open_connection(login, &group).await?;
        Ok(Some(self.check_out(session, login, &group, permit)))
    }

    /// Takes the most recently used reusable connection of `login`, and closes any more recent ones.
    fn take_idle(&self, login: &Login) -> Option<JobConnection> {
        while let Some(mut session) = self.connections.take_most_recent(login) {
            if session.is_reusable() {
                return Some(session);
            }
        }
        None
    }

    /// Closes the idle connections that have exceeded `IDLE_TIMEOUT` or are no longer reusable.
    pub fn close_stale_connections(&self) {
        self.connections
            .retain_idle(|entry| entry.idle_since.elapsed() < IDLE_TIMEOUT && entry.connection.is_reusable());
    }

    /// Closes the idle connections whose role or database has changed, and removes the groups of unused logins.
    pub async fn validate_idle(&self) {
        lock_mutex(&self.groups)
            .retain(|_, (group, requested_at)| Arc::strong_count(group) > 1 || requested_at.elapsed() < IDLE_TIMEOUT);
        let is_due = |session: &JobConnection| session.get_validation_time().elapsed() >= IDLE_VALIDATION_INTERVAL;
        while let Some(permit) = self.connections.try_acquire_permit() {
            let Some(entry) = self.connections.take_least_recent_if(is_due) else { return };
            let mut pooled_connection =
                self.check_out(entry.connection, &entry.key, &self.get_group(&entry.key), permit);
            pooled_connection.idle_since = Some(entry.idle_since);
            pooled_connection.validate(Instant::now()).await;
        }
    }
}

/// A checked-out job connection. When dropped, it returns to the pool if it is reusable, and is closed otherwise.
pub struct PooledJobConnection {
    session: Option<JobConnection>,
    login: Login,
    group: Arc<LoginGroup>,
    pool: JobConnectionPool,
    /// Set if the connection was checked out only for validation, which does not restart its idle timeout.
    idle_since: Option<Instant>,
    _permit: OwnedSemaphorePermit,
}

impl Deref for PooledJobConnection {
    type Target = JobConnection;

    fn deref(&self) -> &JobConnection {
        self.session.as_ref().expect("session is taken only on drop")
    }
}

impl DerefMut for PooledJobConnection {
    fn deref_mut(&mut self) -> &mut JobConnection {
        self.session.as_mut().expect("session is taken only on drop")
    }
}

impl Drop for PooledJobConnection {
    fn drop(&mut self) {
        let (is_reusable, now) = (self.is_reusable(), Instant::now());
        let mut admission = lock_mutex(&self.group.admission);
        admission.checked_out_count -= 1;
        if let Some(session) = self.session.take().filter(|_| is_reusable) {
            self.pool.connections.insert_idle(self.login.clone(), session, self.idle_since.unwrap_or(now));
            admission.record_progress(now);
        } else {
            admission.reset_backoff(now);
        }
        self.group.connection_released.notify_waiters();
    }
}
