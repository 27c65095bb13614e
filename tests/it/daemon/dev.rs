//! The first-run workflow of `pgjobd dev`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::daemon::{Daemon, create_http_client};
use crate::support::postgres::run_process;
use crate::support::wait_until;

const PGJOBD_PATH: &str = env!("CARGO_BIN_EXE_pgjobd");

struct UserEnvironment {
    home_directory: tempfile::TempDir,
}

impl UserEnvironment {
    fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.home_directory.path());
        command.envs(std::env::var_os("PGJOBD_PG_BIN").map(|directory| ("PGJOBD_PG_BIN", directory)));
        // Variables intended for another server, which `pgjobd dev` must ignore.
        command.env("PGDATABASE", "elsewhere").env("PGUSER", "someone").current_dir(self.home_directory.path());
        command
    }

    fn start_daemon(&self) -> Daemon {
        let daemon = Daemon::spawn(self.build_command(PGJOBD_PATH).arg("dev").process_group(0));
        daemon.wait_for_health(true);
        daemon
    }

    /// Runs `sql` in a shell with the psql command that `daemon` printed.
    fn run_psql(&self, daemon: &Daemon, sql: &str) -> String {
        let shell_command = format!("{} -XAtq -c \"$0\"", get_banner_value(daemon, "psql"));
        run_process(self.build_command("/bin/sh").args(["-c", &shell_command, sql]))
    }

    fn wait_for_rows(&self, daemon: &Daemon, sql: &str, expected: &str) {
        wait_until(|| Some(self.run_psql(daemon, sql)).filter(|rows| rows != expected).map_or(Ok(()), Err));
    }

    fn run_first_use_workflow(&self) {
        let mut daemon = self.start_daemon();
        assert_eq!(get_banner_value(&daemon, "admin"), daemon.build_url(""));
        run_process(
            self.build_command("/bin/sh")
                .args(["-c", &format!("{} -Xc 'create role billing'", get_banner_value(&daemon, "as dba"))]),
        );
        let first_token = get_login_token(&daemon);
        assert_eq!(get_jobs_page_status(&daemon, &first_token), 200);
        self.run_psql(
            &daemon,
            "create table run_count (n int);
             insert into textresource (name, type, value) values ('mine', 'sql', 'insert into run_count values (1)');
             insert into job (name, type, interval) values ('mine', 'sql', 'every 1 second')",
        );
        let succeeded_jobs_sql = "select name from job_status where last_state = 'succeeded' order by 1";
        self.wait_for_rows(&daemon, succeeded_jobs_sql, "database-size\nlong-transactions\nmine");
        daemon.wait_for_log("job=\"mine\"");
        // The role is also named pgjobd, so "$user" in the search_path would resolve to the pgjobd schema.
        self.run_psql(&daemon, "select submit_text('sql', 'select current_schemas(false)::text as path')");
        self.wait_for_rows(&daemon, "select result from run where job is null", r#"[{"path": "{public}"}]"#);

        let second_output = self.build_command(PGJOBD_PATH).arg("dev").output().unwrap();
        assert!(String::from_utf8_lossy(&second_output.stderr).contains("another process is using"));

        fs::remove_dir_all(Path::new(&get_banner_value(&daemon, "modules")).join("example")).unwrap();
        self.wait_for_rows(&daemon, "select name from job", "mine");
        self.interrupt_daemon(&mut daemon);

        let mut daemon = self.start_daemon();
        assert_eq!(
            [first_token, get_login_token(&daemon)].map(|token| get_jobs_page_status(&daemon, &token)),
            [401, 200]
        );
        assert_eq!(daemon.reload(), "reloaded: 1 jobs, 0 problems, 0 failed modules\n");
        assert_eq!(self.run_psql(&daemon, "select count(*) > 0 from public.run_count"), "t");
        self.interrupt_daemon(&mut daemon);
    }

    /// Sends SIGINT to the whole process group, as Ctrl-C does, and asserts that the daemon and its server exit.
    fn interrupt_daemon(&self, daemon: &mut Daemon) {
        let pid_file = self.home_directory.path().join(".local/share/pgjobd/postgres/data/postmaster.pid");
        assert!(pid_file.exists());
        kill_process_group(Pid::from_raw(daemon.pid() as i32).unwrap(), Signal::INT).unwrap();
        assert!(daemon.wait_for_exit().success() && !pid_file.exists());
    }
}

fn get_banner_value(daemon: &Daemon, label: &str) -> String {
    daemon.read_log().lines().find_map(|line| line.strip_prefix(label)).unwrap().trim().to_owned()
}

fn get_login_token(daemon: &Daemon) -> String {
    get_banner_value(daemon, "web UI").strip_prefix(&daemon.build_url("/login#")).unwrap().to_owned()
}

fn get_jobs_page_status(daemon: &Daemon, token: &str) -> u16 {
    let request = create_http_client().get(daemon.build_url("/")).header("authorization", format!("Bearer {token}"));
    request.call().unwrap().status().as_u16()
}

#[test]
fn dev_provides_database_example_module_and_psql_command() {
    let home_directory = tempfile::TempDir::with_prefix("it's my home ").unwrap();
    UserEnvironment { home_directory }.run_first_use_workflow();
}
