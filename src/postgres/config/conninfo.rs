//! Parses libpq's formats for connection parameters: URLs, `key=value` strings, service files and `PG*` variables.
//!
//! An error never quotes the input, because a typo can put part of the password anywhere in it. tokio-postgres's own
//! parser supports no TLS parameters, and does not report which parameters were omitted.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;

use crate::domain::suggest::find_closest_match;

pub(super) type Environment = HashMap<String, String>;
pub(super) type ConnectionParameters = BTreeMap<&'static str, String>;

/// Each parameter of libpq 18, with the environment variable that provides its default.
const PARAMETER_KEYS: &[(&str, Option<&str>)] = &[
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("port", Some("PGPORT")),
    ("dbname", Some("PGDATABASE")),
    ("user", Some("PGUSER")),
    ("password", Some("PGPASSWORD")),
    ("passfile", Some("PGPASSFILE")),
    ("service", Some("PGSERVICE")),
    ("options", Some("PGOPTIONS")),
    ("application_name", Some("PGAPPNAME")),
    ("fallback_application_name", None),
    ("client_encoding", Some("PGCLIENTENCODING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_count", None),
    ("tcp_user_timeout", None),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslsni", Some("PGSSLSNI")),
    ("sslcompression", Some("PGSSLCOMPRESSION")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("sslpassword", None),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("sslkeylogfile", None),
    ("requiressl", None),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION")),
    ("krbsrvname", Some("PGKRBSRVNAME")),
    ("gsslib", Some("PGGSSLIB")),
    ("gssdelegation", Some("PGGSSDELEGATION")),
    ("replication", None),
    ("scram_client_key", None),
    ("scram_server_key", None),
    ("oauth_issuer", None),
    ("oauth_client_id", None),
    ("oauth_client_secret", None),
    ("oauth_scope", None),
];

/// libpq rejects an empty value for these keys. Treating it as the default would override a stricter `PG*` variable.
const NON_EMPTY_KEYS: [&str; 4] = ["sslmode", "sslcertmode", "channel_binding", "gssencmode"];

/// Whether the environment variable `name` affects the parameters.
pub(super) fn is_connection_variable(name: &str) -> bool {
    ["HOME", "PGSERVICEFILE", "PGSYSCONFDIR", "PGREQUIRESSL"].contains(&name)
        || PARAMETER_KEYS.iter().any(|(_, variable)| *variable == Some(name))
}

const ENCODING_HINT: &str = "in a URL, write a password's / @ % as %2F %40 %25";

/// Returns the effective parameters, none of them empty. `text` takes precedence over the service, and the service over
/// `environment`.
pub(super) fn resolve_parameters(text: &str, environment: &Environment) -> Result<ConnectionParameters> {
    let mut parameters = parse_connection_string(text.trim_start_matches('\u{feff}').trim())?;
    if let Some(name) = parameters.get("service").or(environment.get("PGSERVICE")).filter(|name| !name.is_empty()) {
        for (key, value) in read_service(name, environment)? {
            parameters.entry(key).or_insert(value);
        }
    }
    for key in NON_EMPTY_KEYS {
        ensure!(parameters.get(key).is_none_or(|value| !value.is_empty()), "{key} is empty: set a value, or remove it");
    }
    for (key, variable) in PARAMETER_KEYS {
        if let Some(value) = variable.and_then(|variable| environment.get(variable)) {
            parameters.entry(key).or_insert_with(|| value.clone());
        }
    }
    parameters.retain(|_, value| !value.is_empty());
    if environment.get("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
        parameters.entry("sslmode").or_insert_with(|| "require".to_owned());
    }
    for (key, value) in &parameters {
        // Hosts, names and paths appear in error messages, so a value that includes the password is rejected here.
        let contains_other_settings = value.to_ascii_lowercase().contains("password=") || value.contains("://");
        ensure!(
            !contains_other_settings || ["password", "options"].contains(key),
            "the value of {key} contains other settings: separate them with a space, or with & in a URL"
        );
    }
    Ok(parameters)
}

fn parse_connection_string(text: &str) -> Result<ConnectionParameters> {
    match text.split_once("://") {
        Some((scheme, rest)) if ["postgres", "postgresql"].contains(&scheme.to_ascii_lowercase().as_str()) => {
            parse_url(rest)
        }
        Some((scheme, _)) if !scheme.contains('=') => bail!("a URL must start with postgres:// or postgresql://"),
        _ if text.is_empty() || text.contains('=') => parse_key_value_pairs(text),
        _ if text.contains([':', '@']) => bail!("expected postgres://user@host/database or key=value pairs"),
        _ => Ok(ConnectionParameters::from([("dbname", text.to_owned())])),
    }
}

fn parse_key(name: &str) -> Result<&'static str> {
    find_known_key(name).ok_or_else(|| match find_closest_match(name, PARAMETER_KEYS.iter().map(|(key, _)| *key)) {
        Some(key) => anyhow!("a parameter's name is unknown; did you mean {key}?"),
        None => anyhow!("a parameter's name is unknown: use libpq's, such as host, dbname or sslmode"),
    })
}

/// Translates the deprecated `requiressl` to `sslmode`, as libpq does.
fn parse_parameter(name: &str, value: String) -> Result<(&'static str, String)> {
    Ok(match parse_key(name)? {
        "requiressl" => ("sslmode", if value.starts_with('1') { "require" } else { "prefer" }.to_owned()),
        key => (key, value),
    })
}

fn find_known_key(name: &str) -> Option<&'static str> {
    PARAMETER_KEYS.iter().map(|(key, _)| *key).find(|key| key.eq_ignore_ascii_case(name.trim()))
}

