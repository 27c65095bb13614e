//! The layers that wrap every route, and the responses to unmatched requests.

pub mod body_timeout;
pub mod fallback;
pub mod security;
