/** @file Encodes a `FormData` as `multipart/form-data` (RFC 7578), and decodes that and URL-encoded forms. */

import { Blob, File, TextDecoder, URLSearchParams, crypto, encodeUtf8 } from "../web.js";
import { FormData } from "./form_data.js";
import { parseParameterizedHeader } from "./syntax.js";

/** @typedef {Uint8Array<ArrayBuffer>} Bytes */

/** @param {string} text */
const normalizeLineBreaks = (text) => text.replace(/\r\n?|\n/g, "\r\n");

/** @param {string} name */
const escapeName = (name) => name.replace(/["\r\n]/g, encodeURIComponent);

/** @param {string} name */
const unescapeName = (name) => name.replace(/%(?:22|0D|0A)/g, decodeURIComponent);

/**
 * A byte order mark in a field is part of its value.
 * @param {Bytes} bytes
 */
const decodeField = (bytes) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);

/**
 * `source` is a `Blob` only if `form` has a file, whose bytes cannot be read synchronously.
 * @param {FormData} form
 */
export function encodeForm(form) {
  const boundary = `pgjobd-${crypto.randomUUID()}`;
  const parts = [];
  for (const [name, value] of form.entries()) {
    parts.push(`--${boundary}\r\nContent-Disposition: form-data; name="${escapeName(normalizeLineBreaks(name))}"`);
    if (typeof value === "string") {
      parts.push(`\r\n\r\n${normalizeLineBreaks(value)}\r\n`);
    } else {
      const type = value.type || "application/octet-stream";
      parts.push(`; filename="${escapeName(value.name)}"\r\nContent-Type: ${type}\r\n\r\n`, value, "\r\n");
    }
  }
  parts.push(`--${boundary}--\r\n`);
  const source = parts.every((part) => typeof part === "string") ? encodeUtf8(parts.join("")) : new Blob(parts);
  return { source, type: `multipart/form-data; boundary=${boundary}` };
}

/**
 * @param {Bytes} bytes
 * @param {string | null} contentType
 */
export function decodeForm(bytes, contentType) {
  const { type, parameters } = parseParameterizedHeader(contentType ?? "");
  const form = new FormData();
  if (type === "application/x-www-form-urlencoded") {
    // The empty first pair keeps URLSearchParams from dropping a leading "?".
    for (const [name, value] of new URLSearchParams(`&${decodeField(bytes)}`)) form.append(name, value);
  } else if (type === "multipart/form-data") {
    const boundary = parameters.get("boundary");
    if (!boundary) throw createMultipartError("its content-type has no boundary");
    for (const part of splitParts(bytes, boundary)) form.append(...decodePart(part));
  } else {
    throw new TypeError("formData() requires the content-type multipart/form-data or application/x-www-form-urlencoded");
  }
  return form;
}

/** @param {string} reason */
const createMultipartError = (reason) => new TypeError(`the body is not valid multipart/form-data: ${reason}`);

/** @type {(bytes: Uint8Array, pattern: Uint8Array, index: number) => boolean} */
const matchesAt = (bytes, pattern, index) => pattern.every((byte, offset) => bytes[index + offset] === byte);

/** @type {(bytes: Uint8Array, pattern: Uint8Array, start: number) => number} */
function findBytes(bytes, pattern, start) {
  let index = bytes.indexOf(pattern[0], start);
  while (index >= 0 && !matchesAt(bytes, pattern, index)) index = bytes.indexOf(pattern[0], index + 1);
  return index;
}

/**
 * Returns the headers and content of each part, without the preamble and the epilogue.
 * @param {Bytes} bytes
 * @param {string} boundary
 */
function splitParts(bytes, boundary) {
  const delimiter = encodeUtf8(`\r\n--${boundary}`);
  const [lineBreak, terminator] = [delimiter.subarray(0, 2), delimiter.subarray(2, 4)];
  /** @param {number} start */
  function findDelimiter(start) {
    const index = findBytes(bytes, delimiter, start);
    if (index < 0) throw createMultipartError("the closing boundary is missing");
    return index;
  }

  const parts = [];
  // The first delimiter has no line break if there is no preamble.
  let index = matchesAt(bytes, delimiter.subarray(lineBreak.length), 0) ? -lineBreak.length : findDelimiter(0);
  for (;;) {
    index += delimiter.length;
    if (matchesAt(bytes, terminator, index)) return parts;
    while (bytes[index] === 0x20 || bytes[index] === 0x09) index++;
    if (!matchesAt(bytes, lineBreak, index)) throw createMultipartError("a boundary is not followed by a line break");
    const start = index + lineBreak.length;
    index = findDelimiter(start);
    parts.push(bytes.subarray(start, index));
  }
}

/**
 * @param {Bytes} part
 * @returns {import("./form_data.js").FormEntry}
 */
function decodePart(part) {
  const separator = encodeUtf8("\r\n\r\n");
  const headerLength = findBytes(part, separator, 0);
  if (headerLength < 0) throw createMultipartError("a part has no empty line after its headers");
  const lines = decodeField(part.subarray(0, headerLength)).split("\r\n");
  /** @param {string} prefix */
  const getHeader = (prefix) => lines.find((line) => line.toLowerCase().startsWith(prefix))?.slice(prefix.length);

  const { type: disposition, parameters } = parseParameterizedHeader(getHeader("content-disposition:") ?? "");
  const [name, fileName] = [parameters.get("name"), parameters.get("filename")];
  if (disposition !== "form-data" || name === undefined) {
    throw createMultipartError('a part has no content-disposition of "form-data" with a name');
  }
  const content = part.subarray(headerLength + separator.length);
  if (fileName === undefined) return [unescapeName(name), decodeField(content)];
  const type = getHeader("content-type:")?.trim() ?? "text/plain";
  return [unescapeName(name), new File([content], unescapeName(fileName), { type })];
}
