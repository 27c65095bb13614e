//! A mock HTTP server on loopback that responds through a test's handler and records each request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct WebServer {
    /// The listen address, as `127.0.0.1:port`.
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

/// Formats a complete HTTP response. Each line of `headers` must end with CRLF.
pub fn format_response(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n{body}", body.len())
}

impl WebServer {
    /// Starts the server. `handler` receives the path and the raw request, and writes the response to the stream.
    pub fn start(handler: impl Fn(&str, &str, &mut TcpStream) -> std::io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = WebServer { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let (requests, handler) = (server.requests.clone(), Arc::new(handler));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, handler) = (requests.clone(), handler.clone());
                std::thread::spawn(move || {
                    let request = read_request(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    handler(request.split(' ').nth(1).unwrap_or_default(), &request, &mut stream)
                });
            }
        });
        server
    }

    /// Starts a server whose response body is the raw request.
    pub fn start_echo() -> Self {
        WebServer::start(|_, request, stream| stream.write_all(format_response(200, "", request).as_bytes()))
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(stream: &TcpStream) -> std::io::Result<String> {
    let (mut reader, mut request) = (BufReader::new(stream), Vec::new());
    while !request.ends_with(b"\r\n\r\n") && reader.read_until(b'\n', &mut request)? > 0 {}
    let head = String::from_utf8_lossy(&request);
    let content_length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.take(content_length.unwrap_or(0)).read_to_end(&mut request)?;
    Ok(String::from_utf8_lossy(&request).into())
}
