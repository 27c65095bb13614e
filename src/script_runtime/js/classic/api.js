/** @file The synchronous `db` and `job` of classic scripts, and the `results` of their reduce functions. */

import { expectMillis, withSignature } from "../arguments.js";
import { STATEMENT_OPERATIONS, executeTransaction } from "../db.js";
import { JOB_OPERATIONS, buildSourceCall, buildWaitCall, createBaseJob } from "../job.js";
import { forbidIndexing } from "../map.js";
import { executeSync, makeCall } from "../operations.js";
import { getCurrentRun } from "../run.js";

const ASYNC_CALLBACK_ERROR =
  "db.transaction takes a synchronous function, as db calls are synchronous; await before or after the transaction";

/** @param {Call} call */
const callDaemon = (call) => executeSync(makeCall(call));

/**
 * @param {string} objectName
 * @param {Record<string, import("../job.js").OperationDefinition>} definitions
 */
function createMethods(objectName, definitions) {
  const entries = Object.entries(definitions).map(([name, [parameters, createOperation]]) => {
    const execute = (/** @type {unknown[]} */ ...args) => executeSync(createOperation(getCurrentRun(), ...args));
    return [name, withSignature(`${objectName}.${name}`, parameters, execute)];
  });
  return Object.fromEntries(entries);
}

/** @param {unknown} callback */
function runTransaction(callback) {
  if (typeof callback !== "function") throw new TypeError("db.transaction takes a function");
  if (Symbol.toStringTag in callback) throw new TypeError(ASYNC_CALLBACK_ERROR);
  const run = getCurrentRun();
  const callSynchronously = () => {
    const value = callback();
    if (typeof value?.then !== "function") return value;
    // The callback's remaining statements would otherwise commit one by one.
    run.databaseError = ASYNC_CALLBACK_ERROR;
    throw new TypeError(ASYNC_CALLBACK_ERROR);
  };
  return executeSync(executeTransaction(run, callSynchronously));
}

/** @param {unknown} name */
function* iterateSourceRows(name) {
  for (let number = 1, rows; (rows = callDaemon(buildSourceCall(name, number))) !== null; number++) yield* rows;
}

/** @type {pgjobd.SyncDatabase} */
export const db = {
  ...createMethods("db", STATEMENT_OPERATIONS),
  transaction: withSignature("db.transaction", ["fn"], runTransaction),
};

/** @type {pgjobd.SyncJob} */
export const job = Object.assign(createBaseJob(getCurrentRun), createMethods("job", JOB_OPERATIONS), {
  sleep: withSignature("job.sleep", ["ms"], (millis) =>
    callDaemon({ Sleep: { millis: expectMillis(millis, "the argument of job.sleep") } }),
  ),
  wait: withSignature("job.wait", ["id", "timeoutMs"], (id, timeout) => callDaemon(buildWaitCall(id, timeout))),
  sourceRows: withSignature("job.sourceRows", ["name"], (name) => iterateSourceRows(name)),
});

/** Each loop and each iterator helper starts at the first result, as with an array. */
export function createResults() {
  // The generator is created for each run, because its prototype is reachable from its iterators.
  function* iterateResults() {
    for (let from = 0, page; (page = callDaemon({ Results: { from } })).length > 0; from += page.length) yield* page;
  }
  /** @type {Record<string, unknown>} */
  const results = { toJSON: () => [...iterateResults()] };
  Object.defineProperty(results, Symbol.iterator, { value: iterateResults });
  for (const helper of Object.getOwnPropertyNames(Iterator.prototype)) {
    if (helper === "constructor") continue;
    results[helper] = (/** @type {unknown[]} */ ...args) => /** @type {any} */ (iterateResults())[helper](...args);
  }
  return forbidIndexing(results, "for\u2026of or results.toArray()");
}

/** The objects of this API that a script can reach only through a return value. */
export const HIDDEN_OBJECTS = [iterateSourceRows.prototype];
