//! OOM kills.

use serde_json::{Value, json};

use crate::harness::{
    Agent, Cgroup, Hook, MI, Resources, Runtime, Workload, files, is_v2, with_memory,
};

super::scenarios! {
    a_killed_child_is_reported_though_its_container_lives,
    a_group_kill_is_one_incident needs V2,
    the_limit_of_a_pod_or_tier_is_told_apart,
    a_kill_is_attributed_after_its_cgroup_is_gone,
    kills_during_downtime_are_recovered,
    a_kill_for_the_whole_node_names_its_container needs Solitude,
    inotify_names_victims_from_the_kernel_log needs Solitude,
    kills_below_a_container_count_for_it_at_any_depth,
    inotify_counts_kills_below_a_container_too needs Solitude,
    a_childs_own_limit_is_named,
    of_two_equal_limits_the_containers_is_named,
    a_kill_within_a_cpusets_memory_nodes_is_told_apart needs Solitude,
}

fn names(event: &Value) -> Vec<&str> {
    let mut names: Vec<_> = event["victims"]
        .as_array()
        .unwrap()
        .iter()
        .map(|victim| victim["comm"].as_str().unwrap())
        .collect();
    names.sort_unstable();
    names
}

/// No limit of its own, and no swap.
fn unlimited() -> Resources {
    Resources { oom_score_adj: 1000, unified: with_memory(1).unified, ..Resources::default() }
}

fn a_killed_child_is_reported_though_its_container_lives() {
    check_child_and_main_process(&Agent::start(""));
}

fn check_child_and_main_process(agent: &Agent) {
    let mut app = agent
        .pod("web")
        .container("app", with_memory(32), Runtime { nests: true, ..Runtime::default() })
        .started();
    let labels = "namespace=\"shop\" pod=\"web\" container=\"app\"";
    assert_eq!(agent.series(&format!("oom_kills_total {labels}")), [0.0]);

    assert_eq!(app.order("hog 64").unwrap(), "ok");
    let event = agent.expect_events("oom", 1).remove(0);
    assert_eq!((names(&event), &event["id"]), (vec!["hog"], &app.id.as_str().into()));
    assert_eq!(
        json!([event["limit"], event["fatal"], event["limits"][files().memory]]),
        json!(["container", false, "33554432"])
    );

    let pid = app.workload.as_ref().unwrap().pid();
    assert_eq!(app.order("take 64"), None);
    let mut event = agent.expect_events("oom", 2).remove(1);
    // The victim's RSS varies. A scenario in `advice.rs` checks it.
    event["victims"][0].as_object_mut().unwrap().remove("rss");
    assert_eq!(
        json!([event["victims"], event["fatal"]]),
        json!([[{"pid": pid, "comm": "workload"}], true])
    );
    app.exit();
    agent.expect_metric("containers", 0);
    assert_eq!(agent.metric(&format!("oom_kills_total {labels}")), 2);
    assert!(
        agent.metric(&format!("last_oom_timestamp_seconds {labels} limit=\"container\""))
            > 1_000_000_000
    );
}

fn a_group_kill_is_one_incident() {
    let agent = Agent::with_policy("container: {memory: {oomGroup: true}}");
    let mut app = agent.pod("web").run("app", with_memory(32));
    let _exec = Workload::spawn(&app, 0);
    assert_eq!(app.order("hog 64"), None);
    let event = agent.expect_events("oom", 1).remove(0);
    assert_eq!(
        (names(&event), &event["fatal"]),
        (vec!["hog", "workload", "workload"], &true.into())
    );

    // The kernel's own count can be one higher, which must not come out as a kill that was missed.
    app.workload = None;
    app.hook(Hook::PostStop);
    app.exit();
    agent.expect_events("collected", 1);
    assert_eq!((agent.events("oom").len(), agent.metric("oom_kills_total")), (1, 3));
}

fn the_limit_of_a_pod_or_tier_is_told_apart() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    let mut app = pod.run("app", unlimited());
    for (count, (cgroup, mebibytes, limit)) in
        (1..).zip([(pod.cgroup.clone(), 32, "pod"), (pod.cgroup.parent(), 24, "ancestor")])
    {
        cgroup.write(files().memory, mebibytes * MI);
        cgroup.write(files().swap, if is_v2() { 0 } else { mebibytes * MI });
        app.order("hog 64").unwrap();
        let event = agent.expect_events("oom", count).pop().unwrap();
        assert_eq!(
            [&event["container"], &event["limit"], &event["pod_limits"][files().memory]],
            ["app", limit, "33554432"]
        );
    }
}

fn a_kill_is_attributed_after_its_cgroup_is_gone() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    // One that the agent was told of before, and one that it only hears of afterwards.
    for (count, (name, early)) in (1..).zip([("known", true), ("late", false)]) {
        let mut app = pod.container(name, with_memory(16), Runtime::default());
        if early {
            app.hook(Hook::PreStart);
        }
        agent.while_frozen(|| {
            app.make();
            app.spawn();
            assert_eq!(app.order("take 32"), None);
            app.exit();
        });
        app.hook(Hook::PostStart);
        let event = agent.expect_events("oom", count).pop().unwrap();
        assert_eq!(
            (names(&event), json!([event["container"], event["limit"], event["fatal"]])),
            (vec!["workload"], json!([name, "container", true]))
        );
    }
}

