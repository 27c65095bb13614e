/** @file Conversions between bytes and `ReadableStream`. */

import { ReadableStream } from "../web.js";

/** @typedef {Uint8Array<ArrayBuffer>} Bytes */
/** @typedef {globalThis.ReadableStream<Bytes>} ByteStream */

/**
 * The stream detaches the buffer of `bytes`.
 * @param {Bytes} bytes
 * @returns {ByteStream}
 */
export function createByteStream(bytes) {
  return new ReadableStream({
    type: "bytes",
    start(controller) {
      if (bytes.length > 0) controller.enqueue(bytes);
      controller.close();
    },
  });
}

/**
 * Locks `stream`, and returns a new stream of its chunks.
 * @param {ByteStream} stream
 * @returns {ByteStream}
 */
export function createProxyStream(stream) {
  const reader = stream.getReader();
  return new ReadableStream(
    {
      async pull(controller) {
        const { done, value } = await reader.read();
        if (done) controller.close();
        else controller.enqueue(value);
      },
      cancel: (reason) => reader.cancel(reason),
    },
    { highWaterMark: 0 },
  );
}

/**
 * Concatenates the chunks of `stream`. If `signal` aborts, cancels `stream` and rejects with the signal's reason.
 * @param {ByteStream} stream
 * @param {AbortSignal | null} [signal]
 */
export async function readStream(stream, signal) {
  const reader = stream.getReader();
  /** @param {unknown} reason */
  const cancelStream = (reason) => void reader.cancel(reason).catch(() => {});
  const handleAbort = () => cancelStream(signal?.reason);
  if (signal?.aborted) handleAbort();
  signal?.addEventListener("abort", handleAbort);

  const chunks = [];
  try {
    for (let result = await reader.read(); !result.done; result = await reader.read()) {
      if (!(result.value instanceof Uint8Array)) {
        const error = new TypeError(`the chunks of a body's stream must be Uint8Array, not ${typeof result.value}`);
        cancelStream(error);
        throw error;
      }
      // The producer may reuse its buffer for the next chunk.
      chunks.push(new Uint8Array(result.value));
    }
  } finally {
    signal?.removeEventListener("abort", handleAbort);
  }
  signal?.throwIfAborted();
  return concatenateChunks(chunks);
}

/** @param {Bytes[]} chunks */
function concatenateChunks(chunks) {
  if (chunks.length === 1) return chunks[0];
  const bytes = new Uint8Array(chunks.reduce((byteCount, chunk) => byteCount + chunk.length, 0));
  let offset = 0;
  for (const chunk of chunks) {
    bytes.set(chunk, offset);
    offset += chunk.length;
  }
  return bytes;
}
