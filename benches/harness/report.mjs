/** @file Formats the Markdown report: the environment, then medians, ratios and targets. */
import { availableParallelism, cpus, totalmem } from "node:os";
import manifest from "../package.json" with { type: "json" };
import { openConnection } from "./database.mjs";
import { median } from "./statistics.mjs";

/** @typedef {{ workload: string, system: string, figures?: Record<string, number>, note?: string }} Result */

/** @param {number} value */
const formatNumber = (value) =>
  value.toLocaleString("en-US", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

/** @param {string[]} cells */
const formatRow = (cells) => `| ${cells.join(" | ")} |`;

/**
 * @param {string} adminUrl
 * @param {{ roundCount: number, scale: number }} plan
 */
export async function describeSetup(adminUrl, { roundCount, scale }) {
  await using stack = new AsyncDisposableStack();
  const client = await openConnection(stack, adminUrl);
  const { rows } = await client.query(`
    select current_setting('server_version') as version,
           (select string_agg(name || ' ' || current_setting(name), ', ')
            from unnest(array['fsync', 'synchronous_commit', 'shared_buffers', 'max_wal_size']) name) as settings,
           (select default_version from pg_available_extensions where name = 'pg_cron') as cron`);
  const [{ version, settings, cron: cronVersion }] = rows;
  const { "graphile-worker": graphileVersion, "pg-boss": pgBossVersion } = manifest.dependencies;
  return [
    `${availableParallelism()} cores (${cpus()[0].model}), ${formatNumber(totalmem() / 2 ** 30)} GiB of memory.`,
    `PostgreSQL ${version}: ${settings}.`,
    `Node.js ${process.versions.node}, Graphile Worker ${graphileVersion}, pg-boss ${pgBossVersion}, pg_cron ${cronVersion ?? "absent"}.`,
    `Medians of ${roundCount} ${roundCount === 1 ? "round" : "rounds"}, with sizes and durations at scale ${scale}.`,
    "The ratio is how many times better pgjobd is than the best peer.",
  ].join("\n");
}

/**
 * Returns the table cells for the ratio, the target and whether the target is met.
 * @param {import("./plan.mjs").Metric} metric
 * @param {Map<string, number>} medians The median value by system label.
 */
function formatTargetCells({ betterDirection, targetRatio, targetMax, targetMin }, medians) {
  const pgjobdValue = medians.get("pgjobd");
  const peerValues = [...medians].filter(([system]) => system !== "pgjobd").map(([, value]) => value);
  let ratio;
  if (pgjobdValue !== undefined && betterDirection && peerValues.length > 0) {
    ratio = betterDirection === "higher" ? pgjobdValue / Math.max(...peerValues) : Math.min(...peerValues) / pgjobdValue;
  }
  let target = "";
  let margin = NaN;
  if (targetRatio !== undefined) [target, margin] = [`${targetRatio}x`, (ratio ?? NaN) - targetRatio];
  if (targetMax !== undefined) [target, margin] = [`≤ ${formatNumber(targetMax)}`, targetMax - (pgjobdValue ?? NaN)];
  if (targetMin !== undefined) [target, margin] = [`≥ ${formatNumber(targetMin)}`, (pgjobdValue ?? NaN) - targetMin];
  const status = Number.isNaN(margin) ? "" : margin >= 0 ? "yes" : "**no**";
  return [ratio === undefined ? "" : `${formatNumber(ratio)}x`, target, status];
}

/**
 * @param {import("./plan.mjs").Workload<any>[]} workloads
 * @param {Result[]} results
 */
export function formatReport(workloads, results) {
  const systems = [...new Set(results.map((result) => result.system))];
  const headerCells = ["workload", "figure", ...systems, "ratio", "target", "met", "aim"];
  const lines = [formatRow(headerCells), formatRow(headerCells.map(() => "---"))];
  for (const workload of workloads) {
    const workloadResults = results.filter((result) => result.workload === workload.name);
    const resultsBySystem = Map.groupBy(workloadResults, (result) => result.system);
    const incompleteSystems = new Set(workloadResults.filter((result) => result.note).map((result) => result.system));
    let title = `\`${workload.name}\`: ${workload.title}`;
    for (const [key, metric] of Object.entries(workload.metrics)) {
      const medians = new Map();
      for (const [system, roundResults] of resultsBySystem) {
        const values = roundResults.flatMap((result) => result.figures?.[key] ?? []);
        if (values.length > 0 && !incompleteSystems.has(system)) medians.set(system, median(values));
      }
      const cells = systems.map((system) =>
        incompleteSystems.has(system) ? "see below" : medians.has(system) ? formatNumber(medians.get(system)) : "",
      );
      // If a system has no result, the ratio is omitted: comparing with only the remaining peers could favor pgjobd.
      if (incompleteSystems.size > 0) for (const system of systems) if (system !== "pgjobd") medians.delete(system);
      lines.push(
        formatRow([title, metric.label, ...cells, ...formatTargetCells(metric, medians), metric.stretchGoal ?? ""]),
      );
      title = "";
    }
  }
  const notes = new Set(
    results.filter((result) => result.note).map((result) => `- \`${result.workload}\`, ${result.system}: ${result.note}`),
  );
  return [...lines, "", ...notes].join("\n").trimEnd();
}
