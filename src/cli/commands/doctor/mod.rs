//! `pgjobd doctor`: checks what jobs depend on, starting with the connection, and suggests a fix for each problem.

mod jobs;
mod nodes;
mod report;
mod schema;
mod server;

use self::report::Report;
use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal;
use crate::client::{self, Client, ServerInfo};
use crate::postgres::config::settings::Settings;
use crate::postgres::{connect, pooler};

pub async fn run(client_args: ClientArgs) -> anyhow::Result<ExitStatus> {
    let mut report = Report::default();
    let is_connected = run_checks(&mut report, client_args.database.load_settings()).await;
    let is_healthy = report.is_healthy();
    terminal::ignore_broken_pipe(match client_args.is_json() {
        true => terminal::print_json(&serde_json::json!({ "healthy": is_healthy, "findings": report.findings })),
        false => report.print(),
    })?;
    Ok(match (is_connected, is_healthy) {
        (false, _) => ExitStatus::NoDatabase,
        (_, false) => ExitStatus::Failure,
        _ => ExitStatus::Success,
    })
}

/// Adds the findings of all checks to `report`, and returns whether the database was reachable.
async fn run_checks(report: &mut Report, settings: anyhow::Result<Settings>) -> bool {
    let (server_info, client, settings) = match check_connection(settings).await {
        Ok(connected) => connected,
        Err(error) => {
            let hint = "--database-url, DATABASE_URL or the PG* variables say where to connect";
            report.add_finding("fault", "connection", format!("{error:#}\n{hint}"));
            return false;
        }
    };
    report.add_finding("ok", "connection", &settings);
    server::check_server(report, &server_info);
    if let Err(error) = check_installation(report, &client, &server_info, &settings).await {
        report.add_finding("fault", "query", error);
    }
    true
}

async fn check_connection(settings: anyhow::Result<Settings>) -> anyhow::Result<(ServerInfo, Client, Settings)> {
    let settings = settings?;
    pooler::reject_transaction_pooler(&settings).await?;
    let client = Client::new(settings.clone());
    let server_info = client.get_server_info().await?;
    // A tenant's role may be read-only, but the daemon's may not.
    if server_info.daemon_role.as_ref().is_none_or(|role| role == client.role()) {
        connect::check_writable(&settings).await?;
    }
    Ok((server_info, client, settings))
}

/// Stops early if a lock or a missing privilege prevents the remaining checks.
async fn check_installation(
    report: &mut Report,
    client: &Client,
    server_info: &ServerInfo,
    settings: &Settings,
) -> client::Result<()> {
    server::check_clock(report, client).await?;
    server::check_notifications(report, client, server_info).await?;
    if !server::check_locks(report, client).await? || !schema::check_privileges(report, client, server_info).await? {
        return Ok(());
    }
    if client.get_status().await?.administrator {
        schema::check_schema(report, client, settings).await?;
    }
    let shared_problem = nodes::check_nodes(report, client).await?;
    nodes::check_modules(report, client).await?;
    nodes::check_alerts(report, client).await?;
    jobs::check_jobs(report, client, shared_problem).await?;
    for lock_wait in client.list_lock_waits().await? {
        report.add_finding("warn", "locks", lock_wait);
    }
    Ok(())
}
