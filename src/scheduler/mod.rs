//! Creates runs from schedules. A node keeps no jobs in memory: each job's next tick is a row that any node may advance.

mod changes;
mod schedule_cache;
mod ticks;

pub use changes::Rescheduler;
pub use ticks::TickScheduler;
