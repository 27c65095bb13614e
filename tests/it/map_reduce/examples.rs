//! The map/reduce examples in modules/, and recovery from SIGKILL on three nodes.

use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::synchronization::{get_node_name, kill_node};

fn get_module_path(name: &str) -> String {
    format!("{}/modules/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn submit_after_install(test_db: &TestDatabase, arguments: &str) -> String {
    test_db.wait_for_rows("select count(*) from job", "1");
    test_db.query(&format!("select submit({arguments})"))
}

/// Waits for a running run that matches `run_condition`, kills its node, and starts a replacement node.
fn replace_busy_node(test_db: &TestDatabase, nodes: &mut [(String, Daemon)], args: &[&str], run_condition: &str) {
    let node_names = nodes.iter().map(|(name, _)| format!("'{name}'")).collect::<Vec<_>>().join(", ");
    let query =
        format!("select node from run where state = 'running' and node in ({node_names}) and {run_condition} limit 1");
    let busy_node_name =
        crate::support::wait_until(|| Some(test_db.query(&query)).filter(|n| !n.is_empty()).ok_or(query.clone()));
    let node = nodes.iter_mut().find(|(name, _)| *name == busy_node_name).unwrap();
    kill_node(test_db, &node.1);
    *node = start_node(test_db, args);
}

fn start_node(test_db: &TestDatabase, args: &[&str]) -> (String, Daemon) {
    let daemon = test_db.start_daemon(&[&["--workers", "3"], args].concat());
    (get_node_name(&daemon), daemon)
}

#[test]
fn map_of_100000_items_returns_correct_total_after_sigkill() {
    // Each phase blocks on a gate until its node has been killed.
    let test_db = crate::map_reduce::maps::create_script_database(
        "function* items() { for (let n = 1; n <= 100000; n++) { if (n == 50000) hold('run'); yield n; } }
         function hold(name) { job.progress(null, name); gate(name); }
         const run = () => job.map(items());
         function map(n) { if (n % 30000 == 0) hold('map' + n); return n; }
         function reduce(results) {
           let count = 0, total = 0;
           for (const n of results) { if (n !== ++count) throw new Error(`${n} is out of order`); total += n; }
           hold('reduce');
           return total;
         }",
    );
    let mut nodes = [(); 3].map(|()| start_node(&test_db, &[]));
    let run = test_db.query("select submit('j')");
    for phase in ["run", "map30000", "map60000", "reduce"] {
        let run_condition = format!("id = (select run from _progress where message = '{phase}')");
        replace_busy_node(&test_db, &mut nodes, &[], &run_condition);
        test_db.query(&format!("insert into opened values ('{phase}'), ('map90000')"));
    }
    assert_eq!(test_db.wait_for_run(&run, "error, result, attempt >= 3"), "|5000050000|t");
    let children_sql = "select count(*), count(distinct params), max(attempt) > 1 from run where parent is not null";
    assert_eq!(test_db.query(children_sql), "100000|100000|t");
}

#[test]
fn backfill_example_updates_each_row_exactly_once_after_sigkill() {
    let test_db = TestDatabase::new();
    // Three rows wait for a lock each, so that a node can be killed in the middle of a slice.
    test_db.query(
        "create table account (id bigint primary key, email text, email_key text, touched integer default 0);
         insert into account select g * 3, ' User' || g || '@Example.com' from generate_series(1, 20000) g;
         create function touch() returns trigger language plpgsql as $$ begin
             new.touched := old.touched + 1;
             if new.id % 1500 = 0 then perform pg_advisory_xact_lock_shared(new.id / 1500); end if;
             return new;
         end $$;
         create trigger touch before update on account for each row execute function touch();
         select pg_advisory_lock(g) from generate_series(1, 3) g",
    );
    let args = ["--modules", &get_module_path("backfill")];
    let mut nodes = [(); 3].map(|()| start_node(&test_db, &args));
    let arguments = r#"'backfill-email', '{"slice": 70}', key => 'first'"#;
    let run = submit_after_install(&test_db, arguments);
    for lock_id in 1..=3 {
        // The previous slice has the same checkpoint once it has saved, and may be on another node.
        let database_condition = "database = (select oid from pg_database where datname = current_database())";
        test_db.wait_for_rows(
            &format!("select count(*) from pg_locks where {database_condition} and objid = {lock_id} and not granted"),
            "1",
        );
        let run_condition = format!("{lock_id} * 1500 - (checkpoint -> 'next')::int between 0 and 209");
        replace_busy_node(&test_db, &mut nodes, &args, &run_condition);
        test_db.query(&format!("select pg_advisory_unlock({lock_id})"));
        assert_eq!(test_db.query(&format!("select submit({arguments})")), run);
    }
    assert_eq!(test_db.wait_for_run(&run, "error, result"), r#"|{"rows": 20000}"#);
    let rows_sql =
        "select touched, count(*) from account where email_key = 'user' || id / 3 || '@example.com' group by 1";
    assert_eq!(test_db.query(rows_sql), "1|20000");
    assert_eq!(test_db.query("select count(*), max(attempt) > 3 from run where parent is not null"), "8|t");
}

#[test]
fn report_example_counts_rows_of_schema() {
    let test_db = TestDatabase::new();
    test_db.query(
        r#"create table "a; b" as select generate_series(1, 30); create table c as select generate_series(1, 12)"#,
    );
    test_db.superuser.query("create table public.private ()");
    let _daemon = test_db.start_daemon(&["--modules", &get_module_path("report")]);
    assert_eq!(
        test_db.wait_for_run(&submit_after_install(&test_db, r#"'row-counts', '{"top": 1}'"#), "error, result"),
        r#"|{"rows": 42, "largest": [{"name": "public.\"a; b\"", "rows": 30}], "unreadable": ["public.private"]}"#
    );
}

#[test]
fn export_example_outputs_every_row_in_order() {
    let test_db = TestDatabase::new();
    test_db.query(
        r#"create table "Orders" as select g * 7 as id, repeat('x', 200) as note from generate_series(9000, 1, -1) g"#,
    );
    let _daemon = test_db.start_daemon(&["--modules", &get_module_path("export")]);
    let run = submit_after_install(&test_db, r#"'export-table', '{"table": "\"Orders\"", "step": 700}'"#);
    assert_eq!(test_db.wait_for_run(&run, "error, result"), r#"|{"rows": 9000}"#);
    let rows_sql = format!("output({run}) with ordinality o (row, n)");
    assert_eq!(
        test_db.query(&format!("select count(*), bool_and((row -> 'id')::int = n * 7) from {rows_sql}")),
        "9000|t"
    );
}
