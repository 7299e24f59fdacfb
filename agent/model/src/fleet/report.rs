//! What one agent says of its node, in a `CgroupNode`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_POLICIES: usize = 256;
const MAX_EXAMPLES_PER_POLICY: usize = 3;
const MAX_EXAMPLES_PER_NODE: usize = 16;
/// The most bytes of a name or a reason.
const MAX_TEXT_BYTES: usize = 320;

/// What the node's agent reports. It writes this only on a change, and at most every 10 seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeReport {
    /// The agent's version.
    pub version: String,
    /// One of enforce, audit, pause and restore.
    pub mode: String,
    /// How the agent sees writes: ebpf or inotify.
    pub observer: String,
    /// How the agent sees each kind of kernel event, and why.
    pub observers: Vec<ObserverReport>,
    /// The features that this node lacks.
    pub lacks: Vec<String>,
    /// The uid of the agent's pod, if it runs in one.
    #[serde(rename = "agentPodUID", skip_serializing_if = "Option::is_none")]
    pub agent_pod_uid: Option<String>,
    /// The policies that match a pod here, sorted by name. At most 256 are listed.
    #[schemars(length(max = MAX_POLICIES))]
    pub policies: Vec<PolicyReport>,
    /// How many more policies match here.
    pub omitted_policies: usize,
}

/// How the agent sees one kind of kernel event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ObserverReport {
    /// One of lifecycle, writes and oom.
    pub feature: String,
    /// One of tracepoint, fentry, kprobe, inotify and kmsg.
    pub mechanism: String,
    /// Why no better mechanism is used. The best one has no reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl ObserverReport {
    /// A long reason is cut.
    pub fn new(feature: &str, mechanism: &str, reason: Option<&str>) -> Self {
        Self { feature: feature.into(), mechanism: mechanism.into(), reason: reason.map(shortened) }
    }
}

/// How one policy fares on one node. The matched pods that are in no other count are still changing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyReport {
    /// The policy's name.
    pub name: String,
    /// The uid of the policy. A policy from a file on the node has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// The generation of the policy that the counts are for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<i64>,
    /// The running pods that the policy selects.
    pub matched_pods: u32,
    /// The pods on which each of its settings has its effect, or gives way to a higher claim.
    pub enforced_pods: u32,
    /// The pods for which it is only audited.
    pub audited_pods: u32,
    /// The pods on which one of its settings does not have its effect.
    pub not_met_pods: u32,
    /// Why this generation of the policy is not loaded on this node, if it is not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// A few of the pods on which the policy is not met, or waits for transition rules.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<Example>,
}

/// One reason why a policy is not in force somewhere.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
pub struct Example {
    /// The node. A node's own report leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The namespace, the pod and perhaps the container, with slashes between them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// What is wrong.
    pub reason: String,
}

/// How a policy fares on one pod. A later variant needs more attention than an earlier one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Each of its settings has its effect, or gives way to a higher claim.
    Enforced,
    /// It is only audited.
    Audited,
    /// A change waits for transition rules.
    Gated(Example),
    /// A setting has not been reconciled yet, which takes a moment.
    Pending,
    /// A setting does not have its effect.
    NotMet(Example),
}

impl Example {
    /// Describes a pod or container. Long texts are cut.
    pub fn of_pod(pod: &str, reason: &str) -> Self {
        Self { node: None, pod: Some(shortened(pod)), reason: shortened(reason) }
    }
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into()
}

impl PolicyReport {
    /// Counts one pod. The examples do not depend on the order of the pods.
    pub fn count(&mut self, verdict: Verdict) {
        self.matched_pods += 1;
        match verdict {
            Verdict::Enforced => self.enforced_pods += 1,
            Verdict::Audited => self.audited_pods += 1,
            Verdict::Pending => {}
            Verdict::Gated(example) => self.examples.push(example),
            Verdict::NotMet(example) => {
                self.not_met_pods += 1;
                self.examples.push(example);
            }
        }
        self.examples.sort();
        self.examples.truncate(MAX_EXAMPLES_PER_POLICY);
    }

    /// Notes that the node has not loaded this generation, which is therefore met on no pod.
    pub fn set_problem(&mut self, problem: &str) {
        (self.enforced_pods, self.audited_pods, self.not_met_pods) = (0, 0, self.matched_pods);
        (self.problem, self.examples) = (Some(shortened(problem)), Vec::new());
    }
}

impl NodeReport {
    /// Lists as many of these policies and their examples as a report has room for.
    pub fn set_policies(&mut self, mut policies: Vec<PolicyReport>) {
        policies.sort_by(|a, b| a.name.cmp(&b.name));
        self.omitted_policies = policies.len().saturating_sub(MAX_POLICIES);
        policies.truncate(MAX_POLICIES);
        let mut room = MAX_EXAMPLES_PER_NODE;
        for policy in &mut policies {
            policy.examples.truncate(room);
            room -= policy.examples.len();
        }
        self.policies = policies;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn not_met(pod: usize) -> Verdict {
        Verdict::NotMet(Example::of_pod(&format!("{pod:0>900}"), &"é".repeat(900)))
    }

    #[test]
    fn a_report_has_a_bounded_size() {
        let policy = |number: usize| {
            let mut policy = PolicyReport {
                name: format!("{number:0>253}"),
                uid: Some("u".repeat(36)),
                generation: Some(i64::MAX),
                ..PolicyReport::default()
            };
            (0..20).for_each(|pod| policy.count(not_met(pod)));
            if !number.is_multiple_of(8) {
                policy.set_problem(&"p".repeat(9000));
            }
            policy
        };
        let mut report = NodeReport::default();
        report.set_policies((0..2000).rev().map(policy).collect());

        assert_eq!((report.policies.len(), report.omitted_policies), (256, 1744));
        assert_eq!((report.policies[0].not_met_pods, report.policies[0].examples.len()), (20, 3));
        assert!(serde_json::to_string(&report).unwrap().len() < 256 << 10);
    }

    #[test]
    fn the_order_of_the_pods_does_not_change_a_report() {
        let of = |pods: [usize; 5]| {
            let mut policy = PolicyReport::default();
            for pod in pods {
                policy.count(Verdict::NotMet(Example::of_pod(&pod.to_string(), "why")));
            }
            policy
        };
        assert_eq!(of([1, 2, 3, 4, 5]), of([5, 3, 4, 1, 2]));
    }
}
