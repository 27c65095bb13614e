// Exports a table of any size, ordered by a unique key. The parts are read on all nodes, each in a separate snapshot.
//
//   select pgjobd.submit('export-table', '{"table": "account"}');
//   select * from pgjobd.output(<the run's id>);

/** @typedef {{table: string, key: string, step: number}} Params */

/**
 * Returns `params.table` and `params.key` as SQL identifiers, quoted by the server.
 * @param {Params} params
 */
function quoteIdentifiers(params) {
  if (!params.table) throw new Error('params.table is required, for example {"table": "account"}');
  return db.query('select $1::regclass::text as "table", quote_ident($2) as key', [params.table, params.key])[0];
}

/**
 * Splits the table into parts of `params.step` rows.
 * @param {Params} params
 */
function run(params) {
  const { table, key } = quoteIdentifiers(params);
  const sql = `select k::text as first, lead(k::text) over (order by k) as next
               from (select ${key} as k, row_number() over (order by ${key}) - 1 as n from ${table}) numbered
               where n % $1 = 0 order by k`;
  return job.map({ sql, args: [params.step] });
}

/**
 * @param {{first: string, next: string | null}} part
 * @param {Params} params
 */
function map({ first, next }, params) {
  const { table, key } = quoteIdentifiers(params);
  const [rangeCondition, args] = next === null ? [`${key} >= $1`, [first]] : [`${key} >= $1 and ${key} < $2`, [first, next]];
  const rows = db.query(`select * from ${table} where ${rangeCondition} order by ${key}`, args);
  for (const row of rows) job.emit(row);
  return rows.length;
}

/** @param {pgjobd.Results<number>} results */
function reduce(results) {
  return { rows: results.reduce((sum, rows) => sum + rows, 0) };
}
