/** @file The producer-side adapter for Graphile Worker. The worker settings are in workers/graphile.mjs. */
import { Logger, runMigrations } from "graphile-worker";
import { NodeQueue } from "./node-queue.mjs";

/** @import { Params } from "../harness/tasks.mjs" */

export class GraphileQueue extends NodeQueue {
  static label = "graphile";
  drainedCondition = "(select id from graphile_worker._private_jobs order by id desc limit 1) is null";
  unfinishedCountSql = "select count(*) from graphile_worker._private_jobs";

  async install() {
    await runMigrations({ connectionString: this.db.url, logger: new Logger(() => () => {}) });
  }

  /**
   * @param {string} jobName
   * @param {Params} params
   * @returns {Promise<number>} The database's clock time immediately before the submission, in ms.
   */
  async submit(jobName, params, client = this.db.client) {
    const text = "select date_part('epoch', clock_timestamp()) * 1000 as submit_time, (graphile_worker.add_job($1, $2)).id";
    return (await client.query({ name: "submit", text, values: [jobName, params] })).rows[0].submit_time;
  }

  /**
   * @param {string} jobName
   * @param {Params[]} params
   */
  async submitMany(jobName, params) {
    await this.db.queryRows(
      `select count(*) from graphile_worker.add_jobs(array(
         select ($1::text, payload, null, null, null, null, null, null)::graphile_worker.job_spec
         from json_array_elements($2) payload
       ))`,
      [jobName, JSON.stringify(params)],
    );
  }

  /** @param {import("./system.mjs").WorkerOptions} [options] */
  start(options) {
    return this.startWorker("graphile.mjs", options);
  }
}
