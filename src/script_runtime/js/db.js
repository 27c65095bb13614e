/** @file The operations of `db`, and the conversion of JavaScript values to a statement's arguments. */

import { expectString } from "./arguments.js";
import { flushOutput } from "./chunks.js";
import { toJson } from "./json.js";

/** @typedef {import("./run.js").Run} Run */

/**
 * Returns PostgreSQL's text form of `value`.
 * @param {unknown} value
 * @returns {string}
 */
function toText(value) {
  if (typeof value === "function" || typeof value === "symbol") {
    throw new TypeError(`a ${typeof value} cannot be a statement's argument`);
  }
  if (typeof value !== "object") return String(value);
  if (value instanceof Date) return value.toISOString();
  if (value instanceof ArrayBuffer) return toText(new Uint8Array(value));
  if (value instanceof Uint8Array) return `\\x${value.toHex()}`;
  return toJson(value);
}

/**
 * @param {unknown} value
 * @returns {string}
 */
function toArrayLiteral(value) {
  if (value === null || value === undefined) return "NULL";
  if (Array.isArray(value)) return `{${Array.from(value, toArrayLiteral).join(",")}}`;
  return `"${toText(value).replace(/["\\]/g, "\\$&")}"`;
}

/**
 * @param {unknown} value
 * @returns {Arg}
 */
function toArg(value) {
  if (value === null || value === undefined) return "Null";
  if (Array.isArray(value)) return { Array: { json: toJson(value), literal: toArrayLiteral(value) } };
  return { Text: toText(value) };
}

/**
 * @param {unknown} sql
 * @param {unknown} args
 * @returns {Statement}
 */
export function buildStatement(sql, args) {
  if (!Array.isArray((args ??= []))) throw new TypeError("a statement's arguments must be an array, such as [id]");
  return { sql: expectString(sql, "the SQL"), args: Array.from(/** @type {unknown[]} */ (args), toArg) };
}

/**
 * @param {Run} run
 * @param {Call} call
 * @returns {Operation}
 */
export function* callDatabase(run, call) {
  if (run.databaseError) throw new TypeError(run.databaseError);
  return yield call;
}

/**
 * Commits if `callback` succeeds, and otherwise rolls back, together with the checkpoint and rows that it has written.
 * @param {Run} run
 * @param {() => unknown} callback
 * @returns {Operation}
 */
export function* executeTransaction(run, callback) {
  const { checkpoint } = run;
  // Emitted rows belong to the transaction in which the daemon receives them.
  yield* flushOutput(run);
  yield* callDatabase(run, "Begin");
  let isOpen = true;
  try {
    const value = yield callback;
    yield* flushOutput(run);
    isOpen = false;
    yield "Commit";
    return value;
  } catch (error) {
    run.checkpoint = checkpoint;
    run.output = undefined;
    try {
      if (isOpen) yield "Rollback";
    } catch {
      // The connection is lost, which also rolls back, and `error` is the more specific cause.
    }
    throw error;
  }
}

/** @type {Record<string, import("./job.js").OperationDefinition>} */
export const STATEMENT_OPERATIONS = {
  query: [["sql", "args"], (run, sql, args) => callDatabase(run, { Query: buildStatement(sql, args) })],
  execute: [["sql", "args"], (run, sql, args) => callDatabase(run, { Execute: buildStatement(sql, args) })],
};
