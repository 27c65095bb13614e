//! TLS against a real server, with certificates that openssl makes as PostgreSQL's manual describes.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use pgjobd::postgres::config::settings::Settings;
use tempfile::TempDir;

use super::login::{ask, assert_cancels, assert_refused, settings, write_with_mode};
use crate::support::postgres::{Postgres, run};

const ENCRYPTED: &str = "select ssl from pg_stat_ssl where pid = pg_backend_pid()";
pub const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";

pub struct TestDatabase {
    pub postgres: Postgres,
    files: TempDir,
}

impl TestDatabase {
    /// A server whose certificate is for db.test, signed by ca.crt.
    pub fn new() -> TestDatabase {
        let test_db = TestDatabase { postgres: Postgres::private(), files: tempfile::tempdir().unwrap() };
        test_db.self_sign("ca", "authority");
        test_db.issue("server", "unused.test", Some("subjectAltName=DNS:db.test"));
        test_db.postgres.psql("postgres", "alter system set ssl = on");
        test_db.postgres.psql("postgres", "alter system set ssl_ca_file = 'ca.crt'");
        test_db.serve("server");
        test_db
    }

    pub fn openssl(&self, arguments: &str) {
        run(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&self.files));
    }

    pub fn self_sign(&self, file: &str, name: &str) {
        self.openssl(&format!("req -x509 {NEW_KEY} -subj /CN={name} -keyout {file}.key -out {file}.crt"));
    }

    /// Without an extension, OpenSSL before 3.2 makes an X.509 version 1 certificate.
    pub fn issue(&self, file: &str, name: &str, extension: Option<&str>) {
        self.openssl(&format!("req -new {NEW_KEY} -subj /CN={name} -keyout {file}.key -out request"));
        fs::write(self.files.path().join("extension"), extension.unwrap_or_default()).unwrap();
        let extension = if extension.is_some() { "-extfile extension" } else { "" };
        self.openssl(&format!(
            "x509 -req -in request -CA ca.crt -CAkey ca.key -CAcreateserial {extension} -out {file}.crt"
        ));
    }

    /// Writes `file`, a list in which `signer` revokes these certificates. `more` is for `openssl ca -gencrl`.
    pub fn revoke(&self, file: &str, signer: &str, certificates: &[&str], more: &str) {
        let config = "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ndefault_md = sha256\ndefault_crl_days = 30\n";
        let numbered = format!("{config}crlnumber = number\n");
        for (file, text) in [("old.cnf", config), ("ca.cnf", &numbered), ("index", ""), ("number", "01\n")] {
            fs::write(self.files.path().join(file), text).unwrap();
        }
        let ca = format!("ca -config ca.cnf -cert {signer}.crt -keyfile {signer}.key");
        certificates.iter().for_each(|certificate| self.openssl(&format!("{ca} -revoke {certificate}.crt")));
        self.openssl(&format!("{ca} -gencrl -out {file} {more}"));
    }

    fn join(&self, file: &str, parts: &[&str]) {
        let read = |part: &&str| fs::read(self.files.path().join(part)).unwrap();
        fs::write(self.files.path().join(file), parts.iter().flat_map(read).collect::<Vec<_>>()).unwrap();
    }

    pub fn serve(&self, file: &str) {
        let data = self.postgres.data_folder();
        let (certificate, key) = (format!("{file}.crt"), format!("{file}.key"));
        for (from, to) in [("ca.crt", "ca.crt"), (&certificate, "server.crt"), (&key, "server.key")] {
            write_with_mode(&data.join(to), fs::read(self.files.path().join(from)).unwrap(), 0o600);
            chown(data.join(to), Some(data.metadata().unwrap().uid()), None).unwrap();
        }
        self.postgres.reload();
    }

    /// `~` stands for the folder with the certificates.
    pub fn settings(&self, more: &str) -> Settings {
        settings(&self.pairs(more))
    }

    fn pairs(&self, more: &str) -> String {
        let more = more.replace('~', self.files.path().to_str().unwrap());
        format!("host=db.test hostaddr=127.0.0.1 port={} user=postgres dbname=postgres {more}", self.postgres.port())
    }

    /// We and psql, with the folder as home, must both connect, or else both refuse: we with these words.
    async fn assert_as_libpq(&self, more: &str, complaint: Option<&str>) {
        let (pairs, home) =
            (self.pairs(&format!("connect_timeout=60 {more}")), self.files.path().display().to_string());
        let psql = self.postgres.client_program("psql").env("HOME", &home).args(["-Xc", "select", &pairs]).output();
        assert_eq!(psql.as_ref().unwrap().status.success(), complaint.is_none(), "{more}: {psql:?}");
        let ours = Settings::with_environment(Some(&pairs), [("HOME".into(), home)]).unwrap();
        match complaint {
            Some(words) => assert_refused(&ours, words).await,
            None => assert_eq!(ask(&ours, ENCRYPTED).await, "true", "{more}"),
        }
    }

    #[track_caller]
    pub fn assert_psql_encrypts(&self, more: &str) {
        let mut psql = self.postgres.client_program("psql");
        assert_eq!(
            run(psql.env("HOME", self.files.path()).args(["-XAtc", ENCRYPTED, &self.pairs(more)])),
            "t",
            "{more}"
        );
    }

    pub async fn encrypts(&self, more: &str) -> bool {
        ask(&self.settings(more), ENCRYPTED).await == "true"
    }
}

