//! Parsing of connection settings: libpq's syntax and precedence, and password redaction.

use pgjobd::postgres::config::settings::Settings;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::requests::{assert_contains, run_cli};

/// Returns the debug output of the parsed settings, or the error chain: everything that could be logged.
fn format_parse_result(text: &str, variables: &[(&str, &str)]) -> String {
    let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    match Settings::with_environment(Some(text), variables) {
        Ok(settings) => format!("{settings:?}"),
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn parses_libpq_connection_strings() {
    let variables = [("PGHOST", "env"), ("PGPORT", "7"), ("PGUSER", "eve")];
    for (text, expected) in [
        ("", "eve as eve on env:7"),
        ("shop", "shop as eve on env:7"),
        ("postgres://", "eve as eve on env:7"),
        ("\u{feff} PostgreSQL://al:p@ss?w@h/d%20b?SSLMODE=Require\r\n", "d b as al on h:7"),
        ("postgres://a:1,[::1],[::2]:3/d", "d as eve on a:1, [::1]:5432, [::2]:3"),
        ("postgres://a,b/d", "d as eve on a:7, b:7"),
        ("postgres://h?user=al@corp&port=9", "al@corp as al@corp on h:9"),
        ("postgres://%2Frun%2Fpg/d", "d as eve on /run/pg/.s.PGSQL.7"),
        ("postgres:///d?host=/run/pg&sslrootcert=system", "d as eve on /run/pg/.s.PGSQL.7"),
        (r"host = a,b port=1,2 dbname='it\'s so' user=a\ l", "it's so as a l on a:1, b:2"),
    ] {
        assert_eq!(format_parse_result(text, &variables), format!("Settings(database {expected})"), "{text}");
    }
}

#[test]
fn service_overrides_variables_but_not_connection_string() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}[shop]\r\n# ours\r\nhost=db\r\nuser = sam\r\n[other]\r\nport=1\r\n").unwrap();
    let variables = [("PGSERVICEFILE", file.path().to_str().unwrap()), ("PGHOST", "env"), ("PGDATABASE", "d")];
    assert_eq!(format_parse_result("service=shop user=al", &variables), "Settings(database d as al on db:5432)");
    assert!(format_parse_result("service=pgjobd-missing", &variables).contains("the service is not defined"));
}

#[test]
fn service_file_follows_libpq_rules() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text =
        "[shop] # live\nhost=first\nhost=second\n[nested]\nservice=shop\n[directory]\nldap://h/dc=x?a?one?(b=c)\n";
    std::fs::write(&file, text).unwrap();
    let variables = [("PGSERVICEFILE", file.path().to_str().unwrap()), ("PGUSER", "eve")];
    assert_eq!(format_parse_result("service=shop", &variables), "Settings(database eve as eve on first:5432)");
    assert!(format_parse_result("service=nested", &variables).contains("cannot name another service"));
    assert!(
        format_parse_result("service=directory", &variables)
            .contains("LDAP lookup of connection parameters is not supported")
    );
    let missing_path = format!("{}.missing", file.path().display());
    assert!(format_parse_result("service=shop", &[("PGSERVICEFILE", &missing_path)]).contains("does not exist"));
}

/// The parameters of libpq 18's `PQconndefaults`, each with a valid value.
#[test]
fn every_libpq_parameter_is_accepted_or_reported_unsupported() {
    let supported_pairs = "user=u password=p passfile=f channel_binding=require connect_timeout=1 dbname=d host=h hostaddr=::1 \
        port=1 client_encoding=UTF8 options=-cx=y application_name=a fallback_application_name=a keepalives=1 \
        keepalives_idle=1 keepalives_interval=1 keepalives_count=1 tcp_user_timeout=1 sslmode=require \
        sslnegotiation=postgres sslcompression=0 sslcert=f sslkey=f sslcertmode=require sslrootcert=f sslcrl=f \
        sslcrldir=f sslsni=0 min_protocol_version=3.0 max_protocol_version=latest ssl_min_protocol_version=TLSv1.2 \
        ssl_max_protocol_version=TLSv1.3 gssencmode=disable krbsrvname=postgres gsslib=gssapi gssdelegation=0 \
        replication=false target_session_attrs=read-write load_balance_hosts=random";
    assert_eq!(format_parse_result(supported_pairs, &[]), "Settings(database d as u on h:1)");

    let unsupported_pairs = "sslpassword=p requirepeer=u require_auth=md5 scram_client_key=k scram_server_key=k oauth_issuer=i \
        oauth_client_id=i oauth_client_secret=s oauth_scope=s sslkeylogfile=f sslnegotiation=direct gssencmode=require \
        min_protocol_version=3.2 ssl_max_protocol_version=TLSv1.1 replication=database";
    for pair in unsupported_pairs.split_whitespace() {
        let (error, key) = (format_parse_result(pair, &[("PGUSER", "eve")]), pair.split_once('=').unwrap().0);
        assert!(error.contains(key) && error.contains("is not supported"), "{pair}: {error}");
    }
}

