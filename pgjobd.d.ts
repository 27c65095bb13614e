// The API of pgjobd scripts, for editors and for `tsc`. Use it with `"lib": ["esnext"]` and `"types": []`, since scripts
// have neither the DOM nor the globals of Node.js.
//
// An ES module receives `db`, `job` and `logger` in its `Context`. A classic script has them as synchronous globals.

// The web APIs. This library also declares some that scripts lack, such as `WebSocket` and `indexedDB`.
/// <reference lib="webworker" />

declare namespace pgjobd {
  /** A number, or a BigInt if the id exceeds 2^53. */
  type RunId = number | bigint;
  type Bytes = ArrayBuffer | ArrayBufferView;
  type Row = Record<string, any>;
  type DigestEncoding = "hex" | "base64" | "bytes";
  type Digest<Encoding> = Encoding extends "bytes" ? Uint8Array<ArrayBuffer> : string;

  /** The value of `job.map` or `job.resume`. It has no effect unless the script returns it. */
  interface Marker {
    readonly kind: "map" | "resume";
  }

  interface SubmitOptions {
    runAt?: Date | string | number;
    key?: string;
    priority?: number;
    description?: string;
    version?: string;
    entry?: string;
    runAs?: string;
  }

  /** `map`, `onMapped` and `reduce` each take a top-level function of the script, or its name. */
  interface MapOptions {
    map?: string | Function;
    onMapped?: string | Function;
    reduce?: string | Function;
    concurrency?: number;
    retries?: number;
    onError?: "fail" | "continue";
  }

  /** A query whose rows become the items of `job.map`. */
  interface ItemQuery {
    sql: string;
    args?: readonly unknown[];
  }

  /** The value of `job.wait`. */
  interface FinishedRun {
    state: string;
    result: any;
    error: string | null;
  }

  /** The first argument of `reduce` in a classic script. Every loop and iterator helper restarts at the first result. */
  type Results<T = any> = Iterable<T> & Omit<IteratorObject<T>, "next" | "return" | "throw" | symbol>;

  /** The first argument of `reduce` in an ES module. */
  interface AsyncResults<T = any> extends AsyncIterable<T> {
    toArray(): Promise<T[]>;
  }

  /** Each `{}` in the first argument is replaced by the next argument. Remaining arguments are appended. */
  interface Logger {
    trace(...values: unknown[]): void;
    debug(...values: unknown[]): void;
    info(...values: unknown[]): void;
    warn(...values: unknown[]): void;
    error(...values: unknown[]): void;
  }

  /** The `db` of a classic script. A failed statement throws an Error whose `code` is the SQLSTATE. */
  interface SyncDatabase {
    query<T = Row>(sql: string, args?: readonly unknown[]): T[];
    /** Returns the number of rows affected. */
    execute(sql: string, args?: readonly unknown[]): number;
    /** Runs `callback` in a transaction, and commits unless it throws. Calls may nest. `callback` must not be async. */
    transaction<T>(callback: () => T): T;
  }

  /** The `db` of an ES module. A failed statement rejects with an Error whose `code` is the SQLSTATE. */
  interface Database {
    query<T = Row>(sql: string, args?: readonly unknown[]): Promise<T[]>;
    /** Resolves to the number of rows affected. */
    execute(sql: string, args?: readonly unknown[]): Promise<number>;
    /** Runs the statements of `tx` in a transaction, and commits unless `callback` rejects. `tx.transaction` nests. */
    transaction<T>(callback: (tx: Database) => T | PromiseLike<T>): Promise<T>;
  }

  /** The members of `job` that are the same in both forms of script. */
  interface BaseJob {
    readonly runId: RunId;
    /** The job's name, or null for a run from `submit_text`. */
    readonly name: string | null;
    readonly attempt: number;
    /** The run's scheduled time in ISO 8601, with microseconds. */
    readonly scheduled: string;
    /** The state last passed to `save` or `resume`, or null. */
    readonly checkpoint: any;
    progress(percent: number | null, message?: string): void;
    /**
     * Releases the worker and requeues the run, if the script returns the marker.
     * `state`, if given, becomes the checkpoint.
     */
    resume(state?: unknown): Marker;
  }

  /** The `job` of a classic script. */
  interface SyncJob extends BaseJob {
    sleep(millis: number): void;
    submit(name: string, params?: object, options?: SubmitOptions): RunId;
    wait(id: RunId | string, timeoutMillis?: number): FinishedRun;
    audit(message: string, data?: unknown): void;
    secret(name: string): string;
    /** Returns the result of the latest successful run of the job `name` in this job's `after`, or null. */
    upstream(name: string): any;
    /** Returns the rows of the dataset `name` in this job's `sources`. */
    source(name: string): any[];
    /** Iterates over the rows of the dataset `name`, for a source that does not fit in memory. */
    sourceRows(name: string): IterableIterator<any>;
    /** Creates a child run for each of `items`, if the script returns the marker. */
    map(items: Iterable<unknown> | ItemQuery, options?: MapOptions): Marker;
    /** Stores `state` as the checkpoint. Inside `db.transaction`, the checkpoint commits with the transaction. */
    save(state: unknown): void;
    /** Appends `row` to the run's output. */
    emit(row: unknown): void;
  }

  /** The `job` of an ES module. */
  interface Job extends BaseJob {
    sleep(millis: number): Promise<void>;
    submit(name: string, params?: object, options?: SubmitOptions): Promise<RunId>;
    wait(id: RunId | string, timeoutMillis?: number): Promise<FinishedRun>;
    audit(message: string, data?: unknown): Promise<void>;
    secret(name: string): Promise<string>;
    /** Returns the result of the latest successful run of the job `name` in this job's `after`, or null. */
    upstream(name: string): Promise<any>;
    /** Returns the rows of the dataset `name` in this job's `sources`. */
    source(name: string): Promise<any[]>;
    /** Iterates over the rows of the dataset `name`, for a source that does not fit in memory. */
    sourceRows(name: string): AsyncIterable<any>;
    /** Creates a child run for each of `items`, if the script returns the marker. */
    map(items: Iterable<unknown> | AsyncIterable<unknown> | ItemQuery, options?: MapOptions): Marker;
    /** Stores `state` as the checkpoint. Inside `db.transaction`, the checkpoint commits with the transaction. */
    save(state: unknown): Promise<void>;
    /** Appends `row` to the run's output. */
    emit(row: unknown): Promise<void>;
  }
}

/** The last argument of `run`, `map`, `onMapped` and `reduce` in an ES module. */
interface Context {
  readonly db: pgjobd.Database;
  readonly job: pgjobd.Job;
  readonly logger: pgjobd.Logger;
  /** Aborts when the run is canceled or times out. */
  readonly signal: AbortSignal;
}

/** Only in classic scripts. An ES module uses the `db` of its `Context`. */
declare var db: pgjobd.SyncDatabase;

/** Only in classic scripts. An ES module uses the `job` of its `Context`. */
declare var job: pgjobd.SyncJob;

declare var logger: pgjobd.Logger;

declare function print(...values: unknown[]): void;

/** Returns the exports of the script resource `name`. Only in classic scripts. */
declare function require(name: string): any;

interface Crypto {
  sha256<E extends pgjobd.DigestEncoding = "hex">(data: string | pgjobd.Bytes, encoding?: E): pgjobd.Digest<E>;
  hmacSha256<E extends pgjobd.DigestEncoding = "hex">(
    key: string | pgjobd.Bytes,
    data: string | pgjobd.Bytes,
    encoding?: E,
  ): pgjobd.Digest<E>;
}
