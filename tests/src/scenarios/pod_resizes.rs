//! Kubelet's writes to a pod's cgroup, which must pass whatever a policy has set there.

use std::process::{Command, Stdio};

use crate::harness::{Agent, Container, Pod, Resources, files, is_v2, usual};

super::scenarios! {
    a_pods_burst_makes_way_for_a_lower_quota needs Linux5_15,
    an_idle_pod_makes_way_and_keeps_kubelets_weight needs Linux5_15,
    a_pod_that_leaves_idle_gets_kubelets_weight_back needs Linux5_15,
    a_refused_write_from_a_pod_turns_nothing_off needs Linux5_15,
    a_raised_v1_quota_makes_way_for_the_pods needs V1,
    the_pods_quota_shows_a_resize_to_the_last_reply,
}

fn start(agent: &Agent) -> (Pod<'_>, Container<'_>) {
    let pod = agent.limited_pod("web", &usual());
    let app = pod.run("app", usual());
    (pod, app)
}

fn weight(v2: i64, v1: i64) -> i64 {
    if is_v2() { v2 } else { v1 }
}

fn a_pods_burst_makes_way_for_a_lower_quota() {
    let agent = Agent::with_policy("pod: {cpu: {burst: 50ms}}");
    // Kubelet lowers the container's quota before the pod's, and cgroup v1 takes no other order.
    let smaller = Resources { cpu_quota: 20_000, ..usual() };
    let pod = agent.limited_pod("web", &usual());
    let _app = pod.run("app", smaller.clone());
    pod.cgroup.expect(files().burst, 50_000);

    pod.try_resize(&smaller).unwrap_err();
    pod.cgroup.expect(files().burst, 0);
    pod.try_resize(&smaller).unwrap();

    pod.cgroup.expect(files().burst, 20_000);
    let reason = agent.expect_state("shop/web", files().burst, "ineffective").reason.unwrap();
    assert!(reason.contains("clamped to the quota"), "{reason}");
    pod.try_resize(&usual()).unwrap();
    pod.cgroup.expect(files().burst, 50_000);
    agent.assert_no_series("drift_total");
}

fn an_idle_pod_makes_way_and_keeps_kubelets_weight() {
    let agent = Agent::with_policy("pod: {cpu: {idle: true}}");
    let (pod, _app) = start(&agent);
    pod.cgroup.expect("cpu.idle", 1);

    let larger = Resources { cpu_shares: 1000, ..usual() };
    pod.try_resize(&larger).unwrap_err();
    pod.cgroup.expect("cpu.idle", 0);
    pod.cgroup.expect(files().weight, weight(20, 512));
    pod.try_resize(&larger).unwrap();

    pod.cgroup.expect("cpu.idle", 1);
    agent.set_policy("p", None);
    pod.cgroup.expect(files().weight, weight(39, 1000));
    agent.assert_no_series("drift_total");
}

fn a_pod_that_leaves_idle_gets_kubelets_weight_back() {
    let agent = Agent::start("");
    let (pod, _app) = start(&agent);
    let endings: [&dyn Fn(); 3] = [
        &|| agent.set_policy("p", None),
        &|| {
            agent.kill();
            std::fs::remove_file(agent.policy_path("p")).unwrap();
            agent.launch(None);
        },
        &|| drop(agent.done("restore")),
    ];
    for end in endings {
        agent.write_policy("p", "pod: {cpu: {idle: true}}");
        pod.cgroup.expect("cpu.idle", 1);
        end();
        pod.cgroup.expect("cpu.idle", 0);
        pod.cgroup.expect(files().weight, weight(20, 512));
    }
}

fn a_refused_write_from_a_pod_turns_nothing_off() {
    let agent = Agent::with_policy("pod: {cpu: {idle: true}}");
    let (pod, app) = start(&agent);
    pod.cgroup.expect("cpu.idle", 1);
    let script = format!("read go; echo 500 > {}", pod.cgroup.path(files().weight).display());
    let mut shell = Command::new("/bin/sh");
    let mut writer =
        shell.args(["-c", &script]).stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    app.add_process(writer.id());
    assert!(!writer.wait().unwrap().success());
    app.assert_drift_count(0);
    assert_eq!(agent.expect_state("shop/web", "cpu.idle", "enforced").window, None);
}

fn the_pods_quota_shows_a_resize_to_the_last_reply() {
    let agent = Agent::with_policy("container: {cpu: {limit: 200m}}");
    let (pod, mut app) = start(&agent);
    let smaller = Resources { cpu_quota: 20_000, ..usual() };
    app.update(&smaller);
    pod.try_resize(&smaller).unwrap();
    agent.set_policy("p", Some("container: {cpu: {limit: 50%}}"));
    app.expect(files().quota, 10_000);
}

fn a_raised_v1_quota_makes_way_for_the_pods() {
    let agent = Agent::with_policy("container: {cpu: {limit: 400m}}");
    let (pod, mut app) = start(&agent);
    let smaller = Resources { cpu_quota: 20_000, ..usual() };
    app.update(&smaller);
    app.expect(files().quota, 40_000);

    pod.try_resize(&smaller).unwrap_err();
    app.expect(files().quota, 20_000);
    pod.try_resize(&smaller).unwrap();
    agent.expect_state(&app.id, files().quota, "refused");
}
