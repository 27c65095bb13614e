/** @file The base class of all systems, and the `Queue` interface that queue systems expose to the workloads. */
import assert from "node:assert/strict";
import { sum } from "../harness/statistics.mjs";
import { createRange } from "../harness/tasks.mjs";

/** @import { Database } from "../harness/database.mjs" */
/** @import { ManagedProcess } from "../harness/process.mjs" */
/** @import { Params, Task } from "../harness/tasks.mjs" */

/**
 * @typedef {object} WorkerOptions
 * @property {number} [concurrency] The maximum number of concurrent runs, instead of the system's usual setting.
 * @property {string} [allowedHost] The host and port that runs send requests to.
 */

/**
 * @typedef {object} Queue
 * @property {Database} db
 * @property {(jobNames: string[], task: Task) => Promise<void>} defineJobs
 * @property {(jobName: string, params: Params[]) => Promise<void>} submitMany
 * @property {(options?: WorkerOptions) => ManagedProcess} start Starts a worker without waiting for it to be ready.
 * @property {string} drainedCondition A SQL condition that is true when no run is unfinished. The condition scans an
 *   index from the end that is processed last, so its cost does not depend on the number of dead rows.
 * @property {(jobPrefix: string) => Promise<{ runCount: number, resultSum: number }>} getRunTotals Returns the
 *   count and result sum of the succeeded runs of jobs whose name starts with `jobPrefix`. May stop the worker.
 */

/** The environment lacks a prerequisite of the system. The trial is skipped and does not count as a failure. */
export class SystemUnavailableError extends Error {}

export class System {
  /**
   * @param {Database} db
   * @param {string} binaryPath The path of the pgjobd executable.
   */
  constructor(db, binaryPath) {
    this.db = db;
    this.binaryPath = binaryPath;
  }

  [Symbol.asyncDispose]() {
    return this.db[Symbol.asyncDispose]();
  }
}

/**
 * Submits runs 1 to `runCount` of `task`, distributed evenly over `jobNames`.
 * @param {Queue} queue
 * @param {string[]} jobNames
 * @param {Task} task
 * @param {number} runCount
 */
export async function submitRuns(queue, jobNames, task, runCount) {
  const buildParams = task.buildParams ?? ((n) => ({ n }));
  const maxBatchSizeByBytes = Math.ceil(10e6 / JSON.stringify(buildParams(1)).length);
  const batchSize = Math.min(10_000, maxBatchSizeByBytes, Math.ceil(runCount / jobNames.length));
  for (let submittedCount = 0, batchIndex = 0; submittedCount < runCount; submittedCount += batchSize, batchIndex++) {
    await queue.submitMany(
      jobNames[batchIndex % jobNames.length],
      createRange(Math.min(batchSize, runCount - submittedCount), submittedCount + 1).map(buildParams),
    );
  }
}

/**
 * Throws unless runs 1 to `runCount` of `task` all succeeded with the expected results and effects.
 * @param {Queue} queue
 * @param {string} jobPrefix The common prefix of the job names.
 * @param {Task} task
 * @param {number} runCount
 */
export async function assertRunsSucceeded(queue, jobPrefix, task, runCount) {
  const expected = {
    runCount,
    resultSum: task.getExpectedResult ? sum(createRange(runCount).map(task.getExpectedResult)) : 0,
  };
  const actual = await queue.getRunTotals(jobPrefix);
  assert.deepEqual(
    actual,
    expected,
    `expected totals ${JSON.stringify(expected)} for "${jobPrefix}*", got ${JSON.stringify(actual)}`,
  );
  if (task.insertsEffect) await queue.db.assertEffects(runCount);
}

/**
 * Starts a worker on the preloaded queue. Returns runs per second from the worker's start until `drainedCondition` holds.
 * @param {Queue} queue
 * @param {number} runCount
 */
export async function measureDrainRate(queue, runCount, drainedCondition = queue.drainedCondition) {
  await queue.db.analyzeAndCheckpoint();
  const worker = queue.start();
  return (runCount * 1000) / ((await queue.db.waitUntil(drainedCondition)) - worker.startTime);
}
