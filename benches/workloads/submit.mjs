/** @file Measures submit throughput with no worker running. Each call is a separate transaction. */
import assert from "node:assert/strict";
import { noopTask, createRange } from "../harness/tasks.mjs";
import { GraphileQueue } from "../systems/graphile.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";

/**
 * @param {string} name
 * @param {string} title
 * @param {{ clientCount: number, callCount: number, batchSize: number }} options
 * @returns {import("../harness/plan.mjs").Workload<Pgjobd | GraphileQueue>}
 */
const createSubmitWorkload = (name, title, { clientCount, callCount, batchSize }) => ({
  name,
  title,
  systems: [Pgjobd, GraphileQueue],
  metrics: { rate: { label: "runs/s", betterDirection: "higher", targetRatio: 1 } },
  async measure({ openSystem, applyScale }) {
    await using queue = await openSystem();
    await queue.defineJobs(["work"], noopTask);
    const connections = await Promise.all(createRange(clientCount).map(() => queue.db.connect()));
    const remainingCalls = createRange(applyScale(callCount)).values();

    const startTime = performance.now();
    await Promise.all(
      connections.map(async (client) => {
        for (const n of remainingCalls) {
          if (batchSize === 1) await queue.submit("work", { n }, client);
          else
            await queue.submitMany(
              "work",
              createRange(batchSize).map((n) => ({ n })),
            );
        }
      }),
    );
    const elapsedSeconds = (performance.now() - startTime) / 1000;

    const queuedCount = await queue.db.queryValue(queue.unfinishedCountSql);
    assert.equal(
      queuedCount,
      applyScale(callCount) * batchSize,
      `expected ${applyScale(callCount) * batchSize} queued runs, got ${queuedCount}`,
    );
    return { rate: queuedCount / elapsedSeconds };
  },
});

export default [
  createSubmitWorkload("submit-1", "10,000 submits from one client", { clientCount: 1, callCount: 10_000, batchSize: 1 }),
  createSubmitWorkload("submit-16", "30,000 submits from 16 clients", { clientCount: 16, callCount: 30_000, batchSize: 1 }),
  createSubmitWorkload("submit-many", "200 submits of 1,000 runs each", { clientCount: 1, callCount: 200, batchSize: 1000 }),
];
