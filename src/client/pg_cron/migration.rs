//! Reads pg_cron's jobs and settings into a [`PgCronMigration`], and determines which jobs can be imported.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::schedule::{Translation, translate_schedule};
use crate::client::error::{Error, ErrorKind, Result};
use crate::client::handle::Client;
use crate::domain::schedule::parse_timezone;
use crate::postgres::config::settings::Settings;

pub const MODULE_NAME: &str = "pg_cron";

/// A row of `cron.job`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub(super) struct CronJob {
    jobid: i64,
    jobname: Option<String>,
    schedule: String,
    command: String,
    database: String,
    username: String,
    active: bool,
    /// Whether the job runs on this server.
    local: bool,
}

/// `jobname` exists only since pg_cron 1.3.
pub(super) const CRON_JOBS_QUERY: &str = "
    select jobid, to_jsonb(j) ->> 'jobname' as jobname, schedule, command, database, username, active,
           nodeport = current_setting('port')::integer and (
               nodename in ('', 'localhost', '127.0.0.1', '::1') or nodename like '/%'
               or nodename in (select setting from pg_settings where name = 'cron.host')
           ) as local
    from cron.job j order by jobid";

/// The import state of one pg_cron job.
#[derive(Debug, Clone, Serialize)]
pub struct ImportEntry {
    pub jobid: i64,
    pub name: String,
    pub owner: String,
    /// Null for the database that pgjobd is in.
    pub database: Option<String>,
    /// The schedule as stored in `cron.job`.
    pub schedule: String,
    pub interval: Option<String>,
    /// False if the job must stay in pg_cron, for the reason in `note`.
    pub movable: bool,
    pub on_in_pg_cron: bool,
    pub on_in_pgjobd: bool,
    pub note: Option<String>,
    #[serde(skip)]
    pub(super) command: String,
    /// The value of the `module` column, which changes whenever the pg_cron job does.
    #[serde(skip)]
    pub(super) version: String,
}

impl ImportEntry {
    pub(super) fn get_job_uuid(&self) -> Uuid {
        self.build_uuid(0)
    }

    /// Builds a uuid from "pgcron" in ASCII, version 8 (custom layout), `kind` (0 for the job, 1 for its text) and
    /// `jobid`.
    pub(super) fn build_uuid(&self, kind: u64) -> Uuid {
        Uuid::from_u64_pair(0x7067_6372_6f6e_8000 | kind, 1 << 63 | self.jobid as u64)
    }
}

/// A snapshot of pg_cron's jobs, with the clients that import and switch them.
pub struct PgCronMigration {
    pub(super) pgjobd_client: Client,
    /// `None` if pg_cron is in pgjobd's database.
    pub(super) cron_client: Option<Client>,
    pub(super) cron_jobs: Vec<CronJob>,
    pub timezone: String,
    pub entries: Vec<ImportEntry>,
    /// Row-level security hides other roles' jobs.
    pub own_jobs_only: bool,
    /// `cron.launch_active_jobs` is off.
    pub(super) is_launching_disabled: bool,
    /// `cron.log_run` is off.
    pub(super) is_run_log_disabled: bool,
}

#[derive(Deserialize)]
struct CronInstallation {
    own_jobs_only: bool,
    supports_timezone: bool,
    timezone: Option<String>,
    is_launching_disabled: bool,
    is_run_log_disabled: bool,
}

/// `pg_settings` omits the settings that the role may not read.
const INSTALLATION_QUERY: &str = "
    select row_security_active('cron.job') as own_jobs_only, extversion !~ '^1[.][0-4]($|[^0-9])' as supports_timezone,
           (select setting from pg_settings where name = 'cron.timezone') as timezone,
           exists (select from pg_settings where (name, setting) = ('cron.launch_active_jobs', 'off')) as is_launching_disabled,
           exists (select from pg_settings where (name, setting) = ('cron.log_run', 'off')) as is_run_log_disabled
    from pg_extension where extname = 'pg_cron'";

