//! Random graphs, changes and subscriptions, compared with a full recomputation.
//!
//! Each job has one row with one number, computed from its salt, its own vars and its sources' numbers. A feed's salt
//! is in a table, and a transform's salt is in its params.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{create_dataset, wait_until_idle};
use crate::support::database::TestDatabase;
use crate::support::synchronization::{expire_lease, get_node_name};

const VAR_NAMES: [&str; 2] = ["x", "y"];

/// A value for each of `VAR_NAMES`. A var that the job does not depend on is 0.
type VarValues = [i64; 2];

struct ModelJob {
    sources: Vec<usize>,
    own_vars: [bool; 2],
    /// A small modulus makes many updates end as `unchanged`.
    modulus: i64,
    /// Every salt that the job has had. The last is the current salt.
    salts: Vec<i64>,
}

struct PipelineModel<'a> {
    test_db: &'a TestDatabase,
    rng: Rng,
    jobs: Vec<ModelJob>,
    subscriptions: Vec<(String, usize, VarValues)>,
}

impl<'a> PipelineModel<'a> {
    /// Each update takes up to `max_update_millis`, so that updates complete out of order.
    fn new(test_db: &'a TestDatabase, seed: u64, max_update_millis: u64) -> PipelineModel<'a> {
        test_db.query(
            "select unsubscribe(id) from subscription; truncate job; drop table if exists salt, seen;
             create table salt (job int, salt bigint, broken boolean); create table seen (job int, params jsonb, inputs jsonb)",
        );
        wait_until_idle(test_db);
        let mut model =
            PipelineModel { test_db, rng: Rng::with_seed(seed), jobs: Vec::new(), subscriptions: Vec::new() };
        let feed_count = model.rng.usize(1..=3);
        for index in 0..feed_count + model.rng.usize(4..=7) {
            let rng = &mut model.rng;
            let source_count = if index < feed_count { 0 } else { rng.usize(1..=3) };
            let job = ModelJob {
                sources: rng.choose_multiple(0..index, source_count),
                own_vars: [0; 2].map(|_| rng.usize(..4) == 0),
                modulus: if rng.usize(..4) == 0 { 2 } else { 1_000_003 },
                salts: vec![rng.i64(0..1_000)],
            };
            create_model_job(test_db, index, &job, rng.usize(..4) == 0, rng.u64(0..=max_update_millis));
            model.jobs.push(job);
        }
        model
    }

    fn list_upstream_jobs(&self, job: usize) -> BTreeSet<usize> {
        self.jobs[job].sources.iter().flat_map(|source| self.list_upstream_jobs(*source)).chain([job]).collect()
    }

    fn get_cache_key(&self, job: usize, vars: VarValues) -> VarValues {
        [0, 1].map(|i| {
            if self.list_upstream_jobs(job).iter().any(|upstream| self.jobs[*upstream].own_vars[i]) {
                vars[i]
            } else {
                0
            }
        })
    }

    fn compute_value(&self, job: usize, vars: VarValues, salts: &[i64]) -> i64 {
        let ModelJob { sources, own_vars, modulus, .. } = &self.jobs[job];
        let own_values = (0..2).filter(|i| own_vars[*i]).map(|i| vars[i]);
        let inputs = sources.iter().map(|source| self.compute_value(*source, vars, salts));
        own_values.chain(inputs).fold(salts[job], |sum, n| sum * 31 + n) % modulus
    }

    fn get_current_salts(&self) -> Vec<i64> {
        self.jobs.iter().map(|job| *job.salts.last().unwrap()).collect()
    }

    /// Returns every cache that should exist, with its expected number.
    fn compute_expected_caches(&self) -> BTreeMap<(usize, VarValues), i64> {
        let required_caches = self
            .subscriptions
            .iter()
            .flat_map(|(_, job, vars)| self.list_upstream_jobs(*job).into_iter().map(|upstream| (upstream, *vars)));
        required_caches
            .map(|(job, vars)| {
                ((job, self.get_cache_key(job, vars)), self.compute_value(job, vars, &self.get_current_salts()))
            })
            .collect()
    }

    fn add_random_subscription(&mut self) {
        let job_count = self.jobs.len();
        let job = self.rng.usize(..job_count).max(self.rng.usize(..job_count));
        let vars = [0; 2].map(|_| self.rng.i64(1..=2));
        let subscription_vars: BTreeMap<_, _> =
            VAR_NAMES.into_iter().zip(self.get_cache_key(job, vars)).filter(|(_, value)| *value > 0).collect();
        self.subscriptions.push((
            super::create_subscription(self.test_db, &format!("j{job}"), &json!(subscription_vars).to_string()),
            job,
            vars,
        ));
    }

    fn change_salt(&mut self, job: usize) {
        let salt = self.rng.i64(0..1_000);
        self.jobs[job].salts.push(salt);
        self.test_db.query(&if self.jobs[job].sources.is_empty() {
            format!("update salt set salt = {salt} where job = {job}; select submit('j{job}')")
        } else {
            format!(r#"update job set params = '{{"salt": {salt}}}' where name = 'j{job}'"#)
        });
    }

    fn change_random_feed(&mut self) -> usize {
        let feed = self.rng.usize(..self.jobs.iter().filter(|job| job.sources.is_empty()).count());
        self.change_salt(feed);
        feed
    }

    /// Applies one random operation, without waiting for the updates that it causes.
    fn apply_random_operation(&mut self) {
        let job = self.rng.usize(..self.jobs.len());
        match self.rng.usize(..12) {
            0..3 => self.add_random_subscription(),
            3 if !self.subscriptions.is_empty() => {
                let (id, ..) = self.subscriptions.swap_remove(self.rng.usize(..self.subscriptions.len()));
                assert_eq!(self.test_db.query(&format!("select unsubscribe({id})")), "t");
            }
            4 => self.change_salt(job),
            5 => drop(self.test_db.query(&format!("update salt set broken = not broken where job = {job}"))),
            6 => drop(self.test_db.query(&format!("select submit('j{job}')"))),
            _ => drop(self.change_random_feed()),
        }
        std::thread::sleep(std::time::Duration::from_millis(self.rng.u64(..15)));
    }

    /// Repairs the failing jobs, and compares all caches and subscriptions with the recomputation.
    fn assert_rows_match_model(&self) {
        let test_db = self.test_db;
        test_db.query("update salt set broken = false");
        wait_until_idle(test_db);
        test_db.query("select submit(job) from (select distinct job from dataset where error is not null) failed");
        wait_until_idle(test_db);
        for (id, job, vars) in &self.subscriptions {
            let expected = self.compute_value(*job, *vars, &self.get_current_salts()).to_string();
            assert_eq!(test_db.query(&format!("select data({id}) -> 'n'")), expected, "j{job} with {vars:?}");
        }
        let actual_caches = query_json_rows(
            test_db,
            "jsonb_build_array(j.name, c.vars, (select output(c.output) -> 'n')) from _cache c join job j on j.id = c.job_id",
        );
        assert_eq!(actual_caches.len(), self.compute_expected_caches().len());
        assert_eq!(
            actual_caches
                .iter()
                .map(|row| (parse_cache_key(row), row[2].as_i64().unwrap()))
                .collect::<BTreeMap<_, _>>(),
            self.compute_expected_caches()
        );
    }

    /// Asserts that on an idle pipeline a change runs exactly the transforms whose sources it changes, once each.
    fn assert_change_runs_minimal_updates(&mut self) {
        let (caches_before, last_run_id) =
            (self.compute_expected_caches(), self.test_db.query("select coalesce(max(id), 0) from run"));
        let feed = self.change_random_feed();
        self.assert_rows_match_model();
        let caches_after = self.compute_expected_caches();
        let is_changed = |job: usize, vars: VarValues| {
            caches_before[&(job, self.get_cache_key(job, vars))] != caches_after[&(job, self.get_cache_key(job, vars))]
        };
        let is_due = |(job, vars): &(usize, VarValues)| {
            *job == feed || self.jobs[*job].sources.iter().any(|source| is_changed(*source, *vars))
        };
        let get_expected_refresh = |(job, vars)| if is_changed(job, vars) { "updated" } else { "unchanged" };
        let expected: Vec<_> =
            caches_after.keys().copied().filter(is_due).map(|cache| (cache, get_expected_refresh(cache))).collect();
        let actual = query_json_rows(
            self.test_db,
            &format!("jsonb_build_array(job, vars, refresh) from run where id > {last_run_id} and state <> 'skipped'"),
        );
        let mut actual: Vec<_> = actual.iter().map(|row| (parse_cache_key(row), row[2].as_str().unwrap())).collect();
        actual.sort_unstable();
        assert_eq!(actual, expected);
    }

    /// Asserts that each update's inputs derive from a single salt per upstream job. Returns the number of updates that
    /// read several sources.
    fn assert_inputs_are_consistent(&self) -> usize {
        let recorded_inputs = query_json_rows(
            self.test_db,
            "distinct jsonb_build_array('j' || job, params, inputs) from seen where jsonb_array_length(inputs) > 1",
        );
        for row in &recorded_inputs {
            let (job, vars) = parse_cache_key(row);
            let mut salt_candidates = vec![self.get_current_salts()];
            for upstream in self.list_upstream_jobs(job).into_iter().filter(|upstream| *upstream != job) {
                let replace_salt =
                    |choice: &Vec<i64>, salt: i64| [&choice[..upstream], &[salt], &choice[upstream + 1..]].concat();
                salt_candidates = salt_candidates
                    .iter()
                    .flat_map(|choice| self.jobs[upstream].salts.iter().map(|salt| replace_salt(choice, *salt)))
                    .collect();
            }
            let compute_inputs = |salts: &[i64]| {
                self.jobs[job].sources.iter().map(|source| self.compute_value(*source, vars, salts)).collect::<Vec<_>>()
            };
            assert!(
                salt_candidates.iter().any(|salts| json!(compute_inputs(salts)) == row[2]),
                "{row} mixes old and new rows"
            );
        }
        recorded_inputs.len()
    }
}

fn query_json_rows(test_db: &TestDatabase, query: &str) -> Vec<Value> {
    test_db.query(&format!("select {query}")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Parses a row that starts with a job's name and its vars.
fn parse_cache_key(row: &Value) -> (usize, VarValues) {
    (row[0].as_str().unwrap()[1..].parse().unwrap(), VAR_NAMES.map(|name| row[1][name].as_i64().unwrap_or(0)))
}

fn create_model_job(test_db: &TestDatabase, index: usize, job: &ModelJob, as_script: bool, sleep_millis: u64) {
    let sources: Vec<String> = job.sources.iter().map(|source| format!("j{source}")).collect();
    let vars: Vec<&str> =
        VAR_NAMES.into_iter().zip(job.own_vars).filter_map(|(name, is_own_var)| is_own_var.then_some(name)).collect();
    let (salt, modulus) = (job.salts[0], job.modulus);
    let salt_sql = format!("select salt / (not broken)::int as salt from salt where job = {index}");
    let text = if as_script {
        format!(
            "function run(params) {{
               const inputs = {sources:?}.map((name) => job.source(name)[0].n);
               const [{{ salt }}] = db.query('{salt_sql}');
               db.execute('insert into seen values ({index}, $1, $2)', [params, inputs]);
               job.sleep({sleep_millis});
               const terms = [...{vars:?}.map((name) => params[name]), ...inputs];
               return [{{ n: terms.reduce((sum, n) => sum * 31 + n, inputs.length ? params.salt : Number(salt)) % {modulus} }}];
             }}"
        )
    } else {
        let build_param_sql = |name: &str| format!("(pgjobd.params() -> '{name}')::bigint");
        let inputs: Vec<String> =
            sources.iter().map(|name| format!("(select pgjobd.source('{name}') -> 'n')::bigint")).collect();
        let first_term = if sources.is_empty() { "salt".into() } else { build_param_sql("salt") };
        let sum = vars
            .iter()
            .map(|name| build_param_sql(name))
            .chain(inputs.clone())
            .fold(first_term, |sum, n| format!("({sum} * 31 + {n})"));
        format!(
            "insert into seen values ({index}, pgjobd.params(), jsonb_build_array({}));
             select pg_sleep({sleep_millis} / 1000.0);
             select {sum} % {modulus} as n from ({salt_sql}) s where salt >= 0",
            inputs.join(", ")
        )
    };
    test_db.query(&format!("insert into salt values ({index}, {salt}, false)"));
    let columns = format!(
        r#", sources = '{{{}}}', vars = '{{{}}}', params = '{{"salt": {salt}}}'"#,
        sources.join(","),
        vars.join(",")
    );
    create_dataset(test_db, &format!("j{index}"), if as_script { "script" } else { "sql" }, &text, &columns);
}

#[test]
fn random_pipelines_agree_with_a_full_recomputation() {
    let test_db = TestDatabase::new();
    let _daemons = [0; 2].map(|_| test_db.start_daemon(&["--workers", "3"]));
    let case_count = std::env::var("PROPTEST_CASES").map_or(6, |case_count| case_count.parse().unwrap());
    let mut join_count = 0;
    for seed in 0..case_count {
        println!("seed {seed}");
        let mut model = PipelineModel::new(&test_db, seed, 20);
        (0..3).for_each(|_| model.add_random_subscription());
        for _ in 0..2 {
            (0..10).for_each(|_| model.apply_random_operation());
            model.assert_rows_match_model();
            model.assert_change_runs_minimal_updates();
        }
        join_count += model.assert_inputs_are_consistent();
    }
    assert!(join_count > 0);
}

#[test]
fn caches_are_correct_after_sigkill_on_two_nodes() {
    let test_db = TestDatabase::new();
    let start_node = || test_db.start_daemon(&["--workers", "3"]);
    let mut nodes = [start_node(), start_node()];
    let mut model = PipelineModel::new(&test_db, 2, 60);
    (0..6).for_each(|_| model.add_random_subscription());
    model.assert_rows_match_model();

    // Each node is killed at least twice, while updates are being executed or recorded.
    let has_takeovers_sql =
        "select count(*) >= 3 from run_event where error like '%crashed or lost its database connection%'";
    for iteration in (0..).take_while(|iteration| *iteration < 4 || test_db.query(has_takeovers_sql) == "f") {
        let running_updates_sql = format!(
            "select count(*) from run where state = 'running' and vars is not null and node = '{}'",
            get_node_name(&nodes[iteration % 2])
        );
        crate::support::wait_until(|| {
            model.apply_random_operation();
            if test_db.query(&running_updates_sql) == "0" { Err("the node has no update".into()) } else { Ok(()) }
        });
        nodes[iteration % 2].send_signal(rustix::process::Signal::KILL);
        model.change_random_feed();
        let killed_node = std::mem::replace(&mut nodes[iteration % 2], start_node());
        expire_lease(&test_db, &killed_node);
        model.assert_rows_match_model();
    }
    model.assert_change_runs_minimal_updates();
    assert!(model.assert_inputs_are_consistent() > 0);
    test_db.wait_for_rows("select (select count(distinct run) from _output) = (select count(*) from _cache)", "t");
}
