/**
 * @file The process of the HTTP endpoint. It answers `{"n": n}` with `{"twice": 2n}` after the delay in its argument,
 * in ms. It prints its port when it listens, and its request totals on SIGTERM.
 */
import { createServer } from "node:http";

const delayMs = Number(process.argv[2]);
const totals = { requestCount: 0, peakConcurrency: 0 };
let activeCount = 0;

const server = createServer({ keepAliveTimeout: 60_000 }, (request, response) => {
  totals.requestCount++;
  totals.peakConcurrency = Math.max(totals.peakConcurrency, ++activeCount);
  let body = "";
  request.on("data", (chunk) => (body += chunk));
  request.on("end", () =>
    setTimeout(() => {
      activeCount--;
      response.setHeader("content-type", "application/json");
      response.end(JSON.stringify({ twice: 2 * JSON.parse(body).n }));
    }, delayMs),
  );
});
server.listen({ host: "127.0.0.1", port: 0, backlog: 4096 }, () => {
  console.log(/** @type {import("node:net").AddressInfo} */ (server.address()).port);
});
process.on("SIGTERM", () => process.stdout.write(JSON.stringify(totals), () => process.exit(0)));
