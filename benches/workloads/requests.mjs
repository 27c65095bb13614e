/** @file Measures runs that each send one HTTP request to a loopback endpoint. All systems have the same concurrency. */
import assert from "node:assert/strict";
import { startEndpoint } from "../harness/endpoint.mjs";
import { GraphileQueue } from "../systems/graphile.mjs";
import { PgBossQueue } from "../systems/pg-boss.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded, submitRuns } from "../systems/system.mjs";

/** @import { Trial, Workload } from "../harness/plan.mjs" */
/** @import { Params, Task } from "../harness/tasks.mjs" */
/** @import { Queue } from "./drain.mjs" */

/** The default of --script-concurrency. */
const CONCURRENCY = 500;

/**
 * All systems execute this function's source code.
 * @param {Params} params
 */
async function run({ n, url }) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify({ n }) });
  if (!response.ok) throw new Error(`expected status 200, got ${response.status}`);
  return JSON.parse(await response.text()).twice;
}

/**
 * @param {Trial<Queue>} trial
 * @param {{ delayMs: number, unscaledRunCount: number, samplesMemory?: boolean }} options Sampling uses processor time,
 *   so it suits only a workload whose rate is limited by the delay.
 */
async function measureRequests({ openSystem, applyScale }, { delayMs, unscaledRunCount, samplesMemory }) {
  await using stack = new AsyncDisposableStack();
  const endpoint = await startEndpoint(stack, delayMs);
  const queue = stack.use(await openSystem());
  const runCount = applyScale(unscaledRunCount);
  /** @type {Task} */
  const task = {
    type: "script",
    text: `export ${run}`,
    handler: run,
    buildParams: (n) => ({ n, url: `http://${endpoint.address}/` }),
    getExpectedResult: (n) => 2 * n,
  };
  await queue.defineJobs(["work"], task);
  await submitRuns(queue, ["work"], task, runCount);
  await queue.db.analyzeAndCheckpoint();

  const worker = queue.start({ concurrency: CONCURRENCY, allowedHost: endpoint.address });
  const drain = queue.db.waitUntil(queue.drainedCondition);
  const memory = samplesMemory && { peak: (await worker.sampleMemoryDuring(drain, 500)).peakMb };
  const rate = (runCount * 1000) / ((await drain) - worker.startTime);

  await assertRunsSucceeded(queue, "work", task, runCount);
  const { requestCount, peakConcurrency } = await endpoint.stopAndGetTotals();
  assert.equal(requestCount, runCount, `expected ${runCount} requests, got ${requestCount}`);
  assert.ok(peakConcurrency <= CONCURRENCY, `expected at most ${CONCURRENCY} concurrent requests, got ${peakConcurrency}`);
  return { rate, concurrency: peakConcurrency, ...memory };
}

const systems = [Pgjobd, GraphileQueue, PgBossQueue];
const rateMetric = /** @type {const} */ ({ label: "requests/s", betterDirection: "higher" });
const concurrencyMetric = { label: "peak concurrent requests" };

/** @type {Workload<Queue>[]} */
export default [
  {
    name: "requests-slow",
    title: `30,000 requests to an endpoint that takes 200 ms, ${CONCURRENCY} at a time`,
    systems,
    metrics: {
      rate: { ...rateMetric, targetMin: 1500, stretchGoal: "2,500" },
      peak: { label: "peak PSS, MB", betterDirection: "lower", targetMax: 200 },
      concurrency: concurrencyMetric,
    },
    measure: (trial) => measureRequests(trial, { delayMs: 200, unscaledRunCount: 30_000, samplesMemory: true }),
  },
  {
    name: "requests-quick",
    title: `50,000 requests to an endpoint that takes 5 ms, ${CONCURRENCY} at a time`,
    systems,
    metrics: { rate: { ...rateMetric, targetRatio: 2, stretchGoal: "3x" }, concurrency: concurrencyMetric },
    measure: (trial) => measureRequests(trial, { delayMs: 5, unscaledRunCount: 50_000 }),
  },
];
