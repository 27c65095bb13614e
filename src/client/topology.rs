//! Reads the dependencies between jobs, and between runs.

use std::collections::HashSet;

use serde::Deserialize;

use super::error::Result;
use super::handle::Client;
use super::json::Json;

/// The rows of the view `topology` that have the same upstream and downstream.
#[derive(Debug, Deserialize)]
pub struct Edge {
    pub kind: String,
    pub owner: String,
    pub upstream: String,
    /// `None` for subscriptions.
    pub downstream: Option<String>,
    pub count: i64,
}

/// A row of the view `dataset`.
#[derive(Debug, Deserialize)]
pub struct Cache {
    pub job: String,
    pub owner: String,
    pub vars: Json,
    pub row_count: Option<i64>,
    pub error: Option<String>,
}

impl Client {
    pub async fn list_edges(&self) -> Result<Vec<Edge>> {
        let sql = "select owner, upstream, downstream, kind, count(*) from pgjobd.topology
                   group by 1, 2, 3, 4 order by 1, 2, 3, 4";
        self.query_rows(sql, &[]).await
    }

    /// Returns the live caches of the jobs identified by the parallel arrays `names` and `owners`.
    pub async fn list_caches(&self, names: &[&str], owners: &[&str]) -> Result<Vec<Cache>> {
        let sql = "select job, owner, vars, row_count, error from pgjobd.dataset
                   where (job, owner) in (select * from unnest($1::text[], $2::text[]))";
        self.query_rows(sql, &[&names, &owners]).await
    }

    /// Returns the ids in `runs` that have children.
    pub async fn filter_runs_with_children(&self, runs: &[i64]) -> Result<HashSet<i64>> {
        let sql = "array(select p.id from unnest($1::bigint[]) p (id)
                         where (select true from pgjobd.run r where r.parent = p.id order by r.item limit 1))";
        self.query_value(sql, &[&runs]).await
    }
}
