//! What only a real kubelet, runtime and systemd can show: a policy leaves the pod's status, its
//! resizes and its devices alone.

use serde_json::{Value, json};

use crate::{
    harness::{MI, until, until_eq},
    node::{
        cluster::{
            add_policy, agent_address, cgwarden, delete_policy, get, restart_agent, sh, try_sh,
        },
        pod::Pod,
    },
};

/// Returns the resources that kubelet reports, which the scheduler and quotas count.
fn reported(pod: &Pod) -> Value {
    get(&format!("/api/v1/namespaces/default/pods/{}", pod.name))["status"]["containerStatuses"][0]
        ["resources"]
        .take()
}

pub fn the_status_is_the_same_with_and_without_a_policy() {
    let container = json!({"cpu": {"weight": 200, "limit": "max"}, "memory": {"max": "max"}});
    add_policy("weighty", json!({"container": container}));
    let manifests = [
        Pod::manifest("weighty", "weighty", "cat cpu.weight cpu.max memory.max"),
        Pod::manifest("plain-twin", "none", ""),
    ];
    manifests.iter().for_each(Pod::submit);
    let [chosen, twin] = manifests.each_ref().map(Pod::running);
    assert_eq!(chosen.output(), ["200", "max 100000", "max"]);
    assert_eq!(
        (reported(&chosen), &reported(&twin)["requests"]["cpu"]),
        (reported(&twin), &json!("100m"))
    );

    for pod in [&twin, &chosen] {
        pod.resize("800m", "96Mi");
        until_eq("the new limit", &"96Mi", || reported(pod)["limits"]["memory"].take());
    }
    assert_eq!(reported(&chosen), reported(&twin));
    chosen.expect(&[("cpu.weight", &200), ("cpu.max", &"max"), ("memory.max", &"max")]);
    chosen.assert_no_drift();
    delete_policy("weighty");
    check_last_drift_among_thousands(&chosen);
}

/// SQLite sorts this many rows in a temporary file, and the agent's image has no folder for one.
fn check_last_drift_among_thousands(pod: &Pod) {
    let copies = "INSERT INTO events (time, type, namespace, pod, container, uid, id, record)
        WITH RECURSIVE copies(number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM copies WHERE number < 2000)
        SELECT time, type, namespace, pod, container, uid, id, record FROM events, copies WHERE type = 'drift' AND pod = ?";
    let database = rusqlite::Connection::open("/var/lib/cgwarden/state.db").unwrap();
    assert_eq!(database.execute(copies, [&pod.name]), Ok(2000));
    until("the last drift", || {
        cgwarden(&format!("explain -o json default/{}", pod.name)).contains("\"777\"")
    });
    database.execute("DELETE FROM events WHERE type = 'drift' AND pod = ?", [&pod.name]).unwrap();
}

pub fn a_pod_with_idle_and_burst_is_resized() {
    let pod = Pod::run("calm", "calm", "");
    let slice = pod.scope.parent();
    let weight = slice.read("cpu.weight");
    add_policy("calm", json!({"pod": {"cpu": {"burst": "50ms", "idle": true}}}));
    slice.expect("cpu.max.burst", 50_000);
    slice.expect("cpu.idle", 1);

    pod.resize("200m", "64Mi");
    assert_eq!(slice.read("cpu.max"), "20000");
    slice.expect("cpu.max.burst", 20_000);
    slice.expect("cpu.idle", 1);
    delete_policy("calm");
    slice.expect("cpu.idle", 0);
    slice.expect("cpu.weight", weight);
}

pub fn a_missed_resize_to_an_earlier_reply_is_no_drift() {
    add_policy("earlier", json!({"container": {"memory": {"max": "48Mi"}}}));
    let pod = Pod::run("earlier", "earlier", "");
    pod.expect(&[("memory.max", &(48 * MI))]);
    delete_policy("earlier");
    pod.expect(&[("memory.max", &(64 * MI))]);
    pod.settle();

    let resize = json!({"spec": {"containers": [{"name": "app", "resources": {"limits": {"memory": "48Mi"}}}]}});
    let meanwhile = format!(
        "kubectl patch pod earlier --subresource resize --patch '{resize}'
         until grep -qx {} {}; do sleep 1; done",
        48 * MI,
        pod.inner.path("memory.max").display()
    );
    restart_agent(&agent_address(), &meanwhile);
    pod.expect_state("memory.max", "enforced");
    pod.settle();
    pod.expect(&[("memory.max", &(48 * MI))]);
}

