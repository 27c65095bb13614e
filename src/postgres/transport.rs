//! The transport of a connection: a TCP or Unix socket, optionally with TLS.
//!
//! tokio-postgres receives the established stream, so that its clients, the job connections, which implement the
//! protocol themselves, and cancel requests all share this code.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::BytesMut;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_rustls::TlsConnector;

use super::address::ServerAddress;
use super::config::settings::{HostEntry, ServerConfig};
use super::tls::channel_binding;

pub trait AsyncStream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> AsyncStream for T {}

pub type Stream = Box<dyn AsyncStream>;

pub(super) async fn resolve_host(host: &HostEntry) -> io::Result<Vec<ServerAddress>> {
    Ok(match (host.get_socket_path(), host.address) {
        (Some(socket), _) => vec![ServerAddress::Unix(socket)],
        (None, Some(address)) => vec![ServerAddress::Tcp((address, host.port).into())],
        (None, None) => {
            tokio::net::lookup_host((host.name.as_str(), host.port)).await?.map(ServerAddress::Tcp).collect()
        }
    })
}

pub(super) async fn connect_socket(address: &ServerAddress, server: &ServerConfig) -> io::Result<Stream> {
    let stream = match address {
        ServerAddress::Unix(socket) => return Ok(Box::new(UnixStream::connect(socket).await?)),
        ServerAddress::Tcp(address) => TcpStream::connect(address).await?,
    };
    stream.set_nodelay(true)?;
    let socket = socket2::SockRef::from(&stream);
    if let Some(keepalive) = &server.keepalive {
        socket.set_tcp_keepalive(keepalive)?;
    }
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(server.tcp_user_timeout))?;
    Ok(Box::new(stream))
}

/// Sends SSLRequest, and returns whether the server accepts. Reads exactly one byte, so that no plaintext can be
/// injected into the TLS session.
pub(super) async fn request_tls(stream: &mut Stream) -> io::Result<bool> {
    let mut request = BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    match stream.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(io::Error::other("the server is overloaded, or is not PostgreSQL")),
    }
}

pub(super) async fn start_tls(
    stream: Stream,
    config: ClientConfig,
    host_name: &str,
) -> io::Result<(Stream, EstablishedTls)> {
    let to_invalid_name_error =
        |_| io::Error::other(rustls::Error::General("host is not a valid DNS name or IP address".into()));
    let host_name = ServerName::try_from(host_name.to_owned()).map_err(to_invalid_name_error)?;
    let stream = TlsConnector::from(Arc::new(config)).connect(host_name, stream).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let established_tls =
        EstablishedTls(certificate.and_then(|certificate| channel_binding::hash_certificate(certificate)));
    Ok((Box::new(stream), established_tls))
}

/// A no-op `TlsConnect` for tokio-postgres: returns the stream unchanged, and gives SCRAM the certificate hash for
/// channel binding.
#[derive(Default)]
pub(super) struct EstablishedTls(Option<Vec<u8>>);

impl<S: AsyncRead + AsyncWrite + Unpin> TlsConnect<S> for EstablishedTls {
    type Stream = ChannelBoundStream<S>;
    type Error = Infallible;
    type Future = Ready<Result<ChannelBoundStream<S>, Infallible>>;

    fn connect(self, stream: S) -> Self::Future {
        ready(Ok(ChannelBoundStream { stream, certificate_hash: self.0 }))
    }
}

pub struct ChannelBoundStream<S> {
    stream: S,
    certificate_hash: Option<Vec<u8>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> TlsStream for ChannelBoundStream<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.certificate_hash.clone().map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ChannelBoundStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ChannelBoundStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
