//! A TCP proxy in front of a test's PostgreSQL server that can blackhole connections. A blackholed connection discards
//! all data, and does not propagate a close to the other end.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

struct ProxiedConnection {
    client: TcpStream,
    server: TcpStream,
    is_blackholed: AtomicBool,
}

#[derive(Default)]
struct ProxyState {
    connections: Mutex<Vec<Arc<ProxiedConnection>>>,
    /// While set, new connections are accepted but never forwarded.
    blackholes_new_connections: AtomicBool,
    is_dropped: AtomicBool,
}

pub struct Proxy {
    port: u16,
    state: Arc<ProxyState>,
}

impl Proxy {
    pub fn start(server_port: u16) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = proxy.state.clone();
        std::thread::spawn(move || {
            let mut blackholed_clients = Vec::new();
            for client in listener.incoming().flatten().take_while(|_| !state.is_dropped.load(SeqCst)) {
                let mut connections = state.connections.lock().unwrap();
                if state.blackholes_new_connections.load(SeqCst) {
                    blackholed_clients.push(client);
                } else if let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) {
                    let connection =
                        Arc::new(ProxiedConnection { client, server, is_blackholed: AtomicBool::new(false) });
                    connections.push(connection.clone());
                    let reverse_connection = connection.clone();
                    std::thread::spawn(move || connection.forward_bytes(&connection.client, &connection.server));
                    std::thread::spawn(move || {
                        reverse_connection.forward_bytes(&reverse_connection.server, &reverse_connection.client)
                    });
                }
            }
        });
        proxy
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Permanently blackholes the connection that has `client_port` in pg_stat_activity.
    #[track_caller]
    pub fn blackhole_connection(&self, client_port: &str) {
        let connections = self.state.connections.lock().unwrap();
        let has_port = |connection: &&Arc<ProxiedConnection>| {
            connection.server.local_addr().unwrap().port().to_string() == client_port
        };
        let Some(connection) = connections.iter().rfind(has_port) else {
            panic!("no proxied connection has client_port {client_port}")
        };
        connection.is_blackholed.store(true, SeqCst);
    }

    /// Permanently blackholes every open connection, and forwards no new connection until `resume_forwarding`.
    pub fn blackhole_all(&self) {
        let connections = self.state.connections.lock().unwrap();
        self.state.blackholes_new_connections.store(true, SeqCst);
        connections.iter().for_each(|connection| connection.is_blackholed.store(true, SeqCst));
    }

    pub fn resume_forwarding(&self) {
        self.state.blackholes_new_connections.store(false, SeqCst);
    }
}

impl ProxiedConnection {
    fn forward_bytes(&self, mut source: &TcpStream, mut destination: &TcpStream) {
        let _ = destination.set_nodelay(true);
        let mut buffer = [0; 16 << 10];
        while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
            if !self.is_blackholed.load(SeqCst) && destination.write_all(&buffer[..byte_count]).is_err() {
                break;
            }
        }
        if !self.is_blackholed.load(SeqCst) {
            let _ = destination.shutdown(Shutdown::Write);
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_dropped.store(true, SeqCst);
        // Unblocks the accept thread so that it sees `is_dropped`.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
        for connection in self.state.connections.lock().unwrap().iter() {
            let _ = (connection.client.shutdown(Shutdown::Both), connection.server.shutdown(Shutdown::Both));
        }
    }
}
