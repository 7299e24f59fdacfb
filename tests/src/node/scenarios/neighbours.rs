//! Other NRI plugins, and Koordinator's objects.

use cgwarden_proto::nri::{LinuxCpu, LinuxMemory, LinuxResources, OptionalInt64};
use serde_json::json;

use crate::{
    harness::{MI, until},
    node::{
        cluster::{
            add_policy, agent_address, define, delete_policy, get, install, restart_agent, send,
        },
        plugin::Plugin,
        pod::Pod,
    },
};

pub fn a_plugin_that_sets_other_fields_works_beside_us() {
    add_policy("shared", json!({"container": {"memory": {"max": "50%", "high": "25%"}}}));
    let cpu = |cpu| LinuxResources { cpu: Some(cpu), ..Default::default() };
    let _earlier =
        Plugin::connect("10", "shared", cpu(LinuxCpu { cpus: "1".into(), ..Default::default() }));
    let _later = Plugin::connect(
        "99",
        "shared",
        cpu(LinuxCpu { quota: Some(OptionalInt64 { value: 30_000 }), ..Default::default() }),
    );
    let pod = Pod::run("shared", "shared", "cat cpuset.cpus cpu.max memory.max memory.high");
    assert_eq!(pod.output(), ["1", "30000 100000", &(32 * MI).to_string(), &(16 * MI).to_string()]);
    pod.assert_no_drift();
    // A new agent asks CRI, whose status has none of the plugins' values.
    restart_agent(&agent_address(), "");
    pod.settle();
    pod.expect(&[("cpu.max", &30_000), ("memory.max", &(32 * MI))]);
    delete_policy("shared");
}

pub fn direct_only_and_koordinator_work_beside_a_plugin_that_sets_ours() {
    add_policy("rivalled", json!({"container": {"memory": {"max": "50%"}}}));
    let memory = Some(LinuxMemory { limit: Some(OptionalInt64 { value: 48 * MI }), swap: None });
    let _rival = Plugin::connect("10", "rivalled", LinuxResources { memory, ..Default::default() });
    publish_koordinator_objects();
    install("--set nri.directOnly=true,koordinator.enabled=true");
    let pod = Pod::run("rivalled", "rivalled", "cat memory.max");
    assert_eq!(pod.output(), [(24 * MI).to_string()]);
    pod.assert_no_drift();

    let mut manifest =
        Pod::manifest("sensitive", "other", "cat cpuset.cpus cpu.max cpu.max.burst memory.high");
    manifest["metadata"]["labels"]["koordinator.sh/qosClass"] = json!("LS");
    manifest["metadata"]["annotations"] = json!({
        "koordinator.sh/cpuBurst": r#"{"policy": "auto", "cpuBurstPercent": 20}"#,
        "koordinator.sh/memoryQOS": r#"{"throttlingPercent": 50}"#,
    });
    assert_eq!(
        Pod::start(&manifest).output(),
        ["1", "41667 100000", "10000", &(48 * MI).to_string()]
    );

    let batch = |cpu: &str, memory: &str| json!({"limits": {"kubernetes.io/batch-cpu": cpu, "kubernetes.io/batch-memory": memory}});
    let mut manifest = Pod::manifest("batch", "other", "cat cpu.max memory.max");
    manifest["metadata"]["labels"]["koordinator.sh/qosClass"] = json!("BE");
    manifest["spec"]["containers"][0]["resources"] = batch("600", "32Mi");
    manifest["spec"]["initContainers"] = json!([
        {"name": "sidecar", "image": "workload:1", "restartPolicy": "Always", "resources": batch("120", "16Mi")},
        {"name": "setup", "image": "workload:1", "command": ["sh", "-c", ":"], "resources": batch("1200", "16Mi")},
    ]);
    let pod = Pod::start(&manifest);
    assert_eq!(pod.output(), ["50000 100000", &(32 * MI).to_string()]);
    pod.scope.parent().expect("cpu.max", 110_000);
    pod.scope.parent().expect("memory.max", 48 * MI);
    pod.assert_no_drift();
}

/// What koord-manager and koordlet would.
fn publish_koordinator_objects() {
    define(
        "topology.node.k8s.io/v1alpha1",
        "NodeResourceTopology",
        "noderesourcetopologies",
        "Cluster",
    );
    let topology = json!({
        "apiVersion": "topology.node.k8s.io/v1alpha1",
        "kind": "NodeResourceTopology",
        "metadata": {"name": "node", "annotations": {
            "node.koordinator.sh/cpu-shared-pools": r#"[{"socket": 0, "node": 0, "cpuset": "1"}]"#,
            "kubelet.koordinator.sh/cpu-manager-policy": r#"{"policy": "static"}"#,
        }},
    });
    send("POST /apis/topology.node.k8s.io/v1alpha1/noderesourcetopologies", &topology);
    send(
        "PATCH /api/v1/nodes/node",
        &json!({"metadata": {"annotations": {"node.koordinator.sh/cpu-normalization-ratio": "1.20"}}}),
    );
    let batch = json!({"kubernetes.io/batch-cpu": "4k", "kubernetes.io/batch-memory": "1Gi"});
    send("PATCH /api/v1/nodes/node/status", &json!({"status": {"capacity": batch}}));
    until("the batch resources", || {
        get("/api/v1/nodes/node")["status"]["allocatable"].to_string().contains("batch-cpu")
    });
}
