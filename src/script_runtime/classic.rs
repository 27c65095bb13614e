//! Executes the runs of classic scripts, one at a time.
//!
//! All jobs of the process's role share one engine for as long as `js/classic/context_reuse.js` finds its context in the
//! initial state after each run. Otherwise the engine is replaced, so no run sees what an earlier one changed.

use std::rc::Rc;
use std::time::{Duration, Instant};

use lru::LruCache;
use v8::{Global, Local, Value};

use super::engine::Engine;
use super::ipc::IpcChannel;
use super::limits::Limits;
use super::protocol::{Analysis, Batch, Event, Outcome, Request, Run, RunKey, Source};
use super::values::call_function;
use super::{compiler, memory};

/// Compiled code must fit in the heap's allowance, and its size grows with that of its source.
const MAX_CACHED_SOURCE_BYTES: usize = 4 << 20;
const CACHE_ENTRY_OVERHEAD_BYTES: usize = 1 << 10;
/// A shorter run cannot have allocated much, and reading the heap's size costs more than an empty run.
const MIN_DURATION_FOR_GC_CHECK: Duration = Duration::from_micros(200);
/// Recording a context's initial state costs several times as much as creating it. While every run changes its context,
/// only one in this many is recorded.
const REUSE_RETRY_INTERVAL: u32 = 16;

struct CachedSource {
    /// The function of the current engine, once it has been compiled.
    compiled: Option<Global<Value>>,
    source: Rc<Source>,
}

fn count_bytes(source: &Source) -> usize {
    source.text.len() + CACHE_ENTRY_OVERHEAD_BYTES
}

pub struct ClassicExecutor {
    ipc: &'static IpcChannel,
    limits: Limits,
    sources: LruCache<i64, CachedSource>,
    cached_bytes: usize,
    engine: Option<Engine>,
    /// Whether `engine` has the globals of classic scripts.
    is_engine_prepared: bool,
    /// The number of consecutive runs after which the engine was replaced.
    discard_count: u32,
}

impl ClassicExecutor {
    pub fn new(ipc: &'static IpcChannel, limits: Limits) -> ClassicExecutor {
        let engine = Some(Engine::new(ipc, limits));
        ClassicExecutor {
            ipc,
            limits,
            sources: LruCache::unbounded(),
            cached_bytes: 0,
            engine,
            is_engine_prepared: false,
            discard_count: 0,
        }
    }

    pub fn analyze(&mut self, source: &Source) -> Result<Analysis, String> {
        let analysis = self.get_engine().with_scope(|scope, _| compiler::analyze(scope, source));
        if !self.sources.contains(&source.id) {
            compiler::remove_position_map(self.get_engine().get_isolate(), source);
        }
        analysis
    }

    fn get_engine(&mut self) -> &mut Engine {
        self.engine.get_or_insert_with(|| Engine::new(self.ipc, self.limits))
    }

    /// Returns an engine in which no script has executed.
    pub fn into_unused_engine(mut self) -> Engine {
        if self.is_engine_prepared {
            self.discard_engine();
        }
        self.engine.take().unwrap_or_else(|| Engine::new(self.ipc, self.limits))
    }

    fn discard_engine(&mut self) {
        self.sources.iter_mut().for_each(|(_, cached)| cached.compiled = None);
        (self.engine, self.is_engine_prepared) = (None, false);
    }

    fn load_source(&mut self, source_id: i64) -> Rc<Source> {
        if let Some(cached) = self.sources.get(&source_id) {
            return cached.source.clone();
        }
        self.ipc.send_now(RunKey::default(), Event::Load);
        let Request::Source(source) = self.ipc.receive_blocking(|request| matches!(request, Request::Source(_))) else {
            unreachable!("the predicate accepts only a source")
        };
        self.cached_bytes += count_bytes(&source);
        while self.cached_bytes > MAX_CACHED_SOURCE_BYTES
            && let Some((_, evicted)) = self.sources.pop_lru()
        {
            self.cached_bytes -= count_bytes(&evicted.source);
            compiler::remove_position_map(self.get_engine().get_isolate(), &evicted.source);
        }
        let source = Rc::new(source);
        self.sources.put(source_id, CachedSource { compiled: None, source: source.clone() });
        source
    }

    /// Creates the engine and the globals of classic scripts, unless they exist.
    pub fn prepare_context(&mut self) {
        if !std::mem::replace(&mut self.is_engine_prepared, true) {
            let is_reusable = self.discard_count < 2 || self.discard_count.is_multiple_of(REUSE_RETRY_INTERVAL);
            self.get_engine().with_scope(|scope, hooks| {
                call_function(scope, &hooks.prepare_classic_context, &[v8::Boolean::new(scope, is_reusable).into()]);
            });
        }
    }

    /// Prepares the engine for the runs of `batch`. The error is the source's syntax error.
    fn prepare_engine(&mut self, batch: &Batch, source: &Source) -> Result<(), String> {
        self.prepare_context();
        let engine = self.engine.as_mut().expect("`prepare_context` creates the engine");
        let cached = self.sources.peek_mut(&batch.source_id).expect("`load_source` caches the source");
        let compiled = match &mut cached.compiled {
            Some(compiled) => compiled,
            uncompiled => uncompiled.insert(engine.with_scope(|scope, _| {
                let function = compiler::compile_script(scope, source).map_err(|error| error.format(&source.name))?;
                Ok::<_, String>(Global::new(scope, Local::<Value>::from(function)))
            })?),
        };
        engine.begin_batch(batch, &source.name, compiled);
        Ok(())
    }

    pub async fn execute_batch(&mut self, mut batch: Batch) {
        let mut next_run = self.ipc.begin_batch(std::mem::take(&mut batch.runs));
        let source = self.load_source(batch.source_id);
        let mut compile_result = self.prepare_engine(&batch, &source);
        while let Some(run) = next_run {
            let started_at = Instant::now();
            if self.engine.is_none() {
                compile_result = self.prepare_engine(&batch, &source);
            }
            let outcome = match &compile_result {
                Ok(()) => self.execute_run(run, &batch).await,
                Err(error) => Outcome::Failed { error: error.clone(), result: None },
            };
            let has_called = self.get_engine().state.has_called.take();
            let build_done_event = |outcome| Event::Done { outcome, micros: started_at.elapsed().as_micros() as u64 };
            next_run = self.ipc.take_next_run();
            if has_called || next_run.is_none() {
                self.ipc.send_now(RunKey::default(), build_done_event(outcome));
                self.restore_engine(true);
            } else {
                // The duration includes this step, because the daemon derives the size of batches from it.
                self.restore_engine(started_at.elapsed() > MIN_DURATION_FOR_GC_CHECK);
                self.ipc.send(RunKey::default(), build_done_event(outcome));
            }
        }
        self.ipc.flush();
    }

    /// Discards the engine, unless its context can be restored to the initial state.
    fn restore_engine(&mut self, checks_garbage: bool) {
        if !self.get_engine().call_hook(|hooks| &hooks.restore_context) {
            self.discard_count += 1;
            return self.discard_engine();
        }
        self.discard_count = 0;
        if checks_garbage {
            memory::release_garbage(self.get_engine().get_isolate());
        }
    }

    async fn execute_run(&mut self, run: Run, batch: &Batch) -> Outcome {
        let engine = self.get_engine();
        engine.start_run(run, batch.map_params.as_deref());
        engine.finish_single_run().await
    }
}
