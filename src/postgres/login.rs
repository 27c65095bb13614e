//! Logs in at one address: opens the socket, negotiates TLS according to `sslmode`, and authenticates.
//!
//! `prefer` falls back to plaintext only where libpq would too: pg_hba.conf rejects the encrypted connection, or the
//! certificate fails verification. Any other TLS failure may be a limitation of rustls, and is an error.

use std::io;
use std::sync::{Arc, Once};

use rustls::ClientConfig;
use tokio::io::AsyncWriteExt;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::{Client, Config, SimpleQueryMessage};

use super::address::ServerAddress;
use super::config::passfile;
use super::config::settings::{HostEntry, ServerConfig, Settings};
use super::login_failure::{LoginFailure, LoginFailureKind};
use super::tls::client_config::{CertificateMode, LoginConfig, TlsMode};
use super::transport::{self, AsyncStream, ChannelBoundStream, EstablishedTls, Stream};

/// The half of a tokio-postgres client that performs the I/O. The caller drives it, with `poll_message` or as a future.
pub type ConnectionDriver = tokio_postgres::Connection<Stream, ChannelBoundStream<Stream>>;

/// The address and TLS configuration that a connection used, which its cancel requests reuse.
pub(super) struct ConnectionRoute {
    pub server: Arc<ServerConfig>,
    pub host: HostEntry,
    pub address: ServerAddress,
    pub tls: Option<ClientConfig>,
}

/// Whether the session can write, as the server reports at login.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccessMode {
    ReadWrite,
    /// `default_transaction_read_only` is on, for the server, the database or the role.
    ReadOnly,
    Standby,
}

pub(super) struct CompletedLogin<S> {
    pub connection: S,
    pub access_mode: AccessMode,
    pub route: ConnectionRoute,
}

/// A connection type that a login can produce.
pub(super) trait AuthenticatedConnection: Sized + Send {
    fn establish(
        settings: &Settings,
        config: &Config,
        stream: Stream,
        tls: EstablishedTls,
    ) -> impl Future<Output = Result<(Self, AccessMode), LoginFailure>> + Send;

    /// Sends Terminate, so that the server logs no unexpected EOF.
    fn close(self) -> impl Future<Output = ()> + Send;
}

impl AuthenticatedConnection for (Client, ConnectionDriver) {
    async fn establish(
        settings: &Settings,
        config: &Config,
        stream: Stream,
        tls: EstablishedTls,
    ) -> Result<(Self, AccessMode), LoginFailure> {
        let (client, connection, access_mode) = authenticate(settings, config, stream, tls).await?;
        Ok(((client, connection), access_mode))
    }

    async fn close(self) {
        let (client, connection) = self;
        drop(client);
        let _ = connection.await;
    }
}

/// An authenticated stream, for a caller that implements the wire protocol itself.
pub(super) struct RawConnection {
    pub stream: Stream,
    pub cancel_request: Vec<u8>,
}

impl AuthenticatedConnection for RawConnection {
    async fn establish(
        settings: &Settings,
        config: &Config,
        mut stream: Stream,
        tls: EstablishedTls,
    ) -> Result<(Self, AccessMode), LoginFailure> {
        let (client, connection, access_mode) = authenticate(settings, config, &mut stream, tls).await?;
        // The connection is dropped before the client, so it sends no Terminate.
        drop(connection);
        // `CancelToken` does not expose the backend's secret key, so its cancel request is captured in a buffer.
        let mut cancel_request = Vec::new();
        let buffer = tokio::io::join(tokio::io::empty(), &mut cancel_request);
        client.cancel_token().cancel_query_raw(buffer, EstablishedTls::default()).await?;
        Ok((RawConnection { stream, cancel_request }, access_mode))
    }

    async fn close(mut self) {
        let mut message = bytes::BytesMut::new();
        postgres_protocol::message::frontend::terminate(&mut message);
        if self.stream.write_all(&message).await.is_ok() {
            let _ = self.stream.shutdown().await;
        }
    }
}

async fn authenticate<S: AsyncStream>(
    settings: &Settings,
    config: &Config,
    stream: S,
    tls: EstablishedTls,
) -> Result<(Client, tokio_postgres::Connection<S, ChannelBoundStream<S>>, AccessMode), LoginFailure> {
    let (client, mut connection) = config.connect_raw(stream, tls).await?;
    if !settings.is_role_resolved() {
        // A query, because a pooler need not forward the parameter `session_authorization`.
        let messages = tokio::select! {
            messages = client.simple_query("select session_user") => messages?,
            driver_result = &mut connection => {
                driver_result?;
                return Err(LoginFailure::new(LoginFailureKind::Unavailable, "the server closed the connection after the login"));
            }
        };
        let session_user = messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0),
            _ => None,
        });
        settings.record_session_user(
            session_user.ok_or(LoginFailure::new(LoginFailureKind::Unavailable, "session_user is null"))?,
        );
    }
    let access_mode = if connection.parameter("in_hot_standby") == Some("on") {
        AccessMode::Standby
    } else if connection.parameter("default_transaction_read_only") == Some("on") {
        AccessMode::ReadOnly
    } else {
        AccessMode::ReadWrite
    };
    Ok((client, connection, access_mode))
}

