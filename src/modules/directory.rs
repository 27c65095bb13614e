//! Watches a node's modules directory, and decides when its modules are installed and removed.
//!
//! Nodes may temporarily have different files, so a difference between the database and the local files does not by
//! itself trigger an installation. A node installs a module when it starts with a new file, when the file changes, or
//! when no live or restarting node has the installed version on disk.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::loader::{self, FileLimits};
use super::scan_cache::{CachedFile, ScanCache};
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;
use crate::store::modules::{self, ModuleFileStatus, UrlResource};

/// The polling fallback for file systems that send no events, and for a directory that is replaced atomically.
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);
/// Saving a file raises several events, and the file may be partially written at the first one.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(150);
/// How long a module must be missing before it is removed, so that a checkout or a copy in progress removes nothing.
const REMOVAL_GRACE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SyncScope {
    /// Compare the cached scan with the database.
    Database,
    /// Rescan the files.
    Files,
    /// Rescan the files as part of a full reload.
    Full,
    /// A full reload whose requester waits for the result. Missing modules are removed without the grace period.
    Requested,
}

pub struct ModuleDirectory {
    path: PathBuf,
    /// `host:path`, which identifies this node as the replacement of an earlier node with the same value.
    location: String,
    limits: FileLimits,
    watcher: Option<RecommendedWatcher>,
    change_signal: Arc<Notify>,
    scan_cache: ScanCache,
    last_scan_at: Option<Instant>,
    /// Whether any scan has found a module file. Modules are removed only if this is set and `scan_error` is `None`.
    has_found_modules: bool,
    /// The error of the last scan, if it failed.
    scan_error: Option<String>,
    /// This node's last installation attempt for each source path.
    install_attempts: HashMap<String, InstallAttempt>,
    last_report: Option<(i32, Vec<ModuleFileStatus>)>,
    missing_since: HashMap<String, Instant>,
    url_contents: HashMap<UrlResource, Result<String, String>>,
}

struct InstallAttempt {
    digest: String,
    error: Option<String>,
}

impl ModuleDirectory {
    pub fn new(path: PathBuf, limits: FileLimits) -> ModuleDirectory {
        let change_signal = Arc::new(Notify::new());
        let watcher_signal = change_signal.clone();
        // Exclude access events, which the scan itself would raise.
        let config = Config::default().with_event_kinds(EventKindMask::CORE);
        let watcher = RecommendedWatcher::new(move |_| watcher_signal.notify_one(), config).inspect_err(|error| {
            tracing::warn!("cannot watch the modules directory, so changes take up to {RESCAN_INTERVAL:?}: {error}")
        });
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let absolute_path: PathBuf = std::path::absolute(&path).as_ref().unwrap_or(&path).components().collect();
        ModuleDirectory {
            location: format!("{host}:{}", absolute_path.display()),
            path,
            limits,
            watcher: watcher.ok(),
            change_signal,
            scan_cache: ScanCache::default(),
            last_scan_at: None,
            has_found_modules: false,
            scan_error: None,
            install_attempts: HashMap::new(),
            last_report: None,
            missing_since: HashMap::new(),
            url_contents: HashMap::new(),
        }
    }

    /// Waits until a file may have changed.
    pub async fn wait_for_change(&mut self) {
        self.change_signal.notified().await;
        // Reset before sleeping, so that the next `sync` rescans even if this future is dropped.
        self.last_scan_at = None;
        tokio::time::sleep(DEBOUNCE_DELAY).await;
    }

