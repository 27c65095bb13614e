//! Verifies a server's certificate by libpq's rules, which differ from a browser's.
//!
//! The chain and the host name are verified separately, a self-signed certificate may be its own root, and the common
//! name is used when there are no subject alternative names. In every mode the server must prove possession of the
//! certificate's key, since channel binding depends on that.

use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, PeerMisbehaved, RootCertStore, SignatureScheme};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, NameConstraints, SubjectAltName};
use x509_cert::{Certificate, TbsCertificate, Version};

use super::certificate::RawCertificate;
use super::revocation::RevocationList;

#[derive(Debug)]
pub(in crate::postgres) struct TrustedRoots {
    certificates: Vec<CertificateDer<'static>>,
    store: Arc<RootCertStore>,
    /// Set if there are CRLs. Each issuer in a chain then needs a CRL that has not expired.
    crl_verifier: Option<Arc<WebPkiServerVerifier>>,
}

impl TrustedRoots {
    pub(super) fn new(
        mut certificates: Vec<CertificateDer<'static>>,
        crls: Vec<RevocationList>,
        provider: &Arc<CryptoProvider>,
    ) -> anyhow::Result<TrustedRoots> {
        // A root file often contains intermediate certificates too, which rustls would not check against any CRL.
        certificates.retain(|root| !crls.iter().any(|crl| parse_fields(root).is_ok_and(|root| crl.revokes(&root))));
        ensure!(!certificates.is_empty(), "every certificate in sslrootcert has been revoked");
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        let store = Arc::new(store);
        let crl_verifier = (!crls.is_empty()).then(|| {
            let builder = WebPkiServerVerifier::builder_with_provider(store.clone(), provider.clone());
            builder.with_crls(crls.into_iter().map(|crl| crl.der)).enforce_revocation_expiration().build()
        });
        Ok(TrustedRoots {
            certificates,
            store,
            crl_verifier: crl_verifier.transpose().context("cannot use the revocation lists")?,
        })
    }

    /// Verifies an X.509 version 1 certificate, which webpki cannot parse. Its issuer must be one of the roots.
    fn verify_version1(
        &self,
        certificate: &CertificateDer<'_>,
        leaf: &TbsCertificate,
        now: UnixTime,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> Result<(), CertificateError> {
        if leaf.extensions.is_some() {
            return Err(CertificateError::BadEncoding);
        }
        check_validity_period(leaf, now)?;
        let certificate = RawCertificate::parse(certificate)?;
        let mut result =
            Err(build_unsupported_error("the issuer of an X.509 version 1 certificate must be in sslrootcert"));
        for root in &self.certificates {
            let Ok(issuer) = parse_fields(root) else { continue };
            if issuer.subject == leaf.issuer && is_unconstrained_authority(&issuer) && result.is_err() {
                result = certificate.verify_signed_by(&RawCertificate::parse(root)?, algorithms);
                result = result.and_then(|()| check_validity_period(&issuer, now));
            }
        }
        result
    }

    /// `UnknownIssuer` lets `sslmode=prefer` fall back to plaintext, so it must mean that OpenSSL finds no issuer
    /// either. OpenSSL compares names regardless of case and string type, and accepts roots that webpki drops.
    fn refine_error(&self, error: Error, leaf: &CertificateDer<'_>, intermediates: &[CertificateDer<'_>]) -> Error {
        if error != CertificateError::UnknownIssuer.into() {
            return error;
        }
        let chain = intermediates.iter().chain([leaf]).filter_map(|certificate| parse_fields(certificate).ok());
        let issuers: Vec<_> = chain.map(|certificate| certificate.issuer.to_string().to_lowercase()).collect();
        let mut roots = self.certificates.iter().filter_map(|root| parse_fields(root).ok());
        if roots.any(|root| issuers.contains(&root.subject.to_string().to_lowercase())) {
            return build_unsupported_error("the issuer is in sslrootcert, but its certificate cannot be used").into();
        }
        error
    }
}

fn build_unsupported_error(reason: &str) -> CertificateError {
    CertificateError::Other(rustls::OtherError(Arc::from(Box::<dyn std::error::Error + Send + Sync>::from(reason))))
}

