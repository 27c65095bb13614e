/** @file Measures how much a million blocked runs reduce the throughput of runnable runs. */
import assert from "node:assert/strict";
import { noopTask } from "../harness/tasks.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded, measureDrainRate, submitRuns } from "../systems/system.mjs";
import { measureDrain, NOOP_RUN_COUNT } from "./drain.mjs";

/**
 * @param {string} name
 * @param {string} title
 * @param {(pgjobd: Pgjobd, runCount: number) => Promise<void>} submitBlockedRuns Submits blocked runs of the job "held".
 * @returns {import("../harness/plan.mjs").Workload<Pgjobd>}
 */
const createBlockedRunsWorkload = (name, title, submitBlockedRuns) => ({
  name,
  title,
  systems: [Pgjobd],
  metrics: { rate: { label: "runs/s" }, kept: { label: "% of the rate without them", targetMin: 80 } },
  async measure(trial) {
    const baseline = await measureDrain(trial, noopTask, NOOP_RUN_COUNT);

    await using pgjobd = await trial.openSystem();
    const { db } = pgjobd;
    const [blockedCount, runCount] = [trial.applyScale(1_000_000), trial.applyScale(NOOP_RUN_COUNT)];
    await submitBlockedRuns(pgjobd, blockedCount);
    const lastBlockedId = await db.queryValue("select max(id) from pgjobd._queue");
    await pgjobd.defineJobs(["work"], noopTask);
    await submitRuns(pgjobd, ["work"], noopTask, runCount);
    const lastRunId = await db.queryValue("select max(id) from pgjobd._queue");
    const runsPerSecond = await measureDrainRate(
      pgjobd,
      runCount,
      pgjobd.buildDrainedCondition(lastBlockedId + 1, lastRunId),
    );
    await assertRunsSucceeded(pgjobd, "work", noopTask, runCount);
    const remainingCount = await db.queryValue(pgjobd.unfinishedCountSql);
    assert.equal(
      remainingCount,
      blockedCount,
      `expected ${blockedCount} blocked runs to remain queued, got ${remainingCount}`,
    );

    // Cancel the running run; otherwise the node would wait for its full grace period on shutdown.
    await db.queryRows("update pgjobd.job set enabled = false where name = 'held'");
    await db.queryRows("select pgjobd.cancel(id) from pgjobd.run where job = 'held' and state = 'running'");
    return { rate: runsPerSecond, kept: (100 * runsPerSecond) / baseline.rate };
  },
});

export default [
  createBlockedRunsWorkload(
    "held-later",
    "the no-op drain beside a million runs scheduled for later",
    async (pgjobd, runCount) => {
      await pgjobd.defineJobs(["held"], noopTask);
      await pgjobd.db.queryRows(
        `select count(pgjobd.submit('held', run_at => now() + interval '1 day' + n * interval '1 second'))
       from generate_series(1, $1::integer) n`,
        [runCount],
      );
    },
  ),
  createBlockedRunsWorkload(
    "held-sequential",
    "the no-op drain beside a million runs behind a sequential job",
    async (pgjobd, runCount) => {
      await pgjobd.defineJobs(["held"], { type: "script", text: "function run() { job.sleep(3e6); }" }, { concurrency: 1 });
      await submitRuns(pgjobd, ["held"], noopTask, runCount);
    },
  ),
];
