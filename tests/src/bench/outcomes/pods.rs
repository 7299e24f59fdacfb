//! The policies that are measured, and pods as kubelet makes them.

use std::fs;

use crate::harness::{Agent, Container, Resources, is_v2, usual};

/// Each of these selects the pods that have its label set to `true`.
const POLICIES: [(&str, &str); 5] = [
    ("cpu-burst", include_str!("../../../../deploy/policies/cpu-burst.yaml")),
    ("keep-cache", include_str!("../../../../deploy/policies/keep-cache.yaml")),
    ("idle-batch", include_str!("../../../../deploy/policies/idle-batch.yaml")),
    ("throttle", include_str!("../../../../deploy/policies/throttle-before-oom.yaml")),
    ("boost", include_str!("../../../../deploy/policies/startup-boost.yaml")),
];

pub fn write_policies(agent: &Agent) {
    assert!(is_v2());
    for (name, text) in POLICIES {
        fs::write(agent.policy_path(name), text).unwrap();
    }
    agent.expect_events("policy", POLICIES.len());
}

/// Returns the usual request with another CPU limit, or with none.
pub fn with_cpu(millis: Option<i64>) -> Resources {
    Resources { cpu_quota: millis.map_or(-1, |millis| millis * 100), ..usual() }
}

/// Starts a burstable pod with one container. `label` is that of a policy, without `cgwarden.io/`.
pub fn start<'a>(agent: &'a Agent, label: Option<&str>, size: &Resources) -> Container<'a> {
    let mut pod = agent.limited_pod("workload", size);
    pod.request.labels.extend(label.map(|label| (format!("cgwarden.io/{label}"), "true".into())));
    agent.pod_starts(pod.request.clone());
    pod.run("app", size.clone())
}

pub fn end(mut container: Container<'_>) {
    container.exit();
    container.parent().remove();
}
