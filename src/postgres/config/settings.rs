//! [`Settings`]: validated libpq connection parameters, with pgjobd's defaults.
//!
//! No message, `Debug` or `Display` shows a password, and a password is only ever sent for the role it was given for.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustls::SupportedProtocolVersion;
use socket2::TcpKeepalive;
use tokio_postgres::config::ChannelBinding;

use super::conninfo::{self, ConnectionParameters, Environment};
use crate::postgres::address::ServerAddress;
use crate::postgres::tls::client_config::{CertificateMode, RootSource, TlsMode, TlsSettings};
use crate::postgres::tls::revocation::CrlSource;

/// The characters that may separate a role from a pooler's routing suffix, as in Supavisor's `role.projectref`.
const SUFFIX_SEPARATORS: [char; 2] = ['.', '@'];

/// The candidate hosts, and the role and database to log in to. Cheap to clone.
#[derive(Clone)]
pub struct Settings {
    pub(in crate::postgres) server: Arc<ServerConfig>,
    /// `None` for the role of the configured `user`.
    role: Option<String>,
    database: String,
    /// Whether a job connection stays in a transaction for its whole lifetime. See `pooler::chain_transaction`.
    pub(in crate::postgres) pins_backend: bool,
}

/// The configuration and state that all logins to the same server share.
pub(in crate::postgres) struct ServerConfig {
    pub hosts: Vec<HostEntry>,
    /// `load_balance_hosts=random`.
    pub shuffles_hosts: bool,
    /// The index in `hosts` of the host that last accepted a login.
    pub last_successful_host_index: AtomicUsize,
    /// The address of the server that was last writable for the configured login.
    pub primary: Mutex<Option<ServerAddress>>,
    /// `target_session_attrs=read-write`.
    pub requires_read_write: bool,
    /// The configured login name, which `password` and the client certificate belong to.
    user: String,
    /// The suffix of `user` that is not part of the role's name, usually empty. Set by the first login at the latest.
    user_suffix: OnceLock<String>,
    database: String,
    password: Option<String>,
    pub passfile: Option<PathBuf>,
    pub options: Option<String>,
    pub application_name: String,
    pub channel_binding: ChannelBinding,
    pub connect_timeout: Duration,
    pub keepalive: Option<TcpKeepalive>,
    pub tcp_user_timeout: Duration,
    pub tls: TlsSettings,
}

#[derive(Clone)]
pub(in crate::postgres) struct HostEntry {
    /// A host name, an IP address, or the directory of a Unix socket.
    pub name: String,
    /// `hostaddr`: the address to connect to without resolving `name`.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Settings {
    /// Parses a URL or a `key=value` string. `PG*` variables provide the parameters that it omits.
    pub fn new(url: Option<&str>) -> Result<Settings> {
        let home = std::env::home_dir().map(|home| ("HOME".into(), home.into_os_string()));
        let mut variables = Vec::new();
        for (name, value) in std::env::vars_os().chain(home) {
            if let Some(name) = name.to_str().filter(|name| conninfo::is_connection_variable(name)) {
                let value = value.to_str().with_context(|| format!("the variable {name} is not valid UTF-8"))?;
                variables.push((name.to_owned(), value.to_owned()));
            }
        }
        Settings::with_environment(url, variables)
    }

