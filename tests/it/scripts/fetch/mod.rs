//! `fetch` through the daemon, against servers that each test starts on loopback.

mod connections;
mod encodings;
mod public_addresses;
mod web_types;

use std::io::{Read, Write};
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::postgres::run_process;
use crate::support::web::{WebServer, format_response};

/// Returns the value of the JavaScript `expression`, or its exception as a string.
fn evaluate_expression(test_db: &TestDatabase, expression: &str) -> Value {
    let script = format!("async function run() {{ try {{ return {expression} }} catch (e) {{ return String(e) }} }}");
    serde_json::from_str(&test_db.run_text("script", &script, "coalesce(result, to_jsonb(error))")).unwrap()
}

/// Returns the response body of `fetch(url, options)`, or its exception as a string.
fn fetch_text(test_db: &TestDatabase, url: &str, options: &str) -> String {
    evaluate_expression(test_db, &format!("await (await fetch('{url}', {options})).text()"))
        .as_str()
        .unwrap()
        .to_owned()
}

#[track_caller]
fn assert_contains_all(text: &str, expected_parts: &[&str]) {
    assert!(expected_parts.iter().all(|part| text.contains(part)), "expected {expected_parts:?} in {text:?}");
}

#[test]
fn no_host_is_allowed_by_default() {
    let (test_db, server) = (TestDatabase::new(), WebServer::start_echo());
    let _daemon = test_db.start_daemon(&[]);
    assert_contains_all(
        &fetch_text(&test_db, &format!("http://{}/", server.address), "{}"),
        &["TypeError", "--allow-net"],
    );
    assert!(server.requests().is_empty());

    let output =
        test_db.build_command(&test_db.name).args(["serve", "--allow-net", "shop.test/orders"]).output().unwrap();
    assert_contains_all(&String::from_utf8_lossy(&output.stderr), &["shop.test/orders", "host:port"]);
}

#[test]
fn request_and_response_are_transmitted_intact() {
    let server = WebServer::start(|path, request, stream| {
        let response_text = match path {
            "/missing" => format_response(404, "set-cookie: a=1\r\nset-cookie: b=2\r\n", r#"{"id": 9007199254740993}"#),
            _ => format_response(200, "", request),
        };
        stream.write_all(response_text.as_bytes())
    });
    let (test_db, address) = (TestDatabase::new(), &server.address);
    let _daemon = test_db.start_daemon(&["--allow-net", &format!(" shop.test , {address},")]);

    let options = "{method: 'put', body: 'né', headers: {'X-Key': 'k', Host: 'other.test', 'content-length': 1}}";
    let echoed_request = fetch_text(&test_db, &format!("http://{address}/a b?c=d#e"), options);
    assert_contains_all(
        &echoed_request,
        &["PUT /a%20b?c=d HTTP", "x-key: k\r", &format!("host: {address}\r"), "\r\n\r\nné"],
    );
    assert!(!echoed_request.contains("other.test"));
    let response_fields =
        "async r => [r.status, r.statusText, r.ok, r.redirected, r.url, r.headers.getSetCookie(), await r.json()]";
    assert_eq!(
        evaluate_expression(&test_db, &format!("await fetch('http://{address}/missing#part').then({response_fields})")),
        json!([404, "Not Found", false, false, format!("http://{address}/missing"), ["a=1", "b=2"], {"id": 9007199254740993_i64}])
    );
    assert_contains_all(
        &fetch_text(&test_db, &format!("http://{address}/"), "{method: 'POST'}"),
        &["content-length: 0"],
    );

    let request_count_before = server.requests().len();
    for (url, options, expected_error) in [
        (format!("ftp://{address}/"), "{}", "http and https"),
        (format!("http://me:word@{address}/"), "{}", "authorization header"),
        (format!("http://{address}/"), "{method: 'CONNECT'}", "cannot send a CONNECT"),
        (format!("http://{address}/"), "{headers: {a: '€'}}", "the header a contains a character"),
    ] {
        assert_contains_all(&fetch_text(&test_db, &url, options), &["TypeError", expected_error]);
    }
    assert_eq!(server.requests().len(), request_count_before);
}

#[test]
fn redirects_are_checked_and_followed_per_fetch_standard() {
    let (allowed_server, denied_server) = (WebServer::start_echo(), WebServer::start_echo());
    let redirect_server = WebServer::start(|path, request, stream| {
        let response_text = match path[1..].split_once('?') {
            Some((status, location)) => {
                format_response(status.parse().unwrap(), &format!("location: {location}\r\n"), "moved")
            }
            None if path == "/loop" => format_response(302, "location: loop\r\n", ""),
            None => format_response(200, "", request),
        };
        stream.write_all(response_text.as_bytes())
    });
    let test_db = TestDatabase::new();
    let _daemon =
        test_db.start_daemon(&["--allow-net", &redirect_server.address, "--allow-net", &allowed_server.address]);
    let build_redirect_url = |path: &str| format!("http://{}/{path}", redirect_server.address);
    let post_options = "{method: 'POST', body: 'order', headers: {authorization: 'Bearer x'}}";

    assert_contains_all(
        &fetch_text(&test_db, &build_redirect_url("307?/end"), post_options),
        &["POST /end", "authorization: Bearer x", "\r\n\r\norder"],
    );
    let cross_origin_request =
        fetch_text(&test_db, &build_redirect_url(&format!("302?http://{}/end", allowed_server.address)), post_options);
    assert!(cross_origin_request.starts_with("GET /end"), "{cross_origin_request}");
    assert!(
        !["authorization", "content-", "order"].iter().any(|part| cross_origin_request.contains(part)),
        "{cross_origin_request}"
    );
    let response_fields = evaluate_expression(
        &test_db,
        &format!("await fetch('{}').then(r => [r.redirected, r.url])", build_redirect_url("303?/end")),
    );
    assert_eq!(response_fields, json!([true, build_redirect_url("end")]));

    let denied_redirect_url = build_redirect_url(&format!("302?http://{}/", denied_server.address));
    assert_contains_all(
        &fetch_text(&test_db, &denied_redirect_url, "{}"),
        &["redirect", &denied_server.address, "--allow-net"],
    );
    assert_contains_all(&fetch_text(&test_db, &format!("http://{}/", denied_server.address), "{}"), &["--allow-net"]);
    assert_eq!(fetch_text(&test_db, &denied_redirect_url, "{redirect: 'manual'}"), "moved");
    assert_contains_all(
        &fetch_text(&test_db, &build_redirect_url("301?/end"), "{redirect: 'error'}"),
        &["TypeError", "redirect"],
    );
    assert_contains_all(&fetch_text(&test_db, &build_redirect_url("loop"), "{}"), &["more than 20 times"]);
    assert!(denied_server.requests().is_empty());
}

#[test]
fn response_is_limited_in_size_and_time() {
    let server = WebServer::start(|path, _, stream| {
        match path {
            "/endless" => loop {
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            },
            "/announced" => stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9999999999\r\n\r\n")?,
            "/stalled" => stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nabc")?,
            "/broken" => return stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nabc"),
            size => stream.write_all(format_response(200, "", &"x".repeat(size[1..].parse().unwrap())).as_bytes())?,
        }
        stream.read(&mut [0]).map(drop)
    });
    let (test_db, build_url) = (TestDatabase::new(), |path: &str| format!("http://{}/{path}", server.address));
    let daemon = test_db.start_daemon(&["--allow-net", &server.address, "--max-response", "100kB"]);
    assert_eq!(fetch_text(&test_db, &build_url("102400"), "{}").len(), 102_400);
    for path in ["102401", "endless", "announced"] {
        assert_contains_all(&fetch_text(&test_db, &build_url(path), "{}"), &["larger than 100 kB (--max-response)"]);
    }
    assert_contains_all(&fetch_text(&test_db, &build_url("broken"), "{}"), &["TypeError: the request to", "failed"]);
    assert_contains_all(
        &fetch_text(&test_db, &build_url("stalled"), "{signal: AbortSignal.timeout(200)}"),
        &["TimeoutError"],
    );

    let request_count_before = server.requests().len();
    let run = test_db.query(&format!(
        "select submit_text('script', $$function run() {{ return fetch('{}') }}$$)",
        build_url("stalled")
    ));
    crate::support::wait_until(|| {
        (server.requests().len() > request_count_before).then_some(()).ok_or("no request".into())
    });
    test_db.query(&format!("select cancel({run})"));
    assert_eq!(test_db.wait_for_run(&run, "state"), "canceled");

    drop(daemon);
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address, "--fetch-timeout", "200ms"]);
    assert_contains_all(&fetch_text(&test_db, &build_url("stalled"), "{}"), &["within 200ms (--fetch-timeout)"]);
}

