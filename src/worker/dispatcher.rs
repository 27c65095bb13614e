//! Claims runs and starts a task for each batch. One claim executes at a time, for as many runs as the free worker
//! slots can start at once.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::event::DispatcherEvent;
use super::panics::propagate_panic;
use super::rescuer::InFlightClaims;
use super::running_batches::RunningBatches;
use super::slots::{WorkerSlot, count_worker_slots};
use crate::domain::attempt::Step;
use crate::domain::claim_planner::{ClaimPlanner, ClaimRequest, ClaimStatus, LaneClaimRequest};
use crate::domain::ids::{FencingToken, LaneId, Rank};
use crate::domain::notification::QueueCursor;
use crate::domain::time::Lease;
use crate::executor::{self, Batch, BatchExecutor, ReportSender, SlotDonation, StopSignal};
use crate::node::{Node, POLL_INTERVAL, ThrottledErrorLog};
use crate::postgres::Error;
use crate::postgres::pool::InternalPools;
use crate::postgres::pool::internal::InternalPool;
use crate::store::queue::{self, LaneClaim};

/// While this many runs are claimed and not yet recorded, only ticks are claimed.
const MAX_IN_FLIGHT_RUNS: usize = 10_000;
/// Completions that wait for a lock count against their own lane only. The limit exceeds one claim, so that locks on
/// single runs do not suspend the lane, and a lock on the lane itself does.
const MAX_LOCKED_COMPLETIONS_PER_LANE: usize = 2_500;
/// A lane that another transaction has locked is claimed again after this delay, which doubles up to the maximum.
const MIN_BUSY_DELAY: Duration = Duration::from_millis(5);
const MAX_BUSY_DELAY: Duration = Duration::from_millis(250);

/// The channels and shutdown signals that the dispatcher waits on.
pub(super) struct DispatcherInputs {
    pub cursor_receiver: mpsc::Receiver<QueueCursor>,
    pub event_receiver: mpsc::UnboundedReceiver<DispatcherEvent>,
    pub donation_receiver: mpsc::UnboundedReceiver<SlotDonation>,
    pub draining: CancellationToken,
    pub grace_expired: CancellationToken,
}

struct OccupiedSlot {
    kind: WorkerSlot,
    batch: Arc<Batch>,
}

pub(super) struct Dispatcher {
    node: Arc<Node>,
    db: InternalPool,
    batch_executor: Arc<BatchExecutor>,
    reports: ReportSender,
    running_batches: RunningBatches,
    pub in_flight_claims: InFlightClaims,
    worker_count: usize,
    event_sender: mpsc::UnboundedSender<DispatcherEvent>,
    planner: ClaimPlanner,
    /// The slot of each executing batch, by batch id.
    occupied_slots: HashMap<u64, OccupiedSlot>,
    locked_completion_count: usize,
    busy_delays: HashMap<LaneId, Duration>,
    last_batch_id: u64,
    /// False once the node is draining.
    is_claiming: bool,
    /// False once the grace period has expired. Until then, a draining node still claims the runs that scripts wait for.
    accepts_donations: bool,
    tasks: JoinSet<()>,
    error_log: ThrottledErrorLog,
}

impl Dispatcher {
    pub fn new(
        node: Arc<Node>,
        batch_executor: Arc<BatchExecutor>,
        reports: ReportSender,
        running_batches: RunningBatches,
        worker_count: usize,
        event_sender: mpsc::UnboundedSender<DispatcherEvent>,
    ) -> Dispatcher {
        Dispatcher {
            db: InternalPools::new(&node.server).build_dispatcher_pool(),
            node,
            batch_executor,
            reports,
            running_batches,
            in_flight_claims: InFlightClaims::default(),
            worker_count,
            event_sender,
            planner: ClaimPlanner::default(),
            occupied_slots: HashMap::new(),
            locked_completion_count: 0,
            busy_delays: HashMap::new(),
            last_batch_id: 0,
            is_claiming: true,
            accepts_donations: true,
            tasks: JoinSet::new(),
            error_log: ThrottledErrorLog::new("claim runs"),
        }
    }

