/** @file A child process of the benchmark: liveness check, memory measurement and termination. */
import { spawn } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";

/**
 * @param {number | string} pid
 * @param {string} file
 * @returns {string} The file's content, or an empty string if the process has exited.
 */
function readProcFile(pid, file) {
  try {
    return readFileSync(`/proc/${pid}/${file}`, "utf8");
  } catch (error) {
    if (["ENOENT", "ESRCH"].includes(/** @type {any} */ (error).code)) return "";
    throw error;
  }
}

export class ManagedProcess {
  #child;
  #exitCodePromise;
  #stopSignal;
  #stderrTail = "";
  /** The last 4,000 characters of standard output. */
  stdoutTail = "";

  /**
   * @param {string} program
   * @param {string[]} args
   * @param {import("node:child_process").SpawnOptions} [options] `killSignal` is the signal for a graceful shutdown.
   */
  constructor(program, args, options = {}) {
    this.startTime = performance.now();
    this.#stopSignal = options.killSignal ?? "SIGTERM";
    this.#child = spawn(program, args, { ...options, stdio: ["ignore", "pipe", "pipe"] });
    this.#child.stdout?.on("data", (chunk) => (this.stdoutTail = (this.stdoutTail + chunk).slice(-4000)));
    this.#child.stderr?.on("data", (chunk) => (this.#stderrTail = (this.#stderrTail + chunk).slice(-4000)));
    this.#child.on("error", (error) => (this.#stderrTail += error.message));
    this.#exitCodePromise = new Promise((resolve) => this.#child.on("close", resolve));
  }

  #createExitError() {
    const { spawnfile, exitCode, signalCode } = this.#child;
    return new Error(`${spawnfile} exited with ${signalCode ?? exitCode}\n${this.stdoutTail}${this.#stderrTail}`);
  }

  assertAlive() {
    if (this.#child.exitCode !== null || this.#child.signalCode !== null) throw this.#createExitError();
  }

  async waitForSuccess() {
    if ((await this.#exitCodePromise) !== 0) throw this.#createExitError();
  }

  /** Returns the proportional set size (PSS) of the process and all its descendants, in MB. */
  measurePssMb() {
    const childPidsByParent = Map.groupBy(
      readdirSync("/proc").filter((name) => /^\d+$/.test(name)),
      (pid) => /.*\) \S (\d+)/s.exec(readProcFile(pid, "stat"))?.[1],
    );
    const treePids = [String(this.#child.pid)];
    let pssKib = 0;
    for (const pid of treePids) {
      treePids.push(...(childPidsByParent.get(pid) ?? []));
      pssKib += Number(/^Pss:\s+(\d+)/m.exec(readProcFile(pid, "smaps_rollup"))?.[1] ?? 0);
    }
    return (pssKib * 1024) / 1e6;
  }

  /**
   * Samples the PSS every `intervalMs` until `operation` resolves, and takes a final sample afterwards.
   * @template T
   * @param {Promise<T>} operation
   * @param {number} [intervalMs]
   */
  async sampleMemoryDuring(operation, intervalMs = 200) {
    /** @type {number[]} */
    const samplesMb = [];
    const timer = setInterval(() => samplesMb.push(this.measurePssMb()), intervalMs);
    const result = await operation.finally(() => clearInterval(timer));
    samplesMb.push(this.measurePssMb());
    return { result, samplesMb, peakMb: Math.max(...samplesMb) };
  }

  async stop() {
    this.#child.kill(this.#stopSignal);
    const timer = setTimeout(() => this.#child.kill("SIGKILL"), 60_000);
    await this.#exitCodePromise;
    clearTimeout(timer);
  }
}
