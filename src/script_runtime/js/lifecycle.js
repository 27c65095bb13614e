/**
 * @file Takes a run from its function's return value to its end.
 *
 * A run ends when that value has settled, its operations have ended and the microtask queue is empty. Its timers and
 * calls end with it.
 */

import { core } from "ext:core/mod.js";
import { hasPendingCalls, rejectPendingCalls } from "./calls.js";
import { addAll, flushOutput, getOutputBuffer, isIterable } from "./chunks.js";
import { describeThrown, getOwnFrames, recordThrow, toFrames } from "./errors.js";
import { formatValue } from "./format.js";
import { host } from "./host.js";
import { toOptionalJson } from "./json.js";
import { executeAsync, executeSync } from "./operations.js";
import { callInScope, getCurrentScope } from "./run.js";
import { DOMException } from "./web.js";

/** @typedef {import("./run.js").Run} Run */

// A script may replace these globals with polyfills.
const { Map, Promise } = globalThis;

/** The values of `step`, as ../engine.rs passes them. */
export const Step = Object.freeze({ START: 0, ON_MAPPED: 1, REDUCE: 2 });

const NEVER_SETTLES = "the returned promise can never settle: nothing is left that could resolve or reject it";

/** @type {Map<number, Run>} The runs that have not ended, by key. */
const activeRuns = new Map();
/** @type {PromiseWithResolvers<void> | undefined} */
let microtasksDrained;

const waitForMicrotasks = () => (microtasksDrained ??= Promise.withResolvers()).promise;

/** The engine calls this when the microtask queue is empty. Returns whether that has queued more microtasks. */
export function notifyMicrotasksDrained() {
  const waiters = microtasksDrained;
  microtasksDrained = undefined;
  waiters?.resolve();
  return waiters !== undefined;
}

/** @param {Run} run */
async function waitUntilIdle(run) {
  await waitForMicrotasks();
  while (run.pendingCount > 0) {
    await new Promise((resolve) => (run.onIdle = () => resolve(undefined)));
    await waitForMicrotasks();
  }
}

/**
 * @param {string} error
 * @returns {Outcome}
 */
const buildFailure = (error) => ({ kind: "failed", error });

/** @param {Run} run */
function findUnhandledRejection(run) {
  if (!run.unhandledRejections?.size) return undefined;
  return buildFailure(describeThrown(run, run.unhandledRejections.values().next().value, "unhandled rejection: "));
}

/**
 * @param {Run} run
 * @param {any} value What the step's function returned.
 * @param {number} step
 * @returns {Operation<Outcome>}
 */
function* buildOutcome(run, value, step) {
  if (value?.success === false) {
    const json = toOptionalJson(value);
    const error = formatValue(value.message ?? "the script returned success: false");
    // The script's own message is more useful than an error about the size of its result.
    return { kind: "failed", error, json: json && host.findSizeError("result", json) ? undefined : json };
  }
  /** @type {Outcome} */
  let outcome = { kind: "succeeded" };
  if (run.marker && run.marker.value === value) {
    outcome = yield* run.marker.buildOutcome();
  } else {
    if (step !== Step.ON_MAPPED) {
      if (run.batch.isDataset) yield* emitDatasetRows(run, value);
      else outcome.json = toOptionalJson(value);
    }
    // A success would report work as complete that was never started.
    const kind = run.marker?.value.kind;
    if (kind) throw new TypeError(`job.${kind} does nothing unless its value is returned: write return job.${kind}(\u2026)`);
  }
  const description = outcome.kind === "resume" ? "checkpoint" : "result";
  const sizeError = outcome.json && outcome.kind !== "map" && host.findSizeError(description, outcome.json);
  if (sizeError) return buildFailure(`${run.script.name}: ${sizeError}`);
  if (run.output) yield* flushOutput(run);
  return outcome;
}

/**
 * Throws unless `rows` is iterable, since treating another value as no rows would empty the dataset's cache.
 * @param {Run} run
 * @param {unknown} rows
 */
function emitDatasetRows(run, rows) {
  if (isIterable(run, rows)) return addAll(() => getOutputBuffer(run), rows);
  const type = rows === null ? "null" : typeof rows;
  throw new TypeError(`a dataset must return an array or another iterable of rows, not ${type}`);
}

