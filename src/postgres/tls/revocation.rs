//! Finds certificate revocation lists (CRLs) by libpq's rules, and parses them.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateRevocationListDer;
use x509_cert::TbsCertificate;
use x509_cert::crl::{CertificateList, TbsCertList};
use x509_cert::der::Decode;

use super::pem;

pub(in crate::postgres) enum CrlSource {
    /// `sslcrl` and `sslcrldir`, either of which may be omitted.
    Explicit {
        file: Option<PathBuf>,
        directory: Option<PathBuf>,
    },
    IfPresent(PathBuf),
}

impl CrlSource {
    pub(super) fn list_files(&self) -> Result<Vec<PathBuf>> {
        let (file, directory) = match self {
            CrlSource::IfPresent(file) => return Ok(file.exists().then(|| file.clone()).into_iter().collect()),
            CrlSource::Explicit { file, directory } => (file, directory),
        };
        let mut files: Vec<PathBuf> = file.iter().cloned().collect();
        if let Some(directory) = directory {
            let entries = directory.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
            let entries = entries.with_context(|| format!("cannot read sslcrldir {}", directory.display()))?;
            files.extend(entries.iter().map(|entry| entry.path()).filter(|path| has_hashed_name(path)));
            ensure!(!files.is_empty(), "{} has no revocation list: run openssl rehash on it", directory.display());
        }
        files.sort();
        Ok(files)
    }
}

/// Returns whether `path` has a name such as `9d66eef0.r0`, which `openssl rehash` creates. libpq reads no other file.
fn has_hashed_name(path: &Path) -> bool {
    let number = path.extension().and_then(|extension| extension.to_str()?.strip_prefix('r'));
    number.is_some_and(|number| number.parse::<u32>().is_ok())
}

pub(super) struct RevocationList {
    pub der: CertificateRevocationListDer<'static>,
    fields: TbsCertList,
}

impl RevocationList {
    pub fn revokes(&self, certificate: &TbsCertificate) -> bool {
        let mut revoked_entries = self.fields.revoked_certificates.iter().flatten();
        self.fields.issuer == certificate.issuer
            && revoked_entries.any(|entry| entry.serial_number == certificate.serial_number)
    }
}

/// Returns the CRLs in `files`, newest first, since rustls uses the first CRL that it finds for an issuer.
pub(super) fn read_revocation_lists(files: &[PathBuf]) -> Result<Vec<RevocationList>> {
    let mut lists = Vec::new();
    for file in files {
        for der in pem::read_pem_items::<CertificateRevocationListDer>(file, "revocation list")? {
            let parsed_list = CertificateList::from_der(&der).ok().with_context(|| {
                format!(
                    "{} is not an X.509 version 2 revocation list: give openssl ca a crlnumber file",
                    file.display()
                )
            })?;
            lists.push(RevocationList { der, fields: parsed_list.tbs_cert_list });
        }
    }
    lists.sort_by_key(|list| Reverse(list.fields.this_update.to_unix_duration()));
    Ok(lists)
}
