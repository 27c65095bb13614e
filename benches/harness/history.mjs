/** @file Generates a large run history without executing the runs. */

/**
 * Copies the only finished run to ids 2 to `runCount`, distributed over all jobs and over slightly less than the
 * 30-day retention period.
 * @param {import("./database.mjs").Database} db
 * @param {number} runCount
 * @param {string} [jobIndexSql] A SQL expression for the zero-based index of run `n`'s job among all jobs, ordered by id.
 * @param {Record<string, string>} [extraColumnSql] SQL expressions that override further columns, by column name.
 */
export async function fillHistory(db, runCount, jobIndexSql = "n % cardinality(ids)", extraColumnSql = {}) {
  /** @type {Record<string, string>} */
  const columnSql = {
    id: "n",
    job: "j.name",
    job_id: "j.id",
    created: "t",
    scheduled: "t",
    started: "t",
    completed: "t",
    ...extraColumnSql,
  };
  const columns = (await db.client.query("select * from pgjobd._history")).fields.map((field) => field.name);
  await db.queryRows(
    // Job names are cast to the fixed-width type `name`, so that an array subscript takes constant time.
    `insert into pgjobd._history
     select ${columns.map((column) => columnSql[column] ?? `h."${column}"`).join(", ")}
     from (select * from pgjobd._history limit 1) h,
          (select array_agg(name::name order by id) as names, array_agg(id order by id) as ids from pgjobd.job) jobs,
          (select generate_series(2, $1::integer) as n) series,
          lateral (select names[(${jobIndexSql}) + 1] as name, ids[(${jobIndexSql}) + 1] as id) j,
          lateral (select now() - interval '29 days 20 hours' * (1 - n::float8 / $1::integer) as t) run_time`,
    [runCount],
  );
  await db.queryRows("select setval('pgjobd._run_id', $1)", [runCount]);
  await db.queryRows("vacuum pgjobd._history");
}
