//! Everything outside a pod that decides which values are desired for it.

use std::sync::Arc;

use cgwarden_model::{
    identity::PodUid,
    policy::{
        self, App, Catalog, Id, Inject, Kind, Manager, Member, NodeInfo, Object, Policy, Role,
        Subject, Version, koordinator::Koordinator,
    },
    setting::{Curve, Limit, Node, State, Status},
};

use crate::{
    clock::Time,
    plan::{Connections, Mode, Pause, PlanContext},
};

/// The machine, the documents in force, the Node object and the agent's mode.
///
/// Changing a stored part marks the context as unsaved. After any change, resolve the cgroups again.
#[derive(Clone, Debug)]
pub struct NodeContext {
    options: NodeOptions,
    node: Arc<Node>,
    catalog: Catalog,
    cluster: Arc<NodeInfo>,
    /// The pause that an operator asked for. A pause from `--mode` hides it.
    asked_pause: Option<Pause>,
    connections: Connections,
    /// Whether the cluster may have KubeDirector apps that have not been listed yet.
    awaits_apps: bool,
    /// Whether the latest version of a gated policy counts at once, to show what it would do.
    skips_gates: bool,
    is_unsaved: bool,
}

/// The parts of a [`NodeContext`] that the agent's flags fix.
#[derive(Clone, Debug, Default)]
pub struct NodeOptions {
    /// Its pause is the one that `--mode` sets, which `cgwarden resume` cannot end.
    pub mode: Mode,
    pub has_kubernetes: bool,
    pub koordinator: Conventions,
    /// The agent's own pod, which no policy selects.
    pub own_pod: Option<PodUid>,
    /// The namespace of KubeDirector's system catalog.
    pub system_catalog: Arc<str>,
    pub max_protected: MaxProtected,
}

/// The most `memory.min` that all claims on the node get together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxProtected {
    Bytes(Limit),
    /// A percentage of the allocatable memory.
    Percent(u64),
}

impl Default for MaxProtected {
    fn default() -> Self {
        Self::Percent(50)
    }
}

/// Whether Koordinator's labels and annotations count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Conventions {
    #[default]
    Ignored,
    Followed,
    FollowedWithNumaMemory,
}

fn denies(policy: &Policy) -> bool {
    policy.on_foreign_write == policy::OnForeignWrite::Deny
}

impl NodeContext {
    pub fn new(
        options: NodeOptions,
        node: Arc<Node>,
        catalog: Catalog,
        cluster: NodeInfo,
        asked_pause: Option<Pause>,
    ) -> Self {
        Self {
            connections: Connections {
                kubernetes: options.has_kubernetes,
                ..Connections::default()
            },
            awaits_apps: options.has_kubernetes,
            skips_gates: options.mode.audit,
            options,
            node,
            catalog,
            cluster: Arc::new(cluster),
            asked_pause,
            is_unsaved: false,
        }
    }

    /// Returns a copy in which these documents are enforced at once, for `cgwarden diff`.
    pub fn as_if_enforcing(&self, catalog: Catalog, node: Node) -> Self {
        let mut copy = Self {
            catalog,
            node: node.into(),
            asked_pause: None,
            skips_gates: true,
            ..self.clone()
        };
        copy.options.mode = Mode { audit: false, pause: None, ..self.options.mode };
        copy
    }

    pub fn options(&self) -> &NodeOptions {
        &self.options
    }

    /// Returns the mode in force, with the pause that an operator asked for.
    pub fn mode(&self) -> Mode {
        Mode { pause: self.options.mode.pause.or(self.asked_pause), ..self.options.mode }
    }

