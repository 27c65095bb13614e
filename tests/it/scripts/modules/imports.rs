//! Relative imports, and the errors of loading a module.

use super::{
    assert_fails_with, create_barrier_job, create_test_db, open_barrier, run_job, submit_run, submit_to_barrier,
    wait_for_outcome, write_library,
};
use crate::support::tenants::MultiTenantFixture;
use crate::support::web::WebServer;

#[test]
fn typescript_module_signs_and_posts_an_order() {
    const SCRIPT: &str = r#"import { sign } from "./signing.ts";
        export async function run(params: { order: number }, { db, job, logger }: Context) {
          const [order] = await db.query("select * from orders where id = $1", [params.order]);
          const response = await fetch(order.url, { method: "POST", body: await sign(order, await job.secret("hook")) });
          await db.transaction(async (tx) => { await tx.execute("update orders set notified = true where id = $1", [order.id]); });
          return response.status;
        }"#;
    const SIGNING_SCRIPT: &str = r#"export async function sign(order: { item: string }, secret: string): Promise<string> {
          const encode = (text: string) => new TextEncoder().encode(text);
          const key = await crypto.subtle.importKey("raw", encode(secret), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
          return new Uint8Array(await crypto.subtle.sign("HMAC", key, encode(order.item))).toHex();
        }"#;
    let (test_db, server, secrets) = (create_test_db(), WebServer::start_echo(), tempfile::tempdir().unwrap());
    // The key, the data and the signature are test case 2 of RFC 4231.
    std::fs::write(secrets.path().join("hook"), "Jefe").unwrap();
    test_db.query(&format!(
        "create table orders as
         select 7 as id, 'what do ya want for nothing?' as item, 'http://{}/' as url, false as notified",
        server.address
    ));
    let _daemon =
        test_db.start_daemon(&["--secrets", secrets.path().to_str().unwrap(), "--allow-net", &server.address]);
    write_library(&test_db, "signing.ts", SIGNING_SCRIPT);
    test_db.create_job("notify", "typescript", SCRIPT);
    assert_eq!(run_job(&test_db, "notify", r#"{"order": 7}"#), "200");
    assert_eq!(test_db.query("select notified from orders"), "t");
    let request = server.requests().remove(0);
    assert!(request.ends_with("5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"), "{request}");
}

#[test]
fn retry_imports_the_versions_of_the_first_attempt() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    write_library(&test_db, "rate.js", "export const rate = 19");
    let text = "import { rate } from './rate.js';
        export async function run({ fails }, context) {
          if (!fails || context.job.attempt > 1) return rate;
          await waitAtBarrier(context);
          throw new Error('first attempt');
        }";
    create_barrier_job(&test_db, "main", text);
    test_db.query("update job set retries = 1");
    let retried_id = submit_to_barrier(&test_db, "main", r#"{"fails": true}"#);
    write_library(&test_db, "rate.js", "export const rate = 7");
    assert_eq!(run_job(&test_db, "main", "{}"), "7");
    open_barrier(&test_db);
    assert_eq!(test_db.wait_for_run(&retried_id, "attempt, result"), "2|19");
}

#[test]
fn imports_may_be_circular_nested_or_dynamic() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    write_library(
        &test_db,
        "lib/even.js",
        "import { isOdd } from './odd.js'; export const isEven = (n) => !n || isOdd(n - 1)",
    );
    write_library(
        &test_db,
        "lib/odd.js",
        "import { isEven } from '../lib/even.js'; export const isOdd = (n) => !!n && isEven(n - 1)",
    );
    write_library(&test_db, "lazy.js", "globalThis.isLazyLoaded = true; export default await Promise.resolve('lazy')");
    let text = "import { isEven } from './lib/even.js';
        export async function run() {
          const wasLoaded = 'isLazyLoaded' in globalThis;
          return [isEven(10), wasLoaded, (await import('./lazy.js')).default];
        }";
    test_db.create_job("main", "script", text);
    assert_eq!(run_job(&test_db, "main", "{}"), r#"[true, false, "lazy"]"#);
}

#[test]
fn unresolved_dynamic_import_rejects_its_promise() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    for specifier in ["./absent.js", "node:crypto"] {
        let text =
            format!("export const run = () => import('{specifier}').catch((e) => e.message.includes('{specifier}'))");
        test_db.create_job("main", "script", &text);
        assert_eq!(run_job(&test_db, "main", "{}"), "true", "{specifier}");
    }
}

#[test]
fn load_error_fails_each_run_and_names_its_cause() {
    let test_db = create_test_db();
    let _daemon = test_db.start_daemon(&[]);
    write_library(&test_db, "rate.js", "export const rate = 19");
    write_library(&test_db, "broken.js", "export {};\nnull.rate");
    for (text, expected_error) in [
        ("import './absent.js'; export function run() {}", r#"main: cannot import "./absent.js""#),
        ("import { z } from 'zod'; export function run() { z }", "esbuild --bundle --format=esm"),
        ("import { tax } from './rate.js'; export function run() {}", "does not provide an export named 'tax'"),
        ("function run() {} export function other() {}", r#"the module exports no function named "run""#),
        ("export function run() {}\nthrow new RangeError('top level')", "main:2:7: RangeError: top level"),
        ("export function run() {}\nawait Promise.reject(new Error('awaited'))", "Error: awaited"),
        ("export function run() {}\nawait new Promise(() => {})", "never"),
        ("import './broken.js'; export function run() {}", "broken.js:2:6: TypeError"),
    ] {
        test_db.create_job("main", "script", text);
        for run_id in [(); 2].map(|()| submit_run(&test_db, "main", "{}")) {
            assert_fails_with(&wait_for_outcome(&test_db, &run_id), expected_error);
        }
    }
}

#[test]
fn run_as_cannot_import_and_no_role_imports_from_another() {
    let MultiTenantFixture { test_db, shop, bank, caller, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = "import { rate } from './rate.js'; export const run = () => rate";
    write_library(&shop, "rate.js", "export const rate = 19");
    shop.create_job("tax", "script", text);
    shop.query(&format!("update job set callers = '{{{caller}}}'"));
    assert_eq!(run_job(&caller, "tax", "{}"), "19");
    let run_id = caller.query(&format!("select submit('tax', run_as => '{caller}')"));
    assert_fails_with(&wait_for_outcome(&caller, &run_id), "a run that has run_as cannot import");
    bank.create_job("interest", "script", text);
    assert_fails_with(&run_job(&bank, "interest", "{}"), "there is no script resource");
}
