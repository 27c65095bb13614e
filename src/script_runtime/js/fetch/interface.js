/** @file The properties and conversions that Web IDL specifies for all interfaces. */

/**
 * Sets the `Symbol.toStringTag` of `type`, and makes `entries` its default iterator if it has that method.
 * @param {{name: string, prototype: object}} type
 */
export function defineInterface({ name, prototype }) {
  Object.defineProperty(prototype, Symbol.toStringTag, { value: name, configurable: true });
  if ("entries" in prototype) {
    Object.defineProperty(prototype, Symbol.iterator, { value: prototype.entries, writable: true, configurable: true });
  }
}

/**
 * @template {object} T
 * @param {T | null | undefined} value
 * @param {string} functionName
 * @returns {Partial<T>}
 */
export function expectDictionary(value, functionName) {
  if (value === undefined || value === null) return {};
  if (typeof value === "object") return value;
  throw new TypeError(`the options of ${functionName} must be an object, not ${typeof value}`);
}
