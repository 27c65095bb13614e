//! The flags of `serve` and `dev`, and the setup that they control: logging, the admin port's socket and the daemon's
//! configuration.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use super::admin::AdminArgs;
use super::capabilities::CapabilityArgs;
use super::limits::{FileLimitArgs, RunLimitArgs};
use crate::daemon;
use crate::domain::quantity::{parse_duration, parse_duration_of_at_least_one_second, parse_size};
use crate::postgres::config::settings::Settings;

/// Validates a `--log` value. `EnvFilter` alone would interpret a mistyped level as a module name.
fn parse_log_filter(text: &str) -> Result<String, String> {
    let directives: Vec<&str> = text.split(',').map(str::trim).collect();
    match directives.iter().find(|part| !part.contains('=') && part.parse::<LevelFilter>().is_err()) {
        Some(directive) => Err(format!("\"{directive}\" is not a level; write error, warn, info, debug or trace")),
        None => Ok(directives.join(",")),
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct DaemonArgs {
    /// A directory of modules to install and watch
    #[arg(long, env = "PGJOBD_MODULES", value_name = "DIR")]
    pub modules: Option<PathBuf>,
    /// Where the admin port listens
    #[arg(long, env = "PGJOBD_ADMIN_ADDR", default_value = "127.0.0.1:8093", value_name = "ADDR")]
    admin_addr: String,
    /// The number of runs that execute concurrently. Ticks may use an additional quarter of this number
    #[arg(long, env = "PGJOBD_WORKERS", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    workers: u16,
    /// The number of runs of ES modules that execute concurrently. They use no worker while they await. Ticks may use an
    /// additional quarter of this number
    #[arg(long, env = "PGJOBD_SCRIPT_CONCURRENCY", default_value_t = 500, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    script_concurrency: u16,
    /// The maximum number of connections for jobs, excluding the daemon's own [default: one for each run that can
    /// execute]
    #[arg(long, env = "PGJOBD_MAX_CONNECTIONS", value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    max_connections: Option<u16>,
    /// How long after a node's last heartbeat the others take over its runs
    #[arg(long, env = "PGJOBD_LEASE", default_value = "15s", value_parser = parse_duration_of_at_least_one_second, value_name = "TIME")]
    lease: Duration,
    /// How long runs may continue after SIGTERM
    #[arg(long, env = "PGJOBD_GRACE", default_value = "25s", value_parser = parse_duration, value_name = "TIME")]
    grace: Duration,
    /// How long finished runs are retained; the maximum among the nodes applies [default: unchanged, initially 30days]
    #[arg(long, env = "PGJOBD_RETENTION", value_parser = parse_duration, value_name = "TIME")]
    retention: Option<Duration>,
    /// How long audit items are retained; the maximum among the nodes applies [default: unchanged, initially 400days]
    #[arg(long, env = "PGJOBD_AUDIT_RETENTION", value_parser = parse_duration, value_name = "TIME")]
    audit_retention: Option<Duration>,
    /// The job that gets the alerts of jobs with no on_failure of their own
    #[arg(long, env = "PGJOBD_ON_FAILURE", value_name = "JOB")]
    on_failure: Option<String>,
    /// What to log: a level, or directives such as info,pgjobd::run=debug for a line per run [default: info]
    #[arg(long, env = "PGJOBD_LOG", value_parser = parse_log_filter, value_name = "FILTER")]
    log: Option<String>,
    /// Plain text, or one JSON object per line
    #[arg(long, env = "PGJOBD_LOG_FORMAT", default_value = "text", ignore_case = true, value_name = "FORMAT")]
    log_format: LogFormat,
    #[command(flatten)]
    file_limits: FileLimitArgs,
    /// The maximum size of a run's params
    #[arg(long, env = "PGJOBD_MAX_PARAMS", default_value = "1MB", value_parser = parse_size, value_name = "SIZE")]
    max_params: u64,
    #[command(flatten)]
    run_limits: RunLimitArgs,
    #[command(flatten)]
    capabilities: CapabilityArgs,
    #[command(flatten)]
    admin: AdminArgs,
}

impl DaemonArgs {
    pub fn start_logging(&self, default_filter: &str) -> anyhow::Result<()> {
        // At debug, tokio_postgres would log every query's arguments, which hold users' params and results.
        let directives = self.log.as_deref().unwrap_or(default_filter);
        let filter = EnvFilter::try_new(format!("info,tokio_postgres=off,{directives}")).context("--log")?;
        let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
        // The subscriber would report a failed write to stderr on stderr as well, and panic.
        let logger = logger.log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).init(),
            LogFormat::Json => logger.json().flatten_event(true).init(),
        }
        Ok(())
    }

    pub async fn bind_admin_port(&self) -> anyhow::Result<(TcpListener, SocketAddr)> {
        let listener = TcpListener::bind(self.admin_addr.trim()).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {}; choose another --admin-addr, as HOST:PORT", self.admin_addr)
        })?;
        let address = listener.local_addr()?;
        Ok((listener, address))
    }

    pub fn to_config(&self, settings: Settings) -> daemon::DaemonConfig {
        daemon::DaemonConfig {
            http_config: self.admin.to_config(self.max_params, self.file_limits.to_limits()),
            script_capabilities: self.capabilities.to_capabilities(&settings),
            settings,
            modules_directory: self.modules.clone(),
            worker_count: self.workers.into(),
            script_concurrency: self.script_concurrency.into(),
            max_connections: self.max_connections.map(usize::from),
            lease_duration: self.lease,
            grace_period: self.grace,
            retention: self.retention,
            audit_retention: self.audit_retention,
            default_failure_handler: self
                .on_failure
                .as_deref()
                .map(str::trim)
                .filter(|job| !job.is_empty())
                .map(str::to_owned),
            max_params_bytes: self.max_params,
            file_limits: self.file_limits.to_limits(),
            run_limits: self.run_limits.to_limits(),
        }
    }
}
