/** @file `require`, which executes another script resource once in each run. */

import { expectString, withSignature } from "../arguments.js";
import { executeSync, makeCall } from "../operations.js";
import { getCurrentRun } from "../run.js";

export const requireResource = withSignature("require", ["name"], (name) => {
  const modules = (getCurrentRun().requiredModules ??= new Map());
  let module = modules.get(expectString(name, "the resource's name"));
  if (module) return module.exports;
  const body = executeSync(makeCall({ Require: { name } }));
  // The module is registered before it executes, so that a circular import gets the exports assigned so far.
  modules.set(name, (module = { exports: {} }));
  try {
    body.call(module.exports, module.exports, module);
  } catch (error) {
    modules.delete(name);
    throw error;
  }
  return module.exports;
});