    pub async fn sync(&mut self, db: &InternalPool, node_id: i32, scope: SyncScope) -> Result<(), Error> {
        // Missing files may reappear without an event, such as when the directory is replaced atomically.
        let has_missing_files = self.scan_error.is_some() || !self.missing_since.is_empty();
        let should_scan = scope != SyncScope::Database
            || has_missing_files
            || self.last_scan_at.is_none_or(|scanned_at| scanned_at.elapsed() > RESCAN_INTERVAL);
        if should_scan {
            self.scan_files().await;
            self.resolve_urls(db).await?;
            self.last_scan_at = Some(Instant::now());
            // Retry failed installations, which the database may accept now. Each error is kept until its retry.
            self.install_attempts
                .values_mut()
                .filter(|attempt| attempt.error.is_some())
                .for_each(|attempt| attempt.digest.clear());
        }
        // A full reload resends the file list, which may have been deleted while this node was considered dead.
        self.report_files(db, node_id, matches!(scope, SyncScope::Full | SyncScope::Requested)).await?;
        self.install_modules(db, node_id, scope).await?;
        self.report_files(db, node_id, false).await?;
        if should_scan && self.scan_error.is_none() {
            spawn_blocking(trim_heap);
        }
        if self.has_found_modules && self.scan_error.is_none() {
            let grace_period = if scope == SyncScope::Requested { Duration::ZERO } else { REMOVAL_GRACE_PERIOD };
            self.remove_missing_modules(db, grace_period).await?;
        } else {
            self.missing_since.clear();
        }
        Ok(())
    }

    async fn scan_files(&mut self) {
        if let Some(watcher) = &mut self.watcher {
            // Register the watch on every scan, because the directory may have been replaced. The scan reports a
            // missing directory.
            let _ = watcher.watch(&self.path, RecursiveMode::Recursive);
        }
        let (path, limits, scan_cache) = (self.path.clone(), self.limits, self.scan_cache.clone());
        let scan_result =
            spawn_blocking(move || scan_cache.rescan(&path, &limits)).await.expect("a scan does not panic");
        self.scan_error = None;
        match scan_result {
            Ok(scan_cache) => {
                let files = &scan_cache.files;
                let is_already_logged = |warning: &&String| {
                    self.scan_cache.files.iter().any(|previous| previous.warnings.contains(warning))
                };
                for warning in
                    files.iter().flat_map(|file| &file.warnings).filter(|warning| !is_already_logged(warning))
                {
                    tracing::warn!("{warning}");
                }
                self.has_found_modules |= !files.is_empty();
                self.install_attempts.retain(|source, _| files.iter().any(|file| file.source == *source));
                self.scan_cache = scan_cache;
            }
            Err(error) => self.scan_error = Some(format!("cannot read the modules of {}: {error}", self.location)),
        }
    }

    async fn report_files(&mut self, db: &InternalPool, node_id: i32, force: bool) -> Result<(), Error> {
        let to_report_entry = |cached_file: &CachedFile| {
            let module = cached_file.content.as_ref().ok();
            let install_error =
                self.install_attempts.get(&cached_file.source).and_then(|attempt| attempt.error.as_ref());
            ModuleFileStatus {
                source: cached_file.source.clone(),
                name: module.map(|module| module.name.clone()),
                digest: module.map(|module| module.digest.clone()),
                error: cached_file.content.as_ref().err().or(install_error).cloned(),
            }
        };
        // Report an unreadable directory like an invalid file, so that the error is visible outside this node's log.
        let to_directory_entry =
            |error| ModuleFileStatus { source: self.location.clone(), name: None, digest: None, error: Some(error) };
        let files: Vec<ModuleFileStatus> = self
            .scan_cache
            .files
            .iter()
            .map(to_report_entry)
            .chain(self.scan_error.clone().map(to_directory_entry))
            .collect();
        let previous_files = self.last_report.as_ref().filter(|(id, _)| *id == node_id).map(|(_, files)| files);
        if force || previous_files != Some(&files) {
            modules::save_module_files(db, node_id, self.has_found_modules.then_some(&self.location), &files).await?;
            for file in files.iter().filter(|file| previous_files.is_none_or(|previous| !previous.contains(file))) {
                file.error.iter().for_each(|error| tracing::error!(module = file.source, "cannot install: {error}"));
            }
            self.last_report = Some((node_id, files));
        }
        Ok(())
    }

