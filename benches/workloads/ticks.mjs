/** @file Measures tick lateness: the time from a tick's due time to the job's INSERT, on the database's clock. */
import assert from "node:assert/strict";
import { median, percentile, slope } from "../harness/statistics.mjs";
import { noopTask, createRange } from "../harness/tasks.mjs";
import { sleep } from "../harness/polling.mjs";
import { PgCron } from "../systems/pg-cron.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded, submitRuns } from "../systems/system.mjs";

/** @import { Database } from "../harness/database.mjs" */

const MINUTE_MS = 60_000;
/** The time allowed for the system to store and load the jobs and become idle. */
const LEAD_TIME_MS = 5000;

/**
 * Schedules `jobNames` for the same due time and returns that time. pg_cron can align jobs only on a minute boundary.
 * @param {Pgjobd | PgCron} system
 * @param {string[]} jobNames
 */
async function scheduleSimultaneously(system, jobNames) {
  if (system instanceof Pgjobd) {
    await system.startNodeAndWait();
    const dueTime = Math.ceil(((await system.db.getClockMs()) + LEAD_TIME_MS) / 1000) * 1000;
    await system.scheduleTicks(jobNames, (dueTime % MINUTE_MS) / 1000);
    return dueTime;
  }
  const remainingMs = MINUTE_MS - ((await system.db.getClockMs()) % MINUTE_MS);
  if (remainingMs < LEAD_TIME_MS) await sleep(remainingMs + 1000);
  await system.scheduleTicks(jobNames, "* * * * *");
  return Math.ceil((await system.db.getClockMs()) / MINUTE_MS) * MINUTE_MS;
}

/**
 * Sleeps until after `lastDueTime` before polling for the effects, so that polling does not compete with the jobs.
 * @param {Database} db
 * @param {number} runCount
 * @param {number} lastDueTime
 */
async function waitForEffects(db, runCount, lastDueTime) {
  await sleep(lastDueTime + 500 - (await db.getClockMs()));
  await db.waitUntil(`(select count(*) from effect) >= ${runCount}`, 55);
  return db.listEffects();
}

/**
 * @param {PgCron} cron
 * @param {number} minuteTickCount
 * @param {number} secondTickCount
 * @returns {Promise<Record<string, number>>}
 */
async function measureSingleCronJob(cron, minuteTickCount, secondTickCount) {
  // pg_cron's schedules in seconds have no fixed due times, so lateness is measured with a per-minute schedule.
  const firstDueTime = await scheduleSimultaneously(cron, ["tick"]);
  const effects = await waitForEffects(cron.db, minuteTickCount, firstDueTime + (minuteTickCount - 1) * MINUTE_MS);
  const medianLatenessMs = median(effects.map(({ at }, index) => at - firstDueTime - index * MINUTE_MS));
  if (!cron.supportsSecondSchedules) return { late: medianLatenessMs };

  await cron.scheduleTicks(["tick"], "1 seconds");
  const allEffects = await waitForEffects(
    cron.db,
    minuteTickCount + secondTickCount,
    (await cron.db.getClockMs()) + secondTickCount * 1000,
  );
  return { late: medianLatenessMs, drift: Math.abs(slope(allEffects.slice(minuteTickCount).map(({ at }) => at)) - 1000) };
}

/** @type {import("../harness/plan.mjs").Workload<Pgjobd | PgCron>[]} */
const cronComparisonWorkloads = [
  {
    name: "tick-burst",
    title: "1,000 SQL jobs due in the same second",
    systems: [Pgjobd, PgCron],
    metrics: { last: { label: "until the last INSERT, ms", betterDirection: "lower", targetRatio: 15, stretchGoal: "30x" } },
    async measure({ openSystem, applyScale }) {
      await using system = await openSystem();
      const jobNames = createRange(applyScale(1000)).map((n) => `tick${n}`);
      const dueTime = await scheduleSimultaneously(system, jobNames);
      const effects = await waitForEffects(system.db, jobNames.length, dueTime);
      await system.db.assertEffects(jobNames.length);
      assert(effects[0].at >= dueTime, `the first effect at ${effects[0].at} precedes the due time ${dueTime}`);
      return { last: effects[jobNames.length - 1].at - dueTime };
    },
  },
  {
    name: "tick-lone",
    title: "a lone job's ticks: 30 a second apart, or 2 a minute apart for pg_cron",
    systems: [Pgjobd, PgCron],
    metrics: {
      late: { label: "median lateness, ms", betterDirection: "lower", targetRatio: 2, stretchGoal: "1 ms" },
      drift: { label: "drift of a 1-second job, ms a tick", targetMax: 0.1 },
    },
    async measure({ openSystem, applyScale }) {
      await using system = await openSystem();
      const secondTickCount = Math.max(5, applyScale(30));
      if (system instanceof PgCron) return await measureSingleCronJob(system, applyScale(2), secondTickCount);

      await system.startNodeAndWait();
      await system.scheduleTicks(["tick"], "*");
      await waitForEffects(
        system.db,
        secondTickCount,
        Math.floor((await system.db.getClockMs()) / 1000 + secondTickCount) * 1000,
      );
      const { ticks, missedCount } = await system.stopAndListTicks("tick");
      assert.equal(missedCount, 0, `expected no missed ticks, got ${missedCount}`);
      const latenessSamples = ticks.map((tick) => tick.latenessMs);
      return { late: median(latenessSamples), drift: Math.abs(slope(latenessSamples)) };
    },
  },
];

/** @type {import("../harness/plan.mjs").Workload<Pgjobd>} */
const backlogWorkload = {
  name: "tick-backlog",
  title: "a 1-second job while a million runs drain",
  systems: [Pgjobd],
  metrics: { p99: { label: "p99 lateness, ms", targetMax: 50 }, missed: { label: "ticks skipped", targetMax: 0 } },
  async measure({ openSystem, applyScale }) {
    await using pgjobd = await openSystem();
    const { db } = pgjobd;
    const runCount = applyScale(1_000_000);
    await pgjobd.defineJobs(["work"], noopTask, { enabled: false });
    await submitRuns(pgjobd, ["work"], noopTask, runCount);
    const lastRunId = await db.queryValue("select max(id) from pgjobd._queue");
    await db.analyzeAndCheckpoint();
    await pgjobd.startNodeAndWait();
    await pgjobd.scheduleTicks(["tick"], "*");
    await db.waitUntil("exists (select from effect)", 60);

    // Enable the job 50 ms before a tick, so that even a small backlog overlaps a tick.
    await sleep(1950 - ((await db.getClockMs()) % 1000));
    await db.queryRows("update pgjobd.job set enabled = true where name = 'work'");
    const startTime = await db.getClockMs();
    await db.waitUntil(pgjobd.buildDrainedCondition(1, lastRunId));
    const endTime = await db.getClockMs();
    // A starved or skipped tick is detectable only after a later tick has run.
    await db.waitUntil(`exists (select from effect where at > to_timestamp(${endTime / 1000}))`, 60);

    const { ticks, missedCount } = await pgjobd.stopAndListTicks("tick");
    await assertRunsSucceeded(pgjobd, "work", noopTask, runCount);
    const ticksDuringDrain = ticks.filter(({ dueTime }) => dueTime >= startTime && dueTime <= endTime);
    assert(ticksDuringDrain.length > 0, `no tick was due during the drain of ${runCount} runs: use a larger --scale`);
    return {
      p99: percentile(
        ticksDuringDrain.map((tick) => tick.latenessMs),
        0.99,
      ),
      missed: missedCount,
    };
  },
};

export default [...cronComparisonWorkloads, backlogWorkload];
