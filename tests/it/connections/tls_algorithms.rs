//! Key types, certificate versions and TLS versions: each either encrypts or fails, and never silently uses plaintext.

use super::login::{assert_refused, query_value};
use super::tls::{P256_KEY, TlsServer};

const P521_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:secp521r1 -nodes";
const TLS_VERSION_SQL: &str = "select version from pg_stat_ssl where pid = pg_backend_pid()";

fn create_self_signed(server: &TlsServer, file: &str, key_options: &str) {
    server.run_openssl(&format!("req -x509 {key_options} -subj /CN=db.test -keyout {file}.key -out {file}.crt"));
}

/// Writes `old.crt`, a version 1 certificate for db.test that `issuer` has signed.
fn issue_version1(server: &TlsServer, issuer: &str) {
    server.run_openssl(&format!("req -new {P256_KEY} -subj /CN=db.test -keyout old.key -out request"));
    // Since OpenSSL 3.2 the default is version 3, and `req -x509v1` exists.
    let help = std::process::Command::new("openssl").args(["req", "-help"]).output().unwrap();
    let has_flag = String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("-x509v1");
    let command = if has_flag { "req -x509v1 -config /dev/null" } else { "x509 -req" };
    server.run_openssl(&format!("{command} -in request -CA {issuer}.crt -CAkey {issuer}.key -out old.crt"));
    server.install_certificate("old");
}

async fn assert_encrypts_with_both_versions(server: &TlsServer, extra_options: &str) {
    for version in ["TLSv1.2", "TLSv1.3"] {
        let settings = server.build_settings(&format!("{extra_options} ssl_max_protocol_version={version}"));
        assert_eq!(
            query_value(&settings, &format!("coalesce(({TLS_VERSION_SQL}), 'plaintext')")).await,
            version,
            "{extra_options}"
        );
    }
}

#[tokio::test]
async fn p521_works_for_server_keys_authorities_key_exchange_and_client_keys() {
    let server = TlsServer::new();
    create_self_signed(&server, "own", P521_KEY);
    server.install_certificate("own");
    assert_encrypts_with_both_versions(&server, "").await;

    server.run_openssl(&format!("req -x509 {P521_KEY} -subj /CN=authority -keyout ca.key -out ca.crt"));
    for digest in ["sha256", "sha384", "sha512"] {
        create_self_signed(
            &server,
            "leaf",
            &format!("{P521_KEY} -CA ca.crt -CAkey ca.key -{digest} -addext basicConstraints=CA:false"),
        );
        server.install_certificate("leaf");
        assert_encrypts_with_both_versions(&server, "sslmode=verify-full sslrootcert=~/ca.crt").await;
    }
    server.run_openssl(&format!("req -x509 {P521_KEY} -subj /CN=authority -keyout forged.key -out forged.crt"));
    assert_refused(&server.build_settings("sslmode=verify-ca sslrootcert=~/forged.crt"), "BadSignature").await;

    // PostgreSQL 18 renamed ssl_ecdh_curve to ssl_groups, and still accepts the old name.
    server.postgres.run_psql("postgres", "alter system set ssl_ecdh_curve = 'secp521r1'");
    server.postgres.set_hba("hostssl all all 127.0.0.1/32 trust clientcert=verify-ca");
    assert_encrypts_with_both_versions(&server, "sslcert=~/leaf.crt sslkey=~/leaf.key").await;
}

