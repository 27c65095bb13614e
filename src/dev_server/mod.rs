//! A private PostgreSQL, for `pgjobd dev`, tests and benchmarks.
//!
//! All files are in the home directory, `postgres/` inside the given directory, which only the current user and the
//! server can access. The Unix socket there trusts every role. TCP, if enabled, listens on loopback and requires a
//! password. The server never outlives this process, but its data persists.

mod account;
mod binaries;
mod process;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use rustix::process::Signal;
use sha2::{Digest, Sha256};

use account::ServerAccount;
use process::{SupervisedProcess, wait_until};

/// A socket path is limited to 103 bytes on macOS and 107 on Linux, of which the socket's file name takes 15.
const MAX_SOCKET_DIRECTORY_BYTES: usize = 88;
const START_TIMEOUT: Duration = Duration::from_secs(300);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub struct ClusterOptions {
    /// Also listen on 127.0.0.1 at this port.
    pub port: Option<u16>,
    /// Server settings, as in postgresql.conf.
    pub settings: Vec<(String, String)>,
    /// The directory of the server's binaries. `None` searches for it.
    pub bin_directory: Option<PathBuf>,
}

pub struct Cluster {
    bin_directory: PathBuf,
    home_directory: PathBuf,
    data_directory: PathBuf,
    /// The parent of the socket directory: `home_directory`, unless that path is too long.
    socket_parent: PathBuf,
    port: u16,
    /// The server process, and the file lock that excludes other processes from the directory.
    running_server: Option<(SupervisedProcess, File)>,
}

