//! The dry run of a SQL source: executes it statement by statement, with savepoints replacing its transaction control.

use super::attempt::SqlAttempt;
use crate::domain::attempt::{AttemptResult, ClaimedRun, Outcome};
use crate::domain::sql_statement::{Statement, StatementKind, split_statements_from};
use crate::executor::batch::Batch;
use crate::executor::resources::ExecutorResources;
use crate::executor::source_cache::{ParsedSource, get_string_syntax};
use crate::executor::transaction_control::{
    CHECK_CONSTRAINTS_SQL, DRY_RUN_SETUP_SQL, TWO_PHASE_ERROR, TransactionControl,
};
use crate::postgres::Error;
use crate::postgres::protocol::JobConnection;

pub(in crate::executor) async fn execute_dry_run(
    resources: &ExecutorResources,
    batch: &Batch,
    mut parsed: ParsedSource,
    run: &ClaimedRun,
    session: &mut JobConnection,
) -> Result<AttemptResult, Error> {
    // Substituting savepoints requires all statement boundaries to be fixed before any statement is executed.
    parsed.statements = split_statements_from(&parsed.source.text, 0, get_string_syntax(session));
    parsed.depends_on_string_syntax = false;
    let leaves_transaction_open = match substitute_savepoints(&mut parsed) {
        Ok(is_open) => is_open,
        Err(message) => return Ok(AttemptResult::with_error(Outcome::Failed, message)),
    };
    for sql in ["begin"].iter().chain(&DRY_RUN_SETUP_SQL) {
        session.query_last_row(sql, &[]).await?;
    }
    let mut attempt_result =
        SqlAttempt::new(resources, batch, &parsed, run, session, false).execute_dry_run(leaves_transaction_open).await;
    if attempt_result.outcome.is_success()
        && let Err(error) = session.query_last_row(CHECK_CONSTRAINTS_SQL, &[]).await
    {
        attempt_result = AttemptResult::with_error(Outcome::Failed, error);
    }
    // A failed reset means that the connection is lost, which also rolls back.
    let _ = session.reset().await;
    Ok(attempt_result)
}

/// Replaces transaction control with savepoint statements, and returns whether the source leaves a transaction open.
/// The replacements are appended to the source code, so that errors keep their line numbers.
fn substitute_savepoints(parsed: &mut ParsedSource) -> Result<bool, &'static str> {
    let (source_code, mut is_open) = (&mut parsed.source.text, false);
    for statement in std::mem::take(&mut parsed.statements) {
        let mut replacements = Vec::new();
        match TransactionControl::parse(&source_code[statement.range.clone()]) {
            None => parsed.statements.push(statement),
            Some(TransactionControl::TwoPhase) => return Err(TWO_PHASE_ERROR),
            Some(TransactionControl::Begin) if !is_open => {
                replacements.push("savepoint pgjobd");
                is_open = true;
            }
            Some(TransactionControl::End { commit, chain }) if is_open => {
                replacements.extend((!commit).then_some("rollback to savepoint pgjobd"));
                replacements.push("release savepoint pgjobd");
                replacements.extend(chain.then_some("savepoint pgjobd"));
                is_open = chain;
            }
            Some(_) => {}
        }
        for sql in replacements {
            let range = source_code.len()..source_code.len() + sql.len();
            parsed.statements.push(Statement { range, kind: StatementKind::Other });
            source_code.push_str(sql);
        }
    }
    Ok(is_open)
}
