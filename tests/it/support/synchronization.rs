//! Synchronization points that block runs, callers and nodes in a known state, so that tests do not depend on timing.

use rustix::process::Signal;

use super::daemon::Daemon;
use super::database::{SqlClient, TestDatabase};

/// A statement that blocks while a [`Gate`] is closed.
pub const GATE_SQL: &str = "select pg_advisory_xact_lock_shared(7)";

/// Selects the pids of the backends blocked on the gate's lock. `wait_event` is unreliable for this, because it is null
/// whenever a backend wakes up.
pub const GATE_WAITERS_SQL: &str = "select pid from pg_locks where locktype = 'advisory' and objid = 7 and not granted
                           and database = (select oid from pg_database where datname = current_database())";

/// Arguments for a node whose lease must expire in real time. On a loaded machine, a healthy node can miss a shorter
/// lease.
pub const SHORT_LEASE_ARGS: [&str; 2] = ["--lease", "10s"];

/// An exclusive advisory lock that blocks every backend that executes `GATE_SQL`, until `open` releases it.
pub struct Gate(SqlClient);

impl Gate {
    pub fn close(test_db: &TestDatabase) -> Gate {
        let gate = Gate(test_db.connect(&test_db.name));
        gate.0.query("select pg_advisory_lock(7)");
        gate
    }

    /// Waits until exactly `backend_count` backends are blocked on the lock.
    #[track_caller]
    pub fn wait_for_waiters(&self, backend_count: usize) {
        self.0.wait_for_rows(&format!("select count(*) from ({GATE_WAITERS_SQL}) waiting"), &backend_count.to_string());
    }

    /// Waits for `backend_count` blocked backends, terminates them, and waits until they have exited.
    #[track_caller]
    pub fn terminate_waiters(&self, backend_count: usize) {
        self.wait_for_waiters(backend_count);
        let terminate_sql = format!(
            "select count(*) from ({GATE_WAITERS_SQL}) waiting, pg_terminate_backend(pid, 60000) gone where gone"
        );
        assert_eq!(self.0.query(&terminate_sql), backend_count.to_string());
    }

    pub fn open(self) {
        self.0.query("select pg_advisory_unlock(7)");
    }
}

/// Runs `first_sql` in an open transaction and `second_sql` on another connection. Once `second_sql` blocks, ends the
/// transaction with `end_sql`. Returns the results of `first_sql` and `second_sql`.
#[track_caller]
pub fn run_conflicting_statements(
    test_db: &TestDatabase,
    first_sql: &str,
    second_sql: &str,
    end_sql: &str,
) -> (String, Result<String, String>) {
    let (first_client, second_client) = (test_db.connect(&test_db.name), test_db.connect(&test_db.name));
    let pid = second_client.query("select pg_backend_pid()");
    let first_result = first_client.query(&format!("begin; {first_sql}"));
    let second_sql = second_sql.to_owned();
    let second_thread = std::thread::spawn(move || second_client.try_query(&second_sql));
    test_db.wait_for_rows(&format!("select pg_blocking_pids({pid}) <> '{{}}'"), "t");
    first_client.query(end_sql);
    (first_result, second_thread.join().unwrap())
}

/// Returns the name of `daemon` in the view `node`.
pub fn get_node_name(daemon: &Daemon) -> String {
    daemon.wait_for_log("starting node=\"");
    daemon.read_log().split("starting node=\"").nth(1).unwrap().split('"').next().unwrap().to_owned()
}

/// Expires the lease of a killed or permanently stopped `daemon`, so that the test need not wait for the expiry.
pub fn expire_lease(client: &SqlClient, daemon: &Daemon) {
    client.query(&format!("update _node set lease = '0' where name = '{}'", get_node_name(daemon)));
}

/// Sends SIGKILL to `daemon` and expires its lease, so that another node can take over immediately.
pub fn kill_node(client: &SqlClient, daemon: &Daemon) {
    daemon.send_signal(Signal::KILL);
    expire_lease(client, daemon);
}

/// Clears every job's interval, and waits until no node can record another tick, whether as a run or as skipped.
#[track_caller]
pub fn stop_ticks(client: &SqlClient) {
    client.query("update job set interval = null where interval is not null");
    client.wait_for_rows("select count(*) from _schedule", "0");
}

/// Starts a daemon whose database URL lists the loopback `ports` as hosts, and waits until it is healthy.
pub fn start_daemon_with_ports(test_db: &TestDatabase, ports: &[u16], args: &[&str]) -> Daemon {
    let hosts: Vec<String> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
    let url = format!("postgres://{0}@{1}/{0}", test_db.name, hosts.join(","));
    let mut command = test_db.build_command(&test_db.name);
    command.env("PGJOBD_DATABASE_URL", url).env_remove("PGCONNECT_TIMEOUT");
    let daemon = Daemon::spawn(command.arg("serve").args(args));
    daemon.wait_for_health(true);
    daemon
}

/// Waits until all runs other than ticks have finished. The timeout restarts whenever the unfinished count decreases.
#[track_caller]
pub fn wait_until_drained(client: &SqlClient) {
    let count_sql = "select count(*) from run where state in ('waiting', 'running') and trigger <> 'schedule'";
    let mut unfinished_count = u64::MAX;
    while unfinished_count > 0 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        unfinished_count = super::wait_until(|| match client.poll_query(count_sql)?.parse().unwrap() {
            current_count if current_count < unfinished_count => Ok(current_count),
            current_count => Err(format!("{current_count} runs are still unfinished")),
        });
    }
}

/// Creates the job `name`, which fires every second and inserts each run's id into the table `tick`.
pub fn create_tick_job(client: &SqlClient, name: &str) {
    client.query(&format!(
        "create table if not exists tick (run bigint);
         select schedule('{name}', 'every 1 second', $$insert into tick values (current_setting('pgjobd.run')::bigint)$$)"
    ));
}

/// Waits until each scheduled job has succeeded once more, and stops all ticks. Then asserts that exactly one run
/// covers each second between a job's first and last tick, and that only the succeeded runs inserted into `tick`.
#[track_caller]
pub fn assert_ticks_exactly_once(client: &SqlClient) {
    let now = client.query("select clock_timestamp()");
    client.wait_for_rows(
        &format!(
            "select bool_and(exists (select from run where job = name and state = 'succeeded' and scheduled > '{now}'))
             from job where interval is not null"
        ),
        "t",
    );
    stop_ticks(client);
    client
        .wait_for_rows("select count(*) from run where state in ('waiting', 'running') and trigger = 'schedule'", "0");
    let violations = client.query(
        "select job, scheduled, state, expected from (
             select *, lag(scheduled + case state when 'skipped' then row_count else 1 end * interval '1 s')
                       over (partition by job order by scheduled) as expected
             from run where trigger = 'schedule'
         ) r where scheduled <> expected",
    );
    assert_eq!(violations, "", "ticks are missing or duplicated");
    let violations = client.query(
        "select id, state, error, effects
         from (select * from run where trigger = 'schedule') r
         full join (select run as id, count(*) as effects from tick group by run) t using (id)
         where coalesce(effects, 0) is distinct from (state = 'succeeded')::integer
            or (state = 'failed' and error not like '%third takeover')",
    );
    assert_eq!(violations, "", "the rows in the table tick do not match the succeeded runs");
}

/// Waits until a node has checked the syntax of every job's script, and has killed the process that it used for that.
pub fn wait_for_syntax_checks(client: &SqlClient) {
    client.wait_for_rows("select count(*) from _text where imports is null and type = 'script' and name <> ''", "0");
}
