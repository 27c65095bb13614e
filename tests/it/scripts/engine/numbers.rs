//! The JavaScript type of a number, on each path into a script. Uses only the daemon's public interface.

use std::io::Write;

use crate::support::database::{TestDatabase, quote_literal};
use crate::support::web::{WebServer, format_response};

/// Floats as printed by PostgreSQL, by both directions of tie rounding, by `%.17g` and by Java.
const FLOATS: &str =
    "[16.110000610351562, 16.110000610351563, 0.10000000000000001, 9.9999999999999995e-8, 4.9E-324, 1.50]";
/// Decimals that no double rounds to, and an integer beyond 2^53.
const NON_FLOATS: &str = "[99999999999999.99, 9007199254740993.5, 0.12345678901234567891, 9007199254740993]";

#[test]
fn every_float_column_value_is_the_same_number_in_a_script() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = r"function run() {
        const rows = db.query(`
            select x, array[x] as list, to_jsonb(x) as json, float8send(x) as bytes
            from (select (n / 100.0)::real::float8 from generate_series(1, 3000) n
                  union all select 2::float8 ^ n from generate_series(-1074, 1023) n
                  union all select 1e23::float8) floats (x)`);
        const mismatches = rows.filter(({ x, list, json, bytes }) => {
            const expected = new DataView(Uint8Array.fromHex(bytes.slice(2)).buffer).getFloat64(0);
            // jsonb prints a large float as an integer.
            return x !== expected || list[0] !== expected || (expected < 2 ** 53 && json !== expected);
        });
        return [rows.length, mismatches.slice(0, 5).map(({ x }) => x)];
    }";
    assert_eq!(test_db.run_text("script", script, "error, result"), "|[5099, []]");
}

#[test]
fn json_floats_are_numbers_and_longer_decimals_are_strings_on_every_path() {
    let json = format!(r#"{{"floats": {FLOATS}, "others": {NON_FLOATS}}}"#);
    let body = json.clone();
    let server = WebServer::start(move |_, _, stream| stream.write_all(format_response(200, "", &body).as_bytes()));
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--allow-net", &server.address]);
    test_db.create_job("source", "sql", &format!("select {}::jsonb as value", quote_literal(&json)));
    let script = format!(
        "async function run(params) {{
            const values = [
                params,
                await (await fetch('http://{}/')).json(),
                db.query('select $1::text::json as value', [`{json}`])[0].value,
                job.wait(job.submit('source')).result[0].value,
            ];
            return values.map(({{ floats, others }}) => [
                floats.every((float, index) => float === {FLOATS}[index]),
                ...others.map((value) => `${{typeof value}} ${{value}}`),
            ].join());
        }}",
        server.address
    );
    test_db.create_job("reader", "script", &script);
    let run = test_db.query(&format!("select submit('reader', {})", quote_literal(&json)));
    let expected = r#""true,string 99999999999999.99,string 9007199254740993.5,string 0.12345678901234567891,bigint 9007199254740993""#;
    assert_eq!(test_db.wait_for_run(&run, "error, result"), format!("|[{}]", [expected; 4].join(", ")));
}
