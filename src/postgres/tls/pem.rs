//! Reads PEM files, with or without a byte order mark.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;

/// Returns the items of type `T` in `file`, and fails if there are none. `item_name` names the type in that error.
pub(super) fn read_pem_items<T: PemObject>(file: &Path, item_name: &str) -> Result<Vec<T>> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let items: Vec<T> = T::pem_slice_iter(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .collect::<Result<_, _>>()
        .ok()
        // The parser's error quotes the line, which may be part of a key.
        .with_context(|| format!("{} is not in PEM format", file.display()))?;
    ensure!(!items.is_empty(), "{} contains no {item_name} in PEM format", file.display());
    Ok(items)
}
