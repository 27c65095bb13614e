/**
 * @file Executes operations: synchronously for classic scripts, and asynchronously for ES modules.
 *
 * An operation is a generator that yields a call to the daemon or a callback, and is resumed with its value. Each
 * function of the script API is therefore written once for both forms.
 */

import { sendCall, toError } from "./calls.js";
import { host } from "./host.js";
import { toJson } from "./json.js";
import { getCurrentScope } from "./run.js";

/** @typedef {import("./run.js").Run} Run */
/** @typedef {import("./run.js").Scope} Scope */

/**
 * The operation that makes one call.
 * @param {Call} call
 * @returns {Operation}
 */
export function* makeCall(call) {
  return yield call;
}

/**
 * @template T
 * @param {Operation<T>} operation
 * @returns {T}
 */
export function executeSync(operation) {
  let step = operation.next();
  while (!step.done) {
    let value;
    try {
      value = typeof step.value === "function" ? step.value() : host.call(toJson(step.value));
    } catch (error) {
      step = operation.throw(error);
      continue;
    }
    step = operation.next(value);
  }
  return step.value;
}

/**
 * @template T
 * @param {Run} run
 * @param {Operation<T>} operation
 * @returns {Promise<T>}
 */
export async function executeAsync(run, operation) {
  let step = operation.next();
  while (!step.done) {
    let value;
    try {
      value = await (typeof step.value === "function" ? step.value() : sendCall(run, step.value));
    } catch (reason) {
      step = operation.throw(toError(reason));
      continue;
    }
    step = operation.next(value);
  }
  return step.value;
}

/**
 * Returns the scope of an operation that is started through the `db`, `tx` or `job` of `boundScope`. Inside the callback
 * of a transaction, that is the transaction.
 * @param {Scope} boundScope
 */
function resolveScope(boundScope) {
  let ancestor = getCurrentScope();
  while (ancestor && ancestor !== boundScope) ancestor = ancestor.parent;
  let scope = (ancestor && getCurrentScope()) ?? boundScope;
  while (scope !== boundScope && scope.state === "committed") scope = scope.parent ?? boundScope;
  // The remaining statements of a callback whose transaction failed must not commit by themselves.
  if (scope.state && scope.state !== "open") throw new Error(`the transaction has been ${scope.state}`);
  return scope;
}

/**
 * Executes an operation after the earlier operations of its scope, since a run has at most one connection.
 * @template T
 * @param {Scope} boundScope
 * @param {(scope: Scope) => Operation<T>} createOperation Is called at once, so that it reads the current arguments.
 * @returns {Promise<T>}
 */
export async function executeInOrder(boundScope, createOperation) {
  const scope = resolveScope(boundScope);
  const operation = createOperation(scope);
  const { run, lastOperation } = scope;
  // A handler on this function's own promise would hide an unhandled rejection.
  const { promise, resolve } = /** @type {PromiseWithResolvers<void>} */ (Promise.withResolvers());
  scope.lastOperation = promise;
  run.pendingCount++;
  try {
    if (lastOperation) await lastOperation;
    return await executeAsync(run, operation);
  } finally {
    if (scope.lastOperation === promise) scope.lastOperation = undefined;
    resolve();
    run.decrementPendingCount();
  }
}
