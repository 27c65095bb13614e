// Signs a webhook's body together with the time, so that the receiver can reject forged and replayed requests.

export interface SignatureHeaders {
  "x-timestamp": string;
  "x-signature": string;
}

export function buildSignatureHeaders(secret: string, body: string): SignatureHeaders {
  const timestamp = String(Math.floor(Date.now() / 1000));
  return { "x-timestamp": timestamp, "x-signature": crypto.hmacSha256(secret, `${timestamp}.${body}`) };
}
