/** @file Stack traces, and the conversion of a thrown value to a run's error. */

import { primordials } from "ext:core/mod.js";
import { formatValue } from "./format.js";
import { host } from "./host.js";

/** @typedef {import("./run.js").Run} Run */
/**
 * @typedef {object} CallSite
 * @property {() => string | null | undefined} getFileName
 * @property {() => string | null} getFunctionName
 * @property {() => number} getLineNumber
 * @property {() => number} getColumnNumber
 */

const MAX_REPORTED_FRAMES = 6;
/** The prefix of the script names of the runtime's own modules, whose frames are omitted. */
const RUNTIME_SCRIPT_PREFIX = "ext:";

/** @type {WeakMap<object, Frame[]>} The frames of each error whose `stack` has been read. */
const framesByError = new primordials.SafeWeakMap();

/**
 * @param {[string | null, string | null | undefined, number, number][]} positions Function, script, line and column.
 * @returns {Frame[]}
 */
export function toFrames(positions) {
  return positions.flatMap(([functionName, scriptName, line, column]) => {
    if (!scriptName || scriptName.startsWith(RUNTIME_SCRIPT_PREFIX)) return [];
    return [{ functionName: functionName || null, location: host.formatLocation(scriptName, line, column) }];
  });
}

/** @param {Frame} frame */
const formatFrame = ({ functionName, location }) => `\n    at ${functionName ? `${functionName} (${location})` : location}`;

/**
 * Returns the `stack` of `error`. V8 calls this when that property is first read.
 * @param {object} error
 * @param {CallSite[]} sites
 */
export function prepareStackTrace(error, sites) {
  const frames = toFrames(
    sites.map((site) => [site.getFunctionName(), site.getFileName(), site.getLineNumber(), site.getColumnNumber()]),
  );
  framesByError.set(error, frames);
  const { prepareStackTrace: customFormatter } = /** @type {any} */ (Error);
  if (typeof customFormatter === "function") return customFormatter(error, sites);
  return primordials.ErrorPrototypeToString(error) + frames.map(formatFrame).join("");
}

/**
 * Returns the script's frames at the point where `value` was constructed, if `value` is an error.
 * @param {any} value
 */
export function getOwnFrames(value) {
  try {
    // Reading `stack` calls `prepareStackTrace`. A DOMException forwards the property to an inner error.
    const stack = value instanceof Error ? value.stack : undefined;
    const frames = framesByError.get(value) ?? parseFrames(stack);
    return frames.length > 0 ? frames : undefined;
  } catch {
    return undefined;
  }
}

/**
 * @param {unknown} stack
 * @returns {Frame[]}
 */
function parseFrames(stack) {
  const matches = typeof stack === "string" ? stack.matchAll(/\n {4}at (?:(\S+) \((.+:\d+:\d+)\)|(.+:\d+:\d+))/g) : [];
  return Array.from(matches, (match) => ({ functionName: match[1] ?? null, location: match[2] ?? match[3] }));
}

/**
 * Records where `value` was thrown, for a value that has no stack of its own.
 * @param {Run} run
 * @param {unknown} value
 * @param {Frame[] | undefined} frames
 */
export function recordThrow(run, value, frames) {
  if (frames?.length && !(run.lastThrow && Object.is(run.lastThrow.value, value))) run.lastThrow = { value, frames };
}

/**
 * Returns `name:line:column: description`, followed by a hint and the script's frames.
 * @param {Run} run
 * @param {unknown} value
 * @param {string} [prefix] Precedes the description.
 */
export function describeThrown(run, value, prefix = "") {
  const throwFrames = run.lastThrow && Object.is(run.lastThrow.value, value) ? run.lastThrow.frames : [];
  const frames = (getOwnFrames(value) ?? throwFrames).slice(0, MAX_REPORTED_FRAMES);
  const description = formatValue(value);
  const hint = host.findHint(description);
  const stack = frames.length === 1 && !frames[0].functionName ? "" : frames.map(formatFrame).join("");
  return `${frames[0]?.location ?? run.script.name}: ${prefix}${description}${hint ? `; ${hint}` : ""}${stack}`;
}
