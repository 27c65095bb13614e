/** @file The pg-boss process with its fastest settings: two loops of `fetch` and `complete`, with maintenance disabled. */
import { setTimeout } from "node:timers/promises";
import pg from "pg";
import { PgBoss } from "pg-boss";
import { concurrency, executeTask } from "./task-executor.mjs";

const connectionString = process.env.DATABASE_URL;
const boss = await new PgBoss({ connectionString, supervise: false, schedule: false }).start();
const pool = new pg.Pool({ connectionString, max: 24 });

/** @type {import("../../harness/tasks.mjs").Query} */
const executeQuery = (text, values) => pool.query({ name: text, text, values });

async function runFetchLoop() {
  for (;;) {
    const batch = await boss.fetch("work", { batchSize: 2000 });
    if (batch.length === 0) {
      await setTimeout(100);
      continue;
    }
    // Concurrency is limited here because the pool's wait queue is slow with thousands of pending requests.
    const remainingJobs = batch.values();
    const processRemainingJobs = async () => {
      for (const job of remainingJobs) await executeTask(job.data, executeQuery);
    };
    await Promise.all(Array.from({ length: concurrency / 2 }, processRemainingJobs));
    await boss.complete(
      "work",
      batch.map((job) => job.id),
    );
  }
}

await Promise.all([runFetchLoop(), runFetchLoop()]);
