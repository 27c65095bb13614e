//! The size limits and character encoding of a run's stored log and error.

use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;

#[test]
fn characters_outside_the_database_encoding_are_replaced() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    for sql in ["drop database {}", "create database {} owner {} template template0 encoding LATIN1 locale 'C'"] {
        Postgres::get_shared().run_psql("postgres", &sql.replace("{}", &test_db.name));
    }
    let _daemon = test_db.start_daemon(&[]);
    let script = r"function run() {
        logger.info('é done \u2705'); job.progress(50, '5 \u20ac'); job.audit('6 \u20ac');
        return { success: false, message: 'é 7 \u20ac' };
    }";
    assert_eq!(test_db.run_text("script", script, "state, error, progress_message"), "failed|é 7 ?|5 ?");
    assert_eq!(test_db.query("select message from run_log"), "é done ?");
    assert_eq!(test_db.query("select message from audit where action = 'note'"), "6 ?");

    let long_error = "do $$ begin raise '%', repeat('x', 20000); end $$";
    assert_eq!(test_db.run_text("sql", long_error, "right(error, 3)"), "xx?");
}

#[test]
fn log_stops_at_its_byte_limit() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = "function run() { for (let n = 0; n < 1000; n++) print('x'.repeat(16000)); print('short') }";
    let sql = "do $$ begin for n in 1..1000 loop raise notice '%', repeat('x', 16000); end loop; raise notice 'short'; end $$";
    for (kind, text) in [("script", script), ("sql", sql)] {
        let run = test_db.run_text(kind, text, "id");
        assert_eq!(
            test_db.query(&format!(
                "select ltrim(message, 'x'), count(*) from run_log where run = {run} group by 1 order by 1"
            )),
            "|655\n346 more lines were dropped: a run may log 10 MB (--max-log-bytes)|1"
        );
    }
}
