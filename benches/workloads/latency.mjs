/** @file Measures the latency from a submit to the job's INSERT on an idle system, using the database's clock for both. */
import { median, percentile } from "../harness/statistics.mjs";
import { scriptInsertTask, sqlInsertTask } from "../harness/tasks.mjs";
import { sleep } from "../harness/polling.mjs";
import { GraphileQueue } from "../systems/graphile.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";
import { assertRunsSucceeded } from "../systems/system.mjs";

const WARM_UP_RUN_COUNT = 50;
const SUBMIT_INTERVAL_MS = 25;

/** @type {import("../harness/plan.mjs").Workload<Pgjobd | GraphileQueue>[]} */
export default [sqlInsertTask, scriptInsertTask].map((task) => ({
  name: `latency-${task.type}`,
  title: `submit to the INSERT of a ${task.type === "sql" ? "SQL" : "script"} job, 500 times`,
  systems: [Pgjobd, GraphileQueue],
  metrics: {
    median: { label: "median, ms", betterDirection: "lower", targetRatio: 2, stretchGoal: "3x" },
    p99: { label: "p99, ms", betterDirection: "lower" },
  },
  async measure({ openSystem, applyScale }) {
    await using queue = await openSystem();
    await queue.defineJobs(["work"], task);
    queue.start();
    const runCount = WARM_UP_RUN_COUNT + applyScale(500);
    /** @type {number[]} */
    const submitTimes = [];
    for (let n = 1; n <= runCount; n++) {
      submitTimes[n] = await queue.submit("work", { n });
      // No polling happens while the run is in flight. The interval varies to avoid aliasing with a system's timers.
      await sleep(SUBMIT_INTERVAL_MS + ((n * 7) % 11));
      if (n === 1 || n === WARM_UP_RUN_COUNT || n === runCount) await queue.db.waitUntil(queue.drainedCondition, 60);
    }
    await assertRunsSucceeded(queue, "work", task, runCount);
    const latenciesMs = (await queue.db.listEffects())
      .filter(({ n }) => n > WARM_UP_RUN_COUNT)
      .map(({ n, at }) => at - submitTimes[n]);
    return { median: median(latenciesMs), p99: percentile(latenciesMs, 0.99) };
  },
}));
