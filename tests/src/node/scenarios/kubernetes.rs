//! Features of Kubernetes that change which containers a pod has, or what kubelet writes for them.

use std::fs;

use serde_json::{Value, json};

use crate::{
    harness::{Cgroup, MI, merge_json, until, until_eq, wait_for},
    node::{
        cluster::{add_policy, delete_policy, events, get, send, sh},
        pod::Pod,
        twin::{containers, run_untouched},
    },
};

/// Kubelet runs with another configuration until this is dropped.
struct Reconfigured(String);

impl Reconfigured {
    const PATH: &str = "/etc/k8s/kubelet.json";

    fn with(changes: &Value) -> Self {
        let before = fs::read_to_string(Self::PATH).unwrap();
        let mut config = serde_json::from_str(&before).unwrap();
        merge_json(&mut config, changes);
        Self::restart(&config.to_string());
        Self(before)
    }

    fn restart(config: &str) {
        fs::write(Self::PATH, config).unwrap();
        sh(
            "systemctl stop kubelet; rm -f /var/lib/kubelet/cpu_manager_state; systemctl start kubelet",
        );
    }
}

impl Drop for Reconfigured {
    fn drop(&mut self) {
        Self::restart(&self.0);
    }
}

/// Checks that no container has restarted, and that the only drift is the one from `run_untouched`.
#[track_caller]
fn assert_unharmed(pod: &Pod) {
    pod.settle();
    let status =
        get(&format!("/api/v1/namespaces/default/pods/{}", pod.name))["status"].to_string();
    assert_eq!(status.matches("restartCount").count(), status.matches("restartCount\":0").count());
    assert_eq!(
        (pod.events("drift").len(), pod.events("oom").len()),
        (1, 0),
        "{:#?}",
        pod.events("drift")
    );
}

/// Has a pod use twice this many MiB, and checks that it is killed at a limit of this many.
fn assert_killed_at(name: &str, cgroup: &Cgroup, mebibytes: i64) {
    let procs = cgroup.path("cgroup.procs");
    let before = events("--type oom").len();
    let script = format!(
        "echo 0 > {}; echo 1000 > /proc/self/oom_score_adj; exec dd if=/dev/zero of=/dev/null bs={}M count=1",
        procs.display(),
        2 * mebibytes
    );
    crate::node::cluster::try_sh(&script).unwrap_err();
    let event = wait_for("the OOM event", || events("--type oom").get(before).cloned().ok_or(()));
    assert_eq!(
        [&event["container"], &event["limits"]["memory.max"]],
        [name, &(mebibytes * MI).to_string()]
    );
}

pub fn pod_level_resources() {
    let mut manifest = Pod::manifest("shared", "shared", "");
    manifest["spec"]["containers"][0]["resources"] = json!({});
    manifest["spec"]["resources"] = json!({
        "requests": {"cpu": "200m", "memory": "64Mi"},
        "limits": {"cpu": "800m", "memory": "128Mi"},
    });
    let pod = run_untouched(&manifest, |_| {});
    let container = json!({"cpu": {"burst": "50%"}, "memory": {"max": "25%", "oomGroup": false}});
    add_policy("shared", json!({"container": container}));
    // Kubelet gives the pod's limits to a container that has none, so percentages are of those.
    pod.expect(&[("cpu.max.burst", &40_000), ("memory.max", &(32 * MI))]);
    pod.scope.parent().expect("cpu.max.burst", 40_000);
    pod.expect_state("cpu.max.burst", "enforced");
    assert_unharmed(&pod);
    assert_killed_at("app", &pod.inner, 32);
    delete_policy("shared");
    pod.scope.parent().expect("cpu.max.burst", 0);
}

pub fn a_native_sidecar() {
    let mut manifest = Pod::manifest("meshed", "meshed", "");
    let limits = json!({"limits": {"cpu": "200m", "memory": "48Mi"}});
    manifest["spec"]["initContainers"] = json!([
        {"name": "proxy", "image": "workload:1", "restartPolicy": "Always", "resources": limits},
        {"name": "setup", "image": "workload:1", "command": ["sh", "-c", ":"], "resources": limits},
    ]);
    let pod = run_untouched(&manifest, |_| {});
    add_policy(
        "meshed",
        json!({"container": {"cpu": {"burst": "100%"}, "memory": {"max": "50%"}}}),
    );
    let proxy = containers(&pod).remove("proxy").unwrap();
    proxy.expect("memory.max", 24 * MI);
    // The sidecar counts towards the pod's burst, and the init container that has ended does not.
    pod.scope.parent().expect("cpu.max.burst", 70_000);
    pod.resize("300m", "64Mi");
    pod.scope.parent().expect("cpu.max.burst", 50_000);
    assert_unharmed(&pod);
    assert_killed_at("proxy", &proxy, 24);
    delete_policy("meshed");
}

