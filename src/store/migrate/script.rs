//! Executes the DO blocks in `sql/migrator`.

use tokio_postgres::Transaction;

use crate::postgres::Error;

/// A DO block takes no parameters, so it reads `input` from a setting.
pub async fn run_script(transaction: &Transaction<'_>, script: &str, input: serde_json::Value) -> Result<(), Error> {
    transaction.execute("select set_config('pgjobd.migrator_input', $1, true)", &[&input.to_string()]).await?;
    Ok(transaction.batch_execute(script).await?)
}
