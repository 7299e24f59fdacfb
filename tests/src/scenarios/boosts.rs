//! The start-up boost. The node's scenarios test its end at Ready, which needs the Kubernetes API.

use std::fmt::Display;

use crate::harness::{
    Agent, Container, Hook, NriSocket, Resources, Runtime, StateDisk, files, usual,
};

super::scenarios! {
    a_boost_is_in_force_before_the_first_instruction_and_ends_at_its_timeout,
    a_boost_ends_at_a_resize_a_clean_stop_a_restore_and_with_its_policy,
    a_boost_stays_through_a_crash_and_the_next_agent_ends_it,
    a_crash_loop_is_not_boosted_for_ever,
    a_boost_whose_deadline_cannot_be_stored_is_not_written,
    transition_rules_do_not_gate_a_boost_and_audit_mode_only_shows_it,
}

const LONG: &str = "boost: {cpu: 400%, timeout: 15m}";

#[track_caller]
fn expect_quota(app: &Container<'_>, quota: impl Display + Copy) {
    app.expect(files().quota, quota);
    app.parent().expect(files().quota, quota);
}

fn a_boost_is_in_force_before_the_first_instruction_and_ends_at_its_timeout() {
    let agent = Agent::with_policy("boost: {cpu: max, timeout: 15m}");
    let mut nri = NriSocket::open(&agent).connect("0.12.0", &[]);
    let pod = agent.limited_pod("web", &usual());
    let mut app = pod.container("app", usual(), Runtime::default());
    assert_eq!(nri.create(&mut app).unwrap().linux.and_then(|linux| linux.resources), None);
    nri.make(&app);
    assert_eq!([app.read(files().quota), pod.cgroup.read(files().quota)], ["max"; 2]);
    app.spawn();
    nri.tell("PostStartContainer", &app);
    app.order("work 300").unwrap();
    assert_eq!(
        [&app.cgroup, &pod.cgroup].map(|cgroup| cgroup.stat("cpu.stat", "nr_throttled")),
        [0; 2]
    );
    let claim = &agent.expect_state(&app.id, files().quota, "enforced").claims[0];
    assert_eq!((&*claim.manager, claim.reason()), ("boost", "policy/p boosts the start"));
    assert!(claim.expires.is_some());

    // An update that is no resize, as of the static CPU manager, neither ends the boost nor gets it in its reply.
    let edits =
        nri.update(&mut app, &Resources { cpuset_cpus: "0-1".into(), ..Resources::default() });
    assert_eq!(edits.cpu, None);
    expect_quota(&app, "max");

    agent.set_policy("p", Some("boost: {cpu: max, timeout: 5s}"));
    expect_quota(&app, 50_000);
    agent.expect_event("change", "the boost timed out");
    assert_eq!(agent.events("unenforced"), [] as [serde_json::Value; 0]);
    app.assert_drift_count(0);
}

fn a_boost_ends_at_a_resize_a_clean_stop_a_restore_and_with_its_policy() {
    let agent = Agent::with_policy(LONG);
    let boosted = |name| {
        let (pod, app) = agent.usual_pod_and_app(name);
        expect_quota(&app, 200_000);
        (pod, app)
    };
    let (pod, mut app) = boosted("resized");
    let smaller = Resources { cpu_quota: 30_000, ..usual() };
    app.update(&smaller);
    app.expect(files().quota, 30_000);
    pod.try_resize(&smaller).unwrap();
    expect_quota(&app, 30_000);

    let (pod, app) = boosted("stopped");
    agent.terminate();
    assert_eq!([app.read(files().quota), pod.cgroup.read(files().quota)], ["50000"; 2]);
    agent.launch(None);
    assert_eq!(agent.expect_state(&app.id, files().quota, "enforced").managers, ["runtime"]);

    let (pod, app) = boosted("restored");
    agent.done("restore");
    assert_eq!([app.read(files().quota), pod.cgroup.read(files().quota)], ["50000"; 2]);
    agent.done("resume");
    assert_eq!(agent.expect_state(&app.id, files().quota, "enforced").managers, ["runtime"]);

    let (_pod, app) = boosted("deselected");
    agent.set_policy("p", None);
    expect_quota(&app, 50_000);
    app.assert_drift_count(0);
}

fn a_boost_stays_through_a_crash_and_the_next_agent_ends_it() {
    let agent = Agent::with_policy(LONG);
    let (_pod, app) = agent.usual_pod_and_app("web");
    expect_quota(&app, 200_000);
    let expires = |agent: &Agent| {
        agent.expect_state(&app.id, files().quota, "enforced").claims[0].expires.is_some()
    };
    agent.kill();
    agent.launch(None);
    assert!(expires(&agent));
    expect_quota(&app, 200_000);

    agent.kill();
    agent.write_policy("p", "boost: {cpu: 400%, timeout: 1ms}");
    agent.launch(None);
    expect_quota(&app, 50_000);
    app.assert_drift_count(0);
}

fn a_crash_loop_is_not_boosted_for_ever() {
    let agent = Agent::with_policy(LONG);
    let pod = agent.limited_pod("web", &usual());
    for quota in [200_000, 200_000, 200_000, 50_000] {
        let mut app = pod.run("app", usual());
        expect_quota(&app, quota);
        app.exit();
        app.hook(Hook::PostStop);
        pod.cgroup.expect(files().quota, 50_000);
    }
    agent.expect_event("warning", "restarts too often");
}

fn a_boost_whose_deadline_cannot_be_stored_is_not_written() {
    let agent = Agent::prepare("");
    let disk = StateDisk::mount(&agent);
    agent.write_policy("p", LONG);
    agent.launch(None);
    disk.fill();
    let (_pod, app) = agent.usual_pod_and_app("web");
    agent.expect_event("warning", "deadline could not be stored");
    expect_quota(&app, 50_000);
    assert!(!agent.events("change").iter().any(|change| change["manager"] == "boost"));
    agent.kill();
}

fn transition_rules_do_not_gate_a_boost_and_audit_mode_only_shows_it() {
    let agent = Agent::start("");
    let pod = agent.limited_pod("web", &usual());
    let mut old = pod.run("app", usual());
    agent.set_policy(
        "p",
        Some(&format!("{LONG}, transitionRules: [absent], pod: {{unified: {{pids.max: 99}}}}")),
    );
    agent.expect_state("shop/web", "pids.max", "gated");
    assert_eq!(old.read(files().quota), "50000");
    let log = pod.run("log", usual());
    expect_quota(&log, 200_000);
    old.exit();

    agent.set_policy("p", Some(&format!("{LONG}, mode: Audit")));
    let (_pod, app) = agent.usual_pod_and_app("audited");
    assert_eq!(
        agent.expect_state(&app.id, files().quota, "audit").wanted().split(' ').next(),
        Some("200000")
    );
    expect_quota(&app, 50_000);
}
