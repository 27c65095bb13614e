/**
 * Logs a warning for each transaction that has been open for more than `longerThan`, which can delay VACUUM cleanup.
 * @param {{longerThan: string}} params
 */
function run(params) {
  const sessions = db.query(
    "select pid, usename, xact_start from pg_stat_activity where xact_start < now() - $1::interval",
    [params.longerThan],
  );
  for (const session of sessions) {
    logger.warn("session {} of {} began its transaction at {}", session.pid, session.usename, session.xact_start);
  }
  return { message: `${sessions.length} long transactions`, success: true };
}
