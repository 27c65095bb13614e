//! The queries for installed modules, each node's module files, and text resources that refer to a file.

use uuid::Uuid;

use super::columns::collect_column;
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

/// The result of reading one module file on this node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModuleFileStatus {
    pub source: String,
    pub name: Option<String>,
    pub digest: Option<String>,
    pub error: Option<String>,
}

/// Replaces the list of this node's files.
pub async fn save_module_files(
    db: &InternalPool,
    node_id: i32,
    directory: Option<&str>,
    files: &[ModuleFileStatus],
) -> Result<(), Error> {
    db.query(
        "select _save_module_files($1, $2, $3, $4, $5, $6)",
        &[
            &node_id,
            &directory,
            &collect_column(files, |file| &file.source),
            &collect_column(files, |file| &file.name),
            &collect_column(files, |file| &file.digest),
            &collect_column(files, |file| &file.error),
        ],
    )
    .await
    .map(drop)
}

/// Returns the names of the modules whose installed content is on a live node's disk. With `include_restarting`, a node
/// that stopped in the last 15 minutes counts too, unless another node has taken over its directory.
pub async fn list_modules_on_disk(db: &InternalPool, include_restarting: bool) -> Result<Vec<String>, Error> {
    let sql = "select name from _module m
               where exists (
                   select from _module_file f join _node n on n.id = f.node
                   where (f.name, f.digest) = (m.name, m.digest)
                     and (n.stopped is null or ($1 and n.stopped > now() - interval '15 minutes' and _may_node_restart(n)))
               )";
    Ok(db.query(sql, &[&include_restarting]).await?.iter().map(|row| row.get(0)).collect())
}

/// The names of this node's modules that differ from what is installed, and that the previous node in its directory
/// had with the same content. For those modules, this node's start is a restart, not a deployment.
pub async fn list_superseded_before_restart(db: &InternalPool, node_id: i32) -> Result<Vec<String>, Error> {
    let sql = "select own.name from _module_file own
               join _module m on m.name = own.name and m.digest <> own.digest and not m.is_fallback
               join _module_file previous on (previous.name, previous.digest) = (own.name, own.digest)
               where own.node = $1 and previous.node = (
                   select max(id) from _node where id < $1 and folder = (select folder from _node where id = $1)
               )";
    Ok(db.query(sql, &[&node_id]).await?.iter().map(|row| row.get(0)).collect())
}

pub async fn expire_removed_jobs(db: &InternalPool) -> Result<(), Error> {
    db.query_with_long_timeout("select _expire_removed_jobs()", &[]).await.map(drop)
}

/// Returns whether any of `job_uuids` was installed by a module other than `module`.
pub async fn has_jobs_of_other_module(db: &InternalPool, module: &str, job_uuids: &[Uuid]) -> Result<bool, Error> {
    let sql = "select exists (select from _module_row where kind = 'job' and uuid = any ($1) and module <> $2)";
    Ok(db.query_one(sql, &[&job_uuids, &module]).await?.get(0))
}

pub async fn install_module(db: &InternalPool, bundle: &str, source: &str, is_fallback: bool) -> Result<(), Error> {
    db.query_with_long_timeout("select _install_module($1::text::jsonb, $2, $3)", &[&bundle, &source, &is_fallback])
        .await
        .map(drop)
}

pub async fn list_abandoned_modules(db: &InternalPool) -> Result<Vec<String>, Error> {
    Ok(db.query("select name from _abandoned_module", &[]).await?.iter().map(|row| row.get(0)).collect())
}

/// Removes the modules in `names` that are still abandoned, and returns their names.
pub async fn remove_modules(db: &InternalPool, names: &[String]) -> Result<Vec<String>, Error> {
    Ok(db
        .query_with_long_timeout("select _remove_modules($1)", &[&names])
        .await?
        .iter()
        .map(|row| row.get(0))
        .collect())
}

/// A text resource with method `url` that no module installed.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct UrlResource {
    pub owner: String,
    pub name: String,
    pub url: String,
}

/// Returns each URL resource, and whether no node has tried to read it yet.
pub async fn list_url_resources(db: &InternalPool) -> Result<Vec<(UrlResource, bool)>, Error> {
    let rows = db
        .query(
            "select t.owner, t.name, t.value, (select r.text_id is null and r.problem is null from _resource r
                                               where (r.name, r.owner) = (t.name, t.owner)) is true as unread
             from textresource t
             where t.method = 'url'
               and ((select true from _module_row m where (m.kind, m.uuid, m.owner) = ('textresource', t.uuid, t.owner)) is null
                    or (select r.text_id from _resource r where (r.name, r.owner) = (t.name, t.owner)) is null)",
            &[],
        )
        .await?;
    Ok(rows
        .iter()
        .map(|row| (UrlResource { owner: row.get(0), name: row.get(1), url: row.get(2) }, row.get(3)))
        .collect())
}

pub async fn resolve_url(db: &InternalPool, row: &UrlResource, content: &Result<String, String>) -> Result<(), Error> {
    let (text, problem) = (content.as_ref().ok(), content.as_ref().err());
    db.query("select _resolve_url($1, $2, $3, $4, $5)", &[&row.owner, &row.name, &row.url, &text, &problem])
        .await
        .map(drop)
}