    pub async fn run(mut self, mut inputs: DispatcherInputs) {
        // Forces a first claim, even if it finds no run, so that no run waits for the connection and its query plans.
        self.planner.add_cursor(QueueCursor { rank: Rank(0), lane: LaneId::ONE_OFF, from_id: 0 });
        while !self.is_drained() {
            self.handle_pending_inputs(&mut inputs);
            if !self.try_dispatch(&mut inputs).await && !self.is_drained() {
                self.wait_for_input(&mut inputs).await;
            }
        }
    }

    fn is_drained(&self) -> bool {
        !self.is_claiming && self.running_batches.lock().is_empty() && self.reports.count_pending_completions() == 0
    }

    fn handle_pending_inputs(&mut self, inputs: &mut DispatcherInputs) {
        while let Ok(cursor) = inputs.cursor_receiver.try_recv() {
            self.planner.add_cursor(cursor);
        }
        while let Ok(event) = inputs.event_receiver.try_recv() {
            self.handle_event(event);
        }
        std::iter::from_fn(|| self.tasks.try_join_next()).for_each(propagate_panic);
        self.is_claiming &= !inputs.draining.is_cancelled();
    }

    /// Handles one slot donation or executes one planned claim. Returns false if there was neither, or no lease.
    async fn try_dispatch(&mut self, inputs: &mut DispatcherInputs) -> bool {
        let Some(lease) = self.node.get_lease() else { return false };
        if let Ok(donation) = inputs.donation_receiver.try_recv() {
            self.handle_donation(&lease, donation).await;
        } else if self.is_claiming
            && let Some(request) = self.plan_claim()
        {
            self.claim_runs(&lease, &request, None).await;
        } else {
            return false;
        }
        true
    }

    /// Waits for one input and handles it. A new lease also ends the wait, since a queue poll follows it.
    async fn wait_for_input(&mut self, inputs: &mut DispatcherInputs) {
        let script_slots = self.batch_executor.get_script_slots().clone();
        tokio::select! {
            () = script_slots.wait_for_release(), if self.planner.awaits_script_slots() => {}
            Some(cursor) = inputs.cursor_receiver.recv() => self.planner.add_cursor(cursor),
            Some(event) = inputs.event_receiver.recv() => self.handle_event(event),
            Some(donation) = inputs.donation_receiver.recv() => {
                if let Some(lease) = self.node.get_lease() {
                    self.handle_donation(&lease, donation).await;
                }
            }
            Some(join_result @ Err(_)) = self.tasks.join_next() => propagate_panic(join_result),
            () = inputs.draining.cancelled(), if self.is_claiming => {}
            () = inputs.grace_expired.cancelled(), if self.accepts_donations => {
                self.accepts_donations = false;
                self.running_batches.lock().values().for_each(|batch| batch.send_stop_signal(StopSignal::Shutdown));
            }
        }
    }

    fn handle_event(&mut self, event: DispatcherEvent) {
        match event {
            DispatcherEvent::QueuePolled(cursors) => self.planner.record_poll(&cursors),
            DispatcherEvent::LanesUnblocked(lanes) => {
                lanes.into_iter().for_each(|lane| self.planner.unblock_lane(lane))
            }
            DispatcherEvent::LockedCompletionCounts(counts) => {
                self.locked_completion_count = counts.values().sum();
                let over_limit = counts.into_iter().filter(|(_, count)| *count >= MAX_LOCKED_COMPLETIONS_PER_LANE);
                self.planner.set_suspended_lanes(over_limit.map(|(lane, _)| lane).collect());
            }
            DispatcherEvent::SlotReleased { batch_id, timing } => {
                if let Some(slot) = self.occupied_slots.remove(&batch_id) {
                    let lane = slot.batch.claim.lane_id;
                    self.planner.record_timing(lane, timing.run_count, timing.elapsed);
                    self.planner.set_concurrent(lane, timing.is_concurrent);
                }
            }
            DispatcherEvent::BatchFinished { batch_id } => drop(self.running_batches.lock().remove(&batch_id)),
        }
    }

    fn count_slots(&self, kind: WorkerSlot) -> usize {
        self.occupied_slots.values().filter(|slot| slot.kind == kind).count()
    }

