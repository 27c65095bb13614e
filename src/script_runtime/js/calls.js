/** @file Calls to the daemon that return a promise, and the table in which their replies are matched. */

import { host } from "./host.js";
import { toJson } from "./json.js";

/** @typedef {import("./run.js").Run} Run */

// A script may replace these globals with polyfills.
const { Promise, Set } = globalThis;

/** The reason of a rejected call. Its caller throws an `Error` in its place, whose stack has the script's frames. */
export class CallFailure {
  /**
   * @param {string} message
   * @param {string} [code] The SQLSTATE.
   */
  constructor(message, code) {
    this.message = message;
    this.code = code;
  }
}

const RUN_ENDED = new CallFailure("the run that made this call has ended");
/** Further calls of an ended run never settle, which stops a loop that catches the error and tries again. */
const MAX_LATE_CALLS = 100;

/** @type {Map<number, {run: Run, resolve(value: unknown): void, reject(reason: unknown): void}>} */
const pendingCalls = new Map();

/**
 * Sends `call`. The promise is rejected with a `CallFailure`, or with the reason of `signal`.
 * @param {Run} run
 * @param {Call} call
 * @param {Uint8Array} [body]
 * @param {AbortSignal | null} [signal]
 * @returns {Promise<any>}
 */
export function sendCall(run, call, body, signal) {
  if (run.hasEnded) return ++run.lateCallCount > MAX_LATE_CALLS ? new Promise(() => {}) : Promise.reject(RUN_ENDED);
  const callId = host.startCall(run.key, toJson(call), body);
  (run.callIds ??= new Set()).add(callId);
  const reply = new Promise((resolve, reject) => pendingCalls.set(callId, { run, resolve, reject }));
  if (!signal) return reply;
  const cancel = () => {
    if (pendingCalls.has(callId)) host.cancelCall(run.key, callId);
    takeCall(callId)?.reject(signal.reason);
  };
  signal.addEventListener("abort", cancel);
  return reply.finally(() => signal.removeEventListener("abort", cancel));
}

/** @param {number} callId */
function takeCall(callId) {
  const pendingCall = pendingCalls.get(callId);
  pendingCalls.delete(callId);
  pendingCall?.run.callIds?.delete(callId);
  return pendingCall;
}

/**
 * Handles the daemon's reply, unless the call has been canceled.
 * @param {number} callId
 * @param {unknown} value
 * @param {string} [errorMessage]
 * @param {string} [errorCode]
 */
export function settleCall(callId, value, errorMessage, errorCode) {
  if (errorMessage === undefined) takeCall(callId)?.resolve(value);
  else takeCall(callId)?.reject(new CallFailure(errorMessage, errorCode));
}

/**
 * Rejects the pending calls of the ended `run`, because another run may be awaiting one through a shared promise.
 * @param {Run} run
 */
export function rejectPendingCalls(run) {
  run.callIds?.forEach((callId) => takeCall(callId)?.reject(RUN_ENDED));
}

export const hasPendingCalls = () => pendingCalls.size > 0;

/**
 * Converts a `CallFailure` to an `Error`, and returns any other `reason` unchanged.
 * @param {unknown} reason
 */
export function toError(reason) {
  if (!(reason instanceof CallFailure)) return reason;
  const error = new Error(reason.message);
  return reason.code === undefined ? error : Object.assign(error, { code: reason.code });
}
