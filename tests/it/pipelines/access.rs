//! Which roles may subscribe to a dataset, and which parts of a pipeline each role can read.

use super::{create_dataset, create_subscription, wait_for_data, wait_until_idle};
use crate::support::synchronization::stop_ticks;
use crate::support::tenants::{MultiTenantFixture, Role};

const VIEW_ROW_COUNTS_SQL: &str = "select (select count(*) from subscription), (select count(*) from dataset),
                            (select count(*) from dataset_metrics), (select count(*) from topology), (select count(*) from run)";

#[derive(Debug, Default, PartialEq)]
struct ViewRowCounts {
    subscription: u32,
    dataset: u32,
    dataset_metrics: u32,
    topology: u32,
    run: u32,
}

/// Counts the rows that `role` can read in each view.
fn count_view_rows(role: &Role) -> ViewRowCounts {
    let counts: Vec<u32> = role.query(VIEW_ROW_COUNTS_SQL).split('|').map(|count| count.parse().unwrap()).collect();
    let [subscription, dataset, dataset_metrics, topology, run] = counts[..] else {
        panic!("expected 5 columns, got {counts:?}")
    };
    ViewRowCounts { subscription, dataset, dataset_metrics, topology, run }
}

/// Gives `shop` a feed of all orders and a transform by `customer`, to which `bank` and `caller` may subscribe.
fn create_orders_pipeline() -> MultiTenantFixture {
    let fixture = MultiTenantFixture::new();
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = &fixture;
    create_dataset(shop, "orders", "sql", "select * from (values (1, 'one'), (2, 'two')) o (customer, item)", "");
    let transform_sql = "select o -> 'item' as item from pgjobd.source('orders') o where o -> 'customer' = pgjobd.params() -> 'customer'";
    let extra_assignments =
        format!(", sources = '{{orders}}', vars = '{{customer}}', callers = '{{{bank}, {caller}}}'");
    create_dataset(shop, "mine", "sql", transform_sql, &extra_assignments);
    test_db.query(&format!(
        "select set_secured_var('{bank}', 'customer', '1'), set_secured_var('{caller}', 'customer', '2')"
    ));
    fixture
}

