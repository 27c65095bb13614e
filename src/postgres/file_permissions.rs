//! The file modes that a private key or a password file may have.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

pub(super) const CHMOD_HINT: &str = "chmod 600, or 640 if root owns it";

/// Returns whether only the file's owner has access. The group may also read a file that root owns, which is how
/// Kubernetes mounts a Secret and systemd passes a credential.
pub(super) fn is_private(metadata: &Metadata) -> bool {
    let forbidden_bits = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    metadata.mode() & forbidden_bits == 0
}
