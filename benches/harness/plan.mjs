/** @file Defines the workload types and selects workloads from the command-line arguments. */
import { readdir } from "node:fs/promises";
import { parseArgs } from "node:util";

/**
 * @typedef {object} Metric
 * @property {string} label The report label, including the unit.
 * @property {"higher" | "lower"} [betterDirection] Required for a comparison with peers.
 * @property {number} [targetRatio] The minimum factor by which pgjobd must outperform the best peer.
 * @property {number} [targetMax] The upper bound for pgjobd's own value.
 * @property {number} [targetMin] The lower bound for pgjobd's own value.
 * @property {string} [stretchGoal] An optional goal beyond the target, shown in the report's "aim" column.
 */

/**
 * @template S
 * @typedef {{ label: string, new (db: import("./database.mjs").Database, binaryPath: string): S }} SystemClass
 */

/**
 * @template S
 * @typedef {object} Trial
 * @property {() => Promise<S>} openSystem Installs the system under test in a new database.
 * @property {(count: number) => number} applyScale Multiplies `count` by --scale.
 */

/**
 * @template S
 * @typedef {object} Workload
 * @property {string} name
 * @property {string} title The report title, which states the sizes at scale 1.
 * @property {SystemClass<S>[]} systems
 * @property {Record<string, Metric>} metrics
 * @property {(trial: Trial<S>) => Promise<Record<string, number>>} measure Returns values by metric key.
 *   Throws if any run is incomplete.
 */

const USAGE = `Usage: scripts/bench [WORKLOAD...] [OPTION...]

  --rounds N          how often each system runs each workload; the report shows medians (default 3)
  --scale X           multiplies sizes and durations (default 1)
  --only SYSTEM       pgjobd, graphile, pg-boss or pg_cron; may be repeated
  --binary PATH       this pgjobd, instead of a release build of the checkout
  --database-url URL  a superuser's URL of a running PostgreSQL, instead of a private one under TMPDIR or /var/tmp

Workloads (default: all):`;

/**
 * @param {string} message
 * @returns {never}
 */
function exitWithUsageError(message) {
  console.error(`bench: ${message}; scripts/bench --help lists the choices`);
  process.exit(2);
}

function parseArguments() {
  try {
    return parseArgs({
      allowPositionals: true,
      options: {
        rounds: { type: "string", default: "3" },
        scale: { type: "string", default: "1" },
        only: { type: "string", multiple: true },
        binary: { type: "string" },
        "database-url": { type: "string" },
        help: { type: "boolean", short: "h" },
        // --print-needs and --postgres are internal options for scripts/bench.
        "print-needs": { type: "boolean" },
        postgres: { type: "string" },
      },
    });
  } catch (error) {
    exitWithUsageError(/** @type {Error} */ (error).message);
  }
}

/** @returns {Promise<Workload<any>[]>} */
async function loadWorkloads() {
  const workloadDirectory = new URL("../workloads/", import.meta.url);
  const files = (await readdir(workloadDirectory)).filter((file) => file.endsWith(".mjs")).sort();
  const modules = await Promise.all(files.map((file) => import(new URL(file, workloadDirectory).href)));
  return modules.flatMap((module) => module.default);
}

/** Returns the benchmark plan, or undefined after handling --help or --print-needs. */
export async function parsePlan() {
  const { values, positionals } = parseArguments();
  const allWorkloads = await loadWorkloads();
  if (values.help) {
    if (!values["print-needs"])
      console.log([USAGE, ...allWorkloads.map((workload) => `  ${workload.name.padEnd(18)}  ${workload.title}`)].join("\n"));
    return undefined;
  }

  const roundCount = Number(values.rounds);
  const scale = Number(values.scale);
  if (!Number.isInteger(roundCount) || roundCount < 1)
    exitWithUsageError(`--rounds must be a positive integer, got "${values.rounds}"`);
  if (!Number.isFinite(scale) || scale <= 0) exitWithUsageError(`--scale must be a positive number, got "${values.scale}"`);
  const systemLabels = allWorkloads.flatMap((workload) => workload.systems.map((system) => system.label));
  const selectedLabels = values.only ?? systemLabels;
  for (const label of selectedLabels) if (!systemLabels.includes(label)) exitWithUsageError(`unknown system "${label}"`);

  const requestedWorkloads = [...new Set(positionals)].map(
    (name) => allWorkloads.find((workload) => workload.name === name) ?? exitWithUsageError(`unknown workload "${name}"`),
  );
  const workloads = (requestedWorkloads.length > 0 ? requestedWorkloads : allWorkloads)
    .map((workload) => ({
      ...workload,
      systems: workload.systems.filter((system) => selectedLabels.includes(system.label)),
    }))
    .filter((workload) => workload.systems.length > 0);
  if (workloads.length === 0) exitWithUsageError(`no selected workload supports --only ${selectedLabels.join(", ")}`);

  const usedLabels = new Set(workloads.flatMap((workload) => workload.systems.map((system) => system.label)));
  const { "database-url": databaseUrl, binary: binaryPath = "", postgres: postgresDirectory = "" } = values;
  if (databaseUrl !== undefined && !URL.canParse(databaseUrl))
    exitWithUsageError("--database-url must be a postgres:// URL");
  const needsCron = usedLabels.has("pg_cron");
  if (values["print-needs"]) {
    if (!databaseUrl) console.log(needsCron ? "postgres pg_cron" : "postgres");
    if (!binaryPath && usedLabels.has("pgjobd")) console.log("binary");
    return undefined;
  }
  return { workloads, roundCount, scale, binaryPath, databaseUrl, postgresDirectory, needsCron };
}
