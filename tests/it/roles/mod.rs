//! Tenants, callers and the audit trail: docs/roles.md.

pub mod audit;
pub mod callers;
pub mod changes;
pub mod logins;
pub mod privileges;
pub mod read_only;
pub mod tenants;
