//! The benchmark of what a user pays: the time from a pod's creation to its running, with and without the agent.

use std::time::{Duration, SystemTime};

use serde_json::json;

use super::{
    cluster::{add_policy, agent_pids, agent_pod, get, install, send},
    pod::Pod,
};
use crate::{
    bench::table::{self, compare, percentile},
    harness::until,
};

const ROUNDS: usize = 3;
const PODS_IN_ROUND: usize = 8;

pub fn run() {
    install("");
    let container = json!({"cpu": {"burst": "100%"}, "memory": {"high": "90%", "low": "50%"}});
    add_policy("timed", json!({"container": container, "onForeignWrite": "Deny"}));
    // The first pod also unpacks the image.
    start_one("first");
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..2 * ROUNDS {
        let has_agent = round % 2 == 0;
        set_agent(has_agent);
        let samples =
            (0..PODS_IN_ROUND).map(|number| start_one(&format!("timed-{round}-{number}")));
        times[usize::from(has_agent)].extend(samples);
    }
    table::start("On a Kubernetes node");
    for (index, what) in ["its first line of output", "the status Running"].into_iter().enumerate()
    {
        let [without, with] = times.each_ref().map(|all| {
            percentile(&all.iter().map(|sample: &[_; 2]| sample[index]).collect::<Vec<_>>(), 50)
        });
        compare(&format!("A pod's creation to {what}, p50"), with, ("no agent", without), None);
    }
}

/// Takes the agent off the node, or lets it come back. The controller stays.
fn set_agent(is_wanted: bool) {
    let selector = json!({"absent": if is_wanted { json!(null) } else { json!("true") }});
    let patch = json!({"spec": {"template": {"spec": {"nodeSelector": selector}}}});
    send("PATCH /apis/apps/v1/namespaces/kube-system/daemonsets/cgwarden", &patch);
    if is_wanted {
        until("the agent", || agent_pod()["status"]["containerStatuses"][0]["ready"] == true);
    } else {
        until("the agent to go", || agent_pids().is_empty() && agent_pod().is_null());
        // The pinned programs belong to the agent's cost.
        std::fs::remove_dir_all("/sys/fs/bpf/cgwarden").unwrap();
    }
}

/// Returns the times until a new pod's first output and until its status says that it runs.
fn start_one(name: &str) -> [Duration; 2] {
    let (manifest, path) =
        (Pod::manifest(name, "timed", ":"), format!("/api/v1/namespaces/default/pods/{name}"));
    let created = SystemTime::now();
    Pod::submit(&manifest);
    while get(&path)["status"]["phase"] != "Running" {
        std::thread::sleep(Duration::from_millis(100));
    }
    let until_running = created.elapsed().unwrap();
    let pod = Pod::running(&manifest);
    let until_output = pod.time_of_first_output().duration_since(created).unwrap();
    drop(pod);
    until("the pod to go", || get(&path)["kind"] == "Status");
    [until_output, until_running]
}
