//! What lies outside a pod and bears on it.

use std::sync::Arc;

use cgwarden_model::{
    identity::PodUid,
    policy::{
        App, Catalog, Id, Inject, Kind, Manager, Member, Mode, NodeInfo, Object, Policy, Role,
        Subject, Version, koordinator::Koordinator,
    },
    setting::{Node, State, Status},
};
use serde::{Deserialize, Serialize};

use super::Time;

/// Everything outside a pod that decides what is wanted of it.
#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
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
    /// The namespace of KubeDirector's system catalog.
    pub system_catalog: Arc<str>,
    /// Whether the cluster may have apps that have not been listed.
    pub awaits_apps: bool,
    /// Whether the latest policies count everywhere, to show what they would do.
    pub skips_gates: bool,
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
        let approved = subject.approved.filter(|_| !self.skips_gates);
        let latest = self
            .catalog
            .candidates(subject.labels)
            .filter(|policy| approved.is_none() || !policy.is_gated());
        let mut all: Vec<_> = latest.filter(|policy| self.selects(policy, subject)).collect();
        if let Some(approved @ [_, ..]) = approved {
            all.extend(approved.iter().map(|version| &version.policy));
            all.sort_by_key(|policy| (policy.priority, &policy.name));
        }
        all.into_iter()
    }

    pub(super) fn selects(&self, policy: &Policy, subject: &Subject<'_>) -> bool {
        policy.selects(subject, &self.cluster) && !self.is_own(subject)
    }

    /// The latest versions of the gated policies for a pod or container.
    pub(super) fn gated(&self, subject: &Subject<'_>) -> Vec<Version> {
        let gated = self
            .catalog
            .candidates(subject.labels)
            .filter(|policy| policy.is_gated() && self.selects(policy, subject));
        gated.filter_map(|policy| self.catalog.version(&policy.name)).collect()
    }

    /// The app that a pod is a member of.
    pub fn app(&self, subject: &Subject<'_>) -> Option<(&Id, &App)> {
        let member = Member::of(subject.labels)?;
        let mut namespaces = member.namespaces(subject.namespace, &self.system_catalog).into_iter();
        match namespaces
            .find_map(|namespace| self.catalog.find(Kind::App, namespace, member.app))?
        {
            (id, Object::App(app)) => Some((id, app)),
            _ => None,
        }
    }

    pub fn role(&self, subject: &Subject<'_>) -> Result<&Role, Status> {
        let why = |why: String| State::Unresolved.because(why);
        let member = Member::of(subject.labels)
            .ok_or_else(|| why("the pod is no member of a KubeDirector cluster".into()))?;
        let (id, app) = self.app(subject).ok_or_else(|| {
            let namespaces =
                member.namespaces(subject.namespace, &self.system_catalog).join(" or ");
            why(format!("no KubeDirectorApp {} is known in {namespaces}", member.app))
        })?;
        app.roles.get(member.role).ok_or_else(|| why(format!("{id} has no role {}", member.role)))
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
        let names: Vec<_> = (0..specs.len()).map(|n| format!("p{n}")).collect();
        let policies: Vec<_> = names
            .iter()
            .zip(specs)
            .map(|(name, spec)| (Kind::Policy, name.as_str(), *spec))
            .collect();
        Self {
            node: Arc::new(node),
            catalog: Catalog::example(&policies),
            cluster: Arc::default(),
            links: Links::default(),
            koordinator: Conventions::Ignored,
            pause: None,
            audit: false,
            reports_runtime: false,
            own_pod: None,
            system_catalog: "kubedirector".into(),
            awaits_apps: false,
            skips_gates: false,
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
            level: cgwarden_model::identity::Level::Container("app"),
            approved: None,
        }
    }
}
