/** @file Measures throughput on a preloaded queue, from the worker's start until no run is unfinished. */
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import {
  LOG_LINE_COUNT,
  createRange,
  moduleNoopTask,
  moduleQueryTask,
  noopTask,
  scriptLogTask,
  scriptQueryTask,
  sqlInsertTask,
} from "../harness/tasks.mjs";
import { GraphileQueue } from "../systems/graphile.mjs";
import { PgBossQueue } from "../systems/pg-boss.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded, measureDrainRate, submitRuns } from "../systems/system.mjs";

/** @import { Trial, Workload } from "../harness/plan.mjs" */
/** @import { Task } from "../harness/tasks.mjs" */
/** @typedef {import("../systems/system.mjs").Queue & AsyncDisposable} Queue */

export const NOOP_RUN_COUNT = 200_000;

/**
 * @param {Trial<Queue>} trial
 * @param {Task} task
 * @param {number} unscaledRunCount The run count at scale 1.
 */
export async function measureDrain({ openSystem, applyScale }, task, unscaledRunCount, jobCount = 1) {
  await using queue = await openSystem();
  const runCount = applyScale(unscaledRunCount);
  const jobNames = createRange(jobCount).map((n) => `work${n}`);
  await queue.defineJobs(jobNames, task);
  await submitRuns(queue, jobNames, task, runCount);
  const runsPerSecond = await measureDrainRate(queue, runCount);
  await assertRunsSucceeded(queue, "work", task, runCount);
  if (task === scriptLogTask) {
    const logLineCount = await queue.db.queryValue("select count(*) from pgjobd.run_log");
    assert.equal(
      logLineCount,
      runCount * LOG_LINE_COUNT,
      `expected ${runCount * LOG_LINE_COUNT} log lines from ${runCount} runs, got ${logLineCount}`,
    );
  }
  return { rate: runsPerSecond };
}

/** @type {Task} */
const largeParamsTask = {
  type: "script",
  text: "function run({ n, filler }) { return n + filler.length; }",
  handler: ({ n, filler }) => n + filler.length,
  // The filler is random so that compression cannot reduce its size.
  buildParams: (n) => ({ n, filler: randomBytes(75_000).toString("base64") }),
  getExpectedResult: (n) => n + 100_000,
};

/** @type {Task} */
const doubleTask = {
  type: "script",
  text: "function run({ n }) { return 2 * n; }",
  handler: ({ n }) => 2 * n,
  getExpectedResult: (n) => 2 * n,
};

const systems = [Pgjobd, GraphileQueue, PgBossQueue];
const rateMetric = /** @type {const} */ ({ label: "runs/s", betterDirection: "higher" });

/** @type {Workload<Queue>[]} */
export default [
  {
    name: "drain-noop",
    title: "200,000 no-op script runs",
    systems,
    metrics: { rate: { ...rateMetric, targetRatio: 2, stretchGoal: "3x" } },
    measure: (trial) => measureDrain(trial, noopTask, NOOP_RUN_COUNT),
  },
  {
    name: "drain-noop-module",
    title: "200,000 no-op runs of an ES module",
    systems,
    metrics: { rate: { ...rateMetric, targetRatio: 2, stretchGoal: "3x" } },
    measure: (trial) => measureDrain(trial, moduleNoopTask, NOOP_RUN_COUNT),
  },
  {
    name: "drain-sql",
    title: "50,000 SQL runs of one INSERT",
    systems,
    metrics: { rate: { ...rateMetric, targetRatio: 1.2, stretchGoal: "2x" } },
    measure: (trial) => measureDrain(trial, sqlInsertTask, 50_000),
  },
  {
    name: "drain-query",
    title: "50,000 scripts that query",
    systems,
    metrics: { rate: rateMetric },
    measure: (trial) => measureDrain(trial, scriptQueryTask, 50_000),
  },
  {
    name: "drain-query-module",
    title: "50,000 runs of an ES module that queries",
    systems,
    metrics: { rate: { ...rateMetric, targetRatio: 2, stretchGoal: "3x" } },
    measure: (trial) => measureDrain(trial, moduleQueryTask, 50_000),
  },
  {
    name: "drain-log",
    title: `50,000 scripts that log ${LOG_LINE_COUNT} lines, which the peers do not store`,
    systems: [Pgjobd],
    metrics: { rate: rateMetric },
    measure: (trial) => measureDrain(trial, scriptLogTask, 50_000),
  },
  {
    name: "drain-params",
    title: "4,000 scripts with 100 kB of params",
    systems,
    metrics: { rate: rateMetric },
    measure: (trial) => measureDrain(trial, largeParamsTask, 4000),
  },
  {
    name: "drain-jobs",
    title: "200,000 runs over 1,000 script jobs",
    systems,
    metrics: { rate: rateMetric },
    measure: (trial) => measureDrain(trial, doubleTask, 200_000, 1000),
  },
  {
    // This workload is separate from drain-noop because memory sampling slows the drain.
    name: "memory",
    title: "all of a system's processes during the no-op drain",
    systems: [Pgjobd, GraphileQueue],
    metrics: { peak: { label: "peak PSS, MB", betterDirection: "lower", targetRatio: 2 } },
    async measure({ openSystem, applyScale }) {
      await using queue = await openSystem();
      const runCount = applyScale(NOOP_RUN_COUNT);
      await queue.defineJobs(["work"], noopTask);
      await submitRuns(queue, ["work"], noopTask, runCount);
      await queue.db.analyzeAndCheckpoint();
      const { peakMb } = await queue.start().sampleMemoryDuring(queue.db.waitUntil(queue.drainedCondition), 100);
      await assertRunsSucceeded(queue, "work", noopTask, runCount);
      return { peak: peakMb };
    },
  },
];