    /// Returns the free script slots, less those that claimed runs are about to take.
    fn count_free_script_slots(&self, is_tick: bool) -> usize {
        let batches = self.occupied_slots.values().map(|slot| &slot.batch);
        let module_batches = batches.filter(|batch| self.planner.is_concurrent(batch.claim.lane_id));
        let pending_count = module_batches.map(|batch| batch.count_pending_runs()).sum();
        self.batch_executor.get_script_slots().count_free_slots(is_tick).saturating_sub(pending_count)
    }

    fn plan_claim(&mut self) -> Option<ClaimRequest> {
        let tick_slots = self.count_slots(WorkerSlot::Tick);
        let used_slots = self.count_slots(WorkerSlot::Regular) + tick_slots;
        let unrecorded_runs = self.reports.count_pending_completions().saturating_sub(self.locked_completion_count);
        let in_flight_runs = unrecorded_runs + self.occupied_slots.values().map(|slot| slot.batch.len()).sum::<usize>();
        let free_slots =
            if in_flight_runs < MAX_IN_FLIGHT_RUNS { self.worker_count.saturating_sub(used_slots) } else { 0 };
        let free_with_reserve = count_worker_slots(self.worker_count).saturating_sub(used_slots);
        self.planner.set_free_script_slots(self.count_free_script_slots(false), self.count_free_script_slots(true));
        self.planner.plan_claim(free_slots, free_with_reserve.min(self.worker_count.saturating_sub(tick_slots)))
    }

    /// Claims one run at the cursor of `donation`, to execute in the slot of the script that waits for it.
    async fn handle_donation(&mut self, lease: &Arc<Lease>, donation: SlotDonation) {
        let used_slots = self.count_slots(WorkerSlot::Regular) + self.count_slots(WorkerSlot::Tick);
        if self.accepts_donations && (donation.has_worker_slot || used_slots < self.worker_count) {
            let QueueCursor { rank, lane, from_id } = donation.cursor;
            let lanes = vec![LaneClaimRequest { lane, from_id, worker_count: 1, batch_size: 1 }];
            self.claim_runs(lease, &ClaimRequest { rank, lanes }, Some(donation)).await;
        }
    }

    async fn claim_runs(&mut self, lease: &Arc<Lease>, request: &ClaimRequest, mut donation: Option<SlotDonation>) {
        let Some(claims) = self.execute_claim(lease, request).await else { return };
        for (claim, lane_request) in claims.into_iter().zip(&request.lanes) {
            if donation.is_none() {
                let cursor = QueueCursor { rank: request.rank, lane: lane_request.lane, from_id: claim.next_from_id };
                self.planner.record_claim(cursor, claim.status, claim.context.has_concurrency_limit);
            }
            self.update_busy_backoff(lane_request.lane, claim.status);
            if request.rank.is_tick() {
                self.record_tick_lateness(&claim);
            }
            let slot = if request.rank.is_tick() { WorkerSlot::Tick } else { WorkerSlot::Regular };
            self.start_batches(lease, claim, lane_request.worker_count, slot, &mut donation);
        }
    }

    /// Executes `request` under a new fencing token, and registers the claims as in flight. After an error, it logs
    /// the error, sleeps briefly and returns `None`.
    async fn execute_claim(&mut self, lease: &Lease, request: &ClaimRequest) -> Option<Vec<LaneClaim>> {
        let fence = FencingToken((getrandom::u64().expect("the system's random source is available") | 1) as i64);
        let mut in_flight_claims = self.in_flight_claims.clone().lock_owned().await;
        match queue::claim_runs(&self.db, lease.node_id, fence, request).await {
            Ok(claims) => {
                in_flight_claims.retain(|claim| claim.strong_count() > 0);
                in_flight_claims.extend(claims.iter().map(|claim| Arc::downgrade(&claim.context)));
                Some(claims)
            }
            Err(error) => {
                self.error_log.log_error(&error);
                if matches!(error, Error::ConnectionLost(_)) {
                    self.tasks.spawn(release_unacknowledged_claim(self.node.clone(), lease.node_id, fence));
                }
                sleep(POLL_INTERVAL / 10).await;
                None
            }
        }
    }

