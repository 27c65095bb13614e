/** @file Measures backlog and memory growth during minutes of constant load. */
import { mean } from "../harness/statistics.mjs";
import { noopTask, createRange, scriptLogTask, scriptQueryTask, sqlInsertTask } from "../harness/tasks.mjs";
import { sleep } from "../harness/polling.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded } from "../systems/system.mjs";

const STEPS_PER_SECOND = 10;

/**
 * Submits `batchSize` runs of each task per step at a fixed rate, then verifies all runs.
 * @param {Pgjobd} pgjobd
 * @param {Record<string, import("../harness/tasks.mjs").Task>} tasksByJobName
 * @param {number} batchSize
 * @param {number} durationSeconds
 */
async function submitAtFixedRate(pgjobd, tasksByJobName, batchSize, durationSeconds) {
  for (const [jobName, task] of Object.entries(tasksByJobName)) await pgjobd.defineJobs([jobName], task);
  const stepCount = durationSeconds * STEPS_PER_SECOND;
  const startTime = performance.now();
  for (let step = 0; step < stepCount; step++) {
    const params = createRange(batchSize, step * batchSize + 1).map((n) => ({ n }));
    for (const jobName of Object.keys(tasksByJobName)) await pgjobd.submitMany(jobName, params);
    await sleep(startTime + ((step + 1) * 1000) / STEPS_PER_SECOND - performance.now());
  }
  const elapsedSeconds = (performance.now() - startTime) / 1000;
  await pgjobd.db.waitUntil(pgjobd.drainedCondition);
  for (const [jobName, task] of Object.entries(tasksByJobName))
    await assertRunsSucceeded(pgjobd, jobName, task, stepCount * batchSize);
  return { offered: (100 * durationSeconds) / elapsedSeconds };
}

const offeredLoadMetric = { label: "% of the load that could be submitted", targetMin: 99 };

/** @type {import("../harness/plan.mjs").Workload<Pgjobd>[]} */
export default [
  {
    name: "open-transaction",
    title: "5,000 runs/s for five minutes while a writing transaction stays open",
    systems: [Pgjobd],
    metrics: {
      first: { label: "mean backlog in the first fifth, runs" },
      growth: { label: "growth by the last fifth, runs (500 arrive at once)", targetMax: 500 },
      offered: offeredLoadMetric,
    },
    async measure({ openSystem, applyScale }) {
      await using pgjobd = await openSystem();
      await pgjobd.startNodeAndWait();
      const openTransactionClient = await pgjobd.db.connect();
      await openTransactionClient.query("begin; insert into effect (n) values (0)");
      const loadResult = await submitAtFixedRate(pgjobd, { work: noopTask }, 500, applyScale(300));

      // The backlog is computed afterwards from the time that runs spent unfinished, because counting during the load
      // would scan all dead rows.
      const [firstWindow, lastWindow] = await pgjobd.db.queryRows(`
        with span as (select min(created) as start_time, (max(created) - min(created)) / 5 as width from pgjobd.run),
             bucket as (select start_time + n * width as bucket_start, start_time + (n + 1) * width as bucket_end
                        from span, unnest('{0,4}'::int[]) n)
        select date_part('epoch', sum(least(completed, bucket_end) - greatest(created, bucket_start)))
               / date_part('epoch', bucket_end - bucket_start) as backlog
        from bucket join pgjobd.run on created < bucket_end and completed > bucket_start
        group by bucket_start, bucket_end
        order by bucket_start`);
      return { first: firstWindow.backlog, growth: lastWindow.backlog - firstWindow.backlog, ...loadResult };
    },
  },
  {
    name: "soak",
    title: "2,000 mixed runs/s for five minutes",
    systems: [Pgjobd],
    metrics: {
      memory: { label: "PSS in the last fifth, MB" },
      growth: { label: "% more than in the second fifth", targetMax: 10 },
      offered: offeredLoadMetric,
    },
    async measure({ openSystem, applyScale }) {
      await using pgjobd = await openSystem();
      const node = await pgjobd.startNodeAndWait();
      const durationSeconds = applyScale(300);
      const tasksByJobName = { noop: noopTask, insert: sqlInsertTask, query: scriptQueryTask, log: scriptLogTask };
      const { result: loadResult, samplesMb } = await node.sampleMemoryDuring(
        submitAtFixedRate(pgjobd, tasksByJobName, 50, durationSeconds),
        durationSeconds * 10,
      );
      // The load spans 100 samples. The first 20 are excluded as warm-up.
      const [earlyMeanMb, lateMeanMb] = [mean(samplesMb.slice(20, 40)), mean(samplesMb.slice(80, 100))];
      return { memory: lateMeanMb, growth: 100 * (lateMeanMb / earlyMeanMb - 1), ...loadResult };
    },
  },
];
