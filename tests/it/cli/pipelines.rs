//! Command output for datasets and job dependencies.

use super::run_pgjobd;
use crate::support::database::TestDatabase;
use crate::support::tenants::MultiTenantFixture;

#[test]
fn unchanged_and_stale_datasets_are_reported_as_such() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table sale as select 7 as n");
    test_db.create_job("sales", "sql", "select n from sale");
    test_db.create_job("middle", "sql", "select s -> 'n' as n from pgjobd.source('sales') s");
    test_db.create_job("top", "sql", "select s -> 'n' as n from pgjobd.source('middle') s");
    test_db.query(
        "update job set dataset = true,
                        sources = case name when 'middle' then '{sales}' when 'top' then '{middle}' else sources end",
    );
    test_db.query("select subscribe('top')");
    test_db.wait_for_rows("select row_count, waiting_for from subscription", "1|");
    run_pgjobd(&test_db, "show top").assert_exit(0, "sources      middle");

    let first_version = test_db.query("select version from dataset where job = 'sales'");
    run_pgjobd(&test_db, "submit sales --wait").assert_exit(0, "unchanged");
    let output = run_pgjobd(&test_db, "output sales");
    assert!(
        output.exit_code != 0 && output.stderr.contains(&format!("the output of run {first_version}")),
        "{output:?}"
    );
    assert_eq!(run_pgjobd(&test_db, &format!("output {first_version}")).stdout, "n\n7\n");

    test_db.query("drop table sale; select submit('sales')");
    test_db.wait_for_rows("select waiting_for from subscription", r#"fresh rows of "sales", whose last update failed"#);
}

#[test]
fn pending_dependencies_are_shown_only_to_owner() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    shop.query("select schedule(name, null, 'select') from unnest('{s1,s2,mv}'::text[]) name");
    shop.query("update job set after = '{s1,s2}' where name = 'mv'");
    let waiting_sql = "select name, waiting_for from job_status where waiting_for is not null";
    assert_eq!(shop.query(waiting_sql), r#"mv|"s1", "s2" to succeed"#);
    shop.wait_for_run(&shop.query("select submit('s1')"), "id");
    shop.wait_for_rows(waiting_sql, r#"mv|"s2" to succeed; "s1" has succeeded"#);
    run_pgjobd(&test_db, &format!("show {shop}/mv"))
        .assert_exit(0, r#"waiting for  "s2" to succeed; "s1" has succeeded"#);
    let job_id = test_db.query("select id from job where name = 'mv'");
    assert_eq!(bank.query(&format!("select _describe_dependency_status({job_id}, _me())")), "");
}
