//! The list of components.

use std::collections::{BTreeMap, HashMap};

use cgwarden_model::identity::ManagedId;

use super::{
    cri_queries::CriQueries, denials::Denials, journal::Journal, locations::Locations,
    lost_events::LostEvents, oom_tracker::OomTracker, policy_status::PolicyStatus,
    readiness::Readiness, reclaims::Reclaims, resolver::Resolver, rollouts::Rollouts,
    schedule::Schedule, stalls::Stalls, systemd_sync::SystemdSync,
};
use crate::{
    claims::NodeContext,
    clock::{Clock, Time},
    engine::config::Config,
    ledger::{Ledger, Pod, PodObject},
    plan::RepairEntries,
};

/// This node's Pod objects, by namespace and name.
pub type PodObjects = BTreeMap<(String, String), PodObject>;

/// Returns a pod's object from the Kubernetes API, if the agent has seen it.
pub fn object_of<'a>(pod: &Pod, objects: &'a PodObjects) -> Option<&'a PodObject> {
    // The name has to match as well as the uid, because a static pod's uid comes from an annotation.
    objects.get(&(pod.namespace.clone(), pod.name.clone())).filter(|object| object.uid == pod.uid)
}

/// Everything under the engine's lock. It has no behaviour of its own: a flow takes it apart, and
/// passes on the components that each step needs.
pub struct State {
    pub ledger: Ledger,
    pub context: NodeContext,
    pub locations: Locations,
    pub repair_entries: HashMap<ManagedId, RepairEntries>,
    pub denials: Denials,
    pub schedule: Schedule,
    pub journal: Journal,
    pub oom: OomTracker,
    pub reclaims: Reclaims,
    pub stalls: Stalls,
    pub systemd: SystemdSync,
    pub cri: CriQueries,
    pub policy_status: PolicyStatus,
    pub rollouts: Rollouts,
    pub readiness: Readiness,
    pub lost_events: LostEvents,
    /// A Pod object can arrive before its pod's first hook.
    pub pod_objects: PodObjects,
}

impl State {
    /// `anchor` is the id of the hierarchy in which a missing directory means that its owner has ended.
    pub fn new(
        ledger: Ledger,
        context: NodeContext,
        schedule: Schedule,
        anchor: u64,
        config: &Config,
        clock: Clock,
    ) -> Self {
        Self {
            ledger,
            context,
            locations: Locations::new(anchor),
            schedule,
            repair_entries: HashMap::new(),
            denials: Denials::default(),
            journal: Journal::default(),
            oom: OomTracker::default(),
            reclaims: Reclaims::default(),
            stalls: Stalls::default(),
            systemd: SystemdSync::new(!config.systemd_sockets.is_empty()),
            cri: CriQueries::default(),
            policy_status: PolicyStatus::default(),
            rollouts: Rollouts::new(config.rollout_settle, clock),
            readiness: Readiness::default(),
            lost_events: LostEvents::default(),
            pod_objects: PodObjects::new(),
        }
    }

    /// Borrows the components that take part in working out desired values.
    pub fn resolver(&mut self, now: Time) -> Resolver<'_> {
        let Self { ledger, context, schedule, journal, policy_status, rollouts, .. } = self;
        Resolver { ledger, context, schedule, journal, policy_status, rollouts, now }
    }
}
