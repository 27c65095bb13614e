/** @file Timers, each of which belongs to the run that set it and is canceled when that run ends. */

import { core, primordials } from "ext:core/mod.js";
import { expectMillis } from "./arguments.js";
import { failCurrentRun } from "./lifecycle.js";
import { callInScope, getCurrentRun, getCurrentScope } from "./run.js";
import { AbortController, DOMException } from "./web.js";

/** @typedef {import("./run.js").Run} Run */

const NO_TIMER_ID = 0;

/**
 * @param {Run} run
 * @param {() => void} callback
 * @param {number} millis
 * @param {boolean} isRepeating
 * @returns {number}
 */
export function startTimer(run, callback, millis, isRepeating) {
  if (run.hasEnded) return NO_TIMER_ID;
  const scope = getCurrentScope()?.run === run ? getCurrentScope() : undefined;
  const fire = () => {
    if (!isRepeating) run.timerIds?.delete(timerId);
    try {
      if (!run.hasEnded) callback();
    } catch (error) {
      failCurrentRun(error);
    }
  };
  const timerId = core.queueUserTimer(0, isRepeating, millis, () => callInScope(scope ?? run.scope, fire));
  (run.timerIds ??= new Set()).add(timerId);
  return timerId;
}

/**
 * @param {boolean} isRepeating
 * @returns {(callback: unknown, delay?: unknown, ...args: unknown[]) => number}
 */
const createTimerSetter =
  (isRepeating) =>
  (callback, delay, ...args) => {
    if (typeof callback !== "function") throw new TypeError(`a timer's callback must be a function, not ${typeof callback}`);
    const millis = Math.min(Math.max(Number(delay) || 0, 0), Number.MAX_SAFE_INTEGER);
    return startTimer(getCurrentRun(), () => callback(...args), millis, isRepeating);
  };

export const setTimeout = createTimerSetter(false);
export const setInterval = createTimerSetter(true);

/**
 * Runs of one ES module may clear each other's timers, as a debouncer in its top-level state does.
 * @param {unknown} timerId
 */
export function clearTimer(timerId) {
  if (typeof timerId !== "number" || !(timerId > NO_TIMER_ID)) return;
  getCurrentScope()?.run.timerIds?.delete(timerId);
  core.cancelTimer(timerId);
}

/**
 * `AbortSignal.timeout`. Reading the signal also compares the clock, because no timer fires during the synchronous
 * calls of a classic script.
 * @param {unknown} timeout
 */
export function createTimeoutSignal(timeout) {
  const millis = expectMillis(timeout, "the argument of AbortSignal.timeout");
  const controller = new AbortController();
  let deadline = primordials.DateNow() + millis;
  const abort = () => {
    deadline = Infinity;
    controller.abort(new DOMException("the time limit has passed", "TimeoutError"));
  };
  startTimer(getCurrentRun(), abort, millis, false);
  const { signal } = controller;
  for (const key of ["aborted", "reason", "throwIfAborted"]) {
    const get = () => {
      if (primordials.DateNow() >= deadline) abort();
      return Reflect.get(Object.getPrototypeOf(signal), key, signal);
    };
    primordials.ObjectDefineProperty(signal, key, { get, configurable: true });
  }
  return signal;
}
