//! Pagination and filters, compared with the results of plain SQL.

use super::contract::ApiClient;
use super::requests::create_tenant;
use crate::support::database::{SqlClient, TestDatabase};

fn list_field_as_lines(api: &ApiClient, path: &str, field: &str) -> String {
    api.list_field_values(path, field)
        .iter()
        .map(|value| value.to_string().replace('"', ""))
        .collect::<Vec<_>>()
        .join("\n")
}

#[test]
fn run_pages_match_run_view_for_random_filters() {
    let test_db = TestDatabase::new();
    // The runs below are from 2020, and must not expire while they are being compared.
    let daemon = test_db.start_daemon(&["--retention", "200years"]);
    let [(shop, shop_sql), (bank, bank_sql)] = ["shop", "bank"].map(|name| create_tenant(&test_db, name));
    bank_sql.create_job("j1", "sql", "select 1");
    bank_sql.query(&format!("update job set callers = '{{{shop}}}', enabled = false"));
    // The ids span many scan windows, with large gaps, over ten days.
    test_db.query(&format!(
        "select setseed(0.25);
         insert into _history (id, created, scheduled, completed, job_id, priority, attempt, warnings, state, job, owner,
                               trigger, run_by, run_as, params)
         select id, at, at, at, (select id from job where (name, owner) = (r.job, r.owner)), 0, 1, 0,
                (array['succeeded', 'failed', 'canceled'])[1 + floor(random() * 3)], job, owner,
                (array['submit', 'schedule'])[1 + floor(random() * 2)],
                case when random() < 0.2 then '{shop}' else owner end, owner, jsonb_build_object('w', 'w' || n % 7)
         from (
             select n, n * n * 9 as id, timestamptz '2020-01-01Z' + n * interval '40 minutes' as at, 'j' || n % 3 as job,
                    (array['{shop}', '{bank}', current_user])[1 + floor(random() * 3)] as owner
             from generate_series(1, 360) n
         ) r;
         select setval('_run_id', 2000000), submit('j1'), submit('j1', '{{\"w\": \"w3\"}}')"
    ));

    let filters = [
        ("job=j1".to_owned(), "job = 'j1'".to_owned()),
        ("state=Failed,+waiting".into(), "state in ('failed', 'waiting')".into()),
        ("trigger=schedule".into(), "trigger = 'schedule'".into()),
        (format!("owner={bank}"), format!("owner = '{bank}'")),
        (format!("run_by={shop}"), format!("run_by = '{shop}'")),
        ("since=2020-01-03T02:00:00Z".into(), "created >= '2020-01-03 02:00Z'".into()),
        ("until=2020-01-09T03:00:00%2B01:00".into(), "created < '2020-01-09 02:00Z'".into()),
        ("search=W3".into(), "params ->> 'w' = 'w3'".into()),
    ];
    let mut rng = fastrand::Rng::with_seed(8);
    for sql in [&*test_db, &shop_sql, &bank_sql] as [&SqlClient; 3] {
        let api = ApiClient::new(&daemon, sql);
        for iteration in 0..12 {
            let selected_filters: Vec<_> = filters.iter().filter(|_| iteration > 0 && rng.f64() < 0.25).collect();
            let query: String = selected_filters.iter().map(|(query, _)| format!("{query}&")).collect();
            let condition: String = selected_filters.iter().map(|(_, condition)| format!("{condition} and ")).collect();
            let expected = sql.query(&format!("select id from run where {condition} true order by id desc"));
            assert_eq!(
                list_field_as_lines(&api, &format!("/api/runs?{query}limit={}", rng.u32(30..90)), "id"),
                expected,
                "{query}"
            );
            let (full_count, default_count) =
                (api.get(&format!("/api/runs/count?{query}limit=99999")), api.get(&format!("/api/runs/count?{query}")));
            assert_eq!(full_count["count"], expected.lines().count(), "{query}");
            assert!(
                default_count == full_count
                    || (default_count["exact"] == false
                        && default_count["count"].as_i64() <= full_count["count"].as_i64()),
                "{query}"
            );
        }
        assert_eq!(api.get("/api/runs/count?limit=1").to_string(), r#"{"count":1,"exact":false}"#);
    }
}

#[test]
fn jobs_are_paginated_by_name_and_owner_and_large_runs_shorten_pages() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let (shop, shop_sql) = create_tenant(&test_db, "shop");
    for sql in [&*test_db, &shop_sql] {
        sql.query("select schedule(name, null, 'select 1 / 0') from unnest('{a,B,\"c%\",é}'::text[]) name");
    }
    test_db.query("insert into job (name, type) values ('textless', 'sql')");
    test_db.wait_for_run(&test_db.query("select submit('a')"), "state");

    let api = ApiClient::new(&daemon, &test_db);
    assert_eq!(
        list_field_as_lines(&api, "/api/jobs?limit=3", "uuid"),
        test_db.query("select uuid from job order by name, owner")
    );
    assert_eq!(list_field_as_lines(&api, "/api/jobs?search=%25", "name"), "c%\nc%");
    assert_eq!(list_field_as_lines(&api, "/api/jobs?health=failed", "last_state"), "failed");
    assert_eq!(list_field_as_lines(&api, "/api/jobs?health=problem", "name"), "textless");
    assert_eq!(api.get(&format!("/api/jobs/{shop}%2Fa"))["owner"], shop);

    test_db.query("select submit('textless', jsonb_build_object('x', repeat('x', 900000))) from generate_series(1, 8)");
    assert!(api.get("/api/runs")["items"].as_array().unwrap().len() < 8);
    assert_eq!(api.list_field_values("/api/runs", "id").len(), 9);
}
