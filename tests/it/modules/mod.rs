//! Modules: docs/modules.md.

pub mod changes;
pub mod check;
pub mod installation;
pub mod json_schema;
pub mod languages;
pub mod syntax_errors;
