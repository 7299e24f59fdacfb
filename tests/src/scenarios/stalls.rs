//! The way out of a stall at `memory.high`.

use serde_json::Value;

use crate::harness::{Agent, Container, MI, Resources, until, usual, with_memory};

super::scenarios! {
    a_leak_is_reported_once_and_killed_as_without_a_policy needs V2,
    a_lifted_value_comes_back_when_the_usage_has_fallen needs V2,
    the_value_stays_for_report_an_operator_an_immutable_file_and_no_limit needs V2,
    a_reader_of_files_is_no_stall needs V2,
}

const HIGH: &str = "container: {memory: {high: 32Mi}}";

fn start<'a>(agent: &'a Agent, name: &str) -> Container<'a> {
    agent.limited_pod(name, &usual()).run("app", usual())
}

fn a_leak_is_reported_once_and_killed_as_without_a_policy() {
    let agent = Agent::with_policy(HIGH);
    let mut app = start(&agent, "web");
    agent.expect_metric("stalls_total pod=\"web\" container=\"app\"", 0);
    assert_eq!(app.order("hog 200").unwrap(), "ok");

    agent.expect_events("oom", 1);
    let stall = &agent.expect_events("stall", 1)[0];
    assert_eq!(
        [&stall["action"], &stall["manager"], &stall["container"]],
        ["lifted", "policy/p", "app"]
    );
    assert!(stall["high"] == 32 * MI && stall["usage"].as_i64() > Some(32 * MI), "{stall}");
    assert!(stall["pressure"].as_u64() >= Some(50), "{stall}");
    agent.expect_metric("stalls_total pod=\"web\"", 1);
    assert!(
        agent
            .done("events --type stall")
            .contains("above its memory.high of 32Mi; the value is lifted")
    );
    app.expect("memory.high", 32 * MI);
    app.assert_drift_count(0);
}

fn a_lifted_value_comes_back_when_the_usage_has_fallen() {
    let agent = Agent::with_policy(&format!("onShrink: Force, {HIGH}"));
    let mut app = start(&agent, "web");
    assert_eq!(app.order("take 56").unwrap(), "ok");
    let is_lifted = |app: &Container<'_>| {
        let reason = agent.expect_state(&app.id, "memory.high", "deferred").reason.unwrap();
        assert!(reason.contains("lifted after a stall") || reason.contains("in use"), "{reason}");
        assert_eq!(app.read("memory.high"), "max");
    };
    is_lifted(&app);
    assert_eq!(agent.expect_event("unenforced", "lifted")["wanted"], (32 * MI).to_string());
    // Neither a restart nor the reply to an update brings the stall back.
    agent.kill();
    agent.launch(None);
    is_lifted(&app);
    app.update(&with_memory(80));
    is_lifted(&app);

    app.order("free").unwrap();
    agent.expect_state(&app.id, "memory.high", "enforced");
    assert_eq!(app.read("memory.high"), (32 * MI).to_string());
    agent.expect_events("stall", 1);
    app.wait_for_window();
    app.assert_drift_count(0);
}

fn the_value_stays_for_report_an_operator_an_immutable_file_and_no_limit() {
    let agent = Agent::start("");
    for (name, more) in
        [("report", "onStall: Report,"), ("fixed", "immutable: [memory.high],"), ("unbounded", "")]
    {
        agent.set_policy(
            name,
            Some(&format!("selector: {{matchLabels: {{app: {name}}}}}, {more} {HIGH}")),
        );
    }
    let unbounded =
        agent.pod("unbounded").run("app", Resources { memory_limit_in_bytes: 0, ..usual() });
    let mut cases = [
        (start(&agent, "report"), "onStall: Report"),
        (start(&agent, "fixed"), "immutable"),
        (start(&agent, "claimed"), "an operator has claimed it"),
        (unbounded, "no memory.max"),
    ];
    agent.done("set shop/claimed/app memory.high=32Mi");
    for (app, _) in &mut cases {
        app.workload.as_mut().unwrap().send("take 56");
    }
    let stalls = agent.expect_events("stall", cases.len());
    for (app, reason) in &cases {
        let stall = stalls.iter().find(|stall| stall["id"] == app.id.as_str()).unwrap();
        assert!(
            stall["action"] == "reported" && stall["reason"].as_str().unwrap().contains(reason),
            "{stall}"
        );
        agent.expect_state(&app.id, "memory.high", "enforced");
        assert_eq!(app.read("memory.high"), (32 * MI).to_string());
    }
}

/// The reader goes on until a leak that began after it has stalled, which takes longer than a stall of its own would.
fn a_reader_of_files_is_no_stall() {
    let agent = Agent::with_policy(&format!("onStall: Report, {HIGH}"));
    let [mut reader, mut leak] = ["reader", "leak"].map(|name| start(&agent, name));
    reader.read_file(64).unwrap();
    leak.workload.as_mut().unwrap().send("take 56");
    until("the leak to stall", || {
        reader.read_file(64).unwrap();
        !agent.events("stall").is_empty()
    });
    reader.read_file(64).unwrap();
    assert!(reader.stat("memory.events", "high") > 100);
    let pods: Vec<Value> = agent.events("stall").iter().map(|stall| stall["pod"].clone()).collect();
    assert_eq!(pods, ["leak"]);
}