    /// Like `new`, but reads `PG*` and `HOME` from `variables` instead of the process's environment.
    pub fn with_environment(
        url: Option<&str>,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Settings> {
        let environment: Environment = variables.into_iter().collect();
        let home = environment.get("HOME").map(Path::new);
        conninfo::resolve_parameters(url.unwrap_or(""), &environment)
            .and_then(|parameters| ParameterParser(parameters).build_settings(home))
            .context("invalid connection settings")
    }

    /// Returns the role name. Until a login has succeeded, the configured `user` is returned with any pooler suffix.
    pub fn user(&self) -> &str {
        self.role.as_deref().unwrap_or_else(|| self.server.get_configured_role())
    }

    pub fn database(&self) -> &str {
        &self.database
    }

    /// Returns settings for `role` and `database` on the same server. A role other than the configured one
    /// authenticates with its line of the password file, with a client certificate, or by peer authentication.
    pub fn with_login(&self, role: &str, database: Option<&str>) -> Settings {
        let database = database.unwrap_or(&self.database).to_owned();
        let role = (role != self.server.get_configured_role()).then(|| role.to_owned());
        Settings { server: self.server.clone(), role, database, pins_backend: self.pins_backend }
    }

    /// Sets `pins_backend`, so that job connections that commit nothing also work through a pooler in transaction mode.
    pub fn with_pinned_backend(self) -> Settings {
        Settings { pins_backend: true, ..self }
    }

    /// Returns settings for the configured role and database.
    pub(in crate::postgres) fn to_configured_login(&self) -> Settings {
        Settings { role: None, database: self.server.database.clone(), ..self.clone() }
    }

    pub(in crate::postgres) fn is_configured_login(&self) -> bool {
        self.role.is_none() && self.database == self.server.database
    }

    /// Returns the role, or `None` if it is the configured role.
    pub(in crate::postgres) fn get_role_override(&self) -> Option<&str> {
        self.role.as_deref()
    }

    /// Returns the `user` of the startup message: the role, with the configured user's suffix.
    pub(in crate::postgres) fn get_login_name(&self) -> String {
        match &self.role {
            Some(role) => format!("{role}{}", self.server.get_user_suffix()),
            None => self.server.user.clone(),
        }
    }

    /// Returns whether the configured `user` has been split into role and suffix.
    pub(in crate::postgres) fn is_role_resolved(&self) -> bool {
        self.server.user_suffix.get().is_some()
    }

    /// Derives the suffix from the `session_user` that a login as the configured `user` got.
    pub(in crate::postgres) fn record_session_user(&self, session_user: &str) {
        let suffix = self.server.user.strip_prefix(session_user).filter(|rest| rest.starts_with(SUFFIX_SEPARATORS));
        self.server.user_suffix.get_or_init(|| suffix.unwrap_or_default().to_owned());
    }

    pub(in crate::postgres) fn password(&self) -> Option<&str> {
        self.server.password.as_deref().filter(|_| self.get_role_override().is_none())
    }
}

impl ServerConfig {
    fn get_user_suffix(&self) -> &str {
        self.user_suffix.get().map_or("", String::as_str)
    }

    fn get_configured_role(&self) -> &str {
        self.user.strip_suffix(self.get_user_suffix()).unwrap_or(&self.user)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.server.hosts.iter().map(HostEntry::to_string).collect();
        write!(f, "database {} as {} on {}", self.database, self.get_login_name(), hosts.join(", "))
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Settings({self})")
    }
}

impl HostEntry {
    pub fn get_socket_path(&self) -> Option<PathBuf> {
        let is_directory = self.address.is_none() && self.name.starts_with('/');
        is_directory.then(|| Path::new(&self.name).join(format!(".s.PGSQL.{}", self.port)))
    }

    /// Returns whether `name`, the host field of a password file, matches this host. As in libpq, `localhost` also
    /// matches the default socket directory.
    pub fn matches_passfile_host(&self, name: &str) -> bool {
        name.eq_ignore_ascii_case(&self.name) || (name == "localhost" && self.name == get_default_socket_directory())
    }
}

impl fmt::Display for HostEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.get_socket_path() {
            Some(socket) => write!(f, "{}", socket.display()),
            None if self.name.contains(':') => write!(f, "[{}]:{}", self.name, self.port),
            None => write!(f, "{}:{}", self.name, self.port),
        }
    }
}

/// Returns libpq's compiled-in default: `/var/run/postgresql` in Linux distributions, `/tmp` in PostgreSQL's own build.
fn get_default_socket_directory() -> &'static str {
    if Path::new("/var/run/postgresql").is_dir() { "/var/run/postgresql" } else { "/tmp" }
}

const UNSUPPORTED_KEYS: [&str; 10] = [
    "sslpassword",
    "sslkeylogfile",
    "require_auth",
    "requirepeer",
    "scram_client_key",
    "scram_server_key",
    "oauth_issuer",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_scope",
];

/// Parameters that are supported only with the listed values, all of which every connection satisfies.
const RESTRICTED_KEYS: [(&str, &[&str]); 5] = [
    ("gssencmode", &["disable", "prefer"]),
    ("sslnegotiation", &["postgres"]),
    ("min_protocol_version", &["3.0"]),
    ("max_protocol_version", &["3.0", "3.2", "latest"]),
    ("replication", &["0", "false", "no", "off"]),
];

/// Validates connection parameters, and converts them to typed values.
struct ParameterParser(ConnectionParameters);