    pub fn plan_context(&self, curve: Curve, now: Time) -> PlanContext<'_> {
        PlanContext {
            node: &self.node,
            mode: self.mode(),
            connections: self.connections,
            curve,
            now,
            closes_window: false,
            unsettled_above: &[],
        }
    }

    /// Ends the boosts, and the derived claims that could block a resize while the agent is away.
    pub fn begin_stop(&mut self) {
        self.options.mode.is_stopping = true;
    }

    /// Returns the cap on the node's total `memory.min`, in bytes. Without the Kubernetes API, all of
    /// the machine's memory counts as allocatable.
    pub(super) fn max_protected(&self) -> u64 {
        let allocatable = Limit::new(self.cluster.allocatable_memory.unwrap_or(self.node.memory));
        let most = match self.options.max_protected {
            MaxProtected::Bytes(bytes) => bytes,
            MaxProtected::Percent(percent) => allocatable.scale(percent, 100),
        };
        most.amount().unwrap_or(u64::MAX)
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Replaces the facts about the machine, and returns whether they changed.
    pub fn set_node(&mut self, node: Node) -> bool {
        let changed = *self.node != node;
        if changed {
            self.node = Arc::new(node);
        }
        changed
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Puts other documents in force, and returns the old ones.
    pub fn replace_catalog(&mut self, catalog: Catalog) -> Catalog {
        self.is_unsaved |= !self.catalog.stored().eq(catalog.stored());
        std::mem::replace(&mut self.catalog, catalog)
    }

    /// Lets an app's edit or deletion take effect, which has waited for the app's members to end.
    pub fn release_app(&mut self, id: &Id) {
        self.catalog.release(id);
        self.is_unsaved = true;
    }

    /// Returns what the Kubernetes API last said of this node.
    pub fn cluster(&self) -> &Arc<NodeInfo> {
        &self.cluster
    }

    /// Replaces what is known of the Node object, and returns whether it changed.
    pub fn set_cluster(&mut self, cluster: NodeInfo) -> bool {
        let changed = *self.cluster != cluster;
        if changed {
            (self.cluster, self.is_unsaved) = (Arc::new(cluster), true);
        }
        changed
    }

    pub fn asked_pause(&self) -> Option<Pause> {
        self.asked_pause
    }

    /// Sets the pause that an operator asks for. A restore replaces a pause from `--mode` too.
    pub fn set_asked_pause(&mut self, pause: Option<Pause>) {
        if pause == Some(Pause::Restored) && self.options.mode.pause.is_some() {
            self.options.mode.pause = pause;
        }
        (self.asked_pause, self.is_unsaved) = (pause, true);
    }

    pub fn connections(&self) -> Connections {
        self.connections
    }

    pub fn edit_connections(&mut self) -> &mut Connections {
        &mut self.connections
    }

    pub(super) fn awaits_apps(&self) -> bool {
        self.awaits_apps
    }

    /// Notes that the cluster's apps have been listed, and returns whether that is the first time.
    pub fn note_apps_listed(&mut self) -> bool {
        std::mem::take(&mut self.awaits_apps)
    }

    pub(super) fn skips_gates(&self) -> bool {
        self.skips_gates
    }

    pub fn has_unsaved(&self) -> bool {
        self.is_unsaved
    }

    /// Has the context stored again, because the database has been replaced.
    pub fn mark_unsaved(&mut self) {
        self.is_unsaved = true;
    }

    /// Returns whether a stored part has changed since the last call.
    pub fn take_unsaved(&mut self) -> bool {
        std::mem::take(&mut self.is_unsaved)
    }

    /// Returns the policies that select a pod or container, the lowest first.
    pub(super) fn selecting<'a>(
        &'a self,
        subject: &'a Subject<'_>,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Policy>> {
        let approved = if self.skips_gates { None } else { subject.approved };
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

    pub fn selects(&self, policy: &Policy, subject: &Subject<'_>) -> bool {
        policy.selects(subject, &self.cluster) && !self.is_own(subject)
    }

    /// Returns the latest versions of the gated policies that select a pod or container.
    pub(super) fn gated(&self, subject: &Subject<'_>) -> Vec<Version> {
        let gated = self
            .catalog
            .candidates(subject.labels)
            .filter(|policy| policy.is_gated() && self.selects(policy, subject));
        gated.filter_map(|policy| self.catalog.version(&policy.name)).collect()
    }

    /// Returns the KubeDirector app that a pod is a member of.
    pub fn app(&self, subject: &Subject<'_>) -> Option<(&Id, &App)> {
        let member = Member::of(subject.labels)?;
        let mut namespaces =
            member.namespaces(subject.namespace, &self.options.system_catalog).into_iter();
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
                member.namespaces(subject.namespace, &self.options.system_catalog).join(" or ");
            why(format!("no KubeDirectorApp {} is known in {namespaces}", member.app))
        })?;
        app.roles.get(member.role).ok_or_else(|| why(format!("{id} has no role {}", member.role)))
    }

    /// Returns the selecting policies that are not audited, the lowest first.
    pub fn enforcing<'a>(
        &'a self,
        subject: &'a Subject<'_>,
    ) -> impl Iterator<Item = &'a Arc<Policy>> {
        self.selecting(subject).filter(|policy| !self.audits(policy))
    }

    /// Returns the enforcing policies that say `onForeignWrite: Deny`.
    pub fn denying(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.catalog.policies().iter().filter(|policy| denies(policy) && !self.audits(policy))
    }

    /// Returns the highest of those that selects a container.
    pub(super) fn denied_by(&self, subject: &Subject<'_>) -> Option<Arc<str>> {
        self.catalog.candidates(subject.labels).find(|policy| denies(policy))?;
        let policy = self.enforcing(subject).filter(|policy| denies(policy)).last()?;
        Some(Arc::clone(&policy.name))
    }

    /// Whether a policy's claims are only reported.
    pub fn audits(&self, policy: &Policy) -> bool {
        self.options.mode.audit || policy.mode == policy::Mode::Audit
    }

    /// Returns what is added to a new pod or container. For each name the highest policy wins.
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
                if self.options.mode.audit {
                    return None;
                }
                let koordinator = self.koordinator(subject)?;
                Some((Manager::Koordinator, koordinator.oom_score_adj()?))
            })
    }

    pub(super) fn koordinator<'a>(&'a self, subject: &'a Subject<'a>) -> Option<Koordinator<'a>> {
        let binds_memory = self.options.koordinator == Conventions::FollowedWithNumaMemory;
        let applies = self.options.koordinator != Conventions::Ignored && !self.is_own(subject);
        applies.then(|| Koordinator { subject, node: &self.cluster, binds_memory })
    }

    pub(super) fn is_own(&self, subject: &Subject<'_>) -> bool {
        self.options.own_pod.as_ref().is_some_and(|own| own.as_str() == subject.uid)
    }
}
