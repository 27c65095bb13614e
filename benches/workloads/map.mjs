/** @file Measures map/reduce over trivial items, from the submit to the reduced result, on an already running worker. */
import assert from "node:assert/strict";
import { noopTask } from "../harness/tasks.mjs";
import { sleep } from "../harness/polling.mjs";
import { PgBossQueue } from "../systems/pg-boss.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { measureDrain, NOOP_RUN_COUNT } from "./drain.mjs";

/** @import { Trial, Workload } from "../harness/plan.mjs" */

/** @type {import("../harness/tasks.mjs").Task} */
const sumOfDoublesTask = {
  type: "script",
  text: `function* upTo(last) { for (let n = 1; n <= last; n++) yield { n }; }
         function run({ n }) { return job.map(upTo(n)); }
         function map({ n }) { return 2 * n; }
         function reduce(results) { let total = 0; for (const n of results) total += n; return { total }; }`,
  handler: ({ n }) => 2 * n,
};

/**
 * @param {Pgjobd | PgBossQueue} system
 * @param {number} itemCount
 */
async function submitMap(system, itemCount) {
  if (system instanceof PgBossQueue) return system.submitMap(itemCount);
  const id = await system.db.queryValue("select pgjobd.submit('work', $1)", [{ n: itemCount }]);
  return {
    finishedCondition: system.buildDrainedCondition(id, id),
    resultSql: `select result -> 'total' from pgjobd.run where id = ${id}`,
  };
}

/**
 * @param {Trial<Pgjobd | PgBossQueue>} trial
 * @param {number} unscaledItemCount The item count at scale 1.
 */
async function measureMapReduce({ openSystem, applyScale }, unscaledItemCount) {
  await using system = await openSystem();
  const itemCount = applyScale(unscaledItemCount);
  await system.defineJobs(["work"], sumOfDoublesTask);
  const worker = system instanceof PgBossQueue ? system.startMapWorker() : await system.startNodeAndWait();
  await sleep(2000);

  const startTime = performance.now();
  const { finishedCondition, resultSql } = await submitMap(system, itemCount);
  const { result: endTime, peakMb } = await worker.sampleMemoryDuring(system.db.waitUntil(finishedCondition, 1800), 250);

  const expectedSum = itemCount * (itemCount + 1);
  const { runCount, resultSum: mappedSum } = await system.getRunTotals("work");
  // pgjobd counts the parent among the job's runs.
  const actual = {
    childCount: system instanceof PgBossQueue ? runCount : runCount - 1,
    mappedSum,
    reducedSum: await system.db.queryValue(resultSql),
  };
  assert.deepEqual(
    actual,
    { childCount: itemCount, mappedSum: expectedSum, reducedSum: expectedSum },
    `expected ${itemCount} children with sum ${expectedSum}, got ${JSON.stringify(actual)}`,
  );
  return { rate: (itemCount * 1000) / (endTime - startTime), peak: peakMb };
}

/** @type {Workload<Pgjobd | PgBossQueue>[]} */
export default [
  {
    name: "map",
    title: "map/reduce over 100,000 items",
    systems: [Pgjobd, PgBossQueue],
    metrics: {
      rate: { label: "items/s", betterDirection: "higher", targetRatio: 2 },
      share: { label: "% of its own no-op drain rate", targetMin: 50 },
      peak: { label: "peak PSS, MB", betterDirection: "lower" },
    },
    async measure(trial) {
      const { rate: itemsPerSecond, peak: peakMb } = await measureMapReduce(trial, 100_000);
      return {
        rate: itemsPerSecond,
        peak: peakMb,
        share: (100 * itemsPerSecond) / (await measureDrain(trial, noopTask, NOOP_RUN_COUNT)).rate,
      };
    },
  },
  {
    name: "map-million",
    title: "map/reduce over a million items",
    systems: [Pgjobd, PgBossQueue],
    metrics: {
      rate: { label: "items/s", betterDirection: "higher" },
      peak: { label: "peak PSS, MB", betterDirection: "lower" },
      longer: { label: "times as long as 100,000", targetMax: 12 },
      larger: { label: "times the memory of 100,000", targetMax: 1.1 },
    },
    async measure(trial) {
      const smallResult = await measureMapReduce(trial, 100_000);
      const largeResult = await measureMapReduce(trial, 1_000_000);
      return {
        ...largeResult,
        longer: (10 * smallResult.rate) / largeResult.rate,
        larger: largeResult.peak / smallResult.peak,
      };
    },
  },
];
