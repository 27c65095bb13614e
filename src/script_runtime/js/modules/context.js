/**
 * @file The context that an ES module's functions receive, and the `results` of its reduce functions.
 *
 * A context's members are bound to its run, so they stay correct in a callback that another run's code invokes.
 */

import { expectMillis, rejectExtraArguments, withSignature } from "../arguments.js";
import { sendCall, toError } from "../calls.js";
import { STATEMENT_OPERATIONS, executeTransaction } from "../db.js";
import { JOB_OPERATIONS, buildSourceCall, buildWaitCall, createBaseJob } from "../job.js";
import { createLogger } from "../log.js";
import { forbidIndexing } from "../map.js";
import { executeAsync, executeInOrder, makeCall } from "../operations.js";
import { callInScope } from "../run.js";
import { startTimer } from "../timers.js";
import { AbortController } from "../web.js";

/** @typedef {import("../run.js").Run} Run */
/** @typedef {import("../run.js").Scope} Scope */

/**
 * @param {any} object Receives a method for each of `definitions`.
 * @param {string} objectName
 * @param {Record<string, import("../job.js").OperationDefinition>} definitions
 * @param {Scope} scope
 */
function addMethods(object, objectName, definitions, scope) {
  for (const name in definitions) {
    const [parameters, createOperation] = definitions[name];
    object[name] = (/** @type {unknown[]} */ ...args) =>
      executeInOrder(scope, () => {
        if (args.length > parameters.length) rejectExtraArguments(`${objectName}.${name}`, parameters, args);
        return createOperation(scope.run, ...args);
      });
  }
  return object;
}

/**
 * Calls `callback` in a new transaction scope, and waits for the statements that it has started but not awaited.
 * @param {Scope} parent
 * @param {Function} callback
 */
async function callInTransaction(parent, callback) {
  /** @type {Scope} */
  const scope = { run: parent.run, parent, state: "open" };
  try {
    const value = await callInScope(scope, () => callback(createDb(scope)));
    while (scope.lastOperation) await scope.lastOperation;
    scope.state = "committed";
    return value;
  } catch (error) {
    scope.state = "rolled back";
    await scope.lastOperation;
    throw error;
  }
}

/**
 * @param {Scope} boundScope
 * @returns {pgjobd.Database}
 */
function createDb(boundScope) {
  const transaction = (/** @type {unknown[]} */ ...args) =>
    executeInOrder(boundScope, (scope) => {
      rejectExtraArguments("db.transaction", ["fn"], args);
      const [callback] = args;
      if (typeof callback !== "function") throw new TypeError("db.transaction takes a function");
      return executeTransaction(scope.run, () => callInTransaction(scope, callback));
    });
  return addMethods({ transaction }, "db", STATEMENT_OPERATIONS, boundScope);
}

/**
 * `job.wait`. The call is sent after the run's earlier operations, but later ones do not wait for its reply.
 * @param {Run} run
 * @param {unknown} id
 * @param {unknown} timeout
 */
async function waitForRun(run, id, timeout) {
  const call = buildWaitCall(id, timeout);
  // eslint-disable-next-line require-yield -- the operation only takes its turn
  const { reply } = await executeInOrder(run.scope, function* () {
    return { reply: sendCall(run, call) };
  });
  try {
    return await reply;
  } catch (reason) {
    throw toError(reason);
  }
}

/**
 * @param {Run} run
 * @param {unknown} name
 */
async function* iterateSourceRows(run, name) {
  for (let number = 1; ; number++) {
    const rows = await executeInOrder(run.scope, () => makeCall(buildSourceCall(name, number)));
    if (rows === null) return;
    for (const row of rows) yield row;
  }
}

/**
 * @param {Run} run
 * @returns {pgjobd.Job}
 */
function createJob(run) {
  const job = addMethods(createBaseJob(() => run), "job", JOB_OPERATIONS, run.scope);
  job.sleep = withSignature("job.sleep", ["ms"], async (millis) => {
    const delay = expectMillis(millis, "the argument of job.sleep");
    await new Promise((resolve) => startTimer(run, () => resolve(undefined), delay, false));
  });
  job.wait = withSignature("job.wait", ["id", "timeoutMs"], (id, timeout) => waitForRun(run, id, timeout));
  job.sourceRows = withSignature("job.sourceRows", ["name"], (name) => iterateSourceRows(run, name));
  return job;
}

/**
 * The members are created on first use, since most runs need few of them.
 * @param {Run} run
 * @returns {Context}
 */
export function createContext(run) {
  /** @type {{db?: pgjobd.Database, job?: pgjobd.Job, logger?: pgjobd.Logger}} */
  const members = {};
  return {
    get db() {
      return (members.db ??= createDb(run.scope));
    },
    get job() {
      return (members.job ??= createJob(run));
    },
    get logger() {
      return (members.logger ??= createLogger(() => run));
    },
    get signal() {
      return (run.abortController ??= new AbortController()).signal;
    },
  };
}

/**
 * Each loop starts at the first result, as with an array.
 * @param {Run} run
 */
export function createResults(run) {
  async function* iterateResults() {
    for (let from = 0; ; ) {
      const page = await executeAsync(run, makeCall({ Results: { from } }));
      if (page.length === 0) return;
      from += page.length;
      for (const result of page) yield result;
    }
  }
  const alternatives = "for await\u2026of or await results.toArray()";
  const results = {
    [Symbol.asyncIterator]: iterateResults,
    toArray: () => Array.fromAsync(iterateResults()),
    toJSON() {
      throw new TypeError(`results is read asynchronously: use ${alternatives}`);
    },
  };
  return forbidIndexing(results, alternatives);
}
