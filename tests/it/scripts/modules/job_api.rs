//! Maps, slices, output, datasets and `job.wait` in a module.

use super::{create_test_db, run_job};
use crate::support::synchronization::wait_until_drained;

#[test]
fn each_step_of_a_map_receives_the_context_last() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    let text = "async function* generateItems(job) { for (const n of [1, 2, 3]) { await job.sleep(1); yield { n } } }
        export function run({ source }, { job }) {
          const query = { sql: 'select generate_series(1, $1::int) as n', args: [3] };
          return job.map({ array: [{ n: 1 }, { n: 2 }, { n: 3 }], generator: generateItems(job), query }[source]);
        }
        export async function map({ n }, { factor }, { db }) {
          return (await db.query('select $1::int * $2::int as product', [n, factor]))[0].product;
        }
        export function onMapped({ source }, { logger }) { logger.info('mapped {}', source) }
        export async function reduce(results, { factor }, { job }) {
          let sum = 0;
          for await (const result of results) sum += result;
          return [await results.toArray(), sum, factor, job.name];
        }";
    test_db.create_job("main", "script", text);
    for source in ["array", "generator", "query"] {
        let params = format!(r#"{{"source": "{source}", "factor": 10}}"#);
        assert_eq!(run_job(&test_db, "main", &params), r#"[[10, 20, 30], 60, 10, "main"]"#, "{source}");
        assert_eq!(test_db.query(&format!("select count(*) from run_log where message = 'mapped {source}'")), "1");
    }
}

#[test]
fn slices_resume_from_their_checkpoint_and_append_output() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    let text = "export async function run(_, { job }) {
          const slice = job.checkpoint?.slice ?? 1;
          await job.emit({ slice });
          return slice < 3 ? job.resume({ slice: slice + 1 }) : slice;
        }";
    test_db.create_job("main", "script", text);
    assert_eq!(run_job(&test_db, "main", "{}"), "3");
    assert_eq!(test_db.query("select string_agg(o ->> 'slice', ',') from run, output(id) o"), "1,2,3");
}

#[test]
fn dataset_from_async_generator_is_the_source_of_another_module() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    // 6,000 rows need two chunks.
    test_db.create_job(
        "numbers",
        "script",
        "export async function* run() { for (let n = 1; n <= 6000; n++) yield { n } }",
    );
    let text = "export async function run(_, { job }) {
          let sum = 0;
          for await (const { n } of job.sourceRows('numbers')) sum += n;
          return [{ count: (await job.source('numbers')).length, sum }];
        }";
    test_db.create_job("total", "script", text);
    test_db.create_job("scalar", "script", "export const run = async () => 1");
    test_db.query("update job set dataset = true; update job set sources = '{numbers}' where name = 'total'");
    let subscription_id = test_db.query("select subscribe('total')");
    test_db.wait_for_rows(&format!("select data({subscription_id})"), r#"{"sum": 18003000, "count": 6000}"#);
    test_db.query("select subscribe('scalar')");
    test_db
        .wait_for_rows("select bool_or(error ~ 'a dataset must return an array') from run where job = 'scalar'", "t");
}

#[test]
fn waiting_for_another_module_does_not_deadlock_with_one_script_slot() {
    let test_db = create_test_db();
    let text = "export async function run({ n }, { job }) {
          const child = await job.wait(await job.submit(n > 0 ? 'countdown' : 'leaf', { n: n - 1 }));
          return child.error ?? child.result + 1;
        }";
    test_db.create_job("countdown", "script", text);
    test_db.create_job(
        "leaf",
        "script",
        "export const run = async (_, { db }) => (await db.query('select 100 as n'))[0].n",
    );
    test_db.query(r#"select submit('countdown', '{"n": 1}', description => 'root') from generate_series(1, 4)"#);
    let _daemon = test_db.start_daemon(&["--script-concurrency", "1", "--workers", "1"]);
    wait_until_drained(&test_db);
    assert_eq!(
        test_db.query("select result, error, count(*) from run where description = 'root' group by 1, 2"),
        "102||4"
    );
}
