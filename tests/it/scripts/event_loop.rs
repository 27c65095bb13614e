//! Concurrent `fetch` and timers in classic scripts.

use std::io::Write;
use std::sync::Barrier;

use crate::support::database::TestDatabase;
use crate::support::web::{WebServer, format_response};

#[test]
fn requests_under_promise_all_are_concurrent() {
    let barrier = Barrier::new(10);
    let server = WebServer::start(move |path, _, stream| {
        barrier.wait();
        stream.write_all(format_response(200, "", &path[1..]).as_bytes())
    });
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    let text = format!(
        "async function run() {{
           const fetchText = async (_, index) => (await fetch('http://{}/' + index)).text();
           return (await Promise.all(Array.from({{ length: 10 }}, fetchText))).join('');
         }}",
        server.address
    );
    assert_eq!(test_db.run_text("script", &text, "result, error"), r#""0123456789"|"#);
}

#[test]
fn timers_fire_until_the_run_ends() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for (body, expected_outcome) in [
        ("setTimeout((n) => resolve(db.query('select $1::int as n', [n])[0].n), 1, 7)", "succeeded|7|"),
        ("let count = 0; setInterval(() => ++count === 3 && resolve(count), 1)", "succeeded|3|"),
        ("clearTimeout(setTimeout(resolve, 0, 1)); setTimeout(resolve, 5, 2)", "succeeded|2|"),
        ("setTimeout(() => {}, 1e9); resolve(1)", "succeeded|1|"),
        ("setTimeout(() => { throw new Error('in timer') })", "uncaught exception: Error: in timer"),
    ] {
        let text = format!("function run() {{ return new Promise((resolve) => {{ {body} }}) }}");
        let outcome = test_db.run_text("script", &text, "state, result, error");
        assert!(outcome.contains(expected_outcome), "{body}: {outcome}");
    }
}
