/** @file The adapter for pgjobd, with default settings. */
import assert from "node:assert/strict";
import { ManagedProcess } from "../harness/process.mjs";
import { System } from "./system.mjs";

/** @import { Params, Task } from "../harness/tasks.mjs" */

export class Pgjobd extends System {
  static label = "pgjobd";
  drainedCondition = "(select id from pgjobd._queue order by id desc limit 1) is null";
  unfinishedCountSql = "select count(*) from pgjobd._queue";

  /** The database URL is passed in the environment because other users can read a password on the command line. */
  get #env() {
    const inheritedEnv = Object.entries(process.env).filter(([name]) => !/^(PG|DATABASE_URL$)/.test(name));
    return { ...Object.fromEntries(inheritedEnv), PGJOBD_DATABASE_URL: this.db.url };
  }

  async install() {
    await new ManagedProcess(this.binaryPath, ["migrate"], { env: this.#env }).waitForSuccess();
  }

  /**
   * @param {string[]} jobNames Each job gets a distinct text resource.
   * @param {Task} task
   * @param {{ interval?: (index: number) => string, concurrency?: number, enabled?: boolean }} [columns]
   */
  async defineJobs(jobNames, { type, text }, { interval, concurrency, enabled = true } = {}) {
    await this.db.queryRows(
      "insert into pgjobd.textresource (name, type, value) select name, $2, $3::text || name from unnest($1::text[]) name",
      [jobNames, type, `${text}\n${type === "sql" ? "--" : "//"} `],
    );
    await this.db.queryRows(
      `insert into pgjobd.job (name, type, "interval", concurrency, enabled)
       select name, $3, schedule, $4, $5 from unnest($1::text[], $2::text[]) input (name, schedule)`,
      [jobNames, jobNames.map((_, index) => interval?.(index)), type, concurrency, enabled],
    );
  }

  /**
   * @param {string} jobName
   * @param {Params} params
   * @returns {Promise<number>} The database's clock time immediately before the submission, in ms.
   */
  async submit(jobName, params, client = this.db.client) {
    const text = "select date_part('epoch', clock_timestamp()) * 1000 as submit_time, pgjobd.submit($1, $2)";
    return (await client.query({ name: "submit", text, values: [jobName, params] })).rows[0].submit_time;
  }

  /**
   * @param {string} jobName
   * @param {Params[]} params
   */
  async submitMany(jobName, params) {
    const sql = "select cardinality(pgjobd.submit_many($1, array(select jsonb_array_elements($2))))";
    await this.db.queryRows(sql, [jobName, JSON.stringify(params)]);
  }

  /** @param {import("./system.mjs").WorkerOptions} [options] */
  start({ concurrency, allowedHost } = {}) {
    const args = ["serve", "--admin-addr", "127.0.0.1:0"];
    if (concurrency) args.push("--script-concurrency", String(concurrency));
    if (allowedHost) args.push("--allow-net", allowedHost);
    return this.db.spawnWorker(this.binaryPath, args, this.#env);
  }

  /**
   * Returns a condition like `drainedCondition`, restricted to the run ids from `firstId` to `lastId`.
   * @param {number} firstId
   * @param {number} lastId
   */
  buildDrainedCondition(firstId, lastId) {
    return `(select id from pgjobd._queue where id between ${firstId} and ${lastId} order by id desc limit 1) is null`;
  }

  /** Starts a node and waits until the node has registered. */
  async startNodeAndWait() {
    const initialNodeCount = await this.db.queryValue("select count(*) from pgjobd.node");
    const node = this.start();
    await this.db.waitUntil(`(select count(*) from pgjobd.node) > ${initialNodeCount}`, 60);
    return node;
  }

  /** @param {string} jobPrefix */
  async getRunTotals(jobPrefix) {
    const [{ run_count, result_sum, failure, at_least_once_count }] = await this.db.queryRows(
      `select count(*) filter (where r.state = 'succeeded') as run_count,
              coalesce(sum(case when jsonb_typeof(r.result) = 'number' then r.result::float8 end), 0) as result_sum,
              min(concat(r.state, ': ', r.error)) filter (where r.state <> 'succeeded') as failure,
              count(*) filter (where j.type = 'sql' and r.exactly_once is not true) as at_least_once_count
       from pgjobd.run r join pgjobd.job j on j.name = r.job
       where starts_with(r.job, $1)`,
      [jobPrefix],
    );
    assert.equal(failure, null, `expected all runs of "${jobPrefix}*" to succeed, got ${failure}`);
    assert.equal(at_least_once_count, 0, `${at_least_once_count} SQL runs did not have exactly_once set`);
    return { runCount: run_count, resultSum: result_sum };
  }

  /**
   * Schedules each job to insert its 1-based index into `effect` at `second` of every minute, or every second for "*".
   * @param {string[]} jobNames
   * @param {number | "*"} second
   */
  async scheduleTicks(jobNames, second) {
    await this.db.queryRows(
      `select count(pgjobd.schedule(name, $2, format('insert into effect (n) values (%s)', n)))
       from unnest($1::text[]) with ordinality input (name, n)`,
      [jobNames, `cron:${second} * * * * ?`],
    );
  }

  /**
   * Unschedules `jobName`, which must be the only job that writes to `effect`, and pairs each tick with its effect row.
   * @param {string} jobName
   */
  async stopAndListTicks(jobName) {
    await this.db.queryRows(`update pgjobd.job set "interval" = null where name = $1`, [jobName]);
    await this.db.waitUntil(this.drainedCondition, 60);
    const runs = await this.db.queryRows(
      "select date_part('epoch', scheduled) * 1000 as due_time, state from pgjobd.run where job = $1 order by 1",
      [jobName],
    );
    const effects = await this.db.listEffects();
    const succeededRuns = runs.filter((run) => run.state === "succeeded");
    assert.equal(
      effects.length,
      succeededRuns.length,
      `expected ${succeededRuns.length} effect rows, one per succeeded tick, got ${effects.length}`,
    );
    const ticks = succeededRuns.map(({ due_time: dueTime }, index) => ({
      dueTime: Number(dueTime),
      latenessMs: effects[index].at - dueTime,
    }));
    return { ticks, missedCount: (ticks[ticks.length - 1].dueTime - ticks[0].dueTime) / 1000 + 1 - ticks.length };
  }
}
