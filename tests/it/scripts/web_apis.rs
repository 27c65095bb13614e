//! The standard Web APIs that scripts can use, and V8's locale data.

use pgjobd::script_runtime::protocol::*;
use serde_json::json;

use super::engine::{ProcessDriver, unwrap_error, unwrap_result};

#[tokio::test]
async fn fetch_goes_through_the_daemon() {
    let mut driver = ProcessDriver::new();
    driver.call_handler = Box::new(|call| match call {
        Call::Fetch(request) if request.method == "POST" => Ok(Answer::Response(FetchResponse {
            url: request.url.clone(),
            redirected: false,
            status: 404,
            status_text: "Not Found".into(),
            headers: vec![("X-Tag".into(), "a".into()), ("x-tag".into(), "b".into())],
            body: "\u{feff}{\"id\": 9007199254740993}".into(),
        })),
        _ => Err(CallError { message: "not allowed".into(), code: None }),
    });
    let body = "const r = await fetch('https://shop.test/a b', { method: 'post', headers: { Accept: ' */* ' },
            body: new URLSearchParams({ q: 'ä &' }), signal: AbortSignal.timeout(1e6) });
        return [r.ok, r.status, r.headers.get('X-TAG'), await r.json(), r.bodyUsed]";
    assert_eq!(
        unwrap_result(driver.execute_body(body).await),
        json!([false, 404, "a, b", {"id": 9007199254740993_i64}, true])
    );
    let Some(Event::Call(_, Call::Fetch(request))) = driver.events.pop() else { panic!() };
    assert_eq!(request.url, "https://shop.test/a%20b");
    assert_eq!(request.body.unwrap(), b"q=%C3%A4+%26");
    let form_content_type = "application/x-www-form-urlencoded;charset=UTF-8";
    assert_eq!(json!(request.headers), json!([["accept", "*/*"], ["content-type", form_content_type]]));

    for (arguments, expected) in [
        ("'https://shop.test'", "TypeError: not allowed"),
        ("'/path'", "Invalid URL"),
        ("'https://shop.test', { headers: { a: 'b\\r\\nc: d' } }", "line break"),
        ("'https://shop.test', { method: 'PUT', body: {} }", "use JSON.stringify"),
        ("'https://shop.test', { signal: AbortSignal.timeout(0) }", "TimeoutError"),
    ] {
        let error = unwrap_error(driver.execute_body(&format!("await fetch({arguments})")).await);
        assert!(error.starts_with("main:1:") && error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn urls_encodings_and_digests_match_standards() {
    // RFC 4231, test case 2.
    let expected_hmac = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
    let expected_sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    let mut driver = ProcessDriver::new();
    for (body, expected) in [
        (
            "const u = new URL('../c?x=1&y=2&x=3#h', 'https://Shop.test:443/a/b/'); u.searchParams.set('x', 'a b'); u.port = 81; return [u, u.origin]",
            json!(["https://shop.test:81/a/c?x=a+b&y=2#h", "https://shop.test:81"]),
        ),
        ("const u = new URL('a:b'), p = u.searchParams; u.search = 'k=%C3%A4'; return [...p]", json!([["k", "ä"]])),
        ("return [URL.canParse('x'), btoa('\\xff!'), atob(' /y E')]", json!([false, "/yE=", "ÿ!"])),
        (
            "const d = new TextDecoder(); return Array.from(new TextEncoder().encode('\\ufeffa😀'), b => d.decode(Uint8Array.of(b), { stream: true })).join('')",
            json!("a😀"),
        ),
        ("return new TextDecoder().decode(Uint8Array.of(97, 255))", json!("a\u{fffd}")),
        ("return [crypto.sha256('abc'), crypto.hmacSha256('Jefe', 'what do ya want for nothing?')]", json!([expected_sha256, expected_hmac])),
        ("return new Uint8Array(await crypto.subtle.digest('SHA-256', Uint8Array.of(97, 98, 99))).toHex()", json!(expected_sha256)),
        (
            "const bytes = text => new TextEncoder().encode(text), data = bytes('what do ya want for nothing?'), { subtle } = crypto;
            const key = await subtle.importKey('raw', bytes('Jefe'), { name: 'HMAC', hash: 'SHA-256' }, false, ['sign', 'verify']);
            const mac = await subtle.sign('HMAC', key, data);
            return [new Uint8Array(mac).toHex(), await subtle.verify('HMAC', key, mac, data), await subtle.verify('HMAC', key, mac, bytes(''))]",
            json!([expected_hmac, true, false]),
        ),
        (
            "return [crypto.randomUUID()[14], crypto.randomUUID() === crypto.randomUUID(), crypto.getRandomValues(new Uint32Array(8)).some(Boolean)]",
            json!(["4", false, true]),
        ),
        (
            "const getName = async call => { try { await call() } catch (error) { return error.name } };
            const key = await crypto.subtle.generateKey({ name: 'AES-GCM', length: 128 }, false, ['decrypt']);
            return Promise.all([() => atob('*'), () => crypto.getRandomValues(new Uint8Array(70000)),
                () => crypto.subtle.decrypt({ name: 'AES-GCM', iv: new Uint8Array(12) }, key, new Uint8Array(32))].map(getName))",
            json!(["InvalidCharacterError", "QuotaExceededError", "OperationError"]),
        ),
        ("const signal = AbortSignal.timeout(5); while (!signal.aborted); return signal.reason.name", json!("TimeoutError")),
        ("return typeof (await WebAssembly.instantiate(Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0))).instance", json!("object")),
    ] {
        assert_eq!(unwrap_result(driver.execute_body(body).await), expected, "{body}");
    }
}

#[tokio::test]
async fn locale_data_is_present_and_the_zone_is_utc() {
    let body = "return [(1234.5).toLocaleString('de-DE'), (1234.5).toLocaleString(), new Date(0).getHours(),
        new Intl.DateTimeFormat('fr', { dateStyle: 'long', timeZone: 'America/Lima' }).format(0)]";
    assert_eq!(
        unwrap_result(ProcessDriver::new().execute_body(body).await),
        json!(["1.234,5", "1,234.5", 0, "31 décembre 1969"])
    );
}

#[tokio::test]
async fn collation_normalization_and_segmentation_have_icu_data() {
    let body = r"return [['z', 'ä', 'a'].sort((a, b) => a.localeCompare(b, 'de')), 'ä'.localeCompare('z', 'sv'),
        'e\u0301'.normalize('NFC'), 'ﬁ'.normalize('NFKD'), 'i'.toLocaleUpperCase('tr'),
        [...new Intl.Segmenter('en', { granularity: 'word' }).segment('two words')].length]";
    assert_eq!(
        unwrap_result(ProcessDriver::new().execute_body(body).await),
        json!([["a", "ä", "z"], 1, "\u{e9}", "fi", "İ", 3])
    );
}
