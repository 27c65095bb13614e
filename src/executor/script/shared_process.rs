//! A script process that executes the interleaved runs of one ES module.
//!
//! A task owns the process and routes its events to the runs. It kills the process when a run's code blocks the other
//! runs for `MAX_STALL`, or keeps executing after the run was aborted.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc, oneshot};

use super::channel::RunChannel;
use super::process::{Process, ProcessExited};
use crate::script_runtime::protocol::{self, Event, Message, Request, RunKey};

/// The CPU time for which one run may block the event loop while other runs are in its process.
const MAX_STALL: Duration = Duration::from_secs(3);

struct Route {
    event_sender: mpsc::UnboundedSender<Event>,
    is_aborted: bool,
}

struct StartingBatch {
    /// The keys of the runs that have not been returned.
    run_keys: Vec<RunKey>,
    /// Receives the number of started runs, and the time that starting them took.
    started_sender: oneshot::Sender<(usize, Duration)>,
}

struct ProcessState {
    /// The runs that have been sent to the process, and whose end it has not reported.
    routes: HashMap<RunKey, Route>,
    last_run_key: u32,
    starting_batch: Option<StartingBatch>,
    /// Whether a batch has exclusive use of the process for loading the module or starting its runs.
    is_reserved: bool,
    is_loaded: bool,
    is_stalled: bool,
    exit: Option<ProcessExited>,
    idle_since: Instant,
}

pub(super) struct SharedProcess {
    state: Arc<Mutex<ProcessState>>,
    /// Dropping the last sender ends the task, which kills the process.
    request_sender: mpsc::UnboundedSender<Request>,
    /// Notified when the process may have become available, or has exited.
    availability_changed: Arc<Notify>,
}

fn lock_state(state: &Mutex<ProcessState>) -> MutexGuard<'_, ProcessState> {
    state.lock().expect("no panic under this lock")
}

/// What the pool needs to know to choose a process.
pub(super) struct ProcessStatus {
    pub run_count: usize,
    pub is_loading: bool,
    pub is_available: bool,
    pub has_exited: bool,
    /// `None` while the process has a run or is reserved.
    pub idle_since: Option<Instant>,
}

impl SharedProcess {
    /// Returns a reserved placeholder, and the receiver that `attach` needs.
    pub fn new(availability_changed: Arc<Notify>) -> (SharedProcess, mpsc::UnboundedReceiver<Request>) {
        let (request_sender, request_receiver) = mpsc::unbounded_channel();
        let state = ProcessState {
            routes: HashMap::new(),
            last_run_key: 0,
            starting_batch: None,
            is_reserved: true,
            is_loaded: false,
            is_stalled: false,
            exit: None,
            idle_since: Instant::now(),
        };
        (SharedProcess { state: Arc::new(Mutex::new(state)), request_sender, availability_changed }, request_receiver)
    }

    /// Takes over `process`, which has loaded the module.
    pub fn attach(&self, process: Process, request_receiver: mpsc::UnboundedReceiver<Request>) {
        lock_state(&self.state).is_loaded = true;
        tokio::spawn(route_events(process, request_receiver, self.state.clone(), self.availability_changed.clone()));
    }

    pub fn get_status(&self) -> ProcessStatus {
        let state = lock_state(&self.state);
        let is_busy = state.is_reserved || state.starting_batch.is_some();
        ProcessStatus {
            run_count: state.routes.len(),
            is_loading: !state.is_loaded,
            is_available: !is_busy && !state.is_stalled,
            has_exited: state.exit.is_some() || (!state.is_loaded && !state.is_reserved),
            idle_since: (!is_busy && state.routes.is_empty()).then_some(state.idle_since),
        }
    }

    pub fn set_reserved(&self, is_reserved: bool) {
        lock_state(&self.state).is_reserved = is_reserved;
        if !is_reserved {
            self.availability_changed.notify_waiters();
        }
    }

    /// Sends `batch`, and returns a channel for each of its runs. The receiver gets the number of started runs and the
    /// time that starting them took, and is closed if the process exits first.
    pub fn start_batch(
        self: &Arc<Self>,
        mut batch: protocol::Batch,
    ) -> (Vec<SharedRunChannel>, oneshot::Receiver<(usize, Duration)>) {
        let mut state = lock_state(&self.state);
        let mut channels = Vec::with_capacity(batch.runs.len());
        for run in &mut batch.runs {
            state.last_run_key = state.last_run_key.checked_add(1).unwrap_or(1);
            run.key = RunKey(state.last_run_key);
            let (event_sender, event_receiver) = mpsc::unbounded_channel();
            if state.exit.is_none() {
                state.routes.insert(run.key, Route { event_sender, is_aborted: false });
            }
            channels.push(SharedRunChannel { process: self.clone(), run_key: run.key, event_receiver });
        }
        let (started_sender, started_receiver) = oneshot::channel();
        let run_keys = batch.runs.iter().map(|run| run.key).collect();
        state.starting_batch = state.exit.is_none().then_some(StartingBatch { run_keys, started_sender });
        let _ = self.request_sender.send(Request::Batch(batch));
        (channels, started_receiver)
    }
}

