//! Large params are stored outside their run's row, which must be transparent to users.

use crate::support::database::TestDatabase;
use crate::support::synchronization::wait_until_drained;

const LARGE_PARAMS_SQL: &str = "jsonb_build_object('fill', repeat('x', 50000) || 'needle')";

#[test]
fn large_params_follow_run_through_its_lifecycle() {
    let test_db = TestDatabase::new();
    test_db.create_job("sql", "sql", "select length(pgjobd.params() ->> 'fill') as n");
    test_db.create_job(
        "tree",
        "script",
        "function run(p) { return job.map([p.fill.length]); }
         function map(item, p) { return item + p.fill.length; }
         function reduce(results, p) { return [...results][0] + p.fill.length; }",
    );
    let large_run = test_db.query(&format!("select submit('sql', {LARGE_PARAMS_SQL})"));
    test_db.query(&format!("select submit_many('tree', array[{LARGE_PARAMS_SQL}, '{{\"fill\": \"ab\"}}'])"));
    let updated_run = test_db.query(&format!("select submit('sql', {LARGE_PARAMS_SQL})"));
    test_db.query(&format!("select update_run({updated_run}, '{{\"fill\": \"abc\"}}')"));
    let root_runs_sql = format!("select params = {LARGE_PARAMS_SQL}, result from run where parent is null order by id");
    assert_eq!(test_db.query(&root_runs_sql), "t|\nt|\nf|\nf|");

    let _daemon = test_db.start_daemon(&[]);
    wait_until_drained(&test_db);
    test_db.query(&format!("select restart({large_run}), run_as_new({large_run})"));
    wait_until_drained(&test_db);
    assert_eq!(test_db.query(&root_runs_sql), "t|[{\"n\": 50006}]\nt|150018\nf|6\nf|[{\"n\": 3}]\nt|[{\"n\": 50006}]");
    assert_eq!(test_db.query("select count(*) from search('needle')"), "3");

    test_db.query("select cleanup(id) from run where parent is null");
    assert_eq!(test_db.query("select count(*) from _params"), "0");
}

#[test]
fn large_params_are_readable_only_by_roles_that_see_run() {
    let test_db = TestDatabase::new();
    let [shop, other_tenant] = ["shop", "other"].map(|name| {
        let role = test_db.create_role(name);
        test_db.query(&format!("select grant_access('{role}')"));
        test_db.connect(&role)
    });
    let run_id = shop.query(&format!("select submit_text('sql', 'select 1', {LARGE_PARAMS_SQL})"));
    let read_params_sql =
        format!("select _get_large_params({run_id}) is not null, (select count(*) from _visible_params)");
    assert_eq!([shop.query(&read_params_sql), other_tenant.query(&read_params_sql)], ["t|1", "f|0"]);
}
