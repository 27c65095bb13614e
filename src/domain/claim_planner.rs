//! Tracks which lanes have ready runs, and plans the next claim. A group is the runs of one rank in one lane.
//!
//! The planner may list too many groups, which costs an empty claim, or too few, which the next poll corrects. Each
//! group has a cursor, so that claims do not scan the dead index entries that an old snapshot retains.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::time::Duration;

use lru::LruCache;

use super::ids::{LaneId, Rank};
use super::notification::QueueCursor;

/// The target duration of a batch. A longer one means fewer claims, but more runs that wait while shown as running.
const TARGET_BATCH_DURATION: Duration = Duration::from_millis(20);
const MAX_BATCH_RUNS: usize = 1_000;
const MAX_CLAIM_RUNS: usize = 2_000;
/// Half of the default script slots, so that one claim executes while the runs of the previous one do.
const MAX_CONCURRENT_CLAIM_RUNS: usize = 250;
/// How many ids the cursor of a lane with a concurrency limit lags, so that runs start in order even if a notification
/// arrives after the next claim.
const CURSOR_LAG_IDS: i64 = 256;
const LANE_CACHE_CAPACITY: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();

/// The runs to claim. They have one rank, and `lanes` is sorted by lane id.
#[derive(Debug, PartialEq, Eq)]
pub struct ClaimRequest {
    pub rank: Rank,
    pub lanes: Vec<LaneClaimRequest>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneClaimRequest {
    pub lane: LaneId,
    pub from_id: i64,
    pub worker_count: usize,
    /// The number of runs for each worker.
    pub batch_size: usize,
}

/// What a claim found in a lane; see `_claim_runs`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClaimStatus {
    /// The group may have more ready runs.
    More,
    Empty,
    /// The lane is at its concurrency limit.
    Full,
    /// Another transaction has locked the lane.
    Busy,
    Stopped,
}

/// The mean duration of a lane's recent runs, and the number of runs that the mean represents.
#[derive(Clone, Copy)]
struct MeanRunDuration {
    seconds: f64,
    weight: f64,
}

pub struct ClaimPlanner {
    /// The cursor of each group that may have ready runs.
    ready_groups: BTreeMap<(Rank, LaneId), i64>,
    /// The groups that wait for their lane's concurrency limit or lock.
    blocked_groups: HashMap<LaneId, Vec<QueueCursor>>,
    /// Lanes from which nothing is claimed, regardless of notifications.
    suspended_lanes: Vec<LaneId>,
    /// The id at which each group's last claim stopped. An absent group starts at 0, so that a notification cannot make
    /// a claim skip older runs.
    last_positions: LruCache<(Rank, LaneId), i64>,
    mean_durations: LruCache<LaneId, MeanRunDuration>,
    /// The lanes whose last batch had runs of an ES module, which need script slots.
    concurrent_lanes: LruCache<LaneId, ()>,
    /// The cursor of each group that waits for a script slot.
    slotless_groups: BTreeMap<(Rank, LaneId), i64>,
    /// The lane that last got a script slot.
    last_script_lane: LaneId,
    free_script_slots: usize,
    free_tick_script_slots: usize,
    /// The lane that was planned last, for round-robin among the lanes of one rank.
    last_lane: LaneId,
}

impl Default for ClaimPlanner {
    fn default() -> ClaimPlanner {
        ClaimPlanner {
            ready_groups: BTreeMap::new(),
            blocked_groups: HashMap::new(),
            suspended_lanes: Vec::new(),
            last_positions: LruCache::new(LANE_CACHE_CAPACITY),
            mean_durations: LruCache::new(LANE_CACHE_CAPACITY),
            concurrent_lanes: LruCache::sparse(LANE_CACHE_CAPACITY),
            slotless_groups: BTreeMap::new(),
            last_script_lane: LaneId::ONE_OFF,
            free_script_slots: 0,
            free_tick_script_slots: 0,
            last_lane: LaneId::ONE_OFF,
        }
    }
}

impl ClaimPlanner {
    pub fn add_cursor(&mut self, cursor: QueueCursor) {
        self.unblock_lane(cursor.lane);
        let key = (cursor.rank, cursor.lane);
        let ready_from_id =
            self.ready_groups.entry(key).or_insert_with(|| self.last_positions.get(&key).copied().unwrap_or(0));
        *ready_from_id = cursor.from_id.min(*ready_from_id);
    }