    async fn install_modules(&mut self, db: &InternalPool, node_id: i32, scope: SyncScope) -> Result<(), Error> {
        let backed_names = modules::list_modules_on_disk(db, scope != SyncScope::Requested).await?;
        if self.install_attempts.is_empty() && !self.scan_cache.files.is_empty() {
            self.skip_superseded_modules(db, node_id).await?;
        }
        let mut pending_installs = Vec::new();
        for (source, module) in
            self.scan_cache.files.iter().filter_map(|file| Some((&file.source, file.content.as_ref().ok()?)))
        {
            let last_attempt = self.install_attempts.get(source).filter(|attempt| attempt.digest == module.digest);
            if !last_attempt.is_some_and(|attempt| attempt.error.is_some() || backed_names.contains(&module.name)) {
                let adopts_jobs = modules::has_jobs_of_other_module(db, &module.name, &module.jobs).await?;
                pending_installs.push((adopts_jobs, source, module, last_attempt.is_some()));
            }
        }
        // Install adopting modules first, so that a moved job's previous module cannot delete it.
        pending_installs.sort_by_key(|(adopts_jobs, ..)| !adopts_jobs);
        for (_, source, module, is_fallback) in pending_installs {
            let install_error = match modules::install_module(db, &module.bundle, source, is_fallback).await {
                Ok(()) => None,
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => Some(format!("{source}: {error}")),
            };
            if install_error.is_none() {
                tracing::info!(module = module.name, version = module.version, jobs = module.jobs.len(), "installed");
            }
            self.install_attempts
                .insert(source.clone(), InstallAttempt { digest: module.digest.clone(), error: install_error });
        }
        Ok(())
    }

    /// Marks superseded modules whose files did not change across a restart as already installed by this node.
    async fn skip_superseded_modules(&mut self, db: &InternalPool, node_id: i32) -> Result<(), Error> {
        let superseded = modules::list_superseded_before_restart(db, node_id).await?;
        for file in self.scan_cache.files.iter() {
            if let Some(module) = file.content.as_ref().ok().filter(|module| superseded.contains(&module.name)) {
                self.install_attempts
                    .insert(file.source.clone(), InstallAttempt { digest: module.digest.clone(), error: None });
            }
        }
        Ok(())
    }

    async fn remove_missing_modules(&mut self, db: &InternalPool, grace_period: Duration) -> Result<(), Error> {
        let with_missing_since = |name: String| {
            let since = self.missing_since.get(&name).copied().unwrap_or_else(Instant::now);
            (name, since)
        };
        self.missing_since = modules::list_abandoned_modules(db).await?.into_iter().map(with_missing_since).collect();
        let expired_names: Vec<String> = self
            .missing_since
            .iter()
            .filter(|(_, since)| since.elapsed() >= grace_period)
            .map(|(name, _)| name.clone())
            .collect();
        if !expired_names.is_empty() {
            modules::remove_modules(db, &expired_names)
                .await?
                .iter()
                .for_each(|module| tracing::info!(module, "removed"));
            // Force a rescan: a module may have failed to install because a removed module was using its names.
            self.last_scan_at = None;
        }
        Ok(())
    }

    /// Stores the content of each file that a `url` row references, if the row is unresolved or the local file has
    /// changed.
    async fn resolve_urls(&mut self, db: &InternalPool) -> Result<(), Error> {
        let mut url_contents = HashMap::new();
        for (row, is_unresolved) in modules::list_url_resources(db).await? {
            let (url, path, limits) = (row.url.clone(), self.path.clone(), self.limits);
            let content =
                spawn_blocking(move || loader::read_url(&url, &path, &limits)).await.expect("a read does not panic");
            if is_unresolved || self.url_contents.get(&row) != Some(&content) {
                modules::resolve_url(db, &row, &content).await?;
            }
            url_contents.insert(row, content);
        }
        self.url_contents = url_contents;
        Ok(())
    }
}

/// Returns freed heap memory to the OS. Parsing allocates many times a module's size, which glibc would otherwise
/// retain.
#[allow(unsafe_code)]
fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> i32;
        }
        malloc_trim(0);
    }
}
