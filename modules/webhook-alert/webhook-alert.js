// Posts each alert to a webhook. The URL often contains a token, so the URL is stored as the secret `alert-webhook`.
//
//   pgjobd serve --modules modules/webhook-alert --on-failure webhook-alert --secrets DIR --allow-net hooks.example.com

const ALERT_LABELS = { failed: "failed", problem: "has a problem", overdue: "is overdue" };

/** @param {{alert: keyof typeof ALERT_LABELS, job: string, owner: string, message: string | null, run?: number}} details */
async function run(details) {
  const subject = `${details.owner}/${details.job}${details.run ? ` (run ${details.run})` : ""}`;
  const summary = `${subject} ${ALERT_LABELS[details.alert]}${details.message ? `: ${details.message}` : ""}`;
  // Escape &, < and >: chat services parse them as markup, so an error message could inject links or mention all users.
  const text = summary.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const response = await fetch(job.secret("alert-webhook"), {
    method: "POST",
    // A retry sends the same idempotency key, so that the receiver can distinguish a retry from a new alert.
    headers: { "content-type": "application/json", "idempotency-key": String(job.runId) },
    body: JSON.stringify({ text, ...details }),
    signal: AbortSignal.timeout(10_000),
  });
  if (!response.ok) throw new Error(`the webhook returned HTTP status ${response.status}`);
}
