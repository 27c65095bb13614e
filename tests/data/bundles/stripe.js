import Stripe from "stripe";

export async function run({ url, webhook }) {
  const { hostname: host, port } = new URL(url);
  const stripe = new Stripe("sk_test_mock", { host, port, protocol: "http", maxNetworkRetries: 1 });
  const customer = await stripe.customers.create({ email: "ada@shop.test", metadata: { order: "7" } });
  const errorType = await stripe.customers.retrieve("cus_missing").catch((error) => error.type);
  const event = await stripe.webhooks.constructEventAsync(webhook.payload, webhook.signature, webhook.secret);
  return { customerId: customer.id, errorType, eventType: event.type };
}
