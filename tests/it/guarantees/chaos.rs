//! Three nodes under seeded random faults. Every effect must occur exactly once, every run must finish, and every tick
//! must be recorded.
//!
//! `CHAOS_SEED` selects the faults, and `CHAOS_ROUNDS` sets how many times `long` injects each kind.

use std::time::Duration;

use rustix::process::Signal;

use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;
use crate::support::synchronization::{assert_ticks_exactly_once, create_tick_job, get_node_name, wait_until_drained};

const NODE_ARGS: [&str; 4] = ["--lease", "3s", "--workers", "4"];
const EFFECT_SQL: &str =
    "insert into effect (job, n) values (pgjobd.params() ->> 'job', (pgjobd.params() ->> 'n')::integer)";

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillNode,
    SuspendNode,
    TerminateBackends,
    CrashPostgres,
}

struct ChaosTest {
    nodes: Vec<Daemon>,
    test_db: TestDatabase,
    postgres: Postgres,
    rng: fastrand::Rng,
    submitted_count: usize,
}

fn read_env_number(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number, got {value:?}")))
}

#[test]
fn short() {
    run_chaos_test(read_env_number("CHAOS_SEED").unwrap_or(1), 1, 5_000);
}

#[test]
#[ignore = "takes minutes"]
fn long() {
    run_chaos_test(
        read_env_number("CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..)),
        read_env_number("CHAOS_ROUNDS").unwrap_or(25),
        2_000,
    );
}

fn run_chaos_test(seed: u64, round_count: u64, runs_per_fault: usize) {
    println!("CHAOS_SEED={seed}");
    let mut chaos = ChaosTest::new(seed);
    let fault_kinds = [Fault::KillNode, Fault::SuspendNode, Fault::TerminateBackends, Fault::CrashPostgres];
    let mut faults = fault_kinds.repeat(round_count as usize);
    chaos.rng.shuffle(&mut faults);
    for fault in faults {
        chaos.submit_runs(runs_per_fault);
        chaos.inject_fault(fault);
    }
    chaos.assert_invariants();
}

impl ChaosTest {
    fn new(seed: u64) -> ChaosTest {
        let postgres = Postgres::start_private();
        let test_db = TestDatabase::create_empty(&postgres);
        let nodes = (0..3).map(|_| test_db.start_daemon(&NODE_ARGS)).collect();
        test_db.query("create table effect (position bigserial, job text, n integer)");
        // `plain` takes one round trip, `returning` takes two to fetch its result, `slow` runs long enough to be
        // interrupted, and `sequential` has a concurrency of 1.
        test_db.create_job("plain", "sql", EFFECT_SQL);
        test_db.create_job("returning", "sql", &format!("{EFFECT_SQL} returning n"));
        test_db.create_job("slow", "sql", &format!("{EFFECT_SQL}; select pg_sleep(0.2)"));
        test_db.create_job("sequential", "sql", EFFECT_SQL);
        test_db.query("update job set concurrency = 1 where name = 'sequential'");
        for catch_up in ["once", "skip", "all"] {
            create_tick_job(&test_db, catch_up);
            test_db.query(&format!("update job set catch_up = name where name = '{catch_up}'"));
        }
        test_db.wait_for_rows("select count(distinct job) from run where state = 'succeeded'", "3");
        ChaosTest { nodes, test_db, postgres, rng: fastrand::Rng::with_seed(seed), submitted_count: 0 }
    }

    fn submit_runs(&mut self, run_count: usize) {
        self.test_db.query(&format!(
            "select count(submit(job, jsonb_build_object('job', job, 'n', n), key => n::text))
             from generate_series({} + 1, {0} + {run_count}) n, lateral (select case
                 when n % 250 = 0 then 'slow' when n % 100 = 1 then 'sequential' when n % 4 = 2 then 'returning'
                 else 'plain' end) j (job)",
            self.submitted_count
        ));
        self.submitted_count += run_count;
    }

    fn inject_fault(&mut self, fault: Fault) {
        let (node_index, delay) = (self.rng.usize(..3), Duration::from_millis(self.rng.u64(20..400)));
        let severity = self.rng.u32(1..=3);
        std::thread::sleep(delay);
        let running_count = self.test_db.query("select count(*) from run where state = 'running'");
        println!("{fault:?} after {delay:?}, node {node_index}, with {running_count} runs running");
        match fault {
            Fault::KillNode => {
                self.nodes[node_index].send_signal(Signal::KILL);
                self.nodes[node_index] = self.test_db.spawn_daemon(&NODE_ARGS);
            }
            Fault::SuspendNode => {
                let name = get_node_name(&self.nodes[node_index]);
                self.nodes[node_index].send_signal(Signal::STOP);
                self.test_db.wait_for_rows(&format!("select count(*) from node where name = '{name}'"), "0");
                self.nodes[node_index].send_signal(Signal::CONT);
            }
            Fault::TerminateBackends => drop(self.test_db.query(&format!(
                "select pg_terminate_backend(pid) from pg_stat_activity
                 where application_name like 'pgjobd%' and pid % {severity} = 0"
            ))),
            Fault::CrashPostgres => {
                self.postgres.crash();
                std::thread::sleep(delay * severity);
                self.postgres.start();
                self.test_db.wait_for_rows("select 1", "1");
            }
        }
        self.nodes.iter().for_each(|node| node.wait_for_health(true));
    }

    fn assert_invariants(&self) {
        let (test_db, total_count) = (&self.test_db, self.submitted_count);
        wait_until_drained(test_db);
        assert_ticks_exactly_once(test_db);
        let retried_count = test_db.query("select count(*) from run where attempt > 1");
        assert_ne!(retried_count, "0", "no fault interrupted a run");
        let out_of_order_sql =
            "select n from (select n, lag(n) over (order by position) as before from effect where job = 'sequential') e
                        where n <= before";
        assert_eq!(test_db.query(out_of_order_sql), "", "runs of the job `sequential` executed out of order");

        // A run fails at its third takeover by design. Restart such runs: the effect count below then proves that their
        // failed attempts had no effect.
        let failed_count = test_db.query(
            "select count(restart(id)) from run where trigger = 'submit' and state = 'failed' and error like '%third takeover'",
        );
        wait_until_drained(test_db);
        println!(
            "{total_count} runs: {retried_count} took several attempts, and {failed_count} failed at their third takeover"
        );
        assert_eq!(
            test_db.query(
                "select state, exactly_once, error, count(*) from run where trigger = 'submit' group by 1, 2, 3"
            ),
            format!("succeeded|t||{total_count}")
        );
        assert_eq!(
            test_db.query("select count(*), count(distinct n) from effect"),
            format!("{total_count}|{total_count}")
        );
        assert_eq!(
            test_db.query(
                "select id from run where job = 'returning' and result -> 0 -> 'n' is distinct from params -> 'n'"
            ),
            ""
        );
    }
}
