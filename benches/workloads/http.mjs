/** @file Measures the admin port: list latency on large tables, and tick lateness under heavy request load. */
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { fillHistory } from "../harness/history.mjs";
import { findFreePort } from "../harness/server.mjs";
import { median, percentile } from "../harness/statistics.mjs";
import { createRange, sqlInsertTask } from "../harness/tasks.mjs";
import { sleep } from "../harness/polling.mjs";
import { Pgjobd } from "../systems/pgjobd.mjs";

/**
 * @typedef {object} Fixture The test data that `createFixture` inserts.
 * @property {number} runCount The number of runs in the generated history, which is also its highest run id.
 * @property {number} parentRunId The most recently finished run, which has 10,000 children and 1,000 log lines.
 * @property {string} tenant The owner of `job2`, which has one run in 10,000.
 * @property {(days: number) => string} formatDaysAgo Returns the ISO timestamp of `days` days ago.
 */

/**
 * @typedef {object} RequestCase
 * @property {string} name
 * @property {(fixture: Fixture) => string} buildPath
 * @property {RegExp} expectedPattern A pattern that the response must match, so that an error or an empty page
 *   cannot count as a fast response.
 * @property {boolean} [asTenant]
 * @property {boolean} [hasNoTarget] The request has no latency target: the endpoint is not a list, or is expected to
 *   run until its time limit.
 */

/** @param {string} pattern */
const createMinCountMatcher = (pattern) => (/** @type {number} */ minCount) =>
  new RegExp(`^(?=(?:.*?${pattern}){${minCount}})`, "s");
const [matchItems, matchRows, matchNodes] = ['"owner":', ' id="(?:job|run)-', 'class="node'].map(createMinCountMatcher);

/**
 * Each request is one metric in the report.
 * @type {RequestCase[]}
 */
