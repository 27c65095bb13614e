//! How rows become JSON in results, `db.query`, datasets and maps.

use serde_json::{Value, json};

use super::{assert_rows_everywhere, get_result, try_text};
use crate::support::database::TestDatabase;
use crate::support::tenants::Role;

/// Returns a script that maps over `query`, and whose result is the items.
fn build_map_script(query: &str) -> String {
    format!(
        "function run() {{ return job.map({{ sql: {} }}) }}
         function map(item) {{ return item }}
         function reduce(results) {{ return [...results] }}",
        Value::from(query)
    )
}

/// `query` must give the `expected` rows as a tenant's dataset, and as the items of its map.
#[track_caller]
fn assert_stored_rows(tenant: &Role, query: &str, expected: &Value) {
    assert_eq!(&get_result(tenant, "script", &build_map_script(query)), expected, "job.map: {query}");
    tenant.create_job("rows", "sql", query);
    tenant.query("update job set dataset = true");
    let subscription = tenant.query("select subscribe('rows')");
    tenant.wait_for_rows("select count(*) > 0 from run where job = 'rows' and completed is not null", "t");
    assert_eq!(tenant.query("select error from run where job = 'rows' and error is not null"), "");
    tenant.wait_for_rows(&format!("select jsonb_agg(row) = $${expected}$$ from data({subscription}) row"), "t");
}

#[test]
fn repeated_column_names_get_unused_suffixes() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let query = r#"select count(*) filter (where n > 1), count(*), 7 as count_2, 8 as count, 1 as "a""\", 2 as "a""\"
                   from generate_series(1, 3) n"#;
    let expected = json!([{"count": 2, "count_3": 3, "count_2": 7, "count_4": 8, "a\"\\": 1, "a\"\\_2": 2}]);
    assert_rows_everywhere(&test_db, query, &expected);
    assert_eq!(try_text(&test_db, "map.js", &build_map_script(query)), expected);
    assert_stored_rows(&Role::create_tenant(&test_db, "shop"), query, &expected);
}

#[test]
fn arrays_of_any_element_type_are_json_arrays() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "create type size as enum ('s', 'm', 'x,l'); create type pair as (a int, b text);
         create domain positive as int check (value > 0); create domain small as positive;
         create domain day as date; create domain sizes as size[]",
    );
    let query = "select array['s', null, 'x,l']::size[] a, array[[1], [2]]::small[] b, array['2027-01-02']::day[] c,
                        array['{s,m}'::sizes] d, array[(1, 'x')::pair] e, array[box '(1,1),(0,0)', box '(2,2),(0,0)'] f,
                        '{}'::size[] g, 's'::size h, '{m}'::sizes i, array[(1, 2)] j, '1 2'::int2vector k";
    let expected = json!([{
        "a": ["s", null, "x,l"], "b": [[1], [2]], "c": ["2027-01-02"], "d": [["s", "m"]], "e": ["(1,x)"],
        "f": ["(1,1),(0,0)", "(2,2),(0,0)"], "g": [], "h": "s", "i": ["m"], "j": ["(1,2)"], "k": "1 2",
    }]);
    assert_rows_everywhere(&test_db, query, &expected);
}

#[test]
fn array_type_created_by_the_text_is_resolved() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let query = "drop domain if exists flag; create domain flag as boolean; select array[true]::flag[] as a";
    assert_rows_everywhere(&test_db, query, &json!([{"a": [true]}]));
}

#[test]
fn committing_procedure_returns_a_custom_array() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "create type size as enum ('s');
         create procedure fill(inout sizes size[]) language plpgsql as $$ begin commit; sizes := '{s}'; end $$",
    );
    let expected = json!([{"sizes": ["s"]}]);
    assert_eq!(get_result(&test_db, "sql", "call fill(null)"), expected);
    assert_eq!(get_result(&test_db, "script", &super::build_query_script("call fill(null)")), expected);
}

#[test]
fn output_settings_affect_casts_and_not_values() {
    let test_db = TestDatabase::new();
    let tenant = Role::create_tenant(&test_db, "shop");
    for setting in
        ["datestyle = German", "timezone = 'Europe/Amsterdam'", "extra_float_digits = 0", "bytea_output = escape"]
    {
        test_db.query(&format!("alter database {} set {setting}", test_db.name));
    }
    let _daemon = test_db.start_daemon(&[]);
    let query = "select date '2027-01-02' a, date '2027-01-02'::text b, timestamp '2027-01-02 03:04:05.06' c,
                        array[timestamptz '1800-01-01 00:00Z'] d, 0.1::float8 + 0.2::float8 e,
                        (0.1::float8 + 0.2::float8)::text f, 'a'::bytea g, 'a'::bytea::text h";
    let expected = json!([{
        "a": "2027-01-02", "b": "02.01.2027", "c": "2027-01-02T03:04:05.06", "d": ["1800-01-01T00:00:00+00:00"],
        "e": 0.300_000_000_000_000_04, "f": "0.3", "g": "\\x61", "h": "a",
    }]);
    assert_rows_everywhere(&test_db, query, &expected);
    assert_stored_rows(&tenant, query, &expected);
}

#[test]
fn instants_have_the_offset_of_the_texts_time_zone() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for (zone, expected) in [
        ("'Asia/Kolkata'", "2027-07-01T05:30:00+05:30"),
        ("'America/New_York'", "2027-06-30T20:00:00-04:00"),
        ("-7", "2027-06-30T17:00:00-07:00"),
    ] {
        let query = format!("set datestyle = 'SQL, DMY'; set time zone {zone}; select timestamptz '2027-07-01Z' as t");
        assert_rows_everywhere(&test_db, &query, &json!([{"t": expected}]));
    }
}

#[test]
fn date_parses_every_finite_instant() {
    let test_db = TestDatabase::new();
    test_db.query(&format!("alter role {} set timezone = 'Africa/Monrovia'", test_db.name));
    let _daemon = test_db.start_daemon(&[]);
    let script = "function run() {
        const rows = db.query(`select t, floor(extract(epoch from t) * 1000)::float8 as millis from unnest(
            '{1960-01-01, 0044-03-15 BC, 0001-01-01, 1999-12-31 23:59:59.999, 2400-02-29, 12345-06-07}'::timestamptz[]) t`);
        return [rows.map(({ t, millis }) => new Date(t).getTime() - millis), db.query(`select date '-infinity' d`)[0].d];
    }";
    assert_eq!(get_result(&test_db, "script", script), json!([[0, 0, 0, 0, 0, 0], "-infinity"]));
}

#[test]
fn finite_floats_are_numbers_in_scripts() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = "function run() {
        const values = db.query(`select unnest('{16.11, 100, 9.5e15, 1e23, 5e-324}'::float8[] || 16.11::real::float8) x`);
        const expected = [16.11, 100, 9.5e15, 1e23, 5e-324, Math.fround(16.11)];
        return [values.map(({ x }, index) => x === expected[index]), db.query(`select 16.11::real a, 'NaN'::real b`)];
    }";
    let expected = json!([[true, true, true, true, true, true], [{"a": 16.11, "b": "NaN"}]]);
    assert_eq!(get_result(&test_db, "script", script), expected);
}
