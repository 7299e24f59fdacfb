//! Repairs that are written from a ready-made entry, and the cases in which the file is read first.

use serde_json::json;

use crate::harness::{Agent, Container, Hook, MI, Resources, until, usual};

super::scenarios! {
    the_write_comes_first_and_is_reported_as_any_repair needs V2,
    bytes_that_the_kernel_changes_are_read_first needs V2,
    the_guard_is_asked_before_an_entry_is_written needs V2,
    no_entry_outlives_a_window_a_pause_the_mode_or_its_claim needs V2,
}

const POLICY: &str = "container: {memory: {high: 32Mi}, unified: {pids.max: 512}}";

fn start() -> Agent {
    let agent = Agent::prepare("--log-level info,cgwarden::engine::repair=trace");
    agent.write_policy("p", POLICY);
    agent.launch(None);
    agent
}

fn entries_written(agent: &Agent) -> usize {
    agent.log().matches("wrote a repair entry").count()
}

/// Overwrites the quota until an entry repairs that. A write in the middle of a reconcile is read first.
fn expect_entry_to_be_used(agent: &Agent, app: &Container<'_>) {
    let (before, quota) = (entries_written(agent), app.read("cpu.max"));
    until("a repair from an entry", || {
        let drifts = agent.events("drift").len();
        app.overwrite("cpu.max", "7000 100000");
        app.expect("cpu.max", &quota);
        agent.expect_events("drift", drifts + 1);
        entries_written(agent) > before
    });
}

fn the_write_comes_first_and_is_reported_as_any_repair() {
    let agent = start();
    let (_pod, app) = agent.usual_pod_and_app("web");
    expect_entry_to_be_used(&agent, &app);
    let (entries, drifts) = (entries_written(&agent), agent.events("drift").len());
    let writes = [
        ("cpu.weight", "100", "20"),
        ("memory.max", "max", "67108864"),
        ("memory.high", "max", "33554432"),
        ("memory.swap.max", "max", "0"),
        ("pids.max", "7", "512"),
    ];
    let pids = agent.while_frozen(|| writes.map(|(file, foreign, _)| app.overwrite(file, foreign)));
    let events = agent.expect_events("drift", drifts + writes.len());
    for (((file, foreign, wanted), pid), event) in
        writes.into_iter().zip(pids).zip(&events[drifts..])
    {
        assert_eq!(app.read(file), wanted);
        assert_eq!(
            json!([
                event["file"],
                event["found"],
                event["wanted"],
                event["action"],
                event["writer"]["pid"]
            ]),
            json!([file, foreign, wanted, "repaired", pid])
        );
    }
    until("each entry's log line", || entries_written(&agent) == entries + writes.len());
}

fn bytes_that_the_kernel_changes_are_read_first() {
    let agent = start();
    let (_pod, app) = agent.usual_pod_and_app("web");
    // The first three mean the value that is in force.
    app.overwrite("pids.max", "01000");
    app.overwrite("memory.max", 64 * MI + 1);
    app.overwrite("memory.high", "32M");
    app.overwrite("cpu.weight.nice", 19);
    let event = agent.expect_events("drift", 1).remove(0);
    assert_eq!([&event["file"], &event["found"]], ["cpu.weight", "1"]);
    app.assert_drift_count(1);
    assert_eq!(entries_written(&agent), 0);
}

fn the_guard_is_asked_before_an_entry_is_written() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", usual());
    agent.while_frozen(|| {
        app.overwrite("memory.max", "max");
        app.order("take 80").unwrap();
    });
    assert_eq!(agent.expect_events("drift", 1)[0]["action"], "deferred");
    assert_eq!([app.order("free").unwrap(), app.order("ping").unwrap()], ["ok", "ok"]);
    app.expect("memory.max", 64 * MI);
    assert_eq!(app.stat("memory.events", "oom_kill"), 0);
}

fn no_entry_outlives_a_window_a_pause_the_mode_or_its_claim() {
    let agent = start();
    let mut app = agent.pod("web").run("app", usual());
    for pause in ["pause shop/web", "pause"] {
        expect_entry_to_be_used(&agent, &app);
        agent.done(pause);
        let drifts = agent.events("drift").len();
        app.overwrite("pids.max", 7);
        assert_eq!(agent.expect_events("drift", drifts + 1)[drifts]["action"], "reported");
        assert_eq!(app.read("pids.max"), "7");
        agent.done("resume");
        app.expect("pids.max", 512);
    }

    expect_entry_to_be_used(&agent, &app);
    agent.set_policy("p", None);
    app.expect("pids.max", "max");
    app.overwrite("pids.max", 7);
    expect_entry_to_be_used(&agent, &app);
    assert_eq!(app.read("pids.max"), "7");

    // Only the window says that this write is the runtime's, because its hook has no values.
    let (entries, drifts) = (entries_written(&agent), agent.events("drift").len());
    app.update_blindly(&Resources { cpu_quota: 80_000, ..usual() });
    agent.expect_event("change", "80000");
    app.hook(Hook::PostStop);
    assert_eq!(app.read("cpu.max"), "80000");
    assert_eq!((entries_written(&agent), agent.events("drift").len()), (entries, drifts));
}
