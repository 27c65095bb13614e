/** @file Starts the runs of an ES module, which is evaluated once and shared by the runs in its process. */

import { WEB_GLOBALS, defineGlobals } from "../globals.js";
import { rejectPromisesInJson, toJson } from "../json.js";
import { Step } from "../lifecycle.js";
import { createContext, createResults } from "./context.js";

export function prepareModuleContext() {
  defineGlobals(WEB_GLOBALS);
  rejectPromisesInJson();
}

/** Implements `Script` of ../run.js. */
export class ModuleScript {
  isModule = true;
  #exports;

  /**
   * @param {string} name
   * @param {Record<string, unknown>} exports The module's namespace object.
   */
  constructor(name, exports) {
    this.name = name;
    this.#exports = exports;
  }

  /** @param {string} name */
  findFunction(name) {
    const value = this.#exports[name] ?? (name === "run" ? this.#exports.default : undefined);
    return typeof value === "function" ? value : undefined;
  }

  /**
   * A bundler may have renamed `value`, so its export name is preferred to its own.
   * @param {Function} value
   */
  getFunctionName(value) {
    return Object.keys(this.#exports).find((name) => this.#exports[name] === value) ?? value.name;
  }

  /**
   * Calls the function of `step`.
   * @param {import("../run.js").Run} run
   * @param {number} step
   * @param {string} name
   * @param {unknown} params
   * @param {unknown} mapParams
   */
  callEntry(run, step, name, params, mapParams) {
    const entry = this.findFunction(name);
    if (!entry) throw new ReferenceError(`the module exports no function named ${toJson(name)}`);
    const context = createContext(run);
    if (step === Step.REDUCE) return entry(createResults(run), params, context);
    const isMapItem = step === Step.START && mapParams !== undefined;
    return isMapItem ? entry(params, mapParams, context) : entry(params, context);
  }
}
