//! The command-line interface, tested through the real binary.

mod control;
mod deploy;
mod diagnostics;
mod doctor;
mod dry_run;
mod dry_run_modules;
mod pg_cron;
mod pg_cron_schedules;
mod pipelines;
mod runs;
mod schedules;
mod times;

use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

use crate::support::database::TestDatabase;

#[derive(Debug)]
struct CommandOutput {
    exit_code: i32,
    stdout: String,
    stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> CommandOutput {
        let [stdout_text, stderr_text] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        CommandOutput { exit_code: output.status.code().unwrap(), stdout: stdout_text, stderr: stderr_text }
    }
}

impl CommandOutput {
    /// Asserts that the exit code is `expected_code`, and that stdout or stderr contains `expected_text`.
    #[track_caller]
    fn assert_exit(self, expected_code: i32, expected_text: &str) -> CommandOutput {
        assert!(
            self.exit_code == expected_code
                && (self.stdout.contains(expected_text) || self.stderr.contains(expected_text)),
            "expected {expected_code} and {expected_text:?}: {self:#?}"
        );
        self
    }

    #[track_caller]
    fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

/// Splits `arguments` into words as a shell would.
fn build_command(test_db: &TestDatabase, role: &str, arguments: &str) -> Command {
    let mut command = test_db.build_command(role);
    command.args(shlex::split(arguments).unwrap()).env("TZ", "UTC");
    command
}

fn run_pgjobd_as(test_db: &TestDatabase, role: &str, arguments: &str) -> CommandOutput {
    build_command(test_db, role, arguments).output().unwrap().into()
}

/// Runs the binary as the daemon's role.
fn run_pgjobd(test_db: &TestDatabase, arguments: &str) -> CommandOutput {
    run_pgjobd_as(test_db, &test_db.name, arguments)
}

fn spawn_pgjobd(test_db: &TestDatabase, role: &str, arguments: &str) -> Child {
    build_command(test_db, role, arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn wait_for_output(child: Child) -> CommandOutput {
    child.wait_with_output().unwrap().into()
}

/// Reads one line from `pipe` without buffering, so later output stays in the pipe.
fn read_line(pipe: &mut Option<impl std::io::Read>) -> String {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while pipe.as_mut().unwrap().read(&mut byte).unwrap() == 1 && byte != *b"\n" {
        line.extend(byte);
    }
    String::from_utf8(line).unwrap()
}

#[test]
fn completions_and_man_pages_cover_the_commands() {
    let run_binary = |args: &[&str]| {
        CommandOutput::from(Command::new(env!("CARGO_BIN_EXE_pgjobd")).env_clear().args(args).output().unwrap())
    };
    for shell in ["bash", "zsh", "fish"] {
        run_binary(&["completions", shell]).assert_exit(0, "cutover").assert_exit(0, "undeploy");
    }
    run_binary(&["man"]).assert_exit(0, ".TH pgjobd 1").assert_exit(0, "doctor");
    let directory = tempfile::tempdir().unwrap();
    run_binary(&["man", "--out", directory.path().to_str().unwrap()]).assert_exit(0, "");
    let read_page = |name: &str| std::fs::read_to_string(directory.path().join(name));
    assert!(read_page("pgjobd-submit.1").unwrap().contains("wait") && read_page("pgjobd-import-pg_cron.1").is_ok());
    assert!(read_page("pgjobd-script-process.1").is_err());
}