/// Without pins, only the kernel's counter has these kills.
fn kills_during_downtime_are_recovered() {
    let agent = Agent::start("--pin off");
    let mut app = agent.pod("web").run("app", with_memory(16));
    app.order("hog 32").unwrap();
    agent.expect_events("oom", 1);
    app.assert_drift_count(0);

    agent.terminate();
    app.order("hog 32").unwrap();
    app.order("hog 32").unwrap();
    agent.launch(None);
    let event = agent.expect_events("oom", 2).remove(1);
    assert_eq!(json!([event["count"], event["victims"], event["fatal"]]), json!([2, [], false]));
    assert_eq!(event["limit"], if is_v2() { "container" } else { "unknown" });
    assert_eq!(agent.metric("oom_kills_total"), 2);
}

fn a_kill_for_the_whole_node_names_its_container() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", unlimited());
    let _decoys = Workload::decoys();
    app.order("take 400");
    assert_eq!(app.order("take 500"), None);
    let event = agent.expect_event("oom", "workload");
    assert_eq!([&event["container"], &event["limit"]], ["app", "node"]);
}

fn inotify_names_victims_from_the_kernel_log() {
    let agent = Agent::start("--observer inotify");
    check_child_and_main_process(&agent);
}

fn kills_below_a_container_count_for_it_at_any_depth() {
    check_kills_below_a_container(&Agent::start(""));
}

fn inotify_counts_kills_below_a_container_too() {
    check_kills_below_a_container(&Agent::start("--observer inotify"));
}

fn check_kills_below_a_container(agent: &Agent) {
    let mut app = agent.pod("web").run("app", with_memory(16));
    // On v2 a cgroup that has processes cannot give controllers to its children.
    app.workload = None;
    let cluster =
        format!("kubepods/burstable/pod0badc0de-811c-4da9-aa3c-d1f42ef404c9/{}", "ab".repeat(32));
    for (count, path) in (1..).zip([cluster, ["deep"; 20].join("/")]) {
        let mut process = Workload::spawn(&Cgroup::make(&app.child(&path).0), 0);
        assert_eq!(process.order("take 32"), None);
        let event = agent.expect_events("oom", count).pop().unwrap();
        assert_eq!(json!([event["id"], event["count"]]), json!([app.id, 1]));
    }
    assert_eq!(agent.events("oom")[0]["limit"], "container");
    agent.expect_metric("oom_kills_total container=\"app\"", 2);
}

fn a_childs_own_limit_is_named() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", with_memory(64));
    app.workload = None;
    let child = Cgroup::make(&app.child("jobs/small").0);
    child.write(files().memory, 8 * MI);
    child.write(files().swap, if is_v2() { 0 } else { 8 * MI });
    assert_eq!(Workload::spawn(&child, 0).order("take 16"), None);
    let event = agent.expect_events("oom", 1).remove(0);
    assert_eq!(
        [&event["limit"], &event["child"]["cgroup"], &event["child"]["limits"][files().memory]],
        ["child", "jobs/small", "8388608"]
    );
    let printed = agent.done("events --type oom");
    assert!(printed.contains("8Mi") && !printed.contains("64Mi"), "{printed}");
}

fn of_two_equal_limits_the_containers_is_named() {
    let agent = Agent::start("");
    let pod = agent.limited_pod("web", &with_memory(32));
    pod.cgroup.write(files().swap, if is_v2() { 0 } else { 32 * MI });
    let mut app = pod.run("app", with_memory(32));
    // The pause container's memory makes the pod reach its limit first.
    let mut pause = Workload::spawn(&Cgroup::make(&pod.cgroup.child("pause").0), -998);
    pause.order("take 2").unwrap();
    app.order("hog 64").unwrap();
    assert_eq!(agent.expect_events("oom", 1)[0]["limit"], "container");
}

fn a_kill_within_a_cpusets_memory_nodes_is_told_apart() {
    // With swap on the node, the kernel goes on trying to reclaim from a cgroup that may not swap.
    crate::init::shell("swapoff /dev/nvme0n1");
    // The kernel scales `oom_score_adj` by the size of the small NUMA node, so the test process can
    // outscore the workload by its memory alone.
    std::fs::write("/proc/self/oom_score_adj", "-1000").unwrap();
    for observer in ["ebpf", "inotify"] {
        let agent = Agent::start(&format!("--observer {observer}"));
        let mut app =
            agent.pod("web").run("app", Resources { cpuset_mems: "1".into(), ..unlimited() });
        let _decoys = Workload::decoys();
        assert_eq!(app.order("take 256"), None);
        let event = agent.expect_event("oom", "workload");
        assert_eq!([&event["container"], &event["limit"]], ["app", "numa"], "{observer}");
    }
    std::fs::write("/proc/self/oom_score_adj", "0").unwrap();
    crate::init::shell("swapon /dev/nvme0n1");
}