#[test]
fn https_requires_trusted_certificate() {
    let certificate_directory = tempfile::tempdir().unwrap();
    let start_tls_server = |name: &str, address: &str| {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} -keyout {name}.key \
             -out {name}.crt -addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
        );
        run_process(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&certificate_directory));
        let get_path = |extension: &str| certificate_directory.path().join(format!("{name}.{extension}"));
        let (certificate, key) =
            (CertificateDer::from_pem_file(get_path("crt")), PrivateKeyDer::from_pem_file(get_path("key")));
        #[expect(deprecated, reason = "ring is the one provider that is linked")]
        let config = rustls::ServerConfig::builder().with_no_client_auth();
        let config = Arc::new(config.with_single_cert(vec![certificate.unwrap()], key.unwrap()).unwrap());
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let connection = rustls::ServerConnection::new(config).unwrap();
            let mut stream = rustls::StreamOwned::new(connection, listener.accept()?.0);
            stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(format_response(200, "", "hello").as_bytes()))
        });
        (url, std::fs::read(get_path("crt")).unwrap())
    };
    let (trusted, misnamed) = (start_tls_server("good", "127.0.0.1"), start_tls_server("misnamed", "127.0.0.2"));
    let untrusted = start_tls_server("untrusted", "127.0.0.1");
    std::fs::write(certificate_directory.path().join("roots"), [trusted.1, misnamed.1].concat()).unwrap();

    let test_db = TestDatabase::new();
    let mut command = test_db.build_command(&test_db.name);
    command.env("SSL_CERT_FILE", certificate_directory.path().join("roots")).env("PGJOBD_ALLOW_NET", "127.0.0.1");
    let _daemon = Daemon::spawn(command.arg("serve"));
    assert_eq!(fetch_text(&test_db, &trusted.0, "{}"), "hello");
    assert_contains_all(&fetch_text(&test_db, &misnamed.0, "{}"), &["certificate not valid for name"]);
    assert_contains_all(&fetch_text(&test_db, &untrusted.0, "{}"), &["UnknownIssuer"]);
}
