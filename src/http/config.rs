//! The settings of the admin HTTP server.

use std::time::Duration;

use crate::modules::loader::FileLimits;

pub struct HttpConfig {
    /// Additional DNS names that are accepted in the `Host` header, in lower case.
    pub allowed_hosts: Vec<String>,
    pub max_connections: usize,
    /// Applies separately to reading the request headers, reading the request body, and each write of the response.
    pub timeout: Duration,
    pub max_params_bytes: u64,
    pub file_limits: FileLimits,
}