#[tokio::test]
async fn checks_the_server_as_far_as_sslmode_asks() {
    let test_db = TestDatabase::new();
    test_db.self_sign("stranger", "stranger");
    assert!(test_db.encrypts("sslmode=verify-full sslrootcert=~/ca.crt").await);
    assert!(test_db.encrypts("sslmode=verify-ca sslrootcert=~/ca.crt host=wrong.test").await);
    assert!(test_db.encrypts("sslmode=require host=wrong.test").await);
    for (more, complaint) in [
        ("sslmode=verify-full sslrootcert=~/ca.crt host=wrong.test", "not valid for name \"wrong.test\""),
        ("sslmode=verify-full sslrootcert=~/ca.crt host=unused.test", "not valid for name \"unused.test\""),
        ("sslmode=verify-full sslrootcert=~/stranger.crt", "no certificate in sslrootcert signed"),
        ("sslmode=verify-ca sslrootcert=~/stranger.crt", "no certificate in sslrootcert signed"),
        ("sslmode=require sslrootcert=~/stranger.crt", "no certificate in sslrootcert signed"),
        ("sslrootcert=system", "no certificate in sslrootcert signed"),
        ("sslmode=verify-ca", "set sslrootcert"),
        ("sslmode=require sslrootcert=~/missing.crt", "missing.crt"),
    ] {
        assert_refused(&test_db.settings(more), complaint).await;
    }

    let renewed = test_db.settings("sslmode=verify-full sslrootcert=~/stranger.crt");
    assert_refused(&renewed, "TLS failed").await;
    let root = fs::read_to_string(test_db.files.path().join("ca.crt")).unwrap();
    fs::write(test_db.files.path().join("stranger.crt"), format!("\u{feff}{}", root.replace('\n', "\r\n"))).unwrap();
    assert_cancels(&renewed).await;
}

#[tokio::test]
async fn accepts_home_made_certificates() {
    let test_db = TestDatabase::new();
    test_db.self_sign("own", "*.db.test");
    test_db.serve("own");
    assert!(test_db.encrypts("sslmode=verify-full sslrootcert=~/own.crt host=a.db.test").await);
    assert_refused(&test_db.settings("sslmode=verify-full sslrootcert=~/own.crt host=a.b.db.test"), "not valid for")
        .await;
    assert_refused(&test_db.settings("sslmode=verify-ca sslrootcert=~/ca.crt"), "TLS failed").await;

    test_db.issue("named", "db.test", Some("basicConstraints=CA:false"));
    test_db.serve("named");
    assert!(test_db.encrypts("sslmode=verify-full sslrootcert=~/ca.crt").await);

    test_db.issue("old", "db.test", None);
    test_db.serve("old");
    assert!(test_db.encrypts("sslmode=require").await);
}

