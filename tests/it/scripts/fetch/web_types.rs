//! `Headers`, `FormData`, `Request` and `Response`, alone and in requests.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use serde_json::{Value, json};

use super::evaluate_expression;
use crate::support::database::TestDatabase;
use crate::support::web::{WebServer, format_response};

/// Runs each function body, and compares its result or its exception as a string. `url` is in scope, and responds with
/// the request's body and content-type.
#[track_caller]
fn assert_results(cases: &[(&str, Value)]) {
    let server = WebServer::start(|path, request, stream| {
        let (head, body) = request.split_once("\r\n\r\n").unwrap();
        let content_type = head.split_inclusive('\n').find(|line| line.starts_with("content-type: "));
        let headers = content_type.map_or(String::new(), |line| format!("{}\r\n", line.trim_end()));
        stream.write_all(format_response(if path == "/empty" { 204 } else { 200 }, &headers, body).as_bytes())
    });
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    for (body, expected) in cases {
        let expression = format!("await (async (url) => {{ {body} }})('http://{}/')", server.address);
        assert_eq!(&evaluate_expression(&test_db, &expression), expected, "{body}");
    }
}

#[test]
fn headers_are_normalized_combined_and_sorted() {
    assert_results(&[
        (
            "return [...new Headers([['B', ' 1 '], ['a', 2], ['b', '3'], ['Set-Cookie', 'x'], ['set-cookie', 'y']])]",
            json!([["a", "2"], ["b", "1, 3"], ["set-cookie", "x"], ["set-cookie", "y"]]),
        ),
        (
            "const a = new Headers({ x: 1, y: 2 }), b = new Headers(a); b.set('X', 3); b.delete('Y');
            return [[...a.values()], [...b.keys()], b.get('x'), b.get('y'), String(b)]",
            json!([["1", "2"], ["x"], "3", null, "[object Headers]"]),
        ),
        (
            "new Headers({ key: 'secret\\nx' })",
            json!("TypeError: the value of the header key holds a line break or U+0000"),
        ),
        ("new Headers({ 'a b': 1 })", json!("TypeError: \"a b\" is not a valid header name")),
        ("new Headers([['a']])", json!("TypeError: expected pairs of a name and a value")),
    ]);
}

#[test]
fn each_body_type_is_sent_with_its_content_type() {
    assert_results(&[(
        "const bytes = new TextEncoder().encode('-né-');
        const bodies = ['né', bytes.subarray(1, 4), bytes.buffer, new DataView(bytes.buffer, 4), new URLSearchParams({ a: 'é' }),
            new Blob(['n', 'é'], { type: 'text/csv' }), ReadableStream.from([bytes.slice(1, 3), bytes.slice(3, 4)])];
        const responses = await Promise.all(bodies.map((body) => fetch(url, { method: 'POST', body })));
        return Promise.all(responses.map(async (r) => [await r.text(), r.headers.get('content-type')]))",
        json!([
            ["né", "text/plain;charset=UTF-8"],
            ["né", null],
            ["-né-", null],
            ["-", null],
            ["a=%C3%A9", "application/x-www-form-urlencoded;charset=UTF-8"],
            ["né", "text/csv"],
            ["né", null]
        ]),
    )]);
}

#[test]
fn forms_are_encoded_and_decoded() {
    let multipart_error = "TypeError: the body is not valid multipart/form-data: the closing boundary is missing";
    assert_results(&[
        (
            r#"const form = new FormData(); form.append('a"', 'x\ny'); form.append('f', new Blob(['z']), 'é.txt');
            const r = await fetch(url, { method: 'POST', body: form });
            return (await r.text()).replaceAll(r.headers.get('content-type').split('boundary=')[1], 'B')"#,
            json!(
                "--B\r\nContent-Disposition: form-data; name=\"a%22\"\r\n\r\nx\r\ny\r\n\
                 --B\r\nContent-Disposition: form-data; name=\"f\"; filename=\"é.txt\"\r\n\
                 Content-Type: application/octet-stream\r\n\r\nz\r\n--B--\r\n"
            ),
        ),
        (
            r#"const form = new FormData(); form.append('a', 1); form.append('b', ''); form.append('a', 2); form.set('a', 3);
            form.append('f', new File([Uint8Array.of(13, 10, 45, 45, 255)], 'a";b.bin', { type: 'x/y' }));
            const decoded = await new Response(form).formData(), file = decoded.get('f');
            return [[...decoded.keys()], decoded.getAll('a'), decoded.get('b'), file.name, file.type, [...await file.bytes()]]"#,
            json!([["a", "b", "f"], ["3"], "", "a\";b.bin", "x/y", [13, 10, 45, 45, 255]]),
        ),
        (
            r#"const headers = { 'content-type': 'Multipart/Form-Data; Boundary="a b"' };
            const body = 'preamble\r\n--a b \r\ncontent-disposition: form-data; name=k\r\n\r\nv\r\n--a b--epilogue';
            return [...await new Response(body, { headers }).formData()]"#,
            json!([["k", "v"]]),
        ),
        (
            r"await new Response('--b\r\n', { headers: { 'content-type': 'multipart/form-data; boundary=b' } }).formData()",
            json!(multipart_error),
        ),
        ("return [...await new Response(new URLSearchParams({ a: 'é &' })).formData()]", json!([["a", "é &"]])),
    ]);
}

