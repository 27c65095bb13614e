/** @file Executes the task from the WORK environment variable in a peer's worker, and prints the run totals on SIGTERM. */

/** @type {{ jobNames: string[], handler: string, concurrency?: number }} */
const taskDefinition = JSON.parse(process.env.WORK ?? "");
const { default: handler } = await import(
  `data:text/javascript,export default ${encodeURIComponent(taskDefinition.handler)}`
);
const totals = { runCount: 0, resultSum: 0 };

process.on("SIGTERM", () => process.stdout.write(JSON.stringify(totals), () => process.exit(0)));

export const { jobNames, concurrency = 24 } = taskDefinition;

/**
 * @param {unknown} params
 * @param {import("../../harness/tasks.mjs").Query} [executeQuery]
 */
export async function executeTask(params, executeQuery) {
  const result = await handler(params, executeQuery);
  totals.runCount++;
  totals.resultSum += result ?? 0;
  return result;
}
