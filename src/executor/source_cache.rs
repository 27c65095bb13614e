//! An LRU cache of parsed sources. Text versions are immutable, so entries never need invalidation.

use std::sync::{Arc, Mutex, MutexGuard};

use lru::LruCache;
use tokio::sync::OnceCell;

use crate::domain::attempt::Source;
use crate::domain::sql_statement::routines::list_called_procedures;
use crate::domain::sql_statement::session_state::{may_leave_session_state, mentions_temp_buffers};
use crate::domain::sql_statement::{Statement, StringSyntax, depends_on_string_syntax, split_statements};
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;
use crate::postgres::protocol::JobConnection;
use crate::script_runtime::protocol::Analysis;
use crate::store::attempts;

const CAPACITY_BYTES: usize = 16 << 20;
const MAX_BYTES_PER_LOAD: i64 = CAPACITY_BYTES as i64 / 4;
const ENTRY_OVERHEAD_BYTES: usize = 512;

pub struct ParsedSource {
    pub source: Source,
    /// Empty for a script.
    pub statements: Vec<Statement>,
    /// `statements` may be wrong unless `standard_conforming_strings` is on throughout.
    pub depends_on_string_syntax: bool,
    /// The job's connection must be closed after each run.
    pub leaves_session_state: bool,
    pub mentions_temp_buffers: bool,
    pub called_procedures: Vec<String>,
    /// A script's form and imports, or its syntax error.
    pub analysis: OnceCell<Result<Analysis, String>>,
}

impl ParsedSource {
    pub fn new(source: Source) -> ParsedSource {
        let sql = if source.is_script { "" } else { &source.text };
        let (statements, depends_on_string_syntax) = (split_statements(sql), depends_on_string_syntax(sql));
        let may_call =
            statements.iter().any(|statement| starts_with_any(&sql[statement.range.clone()], &["call", "do"]));
        ParsedSource {
            statements,
            depends_on_string_syntax,
            leaves_session_state: may_leave_session_state(sql, StringSyntax::Standard)
                || (depends_on_string_syntax && may_leave_session_state(sql, StringSyntax::BackslashEscapes)),
            mentions_temp_buffers: mentions_temp_buffers(sql),
            called_procedures: if may_call { list_called_procedures(sql) } else { Vec::new() },
            analysis: OnceCell::new(),
            source,
        }
    }

    /// Returns the source's name for error messages.
    pub fn get_name(&self) -> &str {
        if self.source.name.is_empty() { "text" } else { &self.source.name }
    }

    fn count_bytes(&self) -> usize {
        ENTRY_OVERHEAD_BYTES + self.source.text.len() + size_of_val(self.statements.as_slice())
    }
}

struct CacheState {
    entries: LruCache<i64, Arc<ParsedSource>>,
    total_bytes: usize,
}

pub struct SourceCache(Mutex<CacheState>);

impl Default for SourceCache {
    fn default() -> SourceCache {
        SourceCache(Mutex::new(CacheState { entries: LruCache::unbounded(), total_bytes: 0 }))
    }
}

impl SourceCache {
    fn lock_state(&self) -> MutexGuard<'_, CacheState> {
        self.0.lock().expect("no panic under this lock")
    }

    pub async fn get(&self, db: &InternalPool, id: i64) -> Result<Option<Arc<ParsedSource>>, Error> {
        if let Some(parsed) = self.lock_state().entries.get(&id) {
            return Ok(Some(parsed.clone()));
        }
        Ok(attempts::load_sources(db, &[id], MAX_BYTES_PER_LOAD).await?.pop().map(|source| self.insert(source)))
    }

    pub async fn preload(&self, db: &InternalPool, ids: impl Iterator<Item = &i64>) -> Result<(), Error> {
        let missing_ids: Vec<i64> = ids.filter(|id| !self.lock_state().entries.promote(*id)).copied().collect();
        if !missing_ids.is_empty() {
            attempts::load_sources(db, &missing_ids, MAX_BYTES_PER_LOAD)
                .await?
                .into_iter()
                .for_each(|source| drop(self.insert(source)));
        }
        Ok(())
    }

    fn insert(&self, source: Source) -> Arc<ParsedSource> {
        let parsed = Arc::new(ParsedSource::new(source));

        let mut state = self.lock_state();
        if state.entries.put(parsed.source.id, parsed.clone()).is_none() {
            state.total_bytes += parsed.count_bytes();
        }
        while state.total_bytes > CAPACITY_BYTES
            && let Some((_, evicted)) = state.entries.pop_lru()
        {
            state.total_bytes -= evicted.count_bytes();
        }
        parsed
    }
}

/// Returns how `session` parses string literals, as of its last completed pipeline segment.
pub fn get_string_syntax(session: &JobConnection) -> StringSyntax {
    StringSyntax::from_setting(session.get_parameter("standard_conforming_strings"))
}

/// Returns whether the first word of `statement` is one of `keywords`, ignoring case.
pub fn starts_with_any(statement: &str, keywords: &[&str]) -> bool {
    let first_word = statement.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
    keywords.iter().any(|keyword| first_word.eq_ignore_ascii_case(keyword))
}
