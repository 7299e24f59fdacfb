//! Builds a finding, and the policy or the change to the Pod that goes with it.

use cgwarden_model::policy::{GROUP, KIND, VERSION};
use cgwarden_proto::admin::Finding;
use serde_json::{Value, json};

use super::facts::Facts;

/// Labels that differ between a workload's pods or its revisions.
const UNSTABLE_LABELS: [&str; 7] = [
    "pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
    "controller-uid",
    "pod-name",
    "pod-index",
    "job-completion-index",
];

pub(super) enum Remedy {
    /// A word for the policy's name, and the fields of its `spec` apart from the selector.
    Policy(&'static str, Value),
    /// A new limit for the resource of this name.
    Limit(&'static str, String),
    MemoryRequest(String),
}

pub(super) fn finding(
    facts: &Facts,
    kind: &str,
    summary: String,
    evidence: Vec<String>,
    remedy: Remedy,
) -> Finding {
    let (policy, resources) = match remedy {
        Remedy::Policy(word, spec) => (Some(policy(facts, word, spec)), None),
        Remedy::Limit(name, amount) if facts.is_guaranteed => {
            (None, Some(json!({"limits": {name: amount}, "requests": {name: amount}})))
        }
        Remedy::Limit(name, amount) => (None, Some(json!({"limits": {name: amount}}))),
        Remedy::MemoryRequest(amount) => (None, Some(json!({"requests": {"memory": amount}}))),
    };
    let list = if facts.is_init_container { "initContainers" } else { "containers" };
    let patch =
        |resources| json!({"spec": {list: [{"name": facts.container, "resources": resources}]}});
    Finding {
        namespace: facts.namespace.clone(),
        pod: facts.pod.clone(),
        container: facts.container.clone(),
        kind: kind.into(),
        summary,
        evidence,
        policy: policy.map(|policy| policy.to_string()),
        pod_patch: resources.map(|resources| patch(resources).to_string()),
    }
}

/// Selects the container in all pods of its workload, and outranks the policies that it has now.
fn policy(facts: &Facts, word: &str, mut spec: Value) -> Value {
    let is_stable = |name: &str| {
        let last_part = name.rsplit('/').next().unwrap_or(name);
        !name.starts_with("io.kubernetes.") && !UNSTABLE_LABELS.contains(&last_part)
    };
    let stable = facts.labels.iter().filter(|(name, _)| is_stable(name));
    let mut labels: serde_json::Map<_, _> =
        stable.map(|(name, value)| (name.clone(), json!(value))).collect();
    if labels.is_empty() {
        // Kubelet gives every sandbox this label.
        labels.insert("io.kubernetes.pod.name".into(), json!(facts.pod));
    }
    let named =
        ["app.kubernetes.io/name", "app"].into_iter().find_map(|name| facts.labels.get(name));
    let parts = [&facts.namespace, named.unwrap_or(&facts.pod), &facts.container, word];
    let words = parts.iter().flat_map(|part| part.split(|c: char| !c.is_ascii_alphanumeric()));
    let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-").to_lowercase();

    spec["selector"] = json!({"namespaces": [facts.namespace], "matchLabels": labels});
    if !facts.container.is_empty() {
        spec["selector"]["containers"] = json!([facts.container]);
    }
    if let Some(priority) = facts.priority {
        spec["priority"] = json!(priority.saturating_add(1));
    }
    json!({
        "apiVersion": format!("{GROUP}/{VERSION}"),
        "kind": KIND,
        "metadata": {"name": name[name.len().saturating_sub(240)..].trim_start_matches('-')},
        "spec": spec,
    })
}
