//! Replaces the characters that the database's encoding lacks, so that a log line or an error can be stored.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;
use crate::store::attempts;

/// Unlike U+FFFD, `?` exists in every server encoding.
const REPLACEMENT_CHARACTER: char = '?';
const RETRY_DELAY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct StorageEncoding {
    /// Whether the database stores every character. Unset until the first text that is not ASCII.
    is_unrestricted: OnceLock<bool>,
    /// Caches, per character, whether the server can store the character.
    is_storable: Mutex<HashMap<char, bool>>,
}

impl StorageEncoding {
    /// Returns an encoding that replaces nothing, for text that is never stored.
    pub fn unrestricted() -> StorageEncoding {
        StorageEncoding { is_unrestricted: OnceLock::from(true), ..StorageEncoding::default() }
    }

    /// Replaces the unstorable characters of `text`. Retries while the database is unreachable, since nothing can be
    /// stored until then.
    pub async fn make_storable(&self, db: &InternalPool, text: &mut String) {
        while !text.is_ascii()
            && self.is_unrestricted.get() != Some(&true)
            && Box::pin(self.replace_unstorable(db, text)).await.is_err_and(|error| error.is_transient())
        {
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn replace_unstorable(&self, db: &InternalPool, text: &mut String) -> Result<(), Error> {
        if self.is_unrestricted.get().is_none() {
            let is_unrestricted = attempts::can_store_every_character(db).await?;
            if *self.is_unrestricted.get_or_init(|| is_unrestricted) {
                return Ok(());
            }
        }
        let non_ascii: HashSet<char> = text.chars().filter(|character| !character.is_ascii()).collect();
        let uncached_chars: Vec<char> =
            non_ascii.into_iter().filter(|character| !self.lock_cache().contains_key(character)).collect();
        if !uncached_chars.is_empty() {
            let storable_flags = attempts::check_storable(db, &uncached_chars).await?;
            self.lock_cache().extend(uncached_chars.into_iter().zip(storable_flags));
        }
        let cache = self.lock_cache();
        *text = text
            .chars()
            .map(|character| if cache.get(&character) == Some(&false) { REPLACEMENT_CHARACTER } else { character })
            .collect();
        Ok(())
    }

    fn lock_cache(&self) -> MutexGuard<'_, HashMap<char, bool>> {
        self.is_storable.lock().expect("no panic under this lock")
    }
}
