//! `job.secret`: which file it reads for each role, and that the value is never stored.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::database::{SqlClient, TestDatabase, quote_literal};
use crate::support::tenants::MultiTenantFixture;
use crate::support::web::WebServer;

/// Returns the secret with a space between its characters, which masking does not match.
const UNMASK_SCRIPT: &str = "function run({ name }) { return [...job.secret(name)].join(' ') }";

fn write_file(directory: &Path, file: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(directory.join(file).parent().unwrap()).unwrap();
    fs::write(directory.join(file), content).unwrap();
}

/// Returns the secret as `UNMASK_SCRIPT` formats it, or the run's error.
fn read_secret(role: &SqlClient, name: &str) -> String {
    let (script, name) = (quote_literal(UNMASK_SCRIPT), quote_literal(name));
    let run = role.query(&format!("select submit_text('script', {script}, jsonb_build_object('name', {name}))"));
    role.wait_for_run(&run, "coalesce(result #>> '{}', error)")
}

#[track_caller]
fn assert_read_fails(role: &SqlClient, name: &str, expected_error: &str) {
    let error = read_secret(role, name);
    assert!(error.contains(expected_error), "{name}: expected {expected_error:?}, got {error:?}");
}

#[test]
fn run_reads_only_secrets_of_its_run_as_role() {
    let (MultiTenantFixture { test_db, shop, bank, caller, .. }, directory) =
        (MultiTenantFixture::new(), tempfile::tempdir().unwrap());
    let directory = directory.path();
    write_file(directory, &format!("{shop}/key"), "shop");
    write_file(directory, &format!("{shop}/own"), "own");
    write_file(directory, &format!("key@{bank}"), "bank");
    write_file(directory, &format!("{caller}/..2027/key"), "call");
    symlink("..2027", directory.join(format!("{caller}/..data"))).unwrap();
    symlink("..data/key", directory.join(format!("{caller}/key"))).unwrap();
    symlink(format!("../{shop}/own"), directory.join(format!("{caller}/link"))).unwrap();
    write_file(directory, "top", "top");
    let _daemon = test_db.start_daemon(&["--secrets", directory.to_str().unwrap()]);

    assert_eq!([&shop, &bank, &caller].map(|role| read_secret(role, "key")), ["s h o p", "b a n k", "c a l l"]);
    assert_eq!(read_secret(&test_db, "top"), "t o p");
    assert_read_fails(&bank, "own", &format!("put it in {bank}/own under --secrets"));
    assert_read_fails(&shop, "top", "has no secret");
    assert_read_fails(&test_db, "key", "has no secret");
    assert_read_fails(&test_db, &shop.to_string(), "has no secret");
    assert_read_fails(&caller, "link", "symlink to a target outside its directory");
    let absolute_path = directory.join("top").display().to_string();
    for name in [&format!("../{shop}/own"), &format!("key@{bank}"), &absolute_path, "..", "..data", ""] {
        assert_read_fails(&caller, name, "a secret's name has");
    }

    shop.create_job("spell", "script", UNMASK_SCRIPT);
    shop.query(&format!("update job set callers = '{{{caller}}}'"));
    for (run_as, expected_value) in [(&shop, "s h o p"), (&caller, "c a l l")] {
        let run = caller.query(&format!(r#"select submit('spell', '{{"name": "key"}}', run_as => '{run_as}')"#));
        assert_eq!(caller.wait_for_run(&run, "result #>> '{}'"), expected_value);
    }
}

#[test]
fn secret_file_is_reread_on_each_use_and_normalized() {
    let (test_db, directory) = (TestDatabase::new(), tempfile::tempdir().unwrap());
    let daemon = test_db.start_daemon(&[]);
    assert_read_fails(&test_db, "key", "started without --secrets");
    drop(daemon);

    let _daemon = test_db.start_daemon(&["--secrets", directory.path().to_str().unwrap()]);
    for (content, expected_value) in
        [("ab", "a b"), ("cd\n", "c d"), ("\u{feff}ef\r\n\r\n", "e f"), ("g\nh\n", "g \n h"), ("ij \n", "i j  ")]
    {
        write_file(directory.path(), "key", content);
        assert_eq!(read_secret(&test_db, "key"), expected_value);
    }
    for (content, expected_error) in
        [(&b"\n"[..], "empty"), (b"\xff\xfea\0", "not UTF-8"), (&[b'x'; 70_000], "larger than 64 kB")]
    {
        write_file(directory.path(), "key", content);
        assert_read_fails(&test_db, "key", expected_error);
    }
}

#[test]
fn secret_is_sent_to_web_service_but_never_stored() {
    const SECRET: &str = "Zq7\"Xw9\\Kp4é/Vj2+Hm8Rt5 Yn3Bc6";
    const SCRIPT: &str = r#"
        async function run({ url, end }) {
          const key = job.secret("key");
          if (job.checkpoint?.resumed) return { [key]: "a key", text: JSON.stringify({ key }) };
          await fetch(url, { method: "POST", body: key });
          logger.info("plain {}", key);
          logger.info({ key }, encodeURIComponent(key), new URLSearchParams({ key }), new URL(url + key + "?" + key));
          logger.info(btoa(String.fromCharCode(...new TextEncoder().encode(key))));
          for (const kept of [3, 9, 20]) logger.info(".".repeat(16384 - kept) + key);
          logger.info(".".repeat(16384 - 10) + JSON.stringify(key));
          try { JSON.parse(key) } catch (error) { logger.info(error) }
          db.query("select set_config('my.key', $1, false)", [key]);
          db.execute("do $$ begin raise notice 'notice %', current_setting('my.key'); end $$");
          if (end === "sql") db.query("select pgjobd.progress(1, repeat('.', 997) || $1)", [key]);
          else job.progress(50, `at ${key}`);
          job.audit(`used ${key}`, { key });
          job.emit({ key });
          job.save({ key });
          db.transaction(() => job.save({ key }));
          job.submit("other", { key }, { description: key });
          if (end === "throw") throw new Error(".".repeat(16384 - 7 - 3) + key);
          if (end === "sql") db.query("select $1::int", [key]);
          if (end === "refuse") return { success: false, message: key };
          return end === "map" ? job.map([{ key }]) : job.resume({ resumed: key });
        }
        function map(item) { return item }"#;
    let (test_db, server, directory) = (TestDatabase::new(), WebServer::start_echo(), tempfile::tempdir().unwrap());
    write_file(directory.path(), &format!("{}/key", test_db.name), format!("{SECRET}\n"));
    let secrets = directory.path().to_str().unwrap();
    let daemon =
        test_db.start_daemon(&["--secrets", secrets, "--allow-net", &server.address, "--log", "info,pgjobd=trace"]);
    test_db.create_job("leaky", "script", SCRIPT);
    test_db.create_job("other", "sql", "select");
    let run_job = |exit_mode: &str, columns: &str| {
        let params = format!(r#"{{"url": "http://{}/", "end": "{exit_mode}"}}"#, server.address);
        test_db.wait_for_run(&test_db.query(&format!("select submit('leaky', '{params}')")), columns)
    };

    assert_eq!(
        run_job("resume", "result, progress_message, (select string_agg(o::text, '') from output(id) o)"),
        r#"{"***": "a key", "text": "{\"key\":\"***\"}"}|at ***|{"key": "***"}"#
    );
    assert_eq!(run_job("map", "state"), "succeeded");
    assert_eq!(run_job("throw", "state, checkpoint"), r#"failed|{"key": "***"}"#);
    assert!(run_job("sql", "error").contains(r#"invalid input syntax for type integer: "***""#));
    assert_eq!(run_job("refuse", "error"), "***");
    assert!(server.requests()[0].ends_with(SECRET));
    assert_eq!(test_db.query("select count(*) from run_log where message in ('plain ***', 'notice ***')"), "10");
    assert_eq!(
        test_db.query("select distinct message, new from audit where action = 'note'"),
        r#"used ***|{"key": "***"}"#
    );
    daemon.wait_for_log(r#"error="***""#);

    let stored_text = test_db.query(
        "select query_to_xml(format('select t::text from %s t', oid::regclass), false, false, '')
         from pg_class where relnamespace = 'pgjobd'::regnamespace and relkind = 'r'",
    ) + &daemon.read_log();
    // The last fragment is the start of the secret in base64.
    for fragment in ["Zq7", "Xw9", "Kp4", "Vj2", "Hm8", "Rt5", "Yn3", "Bc6", "WnE3Ilh3"] {
        let offset = stored_text.find(fragment);
        assert_eq!(offset.map(|offset| &stored_text[stored_text.floor_char_boundary(offset - 60)..offset + 3]), None);
    }
}

#[test]
fn allow_net_error_names_host_unless_it_is_secret() {
    let (test_db, server, directory) = (TestDatabase::new(), WebServer::start_echo(), tempfile::tempdir().unwrap());
    let _daemon = test_db.start_daemon(&["--secrets", directory.path().to_str().unwrap()]);
    for (path, expected_host) in [("/T000/B000", server.address.as_str()), ("", "***")] {
        write_file(directory.path(), "url", format!("http://{}{path}", server.address));
        let error = test_db.run_text("script", "async function run() { await fetch(job.secret('url')) }", "error");
        assert!(
            error.contains(&format!("{expected_host} is not among the hosts")) && !error.contains("T000"),
            "{error}"
        );
    }
}
