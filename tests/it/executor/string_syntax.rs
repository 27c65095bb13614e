//! Texts are split by the session's `standard_conforming_strings`.

use serde_json::json;

use super::{assert_rows_everywhere, get_result};
use crate::support::database::TestDatabase;

const ESCAPED_QUERY: &str = r"select 'it\'s; commit; ok' as a";

#[test]
fn text_is_split_by_the_roles_setting() {
    let test_db = TestDatabase::new();
    test_db.query(&format!("alter role {} set standard_conforming_strings = off", test_db.name));
    let _daemon = test_db.start_daemon(&[]);
    assert_rows_everywhere(&test_db, &format!("select 1; {ESCAPED_QUERY}"), &json!([{"a": "it's; commit; ok"}]));
    assert_eq!(test_db.query("select bool_and(exactly_once) from run where row_count = 1"), "t");
}

#[test]
fn text_is_split_by_its_own_set_statements() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = format!(
        r"select '\'; set standard_conforming_strings to 'off'; {ESCAPED_QUERY};
          reset standard_conforming_strings; select '\' as a, ';' as b"
    );
    assert_rows_everywhere(&test_db, &text, &json!([{"a": "\\", "b": ";"}]));
}

#[test]
fn sql_job_is_split_by_a_setting_that_a_function_changes() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let set_config_sql = "select set_config('standard_conforming_strings', 'off', false)";
    for (statement, exactly_once) in [(r"select 'a\';b'", "t"), (r"select 'a\''; commit", "f")] {
        let text = format!(r"{set_config_sql}; {statement}; select 'it\'s; ok' as a");
        assert_eq!(get_result(&test_db, "sql", &text), json!([{"a": "it's; ok"}]));
        assert_eq!(test_db.query("select exactly_once from run order by id desc limit 1"), exactly_once);
    }
}