#[test]
fn body_is_read_once_by_method_or_stream() {
    let used_error = "TypeError: the response's body has already been read";
    assert_results(&[
        (
            "const r = await fetch(url, { method: 'POST', body: 'né' }), copy = r.clone();
            const chunks = await Array.fromAsync(r.body.pipeThrough(new TextDecoderStream()));
            return [chunks.join(''), r.bodyUsed, copy.bodyUsed, (await copy.blob()).size, copy.body.locked]",
            json!(["né", true, false, 3, true]),
        ),
        (
            "const r = new Response('abc'); r.body; const copy = r.clone();
            return [r.bodyUsed, await r.text(), (await copy.arrayBuffer()).byteLength]",
            json!([false, "abc", 3]),
        ),
        (
            "const r = await fetch(url + 'empty'); return [r.body, await r.text(), await r.text(), r.bodyUsed]",
            json!([null, "", "", false]),
        ),
        ("return Array.fromAsync((await fetch(url)).body)", json!([])),
        ("const r = new Response('a'); await r.text(); await r.json()", json!(used_error)),
        ("const r = new Response('a'); await r.body.cancel(); r.clone()", json!(used_error)),
        (
            "const r = new Response('a'); r.body.getReader(); await r.text()",
            json!("TypeError: the response's body is locked to a reader"),
        ),
        (
            "await new Response(ReadableStream.from(['a'])).text()",
            json!("TypeError: the chunks of a body's stream must be Uint8Array, not string"),
        ),
    ]);
}

#[test]
fn request_passes_its_settings_and_body_on() {
    assert_results(&[
        (
            "const first = new Request(url, { method: 'patch', body: new Blob(['a']).stream(), redirect: 'manual' });
            const copy = first.clone(), second = new Request(first, { headers: { 'content-type': 'x/y' } });
            const r = await fetch(second);
            return [first.bodyUsed, second.bodyUsed, second.method, second.redirect, second.signal.aborted,
                r.headers.get('content-type'), await r.text(), await (await fetch(url, copy)).text()]",
            json!([true, true, "PATCH", "manual", false, "x/y", "a", "a"]),
        ),
        (
            "const request = new Request(url, { method: 'PUT', body: 'a' }); await fetch(request); await fetch(request)",
            json!("TypeError: the request's body has already been read"),
        ),
        ("new Request(url, { body: '' })", json!("TypeError: a GET request cannot have a body")),
        ("await fetch(url, { signal: {} })", json!("TypeError: signal must be an AbortSignal")),
    ]);
}

#[test]
fn response_constructors_follow_the_standard() {
    assert_results(&[
        (
            "const r = Response.json({ id: 9007199254740993n }, { status: 201 });
            return [r.status, r.ok, r.headers.get('content-type'), await r.json()]",
            json!([201, true, "application/json", {"id": 9007199254740993_i64}]),
        ),
        (
            "const r = Response.redirect('https://shop.test', 308), e = Response.error();
            return [r.status, r.headers.get('location'), e.type, e.status, e.ok]",
            json!([308, "https://shop.test/", "error", 0, false]),
        ),
        ("new Response('', { status: 99 })", json!("RangeError: status must be from 200 to 599, not 99")),
        ("new Response('', { status: 204 })", json!("TypeError: a response with status 204 cannot have a body")),
    ]);
}

#[test]
fn abort_cancels_the_request_stream() {
    assert_results(&[(
        "const controller = new AbortController(), reasons = [];
        const body = new ReadableStream({ pull: () => controller.abort('stop'), cancel: (reason) => reasons.push(reason) });
        await fetch(url, { method: 'POST', body, signal: controller.signal }).catch((reason) => reasons.push(reason));
        return reasons",
        json!(["stop", "stop"]),
    )]);
}

#[test]
fn abort_closes_the_connection() {
    let (close_sender, close_receiver) = mpsc::channel();
    let (arrival_sender, arrival_receiver) = mpsc::channel();
    let arrival_receiver = std::sync::Mutex::new(arrival_receiver);
    let server = WebServer::start(move |path, _, stream| {
        if path == "/stalled" {
            arrival_sender.send(()).unwrap();
            close_sender.send(stream.read(&mut [0]).unwrap_or(0)).unwrap();
            return Ok(());
        }
        arrival_receiver.lock().unwrap().recv().unwrap();
        stream.write_all(format_response(200, "", "").as_bytes())
    });
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    // The second response arrives once the server has the first request. The timer keeps the run active after the abort.
    let script = format!(
        "async function run() {{
            const controller = new AbortController(), url = 'http://{}';
            const stalled = fetch(url + '/stalled', {{ signal: controller.signal }}).catch(String);
            await fetch(url + '/arrival');
            controller.abort();
            logger.info(await stalled);
            await new Promise((resolve) => setTimeout(resolve, 600_000));
        }}",
        server.address
    );
    let run_id = test_db.query(&format!("select submit_text('script', $${script}$$)"));
    assert_eq!(close_receiver.recv_timeout(Duration::from_secs(30)), Ok(0));
    test_db.wait_for_rows("select message ~ 'AbortError' from run_log", "t");
    test_db.query(&format!("select cancel({run_id})"));
}
