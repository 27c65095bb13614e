//! Opens connections: tries each host in turn until the primary accepts the login.
//!
//! As in libpq, an unavailable host is skipped, and a host that refuses the login ends the search. The error is
//! `Unavailable` if a retry may succeed: the server is down, starting, a standby, at its connection limit or slow. It
//! is `Refused` for failed authentication, an unknown role or database, a missing CONNECT privilege, or a certificate
//! error.
//!
//! `default_transaction_read_only` marks either a demoted primary or a read-only role, and a role's setting hides the
//! server's. So the primary is the server that is writable for the configured login, and other logins follow that.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::{BoxFuture, TryFutureExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_postgres::Client;

use super::address::ServerAddress;
use super::config::settings::{HostEntry, Settings};
use super::error::Error;
pub use super::login::ConnectionDriver;
use super::login::{self, AccessMode, AuthenticatedConnection, CompletedLogin, ConnectionRoute, RawConnection};
use super::login_failure::{LoginFailure, LoginFailureKind};
use super::transport::{self, Stream};

/// The servers that a login accepts. A standby is never accepted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TargetServer {
    /// A server that is writable for this login.
    Writable,
    /// A server that is writable for the configured login, regardless of this login's role settings.
    SamePrimary,
    /// A writable server, or else the first read-only one. Used by a user's own process, which has no other login.
    PreferWritable,
}

impl TargetServer {
    /// Returns the target for a login that runs a user's queries, and so may be read-only.
    fn for_user(settings: &Settings) -> TargetServer {
        let is_primary_known = lock_primary(settings).is_some();
        if settings.is_configured_login() && (is_primary_known || settings.server.requires_read_write) {
            TargetServer::Writable
        } else if is_primary_known || settings.get_role_override().is_some() {
            TargetServer::SamePrimary
        } else {
            TargetServer::PreferWritable
        }
    }
}

/// Opens a writable connection, for the daemon's own queries.
///
/// Boxed, because the compiler cannot otherwise prove to callers that the future is `Send`.
pub fn open_writable_client(settings: &Settings) -> BoxFuture<'_, Result<(Client, ConnectionDriver), Error>> {
    let login = connect_to_first_host::<(Client, ConnectionDriver)>(settings, TargetServer::Writable);
    Box::pin(login.map_ok(|login| login.connection))
}

/// Opens a connection to the primary for a user's queries. The connection is read-only if the user's role is.
pub fn open_user_client(settings: &Settings) -> BoxFuture<'_, Result<(Client, ConnectionDriver), Error>> {
    let login = connect_to_first_host::<(Client, ConnectionDriver)>(settings, TargetServer::for_user(settings));
    Box::pin(login.map_ok(|login| login.connection))
}

/// Like [`open_user_client`], but the caller implements the wire protocol itself, starting at ReadyForQuery.
pub async fn open_raw_stream(settings: &Settings) -> Result<(Stream, Canceller), Error> {
    let CompletedLogin { connection: RawConnection { stream, cancel_request }, route, .. } =
        connect_to_first_host(settings, TargetServer::for_user(settings)).await?;
    Ok((stream, Canceller(Arc::new((route, cancel_request)))))
}

/// Checks that [`open_writable_client`] succeeds, and closes the connection.
pub async fn check_writable(settings: &Settings) -> Result<(), Error> {
    open_writable_client(settings).await?.close().await;
    Ok(())
}

/// Logs in once if that is needed for [`Settings::user`] to return the role without a pooler's suffix.
pub async fn resolve_role(settings: &Settings) -> Result<(), Error> {
    if !settings.is_role_resolved() {
        open_user_client(&settings.to_configured_login()).await?.close().await;
    }
    Ok(())
}

/// Sends cancel requests for one connection.
#[derive(Clone)]
pub struct Canceller(Arc<(ConnectionRoute, Vec<u8>)>);

impl Canceller {
    /// Sends a cancel request, and returns once the server has processed it. The server does not report the result.
    pub async fn cancel(&self) -> anyhow::Result<()> {
        let (route, request) = &*self.0;
        let send_request = async {
            let mut stream = transport::connect_socket(&route.address, &route.server).await?;
            if let Some(config) = &route.tls {
                ensure!(transport::request_tls(&mut stream).await?, "the server no longer offers TLS");
                stream = transport::start_tls(stream, config.clone(), &route.host.name).await?.0;
            }
            stream.write_all(request).await?;
            stream.flush().await?;
            // The server sends no response, and only closes the connection, cleanly or not.
            let _ = stream.read_u8().await;
            Ok(())
        };
        let send_result = timeout(route.server.connect_timeout, send_request)
            .await
            .context("the request timed out (connect_timeout)")
            .flatten();
        send_result.with_context(|| format!("cannot send a cancel request to {}", route.host))
    }
}

/// Locks the address at which the configured login last required and obtained a writable connection.
fn lock_primary(settings: &Settings) -> MutexGuard<'_, Option<ServerAddress>> {
    settings.server.primary.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Logs in at the first address that satisfies `target`.