const REQUESTS = [
  { name: "jobs", buildPath: () => "/api/jobs", expectedPattern: matchItems(50) },
  { name: "jobs with 20 recent runs", buildPath: () => "/api/jobs?recent=20", expectedPattern: /"run_ms"/ },
  {
    name: "jobs by a part of the name",
    buildPath: () => "/api/jobs?search=B999&recent=20",
    expectedPattern: matchItems(11),
  },
  { name: "jobs that failed", buildPath: () => "/api/jobs?health=failed", expectedPattern: /"failed"/ },
  { name: "jobs with a problem", buildPath: () => "/api/jobs?health=problem", expectedPattern: /text is missing/ },
  { name: "a job", buildPath: () => "/api/jobs/job77", expectedPattern: /"run_ms"/ },
  { name: "a job with many children", buildPath: () => "/api/jobs/job3", expectedPattern: /"run_ms"/ },
  { name: "runs", buildPath: () => "/api/runs", expectedPattern: matchItems(50) },
  {
    name: "runs, a deep page",
    buildPath: (fixture) => `/api/runs?cursor=${fixture.runCount >> 1}`,
    expectedPattern: matchItems(50),
  },
  { name: "runs of the busiest job", buildPath: () => "/api/runs?job=job1", expectedPattern: matchItems(50) },
  { name: "runs of a rare job", buildPath: () => "/api/runs?job=job77", expectedPattern: matchItems(10) },
  { name: "failed runs", buildPath: () => "/api/runs?state=failed", expectedPattern: matchItems(50) },
  { name: "failed runs of a rare job", buildPath: () => "/api/runs?job=job77&state=failed", expectedPattern: /"failed"/ },
  { name: "unfinished runs", buildPath: () => "/api/runs?state=waiting,running", expectedPattern: matchItems(50) },
  {
    name: "running runs, of which there are none",
    buildPath: () => "/api/runs?state=running",
    expectedPattern: /\[\],"next":null/,
  },
  { name: "ticks", buildPath: () => "/api/runs?trigger=schedule&roots=true", expectedPattern: matchItems(50) },
  { name: "runs of an owner", buildPath: (fixture) => `/api/runs?owner=${fixture.tenant}`, expectedPattern: matchItems(10) },
  {
    name: "runs of a past day",
    buildPath: ({ formatDaysAgo }) => `/api/runs?since=${formatDaysAgo(21)}&until=${formatDaysAgo(20)}`,
    expectedPattern: matchItems(50),
  },
  { name: "a search", buildPath: () => "/api/runs?search=refused&state=failed", expectedPattern: matchItems(50) },
  { name: "a search of all states", buildPath: () => "/api/runs?search=lemon", expectedPattern: matchItems(1) },
  {
    name: "a search in vain",
    buildPath: () => "/api/runs?search=nowhere",
    expectedPattern: /"items":\[\]/,
    hasNoTarget: true,
  },
  { name: "a count", buildPath: () => "/api/runs/count", expectedPattern: /"count":10000/ },
  { name: "a count of a job's runs", buildPath: () => "/api/runs/count?job=job77", expectedPattern: /"count":[1-9]/ },
  { name: "a run", buildPath: (fixture) => `/api/runs/${fixture.runCount >> 1}`, expectedPattern: matchItems(1) },
  {
    name: "children",
    buildPath: (fixture) => `/api/runs/${fixture.parentRunId}/children?cursor=50`,
    expectedPattern: matchItems(50),
  },
  {
    name: "1,000 log lines",
    buildPath: (fixture) => `/api/runs/${fixture.parentRunId}/logs`,
    expectedPattern: /"line 1000"/,
  },
  {
    name: "a run's events",
    buildPath: (fixture) => `/api/runs/${fixture.parentRunId}/events`,
    expectedPattern: /"succeeded"/,
  },
  { name: "audit", buildPath: () => "/api/audit", expectedPattern: matchItems(50) },
  { name: "a job's audit", buildPath: () => "/api/audit?name=job77", expectedPattern: matchItems(2) },
  { name: "subscriptions", buildPath: () => "/api/subscriptions", expectedPattern: matchItems(50) },
  { name: "nodes", buildPath: () => "/api/nodes", expectedPattern: /"alive":true/ },
  { name: "modules", buildPath: () => "/api/modules", expectedPattern: /^\[\]$/ },
  { name: "a tenant's jobs", buildPath: () => "/api/jobs?recent=20", expectedPattern: /"run_ms"/, asTenant: true },
  { name: "a tenant's runs", buildPath: () => "/api/runs", expectedPattern: matchItems(10), asTenant: true },
  { name: "a tenant's count", buildPath: () => "/api/runs/count", expectedPattern: /"count":[1-9]/, asTenant: true },
  { name: "a tenant's audit", buildPath: () => "/api/audit", expectedPattern: matchItems(1), asTenant: true },
  { name: "page: jobs", buildPath: () => "/", expectedPattern: matchRows(50) },
  { name: "page: the jobs' counts", buildPath: () => "/counts", expectedPattern: /"all":10000,/ },
  { name: "page: jobs that failed", buildPath: () => "/?health=failed", expectedPattern: /connection refused/ },
  { name: "page: jobs with a problem", buildPath: () => "/?health=problem", expectedPattern: /text is missing/ },
  { name: "page: a job", buildPath: () => "/jobs/job1", expectedPattern: /100 runs/ },
  { name: "page: runs", buildPath: () => "/runs", expectedPattern: matchRows(50) },
  {
    name: "page: runs, a deep page",
    buildPath: (fixture) => `/runs?cursor=${fixture.runCount >> 1}`,
    expectedPattern: matchRows(50),
  },
  {
    name: "page: a search of failed runs",
    buildPath: () => "/runs?search=refused&state=failed",
    expectedPattern: matchRows(50),
  },
  {
    name: "page: a run with 10,000 children",
    buildPath: (fixture) => `/runs/${fixture.parentRunId}`,
    expectedPattern: matchRows(12),
  },
  { name: "page: topology", buildPath: () => "/topology", expectedPattern: matchNodes(60) },
  { name: "page: topology around a job", buildPath: () => "/topology?job=job5050", expectedPattern: matchNodes(60) },
  {
    name: "page: topology around a run",
    buildPath: (fixture) => `/topology?run=${fixture.parentRunId}`,
    expectedPattern: matchNodes(8),
  },
  { name: "page: nodes", buildPath: () => "/nodes", expectedPattern: /"alive"/ },
  { name: "page: modules", buildPath: () => "/modules", expectedPattern: /No modules/ },
  { name: "page: a tenant's jobs", buildPath: () => "/", expectedPattern: matchRows(1), asTenant: true },
  { name: "page: a tenant's runs", buildPath: () => "/runs", expectedPattern: matchRows(10), asTenant: true },
  { name: "/metrics", buildPath: () => "/metrics", expectedPattern: /last_success.*"job77"/, hasNoTarget: true },
];

