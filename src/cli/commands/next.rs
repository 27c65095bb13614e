//! `pgjobd next`: prints a schedule's upcoming ticks, one per line, in UTC and in the job's time zone.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use chrono::{DateTime, SecondsFormat, Utc};

use crate::cli::output::terminal::{ignore_broken_pipe, print_stderr};
use crate::domain::schedule::{Schedule, parse_timezone};

#[derive(clap::Args)]
pub struct NextArgs {
    /// A job's interval, in quotes: 'every 5 minutes' or 'cron:0 30 6 ? * MON-FRI'
    interval: String,
    /// The job's time zone, an IANA name
    #[arg(long, env = "PGJOBD_TIMEZONE", default_value = "UTC", value_name = "ZONE")]
    timezone: String,
    /// Start after this time [default: now]
    #[arg(long, env = "PGJOBD_AFTER", value_name = "RFC3339", value_parser = parse_time)]
    after: Option<DateTime<Utc>>,
    /// How many times to print
    #[arg(long, env = "PGJOBD_COUNT", default_value_t = 5, value_name = "N")]
    count: usize,
}

pub fn run(args: NextArgs) -> anyhow::Result<ExitCode> {
    let schedule = Schedule::parse(&args.interval, &args.timezone)?;
    let zone = parse_timezone(&args.timezone)?;
    let after = args.after.unwrap_or_else(Utc::now);
    let first_tick = schedule.find_next_tick(after).with_context(|| {
        format!("interval {:?} never fires after {}; check its year field", args.interval, format_rfc3339(after))
    })?;
    print_stderr(&format!("{} ({zone})", schedule.describe()));
    if let Some(notice) = schedule.notice() {
        print_stderr(&format!("warning: {notice}"));
    }
    let mut stdout = std::io::stdout().lock();
    let mut ticks = std::iter::successors(Some(first_tick), |tick| schedule.find_next_tick(*tick)).take(args.count);
    ignore_broken_pipe(ticks.try_for_each(|tick| {
        writeln!(stdout, "{}  {}", format_rfc3339(tick), tick.with_timezone(&zone).format("%a %F %T %Z"))
    }))?;
    Ok(ExitCode::SUCCESS)
}

fn parse_time(text: &str) -> Result<DateTime<Utc>, &'static str> {
    text.trim().parse().map_err(|_| "write a date, a time and an offset, as in 2027-03-28T01:30:00Z")
}

fn format_rfc3339(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}
