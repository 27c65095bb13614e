//! The flag that selects JSON output.

#[derive(clap::Args, Clone, Copy)]
pub struct FormatArgs {
    /// Print JSON, for programs
    #[arg(long, env = "PGJOBD_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    pub json: bool,
}
