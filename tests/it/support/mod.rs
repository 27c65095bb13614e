//! Test fixtures (servers, databases, daemons and clients) and the polling loop that they share.

pub mod browser;
pub mod daemon;
pub mod database;
pub mod postgres;
pub mod proxy;
pub mod requests;
pub mod synchronization;
pub mod tenants;
pub mod web;

use std::time::{Duration, Instant};

/// The timeout of every wait. It is sized for a loaded machine, and only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(180);

/// Returns `WAIT_TIMEOUT`, unless `TEST_WAIT_SECONDS` overrides it to make a failing test end sooner.
fn get_wait_timeout() -> Duration {
    std::env::var("TEST_WAIT_SECONDS").map_or(WAIT_TIMEOUT, |seconds| Duration::from_secs(seconds.parse().unwrap()))
}

/// Calls `poll` until it returns `Ok`. Panics with the last error after the wait timeout.
#[track_caller]
pub fn wait_until<T>(mut poll: impl FnMut() -> Result<T, String>) -> T {
    let start_time = Instant::now();
    loop {
        match poll() {
            Ok(value) => return value,
            Err(error) => assert!(start_time.elapsed() < get_wait_timeout(), "wait timed out: {error}"),
        }
        std::thread::sleep((start_time.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}
