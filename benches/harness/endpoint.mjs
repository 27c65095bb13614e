/** @file A loopback HTTP endpoint with a fixed delay. It has its own process, so the harness's polling cannot delay it. */
import { waitUntil } from "./polling.mjs";
import { ManagedProcess } from "./process.mjs";

/**
 * @param {AsyncDisposableStack} stack Stops the endpoint on disposal.
 * @param {number} delayMs
 */
export async function startEndpoint(stack, delayMs) {
  const server = new ManagedProcess(process.execPath, [`${import.meta.dirname}/endpoint-server.mjs`, String(delayMs)]);
  stack.defer(() => server.stop());
  const isListening = async () => {
    server.assertAlive();
    return server.stdoutTail.includes("\n");
  };
  await waitUntil("the endpoint's port", isListening, 60);
  return {
    address: `127.0.0.1:${server.stdoutTail.trim()}`,
    /** @returns {Promise<{ requestCount: number, peakConcurrency: number }>} */
    async stopAndGetTotals() {
      await server.stop();
      await server.waitForSuccess();
      return JSON.parse(server.stdoutTail.split("\n")[1]);
    },
  };
}
