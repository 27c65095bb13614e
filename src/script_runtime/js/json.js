/** @file JSON in which no number loses digits. ../json.rs decides which texts need `parseWithBigInts`. */

import { host } from "./host.js";

const { parse, stringify } = JSON;

/** @param {string} json */
export const parseJson = (json) => host.parseJson(json);

/** The number of `toOptionalJson` calls in progress. */
let serializationDepth = 0;

/**
 * Returns `undefined` for a value that has no JSON form.
 * @param {unknown} value
 * @returns {string | undefined}
 */
export function toOptionalJson(value) {
  serializationDepth++;
  try {
    return stringify(value);
  } finally {
    serializationDepth--;
  }
}

/** @param {unknown} value */
export const toJson = (value) => toOptionalJson(value) ?? "null";

/** Makes `toJson` throw on a promise, which would otherwise be stored or sent as `{}` after a missing `await`. */
export function rejectPromisesInJson() {
  const methods = {
    toJSON() {
      if (serializationDepth > 0) throw new TypeError("a value is a Promise: add await before the call that returns it");
      return this;
    },
  };
  Object.defineProperty(Promise.prototype, "toJSON", { configurable: true, writable: true, value: methods.toJSON });
}

/**
 * @param {string} _key
 * @param {unknown} value
 * @param {{source: string}} [token]
 */
function reviveBigInt(_key, value, token) {
  const isRounded = typeof value === "number" && !Number.isSafeInteger(value);
  return isRounded && token && /^-?\d+$/.test(token.source) ? BigInt(token.source) : value;
}

/** @param {string} json */
export const parseWithBigInts = (json) => parse(json, reviveBigInt);

/** Makes `JSON.stringify` write a BigInt as a bare number, since rows contain BigInts. */
export function enableBigIntJson() {
  const { rawJSON } = JSON;
  const methods = {
    /** @this {bigint} */
    toJSON() {
      return rawJSON(`${this}`);
    },
  };
  Object.defineProperty(BigInt.prototype, "toJSON", { configurable: true, writable: true, value: methods.toJSON });
}