impl ParameterParser {
    fn build_settings(&self, home: Option<&Path>) -> Result<Settings> {
        self.reject_unsupported_parameters()?;
        let user = match self.get_string("user") {
            Some(user) => user,
            None => {
                let account = nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten();
                account.context("this process's account has no name: give a user, or set PGUSER")?.name
            }
        };
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(self.parse_positive_number("keepalives_idle", 5)?.into()))
            .with_interval(Duration::from_secs(self.parse_positive_number("keepalives_interval", 2)?.into()))
            .with_retries(self.parse_positive_number("keepalives_count", 5)?);
        let channel_binding_modes = [
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ];
        let application_name = self.get_string("application_name").or(self.get_string("fallback_application_name"));
        let database = self.get_string("dbname").unwrap_or_else(|| user.clone());
        let session_attrs_choices = [("any", false), ("read-write", true), ("primary", false)];
        let target = self
            .parse_choice("target_session_attrs", &session_attrs_choices)
            .context("pgjobd needs a writable primary")?;
        let server = ServerConfig {
            hosts: self.parse_hosts()?,
            shuffles_hosts: self
                .parse_choice("load_balance_hosts", &[("disable", false), ("random", true)])?
                .unwrap_or(false),
            last_successful_host_index: AtomicUsize::new(0),
            primary: Mutex::default(),
            requires_read_write: target.unwrap_or(false),
            user_suffix: if user.contains(SUFFIX_SEPARATORS) { OnceLock::new() } else { String::new().into() },
            user,
            database: database.clone(),
            password: self.get_string("password"),
            passfile: self.get_path("passfile", home, ".pgpass"),
            options: self.get_string("options"),
            application_name: application_name.unwrap_or_else(|| "pgjobd".to_owned()),
            channel_binding: self
                .parse_choice("channel_binding", &channel_binding_modes)?
                .unwrap_or(ChannelBinding::Prefer),
            connect_timeout: match self.parse_number("connect_timeout", 5)? {
                0 => Duration::MAX,
                seconds => Duration::from_secs(seconds.into()),
            },
            keepalive: (self.parse_number("keepalives", 1)? != 0).then_some(keepalive),
            tcp_user_timeout: Duration::from_millis(self.parse_number("tcp_user_timeout", 15_000)?.into()),
            tls: self.parse_tls_settings(home)?,
        };
        Ok(Settings { server: Arc::new(server), role: None, database, pins_backend: false })
    }

    /// Rejects unsupported parameters, since ignoring one would weaken the requested security or select another server.
    fn reject_unsupported_parameters(&self) -> Result<()> {
        for key in UNSUPPORTED_KEYS {
            ensure!(!self.0.contains_key(key), "{key} is not supported: remove it, or unset its PG variable");
        }
        for (key, values) in RESTRICTED_KEYS {
            let is_supported = |text: &String| values.iter().any(|value| value.eq_ignore_ascii_case(text.trim()));
            ensure!(
                self.0.get(key).is_none_or(is_supported),
                "this value of {key} is not supported: it must be one of: {}",
                values.join(", ")
            );
        }
        Ok(())
    }

    fn parse_hosts(&self) -> Result<Vec<HostEntry>> {
        let split_list = |key| self.0.get(key).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect());
        let (names, addresses, ports) = (split_list("host"), split_list("hostaddr"), split_list("port"));
        let host_count = names.len().max(addresses.len()).max(1);
        ensure!(
            [names.len(), addresses.len()].iter().all(|length| [0, host_count].contains(length)),
            "host and hostaddr must list the same number of servers"
        );
        ensure!(
            ports.len() <= 1 || ports.len() == host_count,
            "give one port, or one for each of the {host_count} hosts"
        );
        let parse_host = |index: usize| {
            let is_non_empty = |item: &&&str| !item.is_empty();
            let address = addresses.get(index).filter(is_non_empty);
            let name =
                names.get(index).filter(is_non_empty).or(address).map_or(get_default_socket_directory(), |name| name);
            ensure!(
                !name.contains('@'),
                "host contains an @: expected a host name, an IP address or a socket directory"
            );
            let port = ports.get(index).or(ports.first()).filter(is_non_empty).map_or(Ok(5432), |port| port.parse());
            Ok(HostEntry {
                name: name.to_owned(),
                address: address.map(|address| address.parse()).transpose().context("hostaddr is not an IP address")?,
                port: port.ok().filter(|port| *port != 0).context("port must be a number from 1 to 65535")?,
            })
        };
        (0..host_count).map(parse_host).collect()
    }

    fn parse_tls_settings(&self, home: Option<&Path>) -> Result<TlsSettings> {
        let modes = [
            ("disable", TlsMode::Disable),
            ("allow", TlsMode::Allow),
            ("prefer", TlsMode::Prefer),
            ("require", TlsMode::Require),
            ("verify-ca", TlsMode::VerifyCa),
            ("verify-full", TlsMode::VerifyFull),
        ];
        let mode = self.parse_choice("sslmode", &modes)?;
        let (mode, root_source) = match (self.0.get("sslrootcert").map(String::as_str), mode) {
            (Some("system"), None | Some(TlsMode::VerifyFull)) => (TlsMode::VerifyFull, Some(RootSource::System)),
            (Some("system"), _) => {
                bail!("sslrootcert=system needs sslmode=verify-full: anyone can get a public certificate")
            }
            (Some(file), _) => (mode.unwrap_or(TlsMode::Prefer), Some(RootSource::File(file.into()))),
            (None, _) => (
                mode.unwrap_or(TlsMode::Prefer),
                home.map(|home| RootSource::IfPresent(home.join(".postgresql/root.crt"))),
            ),
        };
        let crl_source = match ["sslcrl", "sslcrldir"].map(|key| self.0.get(key).map(PathBuf::from)) {
            [None, None] if matches!(root_source, Some(RootSource::System)) => None,
            [None, None] => home.map(|home| CrlSource::IfPresent(home.join(".postgresql/root.crl"))),
            [file, directory] => Some(CrlSource::Explicit { file, directory }),
        };
        let certificate_modes = [
            ("disable", CertificateMode::Disable),
            ("allow", CertificateMode::Allow),
            ("require", CertificateMode::Require),
        ];
        Ok(TlsSettings {
            mode,
            root_source,
            crl_source,
            certificate_mode: self.parse_choice("sslcertmode", &certificate_modes)?.unwrap_or(CertificateMode::Allow),
            certificate_file: self.get_path("sslcert", home, ".postgresql/postgresql.crt"),
            is_certificate_explicit: self.0.contains_key("sslcert"),
            key_file: self.get_path("sslkey", home, ".postgresql/postgresql.key"),
            enable_sni: self.parse_number("sslsni", 1)? != 0,
            versions: self.parse_tls_versions()?,
            root_cache: Default::default(),
        })
    }

    fn parse_tls_versions(&self) -> Result<Vec<&'static SupportedProtocolVersion>> {
        let minor_versions = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
        let min = self.parse_choice("ssl_min_protocol_version", &minor_versions)?.unwrap_or(2);
        let max = self.parse_choice("ssl_max_protocol_version", &minor_versions)?.unwrap_or(3);
        ensure!(max >= 2, "an ssl_max_protocol_version below TLSv1.2 is not supported");
        ensure!(min <= max, "ssl_min_protocol_version is above ssl_max_protocol_version");
        let supported_versions = [(3, &rustls::version::TLS13), (2, &rustls::version::TLS12)];
        Ok(supported_versions
            .into_iter()
            .filter(|(minor, _)| (min..=max).contains(minor))
            .map(|(_, version)| version)
            .collect())
    }

    fn get_string(&self, key: &str) -> Option<String> {
        self.0.get(key).cloned()
    }

    fn get_path(&self, key: &str, home: Option<&Path>, default: &str) -> Option<PathBuf> {
        self.0.get(key).map(PathBuf::from).or_else(|| Some(home?.join(default)))
    }

    /// As in libpq, a negative number means the same as zero.
    fn parse_number(&self, key: &str, default: u32) -> Result<u32> {
        let Some(text) = self.0.get(key) else { return Ok(default) };
        let number: i32 = text.trim().parse().ok().with_context(|| format!("{key} must be an integer"))?;
        Ok(number.try_into().unwrap_or(0))
    }

    fn parse_positive_number(&self, key: &str, default: u32) -> Result<u32> {
        self.parse_number(key, default).map(|number| if number == 0 { default } else { number })
    }

    fn parse_choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.0.get(key) else { return Ok(None) };
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
            Some((_, choice)) => Ok(Some(*choice)),
            None => {
                bail!("{key} must be one of: {}", choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", "))
            }
        }
    }
}
