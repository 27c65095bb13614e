//! Checks of the PostgreSQL server: its version, connections, clock, notifications and locks.

use std::time::Duration;

use super::report::Report;
use crate::cli::output::terminal::format_millis;
use crate::client::{self, Client, ServerInfo};
use crate::store::lock_holders::describe_lock_holders;

const NOTIFICATION_TIMEOUT: Duration = Duration::from_secs(10);
const OLD_TRANSACTION_MINUTES: i64 = 30;
const LONG_LOCK_AGE: Duration = Duration::from_secs(1);
const MIN_FREE_CONNECTIONS: i64 = 10;

pub fn check_server(report: &mut Report, server: &ServerInfo) {
    let name = format!("PostgreSQL {}", server.version);
    match server.version_number {
        ..140_000 => report.add_finding("fault", "server", format!("{name} is too old; upgrade to 14 or later")),
        _ => report.add_finding("ok", "server", name),
    };
    if server.free_connections < MIN_FREE_CONNECTIONS {
        let hint = "raise max_connections, or lower the daemon's --max-connections";
        report.add_finding(
            "warn",
            "server",
            format!("only {} connections are free; {hint}", server.free_connections.max(0)),
        );
    }
    if let Some([pid, minutes]) = server.oldest_transaction
        && minutes >= OLD_TRANSACTION_MINUTES
    {
        let consequence = "which prevents VACUUM from cleaning the queue; end it if you can";
        report.add_finding(
            "warn",
            "server",
            format!("backend {pid} has had a transaction open for {minutes} minutes, {consequence}"),
        );
    }
}

pub async fn check_clock(report: &mut Report, client: &Client) -> client::Result<()> {
    let offset = client.measure_clock_offset().await?.as_seconds_f64();
    if offset.abs() < 1.0 {
        report.add_finding("ok", "clock", "the database and this host agree to the second");
    } else {
        let (clock_skew, direction) =
            (format_millis(offset.abs() * 1_000.0), if offset > 0.0 { "ahead of" } else { "behind" });
        let hint = "ticks follow the database's, so check its time service";
        report.add_finding("warn", "clock", format!("the database is {clock_skew} {direction} this host; {hint}"));
    }
    Ok(())
}

pub async fn check_notifications(report: &mut Report, client: &Client, server: &ServerInfo) -> client::Result<()> {
    match client.measure_notification_latency(NOTIFICATION_TIMEOUT).await? {
        Some(latency) => report.add_finding(
            "ok",
            "listen",
            format!("a notification took {}", format_millis(latency.as_secs_f64() * 1_000.0)),
        ),
        None => report.add_finding("fault", "listen", "notifications do not arrive; connect with no proxy in between"),
    };
    if server.notification_queue > 0.25 {
        let usage = format!("the notification queue is {:.0}% full", server.notification_queue * 100.0);
        report.add_finding(
            "warn",
            "listen",
            format!("{usage}; end the session that listens inside an open transaction"),
        );
    }
    Ok(())
}

/// Returns false if a lock would block the remaining checks.
pub async fn check_locks(report: &mut Report, client: &Client) -> client::Result<bool> {
    let holders = client.list_long_locks(LONG_LOCK_AGE).await?;
    let (blocking_holders, writing_holders): (Vec<_>, Vec<_>) =
        holders.into_iter().partition(|holder| holder.blocks_nodes);
    if !blocking_holders.is_empty() {
        let holders = describe_lock_holders(&blocking_holders);
        report.add_finding("fault", "locks", format!("no job can run: {holders}; end that transaction"));
    } else if !writing_holders.is_empty() {
        let holders = describe_lock_holders(&writing_holders);
        report.add_finding(
            "warn",
            "locks",
            format!("{holders}; the runs that an open transaction has changed wait until it ends"),
        );
    }
    Ok(blocking_holders.is_empty())
}
