//! npm packages, bundled by esbuild from `tests/data/bundles` and run as ES-module jobs against mocks on loopback.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::support::database::{TestDatabase, quote_literal};
use crate::support::web::{WebServer, format_response};

#[track_caller]
fn capture_stdout(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn build_bundle(entry_file: &str) -> String {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/bundles");
    // This directory has only the native executable for this platform, which needs no Node.js.
    let mut packages = directory.join("node_modules/@esbuild").read_dir().expect("run scripts/setup --test");
    let mut esbuild = Command::new(packages.next().unwrap().unwrap().path().join("bin/esbuild"));
    String::from_utf8(capture_stdout(esbuild.args(["--bundle", "--format=esm", entry_file]).current_dir(directory)))
        .unwrap()
}

/// Returns the result of a run of the bundle of `entry_file`, or its error.
fn run_bundle(entry_file: &str, params: &Value) -> Value {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--allow-net", "127.0.0.1"]);
    test_db.create_job("bundle", "script", &build_bundle(entry_file));
    let run_id = test_db.query(&format!("select submit('bundle', {})", quote_literal(&params.to_string())));
    serde_json::from_str(&test_db.wait_for_run(&run_id, "coalesce(result, to_jsonb(error))")).unwrap()
}

fn get_body(request: &str) -> &str {
    request.split_once("\r\n\r\n").unwrap().1
}

fn get_header<'a>(request: &'a str, name: &str) -> &'a str {
    request.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
}

#[test]
fn zod_validates_params() {
    let order = json!({"email": "ada@shop.test", "url": "https://shop.test/7", "lines": [{"sku": "a"}]});
    assert_eq!(run_bundle("zod.js", &json!({"order": order}))["lines"], json!([{"sku": "a", "quantity": 1}]));
    let order = json!({"email": "ada", "url": "/7", "lines": [{"sku": "a", "quantity": 0}]});
    assert_eq!(run_bundle("zod.js", &json!({"order": order})), json!(["email", "url", "lines.0.quantity"]));
}

#[test]
fn jose_signs_and_verifies_rs256() {
    let directory = tempfile::tempdir().unwrap();
    let run_openssl =
        |args: &str| capture_stdout(Command::new("openssl").args(args.split(' ')).current_dir(&directory));
    run_openssl("genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:2048 -out key.pem");
    let private_key = std::fs::read_to_string(directory.path().join("key.pem")).unwrap();
    let key_set = Mutex::new(String::new());
    let server = WebServer::start(move |_, request, stream| {
        let mut key_set = key_set.lock().unwrap();
        key_set.push_str(get_body(request));
        stream.write_all(format_response(200, "", &key_set).as_bytes())
    });

    let result =
        run_bundle("jose.js", &json!({"url": format!("http://{}", server.address), "privateKey": private_key}));
    assert_eq!(result["order"], 7, "{result}");
    assert_eq!(result["errorCode"], "ERR_JWS_SIGNATURE_VERIFICATION_FAILED");
    // RS256 is deterministic, so OpenSSL must produce the same signature.
    let (signed_text, signature) = result["token"].as_str().unwrap().rsplit_once('.').unwrap();
    std::fs::write(directory.path().join("signed_text"), signed_text).unwrap();
    assert_eq!(signature, BASE64_URL_SAFE_NO_PAD.encode(run_openssl("dgst -sha256 -sign key.pem signed_text")));
}

#[test]
fn stripe_retries_a_request_and_verifies_a_webhook() {
    let is_first_request = AtomicBool::new(true);
    let server = WebServer::start(move |path, _, stream| {
        let (status, body) = match path {
            _ if is_first_request.swap(false, Ordering::Relaxed) => (503, json!({"error": {"type": "api_error"}})),
            "/v1/customers" => (200, json!({"id": "cus_1", "object": "customer"})),
            _ => (404, json!({"error": {"type": "invalid_request_error", "message": "No such customer"}})),
        };
        stream.write_all(format_response(status, "content-type: application/json\r\n", &body.to_string()).as_bytes())
    });
    let (payload, timestamp) = (r#"{"object":"event","type":"invoice.paid"}"#, chrono::Utc::now().timestamp());
    let mac = Hmac::<Sha256>::new_from_slice(b"whsec_mock").unwrap().chain_update(format!("{timestamp}.{payload}"));
    let digest: String = mac.finalize().into_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    let webhook =
        json!({"payload": payload, "signature": format!("t={timestamp},v1={digest}"), "secret": "whsec_mock"});

    assert_eq!(
        run_bundle("stripe.js", &json!({"url": format!("http://{}", server.address), "webhook": webhook})),
        json!({"customerId": "cus_1", "errorType": "StripeInvalidRequestError", "eventType": "invoice.paid"})
    );
    let [first_request, retry, _] = &server.requests()[..] else { panic!("{:?}", server.requests()) };
    assert_eq!(get_body(retry), "email=ada%40shop.test&metadata[order]=7");
    assert_eq!(get_header(retry, "authorization"), "Bearer sk_test_mock");
    assert!(get_header(retry, "idempotency-key").starts_with("stripe-node-retry-"), "{retry}");
    assert_eq!(get_header(retry, "idempotency-key"), get_header(first_request, "idempotency-key"));
}

#[test]
fn s3_client_puts_gets_and_lists_objects() {
    // The body and the checksum header of the uploaded object.
    let object = Mutex::new((String::new(), String::new()));
    let server = WebServer::start(move |path, request, stream| {
        let (body, checksum) = &mut *object.lock().unwrap();
        let response_text = match path.split('?').next().unwrap() {
            "/reports/day%201.csv" if request.starts_with("PUT") => {
                (*body, *checksum) = (get_body(request).into(), get_header(request, "x-amz-checksum-crc32").into());
                format_response(200, "etag: \"v1\"\r\n", "")
            }
            "/reports/day%201.csv" => format_response(200, &format!("x-amz-checksum-crc32: {checksum}\r\n"), body),
            "/reports/" => format_response(
                200,
                "",
                "<ListBucketResult><Contents><Key>day 1.csv</Key></Contents></ListBucketResult>",
            ),
            _ => format_response(404, "", "<Error><Code>NoSuchKey</Code><Message>No such key</Message></Error>"),
        };
        stream.write_all(response_text.as_bytes())
    });

    assert_eq!(
        run_bundle("s3.js", &json!({"url": format!("http://{}", server.address)})),
        json!({"etag": "\"v1\"", "text": "né,12", "keys": ["day 1.csv"], "errorName": "NoSuchKey"})
    );
    for request in server.requests() {
        assert!(get_header(&request, "authorization").starts_with("AWS4-HMAC-SHA256 Credential=mock-id/"), "{request}");
    }
}
