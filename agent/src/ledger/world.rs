//! What lies outside a pod and bears on it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Time;
use crate::{
    identity::PodUid,
    policy::{Catalog, Inject, Manager, Mode, NodeInfo, Policy, Subject, koordinator::Koordinator},
    setting::Node,
};

/// Everything outside a pod that decides what is wanted of it.
#[derive(Clone, Debug)]
pub struct World {
    pub node: Arc<Node>,
    pub catalog: Catalog,
    pub cluster: Arc<NodeInfo>,
    pub links: Links,
    pub koordinator: Conventions,
    /// Of the whole node.
    pub pause: Option<Pause>,
    /// Whether the whole agent only reports.
    pub audit: bool,
    /// Whether the runtime's own values are only reported.
    pub reports_runtime: bool,
    /// The agent's own pod, which no policy selects.
    pub own_pod: Option<PodUid>,
}

/// A time in which nothing is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pause {
    /// [`Time::MAX`] for no end.
    Until(Time),
    /// What we changed is put back first.
    Restored,
}

/// Whom the agent can hear from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Links {
    /// Whether the NRI plugin is connected.
    pub nri: bool,
    /// Whether there is a CRI socket to ask.
    pub cri: bool,
    /// Whether Pod objects are to be expected.
    pub kubernetes: bool,
}

/// Whether Koordinator's conventions count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conventions {
    Ignored,
    Followed,
    FollowedWithNumaMemory,
}

impl World {
    /// The policies for a pod or container, the lowest first.
    pub(super) fn selecting<'a>(
        &'a self,
        subject: &'a Subject<'_>,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Policy>> {
        let is_own = self.is_own(subject);
        self.catalog
            .policies()
            .iter()
            .filter(move |policy| !is_own && policy.selects(subject, &self.cluster))
    }

    /// The policies that may change a pod or container, the lowest first.
    pub fn enforcing<'a>(
        &'a self,
        subject: &'a Subject<'_>,
    ) -> impl Iterator<Item = &'a Arc<Policy>> {
        self.selecting(subject).filter(|policy| !self.audits(policy))
    }

    pub fn restores(&self) -> bool {
        self.pause == Some(Pause::Restored)
    }

    pub fn audits(&self, policy: &Policy) -> bool {
        self.audit || policy.mode == Mode::Audit
    }

    /// What is added to a new pod or container. For each name the highest policy wins.
    pub fn injection(&self, subject: &Subject<'_>) -> Inject {
        let mut all = Inject::default();
        for policy in self.enforcing(subject) {
            let Inject { env, annotations, pod_labels, pod_annotations } = policy.inject.clone();
            all.env.extend(env);
            all.annotations.extend(annotations);
            all.pod_labels.extend(pod_labels);
            all.pod_annotations.extend(pod_annotations);
        }
        all
    }

    pub fn oom_score_adj(&self, subject: &Subject<'_>) -> Option<(Manager, i64)> {
        self.enforcing(subject)
            .filter_map(|policy| Some((policy.manager(), policy.oom_score_adj?)))
            .last()
            .or_else(|| {
                let koordinator = self.koordinator(subject).filter(|_| !self.audit)?;
                Some((Manager::Koordinator, koordinator.oom_score_adj()?))
            })
    }

    pub(super) fn koordinator<'a>(&'a self, subject: &'a Subject<'a>) -> Option<Koordinator<'a>> {
        let binds_memory = self.koordinator == Conventions::FollowedWithNumaMemory;
        let applies = self.koordinator != Conventions::Ignored && !self.is_own(subject);
        applies.then(|| Koordinator { subject, node: &self.cluster, binds_memory })
    }

    pub(super) fn is_own(&self, subject: &Subject<'_>) -> bool {
        self.own_pod.as_ref().is_some_and(|own| own.as_str() == subject.uid)
    }
}

#[cfg(test)]
impl World {
    /// A node with policies `p0`, `p1` and so on, from the insides of their specs.
    pub fn example(node: Node, specs: &[&str]) -> Self {
        let policies = specs
            .iter()
            .enumerate()
            .map(|(n, spec)| Policy::example(&format!("p{n}"), spec).unwrap());
        Self {
            node: Arc::new(node),
            catalog: Catalog::example(policies),
            cluster: Arc::default(),
            links: Links::default(),
            koordinator: Conventions::Ignored,
            pause: None,
            audit: false,
            reports_runtime: false,
            own_pod: None,
        }
    }

    pub fn example_subject() -> Subject<'static> {
        Subject {
            uid: "u",
            namespace: "shop",
            labels: Box::leak(Box::default()),
            annotations: Box::leak(Box::default()),
            spec: None,
            qos: None,
            runtime_handler: None,
            container: Some("app"),
        }
    }
}
