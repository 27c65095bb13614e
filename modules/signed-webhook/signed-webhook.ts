// Posts an event to a webhook, signed with the secret `webhook-key`.
//
//   pgjobd serve --modules modules/signed-webhook --secrets DIR --allow-net hooks.example.com
//   select submit('signed-webhook', '{"url": "https://hooks.example.com/paid", "event": {"order": 22}}');

import { buildSignatureHeaders } from "./signing.ts";

interface Params {
  url: string;
  event: unknown;
}

export async function run({ url, event }: Params, { job, logger, signal }: Context): Promise<number> {
  const body = JSON.stringify(event);
  const signatureHeaders = buildSignatureHeaders(await job.secret("webhook-key"), body);
  const response = await fetch(url, {
    method: "POST",
    // A retry sends the same idempotency key, so that the receiver can distinguish a retry from a new event.
    headers: { "content-type": "application/json", "idempotency-key": String(job.runId), ...signatureHeaders },
    body,
    signal,
  });
  if (!response.ok) throw new Error(`the webhook returned HTTP status ${response.status}`);
  logger.info("delivered at attempt {}", job.attempt);
  return response.status;
}