/**
 * Starts a node that also has credentials for a tenant role.
 * @param {Pgjobd} pgjobd
 */
async function startNodeWithTenant({ db, binaryPath }) {
  const [tenant, password, port] = [`${db.name}_tenant`, randomUUID(), await findFreePort()];
  await db.adminClient.query(`create role ${tenant} login password '${password}' role ${db.name}`);
  db.stack.defer(async () => {
    await db.client.query(`drop owned by ${tenant}`);
    await db.adminClient.query(`drop role ${tenant}`);
  });
  await db.queryRows("select pgjobd.grant_access($1)", [tenant]);
  const tempDirectory = await mkdtemp(`${tmpdir()}/pgjobd-bench-`);
  db.stack.defer(() => rm(tempDirectory, { recursive: true }));
  await writeFile(`${tempDirectory}/pgpass`, `*:*:*:${tenant}:${password}\n`, { mode: 0o600 });
  const env = { PGJOBD_DATABASE_URL: db.url, PGPASSFILE: `${tempDirectory}/pgpass` };
  db.spawnWorker(binaryPath, ["serve", "--admin-addr", `127.0.0.1:${port}`], env);
  await db.waitUntil("exists (select from pgjobd.node)", 60);

  const createTokenSql = "select pgjobd.create_token('bench', role => $1)";
  const tokens = [await db.queryValue(createTokenSql, [db.name]), await db.queryValue(createTokenSql, [tenant])];
  /** @param {string} path */
  async function fetchText(path, asTenant = false) {
    const headers = { authorization: `Bearer ${tokens[Number(asTenant)]}` };
    const response = await fetch(`http://127.0.0.1:${port}${path}`, { headers });
    const text = await response.text();
    assert.equal(response.status, 200, `GET ${path} returned status ${response.status}: ${text}`);
    return text;
  }
  return { tenant, fetchText };
}

/**
 * Inserts the test data. Half of the runs belong to job1, and the rest are distributed over 10,000 jobs. One run in 23
 * is failed. A map's 10,000 children and 10,000 waiting runs follow. A hundred jobs form a pipeline of five layers.
 * @param {Pgjobd} pgjobd
 * @param {number} runCount
 * @param {string} tenant
 * @returns {Promise<Fixture>}
 */
async function createFixture(pgjobd, runCount, tenant) {
  const { db } = pgjobd;
  await pgjobd.defineJobs(
    createRange(10_000).map((n) => `job${n}`),
    sqlInsertTask,
  );
  await pgjobd.submit("job1", { n: 1 });
  await db.waitUntil(pgjobd.drainedCondition, 60);
  const ownerSql = `case when n % 10000 = 3 then '${tenant}' else h.owner end`;
  await db.queryRows("update pgjobd.job set owner = $1 where name = 'job2'", [tenant]);
  // The owner change gave job2 the highest job id, so its index is 9999.
  await fillHistory(db, runCount, "case when n % 10000 = 3 then 9999 when n % 2 = 0 then 0 else n / 2 % 9999 end", {
    state: "case when n % 23 = 0 then 'failed' else 'succeeded' end",
    error: "case when n % 23 = 0 then 'connection refused' end",
    params: "jsonb_build_object('n', n)",
    trigger: "'schedule'",
    owner: ownerSql,
    run_by: ownerSql,
    run_as: ownerSql,
  });

  const text = `
    function run() {
      for (let n = 1; n <= 1000; n++) logger.info("line {}", n);
      return job.map({ sql: "select generate_series(1, 10000) as n" });
    }
    function map() {}
    function reduce() {}`;
  await db.queryRows("select pgjobd.schedule('job3', null, $1, 'script')", [text]);
  const parentRunId = await db.queryValue("select pgjobd.submit('job3')");
  await db.waitUntil(pgjobd.drainedCondition, 300);
  await db.queryRows("update pgjobd.job set enabled = false, dataset = (name = 'job5') where name in ('job4', 'job5')");
  await db.queryRows("select count(pgjobd.subscribe('job5')) from generate_series(1, 1000)");
  await pgjobd.submitMany(
    "job4",
    createRange(10_000).map((n) => ({ n, fruit: n % 100 ? "plum" : "lemon" })),
  );
  await db.queryRows(`
    update pgjobd.job set after = array['job' || n - 20, 'job' || n / 20 * 20 - 20 + (n + 1) % 20]
    from generate_series(5020, 5099) n where name = 'job' || n`);
  await db.analyzeAndCheckpoint();
  const nowMs = await db.getClockMs();
  return { runCount, parentRunId, tenant, formatDaysAgo: (days) => new Date(nowMs - days * 86_400_000).toISOString() };
}

