//! Pods, containers, their lifecycle and their claims. No I/O; the clock is passed in.

mod approval;
mod container;
mod fact;
mod files;
mod frozen;
mod kill;
mod oom;
mod ownership;
mod pod;
mod resolve;
mod runtime;
mod transition;
mod unit;
mod wanted;
mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use self::{
    approval::Approvals,
    container::Container,
    fact::{ContainerFact, Fact, PodFact, PodObject, Stage, Via},
    frozen::Frozen,
    kill::Kill,
    ownership::{Hold, Operators, Owner, amount_of},
    pod::{Creation, Pod},
    runtime::Runtime,
    transition::{Phase, Step, Transition},
    unit::{Question, Retry, Sighting, Track, Unit, WindowKind},
    wanted::{Local, Want, Wanted},
    world::{Conventions, Links, Pause, World},
};
use cgwarden_model::{
    identity::{ContainerId, ManagedId, Name, PodUid},
    setting::{Curve, Settings},
};

/// A point on the monotonic clock, which counts from boot and so outlasts the agent.
pub type Time = Duration;

/// The most ended containers that are remembered. Each keeps its metric series alive.
const MAX_ENDED: usize = 10_000;

/// Everything that the agent knows of this node's pods.
#[derive(Debug, Default)]
pub struct Ledger {
    pods: BTreeMap<PodUid, Pod>,
    /// Each one's pod is in `pods`.
    containers: BTreeMap<ContainerId, Container>,
    /// Containers that are gone, for late hooks and OOM kills.
    ended: BTreeMap<ContainerId, Ended>,
    /// What changed since it was last stored.
    unsaved: BTreeSet<ManagedId>,
    /// The curve that the runtime was last seen to use.
    curve: Option<Curve>,
    curve_is_unsaved: bool,
}

/// What is kept of a container for a while after its cgroup is gone.
#[derive(Debug)]
pub struct Ended {
    pub name: Name,
    /// The memory limits that it last had.
    pub limits: Settings,
    until: Time,
}

impl Ledger {
    /// Takes up stored records. What happened to their cgroups since is not known.
    pub fn restore(pods: Vec<Pod>, containers: Vec<Container>, curve: Option<Curve>) -> Self {
        let mut ledger = Self { curve, ..Self::default() };
        ledger.pods = pods.into_iter().map(|pod| (pod.uid.clone(), pod)).collect();
        for mut container in containers {
            container.unit.after_downtime = true;
            if ledger.pods.contains_key(&container.pod) {
                ledger.add_container(container);
            }
        }
        ledger.unsaved.clear();
        ledger
    }

    pub fn pods(&self) -> impl ExactSizeIterator<Item = &Pod> {
        self.pods.values()
    }

    pub fn containers(&self) -> impl ExactSizeIterator<Item = &Container> {
        self.containers.values()
    }

    /// Pods first.
    pub fn unit_ids(&self) -> Vec<ManagedId> {
        let pods = self.pods.keys().cloned().map(ManagedId::Pod);
        pods.chain(self.containers.keys().cloned().map(ManagedId::Container)).collect()
    }

    /// A pod and then its containers. Empty if it is not known.
    pub fn family_ids(&self, uid: &PodUid) -> Vec<ManagedId> {
        let Some(pod) = self.pods.get(uid) else { return Vec::new() };
        [ManagedId::Pod(uid.clone())]
            .into_iter()
            .chain(pod.containers.iter().cloned().map(ManagedId::Container))
            .collect()
    }

