//! Dataset caches: sharing between subscribers, updates, and garbage collection.

use postgres::fallible_iterator::FallibleIterator;

use super::{create_dataset, create_subscription, refresh_job, wait_for_data, wait_until_idle};
use crate::support::database::TestDatabase;

const RUN_COUNTS_SQL: &str = "select job, count(*) from run group by job order by job";

/// Creates two feeds, and a transform of both with the var `region`.
fn create_shop_pipeline(test_db: &TestDatabase) {
    test_db.query(
        "create table shop as select * from (values (1, 'north'), (2, 'south')) s (id, region);
         create table sale as select * from (values (1, 10), (1, 5), (2, 7)) s (shop, amount)",
    );
    create_dataset(test_db, "shops", "sql", "select * from shop order by id", "");
    create_dataset(test_db, "sales", "sql", "select * from sale order by shop, amount", "");
    let revenue_sql = "select sum((sale -> 'amount')::int) as total
                   from pgjobd.source('shops') shop join pgjobd.source('sales') sale on sale -> 'shop' = shop -> 'id'
                   where shop -> 'region' = pgjobd.params() -> 'region'";
    create_dataset(test_db, "revenue", "sql", revenue_sql, ", sources = '{shops, sales}', vars = '{region}'");
}

fn subscribe_to_region(test_db: &TestDatabase, name: &str) -> String {
    create_subscription(test_db, "revenue", &format!(r#"{{"region": "{name}"}}"#))
}

#[test]
fn subscribers_share_one_cache_for_each_combination_of_vars() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_shop_pipeline(&test_db);
    let (north, south) = (subscribe_to_region(&test_db, "north"), subscribe_to_region(&test_db, "south"));
    assert_eq!(test_db.query("select count(*) from dataset"), "4");
    wait_for_data(&test_db, &north, r#"[{"total": 15}]"#);
    wait_for_data(&test_db, &south, r#"[{"total": 7}]"#);

    let second_subscription = subscribe_to_region(&test_db, "north");
    assert_eq!(test_db.query(&format!("select data({second_subscription})")), r#"{"total": 15}"#);
    wait_until_idle(&test_db);
    assert_eq!(test_db.query(RUN_COUNTS_SQL), "revenue|2\nsales|1\nshops|1");
    assert_eq!(
        test_db.query(
            "select job, vars ->> 'region', row_count, subscribers, last_update is null from dataset order by 1, 2"
        ),
        "revenue|north|1|2|f\nrevenue|south|1|1|f\nsales||3|3|f\nshops||2|3|f"
    );
    assert_eq!(
        test_db.query("select kind, upstream, downstream, count(*) from topology group by 1, 2, 3 order by 1, 2"),
        "source|sales|revenue|1\nsource|shops|revenue|1\nsubscription|revenue||3"
    );
}

#[test]
fn only_changed_rows_propagate_and_notify() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_shop_pipeline(&test_db);
    let (north, south) = (subscribe_to_region(&test_db, "north"), subscribe_to_region(&test_db, "south"));
    wait_until_idle(&test_db);
    let mut listener = postgres::Client::connect(&test_db.build_url(&test_db.name), postgres::NoTls).unwrap();
    listener.batch_execute("listen pgjobd_data").unwrap();

    assert_eq!(refresh_job(&test_db, "sales", "state, refresh, row_count"), "succeeded|unchanged|3");
    assert_eq!(test_db.query(RUN_COUNTS_SQL), "revenue|2\nsales|2\nshops|1");
    assert_eq!(refresh_job(&test_db, "revenue", "state, refresh, row_count"), "succeeded|sources_unchanged|1");
    test_db.query("insert into sale values (2, 1)");
    assert_eq!(refresh_job(&test_db, "sales", "refresh, row_count"), "updated|4");

    test_db.query("notify pgjobd_data, 'end'");
    let mut notifications = listener.notifications();
    let payloads = notifications.blocking_iter().map(|notification| Ok(notification.payload().to_owned()));
    assert_eq!(payloads.take_while(|payload| Ok(payload != "end")).collect::<Vec<_>>().unwrap(), [south.as_str()]);
    assert_eq!(test_db.query(&format!("select data({north}), data({south})")), r#"{"total": 15}|{"total": 8}"#);
    let expected_metrics = [("north", 1, 1), ("south", 2, 0)].map(|(region, updated, unchanged)| {
        format!(
            "{region}|{successes}|{failures}|{updated}|{unchanged}|{sources_unchanged}|{has_mean}",
            successes = 3,
            failures = 0,
            sources_unchanged = 1,
            has_mean = "t"
        )
    });
    assert_eq!(
        test_db.query(
            "select vars ->> 'region', successes, failures, updated, unchanged, sources_unchanged, mean_ms > 0
             from dataset_metrics where job = 'revenue' order by 1"
        ),
        expected_metrics.join("\n")
    );
    test_db.wait_for_rows("select count(distinct run) from _output", "4");
}

#[test]
fn transform_whose_sources_are_unchanged_does_not_run_its_text() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table calls (n int)");
    create_dataset(&test_db, "feed", "sql", "select 1 as n", "");
    let text = "insert into calls values (1); select * from pgjobd.source('feed')";
    create_dataset(&test_db, "copy", "sql", text, ", sources = '{feed}', interval = 'every 1 second'");
    let copy_subscription = create_subscription(&test_db, "copy", "{}");
    test_db.wait_for_rows(
        "select count(*) > 1 from run where refresh = 'sources_unchanged' and trigger = 'schedule'",
        "t",
    );
    assert_eq!(
        test_db.query(&format!("select count(*), (select data({copy_subscription})) from calls")),
        r#"1|{"n": 1}"#
    );
}

#[test]
fn feed_ticks_once_per_cache_and_only_while_subscribed() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    // With `catch_up = 'all'`, a delayed node records no missed ticks.
    create_dataset(
        &test_db,
        "clock",
        "sql",
        "select now()",
        ", vars = '{n}', interval = 'every 1 second', catch_up = 'all'",
    );
    test_db.wait_for_rows("select last_tick is not null from _schedule", "t");
    assert_eq!(test_db.query("select count(*) from run"), "0");

    test_db.query("select subscribe('clock', jsonb_build_object('n', n % 2)) from generate_series(1, 4) n");
    let ticks_sql = "from run where trigger = 'schedule' and state = 'succeeded' group by scheduled";
    test_db.wait_for_rows(
        &format!("select max(n), max(vars) from (select count(*) n, count(distinct vars) vars {ticks_sql}) t"),
        "2|2",
    );

    assert_eq!(test_db.query("select bool_and(unsubscribe(id)) from subscription"), "t");
    assert_eq!(test_db.query("select count(*) from dataset"), "0");
    wait_until_idle(&test_db);
    // The first wait covers a tick that was firing while the caches were dropped.
    let [counts_before, counts_after] = [(); 2].map(|()| {
        test_db.wait_for_rows(&format!("select last_tick > '{}' from _schedule", test_db.query("select now()")), "t");
        test_db.query(RUN_COUNTS_SQL)
    });
    assert_eq!(counts_after, counts_before);
    assert_eq!(refresh_job(&test_db, "clock", "state, error like 'nothing is subscribed%'"), "skipped|t");
}

#[test]
fn ending_last_subscription_drops_caches_and_cancels_updates() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_shop_pipeline(&test_db);
    let north = subscribe_to_region(&test_db, "north");
    wait_until_idle(&test_db);
    test_db.query("update job set enabled = false where name = 'revenue'");
    let south = subscribe_to_region(&test_db, "south");
    test_db.wait_for_rows(&format!("select waiting_for from subscription where id = {south}"), "its job to be enabled");

    assert_eq!(test_db.query(&format!("select unsubscribe({south}), unsubscribe({south}), renew({south})")), "t|f|f");
    test_db.wait_for_rows("select state from run where vars ->> 'region' = 'south'", "canceled");
    assert_eq!(test_db.query("select count(*) from _cache"), "3");

    test_db.query(&format!("select renew({north}, '2 days')"));
    assert_eq!(test_db.query("select expires > now() + interval '1 day' from subscription"), "t");
    test_db.query(&format!("select renew({north}, '50 ms')"));
    let remaining_rows_sql = "select (select count(*) from _cache), (select count(*) from _output), (select count(*) from _cache_dependency),
                       (select count(*) from _subscription), (select count(*) from _lane where id <> job_id)";
    test_db.wait_for_rows(remaining_rows_sql, "0|0|0|0|0");
    test_db.assert_query_fails(&format!("select data({north})"), "there is no subscription");
}

#[test]
fn running_update_is_canceled_when_its_cache_is_dropped() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = "select repeat('x', 1000), pg_sleep(case when n = 1000 then 600 end) from generate_series(1, 1000) n";
    create_dataset(&test_db, "slow", "sql", text, "");
    let slow_subscription = create_subscription(&test_db, "slow", "{}");
    test_db.wait_for_rows("select count(*) from pg_stat_activity where wait_event = 'PgSleep' and usename = user", "1");
    test_db.query(&format!("select unsubscribe({slow_subscription})"));
    test_db.wait_for_rows("select state, (select count(*) from _output) from run", "canceled|0");
}

