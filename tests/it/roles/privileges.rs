//! Compares the privileges on the whole schema with allowlists, so that no change widens access unnoticed.
//!
//! Before adding to a list, check that the object confines itself to the caller's tenants, and show that in a test.

use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, run_process};
use crate::support::tenants::Role;

const WRITABLE_RELATIONS: &str = "job textresource";
const READABLE_RELATIONS: &str = "
    audit job_metrics job_status module node run run_event run_log status text_version token
    dataset dataset_metrics secured_var subscription topology observer callable_job waiting _overdue_job
    _callable _history _module_job _visible_output _visible_params";
/// Readable except for the column `fence`.
const PARTLY_READABLE_RELATIONS: &str = "_queue";
const SEQUENCES: &str = "_lane_id";
/// `security invoker` routines, which run with the caller's privileges.
const INVOKER_ROUTINES: &str = "
    can_access can_change data output params progress recent_runs schedule schedule search source unschedule unschedule wait
    observe observe unobserve _is_overdue _track_statement_trigger _sync_triggers _list_partition_tree _list_required_triggers
    _describe_cycle _get_graph_problem _filter_by_owner _store_query_rows _get_large_params _normalize_names _compute_rank _find_cyclic_jobs _build_name_suggestions
    _acts_for _check_params _suggest_name _compute_edit_distance _has_access _is_admin _is_member _get_last_run _may_change _may_see _me _raise_run_not_found
    _resolve_owner _list_member_roles _get_concurrency_limit _raise_superseded _get_token_problem _list_run_tree _list_visible_runs _get_wait_reason
    _convert_row _deduplicate_names _is_connection_shortage _describe_row_lock";
/// `security definer` routines, which run with the daemon's privileges.
const DEFINER_ROUTINES: &str = "
    cancel cleanup create_token find_job restart revoke_token run_as_new submit submit_many submit_text update_run
    renew run_scope subscribe undeploy unsubscribe upstream
    _add_observer _capture_change _remove_observer _propagate_syntax_errors
    _describe_dependency_status _append_chunk _check_size _list_data_chunks _default_owner _deploy _get_copy_pause_reason
    _has_stale_secured_vars _is_reused_role_name _append_dataset_chunk _set_commit_marker _save_checkpoint _list_source_chunks";
/// A trigger function, which cannot be called, nor named without access to the schema.
const PUBLIC_PRIVILEGES: &[(&str, &str)] = &[("definer ", "_capture_change")];
/// Views that are no security barrier, as they read only through row-level security or hold no tenant's data.
const NON_BARRIER_VIEWS: &str = "dataset_metrics job_metrics node run status";
/// Routines that tenants may call and that resolve names on the caller's search_path. `wait` commits,
/// `_store_query_rows` executes a job's text and `_convert_row` its casts, so they qualify their names instead. The
/// others are called only by routines that have set search_path, or use no name.
const ROUTINES_WITHOUT_SEARCH_PATH: &str =
    "wait _store_query_rows _convert_row _check_params _resolve_owner _raise_superseded";

/// Returns each privilege that `role` holds on an object in the schema, whether direct or inherited.
fn list_privileges(test_db: &TestDatabase, role: &str) -> Vec<String> {
    let rows = test_db.superuser.query(&format!(
        "with relation as (select oid, relname, relkind from pg_class where relnamespace = 'pgjobd'::regnamespace)
         select p || ' schema' from unnest('{{usage,create}}'::text[]) p where has_schema_privilege('{role}', 'pgjobd', p)
         union all
         select p || case when has_table_privilege('{role}', oid, p) then ' ' else ' part of ' end || relname
         from relation, unnest('{{select,insert,update,references,delete,truncate,trigger}}'::text[]) p
         where relkind in ('r', 'p', 'v', 'm', 'f') and case when p in ('delete', 'truncate', 'trigger')
             then has_table_privilege('{role}', oid, p) else has_any_column_privilege('{role}', oid, p) end
         union all
         select p || ' ' || relname from relation, unnest('{{usage,select,update}}'::text[]) p
         where case when relkind = 'S' then has_sequence_privilege('{role}', oid, p) end
         union all
         select case when prosecdef then 'definer ' else 'execute ' end || proname from pg_proc
         where pronamespace = 'pgjobd'::regnamespace and has_function_privilege('{role}', oid, 'execute')"
    ));
    rows.lines().map(str::to_owned).collect()
}

