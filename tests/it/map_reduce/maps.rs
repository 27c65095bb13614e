//! Map/reduce: items, steps, failures and nesting.

use crate::support::database::{TestDatabase, quote_literal};

/// `gate(name)` waits until the test has inserted that name into the table `opened`.
const GATE_FUNCTION: &str =
    "function gate(name) { while (!db.query('select from opened where name = $1', [name]).length) job.sleep(10); }";

/// Creates a database with the script job `j`, which may call `gate` and `see`, and the tables `opened` and `seen`.
pub fn create_script_database(script: &str) -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db.query("create table opened (name text); create table seen (n serial, what text)");
    deploy_script(&test_db, script);
    test_db
}

pub fn deploy_script(test_db: &TestDatabase, script: &str) {
    test_db.create_job(
        "j",
        "script",
        &format!(
            "{script}\n{GATE_FUNCTION}\nfunction see(what) {{ db.execute('insert into seen (what) values ($1)', [what]); }}"
        ),
    );
}

pub fn list_child_values(test_db: &TestDatabase, run: &str, column: &str) -> String {
    test_db.query(&format!("select string_agg({column}::text, ' ' order by item) from run where parent = {run}"))
}

#[test]
fn items_come_from_array_iterable_or_query() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table items as select g as n, 'x' || g as items from generate_series(1, 3) g");
    for (items, expected) in [
        ("[1, 'two', null, [3], {a: 4}, undefined]", r#"[1, "two", null, [3], {"a": 4}, null]"#),
        ("new Set([5, 6])", "[5, 6]"),
        ("(function* () { for (const row of db.query('select n from items')) yield row.n; })()", "[1, 2, 3]"),
        ("[9007199254740993n, 'a\\0b']", "[9007199254740993, \"a\u{fffd}b\"]"),
        (
            "{sql: 'select * from items where n = any ($1) order by n desc; -- two', args: [[1, 3]]}",
            r#"[{"n": 3, "items": "x3"}, {"n": 1, "items": "x1"}]"#,
        ),
        ("[]", "[]"),
        ("{sql: 'select where false'}", "[]"),
    ] {
        let script = format!(
            "const run = () => job.map({items}); const map = (item) => item; const reduce = (results) => [...results];"
        );
        assert_eq!(test_db.run_text("script", &script, "state, error, result"), format!("succeeded||{expected}"));
    }
}

#[test]
fn results_stream_in_item_order_at_any_size() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = "
        const run = () => job.map({sql: 'select g from generate_series(0, 11999) g'});
        const map = ({g}) => g % 1000 == 7 ? [g, 'x'.repeat(900000)] : [g];
        function reduce(results) {
          let next = 0;
          for (const [g] of results) if (g !== next++) throw new Error(`${g} is out of order`);
          return [next, results.filter((result) => result[1]).toArray().length];
        }";
    assert_eq!(test_db.run_text("script", script, "error, result"), "|[12000, 12]");
}

