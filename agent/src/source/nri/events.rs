//! From NRI's events to facts, and from answers to adjustments.

use std::time::Duration;

use cgwarden_model::{identity::ContainerId, setting::Resources};
use cgwarden_proto::nri::{
    Container, ContainerAdjustment, ContainerRequest, ContainerState, ContainerUpdate,
    CreateContainerResponse, KeyValue, LinuxContainerAdjustment, LinuxContainerUpdate, PodSandbox,
    SynchronizeRequest, UpdateContainerResponse,
};
use prost::Message;

use super::resources;
use crate::{
    engine::{
        Engine, cri,
        hooks::{self, HookReply},
    },
    ledger::{ContainerInfo, PodInfo, RuntimeEvent, Stage, Via},
    source::{
        call::{Call, Sandbox, bounded},
        cri::{Cri, Stored},
    },
};

/// What an event tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    PodStarted,
    PodStopped,
    PodResized,
    Creating,
    Container(Stage),
}

/// Each event's method. Its number is its place here, from 1.
pub const EVENTS: [(&str, EventKind); 13] = [
    ("RunPodSandbox", EventKind::PodStarted),
    ("StopPodSandbox", EventKind::PodStopped),
    ("RemovePodSandbox", EventKind::PodStopped),
    ("CreateContainer", EventKind::Creating),
    ("PostCreateContainer", EventKind::Container(Stage::Starting)),
    ("StartContainer", EventKind::Container(Stage::Configured)),
    ("PostStartContainer", EventKind::Container(Stage::Started)),
    ("UpdateContainer", EventKind::Container(Stage::Updating)),
    ("PostUpdateContainer", EventKind::Container(Stage::Updated)),
    ("StopContainer", EventKind::Container(Stage::Stopped)),
    ("RemoveContainer", EventKind::Container(Stage::Stopped)),
    ("UpdatePodSandbox", EventKind::PodResized),
    ("PostUpdatePodSandbox", EventKind::PodResized),
];

pub struct Events<'a> {
    pub engine: &'a Engine,
    pub cri: &'a Cri,
    /// How long a reply may wait for a write, or for the runtime's other socket.
    pub reply_timeout: Duration,
}

fn sandbox(pod: &PodSandbox) -> Sandbox<'_> {
    Sandbox {
        uid: &pod.uid,
        namespace: &pod.namespace,
        name: &pod.name,
        labels: &pod.labels,
        annotations: &pod.annotations,
        parent: pod.linux.as_ref().map_or("", |linux| &linux.cgroup_parent),
        handler: Some(&pod.runtime_handler),
    }
}

