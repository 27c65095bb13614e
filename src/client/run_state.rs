//! The state of a run.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[schema(as = State)]
pub enum RunState {
    Waiting,
    Running,
    Succeeded,
    Failed,
    Canceled,
    Skipped,
}

impl RunState {
    pub fn has_ended(self) -> bool {
        !matches!(self, RunState::Waiting | RunState::Running)
    }
}

impl fmt::Display for RunState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(clap::ValueEnum::to_possible_value(self).expect("no variant is skipped").get_name())
    }
}

impl FromStr for RunState {
    type Err = Error;

    fn from_str(text: &str) -> Result<RunState> {
        let states = "waiting, running, succeeded, failed, canceled or skipped";
        clap::ValueEnum::from_str(text.trim(), true)
            .map_err(|_| Error::new(ErrorKind::Invalid, format!("{text:?} is no state; use {states}")))
    }
}
