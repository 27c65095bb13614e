//! The filter for listing and counting runs, and its translation to SQL conditions.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer};
use utoipa::IntoParams;

use super::error::Result;
use super::page::{Conditions, non_blank};
use super::run_state::RunState;
use crate::domain::timestamp;

#[derive(Debug, Clone, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RunFilter {
    /// A job's name, or `owner/name`.
    pub job: Option<String>,
    pub owner: Option<String>,
    /// One or more states, comma-separated.
    pub state: Option<String>,
    pub trigger: Option<String>,
    pub run_by: Option<String>,
    /// An idempotency key.
    pub key: Option<String>,
    /// Only the children of this run, in the order of their items.
    pub parent: Option<i64>,
    /// Exclude child runs.
    pub roots: Option<bool>,
    /// Created at or after this time, or this long ago: `2h`.
    #[serde(default, deserialize_with = "deserialize_past_time")]
    #[param(value_type = Option<String>)]
    pub since: Option<DateTime<Utc>>,
    /// Created before this time, or this long ago.
    #[serde(default, deserialize_with = "deserialize_past_time")]
    #[param(value_type = Option<String>)]
    pub until: Option<DateTime<Utc>>,
    /// Words and "quoted phrases" in the params, result, error or log. A term with a leading `-` must not occur.
    pub search: Option<String>,
    pub cursor: Option<String>,
    /// Items per page: 50 by default, and at most 1,000.
    pub limit: Option<u32>,
}

fn deserialize_past_time<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<Option<DateTime<Utc>>, D::Error> {
    timestamp::parse_past_time(&String::deserialize(deserializer)?).map(Some).map_err(serde::de::Error::custom)
}

impl RunFilter {
    pub(super) fn build_conditions_with_search(&self) -> Result<Conditions> {
        let mut conditions = self.build_conditions()?;
        if let Some(search) = non_blank(&self.search) {
            let (search, parent) = (conditions.bind(search), conditions.bind(self.parent));
            conditions.add(format!("id in (select id from pgjobd.search({search}, {parent}))"));
        }
        Ok(conditions)
    }

    /// Builds the conditions for every field except `search`.
    pub(super) fn build_conditions(&self) -> Result<Conditions> {
        let mut conditions = Conditions::default();
        conditions.add_if_some("job = $", non_blank(&self.job));
        conditions.add_if_some("owner = $", non_blank(&self.owner));
        conditions.add_if_some("trigger = lower($)", non_blank(&self.trigger));
        conditions.add_if_some("run_by = $", non_blank(&self.run_by));
        conditions.add_if_some("key = $", self.key.clone().filter(|key| !key.is_empty()));
        conditions.add_if_some("parent = $", self.parent);
        conditions.add_if_some("created >= $", self.since);
        conditions.add_if_some("created < $", self.until);
        if self.roots == Some(true) {
            conditions.add("parent is null");
        }
        if let Some(states) = non_blank(&self.state) {
            let states = states.split(',').map(|state| Ok(format!("'{}'", state.parse::<RunState>()?)));
            conditions.add(format!("state in ({})", states.collect::<Result<Vec<_>>>()?.join(", ")));
        }
        Ok(conditions)
    }
}
