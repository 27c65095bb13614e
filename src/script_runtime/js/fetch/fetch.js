/** @file `fetch`. The daemon checks the host, performs the request and buffers the response. */

import { readOptions, rejectExtraArguments } from "../arguments.js";
import { sendRequest } from "../http.js";
import { AbortSignal } from "../web.js";
import { getUsableContent } from "./body.js";
import { Headers } from "./headers.js";
import { Request, getSignal } from "./request.js";
import { createFetchedResponse } from "./response.js";

/** Standard options that have no effect without a page, a cache, cookies or streamed requests. */
const NO_OP_OPTIONS = ["cache", "credentials", "duplex", "keepalive", "mode", "priority", "referrerPolicy"];
const OPTIONS = ["method", "headers", "body", "redirect", "signal", ...NO_OP_OPTIONS];

/**
 * Throws on an unknown option. `Request` ignores those, because libraries pass their own options through it.
 * @param {unknown} options
 */
function validateOptions(options) {
  if (options === undefined || options === null || options instanceof Request) return;
  const isPlainObject = Object.getPrototypeOf(options) === Object.prototype;
  if (isPlainObject && Object.keys(options).every((name) => OPTIONS.includes(name))) return;
  if (options instanceof AbortSignal || options instanceof Headers) {
    throw new TypeError("the options of fetch must be an object such as {headers, signal}");
  }
  readOptions(options, OPTIONS, "fetch");
}

/**
 * @param {unknown} input A URL or a `Request`.
 * @param {import("./request.js").RequestOptions | null} [options]
 * @param {unknown[]} extra
 */
export async function fetch(input, options, ...extra) {
  if (extra.length > 0) rejectExtraArguments("fetch", ["url", "options"], [input, options, ...extra]);
  validateOptions(options);
  const request = new Request(input, options);
  const signal = getSignal(request);
  const { url, method, redirect } = request;
  // Only a stream or a Blob is awaited, so that other requests reach the daemon in the order of the calls.
  const content = getUsableContent(request)?.read(signal);
  const body = content instanceof Promise ? await content : content;
  signal?.throwIfAborted();
  const response = await sendRequest({ url, method, headers: [...request.headers.entries()], redirect }, body, signal);
  return createFetchedResponse(response, method);
}
