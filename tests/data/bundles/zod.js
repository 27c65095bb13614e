import { z } from "zod";

const Order = z.object({
  email: z.email(),
  url: z.url(),
  lines: z.array(z.object({ sku: z.string(), quantity: z.int().positive().default(1) })).min(1),
});

export function run({ order }) {
  const result = Order.safeParse(order);
  return result.success ? result.data : result.error.issues.map((issue) => issue.path.join("."));
}