pub fn an_ephemeral_container() {
    let debug = |pod: &Pod| {
        let container =
            json!({"name": "debugger", "image": "workload:1", "targetContainerName": "app"});
        let request =
            format!("PATCH /api/v1/namespaces/default/pods/{}/ephemeralcontainers", pod.name);
        send(&request, &json!({"spec": {"ephemeralContainers": [container]}}));
        until("the debugger to run", || containers(pod).contains_key("debugger"));
    };
    let pod = run_untouched(&Pod::manifest("debugged", "debugged", ""), debug);
    let container =
        json!({"cpu": {"burst": "100%"}, "memory": {"high": "75%"}, "unified": {"pids.max": "64"}});
    add_policy("debugged", json!({"container": container}));
    let debugger = containers(&pod).remove("debugger").unwrap();
    debugger.expect("pids.max", 64);
    pod.expect(&[("memory.high", &(48 * MI)), ("cpu.max.burst", &50_000)]);
    pod.scope.parent().expect("cpu.max.burst", 50_000);
    // It has no limit of its own, so there is nothing to take a percentage of.
    assert_eq!([debugger.read("memory.high"), debugger.read("cpu.max.burst")], ["max", "0"]);
    assert_unharmed(&pod);
    delete_policy("debugged");
}

pub fn the_static_cpu_manager() {
    // A reservation of 100m keeps the first CPU in the shared pool, and leaves room for the other pods' requests.
    let reserved = json!({"cpu": "100m"});
    let _kubelet = Reconfigured::with(
        &json!({"cpuManagerPolicy": "static", "kubeReserved": reserved, "cpuManagerReconcilePeriod": "2s"}),
    );
    let mut guaranteed = Pod::manifest("exclusive", "pooled", "");
    guaranteed["spec"]["containers"][0]["resources"] =
        json!({"limits": {"cpu": "1", "memory": "64Mi"}});
    let pod = run_untouched(&Pod::manifest("pooled", "pooled", ""), |pod| {
        pod.expect(&[("cpuset.cpus", &"0-1")])
    });
    let come_and_go = |high: &dyn ToString| {
        let exclusive = Pod::start(&guaranteed);
        exclusive.expect(&[("cpuset.cpus.effective", &1), ("memory.high", high)]);
        pod.expect(&[("cpuset.cpus.effective", &0), ("memory.high", high)]);
        exclusive.settle();
        let directory = exclusive.scope.parent();
        drop(exclusive);
        pod.expect(&[("cpuset.cpus.effective", &"0-1"), ("memory.high", high)]);
        until("the Guaranteed pod to go", || {
            !directory.exists() && get("/api/v1/namespaces/default/pods/exclusive")["kind"] != "Pod"
        });
        assert_eq!(events("--type drift default/exclusive"), [Value::Null; 0]);
    };
    come_and_go(&"max");
    add_policy(
        "pooled",
        json!({"container": {"cpu": {"burst": "100%"}, "memory": {"high": "75%"}}}),
    );
    come_and_go(&(48 * MI));
    pod.expect(&[("cpu.max.burst", &50_000)]);
    pod.scope.parent().expect("cpu.max.burst", 50_000);
    assert_unharmed(&pod);
    delete_policy("pooled");
}

pub fn kubelets_memory_qos() {
    let _kubelet = Reconfigured::with(&json!({"featureGates": {"MemoryQoS": true}}));
    let pod = run_untouched(&Pod::manifest("qos", "qos", ""), |_| {});
    // Kubelet sets the threshold to the request plus 90% of the way to the limit.
    let threshold = |limit: i64| (32 * MI + (limit - 32) * MI * 9 / 10) / 4096 * 4096;
    pod.expect(&[("memory.min", &(32 * MI)), ("memory.high", &threshold(64))]);
    add_policy("qos", json!({"container": {"memory": {"high": "75%", "min": "40Mi"}}}));
    pod.expect(&[("memory.min", &(40 * MI)), ("memory.high", &(48 * MI))]);
    pod.scope.parent().expect("memory.min", 40 * MI);
    pod.resize("500m", "96Mi");
    pod.expect(&[("memory.min", &(40 * MI)), ("memory.high", &(72 * MI))]);
    assert_unharmed(&pod);
    delete_policy("qos");
    pod.expect(&[("memory.min", &(32 * MI)), ("memory.high", &threshold(96))]);
    until_eq("the pod's protection", &(32 * MI).to_string(), || {
        pod.scope.parent().read("memory.min")
    });
}
