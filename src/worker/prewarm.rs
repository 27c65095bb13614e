//! Prewarms resources for upcoming ticks, so that no tick waits for its source, a connection or a script process.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::executor::BatchExecutor;
use crate::node::{Node, ThrottledErrorLog};
use crate::store::schedules;

/// A job that was upcoming within this duration still has its resources.
const PREWARM_TTL: Duration = Duration::from_secs(5);
const JOB_CACHE_CAPACITY: NonZeroUsize = NonZeroUsize::new(5_000).unwrap();

pub(super) async fn run(node: Arc<Node>, batch_executor: Arc<BatchExecutor>, worker_count: usize) {
    let mut upcoming_job_ids = node.upcoming_job_ids.subscribe();
    let mut last_seen_at: LruCache<i64, Instant> = LruCache::sparse(JOB_CACHE_CAPACITY);
    let mut error_log = ThrottledErrorLog::new("prewarm for upcoming ticks");
    while upcoming_job_ids.changed().await.is_ok() {
        let (mut job_ids, now) = (upcoming_job_ids.borrow_and_update().clone(), Instant::now());
        job_ids.retain(|job_id| last_seen_at.put(*job_id, now).is_none_or(|seen_at| now - seen_at > PREWARM_TTL));
        if job_ids.is_empty() {
            continue;
        }
        let prewarm = async {
            batch_executor.prewarm(&schedules::list_prewarm_requirements(&node.db, &job_ids).await?, worker_count).await
        };
        if let Err(error) = prewarm.await {
            error_log.log_error(&error);
        }
    }
}
