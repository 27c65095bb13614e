//! Lists the jobs that a role may submit, a superset of the jobs that it may read.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::Result;
use super::handle::Client;

/// A row of the view `callable_job`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CallableJob {
    pub name: String,
    pub owner: String,
    /// False if the role is only a caller.
    pub own: bool,
}

impl Client {
    pub async fn list_callable_jobs(&self) -> Result<Vec<CallableJob>> {
        self.query_rows("select * from pgjobd.callable_job order by owner, name", &[]).await
    }
}
