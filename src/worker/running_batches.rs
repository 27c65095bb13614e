//! The batches that this node is executing, shared between the dispatcher and the cancellation watcher.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::executor::Batch;

/// The executing batches by batch id.
#[derive(Clone, Default)]
pub(super) struct RunningBatches(Arc<Mutex<HashMap<u64, Arc<Batch>>>>);

impl RunningBatches {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<u64, Arc<Batch>>> {
        self.0.lock().expect("no panic under this lock")
    }
}