#[test]
fn secured_var_comes_from_the_role() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = create_orders_pipeline();
    let _daemon = test_db.start_daemon(&[]);
    wait_for_data(&bank, &create_subscription(&bank, "mine", "{}"), r#"[{"item": "one"}]"#);
    wait_for_data(&caller, &create_subscription(&caller, "mine", r#"{"customer": 2}"#), r#"[{"item": "two"}]"#);
    caller.assert_query_fails(r#"select subscribe('mine', '{"customer": 1}')"#, "is secured");
    shop.assert_query_fails(r#"select subscribe('mine', '{"customer": 1}')"#, "has no value");
    caller.assert_query_fails(&format!("select set_secured_var('{caller}', 'customer', '1')"), "permission denied");
    caller.assert_query_fails("select unsecure_var('customer')", "permission denied");
    assert_eq!(caller.query("select name, value from secured_var"), "customer|2");

    let member = Role::new(&test_db, "member");
    test_db.superuser.query(&format!("grant {bank} to {member}"));
    wait_for_data(&member, &create_subscription(&member, "mine", "{}"), r#"[{"item": "one"}]"#);
    test_db.superuser.query(&format!("grant {caller} to {member}"));
    member.assert_query_fails("select subscribe('mine')", "or several");
}

#[test]
fn privilege_change_applies_immediately_without_running_node() {
    let MultiTenantFixture { test_db, shop, bank, .. } = create_orders_pipeline();
    let daemon = test_db.start_daemon(&[]);
    let subscription = create_subscription(&bank, "mine", "{}");
    wait_until_idle(&test_db);
    drop(daemon);
    let data_sql = format!("select data({subscription})");
    assert_eq!(bank.query(&data_sql), r#"{"item": "one"}"#);
    test_db.query(&format!("select set_secured_var('{bank}', 'customer', '2')"));
    assert_eq!(bank.query(&data_sql), "");
    assert_eq!(
        bank.query("select version, row_count, last_update, waiting_for from subscription"),
        "|||a node to apply the change of a secured var"
    );

    let _daemon = test_db.start_daemon(&[]);
    bank.wait_for_rows(&data_sql, r#"{"item": "two"}"#);
    test_db.query("select set_secured_var(role, name, null) from secured_var");
    bank.wait_for_rows("select problem like '%is secured%', version from subscription", "t|");
    bank.assert_query_fails(r#"select subscribe('mine', '{"customer": 2}')"#, "is secured");

    test_db.query(&format!("select set_secured_var('{bank}', 'customer', '1')"));
    bank.wait_for_rows(&data_sql, r#"{"item": "one"}"#);
    shop.query("update job set callers = null");
    bank.assert_query_fails(&data_sql, "no longer among the job's callers");
    test_db.wait_for_rows("select count(*) from _cache", "0");
}

#[test]
fn subscribers_are_isolated_from_each_other() {
    let MultiTenantFixture { test_db, shop, bank, caller, unprivileged_role } = create_orders_pipeline();
    let _daemon = test_db.start_daemon(&[]);
    shop.query("update job set interval = 'every 1 second' where name = 'mine'");
    let bank_subscription = create_subscription(&bank, "mine", "{}");
    test_db.wait_for_rows("select count(*) > 0 from run where trigger = 'schedule' and refresh is not null", "t");
    stop_ticks(&test_db);
    wait_until_idle(&test_db);
    // A tick that fired before the feed's first update is recorded as a skipped run with no vars.
    test_db.query("select cleanup(id) from run where state = 'skipped'");

    assert_eq!(count_view_rows(&caller), ViewRowCounts::default());
    assert_eq!(
        count_view_rows(&bank),
        ViewRowCounts { subscription: 1, dataset: 1, dataset_metrics: 0, topology: 1, run: 0 }
    );
    let owner_counts = count_view_rows(&shop);
    assert_eq!(
        owner_counts,
        ViewRowCounts { subscription: 0, dataset: 2, dataset_metrics: 2, topology: 2, run: owner_counts.run }
    );
    let version = bank.query("select version from subscription");
    for other_role in [&caller, &shop] {
        other_role.assert_query_fails(&format!("select data({bank_subscription})"), "there is no subscription");
        assert_eq!(
            other_role.query(&format!("select renew({bank_subscription}), unsubscribe({bank_subscription})")),
            "f|f"
        );
    }
    assert_eq!(caller.query(&format!("select output({version})")), "");
    caller.assert_query_fails("select subscribe('orders')", "there is no job");
    unprivileged_role.assert_query_fails("select pgjobd.subscribe('mine')", "permission denied");
    for table in ["_cache", "_subscription", "_output", "_job_dependency", "_secured_value", "_cache_state"] {
        caller.assert_query_fails(&format!("table {table}"), "permission denied");
    }

    let submitted_run = caller.query(r#"select submit('mine', '{"customer": 1}')"#);
    assert_eq!(caller.wait_for_run(&submitted_run, "state, vars"), "skipped|");
    let submitted_run = bank.query(&format!("select submit('mine', run_as => '{bank}')"));
    assert_eq!(bank.wait_for_run(&submitted_run, "state, vars"), "failed|");
    assert_eq!(bank.wait_for_run(&bank.query("select submit('mine')"), "refresh"), "sources_unchanged");
}

#[test]
fn caller_submit_does_not_leak_vars_of_other_subscribers() {
    let MultiTenantFixture { test_db, bank, caller, .. } = create_orders_pipeline();
    test_db.query("select unsecure_var('customer')");
    let _daemon = test_db.start_daemon(&[]);
    create_subscription(&bank, "mine", r#"{"customer": 1}"#);
    wait_until_idle(&test_db);
    let submit_as_caller = |params: &str| {
        let run = caller.query(&format!("select submit('mine', '{params}')"));
        wait_until_idle(&test_db);
        caller.wait_for_run(&run, "state, vars, params")
    };
    assert_eq!(submit_as_caller("{}"), "skipped||{}");
    assert_eq!(test_db.query("select successes from dataset_metrics where job = 'mine'"), "2");
    assert_eq!(submit_as_caller(r#"{"customer": 1}"#), r#"succeeded|{"customer": 1}|{"customer": 1}"#);
    create_subscription(&caller, "mine", r#"{"customer": 2}"#);
    wait_until_idle(&test_db);
    assert_eq!(submit_as_caller("{}"), r#"succeeded|{"customer": 2}|{"customer": 2}"#);
}

#[test]
fn caller_cancel_does_not_discard_pending_update() {
    let MultiTenantFixture { test_db, shop, bank, .. } = create_orders_pipeline();
    let _daemon = test_db.start_daemon(&[]);
    let text = "select pg_advisory_xact_lock_shared(1); select count(*) from pgjobd.source('orders')";
    create_dataset(&shop, "mine", "sql", text, ", vars = null");
    let subscription = create_subscription(&shop, "mine", "{}");
    wait_until_idle(&test_db);
    let set_row_count = |row_count: u32| {
        create_dataset(&shop, "orders", "sql", &format!("select generate_series(1, {row_count})"), "");
        test_db.wait_for_rows("select row_count from dataset where job = 'orders'", &row_count.to_string());
    };
    test_db.query("select pg_advisory_lock(1)");
    set_row_count(3);
    test_db.superuser.wait_for_rows(
        "select count(*) from pg_stat_activity where wait_event = 'advisory' and datname = current_database()",
        "1",
    );
    let submitted_run = bank.query("select submit('mine')");
    bank.wait_for_rows("select waiting_for like '%the update before it' from run", "t");
    set_row_count(4);
    assert_eq!(bank.query(&format!("select cancel({submitted_run})")), "t");
    test_db.query("select pg_advisory_unlock(1)");
    wait_for_data(&shop, &subscription, r#"[{"count": 4}]"#);
}

#[test]
fn revoke_access_drops_caches_of_subscriber() {
    let MultiTenantFixture { test_db, bank, .. } = create_orders_pipeline();
    let _daemon = test_db.start_daemon(&[]);
    create_subscription(&bank, "mine", "{}");
    wait_until_idle(&test_db);
    test_db.query(&format!("select revoke_access('{bank}')"));
    test_db.wait_for_rows(
        "select problem like '%has lost its access', (select count(*) from _cache) from subscription",
        "t|0",
    );
}

#[test]
fn dependencies_are_scoped_to_owner() {
    let MultiTenantFixture { test_db, shop, bank, .. } = create_orders_pipeline();
    let _daemon = test_db.start_daemon(&[]);
    create_dataset(&bank, "copy", "sql", "select pgjobd.source('orders')", ", sources = '{orders}'");
    bank.assert_query_fails("select subscribe('copy')", "does not exist: copy -> orders");

    shop.create_job("secret", "sql", "select 42");
    shop.create_job("report", "sql", "select pgjobd.upstream('secret')");
    bank.create_job("follow", "sql", "select pgjobd.upstream('secret')");
    test_db.query(&format!(
        "update job set after = '{{secret}}', callers = '{{{bank}}}' where name in ('report', 'follow')"
    ));
    shop.query("select submit('secret')");
    wait_until_idle(&test_db);
    assert_eq!(test_db.query("select job from run order by id"), "secret\nreport");
    assert!(bank.query("select problem from job_status where name = 'follow'").ends_with("follow -> secret"));
    let run_as_bank = bank.query(&format!("select submit('report', run_as => '{bank}')"));
    assert!(bank.wait_for_run(&run_as_bank, "error").contains("cannot read the owner's other runs"));
}
