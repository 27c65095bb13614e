/**
 * @file Measures worker idle time with short and long runs on two nodes. A worker can be idle while a run waits,
 * for example in another worker's batch.
 */
import assert from "node:assert/strict";
import { sum } from "../harness/statistics.mjs";
import { createRange } from "../harness/tasks.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded } from "../systems/system.mjs";

const SHORT_RUN_MS = 1;
const LONG_RUN_MS = 10_000;
const RUNS_PER_LONG_RUN = 40;

/** @type {import("../harness/tasks.mjs").Task} */
const sleepTask = {
  type: "sql",
  text: `insert into effect (n)
         select (pgjobd.params() ->> 'n')::integer from pg_sleep((pgjobd.params() ->> 'ms')::float8 / 1000)`,
  insertsEffect: true,
};

/** @param {number} n */
const getDurationMs = (n) => (n % RUNS_PER_LONG_RUN === 0 ? LONG_RUN_MS : SHORT_RUN_MS);

/**
 * @param {string} name
 * @param {string} title
 * @param {(ms: number) => string} getJobName
 * @returns {import("../harness/plan.mjs").Workload<Pgjobd>}
 */
const createMixWorkload = (name, title, getJobName) => ({
  name,
  title,
  systems: [Pgjobd],
  metrics: {
    // The target is above 0 because the time between two short runs counts as idle.
    idle: { label: "% of worker time idle while runs wait", targetMax: 5 },
    seconds: { label: "seconds for all (20 at best)" },
  },
  async measure({ openSystem }) {
    await using pgjobd = await openSystem();
    const { db } = pgjobd;
    await pgjobd.defineJobs([...new Set([SHORT_RUN_MS, LONG_RUN_MS].map(getJobName))], sleepTask);
    await pgjobd.startNodeAndWait();
    await pgjobd.startNodeAndWait();
    const workerCount = await db.queryValue("select sum(workers) from pgjobd.node");

    // There are 1.5 long runs per worker, so that some long runs must wait.
    const runCount = Math.ceil(1.5 * workerCount) * RUNS_PER_LONG_RUN;
    await db.queryRows("begin");
    for (const n of createRange(runCount)) await pgjobd.submit(getJobName(getDurationMs(n)), { n, ms: getDurationMs(n) });
    const startTime = await db.getClockMs();
    await db.queryRows("commit");
    await db.waitUntil(pgjobd.drainedCondition);
    await assertRunsSucceeded(pgjobd, "work", sleepTask, runCount);

    // Run intervals come from the effect rows, which record the actual execution time regardless of the run's own row.
    const runs = (await db.listEffects()).map(({ n, at }) => ({ runStart: at - getDurationMs(n), runEnd: at }));
    assert(
      runs.every((run) => run.runStart >= startTime),
      `a run's effect time minus its sleep duration precedes the submit time ${startTime}`,
    );
    const lastRunStart = Math.max(...runs.map((run) => run.runStart));
    const busyMs = sum(runs.map(({ runStart, runEnd }) => Math.min(runEnd, lastRunStart) - runStart));
    return {
      idle: 100 * (1 - busyMs / (workerCount * (lastRunStart - startTime))),
      seconds: (runs[runCount - 1].runEnd - startTime) / 1000,
    };
  },
});

export default [
  createMixWorkload("mix", "1 ms and 10 s runs of two jobs on two nodes", (ms) => `work${ms}`),
  createMixWorkload("mix-one-job", "1 ms and 10 s runs of the same job on two nodes", () => "work"),
];
