//! The daemon's handle on one script process.
//!
//! IPC uses a socket that is the process's standard input. The process exits when that socket closes, so it cannot
//! outlive the daemon. The process's standard error is read only to diagnose its exit.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use bytes::{BufMut, Bytes};
use futures_util::{SinkExt, StreamExt};
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStderr, Command};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::script_runtime::limits::{Limits, OUT_OF_MEMORY};
use crate::script_runtime::protocol::{Analysis, Event, Message, Request, Source};

const MAX_STDERR_BYTES: u64 = 4096;

/// The process has exited. `reason` is addressed to the script's author.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{reason}")]
pub struct ProcessExited {
    pub reason: String,
    /// An external signal terminated the process, so the script may not be the cause.
    pub was_killed: bool,
    /// The number of runs that were executing in the process.
    pub run_count: usize,
}

impl ProcessExited {
    pub fn from_crash(reason: String) -> ProcessExited {
        ProcessExited { reason, was_killed: false, run_count: 1 }
    }

    pub fn from_spawn_error(error: io::Error) -> ProcessExited {
        // A machine that is out of memory or processes is treated as if it had killed the process.
        let was_killed = matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock);
        ProcessExited { was_killed, ..ProcessExited::from_crash(format!("cannot start a script process: {error}")) }
    }
}

/// A script process, which is killed on drop.
pub struct Process {
    child: Child,
    socket: Framed<UnixStream, LengthDelimitedCodec>,
    stderr: ChildStderr,
    stderr_output: Vec<u8>,
    limits: Limits,
}

impl Process {
    /// Spawns `executable_path script-process`. Requests may be sent immediately.
    pub fn spawn(executable_path: &Path, limits: Limits) -> io::Result<Process> {
        let (parent_socket, child_socket) = std::os::unix::net::UnixStream::pair()?;
        parent_socket.set_nonblocking(true)?;
        let mut child = Command::new(executable_path)
            .arg("script-process")
            .args([limits.memory_bytes, limits.result_bytes, limits.log_lines].map(|limit| limit.to_string()))
            .env_clear()
            .env("TZ", "UTC")
            .stdin(OwnedFd::from(child_socket))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            // A separate process group keeps Ctrl-C from the child, so that the daemon can let runs finish.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let stderr = child.stderr.take().expect("stderr is piped");
        let socket = LengthDelimitedCodec::builder()
            .max_frame_length(limits.get_max_event_bytes() as usize)
            .new_framed(UnixStream::from_std(parent_socket)?);
        Ok(Process { child, socket, stderr, stderr_output: Vec::new(), limits })
    }

    /// Returns the process id, or `None` once the exit has been reported.
    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Buffers `request`, which is written while `read_message` is polled. A blocking write could deadlock with a process
    /// that is itself blocked on a write.
    pub fn queue(&mut self, request: &Request) {
        // The codec is bypassed, because its length limit is meant for the process's messages only.
        let frame = postcard::to_stdvec(request).expect("a request is serializable");
        let buffer = self.socket.write_buffer_mut();
        buffer.put_u32(frame.len() as u32);
        buffer.put_slice(&frame);
    }

    /// Reads the next message. Cancel-safe.
    pub async fn read_message(&mut self) -> Result<Message, ProcessExited> {
        let next_frame = std::future::poll_fn(|context| {
            if !self.socket.write_buffer().is_empty() {
                // If the write fails, the process has exited, and the read reports that.
                let _ = SinkExt::<Bytes>::poll_flush_unpin(&mut self.socket, context);
            }
            self.socket.poll_next_unpin(context)
        });
        let error = match next_frame.await {
            Some(Ok(frame)) => match postcard::from_bytes(&frame) {
                Ok(message) => return Ok(message),
                Err(error) => io::Error::new(io::ErrorKind::InvalidData, error),
            },
            Some(Err(error)) => error,
            None => io::ErrorKind::UnexpectedEof.into(),
        };
        Err(self.kill_and_diagnose(error).await)
    }

    /// Compiles `source` without executing it. The inner error is a syntax error or an unsupported import.
    pub async fn analyze(&mut self, source: Source) -> Result<Result<Analysis, String>, ProcessExited> {
        self.queue(&Request::Analyze(source));
        match self.read_message().await?.event {
            Event::Analyzed(analysis) => Ok(analysis),
            _ => Err(ProcessExited::from_crash("protocol violation: the script process sent no analysis".into())),
        }
    }

    async fn kill_and_diagnose(&mut self, error: io::Error) -> ProcessExited {
        // A process that is already exiting keeps its own exit status.
        let _ = self.child.start_kill();
        if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput) {
            return ProcessExited::from_crash(format!("invalid IPC message to or from the script process: {error}"));
        }
        let _ = (&mut self.stderr).take(MAX_STDERR_BYTES).read_to_end(&mut self.stderr_output).await;
        match self.child.wait().await {
            Ok(status) => diagnose_exit(status, &String::from_utf8_lossy(&self.stderr_output), self.limits),
            Err(error) => {
                ProcessExited::from_crash(format!("cannot read the exit status of the script process: {error}"))
            }
        }
    }
}

fn diagnose_exit(status: ExitStatus, stderr: &str, limits: Limits) -> ProcessExited {
    // Rust, C++ and V8 print these messages when an allocation fails outside pgjobd's out-of-memory handler.
    let is_out_of_memory =
        ["memory allocation of", "bad_alloc", "out of memory"].iter().any(|pattern| stderr.contains(pattern));
    if is_out_of_memory || status.code() == Some(OUT_OF_MEMORY) {
        return ProcessExited::from_crash(limits.format_memory_error());
    }
    // A script process never raises these signals itself.
    if [Signal::KILL, Signal::TERM, Signal::INT, Signal::HUP]
        .iter()
        .any(|signal| status.signal() == Some(signal.as_raw()))
    {
        let reason = "the script process was killed, by an operator or because the machine ran out of memory".into();
        return ProcessExited { reason, was_killed: true, run_count: 1 };
    }
    let message_lines: Vec<&str> = stderr
        .lines()
        .map(|line| line.trim_matches(['#', ' ', '\0']))
        .take_while(|line| !line.starts_with("FailureMessage") && !line.starts_with("==== C stack"))
        .filter(|line| !line.is_empty() && !line.starts_with("Fatal error in"))
        // The V8 in Node.js reports a flag that deno_core sets as unknown.
        .filter(|line| {
            !line.contains("unrecognized flag")
                && !line.starts_with("The remaining arguments")
                && !line.starts_with("Try --help")
        })
        .take(3)
        .collect();
    let cause = if message_lines.is_empty() { status.to_string() } else { message_lines.join(" ") };
    ProcessExited::from_crash(format!("the script crashed the JavaScript engine: {cause}"))
}
