//! The resolved socket address of a server.

use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(Clone, PartialEq, Eq)]
pub(super) enum ServerAddress {
    Tcp(SocketAddr),
    Unix(PathBuf),
}
