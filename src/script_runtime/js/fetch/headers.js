/** @file `Headers`. There are no guards: every instance is mutable, and the daemon drops the headers that it sets. */

import { defineInterface } from "./interface.js";
import { expectToken, normalizeHeaderValue } from "./syntax.js";

/** @typedef {[name: string, value: string]} Header */

/** @param {unknown} name */
const normalizeName = (name) => expectToken(name, "header name").toLowerCase();

/**
 * Creates an instance from headers that the daemon has parsed, without validating them again.
 * @type {(headers: Header[]) => Headers}
 */
export let createParsedHeaders;

export class Headers {
  /**
   * By lower-case name. The values of a name are joined, except those of `set-cookie`, which may contain commas.
   * @type {Map<string, string[]>}
   */
  #values = new Map();

  static {
    defineInterface(this);
    createParsedHeaders = (entries) => {
      const headers = new Headers();
      for (const [name, value] of entries) headers.#appendValue(name.toLowerCase(), value);
      return headers;
    };
  }

  /** @param {any} [init] An iterable of pairs, or a record. */
  constructor(init) {
    if (init === undefined || init === null) return;
    if (typeof init !== "object") {
      throw new TypeError(`headers must be an object or pairs of a name and a value, not ${typeof init}`);
    }
    if (init[Symbol.iterator] === undefined) {
      for (const name of Object.keys(init)) this.#appendHeader(name, init[name]);
      return;
    }
    for (const entry of init) {
      const pair = typeof entry === "object" && entry?.[Symbol.iterator] ? [...entry] : [];
      if (pair.length !== 2) throw new TypeError("expected pairs of a name and a value");
      this.#appendHeader(pair[0], pair[1]);
    }
  }

  /** @type {(name: unknown, value: unknown) => void} */
  #appendHeader(name, value) {
    const key = normalizeName(name);
    this.#appendValue(key, normalizeHeaderValue(String(name), value));
  }

  /** @type {(key: string, value: string) => void} */
  #appendValue(key, value) {
    const values = this.#values.get(key);
    if (values === undefined) this.#values.set(key, [value]);
    else if (key === "set-cookie") values.push(value);
    else values[0] += `${key === "cookie" ? ";" : ","} ${value}`;
  }

  #listSorted() {
    /** @type {Header[]} */
    const headers = [];
    for (const key of [...this.#values.keys()].sort()) {
      for (const value of this.#values.get(key) ?? []) headers.push([key, value]);
    }
    return headers;
  }

  /** @type {(name: string, value: unknown) => void} */
  append(name, value) {
    this.#appendHeader(name, value);
  }

  /** @type {(name: string, value: unknown) => void} */
  set(name, value) {
    this.#values.set(normalizeName(name), [normalizeHeaderValue(name, value)]);
  }

  /** @param {string} name */
  delete(name) {
    this.#values.delete(normalizeName(name));
  }

  /** @param {string} name */
  get(name) {
    return this.#values.get(normalizeName(name))?.join(", ") ?? null;
  }

  /** @param {string} name */
  has(name) {
    return this.#values.has(normalizeName(name));
  }

  getSetCookie() {
    return [...(this.#values.get("set-cookie") ?? [])];
  }

  entries() {
    return this.#listSorted().values();
  }

  keys() {
    return Array.from(this.#listSorted(), ([name]) => name).values();
  }

  values() {
    return Array.from(this.#listSorted(), ([, value]) => value).values();
  }

  /**
   * @param {(value: string, name: string, headers: Headers) => void} callback
   * @param {unknown} [thisArgument]
   */
  forEach(callback, thisArgument) {
    for (const [name, value] of this.#listSorted()) callback.call(thisArgument, value, name, this);
  }
}
