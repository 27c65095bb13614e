/**
 * @file The producer-side adapter for pg-boss. The worker settings are in workers/pg-boss.mjs.
 * All jobs share one queue. That layout is the fastest because pg-boss fetches from one queue at a time.
 */
import assert from "node:assert/strict";
import { PgBoss } from "pg-boss";
import { NodeQueue } from "./node-queue.mjs";

export class PgBossQueue extends NodeQueue {
  static label = "pg-boss";
  drainedCondition = `coalesce(
    (select id from pgboss.job_common where name = 'work' and state < 'active' and not blocked
     order by priority, created_on desc limit 1),
    (select id from pgboss.job_common where name = 'work' and state = 'active'
     order by blocked desc, start_after desc limit 1)
  ) is null`;
  #producer = new PgBoss({ connectionString: this.db.url, supervise: false, schedule: false });

  async install() {
    await this.#producer.start();
    this.db.stack.defer(() => this.#producer.stop());
    for (const queueName of ["work", "root"]) await this.#producer.createQueue(queueName);
  }

  /**
   * @param {string} _jobName
   * @param {import("../harness/tasks.mjs").Params[]} params
   */
  async submitMany(_jobName, params) {
    await this.#producer.insert(
      "work",
      params.map((data) => ({ data })),
    );
  }

  /** @param {import("./system.mjs").WorkerOptions} [options] */
  start(options) {
    return this.startWorker("pg-boss.mjs", options);
  }

  async getRunTotals() {
    const totals = await super.getRunTotals();
    const completedCount = await this.db.queryValue(
      "select count(*) from pgboss.job where name = 'work' and state = 'completed'",
    );
    assert.equal(completedCount, totals.runCount, `expected ${totals.runCount} completed jobs, got ${completedCount}`);
    return totals;
  }

  /** Starts the worker that processes the root job of `submitMap`. */
  startMapWorker() {
    return this.startWorker("pg-boss-map.mjs");
  }

  /**
   * Submits a map over `itemCount` items. Returns a SQL condition for the map's completion and a query for its result.
   * @param {number} itemCount
   */
  async submitMap(itemCount) {
    const id = await this.#producer.send("root", { items: itemCount }, { expireInSeconds: 3600, retryLimit: 0 });
    const rootJobClause = `from pgboss.job_common where name = 'root' and id = '${id}'`;
    return {
      finishedCondition: `(select state > 'active' ${rootJobClause})`,
      resultSql: `select output -> 'total' ${rootJobClause}`,
    };
  }
}
