//! Runs a PostgreSQL binary so that it cannot outlive this process, however this process exits.
//!
//! A watchdog in the child's own process group waits for EOF on a pipe from this process. Unlike a parent-death signal,
//! that works on every Unix and does not depend on the spawning thread. The child and its descendants also inherit a
//! lock on the cluster's home directory, so the next start can detect when all of them have exited.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// The shell script that starts the watchdog and the binary. It receives the pipe as stdin and the locked directory as
/// stdout, and moves them to file descriptors 8 and 9.
const WATCHDOG_SCRIPT: &str = r#"exec 8<&0 9>&1 </dev/null >&2
(exec 9>&-; read -r _ <&8; kill -s QUIT 0) &
exec "$@" 8<&-"#;

pub(super) const INHERITED_HOME_PATH: &str = "/proc/self/fd/9";

/// Builds the command for `program`. The process inherits only `PATH` and `LD_LIBRARY_PATH`, since other variables may
/// contain passwords or select another server.
pub(super) fn build_command(program: &Path) -> Command {
    let inherited_variables = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH");
    let mut command = Command::new("/bin/sh");
    command.args(["-c", WATCHDOG_SCRIPT, "pgjobd-watcher"]).arg(program);
    command.env_clear().envs(inherited_variables).env("LC_ALL", "C").current_dir("/").process_group(0);
    command
}

pub(super) struct SupervisedProcess {
    child: Child,
    /// The watchdog stops the child when this pipe closes.
    _watchdog_pipe: Option<ChildStdin>,
}

impl SupervisedProcess {
    pub fn spawn(mut command: Command, home: &Path, log_file: &Path) -> Result<SupervisedProcess> {
        let home = File::open(home)?;
        home.lock_shared()?;
        command.stdin(Stdio::piped()).stdout(home).stderr(File::create(log_file)?);
        let mut child = command.spawn().context("cannot spawn the PostgreSQL binary")?;
        Ok(SupervisedProcess { _watchdog_pipe: child.stdin.take(), child })
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }

    pub fn has_exited(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    /// Sends `signal`. After each `timeout`, escalates: first to an immediate shutdown, in which PostgreSQL kills its
    /// remaining processes, and then to SIGKILL.
    pub fn stop(&mut self, signal: Signal, timeout: Duration) -> Result<()> {
        for signal in [signal, Signal::QUIT, Signal::KILL] {
            if !self.has_exited()? {
                kill_process(Pid::from_child(&self.child), signal)?;
                wait_until(timeout, || self.has_exited())?;
            }
        }
        self.wait().map(drop)
    }
}

/// Waits until the server processes of a killed earlier instance have exited.
pub(super) fn wait_until_unused(home: &Path) -> Result<()> {
    let directory = File::open(home)?;
    let is_unused = wait_until(Duration::from_secs(30), || Ok(directory.try_lock().is_ok()))?;
    ensure!(is_unused, "processes of an earlier PostgreSQL still use {}: terminate them", home.display());
    Ok(directory.unlock()?)
}

/// Polls `condition`, and returns whether it became true within `timeout`.
pub(super) fn wait_until(timeout: Duration, mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let started_at = Instant::now();
    while !condition()? {
        if started_at.elapsed() > timeout {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(true)
}
