//! The findings of `pgjobd doctor`, and their text output.

use std::io::Write;

use serde::Serialize;

use crate::cli::output::terminal::{get_style, indent_continuation};

/// The maximum number of job names that the text output lists for one finding.
const MAX_LISTED_JOBS: usize = 5;

#[derive(Serialize)]
pub struct Finding {
    check: &'static str,
    /// `ok`, `warn` or `fault`.
    status: &'static str,
    message: String,
    pub jobs: Vec<String>,
}

#[derive(Default)]
pub struct Report {
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn is_healthy(&self) -> bool {
        self.findings.iter().all(|finding| finding.status != "fault")
    }

    pub fn add_finding(&mut self, status: &'static str, check: &'static str, message: impl ToString) -> &mut Finding {
        self.findings.push_mut(Finding { check, status, message: message.to_string(), jobs: Vec::new() })
    }

    pub fn print(&self) -> std::io::Result<()> {
        let mut stdout = std::io::stdout().lock();
        for Finding { check, status, message, jobs } in &self.findings {
            let names = match jobs.len() {
                0 => String::new(),
                1..=MAX_LISTED_JOBS => format!("{}: ", jobs.join(", ")),
                count => format!("{} and {} more: ", jobs[..MAX_LISTED_JOBS].join(", "), count - MAX_LISTED_JOBS),
            };
            writeln!(
                stdout,
                "{:6}{check:12}{}",
                get_style(status).apply_to(status),
                indent_continuation(&(names + message), 18)
            )?;
        }
        Ok(())
    }
}
