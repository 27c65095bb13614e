//! The signed parts of an X.509 certificate, read without validating its other fields.
//!
//! webpki parses only version 3, and x509-cert enforces RFC 5280's limits. OpenSSL accepts more than either, and a
//! handshake that does not verify the chain needs only the public key.

use rustls::CertificateError;
use rustls::pki_types::SignatureVerificationAlgorithm;
use x509_cert::der::asn1::{AnyRef, BitStringRef};
use x509_cert::der::{self, Decode, Encode, Tagged};
use x509_cert::spki::AlgorithmIdentifierRef;

/// The index of `subjectPublicKeyInfo` in a `TBSCertificate`, not counting the optional `version`.
const PUBLIC_KEY_INDEX: usize = 5;

pub(super) struct RawCertificate<'a> {
    signed_data: AnyRef<'a>,
    signature_algorithm: AnyRef<'a>,
    signature: &'a [u8],
    public_key_algorithm: &'a [u8],
    public_key: &'a [u8],
}

impl<'a> RawCertificate<'a> {
    pub fn parse(encoded: &'a [u8]) -> Result<RawCertificate<'a>, CertificateError> {
        let parse_fields = || {
            let [signed_data, signature_algorithm, signature] = <[AnyRef; 3]>::from_der(encoded).ok()?;
            let fields: Vec<AnyRef> = signed_data.decode_as().ok()?;
            let key_info = fields.iter().filter(|field| !field.tag().is_context_specific()).nth(PUBLIC_KEY_INDEX)?;
            let [key_algorithm, key]: [AnyRef; 2] = key_info.decode_as().ok()?;
            Some(RawCertificate {
                signed_data,
                signature_algorithm,
                signature: signature.decode_as::<BitStringRef>().ok()?.as_bytes()?,
                public_key_algorithm: key_algorithm.value(),
                public_key: key.decode_as::<BitStringRef>().ok()?.as_bytes()?,
            })
        };
        parse_fields().ok_or(CertificateError::BadEncoding)
    }

    pub fn get_signature_algorithm(&self) -> der::Result<AlgorithmIdentifierRef<'a>> {
        self.signature_algorithm.decode_as()
    }

    /// Verifies `signature` with this certificate's key, using the first of `algorithms` that supports its key type.
    pub fn verify_signature(
        &self,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), CertificateError> {
        // A prefix match, because an RSA-PSS key's OID may be followed by parameters.
        let algorithm =
            algorithms.iter().find(|algorithm| self.public_key_algorithm.starts_with(&algorithm.public_key_alg_id()));
        let verify_result =
            algorithm.and_then(|algorithm| algorithm.verify_signature(self.public_key, message, signature).ok());
        verify_result.ok_or(CertificateError::BadSignature)
    }

    /// Verifies that the key of `issuer` signed this certificate.
    pub fn verify_signed_by(
        &self,
        issuer: &RawCertificate<'_>,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> Result<(), CertificateError> {
        let mut candidates = algorithms.to_vec();
        candidates.retain(|algorithm| *algorithm.signature_alg_id() == *self.signature_algorithm.value());
        let message = self.signed_data.to_der().map_err(|_| CertificateError::BadEncoding)?;
        issuer.verify_signature(&candidates, &message, self.signature)
    }
}
