/**
 * @file The temporary database of one trial, owned by a non-superuser role, with the table `effect` that jobs write to.
 * Every process and connection of a trial is registered here and is closed before the database is dropped.
 */
import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import pg from "pg";
import { ManagedProcess } from "./process.mjs";
import { waitUntil } from "./polling.mjs";

pg.types.setTypeParser(pg.types.builtins.INT8, Number);

/**
 * @param {AsyncDisposableStack} stack Closes the connection on disposal.
 * @param {string} url
 */
export async function openConnection(stack, url) {
  const client = new pg.Client(url);
  // Connection errors are ignored here because the next query reports them.
  client.on("error", () => {});
  await client.connect();
  stack.defer(() => client.end());
  return client;
}

export class Database {
  /** @type {ManagedProcess[]} */
  #processes = [];

  /** @param {string} adminUrl */
  static async create(adminUrl) {
    await using stack = new AsyncDisposableStack();
    const adminClient = await openConnection(stack, adminUrl);
    const name = `pgjobd_bench_${randomBytes(4).toString("hex")}`;
    const password = randomUUID();
    await adminClient.query(`create role ${name} login password '${password}'`);
    stack.defer(async () => void (await adminClient.query(`drop role ${name}`)));
    await adminClient.query(`create database ${name} owner ${name}`);
    stack.defer(async () => void (await adminClient.query(`drop database ${name} with (force)`)));

    const url = Object.assign(new URL(adminUrl), { username: name, password, pathname: `/${name}` }).href;
    const client = await openConnection(stack, url);
    await client.query("create table effect (n integer, at timestamptz not null default clock_timestamp())");
    const pollingClient = await openConnection(stack, url);
    await pollingClient.query("set enable_seqscan = off; set enable_bitmapscan = off; set enable_sort = off; set jit = off");
    return new Database(stack.move(), name, url, adminClient, client, pollingClient);
  }

  /**
   * @param {AsyncDisposableStack} stack
   * @param {string} name The name of both the database and its owner role.
   * @param {string} url
   * @param {pg.Client} adminClient A superuser connection to another database.
   * @param {pg.Client} client
   * @param {pg.Client} pollingClient A connection that forces index scans, regardless of planner statistics.
   */
  constructor(stack, name, url, adminClient, client, pollingClient) {
    this.stack = stack;
    this.name = name;
    this.url = url;
    this.adminClient = adminClient;
    this.client = client;
    this.pollingClient = pollingClient;
  }

  connect() {
    return openConnection(this.stack, this.url);
  }

  /**
   * @param {string} sql
   * @param {unknown[]} [values]
   */
  async queryRows(sql, values) {
    return (await this.client.query(sql, values)).rows;
  }

  /**
   * Returns the first column of the first row.
   * @param {string} sql
   * @param {unknown[]} [values]
   */
  async queryValue(sql, values) {
    return (await this.client.query({ text: sql, values, rowMode: "array" })).rows[0]?.[0];
  }

  /** Returns the database's clock time in ms since the Unix epoch. */
  getClockMs() {
    return this.queryValue("select date_part('epoch', clock_timestamp()) * 1000");
  }

  /** Keeps the stale statistics and dirty pages that result from loading data out of the measurement. */
  async analyzeAndCheckpoint() {
    await this.client.query("analyze");
    await this.adminClient.query("checkpoint");
  }

  /**
   * Spawns a worker process. `waitUntil` throws if the worker exits before the trial stops the worker.
   * @param {string} program
   * @param {string[]} args
   * @param {NodeJS.ProcessEnv} env
   */
  spawnWorker(program, args, env) {
    const worker = new ManagedProcess(program, args, { env });
    this.#processes.push(worker);
    this.stack.defer(() => worker.stop());
    return worker;
  }

  /**
   * Waits until the SQL expression `condition` is true, and returns that time on the `performance.now` clock.
   * @param {string} condition
   * @param {number} [timeoutSeconds]
   */
  waitUntil(condition, timeoutSeconds) {
    const checkCondition = async () => {
      for (const worker of this.#processes) worker.assertAlive();
      return (await this.pollingClient.query(`select ${condition} as is_met`)).rows[0].is_met;
    };
    return waitUntil(condition, checkCondition, timeoutSeconds);
  }

  /** @returns {Promise<{ n: number, at: number }[]>} Ordered by `at`, in ms since the Unix epoch. */
  listEffects() {
    return this.queryRows("select n, date_part('epoch', at) * 1000 as at from effect order by 2");
  }

  /** @param {number} expectedCount */
  async assertEffects(expectedCount) {
    const [actual] = await this.queryRows("select count(*) as row_count, count(distinct n) as distinct_count from effect");
    assert.deepEqual(
      actual,
      { row_count: expectedCount, distinct_count: expectedCount },
      `expected ${expectedCount} distinct effect rows, got ${JSON.stringify(actual)}`,
    );
  }

  [Symbol.asyncDispose]() {
    return this.stack.disposeAsync();
  }
}
