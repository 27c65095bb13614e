//! Connection settings, parsed by libpq's rules.

mod conninfo;
pub(super) mod passfile;
pub mod settings;
