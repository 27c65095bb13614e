//! One attempt's log and progress. Secrets are masked in every log message, error and result.

use super::batch::Batch;
use super::resources::ExecutorResources;
use super::secret_mask::SecretMask;
use crate::domain::attempt::{AttemptResult, Level, LogRecord, Outcome};
use crate::domain::ids::RunId;
use crate::postgres::protocol::Notice;
use crate::script_runtime::limits::{MAX_MESSAGE_BYTES, format_size};

/// The SQLSTATE with which `pgjobd.progress` raises its message.
const PROGRESS_SQLSTATE: &str = "PJ001";
/// `pgjobd.progress` truncates its message to this length.
const MAX_SQL_PROGRESS_CHARS: usize = 1000;

#[derive(Default, Clone, PartialEq)]
struct Progress {
    percent: Option<f64>,
    message: Option<String>,
}

pub(super) struct AttemptLogger<'a> {
    resources: &'a ExecutorResources,
    batch: &'a Batch,
    run_id: RunId,
    line_count: u64,
    /// Includes the line that exceeded the limit, so that all later lines are dropped too.
    logged_bytes: u64,
    dropped_line_count: u64,
    warning_count: i32,
    progress: Progress,
    /// Masks the secrets that the attempt has read.
    pub mask: SecretMask,
}

fn truncate_message(message: &mut String) {
    if message.len() > MAX_MESSAGE_BYTES {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        message.push('…');
    }
}

impl<'a> AttemptLogger<'a> {
    pub fn new(resources: &'a ExecutorResources, batch: &'a Batch, run_id: RunId) -> AttemptLogger<'a> {
        AttemptLogger {
            resources,
            batch,
            run_id,
            line_count: 0,
            logged_bytes: 0,
            dropped_line_count: 0,
            warning_count: 0,
            progress: Progress::default(),
            mask: SecretMask::default(),
        }
    }

    async fn send_record(&self, level: Option<Level>, mut message: Option<String>, percent: Option<f64>) {
        self.make_storable(&mut message).await;
        let (fence, now) = (self.batch.claim.fence, self.batch.clock.now());
        let record = LogRecord { run_id: self.run_id, fence, logged_at: now, level, message, percent };
        self.resources.completer.send_log_record(record).await;
    }

    async fn make_storable(&self, text: &mut Option<String>) {
        if let Some(text) = text {
            self.resources.encoding.make_storable(&self.resources.db, text).await;
        }
    }

    fn is_over_byte_limit(&self) -> bool {
        self.logged_bytes > self.resources.limits.log_bytes
    }

    pub async fn log(&mut self, level: Level, message: String) {
        self.warning_count = self.warning_count.saturating_add(i32::from(level == Level::Warn));
        if self.line_count >= self.resources.limits.process.log_lines || self.is_over_byte_limit() {
            return self.add_dropped_lines(1);
        }
        let mut message = self.mask.mask_text(message);
        truncate_message(&mut message);
        self.logged_bytes += message.len() as u64;
        if self.is_over_byte_limit() {
            return self.add_dropped_lines(1);
        }
        self.line_count += 1;
        self.send_record(Some(level), Some(message), None).await;
    }

    pub fn add_dropped_lines(&mut self, line_count: u64) {
        self.dropped_line_count += line_count;
    }

    /// Updates the run's progress. A `percent` or `message` of `None` keeps the previous value.
    pub async fn update_progress(&mut self, percent: Option<f64>, message: Option<String>) {
        let mut message = message.map(|text| self.mask.mask_text(text));
        message.iter_mut().for_each(truncate_message);
        let progress = Progress {
            percent: percent.or(self.progress.percent),
            message: message.or_else(|| self.progress.message.clone()),
        };
        if progress != self.progress {
            self.progress = progress.clone();
            self.send_record(None, progress.message, progress.percent).await;
        }
    }

    pub async fn log_notice(&mut self, notice: &Notice) {
        let message = notice.message();
        if notice.code() == PROGRESS_SQLSTATE
            && let Ok((percent, message)) = serde_json::from_str::<(Option<f64>, Option<String>)>(&message)
        {
            // A truncated message may end in a prefix of a secret.
            let mask_if_truncated = |text: String| {
                if text.chars().count() < MAX_SQL_PROGRESS_CHARS { text } else { self.mask.mask_truncated_text(text) }
            };
            return self.update_progress(percent, message.map(|text| mask_if_truncated(text.replace('\0', "")))).await;
        }
        let level = match notice.severity() {
            "WARNING" => Level::Warn,
            "NOTICE" | "INFO" => Level::Info,
            _ => Level::Debug,
        };
        self.log(level, message).await;
    }

    /// Waits until the attempt's log records are in the database.
    pub async fn flush(&self) {
        if self.line_count > 0 || self.progress != Progress::default() {
            self.resources.completer.flush_logs().await;
        }
    }

    /// Logs the number of dropped lines, and returns `attempt_result` masked and ready to store.
    pub async fn finish_attempt(self, mut attempt_result: AttemptResult) -> AttemptResult {
        if self.dropped_line_count > 0 {
            let limit = if self.is_over_byte_limit() {
                format!("{} (--max-log-bytes)", format_size(self.resources.limits.log_bytes))
            } else {
                format!("{} (--max-log-lines)", self.resources.limits.process.log_lines)
            };
            let message = format!("{} more lines were dropped: a run may log {limit}", self.dropped_line_count);
            self.send_record(Some(Level::Warn), Some(message), None).await;
        }
        attempt_result.result = attempt_result.result.map(|result| self.mask.mask_json(result));
        attempt_result.error = attempt_result.error.map(|error| self.mask.mask_text(error));
        attempt_result.error.iter_mut().for_each(truncate_message);
        self.make_storable(&mut attempt_result.error).await;
        // A failed run's result holds its error message. A successful run's result is data, which must not be altered.
        if attempt_result.outcome == Outcome::Failed {
            self.make_storable(&mut attempt_result.result).await;
        }
        attempt_result.warning_count = self.warning_count;
        attempt_result
    }
}
