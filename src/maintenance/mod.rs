//! The periodic maintenance tasks, one per file.

mod alerts;
mod caches;
mod closed_lanes;
mod deferred_runs;
mod logins;
mod observed_changes;
mod obsolete_output;
mod reload;
mod removed_jobs;
mod retention;
mod roles;
mod syntax_checks;
mod takeover;
mod truncations;

pub use alerts::AlertMonitor;
pub use caches::CacheReconciler;
pub use closed_lanes::ClosedLaneCanceler;
pub use deferred_runs::DeferredRunStager;
pub use logins::LoginChecker;
pub use observed_changes::ObservedChangeSubmitter;
pub use obsolete_output::ObsoleteOutputCleaner;
pub use reload::Reloader;
pub use removed_jobs::RemovedJobCleaner;
pub use retention::HistoryPruner;
pub use roles::RoleReconciler;
pub use syntax_checks::SyntaxChecker;
pub use takeover::DeadNodeRescuer;
pub use truncations::TruncationDetector;