    pub fn pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.pods.get(uid)
    }

    pub fn container(&self, id: &str) -> Option<&Container> {
        self.containers.get(id)
    }

    pub fn containers_of<'a>(
        &'a self,
        pod: &'a Pod,
    ) -> impl DoubleEndedIterator<Item = &'a Container> {
        pod.containers.iter().filter_map(|id| self.containers.get(id))
    }

    pub fn ended(&self, id: &str) -> Option<&Ended> {
        self.ended.get(id)
    }

    /// The pod, and the container if `id` is one.
    pub fn family(&self, id: &ManagedId) -> Option<(&Pod, Option<&Container>)> {
        match id {
            ManagedId::Pod(uid) => Some((self.pods.get(uid)?, None)),
            ManagedId::Container(id) => {
                let container = self.containers.get(id)?;
                Some((self.pods.get(&container.pod)?, Some(container)))
            }
        }
    }

    pub fn unit(&self, id: &ManagedId) -> Option<&Unit> {
        match id {
            ManagedId::Pod(uid) => self.pods.get(uid).map(|pod| &pod.unit),
            ManagedId::Container(id) => self.containers.get(id).map(|container| &container.unit),
        }
    }

    pub fn name(&self, id: &ManagedId) -> Name {
        self.family(id).map(|(pod, container)| pod.name_of(container)).unwrap_or_default()
    }

    /// For a change that is to be stored.
    pub fn edit_pod(&mut self, uid: &PodUid) -> Option<&mut Pod> {
        self.unsaved.insert(ManagedId::Pod(uid.clone()));
        self.pods.get_mut(uid)
    }

    /// For a change that is to be stored.
    pub fn edit_container(&mut self, id: &ContainerId) -> Option<&mut Container> {
        self.unsaved.insert(ManagedId::Container(id.clone()));
        self.containers.get_mut(id)
    }

    /// Call [`Self::mark_unsaved`] if a stored field changes.
    pub fn pod_mut(&mut self, uid: &PodUid) -> Option<&mut Pod> {
        self.pods.get_mut(uid)
    }

    /// Call [`Self::mark_unsaved`] if a stored field changes.
    pub fn container_mut(&mut self, id: &ContainerId) -> Option<&mut Container> {
        self.containers.get_mut(id)
    }

    /// Call [`Self::mark_unsaved`] if a stored field changes.
    pub fn unit_mut(&mut self, id: &ManagedId) -> Option<&mut Unit> {
        match id {
            ManagedId::Pod(uid) => self.pods.get_mut(uid).map(|pod| &mut pod.unit),
            ManagedId::Container(id) => {
                self.containers.get_mut(id).map(|container| &mut container.unit)
            }
        }
    }

    pub fn mark_unsaved(&mut self, id: ManagedId) {
        self.unsaved.insert(id);
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty() || self.curve_is_unsaved
    }

    pub fn take_unsaved(&mut self) -> BTreeSet<ManagedId> {
        std::mem::take(&mut self.unsaved)
    }

    pub fn curve(&self) -> Curve {
        self.curve.unwrap_or_default()
    }

    /// A sighting that is not `certain` only counts while there is no other.
    pub fn learn_curve(&mut self, curve: Curve, certain: bool) {
        if self.curve.is_none_or(|known| certain && known != curve) {
            (self.curve, self.curve_is_unsaved) = (Some(curve), true);
        }
    }

    pub fn take_unsaved_curve(&mut self) -> Option<Curve> {
        self.curve.filter(|_| std::mem::take(&mut self.curve_is_unsaved))
    }

    /// Notes what a hook says of a pod. True if that was news.
    pub fn learn_pod(&mut self, fact: &PodFact, now: Time) -> bool {
        let mut is_new = false;
        let pod = self.pods.entry(fact.uid.clone()).or_insert_with(|| {
            is_new = true;
            Pod::new(fact.uid.clone(), now)
        });
        let changed = pod.learn(fact) || is_new;
        if changed {
            self.mark_unsaved(ManagedId::Pod(fact.uid.clone()));
        }
        changed
    }

    /// Its pod must be known.
    pub fn add_container(&mut self, container: Container) {
        let id = container.id.clone();
        if let Some(pod) = self.pods.get_mut(&container.pod) {
            pod.containers.push(id.clone());
            self.ended.remove(&id);
            self.containers.insert(id.clone(), container);
            self.mark_unsaved(ManagedId::Container(id));
        }
    }

    /// Forgets all but its name and memory limits, which are kept `until` then.
    pub fn end_container(&mut self, id: &ContainerId, until: Time) -> Option<&Ended> {
        let container = self.containers.remove(id)?;
        self.mark_unsaved(ManagedId::Container(id.clone()));
        let pod = self.pods.get_mut(&container.pod)?;
        pod.containers.retain(|other| other != id);
        if self.ended.len() >= MAX_ENDED {
            // Ids are random, so this is any of them.
            self.ended.pop_first();
        }
        let ended = Ended {
            name: pod.name_of(Some(&container)),
            limits: container.unit.memory_limits(),
            until,
        };
        Some(self.ended.entry(id.clone()).insert_entry(ended).into_mut())
    }

    /// Its containers must have ended.
    pub fn end_pod(&mut self, uid: &PodUid) {
        self.pods.remove(uid);
        self.mark_unsaved(ManagedId::Pod(uid.clone()));
    }

    /// Forgets the names whose time is up, and says when the next one's is.
    pub fn expire(&mut self, now: Time) -> Option<Time> {
        self.ended.retain(|_, ended| ended.until > now);
        self.ended.values().map(|ended| ended.until).min()
    }

    /// The names that are in use or still remembered.
    pub fn container_names(&self) -> impl Iterator<Item = Name> {
        let live = self.containers.keys().map(|id| self.name(&ManagedId::Container(id.clone())));
        live.chain(self.ended.values().map(|ended| ended.name.clone()))
    }
}