/**
 * @param {Run} run
 * @param {unknown} returnedValue
 * @param {number} step
 */
async function completeRun(run, returnedValue, step) {
  let outcome;
  try {
    const value = await returnedValue;
    await waitUntilIdle(run);
    if (run.hasEnded) return;
    outcome = findUnhandledRejection(run);
    if (!outcome) {
      // This can execute the script's code again: getters, `toJSON` and iterators.
      const operation = buildOutcome(run, value, step);
      outcome = run.script.isModule ? await executeAsync(run, operation) : executeSync(operation);
    }
  } catch (error) {
    if (run.hasEnded) return;
    outcome = buildFailure(describeThrown(run, error));
  }
  await waitUntilIdle(run);
  endRun(run, (outcome.kind !== "failed" && findUnhandledRejection(run)) || outcome);
}

/**
 * @param {Run} run
 * @param {Outcome} outcome
 */
function endRun(run, { kind, json, error }) {
  if (run.hasEnded) return;
  run.hasEnded = true;
  activeRuns.delete(run.key);
  run.timerIds?.forEach((timerId) => core.cancelTimer(timerId));
  rejectPendingCalls(run);
  host.completeRun(run.key, kind, json, error, Math.max(run.logLineCount - host.maxLogLines, 0));
}

/**
 * If `callEntry` throws, the engine catches the exception, which gives it the location, and calls `failStart`.
 * @param {Run} run
 * @param {number} step
 * @param {() => unknown} callEntry
 */
export function startRun(run, step, callEntry) {
  activeRuns.set(run.key, run);
  callInScope(run.scope, () => void completeRun(run, callEntry(), step));
}

/**
 * @param {number} key
 * @param {unknown} thrownValue
 * @param {Parameters<typeof toFrames>[0]} positions
 */
export function failStart(key, thrownValue, positions) {
  const run = /** @type {Run} */ (activeRuns.get(key));
  recordThrow(run, thrownValue, toFrames(positions));
  callInScope(run.scope, () => void completeRun(run, Promise.reject(thrownValue), Step.START));
}

/**
 * Fails the current run for an exception in a timer, an event listener or a queued microtask.
 * @param {unknown} thrownValue
 */
export function failCurrentRun(thrownValue) {
  const run = getCurrentScope()?.run;
  if (run && !run.hasEnded) endRun(run, buildFailure(describeThrown(run, thrownValue, "uncaught exception: ")));
}

/** The engine calls this when its event loop is idle and no other run can start. Fails a run that awaits nothing. */
export function failDeadlockedRuns() {
  if (hasPendingCalls()) return;
  for (const run of [...activeRuns.values()]) {
    endRun(run, findUnhandledRejection(run) ?? buildFailure(`${run.script.name}: ${NEVER_SETTLES}`));
  }
}

/**
 * Ends a run that has been canceled or has timed out, and aborts its `signal`.
 * @param {number} key
 */
export function abortRun(key) {
  const run = activeRuns.get(key);
  if (!run) return;
  endRun(run, buildFailure("the run was aborted"));
  const reason = new DOMException("the run was canceled or has timed out", "AbortError");
  callInScope(run.scope, () => run.abortController?.abort(reason));
}

/** @type {WeakMap<Promise<unknown>, Run>} The run in whose scope each unhandled promise was rejected. */
const runsByRejection = new WeakMap();

/**
 * V8 calls this when `promise` is rejected without a handler, and again if it gets one later.
 * @param {Promise<unknown>} promise
 * @param {boolean} isHandled
 * @param {unknown} reason
 */
export function trackRejection(promise, isHandled, reason) {
  if (isHandled) return void runsByRejection.get(promise)?.unhandledRejections?.delete(promise);
  const run = getCurrentScope()?.run;
  if (!run || run.hasEnded) return;
  runsByRejection.set(promise, run);
  (run.unhandledRejections ??= new Map()).set(promise, reason);
  if (!(reason instanceof Error)) recordThrow(run, reason, getOwnFrames(new Error()));
}
