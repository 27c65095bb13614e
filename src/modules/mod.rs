//! Module files: parsing, validation, and synchronization of the modules directory with the database.

pub(crate) mod directory;
pub mod loader;
pub mod manifest;
mod scan_cache;
mod text_file;
pub(crate) mod url;
