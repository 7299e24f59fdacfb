//! Values on real containers, through everything that a node does to them.

use std::fs;

use serde_json::json;

use crate::{
    harness::{MI, freeze, until},
    node::{
        Flavor,
        cluster::{
            add_policy, agent_address, agent_pids, delete_policy, expect_readiness, get, policy,
            restart_agent, sh, show_footprint,
        },
        pod::Pod,
    },
};

pub fn a_policy_reaches_running_and_new_pods_and_leaves_no_trace() {
    let files = [
        "cpu.max",
        "cpu.max.burst",
        "memory.high",
        "memory.max",
        "memory.swap.max",
        "memory.oom.group",
    ];
    let old = Pod::run("old", "web", "");
    let before = files.map(|file| old.inner.read(file));
    let container = json!({"cpu": {"limit": "50%", "burst": "10ms"}, "memory": {"high": "75%", "max": "60Mi", "swap": "16Mi", "oomGroup": false}});
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "container": container, "inject": {"env": {"GOGC": "80"}}});
    fs::write("/run/web.json", policy("web", &spec).to_string()).unwrap();
    sh("kubectl apply --filename /run/web.json");
    let wanted = [25_000, 10_000, 48 * MI, 60 * MI, 16 * MI, 0];
    files.iter().zip(wanted).for_each(|(file, value)| old.expect(&[(file, &value)]));

    let mut manifest = Pod::manifest(
        "new",
        "web",
        &format!("cat {} hugetlb.2MB.max; echo $GOGC", files.join(" ")),
    );
    manifest["spec"]["containers"][0]["resources"]["limits"]["hugepages-2Mi"] = json!("4Mi");
    let new = Pod::start(&manifest);
    let seen: Vec<i64> =
        new.output().iter().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!(seen, [&wanted[..], &[4 * MI, 80]].concat());

    delete_policy("web");
    for pod in [&old, &new] {
        files.iter().zip(&before).for_each(|(file, value)| pod.expect(&[(file, value)]));
    }
    // The runtime still has our edits of this one, and writes them in every update.
    new.resize("600m", "64Mi");
    new.expect(&[("cpu.max", &60_000), ("memory.high", &"max"), ("memory.max", &(64 * MI))]);
    old.assert_no_drift();
    new.assert_no_drift();
}

pub fn starts_and_resizes_are_not_drift() {
    let mut manifest = Pod::manifest("plain", "plain", "");
    manifest["spec"]["initContainers"] = json!([
        {"name": "setup", "image": "workload:1", "command": ["sh", "-c", ":"]},
        {"name": "sidecar", "image": "workload:1", "restartPolicy": "Always", "resources": {"limits": {"cpu": "123m"}}},
    ]);
    let pod = Pod::start(&manifest);
    assert_eq!(pod.inner.read("cpu.weight"), Flavor::get().weight_of_100m);
    for (cpu, memory, quota, bytes) in
        [("1", "96Mi", 100_000, 96 * MI), ("200m", "48Mi", 20_000, 48 * MI)]
    {
        pod.resize(cpu, memory);
        pod.expect(&[("cpu.max", &quota), ("memory.max", &bytes)]);
    }
    pod.assert_no_drift();
}

pub fn systemd_is_told_of_live_changes() {
    let pod = Pod::run("told", "told", "");
    pod.settle();
    sh("for cpu in 8 9; do echo 1 > /sys/devices/system/cpu/cpu$cpu/online; done");
    let container =
        json!({"memory": {"max": "128Mi"}, "cpu": {"limit": "1234m"}, "cpuset": {"cpus": "1,9"}});
    add_policy("told", json!({"container": container, "pod": {"memory": {"high": "60Mi"}}}));
    pod.expect_property("AllowedCPUs=1 9");
    pod.expect_property(&format!("MemoryMax={}", 128 * MI));
    pod.expect(&[("cpuset.cpus", &"1,9"), ("cpu.max", &123_400), ("memory.oom.group", &1)]);
    let slice = pod.scope.parent();
    until("the pod's slice", || {
        sh(&format!("systemctl show -P MemoryHigh {}", slice.0.rsplit('/').next().unwrap()))
            == (60 * MI).to_string()
    });
    pod.assert_no_drift();

    // With the agent stopped, nothing hides what systemd writes.
    let rewrite = format!("systemctl set-property --runtime {} IOWeight=99", pod.unit());
    let read = format!(
        "cat {} {}",
        pod.scope.path("memory.max").display(),
        pod.scope.path("cpuset.cpus").display()
    );
    let pid = agent_pids()[0];
    freeze(pid);
    assert_eq!(
        sh(&format!("trap 'kill -CONT {pid}' EXIT; {rewrite}; {read}")),
        format!("{}\n1,9", 128 * MI)
    );

    delete_policy("told");
    pod.expect_property(&format!("MemoryMax={}", 64 * MI));
    sh("for cpu in 8 9; do echo 0 > /sys/devices/system/cpu/cpu$cpu/online; done");
}

pub fn values_survive_resizes_reloads_and_restarts() {
    show_footprint();
    add_policy(
        "lasting",
        json!({"container": {"cpu": {"burst": "80%"}, "memory": {"high": "75%", "swap": "16Mi"}}}),
    );
    let (pod, address) = (Pod::run("lasting", "lasting", ""), agent_address());
    let expect = |burst: i64, high: i64| {
        pod.expect(&[
            ("cpu.max.burst", &burst),
            ("memory.high", &(high * MI)),
            ("memory.swap.max", &(16 * MI)),
        ]);
    };
    expect(40_000, 48);
    // The new quota is below the old burst, which the kernel would refuse to the runtime.
    pod.resize("200m", "96Mi");
    expect(16_000, 72);
    sh("systemctl daemon-reload");
    expect(16_000, 72);

    sh("systemctl stop containerd");
    expect_readiness(&address, 503);
    sh("systemctl start containerd");
    expect_readiness(&address, 200);
    expect(16_000, 72);
    sh("systemctl restart kubelet");
    restart_agent(&address, "");
    expect(16_000, 72);

    pod.resize("500m", "64Mi");
    expect(40_000, 48);
    pod.assert_no_drift();
    assert_eq!(
        get("/api/v1/namespaces/default/pods/lasting")["status"]["containerStatuses"][0]["restartCount"],
        0
    );
    delete_policy("lasting");
}

pub fn a_percentage_does_not_compound_without_the_database() {
    add_policy(
        "halved",
        json!({"container": {"cpu": {"limit": "50%"}, "memory": {"max": "50%", "high": "25%"}}}),
    );
    let pod = Pod::run("halved", "halved", "");
    // After this only the Pod spec says what kubelet asked for.
    pod.resize("800m", "128Mi");
    let expect = || {
        pod.expect(&[("cpu.max", &40_000), ("memory.max", &(64 * MI)), ("memory.high", &(32 * MI))])
    };
    expect();

    restart_agent(&agent_address(), "rm /var/lib/cgwarden/state.db*");
    pod.expect_state("memory.max", "enforced");
    pod.settle();
    expect();
    let wanted = ["40000 100000".to_owned(), (64 * MI).to_string(), (32 * MI).to_string()];
    let changes = pod.events("change");
    assert!(
        changes.iter().all(|change| wanted.iter().any(|value| change["to"] == **value)),
        "{changes:#?}"
    );

    delete_policy("halved");
    pod.expect(&[("cpu.max", &80_000), ("memory.max", &(128 * MI)), ("memory.high", &"max")]);
}
