/** @file The web APIs that Deno's extensions implement, with the types of TypeScript's library. */

import { core } from "ext:core/mod.js";
import * as url from "ext:deno_web/00_url.js";
import * as domException from "ext:deno_web/01_dom_exception.js";
import * as event from "ext:deno_web/02_event.js";
import * as abortSignal from "ext:deno_web/03_abort_signal.js";
import * as base64 from "ext:deno_web/05_base64.js";
import * as streams from "ext:deno_web/06_streams.js";
import * as encoding from "ext:deno_web/08_text_encoding.js";
import * as file from "ext:deno_web/09_file.js";
import * as messagePort from "ext:deno_web/13_message_port.js";
import * as compression from "ext:deno_web/14_compression.js";
import * as webCrypto from "ext:deno_crypto/00_crypto.js";

/** @type {typeof globalThis} */
const exported = { ...url, ...domException, ...abortSignal, ...streams, ...encoding, ...file, ...webCrypto };

export const { AbortController, AbortSignal, Blob, DOMException, File, ReadableStream } = exported;
export const { TextDecoder, TextEncoder, URL, URLSearchParams, crypto } = exported;

// An object URL would outlive its run, and `fetch` cannot read one.
Reflect.deleteProperty(URL, "createObjectURL");
Reflect.deleteProperty(URL, "revokeObjectURL");

// Deno's native operations throw errors by these class names.
for (const name of ["DataError", "InvalidCharacterError", "NotSupportedError", "OperationError", "QuotaExceededError"]) {
  core.registerErrorBuilder(`DOMException${name}`, (/** @type {string} */ message) => new DOMException(message, name));
}

/** @type {(text: string) => Uint8Array<ArrayBuffer>} */
export const encodeUtf8 = core.encode;
/** @type {(bytes: Uint8Array) => string} Drops a byte order mark. */
export const decodeUtf8 = core.decode;
/** @type {(stream: ReadableStream) => boolean} */
export const isStreamDisturbed = streams.isReadableStreamDisturbed;

/**
 * Passes the exceptions of event listeners and queued microtasks to `handler`.
 * @param {(thrownValue: unknown) => void} handler
 */
export function setUncaughtExceptionHandler(handler) {
  core.setReportExceptionCallback(handler);
  // deno_web dispatches an "error" event on this object, and exits unless the dispatch returns false.
  event.saveGlobalThisReference({ dispatchEvent: (/** @type {ErrorEvent} */ { error }) => (handler(error), false) });
}

/** @type {(module: any, names: string) => Record<string, unknown>} */
const pickExports = (module, names) => Object.fromEntries(names.split(/\s+/).map((name) => [name, module[name]]));

export const DENO_GLOBALS = {
  ...pickExports(url, "URL URLSearchParams"),
  ...pickExports(domException, "DOMException"),
  ...pickExports(event, "CustomEvent Event EventTarget"),
  ...pickExports(abortSignal, "AbortController AbortSignal"),
  ...pickExports(base64, "atob btoa"),
  ...pickExports(
    streams,
    `ByteLengthQueuingStrategy CountQueuingStrategy ReadableByteStreamController ReadableStream ReadableStreamBYOBReader
     ReadableStreamBYOBRequest ReadableStreamDefaultController ReadableStreamDefaultReader TransformStream
     TransformStreamDefaultController WritableStream WritableStreamDefaultController WritableStreamDefaultWriter`,
  ),
  ...pickExports(encoding, "TextDecoder TextDecoderStream TextEncoder TextEncoderStream"),
  ...pickExports(file, "Blob File"),
  ...pickExports(messagePort, "structuredClone"),
  ...pickExports(compression, "CompressionStream DecompressionStream"),
  ...pickExports(webCrypto, "Crypto CryptoKey SubtleCrypto crypto"),
};
