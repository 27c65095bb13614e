/** @file The base class of the Node.js peers: a worker process that receives a task and prints its run totals on exit. */
import assert from "node:assert/strict";
import { System } from "./system.mjs";

export class NodeQueue extends System {
  /** @type {{ jobNames?: string[], handler?: string }} */
  #taskDefinition = {};
  /** @type {import("../harness/process.mjs").ManagedProcess | undefined} */
  #worker;

  /**
   * @param {string[]} jobNames
   * @param {import("../harness/tasks.mjs").Task} task
   */
  async defineJobs(jobNames, task) {
    this.#taskDefinition = { jobNames, handler: String(task.handler) };
  }

  /**
   * @param {string} fileName The name of a file in workers/.
   * @param {import("./system.mjs").WorkerOptions} [options]
   */
  startWorker(fileName, { concurrency } = {}) {
    const work = JSON.stringify({ ...this.#taskDefinition, concurrency });
    const env = { NODE_ENV: "production", DATABASE_URL: this.db.url, WORK: work };
    this.#worker = this.db.spawnWorker(process.execPath, [`${import.meta.dirname}/workers/${fileName}`], env);
    return this.#worker;
  }

  /** @returns {Promise<{ runCount: number, resultSum: number }>} */
  async getRunTotals() {
    assert(this.#worker);
    await this.#worker.stop();
    await this.#worker.waitForSuccess();
    return JSON.parse(this.#worker.stdoutTail);
  }
}
