//! The handlers for `/api/subscriptions`, including the server-sent event stream.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::download::{DownloadOptions, DownloadResponse};
use crate::client::subscriptions::{Subscription, SubscriptionFilter};
use crate::client::{self, ErrorKind, Page, Result};
use crate::http::auth::Caller;
use crate::http::extract::{JsonBody, Path, Query};
use crate::http::state::AppState;

/// The maximum interval between a stream's polls. Each poll sends an event or a comment, which also prevents proxies
/// from closing the connection as idle.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
/// The minimum interval between a stream's polls. It bounds the load, because any role can send a notification.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const DEFAULT_TTL_SECONDS: f64 = 3_600.0;

pub fn build_router() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(list_subscriptions, create_subscription))
        .routes(routes!(get_subscription, delete_subscription))
        .routes(routes!(renew_subscription))
        .routes(routes!(get_data))
        .routes(routes!(follow_subscription))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewSubscription {
    /// A dataset's name, or `owner/name`.
    job: String,
    #[schema(value_type = Option<Value>)]
    vars: Option<client::Json>,
    /// The time to live, in seconds. Defaults to one hour.
    ttl: Option<f64>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Renewal)]
struct RenewRequest {
    /// The time to live, in seconds from now. Defaults to the previous value.
    ttl: Option<f64>,
}

/// List subscriptions, the newest first
#[utoipa::path(
    get, path = "/api/subscriptions", tag = "subscriptions", params(SubscriptionFilter),
    responses((status = OK, description = "A page of subscriptions", body = Page<Subscription>))
)]
async fn list_subscriptions(
    caller: Caller,
    Query(filter): Query<SubscriptionFilter>,
) -> Result<Json<Page<Subscription>>> {
    caller.client.list_subscriptions(&filter).await.map(Json)
}

/// Subscribe to a dataset
#[utoipa::path(
    post, path = "/api/subscriptions", operation_id = "subscribe", tag = "subscriptions",
    request_body = NewSubscription,
    responses((status = OK, description = "The new subscription", body = Subscription))
)]
async fn create_subscription(
    Caller { client, .. }: Caller,
    JsonBody(request): JsonBody<NewSubscription>,
) -> Result<Json<Subscription>> {
    let id = client.subscribe(&request.job, request.vars.as_ref(), request.ttl.unwrap_or(DEFAULT_TTL_SECONDS)).await?;
    client.get_subscription(id).await.map(Json)
}

/// Get a subscription
#[utoipa::path(
    get, path = "/api/subscriptions/{id}", tag = "subscriptions", params(("id" = i64, Path)),
    responses((status = OK, description = "The subscription", body = Subscription))
)]
async fn get_subscription(caller: Caller, Path(id): Path<i64>) -> Result<Json<Subscription>> {
    caller.client.get_subscription(id).await.map(Json)
}

/// End a subscription
#[utoipa::path(
    delete, path = "/api/subscriptions/{id}", operation_id = "unsubscribe", tag = "subscriptions",
    params(("id" = i64, Path)),
    responses((status = NO_CONTENT, description = "The subscription is deleted"))
)]
async fn delete_subscription(caller: Caller, Path(id): Path<i64>) -> Result<StatusCode> {
    caller.client.unsubscribe(id).await.map(|()| StatusCode::NO_CONTENT)
}

/// Extend a subscription's lifetime
#[utoipa::path(
    post, path = "/api/subscriptions/{id}/renew", operation_id = "renew", tag = "subscriptions",
    params(("id" = i64, Path)),
    request_body = RenewRequest, responses((status = OK, description = "The subscription", body = Subscription))
)]
async fn renew_subscription(
    caller: Caller,
    Path(id): Path<i64>,
    JsonBody(request): JsonBody<RenewRequest>,
) -> Result<Json<Subscription>> {
    caller.client.renew_subscription(id, request.ttl).await?;
    caller.client.get_subscription(id).await.map(Json)
}

/// Download a subscription's current rows
#[utoipa::path(
    get, path = "/api/subscriptions/{id}/data", tag = "subscriptions",
    params(("id" = i64, Path), DownloadOptions),
    responses(DownloadResponse)
)]
async fn get_data(caller: Caller, Path(id): Path<i64>, Query(options): Query<DownloadOptions>) -> Result<Response> {
    let rows = caller.client.stream_subscription_data(id, options.get_format(), &options.parse_columns()).await?;
    Ok(options.build_response(&format!("subscription-{id}"), rows))
}

/// Stream a subscription's changes as server-sent events, and renew it while the stream is open
///
/// A `change` event contains a Subscription. One is sent immediately, and one whenever `version`, `error` or `problem`
/// changes. The final event, `end`, contains an Error with the reason.
#[utoipa::path(
    get, path = "/api/subscriptions/{id}/events", tag = "subscriptions", params(("id" = i64, Path)),
    responses((status = OK, description = "The events", content_type = "text/event-stream", body = String))
)]
async fn follow_subscription(
    State(state): State<Arc<AppState>>,
    caller: Caller,
    Path(id): Path<i64>,
) -> Result<Response> {
    let _permit = state.acquire_long_request_permit()?;
    caller.client.get_subscription(id).await?;
    let watcher = SubscriptionWatcher {
        notifications: state.subscription_listener.watch_subscription(id),
        state,
        caller,
        id,
        previous: None,
        _permit,
    };
    let events = stream::unfold(Some(watcher), async |watcher| {
        let mut watcher = watcher?;
        Some(match watcher.wait_for_change().await {
            Ok(Some(subscription)) => (Event::default().event("change").json_data(subscription), Some(watcher)),
            Ok(None) => (Ok(Event::default().comment("")), Some(watcher)),
            Err(error) => (Event::default().event("end").json_data(error), None),
        })
    });
    // `X-Accel-Buffering: no` disables response buffering in nginx.
    Ok(([("x-accel-buffering", "no")], Sse::new(events)).into_response())
}

struct SubscriptionWatcher {
    state: Arc<AppState>,
    caller: Caller,
    id: i64,
    notifications: watch::Receiver<()>,
    previous: Option<Subscription>,
    _permit: OwnedSemaphorePermit,
}

impl SubscriptionWatcher {
    /// Waits for a notification or the poll interval, then returns the subscription, or `None` if it is unchanged.
    async fn wait_for_change(&mut self) -> Result<Option<Subscription>> {
        if let Some(previous) = &self.previous {
            sleep(MIN_POLL_INTERVAL).await;
            let poll_interval =
                Duration::try_from_secs_f64(previous.expires_in / 3.0).unwrap_or_default().min(HEARTBEAT_INTERVAL);
            let _ = timeout(poll_interval, self.notifications.changed()).await;
        }
        let subscription = match self.fetch_and_renew().await {
            Err(error) if error.kind == ErrorKind::Busy => return Ok(None),
            other => other?,
        };
        let is_unchanged = |previous: Subscription| {
            (previous.version, &previous.error, &previous.problem)
                == (subscription.version, &subscription.error, &subscription.problem)
        };
        Ok((!self.previous.replace(subscription.clone()).is_some_and(is_unchanged)).then_some(subscription))
    }

    async fn fetch_and_renew(&self) -> Result<Subscription> {
        self.state.authenticator.reauthenticate(&self.caller).await?;
        let client = &self.caller.client;
        let subscription = client.get_subscription(self.id).await?;
        if subscription.expires_in > 3.0 * HEARTBEAT_INTERVAL.as_secs_f64() {
            return Ok(subscription);
        }
        client.renew_subscription(self.id, None).await?;
        client.get_subscription(self.id).await
    }
}
