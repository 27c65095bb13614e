// A transform of two feeds: the shops of one region, by descending revenue. Each subscribed region has one cache.
//
//   select pgjobd.submit('shop-tables');
//   select pgjobd.subscribe('revenue', '{"region": "north"}') as north \gset
//   select * from pgjobd.data(:north);

/** @param {{region: string}} params */
function run({ region }) {
  const centsByShop = new Map(job.source("sales").map((sale) => [sale.shop, sale.cents]));
  return job
    .source("shops")
    .filter((shop) => shop.region === region)
    .map((shop) => ({ shop: shop.name, cents: centsByShop.get(shop.id) ?? 0 }))
    .sort((a, b) => b.cents - a.cents);
}
