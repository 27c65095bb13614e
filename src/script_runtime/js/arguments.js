/** @file Validates the arguments of the script API's functions. */

import { getCurrentRun } from "./run.js";

/**
 * @param {unknown} value
 * @param {string} description
 */
export function expectString(value, description) {
  if (typeof value !== "string") throw new TypeError(`${description} must be a string, not ${typeof value}`);
  return value;
}

/**
 * @param {unknown} value
 * @param {string} description
 */
export function expectMillis(value, description) {
  if (typeof value !== "number" || !(value >= 0 && value <= Number.MAX_SAFE_INTEGER)) {
    throw new TypeError(`${description} must be a number of milliseconds, 0 or more`);
  }
  return Math.ceil(value);
}

/** @param {string} name */
const toSnakeCase = (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

/**
 * Returns the options that have a value, keyed by their names in snake_case.
 * @param {unknown} options
 * @param {string[]} knownNames In camelCase.
 * @param {string} functionName
 * @returns {Record<string, any>}
 */
export function readOptions(options, knownNames, functionName) {
  // A Date or a Map has no enumerable properties, and would be read as no options.
  const type = Object.prototype.toString.call((options ??= {})).slice("[object ".length, -1);
  if (type !== "Object") throw new TypeError(`the options of ${functionName} must be an object, not ${type}`);
  const entries = Object.entries(/** @type {object} */ (options)).map(([name, value]) => {
    if (knownNames.some((known) => toSnakeCase(known) === toSnakeCase(name))) return [toSnakeCase(name), value];
    throw new TypeError(`${functionName} has no option "${name}"; its options are ${knownNames.join(", ")}`);
  });
  /** @type {Record<string, any>} */
  const values = {};
  for (const [name, value] of entries) {
    if (value === undefined || value === null) continue;
    if (Object.hasOwn(values, name)) throw new TypeError(`${functionName} got the option "${name}" in two spellings`);
    values[name] = value;
  }
  return values;
}

/**
 * Returns whether `args` come from `forEach` or `map`, as in `rows.forEach(job.emit)`. A collection passes the value,
 * its key and itself. An iterator passes the value and a counter that starts at 0.
 * @param {string} functionName
 * @param {any[]} args
 */
function isIterationCallback(functionName, args) {
  if (args.length === 3) return typeof args[2]?.forEach === "function";
  const counters = (getCurrentRun().callbackCounters ??= new Map());
  if (args.length !== 2 || (args[1] !== 0 && args[1] !== counters.get(functionName))) return false;
  counters.set(functionName, args[1] + 1);
  return true;
}

/**
 * Throws if `args` has a value beyond `parameters`. The error shows keys or a type, since a value may be a credential.
 * @param {string} functionName
 * @param {string[]} parameters
 * @param {unknown[]} args
 */
export function rejectExtraArguments(functionName, parameters, args) {
  if (args.length <= parameters.length) return;
  const index = args.findIndex((value, index) => index >= parameters.length && value !== undefined && value !== null);
  if (index < 0 || (parameters.length === 1 && isIterationCallback(functionName, args))) return;
  const extra = args[index];
  const keys = typeof extra === "object" && !Array.isArray(extra) ? Object.keys(/** @type {object} */ (extra)) : [];
  const description = keys.length > 0 ? `{${keys.slice(0, 10).join(", ")}}` : `of type ${typeof extra}`;
  const signature = `${functionName}(${parameters.join(", ")})`;
  throw new TypeError(`${signature} got an unexpected argument ${index + 1}, ${description}`);
}

/**
 * Wraps `implementation` in a function that rejects extra arguments.
 * @param {string} functionName
 * @param {string[]} parameters
 * @param {(...args: any[]) => any} implementation
 * @returns {(...args: any[]) => any}
 */
export function withSignature(functionName, parameters, implementation) {
  return (...args) => {
    rejectExtraArguments(functionName, parameters, args);
    return implementation(...args);
  };
}
