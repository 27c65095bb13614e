// What the runtime's modules use beyond TypeScript's standard library.

/** The modules of deno_core and its extensions, which ship no usable types. */
declare module "ext:*";

interface JSON {
  rawJSON(text: string): object;
}

/** The native functions of ../bindings.rs. */
interface Host {
  /** Sends a `Call` as JSON, blocks until the reply, and returns its value or throws its error. */
  call(json: string): any;
  /** Sends a `Call` as JSON, and returns the id under which `settleCall` receives the reply. */
  startCall(runKey: number, json: string, body?: Uint8Array): number;
  cancelCall(runKey: number, callId: number): void;
  /** `level` is 0 for trace to 4 for error. */
  log(runKey: number, level: number, message: string): void;
  updateProgress(runKey: number, percent?: number, message?: string): void;
  completeRun(runKey: number, kind: string, json: string | undefined, error: string | undefined, droppedLines: number): void;
  /** Returns the error for a result or checkpoint that exceeds `--max-result`. */
  findSizeError(description: string, json: string): string | undefined;
  /** Returns advice for the error `description`. Exits the process if a shared process is out of memory. */
  findHint(description: string): string | undefined;
  /** Returns `name:line:column`, in the positions of the text before its compilation from TypeScript. */
  formatLocation(scriptName: string, line: number, column: number): string;
  formatTimestamp(micros: bigint): string;
  parseJson(json: string): any;
  sha256(data: Uint8Array): Uint8Array<ArrayBuffer>;
  hmacSha256(key: Uint8Array, data: Uint8Array): Uint8Array<ArrayBuffer>;
  readonly maxLogLines: number;
}

/** `Arg` of ../protocol.rs, as serde reads it. */
type Arg = "Null" | { Text: string } | { Array: { json: string; literal: string } };

type Statement = { sql: string; args: Arg[] };

/** `Call` of ../protocol.rs, as serde reads it. */
type Call =
  | "Begin"
  | "Commit"
  | "Rollback"
  | { Query: Statement }
  | { Execute: Statement }
  | { Require: { name: string } }
  | { Sleep: { millis: number } }
  | { Submit: { job: string; params: string; options: string } }
  | { Wait: { run: bigint; timeout_millis: number | null } }
  | { Audit: { message: string; data: string | null } }
  | { Secret: { name: string } }
  | { Fetch: { url: string; method: string; headers: string[][]; redirect: string } }
  | { Save: { state: string } }
  | { Emit: { rows: string } }
  | { MapItems: { items: string } }
  | { MapQuery: Statement }
  | { Source: { name: string; number: number } }
  | { Upstream: { name: string } }
  | { Results: { from: number } };

/** An API call's logic, for both script forms. See operations.js. */
type Operation<T = any> = Generator<Call | (() => unknown), T, any>;

/** `Outcome` of ../protocol.rs. `json` is the result, the checkpoint or the options of the map. */
type Outcome = { kind: "succeeded" | "failed" | "resume" | "map"; json?: string; error?: string };

type Frame = { functionName: string | null; location: string };
