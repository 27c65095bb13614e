//! Deploys modules directly to the database. `sql/internal/modules/deploy.sql` defines who may deploy what.

use serde::Serialize;
use utoipa::ToSchema;

use super::error::{Error, ErrorKind, Result};
use super::handle::Client;
use super::timeout::run_with_timeout;
use super::transaction::Transaction;
use crate::modules::loader::{self, FileLimits};
use crate::modules::manifest::ParsedModule;

#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(as = Deployed)]
pub struct DeployedModule {
    /// The name as in the view `module`. A tenant's module is `role/name`.
    pub name: String,
    pub version: String,
    pub jobs: usize,
    pub textresources: usize,
    /// False if the database already held identical content.
    pub changed: bool,
}

/// Validates a module that has no files, so all of its texts must be inline. Returns the module and its warnings.
///
/// `name` identifies the module in errors, and is the module's name if no entry has a `module`.
pub fn validate_inline_module(name: &str, json: &str, limits: &FileLimits) -> Result<(ParsedModule, Vec<String>)> {
    let result = loader::parse_inline_module(&format!("{name}.json"), json, limits);
    Ok((result.content.map_err(|errors| Error::new(ErrorKind::Invalid, errors))?, result.warnings))
}

impl Client {
    /// Installs or updates all `modules` in one transaction.
    pub async fn deploy_modules(&self, modules: &[ParsedModule]) -> Result<Vec<DeployedModule>> {
        let mut connection = self.acquire_long_call_connection().await?;
        run_with_timeout(connection.pooled.statement_timeout(), async {
            let (transaction, mut deployed_modules) = (connection.begin_transaction().await?, Vec::new());
            for module in modules {
                deployed_modules.push(install_module(&transaction, module, false).await?);
            }
            transaction.commit().await?;
            Ok(deployed_modules)
        })
        .await
    }

    /// Removes a module with its jobs and text resources. Their runs stay in the history.
    pub async fn undeploy_module(&self, name: &str) -> Result<()> {
        self.acquire_long_call_connection().await?.execute("select pgjobd.undeploy($1)", &[&name]).await.map(drop)
    }
}

/// With `partial`, rows of the module that this version lacks are kept.
pub(super) async fn install_module(
    transaction: &Transaction<'_>,
    module: &ParsedModule,
    partial: bool,
) -> Result<DeployedModule> {
    let sql = "select * from pgjobd._deploy($1::text::jsonb || jsonb_build_object('partial', $2::boolean))";
    let row = transaction.query_one(sql, &[&serde_json::to_string(module)?, &partial]).await?;
    Ok(DeployedModule {
        name: row.get(0),
        version: module.version.clone(),
        jobs: module.jobs.len(),
        textresources: module.textresources.len(),
        changed: row.get(1),
    })
}
