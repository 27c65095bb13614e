//! The database's clock and the node's lease. The host's wall clock is never read, so a jump in it has no effect.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};

/// A reading of the database's clock, advanced by the monotonic clock. The reading lags by the response's latency, and
/// is never ahead.
#[derive(Debug, Clone, Copy)]
pub struct DatabaseClock {
    database_time: DateTime<Utc>,
    received_at: Instant,
}

impl DatabaseClock {
    /// `database_time` must have just been received from the database.
    pub fn new(database_time: DateTime<Utc>) -> DatabaseClock {
        DatabaseClock { database_time, received_at: Instant::now() }
    }

    pub fn now(&self) -> DateTime<Utc> {
        self.database_time + TimeDelta::from_std(self.received_at.elapsed()).unwrap_or_default()
    }

    /// Returns the duration until `time`, or zero if `time` has passed.
    pub fn get_duration_until(&self, time: DateTime<Utc>) -> Duration {
        (time - self.now()).to_std().unwrap_or_default()
    }
}

/// A continuous period in which no other node may take over this node's runs. An expired lease cannot be extended.
#[derive(Debug)]
pub struct Lease {
    pub node_id: i32,
    deadline: Mutex<Instant>,
}

impl Lease {
    pub fn new(node_id: i32, deadline: Instant) -> Lease {
        Lease { node_id, deadline: Mutex::new(deadline) }
    }

    pub fn get_deadline(&self) -> Instant {
        *self.deadline.lock().expect("no panic under this lock")
    }

    pub fn is_expired(&self) -> bool {
        self.get_deadline() <= Instant::now()
    }

    /// Moves the deadline to `deadline`. Returns false, and changes nothing, if the lease has expired.
    pub fn extend(&self, deadline: Instant) -> bool {
        let mut current_deadline = self.deadline.lock().expect("no panic under this lock");
        let is_active = Instant::now() < *current_deadline;
        if is_active {
            *current_deadline = deadline;
        }
        is_active
    }
}
