//! Jobs in a graph: `after`, datasets and subscriptions.

mod access;
mod datasets;
mod dependencies;
mod diamonds;
mod randomized;
mod upstream_results;

use crate::support::database::{SqlClient, quote_literal};

/// Adds or replaces a dataset job. `extra_assignments` continues the `set` list, so it starts with a comma.
#[track_caller]
fn create_dataset(connection: &SqlClient, name: &str, kind: &str, text: &str, extra_assignments: &str) {
    let (name, text) = (quote_literal(name), quote_literal(text));
    connection.query(&format!(
        "select schedule({name}, null, {text}, '{kind}'); update job set dataset = true{extra_assignments} where name = {name}"
    ));
}

fn create_subscription(connection: &SqlClient, job: &str, vars: &str) -> String {
    connection.query(&format!("select subscribe('{job}', '{vars}')"))
}

/// Waits until the subscription's data equals `expected_rows`, a JSON array.
#[track_caller]
fn wait_for_data(connection: &SqlClient, subscription: &str, expected_rows: &str) {
    connection
        .wait_for_rows(&format!("select coalesce(jsonb_agg(d), '[]') from data({subscription}) d"), expected_rows);
}

/// Waits until the queue is empty and no cache awaits reconciliation.
#[track_caller]
fn wait_until_idle(connection: &SqlClient) {
    connection.wait_for_rows(
        "select (select count(*) from _queue) + (select count(*) from _list_owners_to_reconcile())",
        "0",
    );
}

/// Submits `job`, waits for its run and all downstream runs, and returns `columns` of its run.
#[track_caller]
fn refresh_job(connection: &SqlClient, job: &str, columns: &str) -> String {
    let run_columns = connection.wait_for_run(&connection.query(&format!("select submit('{job}')")), columns);
    wait_until_idle(connection);
    run_columns
}
