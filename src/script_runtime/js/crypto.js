/** @file `crypto.sha256` and `crypto.hmacSha256`, the synchronous additions to the web's `crypto`. */

import { withSignature } from "./arguments.js";
import { host } from "./host.js";
import { encodeUtf8 } from "./web.js";

/** @param {unknown} data */
function toBytes(data) {
  if (typeof data === "string") return encodeUtf8(data);
  if (data instanceof ArrayBuffer) return new Uint8Array(data);
  if (ArrayBuffer.isView(data)) return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  throw new TypeError(`expected a string or bytes, not ${data === null ? "null" : typeof data}`);
}

/**
 * @param {Uint8Array} digest
 * @param {string} encoding
 */
function encodeDigest(digest, encoding = "hex") {
  if (encoding === "hex") return digest.toHex();
  if (encoding === "base64") return digest.toBase64();
  if (encoding === "bytes") return digest;
  throw new TypeError(`the encoding is "hex", "base64" or "bytes", not "${encoding}"`);
}

export const sha256 = withSignature("crypto.sha256", ["data", "encoding"], (data, encoding) =>
  encodeDigest(host.sha256(toBytes(data)), encoding),
);

export const hmacSha256 = withSignature("crypto.hmacSha256", ["key", "data", "encoding"], (key, data, encoding) =>
  encodeDigest(host.hmacSha256(toBytes(key), toBytes(data)), encoding),
);
