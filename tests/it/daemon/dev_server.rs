//! The private server of `pgjobd dev`: persistence, isolation from other users, and exit with its parent process.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use pgjobd::dev_server::{Cluster, ClusterOptions};
use rustix::process::{Pid, geteuid, getpgid};

use crate::support::postgres::{find_free_port, run_process};

fn build_no_fsync_options() -> ClusterOptions {
    ClusterOptions { settings: vec![("fsync".into(), "off".into())], ..ClusterOptions::default() }
}

fn build_psql_command(cluster: &Cluster, url: &str, sql: &str) -> Command {
    let mut psql = Command::new(cluster.get_binary_path("psql"));
    psql.env_clear().current_dir("/").args(["-XAtqw", "--command", sql, "--dbname", url]);
    psql
}

fn run_query(cluster: &Cluster, sql: &str) -> String {
    run_process(&mut build_psql_command(cluster, &cluster.build_url("postgres", "postgres"), sql))
}

fn get_start_error(directory: &Path, options: ClusterOptions) -> String {
    format!("{:#}", Cluster::start(directory, options).err().expect("expected Cluster::start to fail"))
}

#[test]
fn data_persists_in_directory_with_special_characters() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("it's \"mine\", ünd $long ".repeat(5));
    fs::create_dir_all(directory.join("postgres/data.new/left by an interrupted initdb")).unwrap();
    // The server must outlive the thread that started it.
    let mut first_cluster =
        std::thread::scope(|scope| scope.spawn(|| Cluster::start(&directory, build_no_fsync_options())).join())
            .unwrap()
            .unwrap();
    run_query(&first_cluster, "create table kept as select lower('É') as letter");
    assert!(get_start_error(&directory, build_no_fsync_options()).contains("another process is using"));
    first_cluster.stop().unwrap();

    let invalid_options =
        ClusterOptions { settings: vec![("wrok_mem".into(), "1".into())], ..ClusterOptions::default() };
    assert!(get_start_error(&directory, invalid_options).contains("unrecognized configuration parameter \"wrok_mem\""));
    let second_cluster = Cluster::start(&directory, build_no_fsync_options()).unwrap();
    assert_eq!(second_cluster.build_url("a", "b"), first_cluster.build_url("a", "b"));
    assert_eq!(run_query(&second_cluster, "select letter, current_setting('listen_addresses') from kept"), "é|");
    drop(second_cluster);

    fs::write(first_cluster.data_directory().join("PG_VERSION"), "99\n").unwrap();
    assert!(get_start_error(&directory, build_no_fsync_options()).contains("needs PostgreSQL 99"));
}

#[test]
fn other_os_users_cannot_connect() {
    let directory = tempfile::tempdir().unwrap();
    let port = find_free_port();
    let cluster =
        Cluster::start(directory.path(), ClusterOptions { port: Some(port), ..build_no_fsync_options() }).unwrap();
    let capture_stderr = |psql: &mut Command| String::from_utf8(psql.output().unwrap().stderr).unwrap();
    let tcp_error =
        capture_stderr(&mut build_psql_command(&cluster, &format!("postgres://postgres@127.0.0.1:{port}"), "select"));
    assert!(tcp_error.contains("no password supplied"), "{tcp_error}");
    assert_eq!(directory.path().join("postgres").metadata().unwrap().mode() & 0o067, 0);
    if geteuid().is_root() {
        let owner_uid = cluster.data_directory().metadata().unwrap().uid();
        assert_eq!(nix::unistd::User::from_uid(owner_uid.into()).unwrap(), None);
        let other_user_error = capture_stderr(
            build_psql_command(&cluster, &cluster.build_url("postgres", "postgres"), "select").uid(65534).gid(65534),
        );
        assert!(other_user_error.contains("Permission denied"), "{other_user_error}");
    }
}

/// Re-executes the test binary with only this test, as the parent process to kill.
#[test]
fn server_exits_with_killed_parent_and_recovers() {
    if let Some(directory) = std::env::var_os("PGJOBD_TEST_PARENT_OF") {
        let cluster = Cluster::start(directory.as_ref(), build_no_fsync_options()).unwrap();
        run_query(&cluster, "create table kept as select 7 as number");
        eprintln!("started");
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let mut parent = Command::new(std::env::current_exe().unwrap());
    parent.args(["--exact", "--nocapture", "daemon::dev_server::server_exits_with_killed_parent_and_recovers"]);
    parent.env("PGJOBD_TEST_PARENT_OF", directory.path()).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut parent = parent.stderr(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(parent.stderr.take().unwrap()).lines().any(|line| line.unwrap() == "started"));

    let pid_file = directory.path().join("postgres/data/postmaster.pid");
    let server_pid = Pid::from_raw(fs::read_to_string(&pid_file).unwrap().lines().next().unwrap().parse().unwrap());
    assert_eq!(
        getpgid(server_pid).ok(),
        server_pid,
        "the server must lead its own process group, so that Ctrl-C does not signal it"
    );
    parent.kill().unwrap();
    parent.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(30);
    while pid_file.exists() {
        assert!(Instant::now() < deadline, "the server outlived its parent");
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(run_query(&Cluster::start(directory.path(), build_no_fsync_options()).unwrap(), "table kept"), "7");
}
