//! From NRI's events to facts, and from answers to adjustments.

use std::time::Duration;

use cgwarden_model::{
    identity::ContainerId,
    setting::{File, Resources},
};
use cgwarden_proto::nri::{
    Container, ContainerAdjustment, ContainerRequest, ContainerState, ContainerUpdate,
    CreateContainerResponse, KeyValue, LinuxContainerAdjustment, LinuxContainerUpdate, PodSandbox,
    SynchronizeRequest, UpdateContainerResponse,
};
use prost::Message;

use super::resources;
use crate::{
    enforce::{Answer, Engine},
    ledger::{ContainerFact, Fact, PodFact, Stage, Via},
    source::{
        call::{Call, Sandbox, bounded},
        cri::{Cri, Stored},
    },
};

/// What an event tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    PodStarted,
    PodStopped,
    PodResized,
    Creating,
    Container(Stage),
}

/// Each event's method. Its number is its place here, from 1.
pub const EVENTS: [(&str, Step); 13] = [
    ("RunPodSandbox", Step::PodStarted),
    ("StopPodSandbox", Step::PodStopped),
    ("RemovePodSandbox", Step::PodStopped),
    ("CreateContainer", Step::Creating),
    ("PostCreateContainer", Step::Container(Stage::Starting)),
    ("StartContainer", Step::Container(Stage::Made)),
    ("PostStartContainer", Step::Container(Stage::Started)),
    ("UpdateContainer", Step::Container(Stage::Updating)),
    ("PostUpdateContainer", Step::Container(Stage::Updated)),
    ("StopContainer", Step::Container(Stage::Stopped)),
    ("RemoveContainer", Step::Container(Stage::Stopped)),
    ("UpdatePodSandbox", Step::PodResized),
    ("PostUpdatePodSandbox", Step::PodResized),
];

pub struct Events<'a> {
    pub engine: &'a Engine,
    pub cri: &'a Cri,
    /// How long a reply may wait for a write, or for the runtime's other socket.
    pub patience: Duration,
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
        (hook, step): (&'static str, Step),
        request: ContainerRequest,
    ) -> Result<Vec<u8>, String> {
        let ContainerRequest { pod: wire_pod, container, linux_resources } = request;
        let sandbox = wire_pod.as_ref().map(sandbox);
        let mut call =
            Call::new(Via::Nri, hook, sandbox, container.as_ref().map(|c| c.name.as_str()));
        // A container can outlast the runtime's record of its pod.
        let pod = if step == Step::Container(Stage::Stopped) { None } else { call.pod(sandbox) };
        let container = container.unwrap_or_default();
        let asked = match step {
            Step::Container(Stage::Updating) => resources::read(linux_resources, self.is_v1()),
            _ => self.stored(&container),
        };
        let fact = match step {
            Step::PodStarted => {
                let linux = wire_pod.and_then(|pod| pod.linux).unwrap_or_default();
                let resources = resources::read(linux.pod_resources, self.is_v1());
                let overhead = resources::read(linux.pod_overhead, self.is_v1());
                pod.map(|pod| Fact::PodStarting { pod, resources, overhead })
            }
            Step::PodStopped => pod.map(|pod| Fact::PodStopped(pod.uid)),
            Step::PodResized => pod.map(|pod| Fact::PodResizing(pod.uid)),
            Step::Creating => {
                pod.zip(call.valid(ContainerId::new(&container.id))).map(|(pod, id)| {
                    let (name, resources) = (bounded(&container.name), Some(asked.clone()));
                    Fact::Creating { pod, name, attempt: 0, id: Some(id), resources }
                })
            }
            Step::Container(stage) => match call.valid(ContainerId::new(&container.id)) {
                Some(id) => {
                    let fact = fact(id, pod, &container, asked.clone());
                    Some(Fact::Container(stage, self.completed(stage, fact).await))
                }
                None => None,
            },
        };
        let answer = call.finish(self.engine, fact, self.patience).await?;
        Ok(match step {
            Step::Creating => adjustment(&asked, answer).encode_to_vec(),
            Step::Container(Stage::Updating) => {
                update(container.id, &asked, answer).encode_to_vec()
            }
            _ => Vec::new(),
        })
    }

    /// NRI shows neither unified values nor huge pages, so a new container's are asked of CRI.
    async fn completed(&self, stage: Stage, fact: ContainerFact) -> ContainerFact {
        match stage {
            Stage::Starting => {
                let stored = tokio::time::timeout(self.patience, self.cri.stored(&fact.id)).await;
                let stored = stored.ok().flatten().unwrap_or_else(|| {
                    self.engine.ask_later();
                    Stored::default()
                });
                ContainerFact {
                    resources: stored.resources.or(fact.resources),
                    created: stored.created,
                    ..fact
                }
            }
            Stage::Stopped => ContainerFact { resources: None, ..fact },
            _ => fact,
        }
    }

    /// Takes in the containers that were there before we connected.
    pub fn synchronize(&self, SynchronizeRequest { pods, containers, .. }: &SynchronizeRequest) {
        let facts = containers.iter().filter_map(|container| {
            let stage = match container.state() {
                ContainerState::ContainerCreated => Stage::Starting,
                ContainerState::ContainerRunning | ContainerState::ContainerPaused => Stage::Found,
                _ => return None,
            };
            let pod = pods.iter().find(|pod| pod.id == container.pod_sandbox_id)?;
            let (id, pod) =
                (ContainerId::new(&container.id).ok()?, sandbox(pod).fact(&mut Vec::new()));
            Some(Fact::Container(stage, fact(id, pod, container, self.stored(container))))
        });
        self.engine.tell_all(Via::Nri, facts);
    }

    fn is_v1(&self) -> bool {
        self.engine.is_v1(File::MemoryMax)
    }

    fn stored(&self, container: &Container) -> Resources {
        let linux = container.linux.clone().unwrap_or_default();
        let oom_score_adj = linux.oom_score_adj.unwrap_or_default().value;
        Resources { oom_score_adj, ..resources::read(linux.resources, self.is_v1()) }
    }
}

fn fact(
    id: ContainerId,
    pod: Option<PodFact>,
    container: &Container,
    resources: Resources,
) -> ContainerFact {
    let restarts = container.annotations.get("io.kubernetes.container.restartCount");
    let attempt = restarts.and_then(|count| count.parse().ok()).unwrap_or(0);
    let name = bounded(&container.name);
    ContainerFact { id, pod, name, attempt, resources: Some(resources), created: None }
}

fn adjustment(
    asked: &Resources,
    Answer { resources, inject, .. }: Answer,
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

fn update(container_id: String, asked: &Resources, answer: Answer) -> UpdateContainerResponse {
    let update = answer.resources.map(|edited| ContainerUpdate {
        container_id,
        linux: Some(LinuxContainerUpdate { resources: Some(resources::edits(asked, edited)) }),
        ignore_failure: true,
    });
    UpdateContainerResponse { update: update.into_iter().collect() }
}