/** @type {import("../harness/plan.mjs").Workload<Pgjobd>[]} */
export default [
  {
    name: "lists",
    title: "HTTP calls with 10,000 jobs and 10 million runs, the median of 5",
    systems: [Pgjobd],
    metrics: Object.fromEntries(
      REQUESTS.map(({ name, hasNoTarget }) => [name, { label: `${name}, ms`, ...(!hasNoTarget && { targetMax: 100 }) }]),
    ),
    async measure({ openSystem, applyScale }) {
      await using pgjobd = await openSystem();
      const { tenant, fetchText } = await startNodeWithTenant(pgjobd);
      const fixture = await createFixture(pgjobd, Math.max(applyScale(10_000_000), 500_000), tenant);
      /** @type {Record<string, number>} */
      const metricValues = {};
      for (const { name, buildPath, expectedPattern, asTenant } of REQUESTS) {
        const durationsMs = [];
        while (durationsMs.length < 5) {
          const startTime = performance.now();
          let text = await fetchText(buildPath(fixture), asTenant);
          // A run list may return a partial page to meet its time limit. The timing includes the follow-up requests.
          for (
            let page = text, cursorMatch;
            !expectedPattern.test(text) && (cursorMatch = /"next":"(\d+)"}$/.exec(page));
            text += page
          ) {
            page = await fetchText(
              `${buildPath(fixture).replace(/\/api\/runs$/, "$&?")}&cursor=${cursorMatch[1]}`,
              asTenant,
            );
          }
          durationsMs.push(performance.now() - startTime);
          assert.ok(
            expectedPattern.test(text),
            `expected the response for "${name}" to match ${expectedPattern}, got: ${text.slice(0, 500)}`,
          );
        }
        metricValues[name] = median(durationsMs);
      }
      return metricValues;
    },
  },
  {
    name: "ticks-under-http",
    title: "an every-second job for 60 s, while 64 clients ask for pages of 1,000 runs",
    systems: [Pgjobd],
    metrics: {
      median: { label: "median lateness, ms" },
      worst: { label: "worst lateness, ms" },
      missed: { label: "missed ticks", targetMax: 0 },
      pages: { label: "pages a second" },
    },
    async measure({ openSystem, applyScale }) {
      await using pgjobd = await openSystem();
      const { fetchText } = await startNodeWithTenant(pgjobd);
      await pgjobd.defineJobs(["held"], sqlInsertTask, { enabled: false });
      await pgjobd.submitMany(
        "held",
        createRange(1000).map((n) => ({ n })),
      );
      await pgjobd.db.queryRows("select count(pgjobd.cancel(id)) from pgjobd.run");
      await pgjobd.scheduleTicks(["tick"], "*");

      const startTime = performance.now();
      const loadState = { isActive: true, pageCount: 0 };
      const requestPages = async () => {
        for (; loadState.isActive; loadState.pageCount++) await fetchText("/api/runs?limit=1000");
      };
      const loadTimer = sleep(Math.max(applyScale(60), 3) * 1000).finally(() => (loadState.isActive = false));
      await Promise.all([loadTimer, ...createRange(64).map(requestPages)]);
      const pagesPerSecond = (loadState.pageCount * 1000) / (performance.now() - startTime);
      const { ticks, missedCount } = await pgjobd.stopAndListTicks("tick");
      const latenessSamples = ticks.map(({ latenessMs }) => latenessMs);
      return {
        median: median(latenessSamples),
        worst: percentile(latenessSamples, 1),
        missed: missedCount,
        pages: pagesPerSecond,
      };
    },
  },
];
