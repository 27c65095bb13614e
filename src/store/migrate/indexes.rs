//! Builds the indexes of `sql/concurrent_indexes.sql` while runs are written.

use tokio_postgres::{Client, GenericClient};

use super::release::Release;
use crate::domain::sql_statement::split_statements;
use crate::postgres::Error;

/// "pgjobi" in ASCII. This key differs from the upgrade lock's, because a concurrent build waits for every older
/// snapshot, including that of a node which is waiting for the upgrade's lock.
const INDEX_BUILD_LOCK: i64 = 0x7067_6a6f_6269;

pub struct MissingIndex<'a> {
    pub name: &'a str,
    /// The statement after CREATE INDEX.
    definition: &'a str,
}

/// An interrupted build leaves an invalid index, which counts as missing.
pub async fn list_missing<'a>(
    client: &impl GenericClient,
    release: &'a Release,
) -> Result<Vec<MissingIndex<'a>>, Error> {
    let sql = "select array(select relname::text from pg_index join pg_class c on c.oid = indexrelid
                            where relnamespace = to_regnamespace('pgjobd') and indisvalid)";
    let valid_index_names: Vec<String> = client.query_one(sql, &[]).await?.get(0);
    let indexes = split_statements(&release.concurrent_indexes).into_iter().map(|statement| {
        let statement = &release.concurrent_indexes[statement.range];
        let definition = statement.strip_prefix("create index ").expect("the file holds only CREATE INDEX");
        MissingIndex { name: definition.split(' ').next().unwrap_or_default(), definition }
    });
    Ok(indexes.filter(|index| !valid_index_names.iter().any(|name| name == index.name)).collect())
}

/// Builds the missing indexes and returns their names, or `None` if another session is building them.
pub async fn build_missing(client: &Client, release: &Release) -> Result<Option<Vec<String>>, Error> {
    if !client.query_one("select pg_try_advisory_lock($1)", &[&INDEX_BUILD_LOCK]).await?.get::<_, bool>(0) {
        return Ok(None);
    }
    let mut built_names = Vec::new();
    for MissingIndex { name, definition } in list_missing(client, release).await? {
        client.batch_execute(&format!("drop index concurrently if exists {name}")).await?;
        client.batch_execute(&format!("create index concurrently {definition}")).await?;
        built_names.push(name.to_owned());
    }
    client.execute("select pg_advisory_unlock($1)", &[&INDEX_BUILD_LOCK]).await?;
    Ok(Some(built_names))
}