pub fn a_device_that_a_hook_has_added_stays() {
    let mut manifest = Pod::manifest("gpu", "gpu", "");
    manifest["spec"]["volumes"] = json!([{"name": "device", "hostPath": {"path": "/dev/nvme0n1"}}]);
    manifest["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "device", "mountPath": "/dev/gpu"}]);
    let pod = Pod::start(&manifest);
    let procs = pod.inner.path("cgroup.procs");
    let can_open = || try_sh(&format!("echo $$ > {}; : < /dev/nvme0n1", procs.display())).is_ok();
    assert!(!can_open());
    // NVIDIA's legacy hook mounts its devices in the same way, and replaces the device filter.
    for cgroup in [&pod.scope, &pod.inner] {
        let directory = std::fs::File::open(cgroup.path("")).unwrap();
        for link in aya::programs::CgroupDevice::query(&directory).unwrap() {
            aya::programs::Link::detach(link).unwrap();
        }
    }
    assert!(can_open());

    add_policy(
        "gpu",
        json!({"container": {"memory": {"max": "48Mi"}}, "pod": {"memory": {"high": "60Mi"}}}),
    );
    pod.expect(&[("memory.max", &(48 * MI))]);
    // The agent tells systemd of one cgroup after another, so this comes after the container's turn.
    sh("/payload/cgwarden set default/gpu memory.low=4Mi");
    let slice = pod.scope.parent().0.rsplit('/').next().unwrap().to_owned();
    until_eq("the slice", &(4 * MI).to_string(), || {
        sh(&format!("systemctl show -P MemoryLow {slice}"))
    });
    pod.expect_property(&format!("MemoryMax={}", 64 * MI));
    assert!(can_open());

    sh(&format!("systemctl set-property --runtime {} IOWeight=99", pod.unit()));
    assert!(!can_open(), "setting a property no longer takes the device away");
    delete_policy("gpu");
}

pub fn oom_group_false_is_enforced_only_if_the_container_survives() {
    // Later versions of runc set this property by themselves, when kubelet asks for a group kill.
    add_policy(
        "strict",
        json!({"inject": {"annotations": {"org.systemd.property.OOMPolicy": "'kill'"}}}),
    );
    let manifests = [Pod::manifest("strict", "strict", ""), Pod::manifest("lenient", "none", "")];
    manifests.iter().for_each(Pod::submit);
    let [strict, lenient] = manifests.each_ref().map(Pod::running);
    strict.expect_property("OOMPolicy=kill");
    add_policy("grouped", json!({"container": {"memory": {"oomGroup": false}}}));
    for (pod, state) in [(&strict, "ineffective"), (&lenient, "enforced")] {
        pod.patch(&json!({"metadata": {"labels": {"app": "grouped"}}}));
        pod.expect(&[("memory.oom.group", &0)]);
        pod.expect_state("memory.oom.group", state);
        let procs = pod.inner.path("cgroup.procs");
        try_sh(&format!(
            "echo 1000 > /proc/$$/oom_score_adj; echo $$ > {}; exec dd if=/dev/zero of=/dev/null bs=200M count=1",
            procs.display()
        ))
        .unwrap_err();
    }
    until("systemd to end the container", || !strict.inner.exists());
    until("the kill", || !lenient.events("oom").is_empty());
    assert!(lenient.events("oom")[0]["fatal"] == false && lenient.inner.exists());
    ["strict", "grouped"].into_iter().for_each(delete_policy);
}

pub fn a_container_without_a_quota_gets_none_back() {
    let set_quotas = |from: &str, to: &str| {
        sh(&format!(
            "sed -i 's/^{{{from}/{{{to}/' /etc/k8s/kubelet.json; systemctl restart kubelet"
        ));
    };
    set_quotas("", "\"cpuCFSQuota\":false,");
    let pod = Pod::run("unthrottled", "unthrottled", "");
    assert_eq!(pod.inner.read("cpu.max"), "max");
    // Without its state, the agent takes the container for one that is older than itself.
    restart_agent(&agent_address(), "rm /var/lib/cgwarden/state.db*");
    add_policy("unthrottled", json!({"container": {"cpu": {"limit": "300m"}}}));
    pod.expect(&[("cpu.max", &30_000)]);
    delete_policy("unthrottled");
    pod.expect(&[("cpu.max", &"max")]);
    set_quotas("\"cpuCFSQuota\":false,", "");
}
