//! The reuse and the concurrency of the daemon's HTTP connections.

use std::io::{BufRead, BufReader, Write};

use super::evaluate_expression;
use crate::support::database::TestDatabase;
use crate::support::web::WebServer;

#[test]
fn sequential_requests_reuse_a_connection() {
    let server = WebServer::start(|_, _, stream| {
        let response = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
        stream.write_all(response)?;
        for line in BufReader::new(stream.try_clone()?).lines() {
            if line?.is_empty() {
                stream.write_all(response)?;
            }
        }
        Ok(())
    });
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    let expression = format!(
        "await Array.fromAsync(Array(20), async () => (await fetch('http://{}/')).text()).then(texts => texts.join(''))",
        server.address
    );
    assert_eq!(evaluate_expression(&test_db, &expression), "ok".repeat(20));
    // The server records the first request of each connection. A request may start before the pool has the last one back.
    assert!(server.requests().len() <= 3, "{} connections", server.requests().len());
}
