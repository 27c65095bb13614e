/** @file The entry point of the snapshot. It exposes the functions that ../engine.rs calls. */

import { settleCall } from "./calls.js";
import { restoreContext } from "./classic/context_reuse.js";
import { ClassicScript, prepareClassicContext } from "./classic/script.js";
import { prepareStackTrace } from "./errors.js";
import { defineGlobals } from "./globals.js";
import { host } from "./host.js";
import { enableBigIntJson, parseWithBigInts } from "./json.js";
import * as lifecycle from "./lifecycle.js";
import { console } from "./log.js";
import { ModuleScript, prepareModuleContext } from "./modules/script.js";
import { Run } from "./run.js";
import { setUncaughtExceptionHandler } from "./web.js";

/** Allows for the runtime's own frames, which stack traces omit. */
const STACK_TRACE_LIMIT = 20;

/** @type {{scriptName: string, jobName: string | null, isDataset: boolean, code: any}} */
let batch;

/**
 * @param {string} scriptName
 * @param {string | null} jobName
 * @param {boolean} isDataset
 * @param {unknown} code A classic script's compiled text, or a module's namespace object.
 */
function beginBatch(scriptName, jobName, isDataset, code) {
  batch = { scriptName, jobName, isDataset, code };
}

/**
 * Starts a run of the current batch.
 * @param {number} key
 * @param {pgjobd.RunId} id
 * @param {number} attempt
 * @param {bigint} scheduledMicros
 * @param {string | undefined} checkpointJson
 * @param {number} step
 * @param {string | undefined} functionName
 * @param {unknown} params
 * @param {unknown} mapParams
 */
function startRun(key, id, attempt, scheduledMicros, checkpointJson, step, functionName, params, mapParams) {
  const { scriptName, code } = batch;
  const script = typeof code === "function" ? new ClassicScript(scriptName, code) : new ModuleScript(scriptName, code);
  const run = new Run(script, key, batch, id, attempt, scheduledMicros, checkpointJson);
  lifecycle.startRun(run, step, () => script.callEntry(run, step, functionName ?? "run", params, mapParams));
}

/**
 * Evaluates a module's top level as a run of its own, which ends when the evaluation does.
 * @param {number} key
 * @param {string} scriptName
 * @param {() => Promise<undefined>} evaluate
 */
function startEvaluation(key, scriptName, evaluate) {
  const run = new Run(new ModuleScript(scriptName, {}), key, { jobName: null, isDataset: false }, 0, 0, 0n, undefined);
  lifecycle.startRun(run, lifecycle.Step.START, evaluate);
}

/**
 * Hides deno_core's globals, and returns the engine's hooks. V8 adds some built-ins only after it has loaded a snapshot,
 * so the context cannot be prepared earlier.
 * @param {Host} nativeFunctions
 */
function initialize(nativeFunctions) {
  Object.assign(host, nativeFunctions);
  for (const name of ["Deno", "__bootstrap", "initializePgjobd"]) Reflect.deleteProperty(globalThis, name);
  defineGlobals({ console, queueMicrotask, self: globalThis });
  Object.defineProperty(Error, "stackTraceLimit", { value: STACK_TRACE_LIMIT, enumerable: false });
  enableBigIntJson();
  setUncaughtExceptionHandler(lifecycle.failCurrentRun);
  return {
    ...lifecycle,
    beginBatch,
    parseWithBigInts,
    prepareClassicContext,
    prepareModuleContext,
    prepareStackTrace,
    restoreContext,
    settleCall,
    startEvaluation,
    startRun,
  };
}

defineGlobals({ initializePgjobd: initialize });