impl PgCronMigration {
    /// Reads pg_cron's jobs from `database`, which is on the same server. `timezone` overrides `cron.timezone`.
    pub async fn load(settings: Settings, database: Option<&str>, timezone: Option<&str>) -> Result<PgCronMigration> {
        let pgjobd_client = Client::new(settings.clone());
        let default_database_sql = "case when exists (select from pg_extension where extname = 'pg_cron') then current_database()
                     else coalesce((select setting from pg_settings where name = 'cron.database_name'), 'postgres') end";
        let database = match database {
            Some(database) => database.trim().to_owned(),
            None => pgjobd_client.query_value(default_database_sql, &[]).await?,
        };
        let cron_client = (database != settings.database())
            .then(|| Client::new(settings.with_login(settings.user(), Some(&database))));
        let client = cron_client.as_ref().unwrap_or(&pgjobd_client);
        let not_found_message =
            format!("pg_cron is not in database \"{database}\"; name its database with --cron-database");
        let installation: CronInstallation = client
            .query_optional_row(INSTALLATION_QUERY, &[])
            .await?
            .ok_or(Error::new(ErrorKind::NotFound, not_found_message))?;

        let invalid_timezone =
            |message: String| Error::new(ErrorKind::Invalid, format!("{message}; name the zone with --timezone"));
        let timezone = match timezone.or(installation.timezone.as_deref()) {
            None if installation.supports_timezone => {
                return Err(invalid_timezone("this role may not read cron.timezone".into()));
            }
            None | Some("GMT") => "UTC",
            Some(zone) => parse_timezone(zone).map_err(|error| invalid_timezone(error.to_string()))?.name(),
        };
        let cron_jobs: Vec<CronJob> = client.query_rows(CRON_JOBS_QUERY, &[]).await?;
        let entries = cron_jobs.iter().map(|row| build_entry(row, settings.database(), timezone)).collect();
        let CronInstallation { own_jobs_only, is_launching_disabled, is_run_log_disabled, .. } = installation;
        Ok(PgCronMigration {
            pgjobd_client,
            cron_client,
            cron_jobs,
            timezone: timezone.to_owned(),
            entries,
            own_jobs_only,
            is_launching_disabled,
            is_run_log_disabled,
        })
    }

    pub(super) fn get_cron_client(&self) -> &Client {
        self.cron_client.as_ref().unwrap_or(&self.pgjobd_client)
    }
}

fn build_entry(row: &CronJob, pgjobd_database: &str, timezone: &str) -> ImportEntry {
    let (interval, movable, note) = match translate_schedule(&row.schedule) {
        _ if !row.local => (None, false, Some("it runs on another server")),
        _ if row.command.trim().is_empty() => (None, false, Some("its command is empty")),
        Translation::Impossible(reason) => (None, false, Some(reason)),
        Translation::Never => (None, true, Some("its date never occurs, so it runs on demand only")),
        Translation::Interval { interval, ignored } => {
            (Some(interval), true, ignored.then_some("pg_cron ignores a part of its schedule, which is left out"))
        }
    };
    let name = row.jobname.as_deref().map(str::trim).filter(|name| (1..=150).contains(&name.len()));
    let definition = serde_json::json!([name, interval, timezone, row.command, row.database]);
    let hash: String = Sha256::digest(definition.to_string())[..4].iter().map(|byte| format!("{byte:02x}")).collect();
    ImportEntry {
        jobid: row.jobid,
        name: name.map_or_else(|| format!("{MODULE_NAME}-{}", row.jobid), str::to_owned),
        owner: row.username.clone(),
        database: Some(row.database.clone()).filter(|database| database != pgjobd_database),
        schedule: row.schedule.clone(),
        interval,
        movable,
        on_in_pg_cron: row.active,
        on_in_pgjobd: false,
        note: note.map(str::to_owned),
        command: row.command.clone(),
        version: format!("{MODULE_NAME}-1.0+{hash}"),
    }
}
