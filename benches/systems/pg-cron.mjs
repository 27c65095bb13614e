/** @file The adapter for pg_cron, which runs inside the server. The pg_cron settings are in harness/server.mjs. */
import { System, SystemUnavailableError } from "./system.mjs";

export class PgCron extends System {
  static label = "pg_cron";
  /** Whether schedules in seconds are supported, which requires pg_cron 1.5 or later. */
  supportsSecondSchedules = false;

  async install() {
    const { adminClient, stack } = this.db;
    const { rows } = await adminClient.query(
      "select current_setting('cron.database_name', true) = current_database() as is_cron_database",
    );
    if (!rows[0].is_cron_database)
      throw new SystemUnavailableError("pg_cron must be preloaded, and the URL's database must be cron.database_name");
    await adminClient.query("create extension if not exists pg_cron");
    const { rows: versions } = await adminClient.query("select extversion from pg_extension where extname = 'pg_cron'");
    this.supportsSecondSchedules = versions[0].extversion.localeCompare("1.5", "en", { numeric: true }) >= 0;
    stack.defer(() => this.unscheduleJobs());
  }

  /**
   * Schedules each job to insert its 1-based index into `effect`.
   * @param {string[]} jobNames
   * @param {string} schedule
   */
  async scheduleTicks(jobNames, schedule) {
    await this.db.adminClient.query(
      `select count(cron.schedule_in_database(name, $2, format('insert into effect (n) values (%s)', n), $3, $3))
       from unnest($1::text[]) with ordinality input (name, n)`,
      [jobNames, schedule, this.db.name],
    );
  }

  async unscheduleJobs() {
    await this.db.adminClient.query("delete from cron.job where database = $1", [this.db.name]);
  }
}