#[tokio::test]
async fn refuses_a_revoked_certificate() {
    let test_db = TestDatabase::new();
    test_db.self_sign("stranger", "stranger");
    test_db.issue("other", "other", Some("basicConstraints=CA:false"));
    for folder in ["clean", "both", "empty", ".postgresql"] {
        fs::create_dir(test_db.files.path().join(folder)).unwrap();
    }
    let since_2020 = "-crl_lastupdate 20200101000000Z -crl_nextupdate";
    test_db.revoke("clean/list.crl", "ca", &["other"], &format!("{since_2020} 20990101000000Z"));
    test_db.revoke("expired.crl", "ca", &[], &format!("{since_2020} 20200201000000Z"));
    test_db.revoke("revoked.crl", "ca", &["other", "server"], "");
    test_db.revoke("stranger.crl", "stranger", &[], "");
    test_db.revoke("old.crl", "ca", &["server"], "-config old.cnf");
    test_db.join("three.crl", &["stranger.crl", "clean/list.crl", "revoked.crl"]);
    test_db.join("both/a.crl", &["clean/list.crl"]);
    test_db.join("both/b.crl", &["revoked.crl"]);
    test_db.openssl("rehash clean both");

    let full = |more: &str| format!("sslmode=verify-full sslrootcert=~/ca.crt {more}");
    for (more, complaint) in [
        ("sslcrl=~/clean/list.crl", None),
        ("sslcrldir=~/clean", None),
        ("sslcrl=~/stranger.crl sslcrldir=~/clean", None),
        ("sslcrldir=~/clean host=wrong.test", Some("not valid for name")),
        ("sslcrldir=~/clean host=wrong.test sslmode=verify-ca", None),
        ("sslcrl=~/revoked.crl", Some("has been revoked")),
        ("sslcrl=~/revoked.crl host=wrong.test sslmode=require", Some("has been revoked")),
        ("sslcrl=~/three.crl", Some("has been revoked")),
        ("sslcrldir=~/both", Some("has been revoked")),
        ("sslcrl=~/expired.crl", Some("revocation list expired")),
        ("sslcrl=~/stranger.crl", Some("has no list")),
        ("sslcrl=~/old.crl", Some("crlnumber")),
        ("sslcrldir=~/empty", Some("openssl rehash")),
    ] {
        test_db.assert_as_libpq(&full(more), complaint).await;
    }
    test_db.assert_as_libpq("sslmode=require sslcrl=~/revoked.crl", None).await;
    assert_refused(&test_db.settings(&full("sslcrl=~/missing.crl")), "missing.crl").await;
    assert_refused(&test_db.settings(&full("sslcrl=~/ca.crt")), "holds no revocation list").await;

    let renewed = test_db.settings(&full("sslcrl=~/clean/list.crl"));
    assert_eq!(ask(&renewed, ENCRYPTED).await, "true");
    let list = fs::read_to_string(test_db.files.path().join("revoked.crl")).unwrap();
    fs::write(test_db.files.path().join("clean/list.crl"), format!("\u{feff}{}", list.replace('\n', "\r\n"))).unwrap();
    assert_refused(&renewed, "has been revoked").await;

    test_db.join(".postgresql/root.crl", &["revoked.crl"]);
    let home = [("HOME".into(), test_db.files.path().display().to_string())];
    assert_refused(&Settings::with_environment(Some(&test_db.pairs(&full(""))), home).unwrap(), "has been revoked")
        .await;
    // Before version 15, libpq takes the home folder from the account and not from HOME.
    if ask(
        &test_db.settings(&full("sslcrl=~/both/a.crl")),
        "(current_setting('server_version_num')::integer >= 150000)",
    )
    .await
        == "true"
    {
        test_db.assert_as_libpq(&full(""), Some("has been revoked")).await;
    }
    test_db.assert_as_libpq(&full("sslcrl=~/both/a.crl"), None).await;
}

#[tokio::test]
async fn refuses_a_revoked_intermediate_even_among_the_roots() {
    let test_db = TestDatabase::new();
    test_db.issue("middle", "middle", Some("basicConstraints=CA:true"));
    test_db.openssl(&format!(
        "req -x509 {NEW_KEY} -subj /CN=db.test -CA middle.crt -CAkey middle.key -addext basicConstraints=CA:false \
         -keyout chain.key -out leaf.crt"
    ));
    test_db.join("chain.crt", &["leaf.crt", "middle.crt"]);
    test_db.join("roots.crt", &["ca.crt", "middle.crt"]);
    test_db.serve("chain");
    test_db.revoke("middle.crl", "middle", &[], "");
    for (revoked, complaint) in [(&[][..], None), (&["middle"], Some("has been revoked"))] {
        test_db.revoke("ca.crl", "ca", revoked, "");
        test_db.join("all.crl", &["ca.crl", "middle.crl"]);
        for roots in ["ca.crt", "roots.crt"] {
            test_db
                .assert_as_libpq(&format!("sslmode=verify-full sslrootcert=~/{roots} sslcrl=~/all.crl"), complaint)
                .await;
        }
    }
}

#[tokio::test]
async fn allow_and_prefer_follow_the_server() {
    let test_db = TestDatabase::new();
    assert!(test_db.encrypts("").await);
    assert!(!test_db.encrypts("sslmode=allow").await);
    test_db.postgres.set_hba("hostssl all all 127.0.0.1/32 trust");
    assert!(test_db.encrypts("sslmode=allow").await);
    assert_refused(&test_db.settings("sslmode=disable"), "no pg_hba.conf entry").await;
    test_db.postgres.set_hba("hostnossl all all 127.0.0.1/32 trust");
    assert!(!test_db.encrypts("sslmode=prefer").await);
    assert_refused(&test_db.settings("sslmode=require"), "no pg_hba.conf entry").await;
}

