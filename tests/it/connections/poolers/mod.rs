//! The daemon and the command line behind connection poolers.

mod login_suffix;
pub mod transaction_mode;
