//! Rescues orphaned runs: runs that the database assigns to this node, but that the node is not executing.
//!
//! A failover to a lagging standby can keep a claim and lose its completion. The node is alive, so no other node would
//! ever take those runs over.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::domain::attempt::ClaimContext;
use crate::domain::ids::FencingToken;
use crate::node::{Node, POLL_INTERVAL, ThrottledErrorLog};
use crate::postgres::Error;
use crate::store::queue;

/// The delay in which the dispatcher can first release a claim whose response was lost, which costs its runs no
/// attempt.
const INITIAL_DELAY: Duration = Duration::from_secs(3);
const RESCUE_INTERVAL: Duration = Duration::from_secs(3_600);

/// The claims of this node. A `ClaimContext` is alive while one of its runs is in a batch or has an unrecorded completion. The
/// dispatcher holds the mutex during a claim, so every committed claim is listed when the mutex is acquired.
pub(super) type InFlightClaims = Arc<Mutex<Vec<Weak<ClaimContext>>>>;

pub(super) async fn run(node: Arc<Node>, in_flight_claims: InFlightClaims) {
    let mut error_log = ThrottledErrorLog::new("rescue orphaned runs");
    loop {
        let rescue = async {
            sleep(INITIAL_DELAY).await;
            while let Err(error) = rescue_orphaned_runs(&node, &in_flight_claims).await {
                error_log.log_error(&error);
                sleep(POLL_INTERVAL).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = rescue => {}
            _ = timeout(RESCUE_INTERVAL, node.wakeups.reconnected.notified()) => {}
        }
    }
}

/// Returns when every claim that the database now assigns to this node has completed or has been rescued.
async fn rescue_orphaned_runs(node: &Node, in_flight_claims: &InFlightClaims) -> Result<(), Error> {
    let node_id = node.wait_for_lease().await.node_id;
    let mut fences = queue::list_node_fences(&node.db, node_id).await?;
    while !fences.is_empty() {
        sleep(POLL_INTERVAL).await;
        let live_fences: Vec<FencingToken> =
            in_flight_claims.lock().await.iter().filter_map(Weak::upgrade).map(|claim| claim.fence).collect();
        let inactive_fences: Vec<FencingToken> = fences.extract_if(.., |fence| !live_fences.contains(fence)).collect();
        if !inactive_fences.is_empty()
            && let runs @ 1.. = queue::take_over_claims(&node.db, node_id, &inactive_fences).await?
        {
            tracing::warn!(runs, "took over runs whose completion the database has lost");
        }
    }
    Ok(())
}
