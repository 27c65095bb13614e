//! rustls's ring provider, extended with the key types that PostgreSQL servers use and ring lacks: P-521 and RSA-PSS.

use std::sync::{Arc, LazyLock};

use p521::ecdh::EphemeralSecret;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use p521::elliptic_curve::Generate;
use p521::elliptic_curve::sec1::ToSec1Point;
use p521::pkcs8::DecodePrivateKey;
use p521::{PublicKey, SecretKey};
use rustls::crypto::{ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup, WebPkiSupportedAlgorithms};
use rustls::pki_types::{AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm, alg_id};
use rustls::sign::{Signer, SigningKey};
use rustls::{Error, NamedGroup, PeerMisbehaved, SignatureAlgorithm, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

pub(super) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is the provider that we link")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.push(&P521Group);
    provider.signature_verification_algorithms = extend_algorithms(provider.signature_verification_algorithms);
    Arc::new(provider)
});

/// Adds the P-521 and RSA-PSS algorithms to `ring`. Leaks the tables, which rustls requires to be `'static`, so it must
/// be called only once.
fn extend_algorithms(ring: WebPkiSupportedAlgorithms) -> WebPkiSupportedAlgorithms {
    let mut all_algorithms = ring.all.to_vec();
    let mut mapping: Vec<_> = ring.mapping.iter().map(|(scheme, algorithms)| (*scheme, algorithms.to_vec())).collect();
    let mut add_algorithm = |scheme: SignatureScheme, algorithm: Algorithm| {
        all_algorithms.push(algorithm);
        match mapping.iter_mut().find(|(known, _)| *known == scheme) {
            Some((_, algorithms)) => algorithms.push(algorithm),
            None => mapping.push((scheme, vec![algorithm])),
        }
    };
    // In TLS 1.2 an ECDSA scheme names only the hash function, so a P-521 key may sign with any of these.
    add_algorithm(SignatureScheme::ECDSA_NISTP256_SHA256, &P521Verifier::Sha256);
    add_algorithm(SignatureScheme::ECDSA_NISTP384_SHA384, &P521Verifier::Sha384);
    add_algorithm(SignatureScheme::ECDSA_NISTP521_SHA512, &P521Verifier::Sha512);
    for (scheme, algorithms) in ring.mapping {
        // The code points of rsa_pss_pss_sha256, _sha384 and _sha512 in RFC 8446, which rustls has no names for.
        let code_point: u16 = match scheme {
            SignatureScheme::RSA_PSS_SHA256 => 0x0809,
            SignatureScheme::RSA_PSS_SHA384 => 0x080a,
            SignatureScheme::RSA_PSS_SHA512 => 0x080b,
            _ => continue,
        };
        add_algorithm(code_point.into(), Box::leak(Box::new(PssKeyVerifier(algorithms[0]))));
    }
    let mapping: Vec<_> = mapping.into_iter().map(|(scheme, algorithms)| (scheme, &*algorithms.leak())).collect();
    WebPkiSupportedAlgorithms { all: all_algorithms.leak(), mapping: mapping.leak() }
}

/// Loads the key of a client certificate.
pub(super) fn load_private_key(key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
    let p521_key = match &key {
        PrivateKeyDer::Pkcs8(key) => SecretKey::from_pkcs8_der(key.secret_pkcs8_der()).ok(),
        PrivateKeyDer::Sec1(key) => SecretKey::from_sec1_der(key.secret_sec1_der()).ok(),
        _ => None,
    };
    let load_result = PROVIDER.key_provider.load_private_key(key);
    load_result.or_else(|error| Ok(Arc::new(P521Signer(p521_key.ok_or(error)?.into())) as _))
}

/// One of ring's RSA-PSS algorithms, for a key whose type is `id-RSASSA-PSS` instead of `rsaEncryption`.
#[derive(Debug)]
struct PssKeyVerifier(Algorithm);

impl SignatureVerificationAlgorithm for PssKeyVerifier {
    fn verify_signature(&self, public_key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        self.0.verify_signature(public_key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        // The DER encoding of the OID 1.2.840.113549.1.1.10.
        AlgorithmIdentifier::from_slice(&[0x06, 0x09, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x01, 0x0a])
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.0.signature_alg_id()
    }
}

#[derive(Debug)]
enum P521Verifier {
    Sha256,
    Sha384,
    Sha512,
}

impl SignatureVerificationAlgorithm for P521Verifier {
    fn verify_signature(&self, public_key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let digest = match self {
            P521Verifier::Sha256 => Sha256::digest(message).to_vec(),
            P521Verifier::Sha384 => Sha384::digest(message).to_vec(),
            P521Verifier::Sha512 => Sha512::digest(message).to_vec(),
        };
        let key = VerifyingKey::from_sec1_bytes(public_key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        key.verify_prehash(&digest, &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self {
            P521Verifier::Sha256 => alg_id::ECDSA_SHA256,
            P521Verifier::Sha384 => alg_id::ECDSA_SHA384,
            P521Verifier::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

#[derive(Debug, Clone)]
struct P521Signer(p521::ecdsa::SigningKey);

impl SigningKey for P521Signer {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Signer {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: Signature = p521::ecdsa::signature::Signer::try_sign(&self.0, message)
            .map_err(|error| Error::General(format!("cannot sign with the P-521 key: {error}")))?;
        Ok(signature.to_der().as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}

/// The key exchange group for `ssl_ecdh_curve = secp521r1`. A TLS 1.2 server also uses a P-521 certificate only if the
/// client offers this group.
#[derive(Debug)]
struct P521Group;

impl SupportedKxGroup for P521Group {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let public_key = secret.public_key().to_sec1_point(false).as_bytes().to_vec();
        Ok(Box::new(P521KeyExchange { secret, public_key }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct P521KeyExchange {
    secret: EphemeralSecret,
    public_key: Vec<u8>,
}

impl ActiveKeyExchange for P521KeyExchange {
    fn complete(self: Box<Self>, peer_key: &[u8]) -> Result<SharedSecret, Error> {
        // TLS allows only the uncompressed point format, whose tag is 4.
        let peer_key = PublicKey::from_sec1_bytes(peer_key).ok().filter(|_| peer_key.starts_with(&[4]));
        let shared_secret = self.secret.diffie_hellman(&peer_key.ok_or(PeerMisbehaved::InvalidKeyShare)?);
        Ok(SharedSecret::from(&shared_secret.raw_secret_bytes()[..]))
    }

    fn pub_key(&self) -> &[u8] {
        &self.public_key
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