#[test]
fn invalid_security_variable_is_rejected() {
    let variables = "PGSSLMODE PGSSLCERTMODE PGSSLNEGOTIATION PGSSLMINPROTOCOLVERSION PGSSLMAXPROTOCOLVERSION PGSSLSNI \
        PGCHANNELBINDING PGGSSENCMODE PGREQUIREAUTH PGREQUIREPEER PGMINPROTOCOLVERSION PGMAXPROTOCOLVERSION \
        PGTARGETSESSIONATTRS";
    for variable in variables.split_whitespace() {
        let output = format_parse_result("user=eve", &[(variable, "invalid")]);
        assert!(output.starts_with("invalid connection settings"), "{variable}: {output}");
    }
}

#[test]
fn non_utf8_variable_is_rejected() {
    use std::os::unix::ffi::OsStrExt;
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_pgjobd"));
    let socket_directory = tempfile::tempdir().unwrap();
    command.env_clear().env("PGHOST", socket_directory.path());
    command.env("PGSSLROOTCERT", std::ffi::OsStr::from_bytes(b"/caf\xe9.crt"));
    assert_contains(&run_cli(command, "jobs", 1), "PGSSLROOTCERT is not valid UTF-8");
}

#[test]
fn invalid_connection_string_has_specific_error() {
    for (text, expected_error) in [
        ("jdbc:postgresql://h/d", "must start with postgres://"),
        ("postgres://h/d?sslmdoe=require", "did you mean sslmode?"),
        ("postgres://al:pa/ss@h/d", "%2F"),
        ("postgres://h:65536", "port must be"),
        ("postgres://[::1/d", "IPv6"),
        ("host=a,b,c port=1,2", "each of the 3 hosts"),
        ("host=a,b hostaddr=127.0.0.1", "same number"),
        ("user='al", "closing quote"),
        ("sslmode=on", "verify-full"),
        ("sslmode=require sslrootcert=system", "needs sslmode=verify-full"),
        ("postgres://h?sslmode=", "sslmode is empty"),
        ("ssl_min_protocol_version=TLSv1.3 ssl_max_protocol_version=TLSv1.2", "is above"),
        ("connect_timeout=5s", "must be an integer"),
        ("requirepeer=postgres", "requirepeer is not supported"),
        ("target_session_attrs=standby", "writable primary"),
    ] {
        let error = format_parse_result(text, &[("PGUSER", "eve")]);
        assert!(error.contains(expected_error), "{text}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn arbitrary_input_parses_or_returns_error(text in r"(postgres://)?(host|port|user|[\[\]:/@?&=,%' \\]|[0-9a-f]|\PC){0,24}") {
        let output = format_parse_result(&text, &[("PGUSER", "eve")]);
        prop_assert!(output.starts_with("Settings(") || output.starts_with("invalid connection settings: "));
    }

    /// Inserts the password unescaped, as users do, into both valid and malformed connection strings.
    #[test]
    fn output_never_contains_password_fragment(
        password in r"[0-9]{0,2}([\[\]:/@?&=,%#' \\é]{0,2}ZQX){1,3}",
        template in prop::sample::select(vec![
            "postgres://al:{}@h/d", "postgres://al:{}@h:x", "postgres://al:{}@h?sslmode=require", "mysql://al:{}@h/d",
            "al:{}@h/d", "postgres://h/d?password={}", "postgres://h:1?password={}", "postgres://h?user=al?password={}",
            "host=h password={}", "password='{}' port=x", "user= password={}", "Host=h;Password={}",
            "dbname=postgres://al:{}@h",
        ]),
    ) {
        let output = format_parse_result(&template.replace("{}", &password), &[("PGUSER", "eve"), ("PGPASSWORD", &password)]);
        prop_assert!(!output.to_uppercase().contains("ZQX"), "{}", output);
    }
}