#[tokio::test]
async fn binds_the_password_to_the_channel() {
    let test_db = TestDatabase::new();
    test_db.postgres.psql("postgres", "alter role postgres password 'sesame'");
    let bound = test_db.settings("password=sesame channel_binding=require");
    assert_refused(&bound, "channel binding").await;
    test_db.postgres.set_hba("host all all 127.0.0.1/32 scram-sha-256");
    assert_eq!(ask(&bound, ENCRYPTED).await, "true");
    assert_cancels(&bound).await;
    assert_refused(&test_db.settings("password=sesame channel_binding=require sslmode=disable"), "channel binding")
        .await;
}

#[tokio::test]
async fn a_role_shows_its_own_certificate_or_else_the_daemons() {
    let test_db = TestDatabase::new();
    let roles = ["daemon", "tenant", "mapped", "../outside"];
    test_db.postgres.psql("postgres", &roles.map(|role| format!("create role \"{role}\" login;")).concat());
    fs::create_dir(test_db.files.path().join("own")).unwrap();
    for (file, name) in [("own/client", "daemon"), ("own/tenant", "tenant"), ("outside", "outside")] {
        test_db.issue(file, name, None);
    }
    let map = "m daemon daemon\nm daemon mapped\nm tenant tenant\nm outside ../outside\n";
    fs::write(test_db.postgres.data_folder().join("pg_ident.conf"), map).unwrap();
    test_db.postgres.set_hba("hostssl all all 127.0.0.1/32 cert map=m");

    let own = test_db.settings("user=daemon sslmode=require sslcert=~/own/client.crt sslkey=~/own/client.key");
    let shown = "select client_dn from pg_stat_ssl where pid = pg_backend_pid()";
    assert_eq!(ask(&own, shown).await, "/CN=daemon");
    assert_eq!(ask(&own.as_login("tenant", None), shown).await, "/CN=tenant");
    assert_eq!(ask(&own.as_login("mapped", None), shown).await, "/CN=daemon");
    assert_refused(&own.as_login("../outside", None), "certificate authentication failed").await;
    assert_refused(&test_db.settings("user=daemon sslmode=require"), "requires a valid client certificate").await;

    let key = test_db.files.path().join("own/client.key");
    write_with_mode(&key, fs::read(&key).unwrap(), 0o644);
    assert_refused(&own, "others can read the key").await;
}

#[tokio::test]
async fn sslcertmode_decides_whether_the_client_certificate_is_sent() {
    let test_db = TestDatabase::new();
    test_db.issue("client", "client", None);
    let with_certificate = |more: &str| test_db.settings(&format!("sslcert=~/client.crt sslkey=~/client.key {more}"));
    let client_name_sql = "select coalesce(client_dn, 'none') from pg_stat_ssl where pid = pg_backend_pid()";
    for (more, expected) in [
        ("sslcertmode=disable", "none"),
        ("sslcertmode=allow", "/CN=client"),
        ("sslcertmode=require", "/CN=client"),
        ("sslcertmode=require sslmode=allow", "/CN=client"),
    ] {
        assert_eq!(ask(&with_certificate(more), client_name_sql).await, expected, "{more}");
    }
    assert_refused(&test_db.settings("sslcertmode=require"), "needs a client certificate").await;
    assert_refused(&with_certificate("sslcertmode=require sslmode=disable"), "without TLS sends no certificate").await;

    test_db.postgres.psql("postgres", "alter system reset ssl_ca_file");
    test_db.postgres.reload();
    let pairs = test_db.pairs("sslcert=~/client.crt sslkey=~/client.key");
    let from_variable = Settings::with_environment(Some(&pairs), [("PGSSLCERTMODE".into(), "require".into())]).unwrap();
    assert_refused(&from_variable, "did not request a client certificate").await;
}

#[tokio::test]
async fn the_tls_version_stays_within_the_configured_range() {
    let test_db = TestDatabase::new();
    test_db.postgres.psql("postgres", "alter system set ssl_min_protocol_version = 'TLSv1.3'");
    test_db.postgres.reload();
    let variables = [("PGSSLMAXPROTOCOLVERSION".into(), "TLSv1.2".into())];
    assert_refused(&Settings::with_environment(Some(&test_db.pairs("")), variables).unwrap(), "TLS version").await;
    assert!(test_db.encrypts("ssl_min_protocol_version=TLSv1.3").await);
}
