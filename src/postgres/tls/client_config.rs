//! Builds the TLS configuration for one login: the trusted root certificates and the client certificate.
//!
//! Renewed files take effect with the next connection. Root certificates and revocation lists, which can be large, are
//! parsed again only when one of their files has changed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use rustls::client::ResolvesClientCert;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, SignatureScheme, SupportedProtocolVersion};

use super::pem;
use super::provider::{PROVIDER, load_private_key};
use super::revocation::{self, CrlSource};
use super::verifier::{CertificateVerifier, TrustedRoots};
use crate::postgres::file_permissions::{CHMOD_HINT, is_private};

/// `sslmode`, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(in crate::postgres) enum TlsMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// `sslcertmode`.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::postgres) enum CertificateMode {
    Disable,
    Allow,
    Require,
}

/// The source of the trusted root certificates.
pub(in crate::postgres) enum RootSource {
    System,
    File(PathBuf),
    IfPresent(PathBuf),
}

/// A file's inode, length and modification time.
type FileVersion = (u64, u64, SystemTime);

pub(in crate::postgres) struct TlsSettings {
    pub mode: TlsMode,
    pub root_source: Option<RootSource>,
    pub crl_source: Option<CrlSource>,
    pub certificate_mode: CertificateMode,
    pub certificate_file: Option<PathBuf>,
    /// Whether `certificate_file` was set with `sslcert`, as opposed to being the default path.
    pub is_certificate_explicit: bool,
    pub key_file: Option<PathBuf>,
    pub enable_sni: bool,
    pub versions: Vec<&'static SupportedProtocolVersion>,
    pub root_cache: Mutex<Option<(Vec<FileVersion>, Arc<TrustedRoots>)>>,
}

pub(in crate::postgres) struct LoginConfig {
    pub config: ClientConfig,
    pub client_certificate: Option<Arc<ClientCertificate>>,
}

/// Supplies the client certificate to a handshake, and records whether the server requested it.
#[derive(Debug)]
pub(in crate::postgres) struct ClientCertificate {
    identity: Arc<CertifiedKey>,
    sent: AtomicBool,
}

impl ClientCertificate {
    pub fn was_sent(&self) -> bool {
        self.sent.load(Ordering::Relaxed)
    }
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _issuers: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.identity.key.choose_scheme(schemes)?;
        self.sent.store(true, Ordering::Relaxed);
        Some(self.identity.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl TlsSettings {
    /// Builds the configuration for a login as `role_override`, or as the configured role. Does blocking file I/O.
    pub fn build_login_config(&self, role_override: Option<&str>) -> Result<LoginConfig> {
        let verifier = CertificateVerifier {
            roots: self.load_roots()?,
            verifies_host_name: self.mode == TlsMode::VerifyFull,
            algorithms: PROVIDER.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&self.versions)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let client_certificate = match self.find_identity_files(role_override)? {
            Some((certificate, key)) => {
                let identity = Arc::new(load_identity(&certificate, &key)?);
                Some(Arc::new(ClientCertificate { identity, sent: AtomicBool::new(false) }))
            }
            None => None,
        };
        ensure!(
            client_certificate.is_some() || self.certificate_mode != CertificateMode::Require,
            "sslcertmode=require needs a client certificate: set sslcert and sslkey"
        );
        let mut config = match &client_certificate {
            Some(certificate) => builder.with_client_cert_resolver(certificate.clone()),
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.enable_sni;
        config.resumption = rustls::client::Resumption::disabled();
        Ok(LoginConfig { config, client_certificate })
    }

    /// Returns the root certificates, from the cache if no file has changed. As in libpq, they are used in every
    /// `sslmode` if they exist.
    fn load_roots(&self) -> Result<Option<Arc<TrustedRoots>>> {
        let file = match &self.root_source {
            Some(RootSource::System) => None,
            Some(RootSource::File(file)) => Some(file),
            Some(RootSource::IfPresent(file)) if file.exists() => Some(file),
            _ => {
                ensure!(
                    self.mode < TlsMode::VerifyCa,
                    "there is no root certificate to check the server with: set sslrootcert to a file, or to system"
                );
                return Ok(None);
            }
        };
        let crl_files = self.crl_source.as_ref().map_or(Ok(Vec::new()), CrlSource::list_files)?;
        let read_version = |file: &PathBuf| {
            let version =
                file.metadata().and_then(|metadata| Ok((metadata.ino(), metadata.len(), metadata.modified()?)));
            version.with_context(|| format!("cannot read {}", file.display()))
        };
        let versions = file.into_iter().chain(&crl_files).map(read_version).collect::<Result<Vec<_>>>()?;
        let mut cache = self.root_cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.as_ref().is_none_or(|(cached, _)| *cached != versions) {
            let certificates = match file {
                Some(file) => pem::read_pem_items(file, "certificate")?,
                None => rustls_native_certs::load_native_certs().certs,
            };
            ensure!(!certificates.is_empty(), "this system has no root certificates: install ca-certificates");
            *cache = Some((
                versions,
                Arc::new(TrustedRoots::new(certificates, revocation::read_revocation_lists(&crl_files)?, &PROVIDER)?),
            ));
        }
        Ok(cache.as_ref().map(|(_, roots)| roots.clone()))
    }

    fn find_identity_files(&self, role_override: Option<&str>) -> Result<Option<(PathBuf, PathBuf)>> {
        let is_enabled = self.certificate_mode != CertificateMode::Disable;
        let Some(certificate) = self.certificate_file.as_ref().filter(|_| is_enabled) else { return Ok(None) };
        // With the extension appended, a role name without a slash is a single path component, even if the role is
        // named "..".
        if let Some(role) = role_override.filter(|role| !role.contains('/')) {
            let [certificate, key] =
                ["crt", "key"].map(|extension| certificate.with_file_name(format!("{role}.{extension}")));
            if certificate.exists() && key.exists() {
                return Ok(Some((certificate, key)));
            }
        }
        if !self.is_certificate_explicit && !certificate.exists() {
            return Ok(None);
        }
        Ok(Some((certificate.clone(), self.key_file.clone().context("sslcert needs sslkey")?)))
    }
}

fn load_identity(certificate: &Path, key: &Path) -> Result<CertifiedKey> {
    let chain = pem::read_pem_items(certificate, "certificate")?;
    let der = pem::read_pem_items::<PrivateKeyDer>(key, "unencrypted key")?.remove(0);
    ensure!(is_private(&key.metadata()?), "others can read the key {}: {CHMOD_HINT}", key.display());
    let signer = load_private_key(der).with_context(|| format!("cannot use {}", key.display()))?;
    // `CertifiedKey::from_der` would reject the X.509 version 1 certificates that `openssl x509 -req` creates and
    // servers accept.
    Ok(CertifiedKey::new(chain, signer))
}