#[track_caller]
fn assert_matches_allowlist(mut actual: Vec<String>, allowlist: &[(&str, &str)]) {
    let mut missing_entries = Vec::new();
    for (prefix, names) in allowlist {
        for entry in names.split_whitespace().map(|name| format!("{prefix}{name}")) {
            match actual.iter().position(|other| *other == entry) {
                Some(index) => drop(actual.remove(index)),
                None => missing_entries.push(entry),
            }
        }
    }
    assert!(
        actual.is_empty() && missing_entries.is_empty(),
        "not on the list: {actual:?}; only on the list: {missing_entries:?}"
    );
}

#[track_caller]
fn assert_has_tenant_privileges(test_db: &TestDatabase, role: &Role) {
    let allowlist = [
        ("usage ", "schema"),
        ("select ", WRITABLE_RELATIONS),
        ("insert ", WRITABLE_RELATIONS),
        ("update ", WRITABLE_RELATIONS),
        ("delete ", WRITABLE_RELATIONS),
        ("select ", READABLE_RELATIONS),
        ("select part of ", PARTLY_READABLE_RELATIONS),
        ("usage ", SEQUENCES),
        ("execute ", INVOKER_ROUTINES),
        ("definer ", DEFINER_ROUTINES),
    ];
    assert_matches_allowlist(list_privileges(test_db, &role.to_string()), &allowlist);
}

#[test]
fn tenant_has_only_listed_privileges_and_other_roles_have_none() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    let reader = Role::new(&test_db, "reader");
    for kind in ["schemas", "tables", "sequences", "functions"] {
        test_db.query(&format!("alter default privileges grant all on {kind} to {reader}"));
    }
    test_db.query("alter default privileges grant select on tables to public");
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    let shop = Role::create_tenant(&test_db, "shop");
    assert_has_tenant_privileges(&test_db, &shop);
    assert_matches_allowlist(list_privileges(&test_db, "public"), PUBLIC_PRIVILEGES);
    assert_matches_allowlist(list_privileges(&test_db, &reader.to_string()), PUBLIC_PRIVILEGES);

    // An upgrade defines every function and view again.
    test_db.query(&format!("grant usage on schema pgjobd to {reader}; update _schema set digest = ''"));
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    assert_has_tenant_privileges(&test_db, &shop);
    assert_matches_allowlist(list_privileges(&test_db, "public"), PUBLIC_PRIVILEGES);
    assert_matches_allowlist(list_privileges(&test_db, &reader.to_string()), PUBLIC_PRIVILEGES);

    test_db.query(&format!("select revoke_access('{shop}')"));
    assert_matches_allowlist(list_privileges(&test_db, &shop.to_string()), PUBLIC_PRIVILEGES);
}

#[test]
fn grant_access_fails_if_daemon_role_does_not_own_schema() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    test_db.superuser.query(&format!("create schema pgjobd; grant usage, create on schema pgjobd to {}", test_db.name));
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    test_db.assert_query_fails(
        &format!("select grant_access('{}')", test_db.create_role("shop")),
        "alter schema pgjobd owner to",
    );
}

#[test]
fn objects_accessible_to_tenants_have_fixed_search_path_or_row_security() {
    let test_db = TestDatabase::new();
    let shop = Role::create_tenant(&test_db, "shop");
    let query_names = |sql: String| test_db.query(&sql).lines().map(str::to_owned).collect();
    let routines_sql = "select proname from pg_proc where pronamespace = 'pgjobd'::regnamespace
                    and not coalesce(proconfig, '{}') @> array['search_path=pgjobd, pg_temp']";
    assert_matches_allowlist(query_names(format!("{routines_sql} and prosecdef")), &[]);
    let is_trigger_sql = "oid in (select tgfoid from pg_trigger)";
    let is_reachable_sql =
        format!("prosqlbody is null and (has_function_privilege('{shop}', oid, 'execute') or {is_trigger_sql})");
    assert_matches_allowlist(
        query_names(format!("{routines_sql} and {is_reachable_sql}")),
        &[("", ROUTINES_WITHOUT_SEARCH_PATH)],
    );

    let relations_sql = format!(
        "select relname from pg_class where relnamespace = 'pgjobd'::regnamespace
         and has_any_column_privilege('{shop}', oid, 'select')"
    );
    assert_matches_allowlist(query_names(format!("{relations_sql} and relkind <> 'v' and not relrowsecurity")), &[]);
    let is_barrier_sql = "coalesce(reloptions, '{}') && '{security_barrier=true}'";
    assert_matches_allowlist(
        query_names(format!("{relations_sql} and relkind = 'v' and not {is_barrier_sql}")),
        &[("", NON_BARRIER_VIEWS)],
    );
}
