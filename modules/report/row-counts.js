// A map/reduce report: the exact number of rows in a schema, counted per table across all nodes.
//
//   select pgjobd.submit('row-counts', '{"schema": "public"}');

/** @param {{schema: string}} params */
function run(params) {
  const sql = `select format('%I.%I', nspname, relname) as name
               from pg_class join pg_namespace n on n.oid = relnamespace
               where nspname = $1 and relkind = 'r' order by relname`;
  return job.map({ sql, args: [params.schema] }, { concurrency: 4, onError: "continue" });
}

/** @param {{name: string}} table `name` is already quoted by `format` in `run`. */
function map({ name }) {
  return { name, rows: db.query(`select count(*) as n from only ${name}`)[0].n };
}

/**
 * @param {pgjobd.Results} results
 * @param {{top: number}} params
 */
function reduce(results, params) {
  const largestTables = [];
  const unreadableTables = [];
  let totalRows = 0;
  for (const result of results) {
    if (result.success === false) {
      unreadableTables.push(result.item.name);
      continue;
    }
    totalRows += result.rows;
    largestTables.push(result);
    largestTables.sort((a, b) => b.rows - a.rows).splice(params.top);
  }
  return { rows: totalRows, largest: largestTables, unreadable: unreadableTables };
}
