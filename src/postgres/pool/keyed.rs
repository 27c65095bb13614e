//! [`KeyedPool`]: idle connections by key, under one connection limit for all keys.
//!
//! A checked-out connection holds a permit, and an idle one holds none. The caller opens connections itself, and calls
//! [`KeyedPool::evict_excess`] first, so that idle and checked-out connections together stay within the limit.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct IdleEntry<K, C> {
    pub key: K,
    pub connection: C,
    pub idle_since: Instant,
}

/// A pool of connections of type `C`, each of which serves one key of type `K`. Dropping a `C` closes it.
pub struct KeyedPool<K, C> {
    permits: Arc<Semaphore>,
    /// Sorted by `idle_since`, so the least recently used connection is first.
    idle_entries: Mutex<Vec<IdleEntry<K, C>>>,
}

impl<K: PartialEq, C> KeyedPool<K, C> {
    pub fn new(max_connections: usize) -> Self {
        KeyedPool { permits: Arc::new(Semaphore::new(max_connections)), idle_entries: Mutex::default() }
    }

    /// Waits for the permit to check out one connection.
    pub async fn acquire_permit(&self) -> OwnedSemaphorePermit {
        self.permits.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    pub fn try_acquire_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_owned().ok()
    }

    /// Returns whether another connection can be opened without evicting an idle one.
    pub fn has_spare_capacity(&self) -> bool {
        self.lock_idle_entries().len() < self.permits.available_permits()
    }

    pub fn count_idle(&self, key: &K) -> usize {
        self.lock_idle_entries().iter().filter(|entry| entry.key == *key).count()
    }

    /// Removes and returns the most recently used idle connection of `key`.
    pub fn take_most_recent(&self, key: &K) -> Option<C> {
        let mut entries = self.lock_idle_entries();
        let index = entries.iter().rposition(|entry| entry.key == *key)?;
        Some(entries.remove(index).connection)
    }

    /// Removes and returns the least recently used entry whose connection satisfies `predicate`.
    pub fn take_least_recent_if(&self, predicate: impl Fn(&C) -> bool) -> Option<IdleEntry<K, C>> {
        let mut entries = self.lock_idle_entries();
        let index = entries.iter().position(|entry| predicate(&entry.connection))?;
        Some(entries.remove(index))
    }

    /// Returns `connection` to the pool. The caller releases its permit afterwards.
    pub fn insert_idle(&self, key: K, connection: C, idle_since: Instant) {
        let mut entries = self.lock_idle_entries();
        let index = entries.partition_point(|entry| entry.idle_since <= idle_since);
        entries.insert(index, IdleEntry { key, connection, idle_since });
    }

    /// Closes the idle connections for which `predicate` returns false.
    pub fn retain_idle(&self, predicate: impl FnMut(&mut IdleEntry<K, C>) -> bool) {
        self.lock_idle_entries().retain_mut(predicate);
    }

    /// Closes the least recently used idle connections for which no permit is left.
    pub fn evict_excess(&self) {
        let mut entries = self.lock_idle_entries();
        let excess_count = entries.len().saturating_sub(self.permits.available_permits());
        entries.drain(..excess_count);
    }

    fn lock_idle_entries(&self) -> MutexGuard<'_, Vec<IdleEntry<K, C>>> {
        self.idle_entries.lock().expect("no panic under this lock")
    }
}