/// Whether `issuer` may sign certificates for any name. `verify_version1` does not evaluate name constraints.
fn is_unconstrained_authority(issuer: &TbsCertificate) -> bool {
    let is_authority = match issuer.get::<BasicConstraints>() {
        Ok(Some((_, constraints))) => constraints.ca,
        _ => issuer.version == Version::V1 && issuer.subject == issuer.issuer,
    };
    let may_sign = issuer.get::<KeyUsage>().is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()));
    is_authority && may_sign && matches!(issuer.get::<NameConstraints>(), Ok(None))
}

#[derive(Debug)]
pub(super) struct CertificateVerifier {
    /// `None` accepts any certificate.
    pub roots: Option<Arc<TrustedRoots>>,
    pub verifies_host_name: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl CertificateVerifier {
    /// Returns the algorithms that `scheme` may denote in TLS 1.2. In TLS 1.3 it denotes only the first.
    fn get_algorithms(&self, scheme: SignatureScheme) -> Result<&[&dyn SignatureVerificationAlgorithm], Error> {
        let entry = self.algorithms.mapping.iter().find(|(known, _)| *known == scheme);
        Ok(entry.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?.1)
    }
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let fields = parse_fields(certificate)?;
        if roots.certificates.contains(certificate) {
            check_validity_period(&fields, now)?;
        } else if let Some(verifier) = &roots.crl_verifier {
            // webpki checks the name only after the chain is verified. Its name error is ignored in favor of the check
            // below.
            match verifier.verify_server_cert(certificate, intermediates, name, &[], now) {
                Ok(_) | Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })) => {}
                Err(error) => return Err(roots.refine_error(error, certificate, intermediates)),
            }
        } else if fields.version == Version::V1 {
            roots.verify_version1(certificate, &fields, now, self.algorithms.all)?;
        } else {
            let parsed_certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed_certificate,
                &roots.store,
                intermediates,
                now,
                self.algorithms.all,
            )
            .map_err(|error| roots.refine_error(error, certificate, intermediates))?;
        }
        if self.verifies_host_name {
            if !matches!(fields.get::<SubjectAltName>(), Ok(None)) {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
            } else if !get_common_name(&fields).is_some_and(|pattern| matches_host_name(pattern, name)) {
                return Err(CertificateError::NotValidForNameContext {
                    expected: name.to_owned(),
                    presented: get_common_name(&fields).map(str::to_owned).into_iter().collect(),
                }
                .into());
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = self.get_algorithms(signature.scheme)?;
        RawCertificate::parse(certificate)?.verify_signature(algorithms, message, signature.signature())?;
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        use SignatureScheme::{RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512};
        // RFC 8446 forbids these schemes in a handshake. They are advertised for certificates and for TLS 1.2.
        if matches!(signature.scheme, RSA_PKCS1_SHA256 | RSA_PKCS1_SHA384 | RSA_PKCS1_SHA512) {
            return Err(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme.into());
        }
        let algorithms = &self.get_algorithms(signature.scheme)?[..1];
        RawCertificate::parse(certificate)?.verify_signature(algorithms, message, signature.signature())?;
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse_fields(certificate: &CertificateDer<'_>) -> Result<TbsCertificate, CertificateError> {
    Certificate::from_der(certificate).map(|parsed| parsed.tbs_certificate).map_err(|_| CertificateError::BadEncoding)
}

fn check_validity_period(fields: &TbsCertificate, now: UnixTime) -> Result<(), CertificateError> {
    if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

fn get_common_name(fields: &TbsCertificate) -> Option<&str> {
    let mut attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
    str::from_utf8(attributes.find(|attribute| attribute.oid == COMMON_NAME)?.value.value()).ok()
}

/// Returns whether `name` matches `pattern`, in which a leading `*` matches one DNS label.
fn matches_host_name(pattern: &str, name: &ServerName<'_>) -> bool {
    match (pattern.strip_prefix("*."), name) {
        (Some(domain), ServerName::DnsName(name)) => {
            name.as_ref().split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain))
        }
        _ => pattern.eq_ignore_ascii_case(&name.to_str()),
    }
}
