//! Subscriptions to datasets.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{Error, ErrorKind, Result};
use super::handle::Client;
use super::json::Json;
use super::output::OutputFormat;
use super::page::{self, Conditions, Page, non_blank};

/// A row of the view `subscription`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Subscription {
    pub id: i64,
    pub job: Option<String>,
    pub owner: String,
    pub subscriber: String,
    pub vars: Json,
    pub created: DateTime<Utc>,
    pub expires: DateTime<Utc>,
    /// The seconds until expiry, by the database's clock.
    pub expires_in: f64,
    /// The version of the rows, which changes whenever they do. Null before the first update.
    pub version: Option<i64>,
    pub row_count: Option<i64>,
    pub last_update: Option<DateTime<Utc>>,
    pub last_change: Option<DateTime<Utc>>,
    /// The error of the last update, if it failed.
    pub error: Option<String>,
    pub waiting_for: Option<String>,
    pub problem: Option<String>,
}

const COLUMNS: &str = "
    id, job, owner, subscriber, vars, created, least(expires, '9999-12-31Z') as expires,
    date_part('epoch', least(expires, '9999-12-31Z') - clock_timestamp()) as expires_in, version, row_count,
    last_update, last_change, error, waiting_for, problem";

#[derive(Debug, Clone, Default, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SubscriptionFilter {
    pub job: Option<String>,
    pub cursor: Option<String>,
    /// Items per page: 50 by default, and at most 1,000.
    pub limit: Option<u32>,
}

fn subscription_not_found(id: i64) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no subscription {id}; it may have expired"))
}

impl Client {
    /// Returns the subscription's id. `ttl` is in seconds.
    pub async fn subscribe(&self, job: &str, vars: Option<&Json>, ttl: f64) -> Result<i64> {
        let vars = vars.map_or("{}", Json::as_str);
        self.query_value("pgjobd.subscribe($1, $2::text::jsonb, $3 * interval '1 second')", &[&job, &vars, &ttl]).await
    }

    /// Extends the subscription to `ttl` seconds from now. Without `ttl`, its previous TTL applies.
    pub async fn renew_subscription(&self, id: i64, ttl: Option<f64>) -> Result<()> {
        let was_renewed: bool = self.query_value("pgjobd.renew($1, $2 * interval '1 second')", &[&id, &ttl]).await?;
        was_renewed.then_some(()).ok_or_else(|| subscription_not_found(id))
    }

    pub async fn unsubscribe(&self, id: i64) -> Result<()> {
        let was_deleted: bool = self.query_value("pgjobd.unsubscribe($1)", &[&id]).await?;
        was_deleted.then_some(()).ok_or_else(|| subscription_not_found(id))
    }

    pub async fn get_subscription(&self, id: i64) -> Result<Subscription> {
        let sql = format!("select {COLUMNS} from pgjobd.subscription where id = $1");
        self.query_optional_row(&sql, &[&id]).await?.ok_or_else(|| subscription_not_found(id))
    }

    /// Returns a page of subscriptions, newest first.
    pub async fn list_subscriptions(&self, filter: &SubscriptionFilter) -> Result<Page<Subscription>> {
        let limit = page::validate_limit(filter.limit, 50)?;
        let mut conditions = Conditions::default();
        conditions.add_if_some("job = $", non_blank(&filter.job));
        conditions.add_if_some("id < $", page::parse_id_cursor(&filter.cursor)?);
        let sql = format!(
            "select {COLUMNS} from pgjobd.subscription where {} order by id desc limit {limit} + 1",
            conditions.to_sql()
        );
        let page = self
            .query_page(&sql, &conditions, limit, |subscription: &Subscription| subscription.id.to_string())
            .await?;
        // An unknown job is an error, but a name that several owners use is not.
        if page.items.is_empty()
            && let Some(job) = non_blank(&filter.job)
            && let Err(error) = self.find_job(&job).await
            && error.kind != ErrorKind::Conflict
        {
            return Err(error);
        }
        Ok(page)
    }

    /// Streams the rows of one dataset version, in the same format as [`Client::stream_output`].
    pub async fn stream_subscription_data(
        &self,
        id: i64,
        format: OutputFormat,
        columns: &[String],
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        self.stream_rows(&format!("pgjobd.data({id})"), format, columns).await
    }
}