impl Events<'_> {
    /// The reply's payload, or why a policy refuses the container.
    pub async fn answer(
        &self,
        (hook, kind): (&'static str, EventKind),
        request: ContainerRequest,
    ) -> Result<Vec<u8>, String> {
        let ContainerRequest { pod: wire_pod, container, linux_resources } = request;
        let sandbox = wire_pod.as_ref().map(sandbox);
        let mut call =
            Call::new(Via::Nri, hook, sandbox, container.as_ref().map(|c| c.name.as_str()));
        // A container can outlast the runtime's record of its pod.
        let pod =
            if kind == EventKind::Container(Stage::Stopped) { None } else { call.pod(sandbox) };
        let container = container.unwrap_or_default();
        let asked = match kind {
            EventKind::Container(Stage::Updating) => resources::read(linux_resources, self.is_v1()),
            _ => self.stored(&container),
        };
        let fact = match kind {
            EventKind::PodStarted => {
                let linux = wire_pod.and_then(|pod| pod.linux).unwrap_or_default();
                let resources = resources::read(linux.pod_resources, self.is_v1());
                let overhead = resources::read(linux.pod_overhead, self.is_v1());
                pod.map(|pod| RuntimeEvent::PodStarting { pod, resources, overhead })
            }
            EventKind::PodStopped => pod.map(|pod| RuntimeEvent::PodStopped(pod.uid)),
            EventKind::PodResized => pod.map(|pod| RuntimeEvent::PodResizing(pod.uid)),
            EventKind::Creating => {
                pod.zip(call.valid(ContainerId::new(&container.id))).map(|(pod, id)| {
                    let (name, resources) = (bounded(&container.name), Some(asked.clone()));
                    RuntimeEvent::Creating { pod, name, attempt: 0, id: Some(id), resources }
                })
            }
            EventKind::Container(stage) => match call.valid(ContainerId::new(&container.id)) {
                Some(id) => {
                    let fact = fact(id, pod, &container, asked.clone());
                    Some(RuntimeEvent::Container(stage, self.completed(stage, fact).await))
                }
                None => None,
            },
        };
        let answer = call.finish(self.engine, fact, self.reply_timeout).await?;
        Ok(match kind {
            EventKind::Creating => adjustment(&asked, answer).encode_to_vec(),
            EventKind::Container(Stage::Updating) => {
                update(container.id, &asked, answer).encode_to_vec()
            }
            _ => Vec::new(),
        })
    }

    /// NRI shows neither unified values nor huge pages, so a new container's are asked of CRI.
    async fn completed(&self, stage: Stage, fact: ContainerInfo) -> ContainerInfo {
        match stage {
            Stage::Starting => {
                let stored =
                    tokio::time::timeout(self.reply_timeout, self.cri.stored(&fact.id)).await;
                let stored = stored.ok().flatten().unwrap_or_else(|| {
                    cri::query_all_later(self.engine);
                    Stored::default()
                });
                ContainerInfo {
                    resources: stored.resources.or(fact.resources),
                    created: stored.created,
                    ..fact
                }
            }
            Stage::Stopped => ContainerInfo { resources: None, ..fact },
            _ => fact,
        }
    }

    /// Takes in the containers that were there before we connected.
    pub async fn synchronize(
        &self,
        SynchronizeRequest { pods, containers, .. }: &SynchronizeRequest,
    ) {
        let facts = containers.iter().filter_map(|container| {
            let stage = match container.state() {
                ContainerState::ContainerCreated => Stage::Starting,
                ContainerState::ContainerRunning | ContainerState::ContainerPaused => Stage::Found,
                _ => return None,
            };
            let pod = pods.iter().find(|pod| pod.id == container.pod_sandbox_id)?;
            let (id, pod) =
                (ContainerId::new(&container.id).ok()?, sandbox(pod).fact(&mut Vec::new()));
            Some((stage, fact(id, pod, container, self.stored(container))))
        });
        hooks::handle_all(self.engine, Via::Nri, &facts.collect::<Vec<_>>());
        // The commit goes on even if the reply cannot wait for it.
        let _ = tokio::time::timeout(self.reply_timeout, self.engine.commit().done()).await;
    }

    fn is_v1(&self) -> bool {
        self.engine.tree().has_memory_on_v1()
    }

    fn stored(&self, container: &Container) -> Resources {
        let linux = container.linux.clone().unwrap_or_default();
        let oom_score_adj = linux.oom_score_adj.unwrap_or_default().value;
        Resources { oom_score_adj, ..resources::read(linux.resources, self.is_v1()) }
    }
}

fn fact(
    id: ContainerId,
    pod: Option<PodInfo>,
    container: &Container,
    resources: Resources,
) -> ContainerInfo {
    let restarts = container.annotations.get("io.kubernetes.container.restartCount");
    let attempt = restarts.and_then(|count| count.parse().ok()).unwrap_or(0);
    let name = bounded(&container.name);
    ContainerInfo { id, pod, name, attempt, resources: Some(resources), created: None }
}

fn adjustment(
    asked: &Resources,
    HookReply { resources, inject, .. }: HookReply,
) -> CreateContainerResponse {
    let linux = resources.map(|edited| LinuxContainerAdjustment {
        oom_score_adj: resources::changed(asked.oom_score_adj, edited.oom_score_adj),
        resources: Some(resources::edits(asked, edited)),
    });
    let env = inject.env.into_iter().map(|(key, value)| KeyValue { key, value }).collect();
    let adjust = ContainerAdjustment { annotations: inject.annotations, env, linux };
    let adjust = Some(adjust).filter(|adjust| *adjust != ContainerAdjustment::default());
    CreateContainerResponse { adjust, update: Vec::new() }
}

fn update(container_id: String, asked: &Resources, answer: HookReply) -> UpdateContainerResponse {
    let update = answer.resources.map(|edited| ContainerUpdate {
        container_id,
        linux: Some(LinuxContainerUpdate { resources: Some(resources::edits(asked, edited)) }),
        ignore_failure: true,
    });
    UpdateContainerResponse { update: update.into_iter().collect() }
}
