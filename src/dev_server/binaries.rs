//! Finds the directory of PostgreSQL's server binaries, which on most systems is not in `PATH`.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

const MIN_MAJOR_VERSION: u32 = 14;

/// Each entry is a parent directory, and the name prefix of the installations in it.
const INSTALLATION_ROOTS: &[(&str, &str)] = &[
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/usr/local", "pgsql"),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
    ("/home/linuxbrew/.linuxbrew/opt", "postgresql"),
    ("/Applications/Postgres.app/Contents/Versions", ""),
];

/// Returns the bin directory of the major version that created `data_directory`, or of the newest version if
/// `data_directory` does not exist.
pub(super) fn find_bin_directory(data_directory: &Path) -> Result<PathBuf> {
    let (directories, hint) = match env::var_os("PGJOBD_PG_BIN").filter(|directory| !directory.is_empty()) {
        Some(directory) => {
            (vec![directory.into()], "PGJOBD_PG_BIN must name the directory that contains its initdb and postgres")
        }
        None => (
            list_candidate_directories(),
            "install it (apt-get install postgresql), or set PGJOBD_PG_BIN to its bin directory",
        ),
    };
    let mut installations = directories.iter().filter_map(|directory| inspect_installation(directory));
    if !data_directory.exists() {
        let newest_installation = installations
            .filter(|(major_version, _)| *major_version >= MIN_MAJOR_VERSION)
            .min_by_key(|(major_version, _)| Reverse(*major_version));
        let (_, bin_directory) = newest_installation
            .with_context(|| format!("no PostgreSQL server {MIN_MAJOR_VERSION} or newer was found: {hint}"))?;
        return Ok(bin_directory);
    }
    let version = fs::read_to_string(data_directory.join("PG_VERSION")).with_context(|| {
        format!("{} is not a PostgreSQL data directory: remove it to reinitialize", data_directory.display())
    })?;
    let version = version.trim();
    let matching_installation = installations.find(|(major_version, _)| version.parse() == Ok(*major_version));
    let (_, bin_directory) = matching_installation.with_context(|| {
        format!("{} needs PostgreSQL {version}, which was not found: {hint}", data_directory.display())
    })?;
    Ok(bin_directory)
}

fn list_candidate_directories() -> Vec<PathBuf> {
    let mut directories: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    directories.extend(capture_stdout(Path::new("pg_config"), "--bindir").map(|directory| directory.trim().into()));
    for (root, prefix) in INSTALLATION_ROOTS {
        let entries = fs::read_dir(root).into_iter().flatten().flatten();
        let installations = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        directories.extend(installations.map(|entry| entry.path().join("bin")));
    }
    directories
}

/// Returns the major version of the installation in `directory`, and its canonical bin directory.
fn inspect_installation(directory: &Path) -> Option<(u32, PathBuf)> {
    let directory = directory.join("initdb").canonicalize().ok()?.parent()?.to_owned();
    // For example "postgres (PostgreSQL) 18beta1 (Debian 18~beta1-1)".
    let version = capture_stdout(&directory.join("postgres"), "--version")?;
    let major_version = version.split_whitespace().nth(2)?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    Some((major_version, directory))
}

fn capture_stdout(program: &Path, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}
