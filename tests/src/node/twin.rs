//! Shows that the agent changes no file, by comparing a pod with a twin that has run during a pause.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    cluster::{get, sh},
    pod::Pod,
};
use crate::harness::{Cgroup, is_v2, until, until_eq};

/// The limits on huge pages are left out. Kubelet asks for them, containerd ignores them, and the
/// agent writes them as it does every value of kubelet's.
const V2_FILES: &str = "cpu.weight cpu.max cpu.max.burst cpu.idle cpuset.cpus cpuset.mems memory.min \
                        memory.low memory.high memory.max memory.swap.max memory.oom.group pids.max";
const V1_FILES: &str = "cpu.shares cpu.cfs_quota_us cpu.cfs_period_us cpu.cfs_burst_us cpu.idle cpuset.cpus \
                        cpuset.mems memory.limit_in_bytes memory.memsw.limit_in_bytes pids.max";

/// Runs a pod that no policy selects, and checks that it has no drift and the same files as without
/// the agent. `prepare` is called with the twin and then with the pod.
pub fn run_untouched(manifest: &Value, prepare: impl Fn(&Pod)) -> Pod {
    let mut of_twin = manifest.clone();
    of_twin["metadata"]["name"] =
        json!(format!("{}-twin", manifest["metadata"]["name"].as_str().unwrap()));
    sh("/payload/cgwarden pause");
    let twin = Pod::start(&of_twin);
    prepare(&twin);
    let (expected, directory) = (settings(&twin), twin.scope.parent());
    drop(twin);
    sh("/payload/cgwarden resume");
    until("the twin to go", || !directory.path("memory.stat").exists());

    let pod = Pod::start(manifest);
    prepare(&pod);
    pod.assert_no_drift();
    until_eq("the files", &expected, || settings(&pod));
    pod
}

/// Returns the cgroup of each running container by its name, init and ephemeral containers included.
pub fn containers(pod: &Pod) -> BTreeMap<String, Cgroup> {
    let status = get(&format!("/api/v1/namespaces/default/pods/{}", pod.name))["status"].take();
    let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
    let all = lists.iter().filter_map(|list| status[list].as_array()).flatten();
    let running = all.filter(|one| one["state"]["running"].is_object());
    running.map(|one| (one["name"].as_str().unwrap().into(), Pod::scope_with_status(one))).collect()
}

fn settings(pod: &Pod) -> BTreeMap<String, String> {
    let mut values = BTreeMap::new();
    for (name, cgroup) in
        containers(pod).into_iter().chain([("the pod".into(), pod.scope.parent())])
    {
        for file in if is_v2() { V2_FILES } else { V1_FILES }.split_whitespace() {
            values.insert(format!("{name} {file}"), cgroup.read(file));
        }
    }
    values
}
