//! The HTTP server's thread, accept loop and connection limits.
//!
//! The scheduler and the workers share the daemon's main thread. Requests are served on a separate thread, so that HTTP
//! load cannot delay a tick.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;

use super::config::HttpConfig;

const MAX_HEADER_BYTES: usize = 32 << 10;
/// The maximum number of over-limit connections that are sent a 503 concurrently. Further ones are closed immediately.
const MAX_CONCURRENT_REJECTIONS: usize = 32;
const TOO_MANY_CONNECTIONS_RESPONSE: &str = "HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n\
    content-type: application/json\r\n\r\n\
    {\"kind\":\"busy\",\"message\":\"too many connections; the daemon's --admin-connections sets the limit\"}";

/// Runs `task` on a new thread until `task` completes or the returned future is dropped.
pub async fn run_on_dedicated_thread(task: impl Future<Output = io::Result<()>> + Send + 'static) -> io::Result<()> {
    let (mut result_sender, result_receiver) = oneshot::channel();
    std::thread::Builder::new().name("admin".into()).spawn(move || {
        let result = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
            runtime.block_on(async {
                tokio::select! { result = task => result, () = result_sender.closed() => Ok(()) }
            })
        });
        let _ = result_sender.send(result);
    })?;
    result_receiver.await.map_err(io::Error::other)?
}

pub async fn accept_connections(mut listener: TcpListener, router: Router, config: &HttpConfig) -> io::Result<()> {
    let [connection_permits, rejection_permits] =
        [config.max_connections, MAX_CONCURRENT_REJECTIONS].map(|count| Arc::new(Semaphore::new(count)));
    let mut builder = http1::Builder::new();
    // The header read timeout also closes idle connections.
    builder.timer(TokioTimer::new()).header_read_timeout(config.timeout).max_header_size(MAX_HEADER_BYTES);
    loop {
        let (socket, _) = Listener::accept(&mut listener).await;
        if let Ok(permit) = connection_permits.clone().try_acquire_owned() {
            let _ = socket.set_nodelay(true);
            let mut socket = TimeoutWriter::new(socket);
            socket.set_timeout(Some(config.timeout));
            let connection =
                builder.serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(router.clone()));
            tokio::spawn(async move { drop((connection.await, permit)) });
        } else if let Ok(permit) = rejection_permits.clone().try_acquire_owned() {
            tokio::spawn(
                async move { drop((timeout(Duration::from_secs(1), reject_connection(socket)).await, permit)) },
            );
        }
    }
}

async fn reject_connection(mut socket: TcpStream) -> io::Result<()> {
    socket.write_all(TOO_MANY_CONNECTIONS_RESPONSE.as_bytes()).await?;
    socket.shutdown().await?;
    // Drain the request: closing a socket with unread data sends a TCP reset, which could discard the response.
    tokio::io::copy(&mut socket.take(MAX_HEADER_BYTES as u64), &mut tokio::io::sink()).await.map(drop)
}
