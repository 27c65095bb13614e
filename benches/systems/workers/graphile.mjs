/** @file The Graphile Worker process with its fastest settings, about ten times as fast as the defaults. */
import { Logger, run } from "graphile-worker";
import { concurrency, jobNames, executeTask } from "./task-executor.mjs";

/** @type {import("graphile-worker").Task} */
const handleJob = async (payload, { withPgClient }) => {
  await executeTask(payload, (text, values) => withPgClient((client) => client.query({ name: text, text, values })));
};

const runner = await run({
  taskList: Object.fromEntries(jobNames.map((jobName) => [jobName, handleJob])),
  logger: new Logger(() => (level, message) => {
    if (level === "error") console.error(message);
  }),
  noHandleSignals: true,
  parsedCronItems: [],
  preset: {
    worker: {
      connectionString: process.env.DATABASE_URL,
      concurrentJobs: concurrency,
      maxPoolSize: 25,
      localQueue: { size: Math.max(500, 2 * concurrency) },
      completeJobBatchDelay: 0,
      failJobBatchDelay: 0,
    },
  },
});
await runner.promise;