#[tokio::test]
async fn version_1_certificate_is_encrypted_and_verified() {
    let server = TlsServer::new();
    issue_version1(&server, "ca");
    for extra_options in ["", "sslrootcert=~/ca.crt", "sslmode=verify-full sslrootcert=~/ca.crt"] {
        assert_encrypts_with_both_versions(&server, extra_options).await;
    }
    server.create_self_signed_certificate("forged", "authority");
    server.create_self_signed_certificate("untrusted", "untrusted");
    server.write_crl("clean.crl", "ca", &[], "");
    for (extra_options, expected_error) in [
        ("sslmode=verify-full sslrootcert=~/ca.crt host=wrong.test", "not valid for name"),
        ("sslmode=verify-ca sslrootcert=~/forged.crt", "BadSignature"),
        ("sslmode=verify-ca sslrootcert=~/untrusted.crt", "must be in sslrootcert"),
        ("sslrootcert=~/ca.crt sslcrl=~/clean.crl", "version 3"),
    ] {
        assert_refused(&server.build_settings(extra_options), expected_error).await;
    }

    server.issue_certificate("leaf", "leaf", Some("basicConstraints=CA:false"));
    server.issue_certificate(
        "limited",
        "limited",
        Some("basicConstraints=CA:true\nnameConstraints=permitted;DNS:other.test"),
    );
    for issuer in ["leaf", "limited"] {
        issue_version1(&server, issuer);
        assert_refused(
            &server.build_settings(&format!("sslmode=verify-full sslrootcert=~/{issuer}.crt")),
            "TLS failed",
        )
        .await;
    }
}

#[tokio::test]
async fn prefer_fails_if_only_rustls_cannot_negotiate() {
    let server = TlsServer::new();
    server.postgres.run_psql("postgres", "alter system set ssl_max_protocol_version = 'TLSv1.2'");
    create_self_signed(&server, "pss", "-newkey rsa-pss -pkeyopt rsa_keygen_bits:2048 -nodes");
    server.install_certificate("pss");
    server.assert_psql_encrypts("");
    assert_refused(&server.build_settings(""), "key type is not among those that pgjobd supports").await;

    create_self_signed(&server, "rsa", "-newkey rsa:2048 -nodes");
    server.postgres.run_psql("postgres", "alter system set ssl_ciphers = 'DHE-RSA-AES256-GCM-SHA384'");
    server.install_certificate("rsa");
    server.assert_psql_encrypts("");
    assert_refused(&server.build_settings(""), "ciphers").await;
}

#[tokio::test]
async fn prefer_fails_if_only_rustls_cannot_verify_chain() {
    let server = TlsServer::new();
    create_self_signed(
        &server,
        "leaf",
        &format!("{P256_KEY} -CA ca.crt -CAkey ca.key -sha224 -addext basicConstraints=CA:false"),
    );
    server.install_certificate("leaf");
    server.assert_psql_encrypts("sslrootcert=~/ca.crt");
    assert_refused(&server.build_settings("sslrootcert=~/ca.crt"), "UnsupportedSignatureAlgorithm").await;

    // OpenSSL matches an issuer's name regardless of case.
    server.run_openssl("req -x509 -key ca.key -subj /CN=AUTHORITY -out upper.crt");
    server.install_certificate("server");
    server.assert_psql_encrypts("sslrootcert=~/upper.crt");
    assert_refused(&server.build_settings("sslrootcert=~/upper.crt"), "its certificate cannot be used").await;
}

#[tokio::test]
async fn prefer_falls_back_to_plaintext_for_unknown_issuer_like_libpq() {
    let server = TlsServer::new();
    server.create_self_signed_certificate("untrusted", "untrusted");
    assert!(!server.is_encrypted("sslrootcert=~/untrusted.crt").await);
}

#[tokio::test]
async fn channel_binding_supports_each_signature_hash() {
    let server = TlsServer::new();
    server.postgres.run_psql("postgres", "alter role postgres password 'sesame'");
    server.postgres.set_hba("host all all 127.0.0.1/32 scram-sha-256");
    for key_options in [
        "-newkey rsa:2048 -nodes -sigopt rsa_padding_mode:pss",
        "-newkey rsa:2048 -nodes -sigopt rsa_padding_mode:pss -sha384",
        "-newkey rsa-pss -pkeyopt rsa_keygen_bits:2048 -nodes",
        "-newkey rsa-pss -pkeyopt rsa_keygen_bits:2048 -pkeyopt rsa_pss_keygen_md:sha512 \
         -pkeyopt rsa_pss_keygen_mgf1_md:sha512 -nodes -sha512",
        "-newkey rsa:2048 -nodes -sha1",
        &format!("{P256_KEY} -sha224"),
        &format!("{P521_KEY} -sha512"),
    ] {
        create_self_signed(&server, "own", key_options);
        server.install_certificate("own");
        assert!(server.is_encrypted("password=sesame channel_binding=require").await, "{key_options}");
    }
}
