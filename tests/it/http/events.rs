//! Subscriptions as server-sent events.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use super::contract::ApiClient;
use super::requests::create_tenant;
use crate::support::daemon::create_http_client;
use crate::support::database::TestDatabase;

/// Yields each event's name and data, and validates the data against the OpenAPI document.
fn open_event_stream<'a>(api: &'a ApiClient, id: &Value) -> impl Iterator<Item = (String, Value)> + use<'a> {
    let request = create_http_client().get(api.daemon.build_url(&format!("/api/subscriptions/{id}/events")));
    let response = request.header("authorization", &api.authorization).call().unwrap();
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let mut lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
    std::iter::from_fn(move || {
        let name = lines.find_map(|line| line.strip_prefix("event: ").map(str::to_owned))?;
        let data: Value = serde_json::from_str(lines.next()?.strip_prefix("data: ").unwrap()).unwrap();
        let schema = if name == "end" { "Error" } else { "Subscription" };
        api.assert_matches_schema(&json!({ "$ref": format!("#/components/schemas/{schema}") }), &data);
        Some((name, data))
    })
}

#[test]
fn streams_share_connections_and_send_changes_until_unsubscribe_or_revocation() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let (role, shop) = create_tenant(&test_db, "shop");
    shop.create_job("numbers", "sql", "select generate_series(1, 1) as n");
    shop.query("update job set dataset = true");
    let api = ApiClient::new(&daemon, &shop);
    let create_subscription =
        || api.send_request("POST /api/subscriptions", &[], r#"{"job": "numbers"}"#).parse_json()["id"].clone();
    let subscription_ids = [create_subscription(), create_subscription()];
    shop.wait_for_rows("select min(row_count) from subscription", "1");

    let mut streams: Vec<_> = (0..20).map(|index| open_event_stream(&api, &subscription_ids[index % 2])).collect();
    for row_count in 1..=3 {
        shop.query(&format!("update textresource set value = 'select generate_series(1, {row_count}) as n'"));
        for stream in &mut streams {
            let (name, data) = stream.next().unwrap();
            assert_eq!((name.as_str(), &data["row_count"]), ("change", &json!(row_count)));
        }
    }
    let connection_limit_sql =
        format!("select count(*) <= 4 from pg_stat_activity where usename = '{role}' and application_name = 'pgjobd'");
    assert_eq!(test_db.query(&connection_limit_sql), "t");

    api.call(&format!("DELETE /api/subscriptions/{}", subscription_ids[0])).assert_status(204, "");
    let collect_remaining_events = |stream: &mut dyn Iterator<Item = (String, Value)>| {
        stream.map(|(name, data)| format!("{name} {}", data["kind"])).collect::<Vec<_>>()
    };
    assert_eq!(collect_remaining_events(&mut streams[0]), [r#"end "not_found""#]);
    shop.query("select revoke_token(name) from token; update textresource set value = 'select 0 as n'");
    assert_eq!(collect_remaining_events(&mut streams[1]), [r#"end "unauthorized""#]);
}

#[test]
fn open_stream_renews_its_subscription() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    test_db.query("select schedule('one', null, 'select 1 as n'); update job set dataset = true");
    let api = ApiClient::new(&daemon, &test_db);
    let subscription = api.send_request("POST /api/subscriptions", &[], r#"{"job": "one", "ttl": 40}"#).parse_json();
    let (_, first_event) = open_event_stream(&api, &subscription["id"]).next().unwrap();
    assert!(first_event["expires"].as_str() > subscription["expires"].as_str());
}
