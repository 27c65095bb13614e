// A resumable sharded backfill, which populates a new column and updates each row exactly once.
//
//   create table account (id bigint primary key, email text, email_key text);
//   select pgjobd.submit('backfill-email', key => 'first');

/**
 * Splits the ids into ranges of equal width.
 * @param {{shards: number}} params
 */
function run(params) {
  const sql = `select first, first + width - 1 as last
               from (select min(id) as low, max(id) as high, (max(id) - min(id)) / $1 + 1 as width from account) ids,
                    generate_series(low, high, width) first`;
  return job.map({ sql, args: [params.shards] });
}

/**
 * Updates one slice of a shard. The checkpoint commits in the same transaction as the rows, so both stay consistent
 * after a crash.
 * @param {{first: number | bigint, last: number | bigint}} shard
 * @param {{slice: number}} params
 */
function map(shard, params) {
  const { next, rows } = job.checkpoint ?? { next: shard.first, rows: 0 };
  return db.transaction(() => {
    const [slice] = db.query(
      `with changed as (
         update account set email_key = lower(btrim(email))
         where id = any (array(select id from account where id between $1 and $2 order by id limit $3))
         returning id
       )
       select max(id) + 1 as next, count(*) as rows from changed`,
      [next, shard.last, params.slice],
    );
    if (slice.rows === 0) return rows;
    job.save({ next: slice.next, rows: rows + slice.rows });
    return job.resume();
  });
}

/** @param {pgjobd.Results<number>} results */
function reduce(results) {
  return { rows: results.reduce((sum, rows) => sum + rows, 0) };
}
