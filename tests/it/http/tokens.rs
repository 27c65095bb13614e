//! API tokens: authentication, storage, expiry and revocation.

use super::requests::{Response, create_bearer_header, create_tenant, send_request};
use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::wait_until;

fn start_job(daemon: &Daemon, authorization: &str, job: &str) -> Response {
    send_request(daemon, &format!("POST /tasks/startjob?JOB_NAME={job}"), &[("authorization", authorization)], "")
}

#[test]
fn token_starts_jobs_of_its_role_as_that_role() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let (role, shop) = create_tenant(&test_db, "shop");
    shop.create_job("nightly report", "sql", "select 1");
    test_db.create_job("private", "sql", "select 1");
    let token = create_bearer_header(&shop);

    let start_response = start_job(&daemon, &token, "nightly%20report");
    let run_id = start_response.text.trim().strip_prefix("started: run ").unwrap();
    assert_eq!(test_db.wait_for_run(run_id, "state, run_by"), format!("succeeded|{role}"));
    start_job(&daemon, &token, "nightly+reprot").assert_status(404, "did you mean \"nightly report\"");
    start_job(&daemon, &token, "private").assert_status(404, "there is no job");
    start_job(&daemon, &token.replace("Bearer", "bEARER "), "nightly+report").assert_status(200, "started");
    send_request(&daemon, "GET /tasks", &[("authorization", &token)], "").assert_status(200, "RegisterJobsJob");
    assert_eq!(shop.query("select last_used is not null from token"), "t");

    for request_line in ["GET /tasks", "POST /tasks/startjob?JOB_NAME=private", "POST /tasks/startjob?JOB_NAME=none"] {
        let response = send_request(&daemon, request_line, &[], "");
        response.assert_status(401, "create_token");
        assert_eq!(response.get_header("www-authenticate"), "Bearer");
    }
    start_job(&daemon, &format!("{token}0"), "private").assert_status(401, "unknown");
    assert_eq!(test_db.query("select count(*) from run"), "2");
}

#[test]
fn token_is_stored_hashed_and_managed_only_by_its_role() {
    let test_db = TestDatabase::new();
    let [(shop_role, shop), (_, other_client)] = ["shop", "other"].map(|name| create_tenant(&test_db, name));
    let secret = shop.query("select create_token(' ci ', '30 days')");
    let stored_rows_sql = "select t::text from _token t union all select a::text from audit a";
    assert!(!test_db.query(stored_rows_sql).contains(&secret[7..]));
    assert_eq!(test_db.query(&format!("select name from _token where hash = sha256('{secret}')")), "ci");

    shop.assert_query_fails("select create_token('ci')", "already has a token");
    shop.assert_query_fails("select create_token(' ')", "1 to 200 characters");
    shop.assert_query_fails("select create_token('old', '-1 day')", "must be positive");
    shop.assert_query_fails("select * from _token", "permission denied");
    shop.assert_query_fails("select _use_token('')", "permission denied");
    other_client.assert_query_fails(&format!("select create_token('x', role => '{shop_role}')"), "not a member");
    other_client.assert_query_fails(&format!("select revoke_token('ci', '{shop_role}')"), "there is no token");
    test_db
        .connect(&test_db.create_role("unprivileged"))
        .assert_query_fails("select pgjobd.create_token('x')", "permission denied");
    assert_eq!(other_client.query("select count(*) from token"), "0");

    other_client.query("select create_token('ci')");
    test_db.assert_query_fails("select revoke_token('ci')", "several roles");
    shop.query("select revoke_token('ci')");
    assert_eq!(test_db.query("select count(*) from token"), "1");
    assert_eq!(shop.query("select action from audit where kind = 'token' order by id"), "create\nrevoke");
}

#[test]
fn token_is_rejected_after_expiry_revocation_or_role_change() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let get_tasks = |token: &str| send_request(&daemon, "GET /tasks", &[("authorization", token)], "");

    let short_lived_token = format!("Bearer {}", test_db.query("select create_token('brief', '0.2 seconds')"));
    wait_until(|| {
        (get_tasks(&short_lived_token).status == 401).then_some(()).ok_or("the token has not expired yet".into())
    });
    get_tasks(&short_lived_token).assert_status(401, "expired");
    test_db.query("select create_token('brief')");

    let (group, _) = create_tenant(&test_db, "group");
    let cases = [
        ("select revoke_token(name, role) from token where created_by = 'ROLE'", "revoked"),
        ("revoke GROUP from ROLE", "lost its access"),
        ("alter role ROLE nologin", "may not log in"),
        ("drop role ROLE; create role ROLE login in role GROUP", "dropped"),
    ];
    for (index, (change_sql, expected_error)) in cases.into_iter().enumerate() {
        let role = test_db.create_role(&format!("member{index}"));
        test_db.superuser.query(&format!("grant {group} to {role}"));
        let member = test_db.connect(&role);
        let (member_token, group_token) =
            (create_bearer_header(&member), member.query(&format!("select create_token('{role}', role => '{group}')")));
        start_job(&daemon, &member_token, "none").assert_status(404, "no job");
        test_db.superuser.query(&change_sql.replace("ROLE", &role).replace("GROUP", &group));
        get_tasks(&member_token).assert_status(401, expected_error);
        assert_eq!(
            get_tasks(&format!("Bearer {group_token}")).status,
            if index == 2 { 200 } else { 401 },
            "{change_sql}"
        );
    }

    let token = create_bearer_header(&test_db.connect(&group));
    test_db.query(&format!("select revoke_access('{group}'); select grant_access('{group}')"));
    get_tasks(&token).assert_status(401, "revoked");
}
