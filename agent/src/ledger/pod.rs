//! A pod. It is its uid, however many sandboxes it goes through.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cgwarden_model::{
    identity::{ContainerId, Name, PodPath, PodUid},
    policy::{Annotations, PodSpec, Subject},
    setting::Settings,
};
use serde::{Deserialize, Serialize};

use super::{
    Container, Operators, PodFact, PodObject, Runtime, Time, Transition, Unit, WindowKind,
};

/// How long a creation is remembered if no container with that name starts.
const CREATION_EXPIRY: Duration = Duration::from_mins(10);
/// Kubelet makes a pod's containers one after another, so older ones than these have failed.
const MAX_CREATIONS: usize = 128;

#[derive(Debug, Serialize, Deserialize)]
pub struct Pod {
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub annotations: Annotations,
    /// Once this is known, the labels and annotations are the Kubernetes API's too.
    #[serde(default)]
    pub spec: Option<PodSpec>,
    pub runtime_handler: Option<String>,
    pub path: Option<PodPath>,
    /// Whether its directory has ever been seen.
    pub seen: bool,
    /// The sandbox request's resources and overhead, which are shown and never written.
    pub sandbox_resources: Settings,
    pub sandbox_overhead: Settings,
    creations: Vec<Creation>,
    #[serde(default)]
    pub operators: Operators,
    /// Until when, by container name. The empty name is the whole pod.
    #[serde(default)]
    pub pauses: BTreeMap<String, Time>,
    /// By policy.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub transitions: BTreeMap<Arc<str>, Transition>,
    /// Whether it has earned its readiness gate since the agent started.
    #[serde(skip)]
    pub is_checked: bool,
    pub unit: Unit,
    #[serde(skip)]
    pub containers: Vec<ContainerId>,
}

/// A container that the runtime was told how to make, and has not made yet.
#[derive(Debug, Serialize, Deserialize)]
pub struct Creation {
    pub name: String,
    pub attempt: u32,
    /// Only NRI knows it this early.
    #[serde(default)]
    pub id: Option<ContainerId>,
    pub runtime: Runtime,
    pub time: Time,
}

impl Pod {
    pub(super) fn new(uid: PodUid, now: Time) -> Self {
        let mut unit = Unit::default();
        unit.open(WindowKind::Start, now);
        Self {
            uid,
            namespace: String::new(),
            name: String::new(),
            labels: BTreeMap::new(),
            annotations: Annotations::default(),
            spec: None,
            runtime_handler: None,
            path: None,
            seen: false,
            sandbox_resources: Settings::new(),
            sandbox_overhead: Settings::new(),
            creations: Vec::new(),
            operators: Operators::default(),
            pauses: BTreeMap::new(),
            transitions: BTreeMap::new(),
            is_checked: false,
            unit,
            containers: Vec::new(),
        }
    }

    /// Fills in what is still unknown. Later hooks only repeat the first, with our own additions.
    pub(super) fn learn(&mut self, fact: &PodFact) -> bool {
        fn fill<T: Clone + Default + PartialEq>(known: &mut T, told: &T) -> bool {
            let is_news = *known == T::default() && known != told;
            if is_news {
                known.clone_from(told);
            }
            is_news
        }
        [
            fill(&mut self.namespace, &fact.namespace),
            fill(&mut self.name, &fact.name),
            self.spec.is_none() && fill(&mut self.labels, &fact.labels),
            self.spec.is_none() && fill(&mut self.annotations, &fact.annotations),
            fill(&mut self.runtime_handler, &fact.runtime_handler),
            fill(&mut self.path, &fact.path),
        ]
        .contains(&true)
    }

    /// Takes in the pod's object. True if that was news.
    pub fn update(&mut self, object: &PodObject) -> bool {
        // Kubelet adds these to the sandbox, and selectors may use them.
        let kubelets = self.labels.iter().filter(|(name, _)| name.starts_with("io.kubernetes."));
        let labels = object
            .labels
            .iter()
            .chain(kubelets)
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        let is_news = self.labels != labels
            || self.annotations != object.annotations
            || self.spec.as_ref() != Some(&object.spec);
        (self.labels, self.annotations, self.spec) =
            (labels, object.annotations.clone(), Some(object.spec.clone()));
        is_news
    }

    pub fn subject<'a>(&'a self, container: Option<&'a str>) -> Subject<'a> {
        Subject {
            uid: self.uid.as_str(),
            namespace: &self.namespace,
            labels: &self.labels,
            annotations: &self.annotations,
            spec: self.spec.as_ref(),
            qos: self.path.as_ref().map(PodPath::qos),
            runtime_handler: self.runtime_handler.as_deref(),
            level: container.map_or(
                cgwarden_model::identity::Level::Pod,
                cgwarden_model::identity::Level::Container,
            ),
            approved: None,
        }
    }

    /// A running container, or else the pod's own cgroup, under the policies approved for it.
    pub fn running<'a>(&'a self, container: Option<&'a Container>) -> Subject<'a> {
        let unit = self.unit_of(container);
        Subject {
            approved: Some(&unit.approvals.versions),
            ..self.subject(container.map(|container| &*container.name))
        }
    }

    /// That container's, or else its own.
    pub fn unit_of<'a>(&'a self, container: Option<&'a Container>) -> &'a Unit {
        container.map_or(&self.unit, |container| &container.unit)
    }

    pub fn is_paused(&self, container: Option<&str>) -> bool {
        [Some(""), container].into_iter().flatten().any(|name| self.pauses.contains_key(name))
    }

    pub fn name_of(&self, container: Option<&Container>) -> Name {
        Name {
            namespace: Some(self.namespace.clone()),
            pod: Some(self.name.clone()),
            container: container.map(|container| container.name.clone()),
            uid: Some(self.uid.clone()),
            id: container.map(|container| container.id.clone()),
        }
    }

    /// A creation that fails is followed by no hook, so a newer one of that name replaces it.
    pub fn expect(&mut self, creation: Creation) {
        self.creations
            .retain(|old| old.name != creation.name && old.time + CREATION_EXPIRY > creation.time);
        self.creations.drain(..self.creations.len().saturating_sub(MAX_CREATIONS - 1));
        self.creations.push(creation);
    }

    pub fn creations(&self) -> impl Iterator<Item = &Creation> {
        self.creations.iter()
    }

    /// Gives its id to the creation that the proxy has just told of. False if there is none.
    pub fn identify(&mut self, name: &str, id: &ContainerId) -> bool {
        let creation = self.creations.iter_mut().find(|c| c.name == name && c.id.is_none());
        creation.map(|creation| creation.id = Some(id.clone())).is_some()
    }

    pub fn take_creation(
        &mut self,
        id: &ContainerId,
        name: &str,
        attempt: u32,
    ) -> Option<Creation> {
        let is_it = |creation: &Creation| match &creation.id {
            Some(known) => known == id,
            None => creation.name == name && creation.attempt == attempt,
        };
        let index = self.creations.iter().position(is_it)?;
        Some(self.creations.remove(index))
    }
}