#[test]
fn steps_run_in_order_with_params_and_custom_function_names() {
    let test_db = create_script_database(
        "const run = () => job.map(['a', 'b'], {map: each, onMapped: 'between', reduce: last, concurrency: 1});
         async function each(item, params) { see(item + params.p); return item; }
         function between(params) { see('between' + params.p); return () => {}; }
         function last(results, params) { see('last' + params.p); return [...results].join(''); }
         function reduce() { throw new Error('not this one'); }",
    );
    let _daemon = test_db.start_daemon(&[]);
    let run = test_db.query(r#"select submit('j', '{"p": 7}', priority => 3)"#);
    assert_eq!(test_db.wait_for_run(&run, "state, result, attempt, progress"), "succeeded|\"ab\"|1|100");
    assert_eq!(test_db.query("select string_agg(what, ' ' order by n) from seen"), "a7 b7 between7 last7");
    assert_eq!(list_child_values(&test_db, &run, "(job, trigger, priority, item)"), "(j,parent,3,0) (j,parent,3,1)");
    assert_eq!(test_db.query("select count(*) filter (where parent is null), count(*) from run"), "1|3");
    assert_eq!(test_db.query("select runs, last_run_id from job_metrics, job_status"), format!("1|{run}"));
    assert_eq!(
        test_db.run_text("script", "const run = () => job.map([1]), map = () => 1", "state, result"),
        "succeeded|"
    );
}

#[test]
fn invalid_map_call_fails_parent_with_cause() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--max-params", "2kB"]);
    for (script, expected_error) in [
        ("const run = () => job.map(5)", "takes an array, an iterable or {sql, args}"),
        ("const run = () => job.map([1], {reduce: 'nope'})", "a function named \"nope\""),
        ("const run = () => job.map([1], {concurrency: 0})", "concurrency must be a whole number"),
        ("const run = () => job.map([1], {retry: 1})", "has no option \"retry\""),
        ("const run = () => ({inner: job.map([1])})", "not inside another value"),
        ("const run = () => job.map({sql: 'select * from nope'})", "\"nope\" does not exist"),
        ("const run = () => job.map({sql: 'select 1; select 2'})", "takes one query"),
        ("const run = () => job.map([1, 'x'.repeat(3000)])", "item 1"),
        ("const run = () => job.map((function* () { yield* Array(6000).keys(); throw 'midway'; })())", "midway"),
        ("function run() { job.map([1]); return job.map([2]); }", "job.map follows another"),
        ("function run() { job.resume(1); return job.map([2]); }", "job.map follows another"),
        ("const run = () => job.map([]), reduce = () => job.map([1])", "can map only once"),
        ("const run = () => job.map([]), onMapped = () => job.map([1])", "can map only once"),
        ("const run = () => job.map([]), onMapped = () => ({success: false, message: 'not so'})", "not so"),
    ] {
        let outcome = test_db.run_text("script", &format!("{script}; function map() {{}}"), "state, error");
        assert!(outcome.starts_with("failed|") && outcome.contains(expected_error), "{script}: {outcome}");
    }
    assert_eq!(test_db.query("select count(*) from run where parent is not null"), "0");
}

