//! The properties of a text resource that follow from its `type`, `language` and url.

use super::column::{EntryType, ResourceMethod, ScriptLanguage};
use super::entry::TextEntry;
use crate::modules::url::is_typescript_path;

impl TextEntry {
    pub fn is_script(&self) -> bool {
        self.r#type == EntryType::Script
    }

    /// Applies the same default as `_get_text_type` in SQL.
    pub fn is_typescript(&self) -> bool {
        let has_typescript_extension = || self.get_url().is_some_and(is_typescript_path);
        self.is_script()
            && self.language.map_or_else(has_typescript_extension, |language| language == ScriptLanguage::TypeScript)
    }

    /// Returns `value` if it names a file.
    pub fn get_url(&self) -> Option<&str> {
        (self.method == Some(ResourceMethod::Url)).then(|| self.value.0.trim())
    }
}
