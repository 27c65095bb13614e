//! Tracks the job logins that the server rejects or has no connection slot for.

use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;
use crate::postgres::pool::job_connections::Login;

/// The prefix of the problem of a login that gets no connection. The SQL function `_is_connection_shortage` matches it.
const NO_CONNECTION_PREFIX: &str = "the daemon gets no connection as role";

/// Returns each login that a job requires, other than the daemon's own, or that got no connection, and whether it has a
/// recorded problem. The query is a loose index scan, which reads one job per login.
pub async fn list_required_logins(db: &InternalPool) -> Result<Vec<(Login, bool)>, Error> {
    let rows = db
        .query(
            "with recursive used (login) as (
                 select '{}'::text[] collate \"C\"
                 union all
                 select (select array[owner, database] from job where array[owner, database] > login order by 1 limit 1)
                 from used where login is not null
             ), required as (
                 select login[1] as owner, login[2] as database from used
                 where login[1] <> session_user or login[2] is not null
                 union
                 select role, nullif(database, '') from _login_problem where _is_connection_shortage(problem)
             ), stale as (
                 delete from _login_problem l
                 where not exists (select from required w where (w.owner, coalesce(w.database, '')) = (l.role, l.database))
             )
             select owner, database,
                    exists (select from _login_problem l where (l.role, l.database) = (w.owner, coalesce(w.database, '')))
             from required w",
            &[],
        )
        .await?;
    let read_login = |row: &tokio_postgres::Row| Login { role: row.get::<_, &str>(0).into(), database: row.get(1) };
    Ok(rows.iter().map(|row| (read_login(row), row.get(2))).collect())
}

/// Describes a failed login, and how an operator can fix it.
pub fn describe_login_error(login: &Login, error: &Error) -> String {
    let Error::Refused(reason) = error else {
        return format!(
            "{NO_CONNECTION_PREFIX} \"{}\": {error}; its runs wait for one. If that lasts, check the role's and the database's \
             CONNECTION LIMIT, max_connections and any pooler",
            login.role
        );
    };
    if let Some(name) = &login.database
        && reason.ends_with(&format!("database \"{name}\" does not exist"))
    {
        return format!("its database \"{name}\" does not exist: create it, or correct the job's database");
    }
    format!(
        "the daemon cannot log in as role \"{}\": {reason}; give the role LOGIN and CONNECT, and the daemon its \
         password in the password file (PGPASSFILE), a client certificate or a peer mapping",
        login.role
    )
}

/// Records the login's `problem`, or clears it if `problem` is `None`. Returns whether the stored value changed.
pub async fn set_login_problem(db: &InternalPool, login: &Login, problem: Option<&str>) -> Result<bool, Error> {
    let (role, database) = (&*login.role, login.database.as_deref().unwrap_or_default());
    match problem {
        Some(problem) => {
            // If a run hit the login error, this notification starts the periodic retries that detect when it is fixed.
            let sql = "insert into _login_problem values ($1, $2, $3)
                       on conflict (role, database) do update set problem = $3 where _login_problem.problem <> $3
                       returning _notify_nodes('changed')";
            db.query(sql, &[&role, &database, &problem]).await
        }
        None => {
            let sql = "delete from _login_problem where (role, database) = ($1, $2) returning _notify_nodes('survey')";
            db.query(sql, &[&role, &database]).await
        }
    }
    .map(|rows| !rows.is_empty())
}
