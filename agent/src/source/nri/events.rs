//! Converts NRI's events to runtime events, and the engine's replies to NRI's adjustments.

use std::time::{Duration, Instant};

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
        Engine, cri, flush,
        hooks::{self, HookReply},
    },
    ledger::{ContainerInfo, PodInfo, RuntimeEvent, Stage, Via},
    source::{
        call::{Call, Sandbox, bounded},
        cri::{Cri, Stored},
    },
};

/// What an NRI event reports about a pod or a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    PodStarted,
    PodStopped,
    PodResized,
    Creating,
    Container(Stage),
}

/// The method name of each event. An event's number in NRI is its position in this list, counted
/// from 1.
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
    /// How long a reply may wait for a write or for a CRI query.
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
    /// Handles one event. Returns the payload of the reply, or the reason why a policy refuses the
    /// container.
    pub async fn handle(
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
        let requested = match kind {
            EventKind::Container(Stage::Updating) => resources::read(linux_resources, self.is_v1()),
            _ => self.stored_resources(&container),
        };
        let event = match kind {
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
                    let (name, resources) = (bounded(&container.name), Some(requested.clone()));
                    RuntimeEvent::Creating { pod, name, attempt: 0, id: Some(id), resources }
                })
            }
            EventKind::Container(stage) => match call.valid(ContainerId::new(&container.id)) {
                Some(id) => {
                    let info = container_info(id, pod, &container, requested.clone());
                    Some(RuntimeEvent::Container(stage, self.complete_info(stage, info).await))
                }
                None => None,
            },
        };
        let reply = call.finish(self.engine, event, self.reply_timeout).await?;
        Ok(match kind {
            EventKind::Creating => adjustment(&requested, reply).encode_to_vec(),
            EventKind::Container(Stage::Updating) => {
                update(container.id, &requested, reply).encode_to_vec()
            }
            _ => Vec::new(),
        })
    }

    /// Completes a container's description for its stage. NRI shows neither unified values nor huge
    /// pages, so those of a new container come from a CRI query.
    async fn complete_info(&self, stage: Stage, info: ContainerInfo) -> ContainerInfo {
        match stage {
            Stage::Starting => {
                let stored =
                    tokio::time::timeout(self.reply_timeout, self.cri.stored(&info.id)).await;
                let stored = stored.ok().flatten().unwrap_or_else(|| {
                    cri::query_all_later(self.engine);
                    Stored::default()
                });
                ContainerInfo {
                    resources: stored.resources.or(info.resources),
                    created: stored.created,
                    subgroup: stored.subgroup.or(info.subgroup),
                    ..info
                }
            }
            Stage::Stopped => ContainerInfo { resources: None, ..info },
            _ => info,
        }
    }

    /// Passes the containers that existed before the plugin connected to the engine.
    pub async fn synchronize(
        &self,
        SynchronizeRequest { pods, containers, .. }: &SynchronizeRequest,
    ) {
        let found = containers.iter().filter_map(|container| {
            let stage = match container.state() {
                ContainerState::ContainerCreated => Stage::Starting,
                ContainerState::ContainerRunning | ContainerState::ContainerPaused => Stage::Found,
                _ => return None,
            };
            let pod = pods.iter().find(|pod| pod.id == container.pod_sandbox_id)?;
            let (id, pod) =
                (ContainerId::new(&container.id).ok()?, sandbox(pod).pod_info(&mut Vec::new()));
            Some((stage, container_info(id, pod, container, self.stored_resources(container))))
        });
        hooks::handle_all(self.engine, Via::Nri, &found.collect::<Vec<_>>());
        // The commit goes on even if the reply cannot wait for it.
        let timeout = self.reply_timeout.min(self.engine.config().hook_timeout);
        let _ = flush::stored(self.engine, Instant::now(), timeout).await;
    }

    fn is_v1(&self) -> bool {
        self.engine.tree().has_memory_on_v1()
    }

    fn stored_resources(&self, container: &Container) -> Resources {
        let linux = container.linux.clone().unwrap_or_default();
        let oom_score_adj = linux.oom_score_adj.unwrap_or_default().value;
        Resources { oom_score_adj, ..resources::read(linux.resources, self.is_v1()) }
    }
}

fn container_info(
    id: ContainerId,
    pod: Option<PodInfo>,
    container: &Container,
    resources: Resources,
) -> ContainerInfo {
    let restarts = container.annotations.get("io.kubernetes.container.restartCount");
    let attempt = restarts.and_then(|count| count.parse().ok()).unwrap_or(0);
    let name = bounded(&container.name);
    let subgroup = container.annotations.get("run.oci.systemd.subgroup").cloned();
    ContainerInfo { id, pod, name, attempt, resources: Some(resources), created: None, subgroup }
}

fn adjustment(
    requested: &Resources,
    HookReply { resources, inject, .. }: HookReply,
) -> CreateContainerResponse {
    let linux = resources.map(|edited| LinuxContainerAdjustment {
        oom_score_adj: resources::changed(requested.oom_score_adj, edited.oom_score_adj),
        resources: Some(resources::edits(requested, edited)),
    });
    let env = inject.env.into_iter().map(|(key, value)| KeyValue { key, value }).collect();
    let adjust = ContainerAdjustment { annotations: inject.annotations, env, linux };
    let adjust = if adjust == ContainerAdjustment::default() { None } else { Some(adjust) };
    CreateContainerResponse { adjust, update: Vec::new() }
}

fn update(
    container_id: String,
    requested: &Resources,
    reply: HookReply,
) -> UpdateContainerResponse {
    let update = reply.resources.map(|edited| ContainerUpdate {
        container_id,
        linux: Some(LinuxContainerUpdate { resources: Some(resources::edits(requested, edited)) }),
        ignore_failure: true,
    });
    UpdateContainerResponse { update: update.into_iter().collect() }
}
