//! `observe`: which runs a table's changes submit, and that observers never block or fail the table's writers.

use pgjobd::domain::notification::Notification;
use postgres::fallible_iterator::FallibleIterator;

use crate::support::database::{SqlClient, TestDatabase};
use crate::support::postgres::Postgres;
use crate::support::tenants::MultiTenantFixture;

/// Creates the job `j`, and executes `table_sql` to create the table `t`, which `j` does not observe yet.
fn create_job_and_table(owner: &SqlClient, table_sql: &str) {
    owner.create_job("j", "sql", "select pgjobd.params() -> 'keys' as keys");
    owner.query(table_sql);
}

fn create_observed_database(table_sql: &str, arguments: &str) -> TestDatabase {
    let test_db = TestDatabase::new();
    create_job_and_table(&test_db, table_sql);
    test_db.query(&format!("select observe('j', 't'{arguments})"));
    test_db
}

const PLAIN_TABLE_SQL: &str = "create table t (id integer primary key, note text)";
const PARTITIONED_TABLE_SQL: &str = "
    create table t (id integer primary key, note text) partition by range (id);
    create table low (note text, id integer not null);
    alter table t attach partition low for values from (0) to (10);
    create table mid partition of t for values from (10) to (20) partition by range (id);
    create table mid1 partition of mid default";

/// Builds a query for the event and the key ids of each run whose id is greater than `after_run_id`.
fn build_runs_query(after_run_id: &str) -> String {
    format!(
        "select concat_ws(' ', params ->> 'event', jsonb_path_query_array(params, '$.keys[*].id')) from run where id > {after_run_id} order by id"
    )
}

fn get_last_run_id(test_db: &SqlClient) -> String {
    test_db.query("select coalesce(max(id), 0) from run")
}

#[track_caller]
fn assert_submits_runs(test_db: &SqlClient, statements: &str, expected_runs: &str) {
    let last_run_id = get_last_run_id(test_db);
    test_db.query(statements);
    assert_eq!(test_db.query(&build_runs_query(&last_run_id)), expected_runs, "{statements}");
}

