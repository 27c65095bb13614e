//! `pgjobd deploy`: installing modules directly in the database.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::{run_pgjobd, run_pgjobd_as};
use crate::support::database::TestDatabase;
use crate::support::tenants::MultiTenantFixture;

/// Adds a module whose jobs are `(number, owner)`, and returns its path. Job 1 is named `j1`.
fn write_file(directory: &TempDir, module: &str, jobs: &[(u32, Option<&str>)]) -> String {
    let mut bundle = json!({ "jobs": {}, "textresources": {} });
    for (number, owner) in jobs {
        let name = format!("j{number}");
        bundle["jobs"][format!("00000000-0000-4000-8000-{number:012}")] =
            json!({ "name": name, "type": "sql", "module": module, "owner": owner });
        bundle["textresources"][format!("10000000-0000-4000-8000-{number:012}")] = json!({ "name": name, "type": "sql", "module": module, "owner": owner, "method": "url", "value": "who.sql" });
    }
    fs::write(directory.path().join("who.sql"), "select current_user::text as who").unwrap();
    let path = directory.path().join(format!("{}.json", module.split('-').next().unwrap()));
    fs::write(&path, bundle.to_string()).unwrap();
    path.display().to_string()
}

#[test]
fn deployed_module_is_updatable_and_survives_directory_sync() {
    let (test_db, deploy_directory, modules_directory) =
        (TestDatabase::new(), TempDir::new().unwrap(), TempDir::new().unwrap());
    write_file(&modules_directory, "disk-1.0", &[(9, None)]);
    let daemon = test_db.start_daemon(&["--modules", modules_directory.path().to_str().unwrap()]);
    let path = write_file(&deploy_directory, "shop-1.0", &[(1, None), (2, None)]);
    run_pgjobd(&test_db, &format!("deploy {path}")).assert_exit(0, "shop 1.0: deployed, 2 jobs, 2 text resources");
    run_pgjobd(&test_db, &format!("deploy {path}")).assert_exit(0, "unchanged");
    test_db.query("update job set retries = 5 where name = 'j1'");
    run_pgjobd(&test_db, &format!("deploy {path}")).assert_exit(0, "deployed");
    daemon.reload();
    run_pgjobd(&test_db, "submit j1 --wait").assert_exit(0, &test_db.name);

    test_db.query("update job set enabled = false where name = 'j2'");
    run_pgjobd(&test_db, &format!("deploy {}", write_file(&deploy_directory, "shop-1.1", &[(2, None), (3, None)])))
        .assert_exit(0, "shop 1.1: deployed");
    daemon.reload();
    assert_eq!(test_db.query("select name, enabled from job order by 1"), "j2|f\nj3|t\nj9|t");
    assert_eq!(
        test_db.query("select version, source from module where name = 'shop'"),
        format!("1.1|deployed by {}", test_db.name)
    );

    let other_directory = TempDir::new().unwrap();
    run_pgjobd(&test_db, &format!("deploy {}", write_file(&other_directory, "disk-2.0", &[(8, None)])))
        .assert_exit(1, "comes from disk.json");
    run_pgjobd(&test_db, "undeploy disk").assert_exit(1, "comes from disk.json");
    run_pgjobd(&test_db, &format!("deploy {}", write_file(&other_directory, "copy-1.0", &[(9, None)])))
        .assert_exit(1, r#"belongs to module "disk""#);
    run_pgjobd(&test_db, "undeploy shpo").assert_exit(3, r#"did you mean "shop""#);
    run_pgjobd(&test_db, "undeploy shop").assert_exit(0, "removed");
    assert_eq!(test_db.query("select name from job union all select name from textresource"), "j9\nj9");
    assert_eq!(
        test_db.query("select string_agg(action, ' ' order by id) from audit where kind = 'module'"),
        "deploy deploy deploy undeploy"
    );
}

#[test]
fn directory_deploy_is_atomic() {
    let (test_db, directory) = (TestDatabase::new(), TempDir::new().unwrap());
    let line = format!("deploy {}", directory.path().display());
    write_file(&directory, "a-1.0", &[(1, None)]);
    fs::write(directory.path().join("b.json"), "{\"jobs\": [").unwrap();
    run_pgjobd(&test_db, &line).assert_exit(1, "b.json:1:");
    write_file(&directory, "b-1.0", &[(2, None)]);
    test_db.create_job("j2", "sql", "select 'by hand'");
    run_pgjobd(&test_db, &line).assert_exit(1, "already has a job named \"j2\", which no module installed");
    assert_eq!(test_db.query("select name from job union all select name from module"), "j2");
}

#[test]
fn tenant_deploys_only_its_own_rows_under_its_own_names() {
    let (MultiTenantFixture { test_db, shop, bank, unprivileged_role, .. }, directory) =
        (MultiTenantFixture::new(), TempDir::new().unwrap());
    let _daemon = test_db.start_daemon(&[]);
    let [shop_name, bank_name] = [shop.to_string(), bank.to_string()];
    let line = format!("deploy {}", write_file(&directory, "app-1.0", &[(1, None)]));
    run_pgjobd(&test_db, &line).assert_exit(0, "app 1.0: deployed");
    run_pgjobd_as(&test_db, &shop_name, &line).assert_exit(0, &format!("{shop}/app 1.0: deployed"));
    run_pgjobd_as(&test_db, &bank_name, &line).assert_exit(0, &format!("{bank}/app 1.0: deployed"));
    run_pgjobd_as(&test_db, &unprivileged_role.to_string(), &line).assert_exit(5, "permission denied");
    run_pgjobd_as(&test_db, &shop_name, "submit j1 --wait").assert_exit(0, &shop_name);
    assert_eq!(shop.query("select name from module"), format!("{shop}/app"));

    for owner in [&bank_name, &test_db.name] {
        let path = write_file(&directory, "app-2.0", &[(1, None), (2, Some(owner))]);
        run_pgjobd_as(&test_db, &shop_name, &format!("deploy {path}")).assert_exit(5, "is not a member of");
    }
    run_pgjobd_as(&test_db, &shop_name, &format!("undeploy {bank}/app")).assert_exit(3, "there is no module");
    shop.query("select undeploy('app')");
    run_pgjobd_as(&test_db, &shop_name, "undeploy app").assert_exit(3, "there is no module");
    run_pgjobd(&test_db, &format!("undeploy {bank}/app")).assert_exit(0, "removed");
    assert_eq!(test_db.query("select owner, module from job"), format!("{}|app-1.0", test_db.name));
}

#[test]
fn manually_disabled_state_is_restored_once_after_removal_until_it_expires() {
    let (test_db, directory) = (TestDatabase::new(), TempDir::new().unwrap());
    let deploy = |jobs: &[(u32, Option<&str>)]| {
        run_pgjobd(&test_db, &format!("deploy {}", write_file(&directory, "shop-1.0", jobs)))
            .assert_exit(0, "deployed");
        test_db.query("select string_agg(name, ' ' order by name) from job where not enabled")
    };
    let all_jobs = [1, 2, 3].map(|number| (number, None));
    deploy(&all_jobs);
    test_db.query("update job set enabled = false where name <> 'j1'");
    assert_eq!(deploy(&all_jobs[..1]), "");
    assert_eq!(deploy(&all_jobs), "j2 j3");

    test_db.query("update job set enabled = true where name = 'j2'; select undeploy('shop')");
    assert_eq!(deploy(&all_jobs), "j3");
    test_db.query("select undeploy('shop'); update _disabled_job set expires = expires - interval '31 days'");
    assert_eq!(deploy(&all_jobs), "");

    // A job that its module disabled is enabled again by a later deploy of the module.
    let path = write_file(&directory, "shop-1.0", &all_jobs);
    fs::write(&path, fs::read_to_string(&path).unwrap().replacen(r#""name""#, r#""enabled":false,"name""#, 1)).unwrap();
    run_pgjobd(&test_db, &format!("deploy {path}")).assert_exit(0, "deployed");
    assert_eq!(test_db.query("select name from job where not enabled"), "j1");
    test_db.query("select undeploy('shop')");
    assert_eq!(deploy(&all_jobs), "");
}

#[test]
fn unschedule_refuses_a_modules_job_but_not_an_imported_one() {
    let (MultiTenantFixture { test_db, shop, bank, .. }, directory) =
        (MultiTenantFixture::new(), TempDir::new().unwrap());
    let owner = shop.to_string();
    for (module, number) in [("parts-1.0", 1), ("pg_cron", 2)] {
        run_pgjobd(&test_db, &format!("deploy {}", write_file(&directory, module, &[(number, Some(&owner))])))
            .assert_exit(0, "deployed");
    }
    shop.assert_query_fails("select unschedule('j1')", r#"job "j1" belongs to module "parts""#);
    test_db.assert_query_fails(&format!("select unschedule('{shop}/j1')"), "Disable the job");
    assert_eq!(bank.query("select * from _module_job"), "");
    shop.query("select schedule('mine', null, 'select'); update job set module = 'parts-1.0' where name = 'mine'");
    shop.query("select unschedule('j2'), unschedule('mine')");
    assert_eq!(test_db.query("select name from job union all select name from textresource"), "j1\nj1");
}
