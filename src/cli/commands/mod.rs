//! The subcommands, with one module per subject.

pub mod check;
pub mod control;
pub mod deploy;
pub mod dev;
pub mod doctor;
pub mod dry_run;
pub mod follow;
pub mod import;
pub mod jobs;
pub mod logs;
pub mod manual;
pub mod migrate;
pub mod next;
pub mod output;
pub mod pause;
pub mod runs;
pub mod script_process;
pub mod serve;
pub mod show;
pub mod token;
pub mod user;
