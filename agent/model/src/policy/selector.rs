//! Which pods and containers a policy is for.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Annotations, Declared, PodSpec, Version,
    app::Member,
    labels::{self, Requirement},
};
use crate::{
    document::Checker,
    identity::{Level, Qos},
    setting::{State, Status},
};

/// The pod or container that a selector is asked about.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub uid: &'a str,
    pub namespace: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub annotations: &'a Annotations,
    /// `None` until the Kubernetes API has told of the pod.
    pub spec: Option<&'a PodSpec>,
    pub qos: Option<Qos>,
    /// Empty for the default handler; `None` if the sandbox's creation was not seen.
    pub runtime_handler: Option<&'a str>,
    /// Whether the subject is the pod itself or one of its containers.
    pub level: Level<&'a str>,
    /// For a running cgroup, the versions of gated policies that count in place of the latest.
    pub approved: Option<&'a [Version]>,
}

impl<'a> Subject<'a> {
    /// A container's entry in the Pod spec, or why there is none.
    pub fn declared(&self, container: &str) -> Result<&'a Declared, Status> {
        self.spec.and_then(|spec| spec.container(container)).ok_or_else(|| {
            State::Unresolved.because("the pod's request is only known from the Kubernetes API")
        })
    }
}

/// Every part that is given must match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    /// The pod is in one of these namespaces.
    pub namespaces: Vec<String>,
    /// The pod has all of these labels.
    match_labels: BTreeMap<String, String>,
    /// The pod's labels meet all of these requirements.
    match_expressions: Vec<Requirement>,
    /// The pod has one of these classes.
    qos_classes: Vec<Qos>,
    /// The pod runs under one of these handlers. "" is the default one.
    runtime_handlers: Vec<String>,
    /// The node has all of these labels.
    node_labels: BTreeMap<String, String>,
    /// The container has one of these names. The `pod` section does not depend on this.
    containers: Vec<String>,
    /// The pod is a member of a KubeDirector cluster, with this app and role if those are given.
    kube_director: Option<Membership>,
    /// A canary: only this share of the matching pods. A pod stays in as the share grows.
    #[schemars(range(max = 100))]
    percent: Option<u32>,
}

/// A member of a KubeDirector cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Membership {
    /// The name of its `KubeDirectorApp`.
    app: Option<String>,
    /// The id of its role.
    role: Option<String>,
}

impl Selector {
    pub(super) fn check(&self, checker: &mut Checker<'_>) {
        if self.percent.is_some_and(|percent| percent > 100) {
            checker.refuse("percent", "must be from 0 to 100");
        }
        labels::check_labels("matchLabels", &self.match_labels, checker);
        labels::check_labels("nodeLabels", &self.node_labels, checker);
        Requirement::check_all(&self.match_expressions, checker);
    }

    pub(super) fn label_bits(&self) -> u64 {
        labels::bits(&self.match_labels)
    }

    pub(super) fn matches_node(&self, labels: &BTreeMap<String, String>) -> bool {
        labels::has_all(labels, &self.node_labels)
    }

    pub(super) fn matches(&self, policy: &str, subject: &Subject<'_>) -> bool {
        let allows = |names: &[String], name: Option<&str>| {
            names.is_empty() || names.iter().any(|n| Some(n.as_str()) == name)
        };
        allows(&self.namespaces, Some(subject.namespace))
            && allows(&self.runtime_handlers, subject.runtime_handler)
            && match subject.level {
                Level::Pod => true,
                Level::Container(name) => allows(&self.containers, Some(name)),
            }
            && (self.qos_classes.is_empty()
                || subject.qos.is_some_and(|qos| self.qos_classes.contains(&qos)))
            && labels::has_all(subject.labels, &self.match_labels)
            && self.match_expressions.iter().all(|requirement| requirement.is_met(subject.labels))
            && self.kube_director.as_ref().is_none_or(|Membership { app, role }| {
                Member::of(subject.labels).is_some_and(|member| {
                    app.as_ref().is_none_or(|app| app == member.app)
                        && role.as_ref().is_none_or(|role| role == member.role)
                })
            })
            && self.percent.is_none_or(|percent| bucket(policy, subject.uid) < u64::from(percent))
    }
}

/// A pod's place from 0 to 99 in a policy's canary: FNV-1a, which no release may change.
/// The policy's name is part of it, so that the same pods are not the first for every policy.
fn bucket(policy: &str, uid: &str) -> u64 {
    let bytes = policy.bytes().chain([0]).chain(uid.bytes());
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    (hash ^ hash >> 32) % 100
}

#[cfg(test)]
mod tests {
    use super::{super::Policy, *};

    fn selects(selector: &str, uid: &str, container: Option<&str>) -> bool {
        let labels = [("app".into(), "web".into()), ("version".into(), "1.10".into())].into();
        let subject = Subject {
            approved: None,
            annotations: &Annotations::default(),
            spec: None,
            uid,
            namespace: "shop",
            labels: &labels,
            qos: Some(Qos::Burstable),
            runtime_handler: Some(""),
            container,
        };
        Policy::example("p", &format!("selector: {{{selector}}}"))
            .unwrap()
            .selects(&subject, &crate::policy::NodeInfo::default())
    }

    #[test]
    fn every_part_must_match() {
        for (selector, expected) in [
            ("", true),
            ("namespaces: [shop, x], matchLabels: {app: web, version: 1.10}", true),
            ("namespaces: [x], matchLabels: {app: web}", false),
            ("matchLabels: {app: db}", false),
            ("matchExpressions: [{key: app, operator: In, values: [web]}]", true),
            ("matchExpressions: [{key: app, operator: NotIn, values: [web]}]", false),
            ("matchExpressions: [{key: tier, operator: NotIn, values: [a]}]", true),
            ("matchExpressions: [{key: tier, operator: Exists}]", false),
            ("matchExpressions: [{key: tier, operator: DoesNotExist}]", true),
            ("qosClasses: [Burstable]", true),
            ("qosClasses: [Guaranteed]", false),
            ("runtimeHandlers: [kata]", false),
            ("runtimeHandlers: ['']", true),
            ("containers: [app]", true),
            ("containers: [logs]", false),
        ] {
            assert_eq!(selects(selector, "u", Some("app")), expected, "{selector}");
        }
        assert!(selects("containers: [logs]", "u", None));
    }

    #[test]
    fn a_canary_is_a_stable_share_that_only_grows() {
        let chosen = |percent: u32| -> Vec<u32> {
            (0..1000)
                .filter(|n| selects(&format!("percent: {percent}"), &format!("uid-{n}"), None))
                .collect()
        };
        let (tenth, half) = (chosen(10), chosen(50));
        assert!((70..130).contains(&tenth.len()) && (450..550).contains(&half.len()));
        assert!(tenth.iter().all(|pod| half.contains(pod)));
        assert_eq!((chosen(0).len(), chosen(100).len()), (0, 1000));
        assert_eq!(bucket("web", "0c530091-811c-4da9-aa3c-d1f42ef404c9"), 97);
    }
}
