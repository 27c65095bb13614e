/** @file The benchmark tasks, each defined as job source for pgjobd and as a handler function for the peers. */

/**
 * @typedef {{ n: number, [key: string]: any }} Params `n` is the run's 1-based sequence number within a trial.
 * @typedef {(sql: string, values: unknown[]) => Promise<{ rows: any[] }>} Query Executes `sql` as a prepared statement.
 *
 * @typedef {object} Task
 * @property {"sql" | "script"} type
 * @property {string} text The job's source code for pgjobd.
 * @property {(params: Params, query: Query) => any} [handler] The peers' implementation. Workers receive the
 *   function's source code, so the function must not capture variables.
 * @property {(n: number) => Params} [buildParams] Builds the params of run `n`. The default is `{ n }`.
 * @property {(n: number) => number} [getExpectedResult] Returns the expected result of run `n`.
 * @property {boolean} [insertsEffect] Whether run `n` must insert `n` into `effect` exactly once.
 */

/** @type {Task} */
export const noopTask = { type: "script", text: "function run() {}", handler: () => {} };

/** @type {Task} */
export const moduleNoopTask = { ...noopTask, text: "export function run() {}" };

/** @type {Task} */
export const sqlInsertTask = {
  type: "sql",
  text: "insert into effect (n) values ((pgjobd.params() ->> 'n')::integer)",
  handler: async ({ n }, query) => void (await query("insert into effect (n) values ($1)", [n])),
  insertsEffect: true,
};

/** @type {Task} */
export const scriptInsertTask = {
  ...sqlInsertTask,
  type: "script",
  text: `function run({ n }) { db.execute("insert into effect (n) values ($1)", [n]); }`,
};

/** @type {Task} */
export const scriptQueryTask = {
  type: "script",
  text: `function run({ n }) { return db.query("select $1::integer * 2 as twice", [n])[0].twice + 1; }`,
  handler: async ({ n }, query) => (await query("select $1::integer * 2 as twice", [n])).rows[0].twice + 1,
  getExpectedResult: (n) => 2 * n + 1,
};

/** @type {Task} */
export const moduleQueryTask = {
  ...scriptQueryTask,
  text: `export async function run({ n }, { db }) {
    return (await db.query("select $1::integer * 2 as twice", [n]))[0].twice + 1;
  }`,
};

export const LOG_LINE_COUNT = 5;

/** @type {Task} */
export const scriptLogTask = {
  type: "script",
  text: `function run({ n }) {
    for (let line = 1; line <= ${LOG_LINE_COUNT}; line++) logger.info("line {} of run {}", line, n);
    return n;
  }`,
  getExpectedResult: (n) => n,
};

/**
 * Returns `count` consecutive integers, beginning at `start`.
 * @param {number} count
 */
export const createRange = (count, start = 1) => Array.from({ length: count }, (_, index) => start + index);
