//! Checks of the schema's version, and of the role's privileges on the schema.

use super::report::Report;
use crate::client::{self, Client, ServerInfo};
use crate::postgres::config::settings::Settings;
use crate::store::migrate::{Migrator, Release, Requirement};

/// Returns whether the schema is installed and the role may use it.
pub async fn check_privileges(report: &mut Report, client: &Client, server: &ServerInfo) -> client::Result<bool> {
    let role = client.role();
    let Some(daemon_role) = &server.daemon_role else {
        report.add_finding(
            "fault",
            "schema",
            "the schema is not installed here; run pgjobd serve or pgjobd migrate, or check the database",
        );
        if !server.has_access {
            report.add_finding(
                "fault",
                "rights",
                format!("\"{role}\" may not install it; grant it CREATE on the database"),
            );
        }
        return Ok(false);
    };
    if !server.has_access {
        let grant_sql = format!("select pgjobd.grant_access({})", postgres_protocol::escape::escape_literal(role));
        report.add_finding(
            "fault",
            "rights",
            format!("\"{role}\" has no access; as \"{daemon_role}\", run: {grant_sql}"),
        );
    } else if client.get_status().await?.administrator {
        report.add_finding("ok", "rights", format!("\"{role}\" is an administrator"));
    } else {
        report.add_finding("ok", "rights", format!("\"{role}\" is a tenant, so only its own jobs are checked"));
    }
    Ok(server.has_access)
}

pub async fn check_schema(report: &mut Report, client: &Client, settings: &Settings) -> client::Result<()> {
    let release = Release::current();
    let plan = match async { Migrator::connect(settings, &release).await?.plan().await }.await {
        Ok(plan) => plan,
        // A member of pg_write_all_data is an administrator, but cannot assume the daemon's role.
        Err(error) if !client.is_schema_owner().await? => {
            report.add_finding("warn", "schema", format!("the schema was not checked: {error}"));
            return Ok(());
        }
        Err(error) => {
            report.add_finding("fault", "schema", error);
            return Ok(());
        }
    };
    let version = plan.installed.version;
    match plan.requirement {
        Requirement::UpToDate | Requirement::NewerCompatible => {
            report.add_finding("ok", "schema", format!("version {version}"))
        }
        _ if !plan.blocking_nodes.is_empty() && plan.refusal.is_none() => {
            let nodes = plan.blocking_nodes.join(", ");
            report.add_finding(
                "warn",
                "schema",
                format!("version {version} is upgraded once these nodes have stopped: {nodes}"),
            )
        }
        _ => report.add_finding("fault", "schema", format!("version {version} is out of date; run pgjobd migrate")),
    };
    if plan.requirement == Requirement::UpToDate {
        for index in &plan.missing_indexes {
            report.add_finding(
                "warn",
                "schema",
                format!("the index {index} is not built yet; a node or pgjobd migrate builds it"),
            );
        }
        let foreign_objects = client.list_foreign_objects().await?.join(", ");
        if !foreign_objects.is_empty() {
            let hint = "jobs do not find them, and removing pgjobd drops them; move them with ALTER ... SET SCHEMA";
            report.add_finding(
                "warn",
                "schema",
                format!("objects of yours are in the schema pgjobd ({foreign_objects}): {hint}"),
            );
        }
    }
    Ok(())
}
