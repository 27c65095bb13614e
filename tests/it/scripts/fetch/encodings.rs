//! Compressed response bodies, and the charset of `response.text()`.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::bufread::{DeflateEncoder, GzEncoder, ZlibEncoder};
use serde_json::json;

use super::{assert_contains_all, evaluate_expression, fetch_text};
use crate::support::database::TestDatabase;
use crate::support::web::WebServer;

const BODY: &str = r#"{"name":"né","total":12}"#;
/// `BODY`, compressed by the reference Brotli encoder, as are the next two.
const BROTLI_BODY: &str = "DwyAeyJuYW1lIjoibsOpIiwidG90YWwiOjEyfQM=";
/// 64 MB of `x`.
const BROTLI_BOMB: &str = "z///fwAk8OKxQHLv//n//w+ABEAcFoDu/T////8BkACIwwLQvf/P//9/ABIAcVgAuvf/";
/// Declares a 1 GB window.
const BROTLI_LARGE_WINDOW: &str = "ER4IAAJsYXJnZQM=";

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

fn compress_gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    read_all(GzEncoder::new(bytes.as_ref(), Compression::fast()))
}

fn decode_base64(text: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(text).unwrap()
}

/// Responds to `/N` with the headers and the body at index N. The end of the connection ends the body.
fn start_server(responses: Vec<(&'static str, Vec<u8>)>) -> WebServer {
    WebServer::start(move |path, _, stream| {
        let (headers, body) = &responses[path[1..].parse::<usize>().unwrap()];
        stream.write_all(
            &[format!("HTTP/1.1 200 OK\r\nconnection: close\r\n{headers}\r\n\r\n").as_bytes(), body].concat(),
        )
    })
}

/// Returns the text of each response, or the error that `fetch` threw, under `--max-response 100kB`.
fn fetch_texts(responses: Vec<(&'static str, Vec<u8>)>) -> Vec<String> {
    let (response_count, server, test_db) = (responses.len(), start_server(responses), TestDatabase::new());
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address, "--max-response", "100kB"]);
    (0..response_count).map(|index| fetch_text(&test_db, &format!("http://{}/{index}", server.address), "{}")).collect()
}

#[test]
fn compressed_bodies_are_decoded() {
    let (head, tail) = BODY.split_at(5);
    let texts = fetch_texts(vec![
        ("content-encoding: gzip", compress_gzip(BODY)),
        ("Content-Encoding: X-GZip", compress_gzip(BODY)),
        ("content-encoding: gzip", [compress_gzip(head), compress_gzip(tail)].concat()),
        ("content-encoding: deflate", read_all(ZlibEncoder::new(BODY.as_bytes(), Compression::fast()))),
        ("content-encoding: deflate", read_all(DeflateEncoder::new(BODY.as_bytes(), Compression::fast()))),
        ("content-encoding: br", decode_base64(BROTLI_BODY)),
        ("content-encoding: br, gzip", compress_gzip(decode_base64(BROTLI_BODY))),
        ("content-encoding: br\r\ncontent-encoding: gzip", compress_gzip(decode_base64(BROTLI_BODY))),
        ("transfer-encoding: gzip", compress_gzip(BODY)),
        ("content-encoding: identity", BODY.into()),
        ("content-encoding: UTF-8", BODY.into()),
    ]);
    assert_eq!(texts, [BODY; 11]);
}

#[test]
fn unsupported_or_corrupt_encoding_throws() {
    let truncate_bytes = |bytes: Vec<u8>| bytes[..bytes.len() - 3].to_vec();
    let (responses, expected_errors): (Vec<_>, Vec<_>) = [
        (("content-encoding: zstd", BODY.into()), r#"content-encoding "zstd" is not supported"#),
        (("content-encoding: gzip", BODY.into()), "invalid gzip data"),
        (("content-encoding: gzip", truncate_bytes(compress_gzip(BODY))), "invalid gzip data"),
        (("content-encoding: br", truncate_bytes(decode_base64(BROTLI_BODY))), "invalid br data"),
        (("content-encoding: br", decode_base64(BROTLI_LARGE_WINDOW)), "invalid br data"),
        (("content-encoding: br,br,br,br,br,br", BODY.into()), "6 encodings"),
    ]
    .into_iter()
    .unzip();
    for (error, expected_error) in fetch_texts(responses).iter().zip(expected_errors) {
        assert_contains_all(error, &["TypeError: the response of 127.0.0.1", expected_error]);
    }
}

#[test]
fn max_response_limits_the_decompressed_size() {
    let texts = fetch_texts(vec![
        ("content-encoding: gzip", compress_gzip("x".repeat(102_400))),
        ("content-encoding: gzip", compress_gzip("x".repeat(102_401))),
        ("content-encoding: br", decode_base64(BROTLI_BOMB)),
        // The corrupt end is never reached, because decompression stops at the limit.
        ("content-encoding: gzip", [compress_gzip("x".repeat(200_000)), b"not a gzip member".into()].concat()),
    ]);
    assert_eq!(texts[0].len(), 102_400);
    for error in &texts[1..] {
        assert_contains_all(error, &["TypeError: the decompressed response", "larger than 100 kB (--max-response)"]);
    }
}

#[test]
fn empty_body_is_not_decoded_and_headers_are_kept() {
    let (server, test_db) = (start_server(vec![("content-encoding: gzip", compress_gzip(BODY))]), TestDatabase::new());
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    for (method, body) in [("HEAD", ""), ("GET", BODY)] {
        let fetch = format!("await fetch('http://{}/0', {{method: '{method}'}})", server.address);
        let expression = format!("{fetch}.then(async r => [r.headers.get('content-encoding'), await r.text()])");
        assert_eq!(evaluate_expression(&test_db, &expression), json!(["gzip", body]));
    }
}

#[test]
fn text_is_utf8_whatever_the_charset_and_bytes_can_be_converted() {
    let latin1 = ("content-type: text/plain; charset=iso-8859-1", b"n\xe9".to_vec());
    let (server, test_db) =
        (start_server(vec![latin1, ("content-encoding: gzip", compress_gzip("\u{feff}né"))]), TestDatabase::new());
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    let build_url = |index: usize| format!("http://{}/{index}", server.address);
    assert_eq!(
        [fetch_text(&test_db, &build_url(0), "{}"), fetch_text(&test_db, &build_url(1), "{}")],
        ["n\u{fffd}", "né"]
    );
    let bytes = format!("await (await fetch('{}')).bytes()", build_url(0));
    let expression = format!(r#"db.query("select convert_from($1, 'WIN1252') as text", [{bytes}])[0].text"#);
    assert_eq!(evaluate_expression(&test_db, &expression), "né");
}
