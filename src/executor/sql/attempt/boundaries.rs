//! Keeps an attempt's statement boundaries consistent with its session's `standard_conforming_strings`.

use super::state::SqlAttempt;
use crate::domain::sql_statement::{read_statement, split_statements_from};
use crate::executor::source_cache::get_string_syntax;
use crate::executor::sql::dataset;
use crate::executor::sql::statement_error::StatementError;

impl SqlAttempt<'_> {
    /// Delimits the statements from `index` on by the session's current `standard_conforming_strings`.
    pub(super) fn split_remainder(&mut self, index: usize) -> Result<(), StatementError> {
        let sql = &self.source.source.text;
        if self.source.depends_on_string_syntax {
            let remainder = split_statements_from(sql, self.get_offset(index), get_string_syntax(self.session));
            self.statements.to_mut().splice(index.., remainder);
        }
        self.reject_copy_in()?;
        if self.batch.claim.is_dataset && self.dataset_query.is_none_or(|dataset_query| dataset_query >= index) {
            self.dataset_query = Some(index + dataset::find_last_query(sql, &self.statements[index..])?);
        }
        Ok(())
    }

    /// Returns the byte offset at which the statement before `index` ends.
    fn get_offset(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |previous| self.statements[previous].range.end)
    }

    /// Corrects the statement at `index` if an earlier one has changed how string literals are read.
    pub(super) async fn verify_boundary(&mut self, index: usize) -> Result<(), StatementError> {
        if !self.source.depends_on_string_syntax || index == 0 {
            return Ok(());
        } else if !self.queued.is_empty() {
            self.sync_and_read_responses().await?;
        }
        let actual_statement =
            read_statement(&self.source.source.text, self.get_offset(index), get_string_syntax(self.session));
        if actual_statement.as_ref() == self.statements.get(index) { Ok(()) } else { self.split_remainder(index) }
    }
}
