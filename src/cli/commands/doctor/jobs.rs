//! Checks of the jobs that the role can see. Jobs with the same problem share a finding.

use indexmap::IndexMap;

use super::report::Report;
use crate::cli::output::terminal::format_count;
use crate::client::jobs::{Job, JobFilter};
use crate::client::runs::RunState;
use crate::client::{self, Client};
use crate::domain::schedule::Schedule;

pub async fn check_jobs(report: &mut Report, client: &Client, shared_problem: Option<&str>) -> client::Result<()> {
    let mut filter = JobFilter { limit: Some(1_000), ..JobFilter::default() };
    let (mut job_count, mut jobs_by_finding) = (0, IndexMap::<_, Vec<String>>::new());
    loop {
        let page = client.list_jobs(&filter).await?;
        job_count += page.items.len();
        for job in page.items {
            let name =
                if job.owner == client.role() { job.name.clone() } else { format!("{}/{}", job.owner, job.name) };
            diagnose_job(job, shared_problem)
                .into_iter()
                .for_each(|finding| jobs_by_finding.entry(finding).or_default().push(name.clone()));
        }
        filter.cursor = page.next;
        if filter.cursor.is_none() {
            break;
        }
    }
    if jobs_by_finding.is_empty() {
        report.add_finding("ok", "jobs", format!("{}, none with a problem", format_count(job_count, "job")));
    }
    for ((status, message), jobs) in jobs_by_finding {
        report.add_finding(status, "jobs", message).jobs = jobs;
    }
    Ok(())
}

/// Returns the status and message of the job's finding, ignoring a problem that starts with `shared_problem`. The
/// schedule is parsed here too, since only a running daemon validates it.
fn diagnose_job(job: Job, shared_problem: Option<&str>) -> Option<(&'static str, String)> {
    let get_schedule_error =
        || Schedule::parse(job.interval.as_ref()?, &job.timezone).err().map(|error| error.to_string());
    let job_specific_problem = job
        .problem
        .clone()
        .filter(|problem| shared_problem.is_none_or(|shared_problem| !problem.starts_with(shared_problem)));
    match job_specific_problem.or_else(get_schedule_error) {
        Some(problem) => Some((if job.enabled { "fault" } else { "warn" }, problem)),
        None if job.overdue && shared_problem.is_none() => {
            Some(("warn", "the job is overdue; pgjobd runs JOB shows what it waits for".into()))
        }
        None if job.enabled && job.last_state == Some(RunState::Failed) => {
            Some(("warn", "the last run failed; pgjobd show JOB says why".into()))
        }
        None => None,
    }
}
