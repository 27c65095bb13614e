/**
 * @file Runs the selected workloads and prints the report. scripts/bench is the entry point.
 *
 * harness/    the server, databases, processes, statistics and the report
 * systems/    one adapter per system: installation, job submission, worker start-up and verification
 * workloads/  the measurements; every file there is loaded automatically and exports an array of workloads
 *
 * The exit status is 1 if a system failed or left runs unfinished. A missed target only appears in the report.
 */
import { Database } from "./harness/database.mjs";
import { parsePlan } from "./harness/plan.mjs";
import { describeSetup, formatReport } from "./harness/report.mjs";
import { startServer } from "./harness/server.mjs";
import { interruptSignal } from "./harness/polling.mjs";
import { SystemUnavailableError } from "./systems/system.mjs";

const plan = await parsePlan();
if (plan) {
  await using stack = new AsyncDisposableStack();
  const adminUrl = plan.databaseUrl ?? (await startServer(stack, plan.postgresDirectory, plan.needsCron));
  const setupDescription = await describeSetup(adminUrl, plan);

  /** @type {import("./harness/report.mjs").Result[]} */
  const results = [];
  for (const workload of plan.workloads) {
    // Systems are interleaved within each round, so that a temporary slowdown of the machine affects them equally.
    for (let round = 1; round <= plan.roundCount; round++) {
      for (const SystemClass of workload.systems) {
        if (interruptSignal.aborted) break;
        const outcome = await runTrial(workload, SystemClass, adminUrl, plan);
        console.error(`${workload.name}, round ${round}, ${SystemClass.label}: ${JSON.stringify(outcome)}`);
        results.push({ workload: workload.name, system: SystemClass.label, ...outcome });
      }
    }
  }
  console.log(`${setupDescription}\n\n${formatReport(plan.workloads, results)}`);
}

/**
 * Runs `workload` once on one system. Returns the metric values, or a note if the trial failed or was skipped.
 * @param {import("./harness/plan.mjs").Workload<any>} workload
 * @param {import("./harness/plan.mjs").SystemClass<any>} SystemClass
 * @param {string} adminUrl
 * @param {{ scale: number, binaryPath: string }} plan
 */
async function runTrial(workload, SystemClass, adminUrl, { scale, binaryPath }) {
  try {
    const metricValues = await workload.measure({
      applyScale: (count) => Math.max(1, Math.round(count * scale)),
      async openSystem() {
        await using stack = new AsyncDisposableStack();
        const system = new SystemClass(stack.use(await Database.create(adminUrl)), binaryPath);
        await system.install();
        await system.db.adminClient.query("checkpoint");
        stack.move();
        return system;
      },
    });
    for (const [key, value] of Object.entries(metricValues)) {
      if (!Number.isFinite(value)) throw new Error(`metric "${key}" must be finite, got ${value}`);
    }
    return { figures: metricValues };
  } catch (error) {
    if (error instanceof SystemUnavailableError) return { note: `not run: ${error.message}` };
    console.error(error);
    process.exitCode = 1;
    return { note: `FAILED: ${String(error).split("\n")[0]}` };
  }
}
