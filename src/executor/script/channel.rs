//! `RunChannel`: one run's side of the communication with its script process.

use super::process::{Process, ProcessExited};
use crate::script_runtime::protocol::{Event, Request};

pub(super) trait RunChannel {
    /// Returns the next event of the run. Cancel-safe.
    async fn read_event(&mut self) -> Result<Event, ProcessExited>;

    /// Queues `request`. If the process has exited, the next read reports the reason.
    fn queue_request(&mut self, request: Request);
}

/// A process that executes one run at a time.
impl RunChannel for Process {
    async fn read_event(&mut self) -> Result<Event, ProcessExited> {
        Ok(self.read_message().await?.event)
    }

    fn queue_request(&mut self, request: Request) {
        self.queue(&request);
    }
}