fn parse_url(text: &str) -> Result<ConnectionParameters> {
    let mut parameters = ConnectionParameters::new();
    let (credentials, rest) = split_credentials(text);
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
    ensure!(!database.contains('@'), "there is an @ after the first /: {ENCODING_HINT}");
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(split_host_and_port).collect::<Result<_>>()?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    for (key, value) in
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)]
    {
        if !value.is_empty() && (key, value.trim_matches(',')) != ("port", "") {
            parameters.insert(key, decode_percent_escapes(value)?);
        }
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        if pair == "ssl=true" {
            parameters.insert("sslmode", "require".to_owned());
            continue;
        }
        let (name, value) =
            pair.split_once('=').with_context(|| format!("a parameter has no value: {ENCODING_HINT}"))?;
        parameters.extend([parse_parameter(&decode_percent_escapes(name)?, decode_percent_escapes(value)?)?]);
    }
    Ok(parameters)
}

/// Splits `text` at the `@` that ends the credentials. As in libpq, a password may contain an unescaped `?`, so only a
/// `?` that precedes a known parameter ends the search for `@`.
fn split_credentials(text: &str) -> (&str, &str) {
    let starts_query =
        |index: &usize| text[index + 1..].split_once('=').is_some_and(|(name, _)| find_known_key(name).is_some());
    let query = text.match_indices('?').map(|(index, _)| index).find(starts_query);
    let search_limit = text.find('/').into_iter().chain(query).min().unwrap_or(text.len());
    text[..search_limit].rfind('@').map_or(("", text), |index| (&text[..index], &text[index + 1..]))
}

fn split_host_and_port(server: &str) -> Result<(&str, &str)> {
    let Some(bracketed_host) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    let parts = bracketed_host.split_once("]:").or_else(|| Some((bracketed_host.strip_suffix(']')?, "")));
    parts.context("an IPv6 address is written as [::1] or [::1]:5432")
}

fn decode_percent_escapes(text: &str) -> Result<String> {
    let decoded_text =
        percent_decode_str(text).decode_utf8().map_err(|_| anyhow!("a % escape is not UTF-8: {ENCODING_HINT}"))?;
    Ok(decoded_text.into_owned())
}

fn parse_key_value_pairs(mut text: &str) -> Result<ConnectionParameters> {
    let mut parameters = ConnectionParameters::new();
    while !text.is_empty() {
        let (name, rest) =
            text.split_once('=').context("a parameter has no =: put a value with spaces in single quotes")?;
        let rest = rest.trim_start();
        let is_quoted = rest.starts_with('\'');
        let mut characters = rest[usize::from(is_quoted)..].chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if is_quoted => break,
                Some(character) if is_quoted || !character.is_whitespace() => value.push(character),
                None if is_quoted => bail!("a quoted value has no closing quote"),
                _ => break,
            }
        }
        parameters.extend([parse_parameter(name, value)?]);
        text = characters.as_str().trim_start();
    }
    Ok(parameters)
}

fn read_service(name: &str, environment: &Environment) -> Result<ConnectionParameters> {
    let get_path_variable = |variable| environment.get(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let explicit_file = get_path_variable("PGSERVICEFILE");
    if let Some(file) = &explicit_file {
        ensure!(file.exists(), "PGSERVICEFILE names {}, which does not exist", file.display());
    }
    let user_file = explicit_file.or_else(|| Some(get_path_variable("HOME")?.join(".pg_service.conf")));
    let system_file =
        get_path_variable("PGSYSCONFDIR").unwrap_or_else(|| "/etc/postgresql-common".into()).join("pg_service.conf");
    let section_header = format!("[{name}]");
    for file in user_file.into_iter().chain([system_file]).filter(|file| file.exists()) {
        let text = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        if lines.any(|line| line.starts_with(&section_header)) {
            let section = lines.take_while(|line| !line.starts_with('['));
            return parse_service_section(section).with_context(|| format!("in {}", file.display()));
        }
    }
    bail!("the service is not defined in PGSERVICEFILE, ~/.pg_service.conf or PGSYSCONFDIR/pg_service.conf")
}

/// As in libpq, the first value of a repeated parameter counts.
fn parse_service_section<'a>(lines: impl Iterator<Item = &'a str>) -> Result<ConnectionParameters> {
    let mut parameters = ConnectionParameters::new();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        ensure!(!line.starts_with("ldap"), "LDAP lookup of connection parameters is not supported");
        let (name, value) = line.split_once('=').context("a line has no =")?;
        let (key, value) = parse_parameter(name, value.trim().to_owned())?;
        ensure!(key != "service", "a service cannot name another service");
        parameters.entry(key).or_insert(value);
    }
    Ok(parameters)
}
