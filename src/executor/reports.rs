//! The channel from attempts to the completer. The channel is bounded in bytes, so a slow database applies
//! backpressure to jobs instead of growing the daemon's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::domain::attempt::{Completion, LogRecord};

const CAPACITY_BYTES: usize = 16 << 20;
const LOG_RECORD_OVERHEAD_BYTES: usize = 256;

#[derive(Debug)]
pub enum Report {
    Log(LogRecord),
    Completion(Completion),
    /// The completer drops the sender once it has written all earlier log records.
    Flush(oneshot::Sender<()>),
}

impl Report {
    /// Returns the channel capacity that this report occupies.
    pub fn count_bytes(&self) -> usize {
        match self {
            Report::Log(record) => LOG_RECORD_OVERHEAD_BYTES + record.message.as_ref().map_or(0, String::len),
            Report::Completion(completion) => count_completion_bytes(completion),
            Report::Flush(_) => 0,
        }
        .min(CAPACITY_BYTES)
    }
}

/// A completion with no result or error counts as 0 bytes, because the dispatcher bounds the number of completions.
fn count_completion_bytes(completion: &Completion) -> usize {
    [&completion.attempt_result.result, &completion.attempt_result.error].into_iter().flatten().map(String::len).sum()
}

#[derive(Clone)]
pub struct ReportSender {
    sender: mpsc::UnboundedSender<Report>,
    available_bytes: Arc<Semaphore>,
    pending_completion_count: Arc<AtomicUsize>,
}

impl ReportSender {
    pub fn new() -> (ReportSender, mpsc::UnboundedReceiver<Report>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let available_bytes = Arc::new(Semaphore::new(CAPACITY_BYTES));
        (ReportSender { sender, available_bytes, pending_completion_count: Arc::default() }, receiver)
    }

    pub(super) async fn send(&self, report: Report) {
        if let byte_count @ 1.. = report.count_bytes() {
            self.available_bytes.acquire_many(byte_count as u32).await.expect("the semaphore is never closed").forget();
        }
        self.send_unmetered(report);
    }

    /// Sends `report` without acquiring capacity. `report` must count as 0 bytes, or have its capacity already.
    pub(super) fn send_unmetered(&self, report: Report) {
        self.pending_completion_count
            .fetch_add(usize::from(matches!(report, Report::Completion(_))), Ordering::Relaxed);
        // The send cannot fail, because the completer outlives the workers.
        let _ = self.sender.send(report);
    }

    /// Frees the capacity of received reports that total `byte_count`.
    pub fn release_capacity(&self, byte_count: usize) {
        self.available_bytes.add_permits(byte_count);
    }

    /// Records that the completer has finished processing `completion_count` completions.
    pub fn acknowledge_completions(&self, completion_count: usize) {
        self.pending_completion_count.fetch_sub(completion_count, Ordering::Relaxed);
    }

    pub fn count_pending_completions(&self) -> usize {
        self.pending_completion_count.load(Ordering::Relaxed)
    }
}
