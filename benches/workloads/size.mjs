/** @file Measures performance with large tables: many jobs, and a long run history. */
import assert from "node:assert/strict";
import { fillHistory } from "../harness/history.mjs";
import { median } from "../harness/statistics.mjs";
import { createRange, sqlInsertTask } from "../harness/tasks.mjs";
import { sleep } from "../harness/polling.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded } from "../systems/system.mjs";

/** @import { Database } from "../harness/database.mjs" */

const HISTORY_JOB_COUNT = 1000;

/**
 * Returns the median duration of 21 queries in ms, including planning and the round trip.
 * @param {Database} db
 * @param {number} expectedRowCount The number of rows that each query must return.
 * @param {(fraction: number) => string} buildQuery Builds the SQL for a relative position in the data, from 0 to 1.
 */
async function timeQuery(db, expectedRowCount, buildQuery) {
  const durationsMs = [];
  for (const iteration of createRange(21)) {
    const sql = buildQuery(iteration / 21);
    const startTime = performance.now();
    const rows = await db.queryRows(sql);
    durationsMs.push(performance.now() - startTime);
    assert.equal(rows.length, expectedRowCount, `expected ${expectedRowCount} rows, got ${rows.length}: ${sql}`);
  }
  return median(durationsMs);
}

/** @type {import("../harness/plan.mjs").Workload<Pgjobd>[]} */
export default [
  {
    name: "many-jobs",
    title: "starting with 100,000 new scheduled jobs",
    systems: [Pgjobd],
    metrics: { seconds: { label: "seconds until loaded", targetMax: 2 }, peak: { label: "peak PSS, MB", targetMax: 200 } },
    async measure({ openSystem, applyScale }) {
      await using pgjobd = await openSystem();
      const { db } = pgjobd;
      const jobNames = createRange(applyScale(100_000)).map((n) => `job${n}`);
      // The jobs run daily at 43,200 distinct times, and no job is due within the next five hours.
      const firstHour = new Date(await db.getClockMs()).getUTCHours() + 6;
      /** @param {number} n */
      const buildSchedule = (n) =>
        `cron:${n % 60} ${Math.floor(n / 60) % 60} ${(firstHour + (Math.floor(n / 3600) % 12)) % 24} * * ?`;
      await pgjobd.defineJobs(jobNames, sqlInsertTask, { interval: buildSchedule });
      await db.analyzeAndCheckpoint();

      const node = pgjobd.start();
      const startupMemory = await node.sampleMemoryDuring(db.waitUntil("(select max(id) from pgjobd._schedule_change) is null"));
      const idleMemory = await node.sampleMemoryDuring(sleep(1000));
      const scheduledCount = await db.queryValue("select count(next_run) from pgjobd.job_status where problem is null");
      assert.equal(
        scheduledCount,
        jobNames.length,
        `expected ${jobNames.length} jobs with a next_run, got ${scheduledCount}`,
      );
      return {
        seconds: (startupMemory.result - node.startTime) / 1000,
        peak: Math.max(startupMemory.peakMb, idleMemory.peakMb),
      };
    },
  },
  {
    name: "history",
    title: "10 million finished runs of 1,000 jobs",
    systems: [Pgjobd],
    metrics: {
      byId: { label: "a run by id, ms", targetMax: 20 },
      latest: { label: "a job's latest 50, ms", targetMax: 20 },
      oneStatus: { label: "`job_status` of one job, ms", targetMax: 20 },
      allStatus: { label: "all of `job_status`, ms", targetMax: 20 },
    },
    async measure({ openSystem, applyScale }) {
      await using pgjobd = await openSystem();
      const { db } = pgjobd;
      const runCount = Math.max(applyScale(10_000_000), 51 * HISTORY_JOB_COUNT);
      await pgjobd.defineJobs(
        createRange(HISTORY_JOB_COUNT).map((n) => `job${n}`),
        sqlInsertTask,
      );
      await pgjobd.startNodeAndWait();
      await pgjobd.submit("job1", { n: 1 });
      await db.waitUntil(pgjobd.drainedCondition, 60);
      await assertRunsSucceeded(pgjobd, "job", sqlInsertTask, 1);
      await fillHistory(db, runCount);
      await db.analyzeAndCheckpoint();

      /** @param {number} fraction */
      const getJobNameLiteral = (fraction) => `'job${Math.ceil(fraction * HISTORY_JOB_COUNT)}'`;
      return {
        byId: await timeQuery(db, 1, (fraction) => `select * from pgjobd.run where id = ${Math.ceil(fraction * runCount)}`),
        latest: await timeQuery(
          db,
          50,
          (fraction) => `select * from pgjobd.run where job = ${getJobNameLiteral(fraction)} order by id desc limit 50`,
        ),
        oneStatus: await timeQuery(
          db,
          1,
          (fraction) => `select * from pgjobd.job_status where name = ${getJobNameLiteral(fraction)}`,
        ),
        allStatus: await timeQuery(db, HISTORY_JOB_COUNT, () => "select * from pgjobd.job_status"),
      };
    },
  },
];
