//! Plays the runtime's side of NRI, for versions and faults that the node guest's containerd does not have.

use std::os::unix::net::UnixListener;

use cgwarden_proto::nri::{
    self, ConfigureRequest, ConfigureResponse, ContainerRequest, ContainerState,
    CreateContainerResponse, LinuxCpu, LinuxMemory, LinuxResources, OptionalInt64,
    RegisterPluginRequest, Request, StateChangeEvent, Status, SynchronizeRequest,
    SynchronizeResponse, UpdateContainerResponse,
};
use prost::Message;

use super::{
    Agent, Container, Resources,
    runtime::overlay,
    ttrpc::{TO_PLUGIN, TO_RUNTIME, Ttrpc},
    wait_for,
};

/// The events that an old runtime sends as `StateChange`, with their numbers.
const STATE_CHANGES: [(&str, i32); 8] = [
    ("RunPodSandbox", 1),
    ("StopPodSandbox", 2),
    ("RemovePodSandbox", 3),
    ("PostCreateContainer", 5),
    ("StartContainer", 6),
    ("PostStartContainer", 7),
    ("PostUpdateContainer", 9),
    ("RemoveContainer", 11),
];

pub const BEFORE_0_7: &str = "0.6";

/// The socket, with the name of the runtime that listens there.
pub struct NriSocket(UnixListener, &'static str);

/// One connection from the agent's NRI plugin.
pub struct Nri {
    pub link: Ttrpc,
    /// The bit mask of the events that the plugin subscribed to.
    pub mask: i32,
    is_old: bool,
}

impl NriSocket {
    pub fn open(agent: &Agent) -> Self {
        let listener = UnixListener::bind(agent.folder.join("nri.sock")).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener, "containerd")
    }

    pub fn named(self, runtime_name: &'static str) -> Self {
        Self(self.0, runtime_name)
    }

    /// Accepts the plugin and runs the handshake up to Configure. An empty `nri_version` stands for
    /// NRI before 0.12, which does not send one, and [`BEFORE_0_7`] for one that sends no timeout either.
    pub fn configure(&self, nri_version: &str) -> Nri {
        let mut link = Ttrpc::new(wait_for("the plugin to connect", || self.0.accept()).0);
        let (stream, call, body) = link.receive().unwrap();
        let request = Request::decode(&body[..]).unwrap();
        let plugin = RegisterPluginRequest::decode(&request.payload[..]).unwrap();
        assert_eq!(
            (stream, request.method.as_str(), plugin.plugin_idx.len()),
            (TO_RUNTIME, "RegisterPlugin", 2)
        );
        let has_timeout = nri_version != BEFORE_0_7;
        let nri_version = if has_timeout { nri_version } else { "" };
        let configure = ConfigureRequest {
            runtime_name: self.1.into(),
            runtime_version: "2.2.7".into(),
            // Under emulation the usual 2 s would make each scenario a race.
            request_timeout: if has_timeout { 15_000 } else { 0 },
            nri_version: nri_version.into(),
        };
        link.request(TO_PLUGIN, "Configure", &configure);
        link.respond(TO_RUNTIME, call, Vec::new());
        let mask = link.reply::<ConfigureResponse>().unwrap().events;
        Nri { link, mask, is_old: nri_version.is_empty() }
    }

    /// Runs the whole handshake, and reports these containers as running.
    pub fn connect(&self, nri_version: &str, running: &[&Container<'_>]) -> Nri {
        let mut nri = self.configure(nri_version);
        let requests = running.iter().map(|container| message(container));
        let (pods, containers) =
            requests.map(|request| (request.pod.unwrap(), request.container.unwrap())).unzip();
        nri.synchronize(&SynchronizeRequest { pods, containers, more: false });
        nri
    }
}

impl Nri {
    pub fn synchronize(&mut self, chunk: &SynchronizeRequest) {
        self.link.request(TO_PLUGIN, "Synchronize", chunk);
        assert_eq!(
            self.link.reply(),
            Ok(SynchronizeResponse { update: Vec::new(), more: chunk.more })
        );
    }

    pub fn tell(&mut self, event: &str, container: &Container<'_>) {
        let ContainerRequest { pod, container, .. } = message(container);
        let container = container.filter(|_| event.ends_with("Container"));
        match STATE_CHANGES.iter().find(|(name, _)| self.is_old && *name == event) {
            Some((_, event)) => self.link.request(
                TO_PLUGIN,
                "StateChange",
                &StateChangeEvent { event: *event, pod, container },
            ),
            None => self.link.request(
                TO_PLUGIN,
                event,
                &ContainerRequest { pod, container, linux_resources: None },
            ),
        }
        self.link.reply::<()>().unwrap();
    }

    /// Sends `CreateContainer`, and applies the plugin's adjustments to the container.
    pub fn create(
        &mut self,
        container: &mut Container<'_>,
    ) -> Result<nri::ContainerAdjustment, Status> {
        self.link.request(TO_PLUGIN, "CreateContainer", &message(container));
        let CreateContainerResponse { adjust, update } = self.link.reply()?;
        assert_eq!(update, []);
        let adjust = adjust.unwrap_or_default();
        apply(
            container,
            adjust.linux.clone().and_then(|linux| linux.resources).unwrap_or_default(),
        );
        Ok(adjust)
    }

    /// Creates the container's cgroup and sends the events that precede the start of its process.
    pub fn make(&mut self, container: &Container<'_>) {
        self.tell("PostCreateContainer", container);
        container.make();
        self.tell("StartContainer", container);
    }

    pub fn start(&mut self, container: &mut Container<'_>) -> nri::ContainerAdjustment {
        let adjustment = self.create(container).unwrap();
        self.make(container);
        container.spawn();
        self.tell("PostStartContainer", container);
        container.wait_for_window();
        adjustment
    }

    /// Sends `UpdateContainer`, and returns the plugin's edits.
    pub fn ask_to_update(
        &mut self,
        container: &Container<'_>,
        update: &Resources,
    ) -> LinuxResources {
        let linux_resources =
            Some(LinuxResources { unified: update.unified.clone(), ..shown(update) });
        self.link.request(
            TO_PLUGIN,
            "UpdateContainer",
            &ContainerRequest { linux_resources, ..message(container) },
        );
        let mut updates = self.link.reply::<UpdateContainerResponse>().unwrap().update;
        assert!(
            updates.len() <= 1
                && updates
                    .iter()
                    .all(|ours| ours.ignore_failure && ours.container_id == container.id)
        );
        updates.pop().and_then(|ours| ours.linux?.resources).unwrap_or_default()
    }

    /// Runs a whole update, and returns the plugin's edits to it.
    pub fn update(&mut self, container: &mut Container<'_>, update: &Resources) -> LinuxResources {
        let edits = self.ask_to_update(container, update);
        overlay(container.request.container_resources.as_mut().unwrap(), update);
        apply(container, edits.clone());
        container.rewrite(false);
        self.tell("PostUpdateContainer", container);
        container.wait_for_window();
        edits
    }
}

/// Converts resources to the form that NRI shows a plugin. Every number is present, as 0 if it is
/// unset. Unified values and huge pages are left out.
fn shown(resources: &Resources) -> LinuxResources {
    let number = |value| Some(OptionalInt64 { value });
    let cpu = LinuxCpu {
        shares: number(resources.cpu_shares),
        quota: number(resources.cpu_quota),
        period: number(resources.cpu_period),
        cpus: resources.cpuset_cpus.clone(),
        mems: resources.cpuset_mems.clone(),
    };
    let memory = LinuxMemory {
        limit: number(resources.memory_limit_in_bytes),
        swap: number(resources.memory_swap_limit_in_bytes),
    };
    LinuxResources { memory: Some(memory), cpu: Some(cpu), ..LinuxResources::default() }
}

fn apply(container: &mut Container<'_>, edits: LinuxResources) {
    overlay(container.request.container_resources.as_mut().unwrap(), &to_resources(edits));
}

/// Reads a plugin's edits as the runtimes do. They ignore the swap field, and set memory plus swap
/// to the memory limit.
pub(super) fn to_resources(edits: LinuxResources) -> Resources {
    let number = |number: Option<OptionalInt64>| number.unwrap_or_default().value;
    let (cpu, memory) =
        (edits.cpu.unwrap_or_default(), number(edits.memory.unwrap_or_default().limit));
    Resources {
        cpu_shares: number(cpu.shares),
        cpu_quota: number(cpu.quota),
        cpu_period: number(cpu.period),
        cpuset_cpus: cpu.cpus,
        memory_limit_in_bytes: memory,
        memory_swap_limit_in_bytes: memory,
        unified: edits.unified,
        ..Resources::default()
    }
}

pub fn message(container: &Container<'_>) -> ContainerRequest {
    let (request, resources) = (&container.request, container.resources());
    let meta = request.pod_meta.clone().unwrap();
    let pod = nri::PodSandbox {
        id: format!("sandbox-{}", meta.uid),
        name: meta.name,
        uid: meta.uid,
        namespace: meta.namespace,
        labels: request.pod_labels.clone(),
        annotations: request.pod_annotations.clone(),
        runtime_handler: String::new(),
        linux: Some(nri::LinuxPodSandbox {
            cgroup_parent: request.pod_cgroup_parent.clone(),
            ..Default::default()
        }),
    };
    let oom_score_adj = Some(OptionalInt64 { value: resources.oom_score_adj });
    let container = nri::Container {
        id: container.id.clone(),
        pod_sandbox_id: pod.id.clone(),
        name: request.container_meta.clone().unwrap().name,
        state: ContainerState::ContainerRunning.into(),
        linux: Some(nri::LinuxContainer { resources: Some(shown(resources)), oom_score_adj }),
        ..Default::default()
    };
    ContainerRequest { pod: Some(pod), container: Some(container), linux_resources: None }
}
