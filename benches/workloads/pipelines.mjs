/**
 * @file Measures datasets: change propagation through a chain, many subscriptions on few caches, and the refresh
 * of a large cache. No peer has an equivalent feature.
 */
import assert from "node:assert/strict";
import { once } from "node:events";
import { median, percentile } from "../harness/statistics.mjs";
import { sleep } from "../harness/polling.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";

/** @import { Trial, Workload } from "../harness/plan.mjs" */

const WARM_UP_CHANGE_COUNT = 10;
const IDLE_CONDITION = "not exists (select from _queue) and not exists (select from _list_owners_to_reconcile())";

/**
 * @param {Pgjobd} system
 * @param {string} name
 * @param {string} text
 * @param {{ type?: string, sources?: string[], vars?: string[] }} [columns]
 */
async function defineDataset({ db }, name, text, { type = "sql", sources = [], vars = [] } = {}) {
  await db.queryRows("select pgjobd.schedule($1, null, $2, $3)", [name, text, type]);
  await db.queryRows("update pgjobd.job set dataset = true, sources = $2, vars = $3 where name = $1", [name, sources, vars]);
}

/**
 * Creates the table `input` with a single integer row, and starts a node.
 * @param {Pgjobd} system
 */
async function createInputAndStartNode(system) {
  await system.db.queryRows("create table input as select 0 as n");
  await system.db.pollingClient.query("set search_path = pgjobd");
  return system.startNodeAndWait();
}

/**
 * @param {Pgjobd} system
 * @param {number} n
 */
const updateInput = ({ db }, n) =>
  db.queryRows("with changed as (update input set n = $1) select pgjobd.submit('feed')", [n]);

/** @param {Trial<Pgjobd>} trial */
async function measureChain({ openSystem, applyScale }) {
  await using system = await openSystem();
  const { db } = system;
  await createInputAndStartNode(system);
  let lastDataset = "feed";
  await defineDataset(system, lastDataset, "select n from input");
  for (let linkIndex = 1; linkIndex <= 10; linkIndex++) {
    const text = `select (row -> 'n')::int + 1 as n from pgjobd.source('${lastDataset}') row`;
    await defineDataset(system, `link${linkIndex}`, text, { sources: [lastDataset] });
    lastDataset = `link${linkIndex}`;
  }
  const subscriptionId = await db.queryValue("select pgjobd.subscribe($1)", [lastDataset]);
  await db.waitUntil(IDLE_CONDITION, 60);
  await db.queryRows("listen pgjobd_data");

  const latenciesMs = [];
  for (let n = 1; n <= WARM_UP_CHANGE_COUNT + applyScale(100); n++) {
    const startTime = performance.now();
    await Promise.all([once(db.client, "notification", { signal: AbortSignal.timeout(10_000) }), updateInput(system, n)]);
    if (n > WARM_UP_CHANGE_COUNT) latenciesMs.push(performance.now() - startTime);
    assert.deepEqual(await db.queryValue("select pgjobd.data($1)", [subscriptionId]), { n: n + 10 });
    await sleep(25);
  }
  return { median: median(latenciesMs), p99: percentile(latenciesMs, 0.99) };
}

/** @param {Trial<Pgjobd>} trial */
async function measureSubscriptions({ openSystem, applyScale }) {
  await using system = await openSystem();
  const { db } = system;
  const [subscriptionCount, regionCount] = [applyScale(10_000), applyScale(100)];
  await createInputAndStartNode(system);
  await defineDataset(
    system,
    "feed",
    `select region, region + n as total from input, generate_series(0, ${regionCount - 1}) region`,
  );
  const text = "select row from pgjobd.source('feed') row where row -> 'region' = pgjobd.params() -> 'region'";
  await defineDataset(system, "regional", text, { sources: ["feed"], vars: ["region"] });

  /** @param {number} n */
  async function verifyAndCountRuns(n) {
    const matchingCount = await db.queryValue(
      "select count(*) from pgjobd.subscription s, pgjobd.data(s.id) row where (row -> 'total')::int = (s.vars -> 'region')::int + $1",
      [n],
    );
    assert.equal(
      matchingCount,
      subscriptionCount,
      `expected ${subscriptionCount} subscriptions with the row for input ${n}, got ${matchingCount}`,
    );
    return db.queryValue("select count(*) from pgjobd.run where job = 'regional'");
  }

  const startTime = performance.now();
  for (let n = 0; n < subscriptionCount; n++) {
    await db.client.query({
      name: "subscribe",
      text: "select pgjobd.subscribe('regional', $1)",
      values: [{ region: n % regionCount }],
    });
  }
  const subscriptionsPerSecond = (subscriptionCount * 1000) / ((await db.waitUntil(IDLE_CONDITION, 600)) - startTime);
  const initialRunCount = await verifyAndCountRuns(0);

  const changeTime = performance.now();
  await updateInput(system, 1);
  const propagationMs = (await db.waitUntil(IDLE_CONDITION, 600)) - changeTime;
  return {
    rate: subscriptionsPerSecond,
    runs: initialRunCount,
    spread: propagationMs,
    reruns: (await verifyAndCountRuns(1)) - initialRunCount,
  };
}

