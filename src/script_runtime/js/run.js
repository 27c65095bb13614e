/**
 * @file The state of one run, and the async context that identifies the run to which executing code belongs.
 *
 * All that the script API stores about a run is in its `Run`, so nothing of it remains when the run has ended.
 */

import { core } from "ext:core/mod.js";

/**
 * A run, or one transaction of a run. The operations of a scope execute one at a time.
 * @typedef {object} Scope
 * @property {Run} run
 * @property {Scope} [parent] The enclosing scope of a transaction.
 * @property {"open" | "committed" | "rolled back"} [state] The state of a transaction.
 * @property {Promise<void>} [lastOperation] Resolves when the operations started so far have ended.
 */

/**
 * The code of a job, in either form.
 * @typedef {object} Script
 * @property {string} name
 * @property {boolean} isModule
 * @property {(name: string) => Function | undefined} findFunction
 * @property {(value: Function) => string} getFunctionName
 */

export class Run {
  /** @type {Scope} */
  scope = { run: this };
  hasEnded = false;
  logLineCount = 0;
  /** The number of operations and requests that must end before the run can. */
  pendingCount = 0;
  /** @type {(() => void) | undefined} Called when `pendingCount` reaches 0. */
  onIdle;
  /** The number of calls that were attempted after the run's end. */
  lateCallCount = 0;
  /** @type {Set<number> | undefined} */
  callIds;
  /** @type {Set<number> | undefined} */
  timerIds;
  /** @type {{count: number, waiters: (() => void)[]} | undefined} The requests in progress, and those that wait. */
  requests;
  /** @type {AbortController | undefined} */
  abortController;
  /** @type {Map<Promise<unknown>, unknown> | undefined} The reason of each rejected promise that has no handler. */
  unhandledRejections;
  /** @type {{value: unknown, frames: Frame[]} | undefined} The last thrown value that has no stack of its own. */
  lastThrow;
  /** @type {{value: unknown} | undefined} Set when the checkpoint is first read or saved. */
  checkpoint;
  /** @type {import("./chunks.js").ChunkBuffer | undefined} The emitted rows that are not sent yet. */
  output;
  /** @type {{value: pgjobd.Marker, buildOutcome: () => Operation<Outcome>} | undefined} */
  marker;
  /** @type {Map<string, {exports: unknown}> | undefined} What `require` has loaded. */
  requiredModules;
  /** @type {Map<string, number> | undefined} The next counter that each function used as a callback expects. */
  callbackCounters;
  /** @type {string | undefined} Why the run may no longer use the database. */
  databaseError;

  /**
   * @param {Script} script
   * @param {number} key Identifies the run in messages to the daemon.
   * @param {{jobName: string | null, isDataset: boolean}} batch
   * @param {pgjobd.RunId} id
   * @param {number} attempt
   * @param {bigint} scheduledMicros
   * @param {string | undefined} checkpointJson
   */
  constructor(script, key, batch, id, attempt, scheduledMicros, checkpointJson) {
    this.script = script;
    this.key = key;
    this.batch = batch;
    this.id = id;
    this.attempt = attempt;
    this.scheduledMicros = scheduledMicros;
    this.checkpointJson = checkpointJson;
  }

  decrementPendingCount() {
    if (--this.pendingCount === 0) this.onIdle?.();
  }
}

/** @type {() => Scope | undefined} */
export const getCurrentScope = core.getAsyncContext;

/** Returns the run to which the executing code belongs, which may have ended. */
export function getCurrentRun() {
  const scope = getCurrentScope();
  if (!scope) throw new Error("this code belongs to no run, so it cannot use the script API");
  return scope.run;
}

/**
 * Calls `callback` so that its code, and all continuations of that code, belong to `scope`.
 * @template T
 * @param {Scope} scope
 * @param {() => T} callback
 */
export function callInScope(scope, callback) {
  const previousScope = getCurrentScope();
  core.setAsyncContext(scope);
  try {
    return callback();
  } finally {
    core.setAsyncContext(previousScope);
  }
}
