/** @file The content of a request or a response, which can be read once. Scripts never get a `BodyContent`. */

import { Blob, ReadableStream, URLSearchParams, encodeUtf8, isStreamDisturbed } from "../web.js";
import { FormData } from "./form_data.js";
import { encodeForm } from "./form_encoding.js";
import { createByteStream, createProxyStream, readStream } from "./streams.js";

/** @import { Bytes, ByteStream } from "./streams.js" */
/** @typedef {Bytes | InstanceType<typeof Blob>} BufferedSource */

export class BodyContent {
  /**
   * Null once it is read or has moved to `#stream`.
   * @type {BufferedSource | null}
   */
  #source = null;
  /**
   * Created at the first call of `getStream`, unless the content was given as a stream.
   * @type {ByteStream | null}
   */
  #stream = null;
  #isConsumed = false;

  /** @param {BufferedSource | ByteStream} source Bytes become the property of this object. */
  constructor(source) {
    if (source instanceof Uint8Array) {
      // A script can reach the whole buffer of the bytes that it reads.
      this.#source = source.length === source.buffer.byteLength ? source : source.slice();
    } else if (source instanceof Blob) {
      this.#source = source;
    } else {
      this.#stream = source;
    }
  }

  get isUsed() {
    return this.#isConsumed || (this.#stream !== null && isStreamDisturbed(this.#stream));
  }

  /** @param {string} owner "request" or "response". */
  assertUsable(owner) {
    if (this.isUsed) throw new TypeError(`the ${owner}'s body has already been read`);
    if (this.#stream?.locked) throw new TypeError(`the ${owner}'s body is locked to a reader`);
  }

  getStream() {
    if (this.#stream !== null) return this.#stream;
    const source = this.#source ?? new Uint8Array();
    this.#source = null;
    this.#stream = source instanceof Uint8Array ? createByteStream(source) : source.stream();
    // As if the content had been read through the stream, which leaves it disturbed and locked.
    if (this.#isConsumed) this.#stream.getReader().read();
    return this.#stream;
  }

  /** Marks the content as used. The result is null if the content is in `#stream`. */
  #takeSource() {
    const source = this.#source;
    this.#source = null;
    this.#isConsumed = true;
    return source;
  }

  /**
   * Returns a promise only if the content is a stream or a `Blob`.
   * @param {AbortSignal | null} [signal]
   * @returns {Bytes | Promise<Bytes>}
   */
  read(signal) {
    const source = this.#takeSource();
    if (source === null) return readStream(this.getStream(), signal);
    return source instanceof Uint8Array ? source : source.arrayBuffer().then((buffer) => new Uint8Array(buffer));
  }

  /** Moves the content to a new object, and marks this one as used. */
  transfer() {
    return new BodyContent(this.#takeSource() ?? createProxyStream(this.getStream()));
  }

  clone() {
    const source = this.#source;
    if (source !== null) return new BodyContent(source instanceof Uint8Array ? source.slice() : source);
    const [ownBranch, clonedBranch] = this.getStream().tee();
    this.#stream = ownBranch;
    return new BodyContent(clonedBranch);
  }
}

/**
 * Converts the `body` that a script passed, and sets its default content-type in `headers` unless they have one.
 * @param {unknown} body
 * @param {import("./headers.js").Headers} headers
 */
export function extractContent(body, headers) {
  if (body === undefined || body === null) return null;
  const { source, type } = convertBody(body);
  if (type && !headers.has("content-type")) headers.set("content-type", type);
  return new BodyContent(source);
}

/** @type {(body: unknown) => {source: BufferedSource | ByteStream, type?: string}} */
function convertBody(body) {
  if (typeof body !== "object") return { source: encodeUtf8(String(body)), type: "text/plain;charset=UTF-8" };
  if (ArrayBuffer.isView(body)) return { source: new Uint8Array(body.buffer, body.byteOffset, body.byteLength).slice() };
  if (body instanceof ArrayBuffer) return { source: new Uint8Array(body).slice() };
  if (body instanceof FormData) return encodeForm(body);
  if (body instanceof Blob) return { source: body, type: body.type };
  if (body instanceof URLSearchParams) {
    return { source: encodeUtf8(String(body)), type: "application/x-www-form-urlencoded;charset=UTF-8" };
  }
  if (body instanceof ReadableStream) {
    if (body.locked || isStreamDisturbed(body)) throw new TypeError("the body's stream is locked or has been read");
    return { source: body };
  }
  throw new TypeError(
    "a body is a string, bytes, URLSearchParams, FormData, a Blob or a ReadableStream; use JSON.stringify to send an object",
  );
}
