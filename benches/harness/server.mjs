/**
 * @file The temporary PostgreSQL server that all systems share. The server runs with fsync on, listens on
 * loopback TCP and is deleted on exit.
 */
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { chown, mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { createServer } from "node:net";
import { ManagedProcess } from "./process.mjs";
import { waitUntil } from "./polling.mjs";

const SERVER_SETTINGS = {
  listen_addresses: "127.0.0.1",
  unix_socket_directories: "",
  fsync: "on",
  shared_buffers: "1GB",
  max_wal_size: "8GB",
  max_connections: 200,
};

// Of the configurations measured (client connections or background workers, with 32 or 100 concurrent jobs), this
// configuration was marginally the fastest for a burst.
const CRON_SETTINGS = {
  shared_preload_libraries: "pg_cron",
  "cron.use_background_workers": "on",
  "cron.max_running_jobs": 100,
  max_worker_processes: 120,
  "cron.log_run": "off",
  "cron.log_statement": "off",
};

// A trial's role connects to its own database without a password, because pg_cron's background workers have no
// authentication overhead either.
const PG_HBA_CONF = `host all admin 127.0.0.1/32 scram-sha-256
host sameuser all 127.0.0.1/32 trust
host all all 127.0.0.1/32 scram-sha-256
`;

export async function findFreePort() {
  await using listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  return /** @type {import("node:net").AddressInfo} */ (listener.address()).port;
}

/** Returns the uid and gid of the `postgres` account when running as root, which PostgreSQL does not allow. */
function getServerAccount() {
  if (process.getuid?.() !== 0) return undefined;
  const [uid, gid] = ["-u", "-g"].map((flag) => Number(execFileSync("id", [flag, "postgres"], { encoding: "utf8" })));
  return { uid, gid };
}

/**
 * @param {AsyncDisposableStack} stack Stops and deletes the server on disposal.
 * @param {string} postgresDirectory The directory that contains PostgreSQL's bin/.
 * @param {boolean} withCron
 * @returns {Promise<string>} A superuser connection URL.
 */
export async function startServer(stack, postgresDirectory, withCron) {
  // The default is /var/tmp because /tmp is often a tmpfs, where fsync is a no-op.
  const serverDirectory = await mkdtemp(`${process.env.TMPDIR ?? "/var/tmp"}/pgjobd-bench-`);
  stack.defer(() => rm(serverDirectory, { recursive: true }));
  const password = randomUUID();
  await writeFile(`${serverDirectory}/password`, password);
  const owner = getServerAccount();
  if (owner) for (const path of [serverDirectory, `${serverDirectory}/password`]) await chown(path, owner.uid, owner.gid);

  const spawnOptions = { ...owner, cwd: serverDirectory };
  const initdbArgs = ["-D", "data", "-U", "admin", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-locale"];
  await new ManagedProcess(`${postgresDirectory}/bin/initdb`, initdbArgs, spawnOptions).waitForSuccess();
  await writeFile(`${serverDirectory}/data/pg_hba.conf`, PG_HBA_CONF);

  const port = await findFreePort();
  const settings = Object.entries({ ...SERVER_SETTINGS, ...(withCron && CRON_SETTINGS), port });
  const args = ["-D", "data", ...settings.map(([name, value]) => `--${name}=${value}`)];
  const server = new ManagedProcess(`${postgresDirectory}/bin/postgres`, args, { ...spawnOptions, killSignal: "SIGINT" });
  stack.defer(() => server.stop());
  await waitUntil("PostgreSQL to start", async () => {
    server.assertAlive();
    return /^ready/m.test(await readFile(`${serverDirectory}/data/postmaster.pid`, "utf8").catch(() => ""));
  });
  return `postgres://admin:${password}@127.0.0.1:${port}/postgres`;
}