    pub fn unblock_lane(&mut self, lane: LaneId) {
        for cursor in self.blocked_groups.remove(&lane).unwrap_or_default() {
            self.add_cursor(cursor);
        }
    }

    /// Replaces the list of suspended lanes.
    pub fn set_suspended_lanes(&mut self, lanes: Vec<LaneId>) {
        std::mem::replace(&mut self.suspended_lanes, lanes).into_iter().for_each(|lane| self.unblock_lane(lane));
    }

    /// Records a poll. `cursors` has every group that has a ready run.
    pub fn record_poll(&mut self, cursors: &[QueueCursor]) {
        let lanes: Vec<LaneId> = self.blocked_groups.keys().copied().collect();
        lanes.into_iter().for_each(|lane| self.unblock_lane(lane));
        cursors.iter().for_each(|cursor| self.add_cursor(*cursor));
    }

    /// Records that `run_count` runs of `lane` took `total_duration`.
    pub fn record_timing(&mut self, lane: LaneId, run_count: usize, total_duration: Duration) {
        if run_count == 0 {
            return;
        }
        let mean = self.mean_durations.get_or_insert_mut(lane, || MeanRunDuration { seconds: 0.0, weight: 0.0 });
        // Earlier runs weigh at most three times as much as this batch, so that one slow run changes the mean quickly.
        let previous_weight = mean.weight.min(3.0 * run_count as f64);
        mean.weight = previous_weight + run_count as f64;
        mean.seconds = (mean.seconds * previous_weight + total_duration.as_secs_f64()) / mean.weight;
    }

    pub fn set_concurrent(&mut self, lane: LaneId, is_concurrent: bool) {
        // One-off sources are unrelated to each other.
        if is_concurrent && lane != LaneId::ONE_OFF {
            self.concurrent_lanes.put(lane, ());
        } else {
            self.concurrent_lanes.pop(&lane);
        }
    }

    pub fn is_concurrent(&self, lane: LaneId) -> bool {
        self.concurrent_lanes.contains(&lane)
    }

    /// Sets the script slots that the next plan may use, for other runs and for ticks.
    pub fn set_free_script_slots(&mut self, slot_count: usize, tick_slot_count: usize) {
        (self.free_script_slots, self.free_tick_script_slots) = (slot_count, tick_slot_count);
        let has_slot =
            |(rank, _): &(Rank, LaneId), _: &mut i64| slot_count > 0 || (rank.is_tick() && tick_slot_count > 0);
        for (key, from_id) in self.slotless_groups.extract_if(.., has_slot) {
            self.ready_groups.entry(key).and_modify(|ready_id| *ready_id = from_id.min(*ready_id)).or_insert(from_id);
        }
    }

    pub fn awaits_script_slots(&self) -> bool {
        !self.slotless_groups.is_empty()
    }

    /// Divides the free script slots among the lanes of `request` that need them. A lane that gets none is removed from
    /// `request`, and waits for `set_free_script_slots`.
    fn allot_script_slots(&mut self, request: &mut ClaimRequest) {
        let mut slot_count = if request.rank.is_tick() { self.free_tick_script_slots } else { self.free_script_slots };
        slot_count = slot_count.min(MAX_CONCURRENT_CLAIM_RUNS);
        // The lanes are sorted by id, so starting after the last lane that got a slot makes them take turns.
        let mut lane_requests: Vec<_> = request.lanes.iter_mut().filter(|it| self.is_concurrent(it.lane)).collect();
        let first_index = lane_requests.partition_point(|lane_request| lane_request.lane <= self.last_script_lane);
        lane_requests.rotate_left(first_index);
        for (remaining_count, lane_request) in (1..=lane_requests.len()).rev().zip(lane_requests) {
            let run_count =
                slot_count.div_ceil(remaining_count).min(lane_request.worker_count * lane_request.batch_size);
            slot_count -= run_count;
            lane_request.worker_count = lane_request.worker_count.min(run_count);
            if run_count > 0 {
                lane_request.batch_size = run_count / lane_request.worker_count;
                self.last_script_lane = lane_request.lane;
            } else {
                let (key, from_id) = ((request.rank, lane_request.lane), lane_request.from_id);
                self.ready_groups.remove(&key);
                self.slotless_groups.entry(key).and_modify(|id| *id = from_id.min(*id)).or_insert(from_id);
            }
        }
        request.lanes.retain(|lane_request| lane_request.worker_count > 0);
    }

