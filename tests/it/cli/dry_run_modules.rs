//! `pgjobd try` of ES modules, which needs no database until the script uses one.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{CommandOutput, run_pgjobd};
use crate::support::database::TestDatabase;
use crate::support::web::WebServer;

/// Runs `pgjobd try` on `text` as `main.ts`. The database host is `directory`, which has no server socket.
fn dry_run_without_database(directory: &Path, text: &str, flags: &[&str]) -> CommandOutput {
    std::fs::write(directory.join("main.ts"), text).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgjobd"));
    command.env_clear().env("PGJOBD_DATABASE_URL", format!("postgres://nobody@/absent?host={}", directory.display()));
    command.current_dir(directory).args(["try", "main.ts"]).args(flags).output().unwrap().into()
}

#[test]
fn typescript_module_with_import_needs_no_database_until_it_queries() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    std::fs::write(directory.join("math.ts"), "export const double = (n: number): number => 2 * n;").unwrap();
    let text = "import { double } from './math.ts';
        export async function run({ n, sql }: { n: number; sql?: string }, { db, logger }: Context) {
          logger.info('doubling {}', n);
          return sql ? await db.query(sql) : double(n);
        }";
    let output = dry_run_without_database(directory, text, &["-p", r#"{"n": 21}"#]);
    assert_eq!(output.assert_exit(0, "doubling 21").stdout, "42\n");
    dry_run_without_database(directory, text, &["-p", r#"{"sql": "select 1"}"#]).assert_exit(1, "connect");
    dry_run_without_database(directory, "import './absent.ts';", &[]).assert_exit(1, "there is no file absent.ts");
}

#[test]
fn post_is_sent_only_with_send() {
    let (directory, server) = (tempfile::tempdir().unwrap(), WebServer::start_echo());
    let text = format!(
        "export const run = async () => (await fetch('http://{}/', {{ method: 'POST', body: 'paid' }})).status",
        server.address
    );
    let output = dry_run_without_database(directory.path(), &text, &["--allow-net", &server.address]);
    output.assert_exit(1, "add --send");
    assert!(server.requests().is_empty());
    let output = dry_run_without_database(directory.path(), &text, &["--allow-net", &server.address, "--send"]);
    assert_eq!(output.assert_exit(0, "").stdout, "200\n");
    assert!(matches!(&server.requests()[..], [request] if request.starts_with("POST") && request.ends_with("paid")));
}

#[test]
fn module_maps_in_one_transaction_that_is_rolled_back() {
    let (test_db, directory) = (TestDatabase::new(), tempfile::tempdir().unwrap());
    test_db.query(
        "create table t (n int);
         insert into textresource (name, type, value) values ('stored', 'script', 'export default [1, 2]')",
    );
    let text = "import items from './stored.js';
        export const run = (_, { job }) => job.map(items);
        export const map = (n, _, { db }) => db.transaction((tx) => tx.execute('insert into t values ($1)', [n]));
        export const reduce = async (results, _, { db }) => [await results.toArray(), await db.query('table t')];";
    let path = directory.path().join("main.js");
    std::fs::write(&path, text).unwrap();
    let output = run_pgjobd(&test_db, &format!("try {}", path.display())).assert_exit(0, "");
    assert_eq!(output.parse_json(), json!([[1, 1], [{ "n": 1 }, { "n": 2 }]]));
    assert_eq!(test_db.query("select count(*) from t"), "0");
}
