//! Takes over the runs of nodes whose lease has expired.

use std::time::Duration;

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask};
use crate::postgres::Error;
use crate::postgres::pool::internal::format_application_name;
use crate::postgres::protocol::JobConnection;
use crate::store::nodes;

pub struct DeadNodeRescuer;

impl PeriodicTask for DeadNodeRescuer {
    const OPERATION: &str = "take over from a dead node";

    async fn run_once(&mut self, node: &Node, lease: &Lease) -> Result<Duration, Error> {
        for (node_id, name) in nodes::list_expired_nodes(&node.db, lease.node_id).await? {
            // A suspended node's connections still hold locks and run statements.
            let dead_application_name = format_application_name(&name);
            for (role, database) in nodes::list_node_logins(&node.db, node_id, &dead_application_name).await? {
                let terminate = async {
                    let mut session = JobConnection::open(&node.server, &role, Some(&database)).await?;
                    nodes::terminate_connections(&mut session, &dead_application_name).await
                };
                if let Err(error) = terminate.await {
                    tracing::warn!(node = name, role, "cannot terminate a dead node's connections: {error}");
                }
            }
            if let Some(runs) = nodes::deregister_node(&node.db, node_id, false).await? {
                tracing::warn!(node = name, runs, "took over from a node whose lease has expired");
            }
        }
        Ok(POLL_INTERVAL)
    }
}