async fn route_events(
    mut process: Process,
    mut request_receiver: mpsc::UnboundedReceiver<Request>,
    state: Arc<Mutex<ProcessState>>,
    availability_changed: Arc<Notify>,
) {
    let exit = loop {
        tokio::select! {
            biased;
            request = request_receiver.recv() => match request {
                Some(request) => process.queue(&request),
                None => return,
            },
            message = process.read_message() => {
                match message.and_then(|message| route_message(&mut lock_state(&state), message)) {
                    Ok(true) => availability_changed.notify_waiters(),
                    Ok(false) => {}
                    Err(exit) => break exit,
                }
            }
        }
    };
    let mut state = lock_state(&state);
    state.exit = Some(ProcessExited { run_count: state.routes.len(), ..exit });
    state.routes.clear();
    state.starting_batch = None;
    availability_changed.notify_waiters();
}

/// Returns whether the process may have become available. An error means that the process must be killed.
fn route_message(state: &mut ProcessState, Message { run_key, event }: Message) -> Result<bool, ProcessExited> {
    match event {
        Event::Stalled { cpu_millis } => {
            state.is_stalled = true;
            let is_blocking_others = state.routes.len() > 1 && Duration::from_millis(cpu_millis) >= MAX_STALL;
            if is_blocking_others || state.routes.values().all(|route| route.is_aborted) {
                return Err(ProcessExited::from_crash("a run blocked the event loop".into()));
            }
        }
        Event::Returned(run_count) => {
            let Some(StartingBatch { run_keys, .. }) = &mut state.starting_batch else { return Ok(false) };
            for run_key in run_keys.split_off(run_keys.len().saturating_sub(run_count)) {
                state.routes.remove(&run_key).inspect(|route| drop(route.event_sender.send(Event::Returned(1))));
            }
        }
        Event::BatchStarted { micros } => {
            if let Some(StartingBatch { run_keys, started_sender }) = state.starting_batch.take() {
                let _ = started_sender.send((run_keys.len(), Duration::from_micros(micros)));
            }
            (state.is_stalled, state.idle_since) = (false, Instant::now());
            return Ok(true);
        }
        Event::Done { .. } => {
            state.routes.remove(&run_key).inspect(|route| drop(route.event_sender.send(event)));
            if state.routes.is_empty() {
                state.idle_since = Instant::now();
            }
            return Ok(std::mem::take(&mut state.is_stalled) || state.routes.is_empty());
        }
        event => {
            // A stalled run can still log.
            state.is_stalled &= !matches!(event, Event::Call(..));
            state.routes.get(&run_key).inspect(|route| drop(route.event_sender.send(event)));
        }
    }
    Ok(false)
}

/// One run in a `SharedProcess`. Dropping the channel aborts the run if it has not ended.
pub(super) struct SharedRunChannel {
    process: Arc<SharedProcess>,
    run_key: RunKey,
    event_receiver: mpsc::UnboundedReceiver<Event>,
}

impl SharedRunChannel {
    fn send_abort(&self) {
        if let Some(route) = lock_state(&self.process.state).routes.get_mut(&self.run_key)
            && !std::mem::replace(&mut route.is_aborted, true)
        {
            let _ = self.process.request_sender.send(Request::Abort(self.run_key));
        }
    }

    /// Aborts the run, and waits until its code has stopped. The error means that the process exited instead.
    pub async fn abort(&mut self) -> Result<(), ProcessExited> {
        self.send_abort();
        while let Some(event) = self.event_receiver.recv().await {
            if matches!(event, Event::Done { .. } | Event::Returned(_)) {
                return Ok(());
            }
        }
        lock_state(&self.process.state).exit.clone().map_or(Ok(()), Err)
    }
}

impl Drop for SharedRunChannel {
    fn drop(&mut self) {
        self.send_abort();
    }
}

impl RunChannel for SharedRunChannel {
    async fn read_event(&mut self) -> Result<Event, ProcessExited> {
        match self.event_receiver.recv().await {
            Some(Event::Returned(_)) => Ok(Event::Done { outcome: protocol::Outcome::NotStarted, micros: 0 }),
            Some(event) => Ok(event),
            None => {
                let exit = lock_state(&self.process.state).exit.clone();
                // Without an exit, the run's last event has been read, and the caller is finishing a call.
                Err(match exit {
                    Some(exit) => exit,
                    None => std::future::pending().await,
                })
            }
        }
    }

    fn queue_request(&mut self, request: Request) {
        let _ = self.process.request_sender.send(request);
    }
}