#[test]
fn failed_update_keeps_previous_rows() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table t as select 5 as n");
    let text =
        "select 10 / case when i < 3000 then 1 else n end as q, repeat('x', 200) from t, generate_series(1, 3000) i";
    create_dataset(&test_db, "feed", "sql", text, "");
    let feed = create_subscription(&test_db, "feed", "{}");
    let summary_sql = format!("select count(*), min((d -> 'q')::int) from data({feed}) d");
    test_db.wait_for_rows(&summary_sql, "3000|2");

    test_db.query("update t set n = 0");
    assert_eq!(refresh_job(&test_db, "feed", "state, refresh, error"), "failed||feed:1:1: division by zero");
    assert_eq!(test_db.query(&summary_sql), "3000|2");
    assert_eq!(
        test_db.query("select error, failures from dataset join dataset_metrics using (job)"),
        "feed:1:1: division by zero|1"
    );

    test_db.query("update t set n = 10");
    refresh_job(&test_db, "feed", "1");
    assert_eq!(test_db.query(&summary_sql), "3000|1");
    assert_eq!(test_db.query("select error is null from subscription"), "t");
}

#[test]
fn rows_may_exceed_result_limit_and_keep_order() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--max-result", "1kB"]);
    create_dataset(
        &test_db,
        "numbers",
        "sql",
        "select n, 9007199254740993 as big from generate_series(1, 30000) n",
        "",
    );
    let array_script = "function run() { return job.source('numbers').reverse(); }";
    create_dataset(&test_db, "reversed", "script", array_script, ", sources = '{numbers}'");
    let generator_script =
        "function* run() { for (const row of job.sourceRows('reversed')) yield {...row, n: -row.n}; }";
    create_dataset(&test_db, "negated", "script", generator_script, ", sources = '{reversed}'");
    let negated_subscription = create_subscription(&test_db, "negated", "{}");
    test_db.wait_for_rows(
        &format!(
            "select count(*), bool_and((d -> 'n')::int = i - 30001), min(d ->> 'big')
             from data({negated_subscription}) with ordinality r (d, i)"
        ),
        "30000|t|9007199254740993",
    );
    assert_eq!(test_db.query("select distinct row_count, refresh from run"), "30000|updated");
}

