/** @file Sends rows and map items to the daemon in JSON arrays of bounded size. */

import { toJson } from "./json.js";

/** @typedef {import("./run.js").Run} Run */

const MAX_CHUNK_VALUES = 5000;
const MAX_CHUNK_LENGTH = 256 * 1024;

export class ChunkBuffer {
  /** @type {string[]} */
  #values = [];
  #length = 0;
  #buildCall;

  /** @param {(array: string) => Call} buildCall */
  constructor(buildCall) {
    this.#buildCall = buildCall;
  }

  /**
   * Returns whether the buffer must now be flushed.
   * @param {string} json
   */
  add(json) {
    this.#length += json.length;
    return this.#values.push(json) >= MAX_CHUNK_VALUES || this.#length >= MAX_CHUNK_LENGTH;
  }

  /** @returns {Operation<void>} */
  *flush() {
    if (this.#values.length === 0) return;
    const array = `[${this.#values.join(",")}]`;
    this.#values = [];
    this.#length = 0;
    yield this.#buildCall(array);
  }
}

/** @param {Run} run */
export const getOutputBuffer = (run) => (run.output ??= new ChunkBuffer((rows) => ({ Emit: { rows } })));

/**
 * @param {Run} run
 * @returns {Operation<void>}
 */
export function* flushOutput(run) {
  if (run.output) yield* run.output.flush();
}

/**
 * Returns whether `addAll` accepts `values`. Only an ES module may pass an async iterable.
 * @param {Run} run
 * @param {any} values
 */
export function isIterable(run, values) {
  if (typeof values !== "object" || values === null) return false;
  const isAsyncIterable = typeof values[Symbol.asyncIterator] === "function";
  return typeof values[Symbol.iterator] === "function" || (isAsyncIterable && run.script.isModule);
}

/**
 * @param {() => ChunkBuffer} getBuffer Is called for each value, as a rollback during the iteration replaces a buffer.
 * @param {any} values
 * @returns {Operation<void>}
 */
export function* addAll(getBuffer, values) {
  if (typeof values[Symbol.iterator] === "function") {
    for (const value of values) if (getBuffer().add(toJson(value))) yield* getBuffer().flush();
    return;
  }
  const iterator = values[Symbol.asyncIterator]();
  for (let step; !(step = yield () => iterator.next()).done; ) {
    if (getBuffer().add(toJson(step.value))) yield* getBuffer().flush();
  }
}
