/** @file The members of `job` that classic scripts and ES modules have in common. */

import { expectMillis, expectString, readOptions, withSignature } from "./arguments.js";
import { flushOutput, getOutputBuffer } from "./chunks.js";
import { callDatabase } from "./db.js";
import { host } from "./host.js";
import { parseJson, toJson, toOptionalJson } from "./json.js";
import { prepareMap } from "./map.js";
import { makeCall } from "./operations.js";

/** @typedef {import("./run.js").Run} Run */
/**
 * The parameter names of an API function, and a function that validates its arguments and returns its operation.
 * @typedef {[string[], (run: Run, ...args: any[]) => Operation]} OperationDefinition
 */

const SUBMIT_OPTIONS = ["runAt", "key", "priority", "description", "version", "entry", "runAs"];

/** @param {Run} run */
function getCheckpoint(run) {
  return (run.checkpoint ??= { value: parseJson(run.checkpointJson ?? "null") }).value;
}

/**
 * Returns the value of `job.map` or `job.resume`, which takes effect when the run returns it.
 * @param {Run} run
 * @param {"map" | "resume"} kind
 * @param {() => Operation<Outcome>} buildOutcome
 */
function createMarker(run, kind, buildOutcome) {
  if (run.marker) {
    throw new TypeError(`job.${kind} follows another job.map or job.resume, and only the returned one would act`);
  }
  const value = Object.freeze({
    kind,
    toJSON() {
      throw new TypeError(`return the value of job.${kind} itself, not inside another value`);
    },
  });
  run.marker = { value, buildOutcome };
  return value;
}

/**
 * @param {Run} run
 * @param {unknown} percent
 * @param {unknown} message
 */
function updateProgress(run, percent, message) {
  if (typeof (percent ?? 0) !== "number") throw new TypeError("job.progress takes a number from 0 to 100, or null");
  // 100 * done / total is NaN when there is nothing to do, which must not fail the run.
  const isKnown = typeof percent === "number" && !Number.isNaN(percent);
  const text = message === undefined || message === null ? undefined : String(message);
  if (!run.hasEnded) host.updateProgress(run.key, isKnown ? Math.min(Math.max(percent, 0), 100) : undefined, text);
}

/**
 * Returns the members of `job` that make no call.
 * @param {() => Run} getRun
 * @returns {any}
 */
export function createBaseJob(getRun) {
  return {
    get runId() {
      return getRun().id;
    },
    get name() {
      return getRun().batch.jobName;
    },
    get attempt() {
      return getRun().attempt;
    },
    get scheduled() {
      return host.formatTimestamp(getRun().scheduledMicros);
    },
    get checkpoint() {
      return getCheckpoint(getRun());
    },
    progress: withSignature("job.progress", ["percent", "message"], (percent, message) =>
      updateProgress(getRun(), percent, message),
    ),
    map: withSignature("job.map", ["items", "options"], (items, options) =>
      createMarker(getRun(), "map", prepareMap(getRun(), items, options)),
    ),
    resume: withSignature("job.resume", ["state"], (state) => {
      const [run, json] = [getRun(), state === undefined ? undefined : toJson(state)];
      return createMarker(run, "resume", function* () {
        yield* flushOutput(run);
        return { kind: "resume", json: json ?? toJson(getCheckpoint(run)) };
      });
    }),
  };
}

/**
 * @param {unknown} name
 * @param {unknown} params
 * @param {unknown} options
 * @returns {Call}
 */
function buildSubmitCall(name, params, options) {
  const values = readOptions(options, SUBMIT_OPTIONS, "job.submit");
  if (typeof values.run_at === "number") values.run_at = new Date(values.run_at);
  // JSON would turn an invalid date into null, which means now.
  if (values.run_at instanceof Date) values.run_at = values.run_at.toISOString();
  return { Submit: { job: expectString(name, "the job's name"), params: toJson(params ?? {}), options: toJson(values) } };
}

/**
 * @param {unknown} id
 * @param {unknown} timeout
 * @returns {Call}
 */
export function buildWaitCall(id, timeout) {
  if (!/^\d{1,19}$/.test(String(id))) throw new TypeError("job.wait takes a run's id, as job.submit returns it");
  const millis = timeout === undefined || timeout === null ? null : expectMillis(timeout, "the timeout of job.wait");
  return { Wait: { run: BigInt(String(id)), timeout_millis: millis } };
}

/**
 * @param {unknown} name
 * @param {number} number 1 for the first chunk.
 * @returns {Call}
 */
export const buildSourceCall = (name, number) => ({ Source: { name: expectString(name, "the source's name"), number } });

/**
 * @param {unknown} name
 * @returns {Operation<unknown[]>}
 */
function* readSource(name) {
  const chunks = [];
  for (let rows; (rows = yield buildSourceCall(name, chunks.length + 1)) !== null; ) chunks.push(rows);
  return chunks.flat();
}

/**
 * @param {Run} run
 * @param {string} json
 * @returns {Operation<void>}
 */
function* saveCheckpoint(run, json) {
  // The checkpoint covers the rows that were emitted before it.
  yield* flushOutput(run);
  yield* callDatabase(run, { Save: { state: json } });
  run.checkpoint = { value: parseJson(json) };
}

/**
 * @param {Run} run
 * @param {string} json
 * @returns {Operation<void>}
 */
function* emitRow(run, json) {
  if (getOutputBuffer(run).add(json)) yield* flushOutput(run);
}

/** @type {Record<string, OperationDefinition>} */
export const JOB_OPERATIONS = {
  submit: [["name", "params", "options"], (_, name, params, options) => makeCall(buildSubmitCall(name, params, options))],
  audit: [
    ["message", "data"],
    (_, message, data) =>
      makeCall({ Audit: { message: expectString(message, "the message"), data: toOptionalJson(data) ?? null } }),
  ],
  secret: [["name"], (_, name) => makeCall({ Secret: { name: expectString(name, "the secret's name") } })],
  upstream: [["name"], (_, name) => makeCall({ Upstream: { name: expectString(name, "the job's name") } })],
  source: [["name"], (_, name) => readSource(name)],
  save: [["state"], (run, state) => saveCheckpoint(run, toJson(state))],
  emit: [["row"], (run, row) => emitRow(run, toJson(row))],
};
