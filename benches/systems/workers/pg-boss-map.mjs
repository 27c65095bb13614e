/**
 * @file Fan-out and fan-in on pg-boss: a root job inserts the children, waits for them and sums their stored outputs.
 * This approach is cheaper than pg-boss's `flow`, which adds a dependency row per child and needs all children in one
 * statement. Unlike a flow or a pgjobd map, this approach would insert duplicate children after a crash.
 */
import { setTimeout } from "node:timers/promises";
import { PgBoss } from "pg-boss";
import { createRange } from "../../harness/tasks.mjs";
import { executeTask } from "./task-executor.mjs";

const INSERT_BATCH_SIZE = 10_000;
const boss = await new PgBoss({ connectionString: process.env.DATABASE_URL, supervise: false, schedule: false }).start();

// `complete` stores one output for a whole batch; only `work` stores an output per job.
const startWorker = () =>
  boss.work("work", { batchSize: 2000, burstWhenBatchFull: true, perJobResults: true }, (batch) =>
    Promise.all(
      batch.map(async (job) => ({
        id: job.id,
        status: /** @type {const} */ ("completed"),
        output: { value: await executeTask(job.data) },
      })),
    ),
  );
const workerIds = [await startWorker(), await startWorker()];

/** @param {number} itemCount */
async function runMapReduce(itemCount) {
  for (let insertedCount = 0; insertedCount < itemCount; insertedCount += INSERT_BATCH_SIZE) {
    const children = createRange(Math.min(INSERT_BATCH_SIZE, itemCount - insertedCount), insertedCount + 1).map((n) => ({
      data: { n },
    }));
    await boss.insert("work", children);
    for (const workerId of workerIds) boss.notifyWorker(workerId);
  }
  await boss.drain("work");
  const { rows } = await boss.getDb().executeSql("select output from pgboss.job where name = 'work'");
  return { total: rows.reduce((total, row) => total + row.output.value, 0) };
}

for (;;) {
  const [rootJob] = await boss.fetch("root");
  if (rootJob) await boss.complete("root", rootJob.id, await runMapReduce(/** @type {any} */ (rootJob.data).items));
  else await setTimeout(10);
}
