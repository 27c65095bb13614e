/** @file Starts the runs of classic scripts. A text is the body of a function, so its top level is new in each run. */

import { WEB_GLOBALS, defineGlobals } from "../globals.js";
import { toJson } from "../json.js";
import { Step } from "../lifecycle.js";
import { console, createLogger } from "../log.js";
import { getCurrentScope } from "../run.js";
import { HIDDEN_OBJECTS, createResults, db, job } from "./api.js";
import { recordInitialState } from "./context_reuse.js";
import { JAVA_GLOBALS } from "./java.js";
import { requireResource } from "./require.js";

const global = /** @type {Record<string, unknown>} */ (globalThis);
const { freeze } = Object;

/** @param {boolean} isReusable */
export function prepareClassicContext(isReusable) {
  const logger = createLogger(() => getCurrentScope()?.run);
  defineGlobals({ db, job, logger, print: console.info, require: requireResource });
  recordInitialState(isReusable, WEB_GLOBALS, JAVA_GLOBALS, HIDDEN_OBJECTS);
}

/** Implements `Script` of ../run.js. */
export class ClassicScript {
  isModule = false;
  #topLevel;
  /** @type {((name: string) => unknown) | undefined} Evaluates an identifier at the text's top level. */
  #evaluateIdentifier;

  /**
   * @param {string} name
   * @param {Function} topLevel The compiled text. ../../compiler.rs makes it return `#evaluateIdentifier`.
   */
  constructor(name, topLevel) {
    this.name = name;
    // Runs share this function, and sloppy code can reach it as `arguments.callee`.
    this.#topLevel = topLevel;
    freeze(freeze(topLevel).prototype);
  }

  /**
   * Returns a function that the text defines. A run's submitter must not be able to call a built-in, such as `eval`.
   * @param {string} name
   */
  findFunction(name) {
    if (name === "run" || name === "map") return /** @type {Function | undefined} */ (this.#evaluateIdentifier?.(name));
    if (!/^[\p{ID_Start}$_][\p{ID_Continue}$]*$/u.test(name)) return undefined;
    try {
      const value = this.#evaluateIdentifier?.(name);
      // The globals that a script adds are enumerable, and the built-in ones are not.
      const isBuiltIn = !Object.prototype.propertyIsEnumerable.call(global, name) && value === global[name];
      return typeof value === "function" && !isBuiltIn ? value : undefined;
    } catch {
      return undefined;
    }
  }

  /** @param {Function} value */
  getFunctionName(value) {
    return value.name;
  }

  /**
   * Executes the top level, and calls the function of `step`.
   * @param {import("../run.js").Run} _run
   * @param {number} step
   * @param {string} name
   * @param {unknown} params
   * @param {unknown} mapParams
   */
  callEntry(_run, step, name, params, mapParams) {
    const returnedValue = this.#topLevel.call(global);
    if (typeof returnedValue === "function") this.#evaluateIdentifier = returnedValue;
    const entry = this.findFunction(name);
    if (!entry) throw new ReferenceError(`the script defines no function named ${toJson(name)} at its top level`);
    if (step === Step.REDUCE) return entry(createResults(), params);
    return mapParams === undefined ? entry(params) : entry(params, mapParams);
  }
}
