/** @file The web globals, which both script forms have. */

import { op_now } from "ext:core/ops";
import { hmacSha256, sha256 } from "./crypto.js";
import { fetch } from "./fetch/fetch.js";
import { FormData } from "./fetch/form_data.js";
import { Headers } from "./fetch/headers.js";
import { Request } from "./fetch/request.js";
import { Response } from "./fetch/response.js";
import { clearTimer, createTimeoutSignal, setInterval, setTimeout } from "./timers.js";
import { AbortSignal, DENO_GLOBALS, crypto } from "./web.js";

// Deno's own version starts a timer that belongs to no run.
AbortSignal.timeout = createTimeoutSignal;

// These are own, bound methods, so that `const { randomUUID } = crypto` works.
const { getRandomValues, randomUUID } = crypto;
Object.assign(crypto, { sha256, hmacSha256 });
Object.assign(crypto, { getRandomValues: getRandomValues.bind(crypto), randomUUID: randomUUID.bind(crypto) });

/** Deno's `performance` is not used, because it retains marks between runs. */
const performance = {
  now() {
    const secondsAndNanos = new Uint32Array(2);
    op_now(new Uint8Array(secondsAndNanos.buffer));
    return secondsAndNanos[0] * 1e3 + secondsAndNanos[1] / 1e6;
  },
};

export const WEB_GLOBALS = {
  ...DENO_GLOBALS,
  fetch,
  FormData,
  Headers,
  Request,
  Response,
  setTimeout,
  setInterval,
  clearTimeout: clearTimer,
  clearInterval: clearTimer,
  performance,
};

/**
 * Defines `values` on the global object as non-enumerable properties, like the standard globals.
 * @param {Record<string, unknown>} values
 */
export function defineGlobals(values) {
  for (const [name, value] of Object.entries(values)) {
    Object.defineProperty(globalThis, name, { value, writable: true, configurable: true, enumerable: false });
  }
}