    /// If `status` is `Busy`, schedules a retry of `lane` with exponential backoff. Otherwise resets the backoff.
    fn update_busy_backoff(&mut self, lane: LaneId, status: ClaimStatus) {
        let previous_delay = self.busy_delays.remove(&lane);
        if status == ClaimStatus::Busy {
            let delay = previous_delay.map_or(MIN_BUSY_DELAY, |delay| (delay * 2).min(MAX_BUSY_DELAY));
            self.busy_delays.insert(lane, delay);
            let event_sender = self.event_sender.clone();
            self.tasks.spawn(async move {
                sleep(delay).await;
                let _ = event_sender.send(DispatcherEvent::LanesUnblocked(vec![lane]));
            });
        }
    }

    fn record_tick_lateness(&self, claim: &LaneClaim) {
        // A run that resumes from a checkpoint is claimed without its params.
        let new_runs =
            claim.runs.iter().filter(|run| run.attempt == 1 && run.step == Step::Start && run.params.is_some());
        self.node
            .metrics
            .record_tick_lateness(new_runs.map(|run| (claim.clock.now() - run.scheduled_at).as_seconds_f64()));
    }

    /// Splits the runs of `claim` among `worker_count` batches and starts them. The first batch consumes `donation`.
    fn start_batches(
        &mut self,
        lease: &Arc<Lease>,
        claim: LaneClaim,
        worker_count: usize,
        slot: WorkerSlot,
        donation: &mut Option<SlotDonation>,
    ) {
        let LaneClaim { context, is_batching_disabled, clock, mut runs, .. } = claim;
        let batch_size = match context.lane_id {
            // The runs of an ES module do not wait for each other, so few batches suffice.
            lane if self.planner.is_concurrent(lane) => self.planner.get_batch_size(lane),
            _ if is_batching_disabled => 1,
            _ => runs.len().div_ceil(worker_count),
        };
        while !runs.is_empty() {
            let remaining_runs = runs.split_off(batch_size.min(runs.len()));
            let batch_runs = std::mem::replace(&mut runs, remaining_runs);
            let (slot, depth, finished_sender) = match donation.take() {
                Some(donation) => (
                    if donation.has_worker_slot { WorkerSlot::Donated } else { slot },
                    donation.wait_depth,
                    Some(donation.completion_sender),
                ),
                None => (slot, 0, None),
            };
            self.spawn_batch(
                Batch::new(context.clone(), clock, lease.clone(), depth, batch_runs),
                slot,
                finished_sender,
            );
        }
    }

    fn spawn_batch(&mut self, batch: Batch, slot: WorkerSlot, finished_sender: Option<oneshot::Sender<()>>) {
        self.last_batch_id += 1;
        let (batch_id, batch) = (self.last_batch_id, Arc::new(batch));
        let (batch_executor, event_sender) = (self.batch_executor.clone(), self.event_sender.clone());
        self.occupied_slots.insert(batch_id, OccupiedSlot { kind: slot, batch: batch.clone() });
        self.running_batches.lock().insert(batch_id, batch.clone());
        self.tasks.spawn(async move {
            let mut execution = pin!(executor::execute_batch(&batch_executor, &batch));
            let (timing, is_finished) = tokio::select! {
                biased;
                timing = &mut execution => (batch.get_timing_at_release().unwrap_or(timing), true),
                timing = batch.wait_for_slot_release() => (timing, false),
            };
            let _ = event_sender.send(DispatcherEvent::SlotReleased { batch_id, timing });
            if !is_finished {
                execution.await;
            }
            let _ = event_sender.send(DispatcherEvent::BatchFinished { batch_id });
            let _ = finished_sender.map(|sender| sender.send(()));
        });
    }
}

/// Releases any runs that the claim with `fence` took before its connection broke. The release is repeated, because a
/// server that has not yet detected the broken connection may still commit the claim.
async fn release_unacknowledged_claim(node: Arc<Node>, node_id: i32, fence: FencingToken) {
    for delay_seconds in [0, 2, 15, 120] {
        sleep(Duration::from_secs(delay_seconds)).await;
        while queue::release_claim(&node.db, node_id, fence).await.is_err() {
            sleep(POLL_INTERVAL).await;
        }
    }
}
