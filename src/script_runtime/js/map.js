/** @file `job.map`: validates its arguments, and sends its items when the run returns its marker. */

import { expectString, readOptions } from "./arguments.js";
import { ChunkBuffer, addAll, isIterable } from "./chunks.js";
import { buildStatement } from "./db.js";
import { toJson } from "./json.js";
import { makeCall } from "./operations.js";

/** @typedef {import("./run.js").Run} Run */

const OPTIONS = ["map", "onMapped", "reduce", "concurrency", "retries", "onError"];

/**
 * @param {import("./run.js").Script} script
 * @param {unknown} value A function of the script, or its name.
 * @param {string} option The option's name, which is also the default function name.
 * @param {boolean} isRequired
 */
function resolveFunctionName(script, value, option, isRequired) {
  const isFunction = typeof value === "function";
  const name = expectString(isFunction ? script.getFunctionName(value) : (value ?? option), `the option ${option}`);
  const found = script.findFunction(name);
  if (found && (!isFunction || value === found)) return name;
  if (value === undefined && !isRequired) return null;
  const location = script.isModule ? "among the module's exports" : "at the script's top level";
  throw new ReferenceError(`job.map needs a function named "${name}" ${location}, for its ${option} step`);
}

/**
 * @param {any} value
 * @param {string} option
 * @param {number} minimum
 */
function expectCount(value, option, minimum) {
  if (value === undefined || (Number.isInteger(value) && value >= minimum && value < 2 ** 31)) return value;
  throw new TypeError(`the option ${option} must be a whole number, ${minimum} or more`);
}

/**
 * @param {unknown} items
 * @returns {Operation<void>}
 */
function* sendItems(items) {
  const buffer = new ChunkBuffer((array) => ({ MapItems: { items: array } }));
  yield* addAll(() => buffer, items);
  yield* buffer.flush();
}

/** @param {any} query */
function sendItemQuery(query) {
  if (query?.sql === undefined) throw new TypeError("job.map takes an array, an iterable or {sql, args}");
  const { sql, args } = readOptions(query, ["sql", "args"], "the query of job.map");
  return makeCall({ MapQuery: buildStatement(sql, args) });
}

/**
 * @param {Run} run
 * @param {unknown} items
 * @param {unknown} options
 * @returns {() => Operation<Outcome>}
 */
export function prepareMap(run, items, options) {
  const values = readOptions(options, OPTIONS, "job.map");
  const onError = values.on_error ?? "fail";
  if (onError !== "fail" && onError !== "continue") throw new TypeError('the option onError is "fail" or "continue"');
  const json = toJson({
    map: resolveFunctionName(run.script, values.map, "map", true),
    onMapped: resolveFunctionName(run.script, values.on_mapped, "onMapped", false),
    reduce: resolveFunctionName(run.script, values.reduce, "reduce", false),
    concurrency: expectCount(values.concurrency, "concurrency", 1),
    retries: expectCount(values.retries, "retries", 0),
    continueOnError: onError === "continue",
  });
  const sendOperation = isIterable(run, items) ? sendItems(items) : sendItemQuery(items);
  return function* () {
    yield* sendOperation;
    return { kind: "map", json };
  };
}

/**
 * Makes `length` and `[0]` of a reduce function's `results` throw. As `undefined`, they would end a counting loop at
 * once, with an empty total.
 * @param {object} results
 * @param {string} alternatives
 */
export function forbidIndexing(results, alternatives) {
  const get = () => {
    throw new TypeError(`results has no length or index, as it is read in pages: use ${alternatives}`);
  };
  return Object.defineProperties(results, { length: { get }, 0: { get } });
}
