//! HINT lines for errors that result from running SQL as a job, where the server's message suggests another cause.

use crate::postgres::Error;

const PGJOBD_FUNCTIONS: [&str; 5] = ["params", "progress", "submit", "upstream", "source"];
const JAVASCRIPT_KEYWORDS: [&str; 5] = ["function ", "async ", "const ", "let ", "var "];

/// Returns the HINT line to append to the `error` of `statement`, or an empty string.
pub fn get_error_hint(error: &Error, statement: &str) -> &'static str {
    let Error::Server { code, message, .. } = error else { return "" };
    match code.as_str() {
        "42883" if PGJOBD_FUNCTIONS.iter().any(|name| message.starts_with(&format!("function {name}("))) => {
            "\nHINT: If you mean pgjobd's function, put pgjobd. before it: a job's search_path never holds that schema."
        }
        "3F000" if message.starts_with("schema \"pgjobd\"") => {
            "\nHINT: pgjobd's functions are not in a job's other database. \
             Its params are current_setting('pgjobd.params')::jsonb."
        }
        "08P01" if message.starts_with("bind message supplies 0 parameters") => {
            "\nHINT: A job has no $1. Read its params with pgjobd.params() ->> 'name'."
        }
        "42601" if JAVASCRIPT_KEYWORDS.iter().any(|keyword| statement.trim_start().starts_with(keyword)) => {
            "\nHINT: If this is JavaScript, its type must be 'script' and not 'sql'."
        }
        "42601" if message.ends_with(r#""\""#) => get_psql_command_hint(statement),
        _ => "",
    }
}

fn get_psql_command_hint(statement: &str) -> &'static str {
    if statement.contains("\\gexec") {
        // A DO block cannot execute VACUUM or CREATE INDEX CONCURRENTLY, the usual uses of \gexec.
        "\nHINT: A job is plain SQL, with none of psql's backslash commands. For \\gexec, use a job of type 'script': \
         function run() { for (const row of db.query(`QUERY`)) for (const sql of Object.values(row)) \
         if (sql) db.execute(sql) }"
    } else if statement.contains("\\gset") || statement.contains("\\set") {
        "\nHINT: A job is plain SQL, with none of psql's backslash commands. For a variable, assign it with \
         set_config('my.name', VALUE::text, false) and read it with current_setting('my.name')."
    } else {
        "\nHINT: A job is plain SQL, with none of psql's backslash commands."
    }
}
