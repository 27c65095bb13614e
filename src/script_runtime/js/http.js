/** @file Sends the requests of `fetch` to the daemon, on behalf of the current run. */

import { CallFailure, sendCall } from "./calls.js";
import { getCurrentRun } from "./run.js";

/** Bounds the sockets and buffers that one run can occupy in the daemon. Further requests wait. */
const MAX_REQUESTS_PER_RUN = 64;

/**
 * @typedef {object} FetchResponse
 * @property {string} url
 * @property {boolean} redirected
 * @property {number} status
 * @property {string} status_text
 * @property {[string, string][]} headers
 * @property {Uint8Array<ArrayBuffer>} body
 */

/**
 * The promise is rejected with the reason of `signal`, or with a `TypeError`.
 * @param {{url: string, method: string, headers: string[][], redirect: string}} request
 * @param {Uint8Array | undefined} body
 * @param {AbortSignal | null | undefined} signal
 * @returns {Promise<FetchResponse>}
 */
export async function sendRequest(request, body, signal) {
  const run = getCurrentRun();
  const requests = (run.requests ??= { count: 0, waiters: [] });
  // A classic script's request is completed even if the script does not await it.
  const delaysRunEnd = !run.script.isModule;
  if (delaysRunEnd) run.pendingCount++;
  try {
    if (++requests.count > MAX_REQUESTS_PER_RUN) await new Promise((resolve) => requests.waiters.push(() => resolve(0)));
    signal?.throwIfAborted();
    return await sendCall(run, { Fetch: request }, body, signal);
  } catch (reason) {
    throw reason instanceof CallFailure ? new TypeError(reason.message) : reason;
  } finally {
    requests.count--;
    requests.waiters.shift()?.();
    if (delaysRunEnd) run.decrementPendingCount();
  }
}