/// Logs in at `address`. The modes `allow` and `prefer` make a second attempt, with or without TLS, if the first fails
/// with `LoginFailureKind::Rejected`.
pub(super) async fn log_in<S: AuthenticatedConnection>(
    settings: &Settings,
    host: &HostEntry,
    address: &ServerAddress,
) -> Result<CompletedLogin<S>, LoginFailure> {
    let mode = if matches!(address, ServerAddress::Unix(_)) { TlsMode::Disable } else { settings.server.tls.mode };
    let build_route =
        || ConnectionRoute { server: settings.server.clone(), host: host.clone(), address: address.clone(), tls: None };
    let mut route = build_route();
    let first_failure = match attempt_login(settings, &mut route, mode).await {
        Ok((connection, access_mode)) => return Ok(CompletedLogin { connection, access_mode, route }),
        Err(failure) => failure,
    };
    let (mode, label) = match (first_failure.kind, mode) {
        (LoginFailureKind::Rejected, TlsMode::Allow) => (TlsMode::Require, "with TLS"),
        (LoginFailureKind::Rejected, TlsMode::Prefer) if route.tls.is_some() => (TlsMode::Disable, "without TLS"),
        _ => return Err(first_failure),
    };
    let mut route = build_route();
    match attempt_login(settings, &mut route, mode).await {
        Ok((connection, access_mode)) => {
            if mode == TlsMode::Disable {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!("connected to {host} without TLS (sslmode=prefer): {}", first_failure.message)
                });
            }
            Ok(CompletedLogin { connection, access_mode, route })
        }
        Err(second_failure) if second_failure.message == first_failure.message => Err(second_failure),
        Err(second_failure) => Err(LoginFailure::new(
            second_failure.kind,
            format!("{}; {label}: {}", first_failure.message, second_failure.message),
        )),
    }
}

/// Opens one socket and authenticates on it. Sets `route.tls` if TLS was attempted.
async fn attempt_login<S: AuthenticatedConnection>(
    settings: &Settings,
    route: &mut ConnectionRoute,
    mode: TlsMode,
) -> Result<(S, AccessMode), LoginFailure> {
    let (stream, established_tls) = open_stream(settings, route, mode).await?;
    let mut config = Config::new();
    config.user(settings.get_login_name()).dbname(settings.database()).application_name(&route.server.application_name);
    // With these two options tokio-postgres passes the stream directly to `EstablishedTls`, whether it is encrypted or
    // not.
    config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
    config.channel_binding(route.server.channel_binding);
    if let Some(options) = &route.server.options {
        config.options(options);
    }
    let password = match settings.password() {
        Some(password) => Ok(password.to_owned()),
        None => passfile::read_password(settings, &route.host).await,
    };
    if let Ok(password) = &password {
        config.password(password);
    }
    S::establish(settings, &config, stream, established_tls).await.map_err(|failure| match password {
        Err(password_error) if failure.message.ends_with("password missing") => LoginFailure::new(
            LoginFailureKind::Refused,
            format!("the server requires a password for role {}, and {password_error:#}", settings.user()),
        ),
        _ => failure,
    })
}

async fn open_stream(
    settings: &Settings,
    route: &mut ConnectionRoute,
    mode: TlsMode,
) -> Result<(Stream, EstablishedTls), LoginFailure> {
    let requires_certificate = route.server.tls.certificate_mode == CertificateMode::Require;
    let mut stream = transport::connect_socket(&route.address, &route.server).await?;
    if mode >= TlsMode::Prefer && transport::request_tls(&mut stream).await? {
        let LoginConfig { config, client_certificate } = load_tls_config(settings).await?;
        route.tls = Some(config.clone());
        let encrypted_connection = transport::start_tls(stream, config, &route.host.name).await?;
        if requires_certificate && !client_certificate.is_some_and(|certificate| certificate.was_sent()) {
            let message = "the server did not request a client certificate, which sslcertmode=require demands";
            return Err(LoginFailure::new(LoginFailureKind::Refused, message));
        }
        Ok(encrypted_connection)
    } else if mode >= TlsMode::Require {
        Err(LoginFailure::new(LoginFailureKind::Refused, "the server does not offer TLS, which sslmode requires"))
    } else if requires_certificate {
        Err(LoginFailure::new(
            LoginFailureKind::Rejected,
            "a connection without TLS sends no certificate, which sslcertmode=require demands",
        ))
    } else {
        Ok((stream, EstablishedTls::default()))
    }
}

async fn load_tls_config(settings: &Settings) -> Result<LoginConfig, LoginFailure> {
    let settings = settings.clone();
    let config =
        tokio::task::spawn_blocking(move || settings.server.tls.build_login_config(settings.get_role_override())).await;
    config.map_err(io::Error::from)?.map_err(|error| LoginFailure::new(LoginFailureKind::Refused, format!("{error:#}")))
}
