/** @file `logger` and `console`. */

import { formatMessage } from "./format.js";
import { host } from "./host.js";
import { getCurrentScope } from "./run.js";

/** @typedef {() => import("./run.js").Run | undefined} RunGetter */

/**
 * @param {RunGetter} getRun
 * @param {RegExp} placeholder
 * @returns {pgjobd.Logger}
 */
function createLevelMethods(getRun, placeholder) {
  /** @type {(level: number) => (...values: unknown[]) => void} */
  const createMethod =
    (level) =>
    (...values) => {
      const run = getRun();
      if (!run || run.hasEnded || ++run.logLineCount > host.maxLogLines) return;
      host.log(run.key, level, formatMessage(placeholder, values));
    };
  const [trace, debug, info, warn, error] = [0, 1, 2, 3, 4].map(createMethod);
  return { trace, debug, info, warn, error };
}

/** @param {RunGetter} getRun */
export const createLogger = (getRun) => createLevelMethods(getRun, /\{\}/g);

const levelMethods = createLevelMethods(() => getCurrentScope()?.run, /%[sdifoO]/g);

export const console = {
  ...levelMethods,
  log: levelMethods.info,
  dir: levelMethods.info,
  table: levelMethods.info,
  /** @type {(condition: unknown, ...values: unknown[]) => void} */
  assert: (condition, ...values) => (condition ? undefined : levelMethods.error("Assertion failed:", ...values)),
};
