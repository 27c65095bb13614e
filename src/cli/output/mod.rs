//! Output formatting: escaping, tables and paginated lists.

pub mod listing;
pub mod table;
pub mod terminal;
