//! PostgreSQL servers for tests. No server or data directory outlives the test process, even if that is killed.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{LazyLock, OnceLock};

use pgjobd::dev_server::{Cluster, ClusterOptions};
use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};

/// The initial pg_hba.conf of every server.
pub const TRUST_ALL_HBA: &str = "local all all trust\nhost all all 127.0.0.1/32 trust";

pub struct Postgres {
    cluster: Cluster,
    port: u16,
    directory: TemporaryDirectory,
}

impl Postgres {
    /// Returns the server shared by all tests that need only their own database and roles.
    pub fn get_shared() -> &'static Postgres {
        static SHARED_SERVER: OnceLock<Postgres> = OnceLock::new();
        SHARED_SERVER.get_or_init(Postgres::start_private)
    }

    /// Starts a server for a single test, which may stop, crash or reconfigure it.
    pub fn start_private() -> Postgres {
        Postgres::start_in_directory(TemporaryDirectory::new(), None)
    }

    /// Starts a private server from the PostgreSQL binaries in `bin_directory`.
    pub fn start_with_binaries(bin_directory: &Path) -> Postgres {
        Postgres::start_in_directory(TemporaryDirectory::new(), Some(bin_directory.into()))
    }

    /// Starts a streaming standby of this server, and waits until it accepts read-only connections.
    pub fn start_standby(&self) -> Postgres {
        let directory = TemporaryDirectory::new();
        let data_directory = directory.path.join(self.data_directory().strip_prefix(&self.directory.path).unwrap());
        let mut backup = self.build_client_command("pg_basebackup");
        backup.args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--pgdata"]).arg(data_directory);
        run_process(backup.args(["--dbname", &self.build_url("postgres", "postgres")]));
        Postgres::start_in_directory(directory, Some(self.cluster.get_binary_path("")))
    }

    /// Promotes this standby, and waits until the promotion completes.
    pub fn promote(&self) {
        assert_eq!(self.run_psql("postgres", "select pg_promote()"), "t");
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns a connection URL that uses TCP on loopback.
    pub fn build_url(&self, role: &str, database: &str) -> String {
        let [role, database] = [role, database]
            .map(|name| url::form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20"));
        format!("postgres://{role}@127.0.0.1:{}/{database}", self.port)
    }

    pub fn build_socket_url(&self, role: &str, database: &str) -> String {
        self.cluster.build_url(role, database)
    }

    pub fn data_directory(&self) -> &Path {
        self.cluster.data_directory()
    }

    /// Runs `sql` as the superuser, and returns psql's output: one line per row, with `|` between columns.
    pub fn run_psql(&self, database: &str, sql: &str) -> String {
        let mut psql = self.build_client_command("psql");
        run_process(psql.args(["-XAtq", "--command", sql, "--dbname", &self.build_socket_url("postgres", database)]))
    }

    pub fn stop(&mut self) {
        self.cluster.stop().unwrap();
    }

    pub fn crash(&mut self) {
        self.cluster.stop_immediately().unwrap();
    }

    /// Restarts a stopped or crashed server on the same port.
    pub fn start(&mut self) {
        self.cluster =
            Cluster::start(&self.directory.path, build_options(self.port, Some(self.cluster.get_binary_path(""))))
                .unwrap();
    }

    /// Replaces pg_hba.conf with `rules`. Superuser logins over the socket and replication connections stay trusted.
    pub fn set_hba(&self, rules: &str) {
        let rules = format!("local all postgres trust\nhost replication postgres 127.0.0.1/32 trust\n{rules}\n");
        fs::write(self.data_directory().join("pg_hba.conf"), rules).unwrap();
        self.reload();
    }

    /// Sends SIGHUP. The postmaster reloads its configuration before it accepts another connection.
    pub fn reload(&self) {
        let pid_file = fs::read_to_string(self.data_directory().join("postmaster.pid")).unwrap();
        let pid = Pid::from_raw(pid_file.lines().next().unwrap().parse().unwrap()).unwrap();
        kill_process(pid, Signal::HUP).unwrap();
    }

    fn start_in_directory(directory: TemporaryDirectory, bin_directory: Option<PathBuf>) -> Postgres {
        let start_cluster = || {
            let port = find_free_port();
            Cluster::start(&directory.path, build_options(port, bin_directory.clone())).map(|cluster| (cluster, port))
        };
        // Retry once, because another process may bind the port while initdb runs.
        let (cluster, port) =
            start_cluster().inspect_err(|error| eprintln!("{error:#}")).or_else(|_| start_cluster()).unwrap();
        let postgres = Postgres { cluster, port, directory };
        postgres.set_hba(TRUST_ALL_HBA);
        postgres
    }

    pub fn build_client_command(&self, name: &str) -> Command {
        let mut command = Command::new(self.cluster.get_binary_path(name));
        command.env_clear().env("PGCLIENTENCODING", "UTF8");
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.cluster.stop_immediately();
    }
}

fn build_options(port: u16, bin_directory: Option<PathBuf>) -> ClusterOptions {
    let settings = [("max_connections", "400"), ("fsync", "off")];
    ClusterOptions {
        port: Some(port),
        bin_directory,
        settings: settings.map(|(name, value)| (name.into(), value.into())).into(),
    }
}

/// Returns an unused port. Ports are never repeated and are below the ephemeral range, so the port of a stopped server
/// stays free for its restart.
pub fn find_free_port() -> u16 {
    static NEXT_PORT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(fastrand::u16(12_000..30_000)));
    let mut ports = std::iter::repeat_with(|| NEXT_PORT.fetch_add(1, Ordering::Relaxed));
    // The probe socket binds but does not listen. A child process that another thread is spawning may briefly inherit
    // the socket, and only a listening socket would make the server's bind fail.
    let is_free = |port: &u16| {
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        probe.set_reuse_address(true).unwrap();
        probe.bind(&SocketAddr::from(([127, 0, 0, 1], *port)).into()).is_ok()
    };
    ports.find(is_free).unwrap()
}

/// Runs `command`, asserts that it succeeds, and returns its stdout without trailing whitespace.
pub fn run_process(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

/// A temporary directory that a cleanup process deletes when its stdin closes. `Drop` alone is insufficient, because
/// the shared server is a static and is never dropped.
struct TemporaryDirectory {
    path: PathBuf,
    cleanup_process: Child,
}

impl TemporaryDirectory {
    fn new() -> TemporaryDirectory {
        const CLEANUP_SCRIPT: &str = r#"read -r _; tries=100
            while [ -e "$1/postgres/data/postmaster.pid" ] && [ $((tries -= 1)) -gt 0 ]; do sleep 0.1; done
            rm -rf "$1""#;
        let path = tempfile::TempDir::with_prefix("pgjobd-test-").unwrap().keep().canonicalize().unwrap();
        let mut cleanup_process = Command::new("/bin/sh");
        cleanup_process.args(["-c", CLEANUP_SCRIPT, "cleanup"]).arg(&path).process_group(0);
        let cleanup_process =
            cleanup_process.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        TemporaryDirectory { path, cleanup_process }
    }
}

impl Drop for TemporaryDirectory {
    fn drop(&mut self) {
        // `Child::wait` closes the cleanup process's stdin first.
        let _ = self.cleanup_process.wait();
    }
}
