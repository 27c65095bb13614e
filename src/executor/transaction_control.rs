//! A dry run's transaction, which is never committed, and the transaction control statements that become savepoints in it.

use crate::domain::sql_statement::{StringSyntax, scan_tokens};

/// The statements that follow a dry run's BEGIN. The first disables row-level security only for the daemon's role, as
/// for that role's jobs. The second guards against a commit, which has to evaluate the cursor, and so fails and rolls back.
pub(super) const DRY_RUN_SETUP_SQL: [&str; 2] = [
    "select pg_catalog.set_config('row_security', (not exists (
         select from pg_catalog.pg_namespace s join pg_catalog.pg_class c on c.relnamespace = s.oid
         where nspname = 'pgjobd' and relname = '_schema' and pg_catalog.pg_get_userbyid(relowner) = session_user
     ))::text, true)",
    "declare pgjobd_try cursor with hold for select pg_catalog.current_setting('pgjobd try never commits')",
];

/// Checks the deferred constraints that a commit would have checked.
pub(super) const CHECK_CONSTRAINTS_SQL: &str = "set constraints all immediate";

/// A statement that a dry run must not send to the server unchanged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransactionControl {
    Begin,
    /// COMMIT or ROLLBACK. With AND CHAIN, another transaction follows.
    End {
        commit: bool,
        chain: bool,
    },
    /// SET TRANSACTION, which is invalid once the dry run's transaction has executed a query.
    SetTransaction,
    /// Two-phase commit, which no savepoint can emulate.
    TwoPhase,
}

pub const TWO_PHASE_ERROR: &str = "a prepared transaction cannot be tried, because it would persist after the rollback";

impl TransactionControl {
    /// Classifies a single `statement`, as returned by `sql_statement::split`.
    pub fn parse(statement: &str) -> Option<TransactionControl> {
        let tokens = scan_tokens(statement, StringSyntax::Standard);
        let words: Vec<_> = tokens.take(5).map(|(_, range)| statement[range].to_ascii_lowercase()).collect();
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let build_end = |commit| TransactionControl::End { commit, chain: words.ends_with(&["and", "chain"]) };
        match words.as_slice() {
            ["prepare", "transaction", _] | ["commit" | "rollback", "prepared", ..] => {
                Some(TransactionControl::TwoPhase)
            }
            ["rollback", rest @ ..] if rest.contains(&"to") => None,
            ["begin" | "start", ..] => Some(TransactionControl::Begin),
            ["commit" | "end", ..] => Some(build_end(true)),
            ["rollback" | "abort", ..] => Some(build_end(false)),
            ["set", "transaction", ..] | ["set", "local" | "session", "transaction", ..] => {
                Some(TransactionControl::SetTransaction)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SAMPLES: &[(&str, Option<TransactionControl>)] = &[
        ("begin isolation level serializable", Some(TransactionControl::Begin)),
        ("start transaction", Some(TransactionControl::Begin)),
        ("commit", Some(TransactionControl::End { commit: true, chain: false })),
        ("end work and no chain", Some(TransactionControl::End { commit: true, chain: false })),
        ("commit transaction and chain", Some(TransactionControl::End { commit: true, chain: true })),
        ("abort", Some(TransactionControl::End { commit: false, chain: false })),
        ("rollback and chain", Some(TransactionControl::End { commit: false, chain: true })),
        ("rollback work to savepoint s", None),
        ("prepare transaction 'x'", Some(TransactionControl::TwoPhase)),
        ("commit prepared 'x'", Some(TransactionControl::TwoPhase)),
        ("prepare transaction as select 1", None),
        ("set transaction read only", Some(TransactionControl::SetTransaction)),
        ("set search_path = commit", None),
        ("select 'commit'", None),
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn parse_ignores_case_and_comments(
            (text, expected) in prop::sample::select(SAMPLES), separator in r" |\r\n|/\* to \*/|-- and chain\n", is_uppercase: bool,
        ) {
            let text = text.replace(' ', &separator);
            prop_assert_eq!(TransactionControl::parse(&if is_uppercase { text.to_uppercase() } else { text }), expected);
        }
    }
}