    pub fn get_batch_size(&self, lane: LaneId) -> usize {
        // The durations of one-off sources are unrelated to each other.
        let mean = self.mean_durations.peek(&lane).filter(|_| lane != LaneId::ONE_OFF);
        mean.map_or(1, |mean| ((TARGET_BATCH_DURATION.as_secs_f64() / mean.seconds) as usize).clamp(1, MAX_BATCH_RUNS))
    }

    /// Distributes `free_slots` among the lanes of the best rank. Ticks may use `free_tick_slots` instead, and go first
    /// if `free_slots` is 0.
    pub fn plan_claim(&mut self, free_slots: usize, free_tick_slots: usize) -> Option<ClaimRequest> {
        loop {
            let mut request = self.distribute_slots(free_slots, free_tick_slots)?;
            // A blocked lane's other ranks are blocked too, or a worse rank would take the lane's next free slot.
            let mut is_unblocked = true;
            for &LaneClaimRequest { lane, from_id, .. } in &request.lanes {
                if self.suspended_lanes.contains(&lane) {
                    self.blocked_groups.entry(lane).or_default();
                }
                if let Some(cursors) = self.blocked_groups.get_mut(&lane) {
                    self.ready_groups.remove(&(request.rank, lane));
                    cursors.push(QueueCursor { rank: request.rank, lane, from_id });
                    is_unblocked = false;
                }
            }
            if is_unblocked {
                self.allot_script_slots(&mut request);
                if !request.lanes.is_empty() {
                    return Some(request);
                }
            }
        }
    }

    fn distribute_slots(&mut self, free_slots: usize, free_tick_slots: usize) -> Option<ClaimRequest> {
        let mut rank = self.ready_groups.first_key_value()?.0.0;
        while free_slots == 0 && !rank.is_tick() {
            rank = self.ready_groups.range((rank.next(), LaneId::MIN)..).next()?.0.0;
        }
        let worker_count = if rank.is_tick() { free_slots.max(free_tick_slots) } else { free_slots };
        let following_groups = self
            .ready_groups
            .range((rank, self.last_lane)..=(rank, LaneId::MAX))
            .filter(|((_, lane), _)| *lane != self.last_lane);
        let round_robin = following_groups
            .chain(self.ready_groups.range((rank, LaneId::MIN)..=(rank, self.last_lane)))
            .take(worker_count);
        let mut lanes: Vec<LaneClaimRequest> = round_robin
            .map(|(&(_, lane), &from_id)| LaneClaimRequest {
                lane,
                from_id,
                worker_count: 0,
                batch_size: self.get_batch_size(lane),
            })
            .collect();

        let mut run_count = 0;
        for index in (0..lanes.len()).cycle().take(worker_count) {
            if run_count >= MAX_CLAIM_RUNS {
                break;
            }
            lanes[index].worker_count += 1;
            run_count += lanes[index].batch_size;
        }
        lanes.retain(|lane_request| lane_request.worker_count > 0);
        self.last_lane = lanes.last()?.lane;
        lanes.sort_unstable_by_key(|lane_request| lane_request.lane);
        Some(ClaimRequest { rank, lanes })
    }

