//! The topology page, which draws the job graph.

use super::{run_job, start_logged_in_browser};

const NODE_STATES_JS: &str = "[...document.querySelectorAll('.node')]
    .map((node) => `${node.querySelector('.name').textContent} ${node.dataset.state}`).sort().join(', ')";

#[test]
fn graph_shows_health_around_job_and_around_update() {
    let (test_db, daemon, browser) = start_logged_in_browser();
    browser.click_label("Topology");
    browser.wait_for_text(".empty", "No pipelines yet");
    for name in ["extract", "mail", "loop", "sales", "alone"] {
        test_db.create_job(name, "sql", "select 1 as n");
    }
    test_db.create_job("report", "sql", "select 1 / 0");
    test_db.create_job("share", "sql", "select 1 / (pgjobd.params() ->> 'by')::int as n");
    test_db.query(
        "update job set after = '{extract}' where name = 'report';
         update job set after = '{report}' where name = 'mail';
         update job set after = '{loop, typo}' where name = 'loop';
         update job set dataset = true where name = 'sales';
         update job set dataset = true, sources = '{sales}', vars = '{by}' where name = 'share';
         select subscribe('share', jsonb_build_object('by', n)) from generate_series(0, 1) n",
    );
    run_job(&test_db, "'extract'");
    let expected_states = "2 subscriptions subscribed, extract succeeded, loop problem, mail no runs, report failed, \
               sales succeeded, share failed, typo unknown";
    browser.wait_for_value(NODE_STATES_JS, expected_states);

    browser.click(".node[href$=report]");
    browser.click(".buttons a[href^='/topology']");
    browser.wait_for_value(NODE_STATES_JS, "extract succeeded, mail no runs, report failed");
    browser.wait_for_texts(".node.focus .name", &["report"]);
    browser.wait_for_value("document.querySelectorAll('.edge[data-kind=after]').length", 2);

    test_db.wait_for_rows("select count(*) from run where job = 'share' and state = 'succeeded'", "1");
    let update_run = test_db.query("select id from run where job = 'share' and state = 'succeeded'");
    browser.open(&daemon.build_url(&format!("/topology?run={update_run}")));
    browser.wait_for_value(NODE_STATES_JS, "2 subscriptions subscribed, sales succeeded, share succeeded");

    test_db.query(
        "insert into job (name, type, after) select 'fan' || n, 'sql', '{alone}' from generate_series(1, 200) n",
    );
    browser.open(&daemon.build_url("/topology?job=alone"));
    browser.wait_for_text(".more", "a part of the graph");
    assert_eq!(browser.get_texts(".node").len(), 60);
    browser.assert_no_errors();
}
