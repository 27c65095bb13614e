/** @file Sleeping and polling that abort on a timeout, SIGINT or SIGTERM, so that cleanup always runs. */
import { setTimeout } from "node:timers/promises";

const interruptController = new AbortController();
for (const signal of ["SIGINT", "SIGTERM"]) {
  process.on(signal, () => {
    process.exitCode = 1;
    interruptController.abort();
  });
}
export const interruptSignal = interruptController.signal;

/** @param {number} durationMs */
export function sleep(durationMs) {
  return setTimeout(Math.max(0, durationMs), undefined, { signal: interruptSignal });
}

/**
 * Polls every 10 ms, or every 0.5% of the elapsed time if that is longer, which bounds both timing error and load.
 * Returns the start time of the successful poll, because that poll's snapshot shows the condition held at that time.
 * @param {string} description
 * @param {() => Promise<unknown>} checkCondition
 * @param {number} [timeoutSeconds]
 */
export async function waitUntil(description, checkCondition, timeoutSeconds = 900) {
  const startTime = performance.now();
  for (;;) {
    const pollTime = performance.now();
    if (await checkCondition()) return pollTime;
    if (pollTime - startTime > timeoutSeconds * 1000)
      throw new Error(`timed out after ${timeoutSeconds} s waiting for ${description}`);
    await sleep(Math.max(10, (pollTime - startTime) / 200));
  }
}