#[test]
fn each_row_changing_statement_submits_run_in_its_transaction() {
    let test_db = create_observed_database(PLAIN_TABLE_SQL, "");
    test_db.query(r#"update job set params = '{"own": 1}', priority = 4"#);
    for (statements, expected_runs) in [
        ("insert into t values (2), (1), (3)", "insert [1, 2, 3]"),
        ("update t set note = 'x' where id < 3; update t set id = 4 where id = 3", "update [1, 2]\nupdate [3, 4]"),
        ("insert into t values (1), (5) on conflict (id) do update set note = 'y'", "update [1]\ninsert [5]"),
        ("update t set note = 'z' where false; insert into t values (1) on conflict do nothing", ""),
        ("begin; delete from t; rollback", ""),
        ("begin; savepoint s; delete from t; rollback to s; delete from t where id = 2; commit", "delete [2]"),
        ("begin isolation level serializable; insert into t values (6); commit", "insert [6]"),
        ("truncate t", "truncate []"),
    ] {
        assert_submits_runs(&test_db, statements, expected_runs);
    }
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(
        test_db.wait_for_run("1", "state, trigger, priority, description, params"),
        r#"succeeded|event|4|insert on public.t|{"own": 1, "keys": [{"id": 1}, {"id": 2}, {"id": 3}], "event": "insert", "table": "public.t"}"#
    );
}

#[test]
fn observers_filter_events_and_share_triggers_until_last_unobserve() {
    let test_db = create_observed_database(PLAIN_TABLE_SQL, ", ' Insert, DELETE'");
    let triggers_sql = "select string_agg(tgname, ' ' order by tgname) from pg_trigger where tgrelid = 't'::regclass";
    test_db.create_job("k", "sql", "select");
    test_db.query("select observe('k', 't', array['update']), observe('k', 't', '{insert}')");
    assert_eq!(test_db.query(triggers_sql), "pgjobd_delete pgjobd_insert");
    assert_submits_runs(
        &test_db,
        "insert into t values (1); update t set id = 2; delete from t",
        "insert [1]\ninsert [1]\ndelete [2]",
    );

    assert_eq!(test_db.query("select unobserve('j', 't'), unobserve('j', 't')"), "t|f");
    assert_eq!(test_db.query(triggers_sql), "pgjobd_insert");
    assert_submits_runs(&test_db, "insert into t values (1); delete from t", "insert [1]");
    test_db.query("select unobserve('k', 't')");
    assert_eq!(test_db.query(triggers_sql), "");
}

#[test]
fn observe_rejects_invalid_arguments() {
    let test_db = TestDatabase::new();
    create_job_and_table(
        &test_db,
        &format!("{PARTITIONED_TABLE_SQL}; create view v as select; create temp table mine ()"),
    );
    for (arguments, expected_error) in [
        ("'jj', 't'", "did you mean \"j\""),
        ("'j', 'v'", "must be a table"),
        ("'j', 'mine'", "must be a table"),
        ("'j', null", "must be a table"),
        ("'j', '_queue'", "must be a table"),
        ("'j', 'mid1'", "Observe public.t"),
        ("'j', 't', '{upsert}'", "events must be some of"),
        ("'j', 't', array[]::text[]", "events must be some of"),
        ("'j', 't', debounce => '-1s'", "debounce must be"),
        ("'j', 't', keys => '{nte}'", "did you mean \"note\""),
    ] {
        test_db.assert_query_fails(&format!("select observe({arguments})"), expected_error);
    }
    assert_eq!(test_db.query("select count(*) from observer"), "0");
}

#[test]
fn keys_track_schema_changes_and_preserve_values() {
    let test_db = create_observed_database(
        r#"create domain big as bigint; create type mood as enum ('glad');
           create table t ("a ""%s'" big, m mood, n mood, extra integer)"#,
        "",
    );
    let get_keys_after = |change_sql: &str| {
        test_db.query(&format!("{change_sql}; delete from t; insert into t values (9007199254740993, 'glad')"));
        test_db.query("select params -> 'keys' from run order by id desc limit 1")
    };
    assert_eq!(get_keys_after(""), "null");
    assert_eq!(
        get_keys_after(r#"alter table t add primary key ("a ""%s'", m)"#),
        r#"[{"m": "glad", "a \"%s'": 9007199254740993}]"#
    );
    assert_eq!(get_keys_after(r#"alter table t rename "a ""%s'" to id"#), r#"[{"m": "glad", "id": 9007199254740993}]"#);
    assert_eq!(get_keys_after("select observe('j', 't', keys => '{n, extra}')"), r#"[{"n": null, "extra": null}]"#);
    assert_eq!(get_keys_after("alter table t drop extra"), "null");
    assert!(test_db.query("select problem from observer").starts_with("a column of its keys no longer exists"));
}

#[test]
fn keys_are_split_at_the_params_limit() {
    let test_db = create_observed_database("create table t (id text primary key)", ", 'insert'");
    test_db.query(
        "update _setting set max_params = 2000; update job set params = jsonb_build_object('pad', repeat('p', 500))",
    );
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..20 {
        let (last_run_id, rows, max_key_length) = (get_last_run_id(&test_db), rng.u32(1..300), rng.u32(1..700));
        test_db.query(&format!(
            "truncate t; insert into t select g || repeat('é', g * 37 % {max_key_length}) from generate_series(1, {rows}) g"
        ));
        let key_counts_sql = format!(
            "select count(*), count(distinct t.id), max(octet_length(params::text)) <= 2000
             from run, jsonb_array_elements(params -> 'keys') k join t on t.id = k ->> 'id' where run.id > {last_run_id}"
        );
        assert_eq!(
            test_db.query(&key_counts_sql),
            format!("{rows}|{rows}|t"),
            "keys of up to {max_key_length} letters"
        );
    }
    for rows in ["('short'), (repeat('x', 1900))", "(repeat('y', 1900))"] {
        assert_submits_runs(&test_db, &format!("insert into t values {rows}"), "insert []");
    }
}

#[test]
fn debounced_changes_submit_one_run_across_two_nodes() {
    let test_db = create_observed_database(PLAIN_TABLE_SQL, ", debounce => '1 hour'");
    let _daemons = [test_db.start_daemon(&[]), test_db.start_daemon(&[])];
    // Neither writer waits for the other.
    let other_writer = test_db.connect(&test_db.name);
    other_writer.query("begin; insert into t values (9)");
    assert_submits_runs(
        &test_db,
        "insert into t values (1), (2); update t set note = 'x'; insert into t values (3)",
        "",
    );
    test_db.query("select observe('j', 't', debounce => '100 ms')");
    test_db.wait_for_rows(&build_runs_query("0"), "mixed [1, 2, 3]");
    other_writer.query("commit");
    test_db.wait_for_rows(&build_runs_query("0"), "mixed [1, 2, 3]\ninsert [9]");

    // Continuous changes are submitted after ten times the debounce interval.
    let last_run_id = get_last_run_id(&test_db);
    test_db.query(
        "select observe('j', 't', debounce => '1 hour'); delete from t where id = 1; delete from t where id = 2",
    );
    test_db.query("update _event set at = at - interval '10 hours' where id = (select min(id) from _event)");
    test_db.wait_for_rows(&build_runs_query(&last_run_id), "delete [1, 2]");
    assert_submits_runs(&test_db, "delete from t where id = 3; select unobserve('j', 't')", "delete [3]");
}

#[test]
fn write_to_partitioned_table_or_partition_is_reported_once() {
    let test_db = create_observed_database(PARTITIONED_TABLE_SQL, "");
    test_db.query("create table late partition of t for values from (20) to (30)");
    for (statements, expected_runs) in [
        ("insert into t (id) values (1), (11), (21)", "insert [1, 11, 21]"),
        ("insert into low (id) values (2), (3)", "insert [2, 3]"),
        ("insert into mid values (12); delete from mid1", "insert [12]\ndelete [11, 12]"),
        ("update t set id = 22 where id = 1", "update [1, 22]"),
        ("truncate t", "truncate []"),
    ] {
        assert_submits_runs(&test_db, statements, expected_runs);
    }
    assert_eq!(test_db.query("select count(*) from _event"), "0");

    // `late` has no statement triggers, so a node batches its row events.
    let last_run_id = get_last_run_id(&test_db);
    assert_submits_runs(&test_db, "insert into t values (4); insert into late values (23), (24)", "insert [4]");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows(&build_runs_query(&last_run_id), "insert [4]\ninsert [23, 24]");
    assert_submits_runs(&test_db, "select observe('j', 't'); delete from late", "delete [23, 24]");

    assert_submits_runs(&test_db, "alter table t detach partition low; delete from low", "");
    test_db.query("select unobserve('j', 't')");
    assert_eq!(test_db.query("select distinct tgrelid::regclass from pg_trigger where tgname like 'pgjobd%'"), "low");
}

#[test]
fn truncate_of_a_late_partition_is_reported_once() {
    let test_db = create_observed_database(PARTITIONED_TABLE_SQL, "");
    test_db.query("create table late partition of t for values from (20) to (30) partition by range (id)");
    test_db.query("create table late1 partition of late default; create table later partition of t default");
    let poll_sql = "select _detect_truncations(), _submit_due_changes()";
    for (statements, expected_runs) in [
        ("select", ""),
        ("truncate late", "truncate []"),
        ("select", ""),
        ("truncate t", "truncate []"),
        ("begin; truncate later; rollback; cluster low using low_pkey", ""),
    ] {
        assert_submits_runs(&test_db, &format!("{statements}; {poll_sql}"), expected_runs);
    }
    let last_run_id = get_last_run_id(&test_db);
    test_db.query("truncate later");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows(&build_runs_query(&last_run_id), "truncate []");
    test_db.query("truncate late1; select observe('j', 't')");
    test_db.wait_for_rows(&build_runs_query(&last_run_id), "truncate []\ntruncate []");
}

#[test]
fn write_to_late_partition_notifies_nodes() {
    let test_db = create_observed_database(PARTITIONED_TABLE_SQL, "");
    test_db.query("create table late partition of t default");
    let mut listener = postgres::Client::connect(&test_db.build_url(&test_db.name), postgres::NoTls).unwrap();
    listener.batch_execute(&test_db.query("select format('listen %I', notification_channel) from _setting")).unwrap();
    test_db.query("insert into late values (20), (21); select _notify_nodes('end')");
    let notification = listener.notifications().blocking_iter().next().unwrap().unwrap();
    assert_eq!(Notification::parse(notification.payload()), Some(Notification::TableChanged));
}

#[test]
fn foreign_partition_is_rejected_or_reported_as_problem() {
    let test_db = create_observed_database("create table t (id integer) partition by list (id)", "");
    test_db.superuser.query(
        "create foreign data wrapper empty; create server nowhere foreign data wrapper empty;
         create foreign table far partition of t default server nowhere",
    );
    assert!(test_db.query("select problem from observer").starts_with("a foreign table has become a partition"));
    test_db.assert_query_fails("select observe('j', 't')", "has a foreign table as a partition");
    assert_eq!(test_db.query("select unobserve('j', 't')"), "t");
}

#[test]
fn cascading_delete_is_reported() {
    let test_db = create_observed_database(PARTITIONED_TABLE_SQL, ", 'delete'");
    test_db.query("create table owner (name text primary key); alter table t add foreign key (note) references owner on delete cascade");
    test_db.query("insert into owner values ('a'), ('b'); insert into t values (1, 'a'), (11, 'b')");
    assert_submits_runs(&test_db, "delete from owner", "delete [1, 11]");
    assert_eq!(test_db.query("select count(*) from _event"), "0");
}

#[test]
fn observer_handles_renamed_or_dropped_job_and_table() {
    let test_db = create_observed_database(PLAIN_TABLE_SQL, "");
    assert_submits_runs(
        &test_db,
        "update job set name = 'k', resource = 'j'; alter table t rename to u; insert into u values (1)",
        "insert [1]",
    );
    assert_eq!(test_db.query("select job, relation, problem from observer"), "k|u|");
    assert_submits_runs(&test_db, "delete from job; insert into u values (2)", "");
    assert!(test_db.query("select problem from observer").starts_with("its job no longer exists"));
    assert_submits_runs(
        &test_db,
        "insert into job (name, type) values ('k', 'sql'); insert into u values (3)",
        "insert [3]",
    );

    test_db.query("alter table u disable trigger pgjobd_insert");
    assert!(test_db.query("select problem from observer").starts_with("a trigger has been dropped or disabled"));
    assert_submits_runs(&test_db, "select observe('k', 'u'); insert into u values (4)", "insert [4]");

    assert_eq!(test_db.query("drop table u; select count(*) from observer"), "0");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select count(*) from _observer", "0");
}

#[test]
fn enqueue_failure_does_not_fail_writer_and_is_retried() {
    let test_db = create_observed_database(PLAIN_TABLE_SQL, "");
    test_db.query("alter table _queue add constraint broken check (false)");
    assert_submits_runs(&test_db, "insert into t values (1); insert into t values (2)", "");
    test_db.query("alter table _queue drop constraint broken");
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows(&build_runs_query("0"), "insert [1, 2]");
}

#[test]
fn long_transaction_uses_one_subtransaction() {
    let test_db = create_observed_database(PLAIN_TABLE_SQL, "");
    test_db.query("do $$ begin for i in 1 .. 100 loop insert into t values (i); end loop; end $$");
    assert_eq!(test_db.query("select count(*), count(distinct xmin::text) from _queue"), "100|2");
}

#[test]
fn writer_may_prepare_its_transaction() {
    let mut postgres = Postgres::start_private();
    postgres.run_psql("postgres", "alter system set max_prepared_transactions = 2");
    postgres.stop();
    postgres.start();
    let test_db = TestDatabase::create_empty(&postgres);
    let _daemon = test_db.start_daemon(&[]);
    create_job_and_table(&test_db, PLAIN_TABLE_SQL);
    test_db.query("select observe('j', 't')");
    test_db.query("begin; insert into t values (1); prepare transaction 'p'");
    test_db.query("commit prepared 'p'");
    test_db.wait_for_rows("select state from run", "succeeded");
}

#[test]
fn writer_needs_no_access_and_observe_needs_job_and_table_privileges() {
    let MultiTenantFixture { test_db, shop, bank, unprivileged_role, .. } = MultiTenantFixture::new();
    create_job_and_table(
        &shop,
        &format!("{PARTITIONED_TABLE_SQL}; grant insert on t, low to {unprivileged_role}; grant select on t to {bank}"),
    );
    shop.query(&format!("update job set callers = '{{{bank}}}'; select observe('j', 't')"));
    unprivileged_role.query("insert into t values (1); insert into low (id) values (2)");
    assert_eq!(shop.query("select count(*), min(run_by), min(run_as) from run"), format!("2|{shop}|{shop}"));

    unprivileged_role.query(&format!(
        "create table s (id integer primary key) partition by list (id); grant trigger on s to {shop}"
    ));
    shop.query("select observe('j', 's')");
    unprivileged_role.query("create table s1 partition of s default; insert into s1 values (1)");
    assert_eq!(test_db.query("select keys from _event"), r#"[{"id": 1}]"#);

    bank.create_job("own", "sql", "select");
    bank.query("create table b (id integer primary key)");
    bank.assert_query_fails("select observe('own', 't')", "needs the TRIGGER privilege");
    bank.assert_query_fails("select observe('j', 'b')", "only a job's owner");
    assert_eq!(bank.query("select unobserve('j', 't'), (select count(*) from observer), count(*) from run"), "f|0|0");

    bank.query(&format!("grant trigger on b to {shop}"));
    shop.query("select observe('j', 'b')");
    assert_submits_runs(&test_db, &format!("select revoke_access('{bank}')"), "");
    bank.query("insert into b values (3)");
    assert_eq!(shop.query("select unobserve('j', 'b')"), "t");
    bank.query("insert into b values (4)");
    assert_eq!(shop.query(&build_runs_query("2")), "insert [3]");
}

#[test]
fn tenant_cast_does_not_run_with_daemon_privileges() {
    let MultiTenantFixture { shop, test_db: _test_db, .. } = MultiTenantFixture::new();
    create_job_and_table(
        &shop,
        "create type mood as enum ('glad');
         create function who(mood) returns json language sql return to_json(current_user);
         create cast (mood as json) with function who(mood);
         create domain moods as mood[];
         create table t (id mood, more moods default '{glad}', primary key (id, more))",
    );
    shop.query("select observe('j', 't'); insert into t values ('glad')");
    assert_eq!(shop.query("select params -> 'keys' from run"), r#"[{"id": "glad", "more": "{glad}"}]"#);
}

#[test]
fn unobserve_drops_triggers_of_detached_partition_only() {
    let test_db = TestDatabase::new();
    test_db.create_job("j", "sql", "select 1");
    test_db.query(
        "create table t (id integer primary key) partition by list (id);
         create table old partition of t for values in (1); create table new partition of t for values in (2);
         select observe('j', 't'); alter table t detach partition old",
    );
    let triggers_sql = "select count(*) filter (where tgrelid = 'old'::regclass) > 0,
                           count(*) filter (where tgrelid in ('t'::regclass, 'new'::regclass)) from pg_trigger";
    let triggers_before = test_db.query(triggers_sql);
    assert!(triggers_before.starts_with("t|"), "{triggers_before}");
    assert_eq!(test_db.query("select unobserve('j', 'old'), unobserve('j', 'new'), unobserve('other', 't')"), "f|f|f");
    assert_eq!(test_db.query(triggers_sql), triggers_before.replace("t|", "f|"));
}