#[test]
fn map_can_produce_dataset() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_dataset(&test_db, "feed", "sql", "select generate_series(1, 3) as n", "");
    let text = "function run() { return job.map([0, 1, 2]); }
                function map(i) { return job.source('feed')[i].n * 2; }
                function onMapped() {}
                function reduce(results) { return results; }";
    create_dataset(&test_db, "doubled", "script", text, ", sources = '{feed}'");
    wait_for_data(&test_db, &create_subscription(&test_db, "doubled", "{}"), "[2, 4, 6]");
}

#[test]
fn last_row_returning_statement_provides_rows() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table t (n int)");
    for (index, (text, expected_rows)) in [
        ("create temp table s as select 1 as n; select 2; SELECT * from s -- done\n; drop table s", r#"[{"n": 1}]"#),
        ("with added as (insert into t values (3) returning n) select * from added", r#"[{"n": 3}]"#),
        ("insert into t values (4) returning n", r#"[{"n": 4}]"#),
        ("vacuum t; (select 5 as n)", r#"[{"n": 5}]"#),
        ("begin; values (6); commit", r#"[{"column1": 6}]"#),
        (r#"select '{"a": 7}'::jsonb as whole"#, r#"[{"a": 7}]"#),
        ("select 1 where false", "[]"),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("job{index}");
        create_dataset(&test_db, &name, "sql", text, "");
        let subscription = create_subscription(&test_db, &name, "{}");
        test_db.wait_for_rows(&format!("select refresh, error from run where job = '{name}'"), "updated|");
        wait_for_data(&test_db, &subscription, expected_rows);
    }
}

#[test]
fn invalid_subscriptions_and_dataset_jobs_report_cause() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_shop_pipeline(&test_db);
    test_db.create_job("plain", "sql", "select 1");
    for (call, expected_error) in [
        ("subscribe('revenu')", r#"did you mean "revenue""#),
        ("subscribe('plain')", "is not a dataset"),
        ("subscribe('revenue')", r#"needs a value for its var "region""#),
        (r#"subscribe('revenue', '{"Region": 1}')"#, r#"has no var "Region" (did you mean "region"?)"#),
        ("subscribe('revenue', '[1]')", "must be a JSON object"),
        ("subscribe('revenue', jsonb_build_object('region', repeat('x', 9000)))", "at most 8 kB"),
        ("subscribe('shops', ttl => '-1 s')", "ttl must be positive"),
        ("source('shops')", "only inside a job"),
    ] {
        test_db.assert_query_fails(&format!("select {call}"), expected_error);
    }
    assert_eq!(test_db.query("select count(*) from _cache"), "0");

    for (name, kind, text, expected_error) in [
        ("typo", "sql", "select 1,\n  nope", r#"typo:2:3: column "nope" does not exist"#),
        ("write", "sql", "delete from sale", "needs a statement that returns rows"),
        ("stray", "sql", "select pgjobd.source('shop')", r#"is not among this job's sources (did you mean "shops"?)"#),
        ("object", "script", "function run() { return {success: true}; }", "must return an array"),
    ] {
        create_dataset(&test_db, name, kind, text, ", sources = '{shops}'");
        let subscription = create_subscription(&test_db, name, "{}");
        wait_until_idle(&test_db);
        let error = test_db.query(&format!("select error from subscription where id = {subscription}"));
        assert!(error.contains(expected_error) && !error.contains("_append_dataset_chunk"), "{error}");
    }
}

#[test]
fn caches_track_job_changes() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_dataset(&test_db, "one", "sql", "select 1 as n", "");
    create_dataset(
        &test_db,
        "scaled",
        "sql",
        "select pgjobd.params() -> 'k' as n",
        r#", vars = '{k}', params = '{"k": 2}'"#,
    );
    create_dataset(&test_db, "copy", "sql", "select pgjobd.source('one')", ", sources = '{one}'");
    let copy_subscription = create_subscription(&test_db, "copy", "{}");
    wait_for_data(&test_db, &copy_subscription, r#"[{"n": 1}]"#);

    test_db.query("update textresource set value = 'select 3 as n' where name = 'one'");
    wait_for_data(&test_db, &copy_subscription, r#"[{"n": 3}]"#);
    create_dataset(&test_db, "copy", "sql", "select pgjobd.source('scaled')", ", sources = '{scaled}'");
    wait_for_data(&test_db, &copy_subscription, r#"[{"n": 2}]"#);
    test_db.query(r#"update job set params = '{"k": 4}' where name = 'scaled'"#);
    wait_for_data(&test_db, &copy_subscription, r#"[{"n": 4}]"#);
    test_db.wait_for_rows("select count(*) from _cache", "2");

    test_db.query("update job set name = 'renamed', resource = 'scaled' where name = 'scaled'");
    test_db.wait_for_rows("select problem like '%does not exist: copy -> scaled%' from subscription", "t");
    test_db.assert_query_fails(&format!("select data({copy_subscription})"), "copy -> scaled");
    test_db.query("update job set name = 'scaled' where name = 'renamed'");
    wait_for_data(&test_db, &copy_subscription, r#"[{"n": 4}]"#);

    test_db.query("delete from job where name = 'copy'");
    test_db.wait_for_rows("select problem, (select count(*) from _cache) from subscription", "its job was deleted|0");
}

#[test]
fn submit_selects_caches_by_vars_and_cannot_override_params() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_dataset(&test_db, "echo", "sql", "select pgjobd.params()", r#", vars = '{n}', params = '{"fixed": 1}'"#);
    let [_, second_subscription] = [1, 2].map(|n| create_subscription(&test_db, "echo", &format!(r#"{{"n": {n}}}"#)));
    wait_until_idle(&test_db);
    let run = test_db.query(r#"select submit('echo', '{"n": 2, "fixed": 9}')"#);
    assert_eq!(test_db.wait_for_run(&run, "vars, refresh"), r#"{"n": 2}|unchanged"#);
    assert_eq!(
        test_db.query(&format!("select data({second_subscription}), (select count(*) from run)")),
        r#"{"n": 2, "fixed": 1}|3"#
    );
    refresh_job(&test_db, "echo", "1");
    assert_eq!(test_db.query("select count(*) from run"), "5");
}

#[test]
fn current_version_of_cache_cannot_be_deleted() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--retention", "1s"]);
    create_dataset(&test_db, "feed", "sql", "select 1 as n", "");
    let feed = create_subscription(&test_db, "feed", "{}");
    wait_until_idle(&test_db);
    let version = test_db.query("select version from subscription");
    test_db.assert_query_fails(&format!("select cleanup({version})"), "in use by a cache");
    test_db.assert_query_fails(&format!("select restart({version})"), "is an update of a cache");

    let [_, last_run] = [0; 2].map(|_| refresh_job(&test_db, "feed", "id"));
    test_db.wait_for_rows("select id from run order by id", &format!("{version}\n{last_run}"));
    assert_eq!(test_db.query(&format!("select data({feed}), output({version})")), r#"{"n": 1}|{"n": 1}"#);
    test_db.query(&format!("select unsubscribe({feed})"));
    test_db.wait_for_rows("select id from run", &last_run);
}

#[test]
fn open_subscriber_transaction_does_not_block_updates() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_shop_pipeline(&test_db);
    let north = subscribe_to_region(&test_db, "north");
    wait_until_idle(&test_db);
    let open_session = test_db.connect(&test_db.name);
    let south = open_session
        .query(&format!(r#"begin; select renew({north}); select subscribe('revenue', '{{"region": "south"}}')"#));

    test_db.query("update sale set amount = amount * 2; select submit('sales')");
    wait_for_data(&test_db, &north, r#"[{"total": 30}]"#);
    open_session.query("commit");
    wait_for_data(&test_db, &south, r#"[{"total": 14}]"#);
}

#[test]
fn canceled_update_stays_canceled_and_is_reported_by_subscription() {
    let test_db = TestDatabase::new();
    create_dataset(&test_db, "feed", "sql", "select 1 as n", "");
    let feed = create_subscription(&test_db, "feed", "{}");
    assert!(test_db.query("select waiting_for from subscription").contains("no daemon"));
    test_db.query("select cancel(id) from run");
    let _daemon = test_db.start_daemon(&[]);
    wait_until_idle(&test_db);
    assert!(test_db.query("select waiting_for from subscription").contains("was canceled"));
    refresh_job(&test_db, "feed", "1");
    assert_eq!(test_db.query(&format!("select data({feed}), waiting_for from subscription")), r#"{"n": 1}|"#);
}

#[test]
fn retry_discards_rows_of_failed_attempt() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text =
        "function* run() { for (let n = 0; n < 6000; n++) yield job.attempt; if (job.attempt == 1) throw 'once'; }";
    create_dataset(&test_db, "feed", "script", text, ", retries = 1");
    let feed = create_subscription(&test_db, "feed", "{}");
    test_db.wait_for_rows(&format!("select count(*), sum(d::int) from data({feed}) d"), "6000|12000");
}

#[test]
fn change_to_an_observed_table_updates_every_cache_of_the_feed() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table t (n int primary key)");
    create_dataset(
        &test_db,
        "feed",
        "sql",
        "select count(*) from t where n > (pgjobd.params() -> 'least')::int",
        ", vars = '{least}'",
    );
    test_db.query("select observe('feed', 't')");
    let [all_rows_subscription, filtered_subscription] =
        [0, 15].map(|lower_bound| create_subscription(&test_db, "feed", &format!(r#"{{"least": {lower_bound}}}"#)));
    (1..=20).for_each(|n| drop(test_db.query(&format!("insert into t values ({n})"))));
    wait_until_idle(&test_db);
    assert_eq!(
        test_db.query(&format!(
            "select data({all_rows_subscription}) -> 'count', data({filtered_subscription}) -> 'count'"
        )),
        "20|5"
    );
}

#[test]
fn feed_can_read_the_views() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text =
        "select (select count(*) from pgjobd.dataset) as caches, (select count(*) from pgjobd.topology) as edges,
                       (select count(*) from pgjobd.dataset_metrics) as measured";
    create_dataset(&test_db, "meta", "sql", text, "");
    wait_for_data(
        &test_db,
        &create_subscription(&test_db, "meta", "{}"),
        r#"[{"edges": 1, "caches": 1, "measured": 0}]"#,
    );
}

#[test]
fn example_module_updates_when_its_tables_change() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--modules", concat!(env!("CARGO_MANIFEST_DIR"), "/modules/pipeline")]);
    test_db.wait_for_rows("select count(*) from job", "4");
    assert_eq!(refresh_job(&test_db, "shop-tables", "state"), "succeeded");
    let (north, south) = (subscribe_to_region(&test_db, "north"), subscribe_to_region(&test_db, "south"));
    wait_for_data(&test_db, &north, r#"[{"shop": "Station", "cents": 2100}, {"shop": "Harbour", "cents": 1650}]"#);
    test_db.query("insert into example_sale values (3, 10)");
    wait_for_data(&test_db, &south, r#"[{"shop": "Market", "cents": 1000}]"#);
    assert_eq!(test_db.query("select count(*) from dataset"), "4");
}
