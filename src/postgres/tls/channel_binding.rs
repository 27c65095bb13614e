//! SCRAM's `tls-server-end-point` channel binding (RFC 5929): a hash of the server's certificate.

use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use x509_cert::der::asn1::{AnyRef, ObjectIdentifier};
use x509_cert::der::oid::db::rfc5912::{
    ECDSA_WITH_SHA_224, ECDSA_WITH_SHA_256, ECDSA_WITH_SHA_384, ECDSA_WITH_SHA_512, ID_RSASSA_PSS, ID_SHA_1,
    ID_SHA_224, ID_SHA_256, ID_SHA_384, ID_SHA_512, MD_5_WITH_RSA_ENCRYPTION, SHA_1_WITH_RSA_ENCRYPTION,
    SHA_224_WITH_RSA_ENCRYPTION, SHA_256_WITH_RSA_ENCRYPTION, SHA_384_WITH_RSA_ENCRYPTION, SHA_512_WITH_RSA_ENCRYPTION,
};
use x509_cert::der::{Decode, Tag, TagNumber, Tagged};
use x509_cert::spki::AlgorithmIdentifierRef;

use super::certificate::RawCertificate;

const ECDSA_WITH_SHA_1: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.4.1");

/// Hashes `certificate` with its signature's hash function, or with SHA-256 in place of MD5 and SHA-1.
/// Returns `None` if the signature names no supported hash function, as with Ed25519.
pub(in crate::postgres) fn hash_certificate(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = RawCertificate::parse(certificate).ok()?.get_signature_algorithm().ok()?;
    let oid = if algorithm.oid == ID_RSASSA_PSS { get_pss_hash(algorithm.parameters?)? } else { algorithm.oid };
    Some(match oid {
        ID_SHA_1 | MD_5_WITH_RSA_ENCRYPTION | SHA_1_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_1 => {
            Sha256::digest(certificate).to_vec()
        }
        ID_SHA_224 | SHA_224_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_224 => Sha224::digest(certificate).to_vec(),
        ID_SHA_256 | SHA_256_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_256 => Sha256::digest(certificate).to_vec(),
        ID_SHA_384 | SHA_384_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_384 => Sha384::digest(certificate).to_vec(),
        ID_SHA_512 | SHA_512_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_512 => Sha512::digest(certificate).to_vec(),
        _ => return None,
    })
}

/// Returns `hashAlgorithm` of `RSASSA-PSS-params` (RFC 4055), which is field `[0]` and defaults to SHA-1.
fn get_pss_hash(parameters: AnyRef<'_>) -> Option<ObjectIdentifier> {
    let hash_tag = Tag::ContextSpecific { constructed: true, number: TagNumber::N0 };
    match parameters.decode_as::<Vec<AnyRef>>().ok()?.iter().find(|field| field.tag() == hash_tag) {
        Some(field) => Some(AlgorithmIdentifierRef::from_der(field.value()).ok()?.oid),
        None => Some(ID_SHA_1),
    }
}