impl Cluster {
    /// Returns `$XDG_DATA_HOME/pgjobd`, or `~/.local/share/pgjobd`.
    pub fn get_default_directory() -> Result<PathBuf> {
        let data_home =
            std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|directory| directory.is_absolute());
        let data_home = data_home.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
        Ok(data_home.context("there is no home directory for the data: set HOME or XDG_DATA_HOME")?.join("pgjobd"))
    }

    /// Starts the server, and returns once it accepts connections. The first start initializes the data directory, with
    /// the superuser `postgres`.
    pub fn start(directory: &Path, options: ClusterOptions) -> Result<Cluster> {
        let canonical_path =
            DirBuilder::new().recursive(true).mode(0o700).create(directory).and_then(|()| directory.canonicalize());
        let home_directory = canonical_path
            .with_context(|| format!("cannot create the directory {}", directory.display()))?
            .join("postgres");
        let account = ServerAccount::select_account()?;
        account.create_private_directory(&home_directory)?;
        let lock = File::create(home_directory.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another process is using {}: stop it, or choose another directory", directory.display())
            }
            lock_result => lock_result.with_context(|| format!("cannot lock {}", directory.display()))?,
        }
        process::wait_until_unused(&home_directory)?;

        let data_directory = home_directory.join("data");
        let mut cluster = Cluster {
            bin_directory: options
                .bin_directory
                .clone()
                .map_or_else(|| binaries::find_bin_directory(&data_directory), Ok)?,
            socket_parent: select_socket_parent(&home_directory),
            port: options.port.unwrap_or(5432),
            home_directory,
            data_directory,
            running_server: None,
        };
        if !cluster.data_directory.exists() {
            cluster.initialize_data_directory(&account, &options)?;
        }
        cluster.running_server = Some((cluster.launch_server(&account, &options)?, lock));
        Ok(cluster)
    }

    /// Returns a URL for the Unix socket, which psql also accepts. The URL depends only on the directory and the port.
    pub fn build_url(&self, role: &str, database: &str) -> String {
        const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');
        let [role, database] = [role, database].map(|name| percent_encode(name.as_bytes(), RESERVED));
        let socket_directory = self.socket_parent.join("socket");
        let host = percent_encode(socket_directory.as_os_str().as_bytes(), RESERVED_IN_PATH);
        format!("postgres://{role}@/{database}?host={host}&port={}", self.port)
    }

    /// Returns the path of a binary of the server's installation, such as `psql`.
    pub fn get_binary_path(&self, name: &str) -> PathBuf {
        self.bin_directory.join(name)
    }

    pub fn data_directory(&self) -> &Path {
        &self.data_directory
    }

    /// Returns the path of the server's log, which is truncated at every start.
    pub fn get_log_path(&self) -> PathBuf {
        self.home_directory.join("server.log")
    }

    /// Performs a fast shutdown, which terminates the sessions and writes a checkpoint, and releases the directory
    /// lock.
    pub fn stop(&mut self) -> Result<()> {
        self.shut_down(Signal::INT)
    }

    /// Performs an immediate shutdown, which to clients and to the next start is equivalent to a crash.
    pub fn stop_immediately(&mut self) -> Result<()> {
        self.shut_down(Signal::QUIT)
    }

    fn shut_down(&mut self, signal: Signal) -> Result<()> {
        let Some((mut server, lock)) = self.running_server.take() else { return Ok(()) };
        server.stop(signal, STOP_TIMEOUT)?;
        if self.socket_parent != self.home_directory {
            fs::remove_dir_all(&self.socket_parent)?;
        }
        // Closing the file would not release the lock while a child that another thread has just forked holds a
        // duplicate.
        Ok(lock.unlock()?)
    }

    /// Runs initdb in a staging directory and then renames it, so that an existing data directory is always complete.
    fn initialize_data_directory(&self, account: &ServerAccount, options: &ClusterOptions) -> Result<()> {
        let staging_directory = self.home_directory.join("data.new");
        if staging_directory.exists() {
            fs::remove_dir_all(&staging_directory)?;
        }
        let account = account.to_named_account()?;
        account.create_owned_directory(&staging_directory)?;
        let mut command = account.build_command(&self.get_binary_path("initdb"));
        command.arg("--pgdata").arg(account.get_home_path(&self.home_directory).join("data.new"));
        command.args(["--username=postgres", "--encoding=UTF8", "--auth-local=trust", "--auth-host=scram-sha-256"]);
        command.arg(if cfg!(target_os = "macos") { "--locale=en_US.UTF-8" } else { "--locale=C.UTF-8" });
        if options.settings.iter().any(|(name, value)| name == "fsync" && value == "off") {
            command.arg("--no-sync");
        }
        let has_succeeded =
            SupervisedProcess::spawn(command, &self.home_directory, &self.get_log_path())?.wait()?.success();
        ensure!(has_succeeded, "initdb failed:\n{}", self.read_log_tail());
        Ok(fs::rename(staging_directory, &self.data_directory)?)
    }

    fn launch_server(&self, account: &ServerAccount, options: &ClusterOptions) -> Result<SupervisedProcess> {
        account.create_owned_directory(&self.data_directory)?;
        account.create_private_directory(&self.socket_parent)?;
        account.create_owned_directory(&self.socket_parent.join("socket"))?;
        let server_home_path = account.get_home_path(&self.home_directory);
        let socket_directory =
            if self.socket_parent == self.home_directory { &server_home_path } else { &self.socket_parent }
                .join("socket");
        let mut command = account.build_command(&self.get_binary_path("postgres"));
        command.arg("-D").arg(server_home_path.join("data")).arg("-k").arg(socket_directory);
        command.args(["-p", &self.port.to_string(), "-h", if options.port.is_some() { "127.0.0.1" } else { "" }]);
        for (name, value) in &options.settings {
            command.args(["-c", &format!("{name}={value}")]);
        }

        // The eighth line of postmaster.pid is the server's state. A stale file from a crash still contains "ready".
        let read_pid_file = || fs::read_to_string(self.data_directory.join("postmaster.pid")).unwrap_or_default();
        let stale_pid_file = read_pid_file();
        let mut server = SupervisedProcess::spawn(command, &self.home_directory, &self.get_log_path())?;
        let is_ready = wait_until(START_TIMEOUT, || {
            ensure!(!server.has_exited()?, "PostgreSQL did not start:\n{}", self.read_log_tail());
            let pid_file = read_pid_file();
            Ok(pid_file != stale_pid_file && pid_file.lines().nth(7).is_some_and(|state| state.trim() == "ready"))
        })?;
        ensure!(is_ready, "PostgreSQL is not ready after {START_TIMEOUT:?}:\n{}", self.read_log_tail());
        Ok(server)
    }

    fn read_log_tail(&self) -> String {
        let log = fs::read(self.get_log_path()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::warn!("cannot stop the private PostgreSQL: {error:#}");
        }
    }
}

/// Returns `home_directory`, or a directory in `/tmp` if the socket path would be too long or contain a comma. A comma
/// would split the path, both in `unix_socket_directories` and in a client's host list.
fn select_socket_parent(home_directory: &Path) -> PathBuf {
    let is_usable = |path: &str| path.len() <= MAX_SOCKET_DIRECTORY_BYTES && !path.contains(',');
    if home_directory.join("socket").to_str().is_some_and(is_usable) {
        return home_directory.to_owned();
    }
    let digest = Sha256::digest(home_directory.as_os_str().as_bytes());
    let name: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("/tmp/pgjobd-{name}").into()
}