/** @type {Record<string, string>} */
const LARGE_DATASET_SOURCES = {
  sql: "select id, id + n as total, md5(id::text) as name from input, generate_series(1, (pgjobd.params() -> 'rows')::int) id",
  script: `function* run({ rows }) {
             const [{ n }] = db.query("select n from input");
             for (let id = 1; id <= rows; id++) yield { id, total: id + n, name: String(id).padStart(32, "x") };
           }`,
};

/**
 * @param {Trial<Pgjobd>} trial
 * @param {string} type
 * @param {number} unscaledRowCount The row count at scale 1.
 */
async function measureRefresh({ openSystem, applyScale }, type, unscaledRowCount) {
  await using system = await openSystem();
  const { db } = system;
  const rowCount = applyScale(unscaledRowCount);
  const node = await createInputAndStartNode(system);
  await defineDataset(system, "feed", LARGE_DATASET_SOURCES[type], { type, vars: ["rows"] });
  const subscriptionId = await db.queryValue("select pgjobd.subscribe('feed', $1)", [{ rows: rowCount }]);
  await db.waitUntil(IDLE_CONDITION, 600);

  const startTime = performance.now();
  await updateInput(system, 1);
  const { result: endTime, peakMb } = await node.sampleMemoryDuring(db.waitUntil(IDLE_CONDITION, 600), 100);
  const actual = await db.queryRows(
    "select count(*) as rows, sum((row -> 'total')::int) as total from pgjobd.data($1) row",
    [subscriptionId],
  );
  assert.deepEqual(actual, [{ rows: rowCount, total: (rowCount * (rowCount + 3)) / 2 }]);
  return { seconds: (endTime - startTime) / 1000, peak: peakMb };
}

/** @type {Workload<Pgjobd>[]} */
export default [
  {
    name: "chain",
    title: "a change through a feed and ten transforms to the subscriber's notification, 100 times",
    systems: [Pgjobd],
    metrics: { median: { label: "median, ms", targetMax: 100 }, p99: { label: "p99, ms" } },
    measure: measureChain,
  },
  {
    name: "subscriptions",
    title: "10,000 subscriptions over 100 values of a var",
    systems: [Pgjobd],
    metrics: {
      runs: { label: "transform runs", targetMax: 100 },
      rate: { label: "subscriptions/s, one connection" },
      reruns: { label: "transform runs for a change", targetMax: 100 },
      spread: { label: "a change reaches all, ms" },
    },
    measure: measureSubscriptions,
  },
  // V8's heap reaches its steady-state size after a few hundred thousand rows, so both script sizes exceed that count.
  ...[
    { type: "sql", rowCount: 1_000_000, description: "a SQL dataset of a million rows" },
    { type: "script", rowCount: 4_000_000, description: "a script dataset of four million rows" },
  ].map(({ type, rowCount, description }) => ({
    name: `dataset-${type}`,
    title: `refreshing ${description}`,
    systems: [Pgjobd],
    metrics: {
      seconds: { label: "seconds" },
      peak: { label: "peak PSS, MB" },
      longer: { label: "times as long as a tenth of it", targetMax: 12 },
      larger: { label: "times the memory of a tenth of it", targetMax: 1.1 },
    },
    /** @param {Trial<Pgjobd>} trial */
    async measure(trial) {
      const smallResult = await measureRefresh(trial, type, rowCount / 10);
      const largeResult = await measureRefresh(trial, type, rowCount);
      return {
        ...largeResult,
        longer: largeResult.seconds / smallResult.seconds,
        larger: largeResult.peak / smallResult.peak,
      };
    },
  })),
];