#[test]
fn required_scripts_stay_pinned_until_full_restart() {
    let test_db = create_script_database(
        "const lib = require('lib');
         function run() { see('run'); gate('run'); return job.map([1]); }
         const map = () => lib.age, reduce = (results) => [...results, lib.age].join(' ');",
    );
    test_db.create_job("lib", "script", "exports.age = 'old'");
    let _daemon = test_db.start_daemon(&[]);
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows("select distinct what from seen", "run");
    test_db.create_job("lib", "script", "exports.age = 'new'");
    test_db.query("insert into opened values ('run')");
    assert_eq!(test_db.wait_for_run(&run, "result"), r#""old old""#);
    for (failed_only, expected_result) in [(true, r#""old old""#), (false, r#""new new""#)] {
        test_db.query(&format!("select restart({run}, {failed_only})"));
        assert_eq!(test_db.wait_for_run(&run, "result"), expected_result);
    }
    assert_eq!(test_db.query(&format!("select cleanup({run}); select count(*) from _pinned_script")), "0");
}

#[test]
fn waiting_parent_releases_worker_but_keeps_concurrency_slot_and_text_version() {
    let test_db = create_script_database(
        "const run = () => job.map([0, 1, 2, 3]);
         function map(item) { if (item == 3) gate('map'); return 'old'; }
         function reduce(results) { gate('reduce'); return 'old ' + [...results]; }",
    );
    test_db.query("update job set concurrency = 1");
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    let [first_run, second_run] = [(); 2].map(|()| test_db.query("select submit('j')"));
    let build_status_query =
        |run: &str| format!("select state, waiting_for, progress, node is null from run where id = {run}");
    test_db.wait_for_rows(&build_status_query(&first_run), "waiting|its children: 3 of 4 have ended|75|t");
    assert_eq!(test_db.query(&build_status_query(&second_run)), "waiting|a place under the concurrency limit of 1||t");

    deploy_script(
        &test_db,
        "const run = () => job.map([0]), map = () => 'new', reduce = (results) => 'new ' + [...results]",
    );
    test_db.query("insert into opened values ('map')");
    test_db.wait_for_rows(&build_status_query(&first_run), "running||100|f");
    test_db.query("insert into opened values ('reduce')");
    assert_eq!(test_db.wait_for_run(&first_run, "result"), "\"old old,old,old,old\"");
    assert_eq!(test_db.wait_for_run(&second_run, "result"), "\"new new\"");
    assert_eq!(
        test_db.query(&format!("select count(distinct version) from run where {first_run} in (id, parent)")),
        "1"
    );
}

#[test]
fn ticks_of_map_job_do_not_overlap() {
    let test_db = create_script_database("const run = () => job.map([1]), map = () => gate('go')");
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("update job set interval = 'every 1 second'");
    test_db.wait_for_rows("select count(*) from run where parent is not null", "1");
    let mapped_at = test_db.query("select clock_timestamp()");
    let has_skipped_tick_sql = format!(
        "select count(*) > 0 from run where error like 'an earlier tick%' and (result ->> 'last')::timestamptz > '{mapped_at}'"
    );
    test_db.wait_for_rows(&has_skipped_tick_sql, "t");
    assert_eq!(test_db.query("select count(*) from run where parent is not null"), "1");
    assert_eq!(
        test_db.query("select count(*) from run where state = 'waiting' and started is null and parent is null"),
        "1"
    );
    test_db.query("insert into opened values ('go')");
    test_db.wait_for_rows("select count(*) > 1 from run where state = 'succeeded' and parent is null", "t");
}

#[test]
fn concurrency_limits_children_across_nodes() {
    let test_db = create_script_database(
        "const run = () => job.map(Array(40).keys(), {concurrency: 3});
         function map() { see('1'); gate('go'); job.sleep(5); see('-1'); }",
    );
    let _daemons = [test_db.start_daemon(&[]), test_db.start_daemon(&[])];
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows("select count(*) from seen", "3");
    test_db.query("insert into opened values ('go')");
    assert_eq!(test_db.wait_for_run(&run, "state"), "succeeded");
    assert_eq!(
        test_db.query("select max(busy), count(*) from (select sum(what::int) over (order by n) busy from seen) s"),
        "3|80"
    );
}

#[test]
fn final_child_failure_cancels_siblings_and_fails_parent() {
    let test_db = create_script_database(
        "const run = () => job.map(Array.from(Array(3000).keys(), (id) => ({id})), {retries: 1, concurrency: 1});
         function map({id}) { if (id == 1) throw new Error('no such customer'); if (id > 0) gate('never'); }
         const onMapped = () => see('onMapped'), reduce = () => see('reduce');",
    );
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("update job set retries = 5");
    let run = test_db.query("select submit('j')");
    let outcome = test_db.wait_for_run(&run, "state, attempt, error");
    assert!(
        outcome.starts_with(r#"failed|1|item 1 ({"id": 1}, run "#) && outcome.contains("no such customer"),
        "{outcome}"
    );
    assert_eq!(
        test_db.query("select state, count(*), max(attempt) from run where parent is not null group by 1 order by 1"),
        "canceled|2998|0\nfailed|1|2\nsucceeded|1|1"
    );
    assert_eq!(test_db.query("select count(*) from seen"), "0");

    deploy_script(
        &test_db,
        "const run = () => job.map([0, 1], {retries: 0});
         function map(item) { if (item == 0) { see('started'); gate('never'); } gate('fail'); throw 'failed'; }",
    );
    let run = test_db.query("select submit('j')");
    test_db.wait_for_rows("select count(*) from seen", "1");
    test_db.query("insert into opened values ('fail')");
    assert_eq!(test_db.wait_for_run(&run, "state"), "failed");
    assert_eq!(list_child_values(&test_db, &run, "state"), "canceled failed");
}

#[test]
fn on_error_continue_passes_failures_to_reduce() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = "
        const run = () => job.map(['a', 'b', 'c'], {onError: 'continue'});
        const map = (item) => item == 'b' ? {success: false, message: 'bad'} : item;
        const reduce = (results) => [...results];";
    assert_eq!(
        test_db.run_text("script", script, "result"),
        r#"["a", {"item": "b", "message": "bad", "success": false}, "c"]"#
    );
}

#[test]
fn reduce_retry_repeats_neither_children_nor_on_mapped() {
    let test_db = create_script_database(
        "const run = () => job.map([1, 2]), map = (item) => (see('map'), item), onMapped = () => see('onMapped');
         function reduce(results) { if (job.attempt == 1) throw 'once'; return [...results]; }",
    );
    test_db.query("update job set retries = 1");
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.wait_for_run(&test_db.query("select submit('j')"), "result, attempt"), "[1, 2]|2");
    assert_eq!(test_db.query("select string_agg(what, ' ' order by n) from seen"), "map map onMapped");
}

#[test]
fn maps_nest_at_most_eight_levels() {
    let test_db = create_script_database(
        "const run = () => job.map([1, 1]);
         const map = (depth, params) => depth < params.depth ? job.map([depth + 1, depth + 1]) : params.leaf;
         const reduce = (results, params) => results.reduce((sum, n) => sum + n, 0) * params.leaf;",
    );
    let _daemon = test_db.start_daemon(&[]);
    let submit_with_depth =
        |depth: u32| test_db.query(&format!(r#"select submit('j', '{{"depth": {depth}, "leaf": 1}}')"#));
    assert_eq!(test_db.wait_for_run(&submit_with_depth(8), "error, result"), "|256");
    let outcome = test_db.wait_for_run(&submit_with_depth(9), "state, error");
    assert!(outcome.starts_with("failed|item ") && outcome.contains("maps nest at most 8 deep"), "{outcome}");
    assert_eq!(test_db.query("select count(*) from run where completed is null"), "0");
}

#[test]
fn script_on_the_only_worker_can_wait_for_a_map() {
    let test_db = create_script_database(
        "const run = () => job.map([1, 2]), map = (n) => n * 2, reduce = (results) => [...results]",
    );
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    assert_eq!(test_db.run_text("script", "const run = () => job.wait(job.submit('j')).result", "result"), "[2, 4]");
}

#[test]
fn map_uses_tenant_privileges_and_is_hidden_from_other_tenants() {
    let test_db = TestDatabase::new();
    let [owner_role, other_role] = ["ann", "bob"].map(|name| test_db.create_role(name));
    test_db.query(&format!("select grant_access('{owner_role}'), grant_access('{other_role}')"));
    let _daemon = test_db.start_daemon(&[]);
    let script = "
        const run = () => job.map({sql: 'select current_user as who'});
        function map({who}) { db.transaction(() => { job.emit(who); job.save(1); }); return db.query('select current_user')[0]; }
        const reduce = (results) => [...results][0].current_user;";
    let (owner_client, other_client) = (test_db.connect(&owner_role), test_db.connect(&other_role));
    let run = owner_client.query(&format!("select submit_text('script', {})", quote_literal(script)));
    assert_eq!(owner_client.wait_for_run(&run, "error, result #>> '{}'"), format!("|{owner_role}"));
    assert_eq!(owner_client.query(&format!("select output({run}) #>> '{{}}'")), owner_role);
    assert_eq!(other_client.query(&format!("select (select count(*) from run), count(*) from output({run})")), "0|0");
}