    /// Records a claim. `cursor.from_id` is the id after the last claimed run, or the requested id if no run was
    /// claimed.
    pub fn record_claim(&mut self, mut cursor: QueueCursor, status: ClaimStatus, preserve_order: bool) {
        let key = (cursor.rank, cursor.lane);
        let requested_from_id = self.ready_groups.remove(&key).unwrap_or(0);
        if preserve_order {
            cursor.from_id = requested_from_id.max(cursor.from_id - CURSOR_LAG_IDS);
        }
        self.last_positions.put(key, cursor.from_id);
        match status {
            ClaimStatus::More => drop(self.ready_groups.insert(key, cursor.from_id)),
            ClaimStatus::Full | ClaimStatus::Busy => self.blocked_groups.entry(cursor.lane).or_default().push(cursor),
            ClaimStatus::Empty | ClaimStatus::Stopped => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_cursor(rank: i64, lane: i64, from_id: i64) -> QueueCursor {
        QueueCursor { rank: Rank(rank), lane: LaneId(lane), from_id }
    }

    fn build_planner(groups: &[(i64, i64)]) -> ClaimPlanner {
        let mut planner = ClaimPlanner::default();
        groups.iter().for_each(|&(rank, lane)| planner.add_cursor(build_cursor(rank, lane, 5_000)));
        planner
    }

    fn list_lanes(request: Option<ClaimRequest>) -> Vec<i64> {
        request.map_or(Vec::new(), |request| request.lanes.iter().map(|lane_request| lane_request.lane.0).collect())
    }

    #[test]
    fn lanes_of_the_best_rank_are_planned_round_robin() {
        let mut planner = build_planner(&[(0, 1), (0, 2), (0, 3), (2, 4)]);
        assert_eq!([0; 3].map(|_| list_lanes(planner.plan_claim(2, 2))), [[1, 2], [1, 3], [2, 3]]);
    }

    #[test]
    fn only_ticks_use_reserved_slots() {
        assert_eq!(list_lanes(build_planner(&[(-2, 1), (-1, 2)]).plan_claim(0, 1)), [2]);
        assert_eq!(list_lanes(build_planner(&[(-2, 1), (0, 2)]).plan_claim(0, 1)), [0; 0]);
        assert_eq!(list_lanes(build_planner(&[(-1, 2)]).plan_claim(0, 0)), [0; 0]);
    }

    #[test]
    fn best_rank_of_full_lane_gets_its_next_free_slot() {
        let mut planner = build_planner(&[(-2, 1), (0, 1), (2, 2)]);
        planner.record_claim(build_cursor(-2, 1, 0), ClaimStatus::Full, true);
        assert_eq!(list_lanes(planner.plan_claim(2, 2)), [2]);
        planner.unblock_lane(LaneId(1));
        for rank in [-2, 0] {
            assert_eq!(planner.plan_claim(2, 2).unwrap().rank, Rank(rank));
            planner.record_claim(build_cursor(rank, 1, 0), ClaimStatus::Empty, true);
        }
    }

    #[test]
    fn suspended_lane_is_not_planned_until_it_is_resumed() {
        let mut planner = build_planner(&[(0, 1), (0, 2)]);
        planner.set_suspended_lanes(vec![LaneId(1)]);
        planner.add_cursor(build_cursor(0, 1, 0));
        assert_eq!(list_lanes(planner.plan_claim(2, 2)), [2]);
        planner.set_suspended_lanes(Vec::new());
        assert_eq!(list_lanes(planner.plan_claim(2, 2)), [1, 2]);
    }

    #[test]
    fn concurrent_lanes_take_turns_at_script_slots_and_block_no_other_lane() {
        let mut planner = build_planner(&[(0, 1), (0, 2), (2, 3)]);
        [1, 2].into_iter().for_each(|lane| planner.set_concurrent(LaneId(lane), true));
        let plan_with_slots = |slot_count| {
            planner.set_free_script_slots(slot_count, slot_count);
            list_lanes(planner.plan_claim(4, 4))
        };
        assert_eq!([0, 1, 1, 2].map(plan_with_slots), [vec![3], vec![1], vec![2], vec![1, 2]]);
    }

    #[test]
    fn batch_size_adapts_to_run_duration() {
        let mut planner = build_planner(&[(0, 1)]);
        let plan_batch_size = |planner: &mut ClaimPlanner| planner.plan_claim(1, 1).unwrap().lanes[0].batch_size;
        assert_eq!(plan_batch_size(&mut planner), 1);
        planner.record_timing(LaneId(1), 100, Duration::from_micros(100));
        assert_eq!(plan_batch_size(&mut planner), MAX_BATCH_RUNS);
        planner.record_timing(LaneId(1), 1, Duration::from_secs(1));
        assert_eq!(plan_batch_size(&mut planner), 1);
    }

    #[test]
    fn notification_lowers_cursor_and_never_raises_it() {
        let mut planner = build_planner(&[(0, 1)]);
        let plan_from_id = |planner: &mut ClaimPlanner| planner.plan_claim(1, 1).unwrap().lanes[0].from_id;
        assert_eq!(plan_from_id(&mut planner), 0);
        planner.record_claim(build_cursor(0, 1, 700), ClaimStatus::Stopped, false);
        planner.add_cursor(build_cursor(0, 1, 9_000));
        assert_eq!(plan_from_id(&mut planner), 700);
        planner.add_cursor(build_cursor(0, 1, 256));
        assert_eq!(plan_from_id(&mut planner), 256);
    }
}