async fn connect_to_first_host<S: AuthenticatedConnection>(
    settings: &Settings,
    target: TargetServer,
) -> Result<CompletedLogin<S>, Error> {
    if settings.get_role_override().is_some() {
        resolve_role(settings).await?;
    }
    let connect_timeout = settings.server.connect_timeout;
    let mut hosts: Vec<_> = settings.server.hosts.iter().enumerate().collect();
    // The last successful host goes first, or after a failover every new connection would wait for the failed host.
    hosts[..=settings.server.last_successful_host_index.load(Ordering::Relaxed)].rotate_right(1);
    if settings.server.shuffles_hosts {
        fastrand::shuffle(&mut hosts);
    }
    let mut failure_messages = Vec::new();
    let mut record_failure = |host: &HostEntry, failure: LoginFailure| {
        failure_messages.push(format!("{host}: {}", failure.message));
        failure_messages.dedup();
        format!("cannot connect to {}", failure_messages.join("; nor to "))
    };
    let mut message = "the host has no address".to_owned();
    let mut read_only_login: Option<CompletedLogin<S>> = None;
    for (index, host) in hosts {
        let addresses = with_connect_timeout(connect_timeout, async { Ok(transport::resolve_host(host).await?) }).await;
        for address in addresses.map_err(|failure| message = record_failure(host, failure)).unwrap_or_default() {
            match with_connect_timeout(connect_timeout, log_in_to_target::<S>(settings, target, host, &address)).await {
                Ok(login) if target == TargetServer::PreferWritable && login.access_mode == AccessMode::ReadOnly => {
                    match read_only_login {
                        Some(_) => login.connection.close().await,
                        None => read_only_login = Some(login),
                    }
                }
                Ok(login) => {
                    if let Some(unused_login) = read_only_login {
                        unused_login.connection.close().await;
                    }
                    settings.server.last_successful_host_index.store(index, Ordering::Relaxed);
                    return Ok(login);
                }
                Err(failure) if failure.kind == LoginFailureKind::Unavailable => {
                    message = record_failure(host, failure)
                }
                Err(failure) => return read_only_login.ok_or_else(|| Error::Refused(record_failure(host, failure))),
            }
        }
    }
    read_only_login.ok_or(Error::Unavailable(message))
}

/// Logs in at `address`, and fails as `Unavailable` if the server does not satisfy `target`.
async fn log_in_to_target<S: AuthenticatedConnection>(
    settings: &Settings,
    target: TargetServer,
    host: &HostEntry,
    address: &ServerAddress,
) -> Result<CompletedLogin<S>, LoginFailure> {
    let login = login::log_in::<S>(settings, host, address).await?;
    let is_known_primary = lock_primary(settings).as_ref() == Some(address);
    let check_result = match (login.access_mode, target) {
        (AccessMode::Standby, _) | (_, TargetServer::Writable) => {
            require_writable(settings, login.access_mode, address)
        }
        (AccessMode::ReadWrite, TargetServer::SamePrimary) if is_known_primary => Ok(()),
        (_, TargetServer::SamePrimary) => probe_primary(settings, host, address).await,
        (_, TargetServer::PreferWritable) => Ok(()),
    };
    match check_result {
        Ok(()) => Ok(login),
        Err(failure) => {
            login.connection.close().await;
            Err(failure)
        }
    }
}

fn require_writable(settings: &Settings, access_mode: AccessMode, address: &ServerAddress) -> Result<(), LoginFailure> {
    let reason = match access_mode {
        AccessMode::Standby => "the server is a standby, and pgjobd needs the primary",
        AccessMode::ReadOnly => "the server is read-only for this login (default_transaction_read_only is on)",
        AccessMode::ReadWrite => {
            if settings.is_configured_login() {
                *lock_primary(settings) = Some(address.clone());
            }
            return Ok(());
        }
    };
    Err(LoginFailure::new(LoginFailureKind::Unavailable, reason))
}

/// Checks with a second connection that the server at `address` is writable for the configured login.
async fn probe_primary(settings: &Settings, host: &HostEntry, address: &ServerAddress) -> Result<(), LoginFailure> {
    let configured_login = settings.to_configured_login();
    let probe = async {
        let login = login::log_in::<RawConnection>(&configured_login, host, address).await?;
        login.connection.close().await;
        require_writable(&configured_login, login.access_mode, address)
    };
    // The failure is never `Refused`, which would attribute it to the role that `settings` logs in as.
    let format_failure =
        |failure: LoginFailure| format!("the check as role {} failed: {}", configured_login.user(), failure.message);
    probe.await.map_err(|failure| LoginFailure::new(LoginFailureKind::Unavailable, format_failure(failure)))
}

async fn with_connect_timeout<T>(
    connect_timeout: Duration,
    operation: impl Future<Output = Result<T, LoginFailure>>,
) -> Result<T, LoginFailure> {
    let to_timeout_failure = |_| {
        let message = format!("connection timed out after {} s (connect_timeout)", connect_timeout.as_secs());
        LoginFailure::new(LoginFailureKind::Unavailable, message)
    };
    timeout(connect_timeout, operation).await.map_err(to_timeout_failure)?
}
