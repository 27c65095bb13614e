//! A pgjobd child process. Dropping the handle kills the process, and prints its log if the test is panicking.

use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::postgres::find_free_port;
use super::wait_until;

pub struct Daemon {
    child: Child,
    port: u16,
    log_file: NamedTempFile,
}

/// Returns an HTTP client that ignores proxy settings and does not treat 4xx or 5xx statuses as errors.
pub fn create_http_client() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

impl Daemon {
    pub fn spawn(command: &mut Command) -> Daemon {
        let (port, log_file) = (find_free_port(), NamedTempFile::new().unwrap());
        let clone_log_file = || log_file.as_file().try_clone().unwrap();
        let child = command
            .env("PGJOBD_ADMIN_ADDR", format!("127.0.0.1:{port}"))
            .stdout(clone_log_file())
            .stderr(clone_log_file());
        Daemon { child: child.spawn().unwrap(), port, log_file }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns the daemon's stdout and stderr so far.
    pub fn read_log(&self) -> String {
        std::fs::read_to_string(self.log_file.path()).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, expected: &str) {
        wait_until(|| {
            self.read_log().contains(expected).then_some(()).ok_or(format!("{expected:?} has not been logged"))
        });
    }

    #[track_caller]
    pub fn wait_for_health(&self, healthy: bool) {
        wait_until(|| match self.send_request("GET", "/healthcheck") {
            Ok((status, _)) if status == if healthy { 200 } else { 500 } => Ok(()),
            other => Err(format!("/healthcheck returned {other:?}")),
        });
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until(|| self.child.try_wait().unwrap().ok_or("the daemon is still running".into()))
    }

    pub fn build_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    /// Sends an unauthenticated request, and returns the response's status and body.
    pub fn send_request(&self, method: &str, path: &str) -> Result<(u16, String), ureq::Error> {
        let request = ureq::http::Request::builder().method(method).uri(self.build_url(path)).body("")?;
        let mut response = create_http_client().run(request)?;
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    }

    /// Requests a reload, and returns the response body, which has the job, problem and failed module counts.
    #[track_caller]
    pub fn reload(&self) -> String {
        let (status, body) = self.send_request("POST", "/tasks/startjob?JOB_NAME=RegisterJobsJob").unwrap();
        assert_eq!(status, 200, "{body}");
        body
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.read_log();
            eprintln!(
                "--- tail of the daemon's log\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(6_000))..]
            );
        }
    }
}
