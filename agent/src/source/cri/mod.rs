//! A read-only CRI client. It finds the containers that no hook reported, and queries the runtime's
//! values when an update may have been missed.

mod connect;
mod info;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    convert::Infallible,
    path::PathBuf,
    time::Duration,
};

use cgwarden_model::{
    identity::{ContainerId, Name},
    setting::Resources,
};
use cgwarden_proto::cri::{ContainerState, ContainerStatusRequest, ListPodSandboxRequest};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Code, Status};

pub use self::connect::{Runtime, find_runtime};
use self::{
    connect::{Client, NoRuntime},
    info::Info,
};
use super::{
    awaited_socket::AwaitedSocket,
    call::{Sandbox, bounded},
    socket,
    wire::from_wire,
};
use crate::{
    backoff::Backoff,
    clock::Time,
    engine::{Engine, cri, hooks, state::CriRequest},
    ledger::{ContainerInfo, Stage, Via},
};

/// How often the client lists new containers while NRI is not connected.
const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// The shortest time between two rounds of CRI queries, so that a process which keeps overwriting a
/// setting does not put load on the runtime.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(100);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(2));

const NO_RESOURCES: &str = "the runtime reports no resources over CRI, as cri-dockerd does; for a container that no hook has told of, \
    kubelet's values are not kept and a percentage of them has no effect";

const CONTAINER_RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));

pub struct Cri {
    engine: Engine,
    socket: AwaitedSocket,
    runtime: RefCell<Option<Runtime>>,
    /// Whether the agent has warned that the runtime reports no resources.
    has_warned_of_no_resources: Cell<bool>,
    /// The containers whose last query failed, with the number of failures and the next try's time.
    failing: RefCell<HashMap<ContainerId, (u32, Instant)>>,
}

/// What the runtime has stored about one container.
#[derive(Default)]
pub struct Stored {
    pub is_running: bool,
    pub resources: Option<Resources>,
    pub created: Option<Resources>,
    pub subgroup: Option<String>,
}

impl Cri {
    /// Creates a client for the runtime at one of `paths`. Its socket may appear at any time.
    pub fn new(engine: Engine, paths: Vec<PathBuf>) -> Self {
        cri::set_has_cri(&engine, socket::first_present(&paths).is_some());
        let (runtime, failing, has_warned_of_no_resources) = Default::default();
        Self {
            engine,
            socket: AwaitedSocket::new(paths),
            runtime,
            has_warned_of_no_resources,
            failing,
        }
    }

    async fn client(&self) -> Result<Client, NoRuntime> {
        // A runtime that had no containers may be the wrong one, if the node has another.
        let has_rival =
            || self.socket.paths().iter().filter(|path| socket::is_present(path)).count() > 1;
        let known = self.runtime.borrow().clone();
        if let Some(runtime) = known.filter(|runtime| runtime.containers > 0 || !has_rival()) {
            return Ok(runtime.client);
        }
        let runtime = find_runtime(self.socket.paths()).await?;
        cri::set_has_cri(&self.engine, true);
        cri::set_runtime_name(&self.engine, &runtime.name);
        Ok(self.runtime.borrow_mut().insert(runtime).client.clone())
    }

    /// Runs the CRI queries that the engine requests, and never returns. Calls `on_round_done`
    /// after each round.
    pub async fn run(&self, mut on_round_done: impl FnMut()) -> Infallible {
        let (mut may_have_missed_update, mut failures) = (true, 0_u32);
        let mut next_poll = Instant::now();
        loop {
            let (mut queries, started_at) = cri::take_request(&self.engine);
            queries.all |= may_have_missed_update;
            if next_poll <= Instant::now() {
                queries.list_unknown |= !self.engine.read(|state| state.context.connections().nri);
                next_poll = Instant::now() + POLL_INTERVAL;
            }
            for (id, _) in self.failing.borrow().iter().filter(|(_, (_, at))| *at <= Instant::now())
            {
                // Only a list has the pod of a container that the engine does not know yet.
                queries.list_unknown |= !cri::is_known(&self.engine, id);
                queries.containers.insert(id.clone());
            }
            let mut delay = MIN_QUERY_INTERVAL;
            if !self.socket.paths().is_empty() {
                let failure = match self.client().await {
                    Ok(client) => {
                        self.run_queries(client, queries, started_at).await.err().map(|status| {
                            format!("cannot ask the runtime over CRI: {}", status.message())
                        })
                    }
                    Err(error) => Some(error.to_string()),
                };
                let has_had_socket = self.engine.read(|state| state.context.connections().cri);
                if has_had_socket {
                    self.engine.metrics().connected("cri", failure.is_none());
                }
                may_have_missed_update = failure.is_some();
                failures = if may_have_missed_update { failures.saturating_add(1) } else { 0 };
                if let Some(message) = failure {
                    // On a node that has never had a socket, the next poll is soon enough.
                    if has_had_socket {
                        (delay, next_poll) = (RETRY.delay(failures), Instant::now());
                    }
                    self.runtime.take();
                    if failures == 1 {
                        self.engine.warn(Name::default(), message);
                    }
                }
            }
            on_round_done();
            sleep(delay).await;
            self.wait_for_round(next_poll, may_have_missed_update).await;
        }
    }

    /// Waits for a request, a retry or the next poll. While NRI tells of new containers there is no
    /// poll, and neither is there on a node that has never had a socket.
    async fn wait_for_round(&self, next_poll: Instant, has_failed: bool) {
        let connections = self.engine.read(|state| state.context.connections());
        let lacks_socket = !connections.cri && socket::first_present(self.socket.paths()).is_none();
        let polls = !lacks_socket && (has_failed || !connections.nri);
        let retry = self.failing.borrow().values().map(|(_, at)| *at).min();
        let due = retry.into_iter().chain(polls.then_some(next_poll)).min();
        tokio::select! {
            () = cri::wait_for_request(&self.engine) => {}
            () = self.socket.wait(), if lacks_socket => {}
            () = sleep_until(due.unwrap_or(next_poll)), if due.is_some() => {}
        }
    }

    async fn run_queries(
        &self,
        mut client: Client,
        queries: CriRequest,
        started_at: Time,
    ) -> Result<(), Status> {
        let mut containers: Vec<_> =
            queries.containers.into_iter().map(ContainerInfo::new).collect();
        if queries.all || queries.list_unknown {
            containers.extend(self.list(&mut client, queries.all).await?);
        }
        let (mut found, mut result) = (Vec::new(), Ok(()));
        for container in containers {
            match stored(&mut client, &container.id).await {
                Ok(Stored { is_running: false, .. }) => {
                    _ = self.failing.borrow_mut().remove(&container.id)
                }
                Ok(Stored { resources, created, subgroup, .. }) => {
                    if resources.is_none() && !self.has_warned_of_no_resources.replace(true) {
                        self.engine.warn(Name::default(), NO_RESOURCES.into());
                    }
                    let info = ContainerInfo { resources, created, subgroup, ..container };
                    found.push((Stage::Found, info));
                }
                // The transport gives a source to its own errors, and those would hit every container.
                Err(status)
                    if std::error::Error::source(&status)
                        .is_some_and(|_| status.code() != Code::Cancelled) =>
                {
                    result = Err(status);
                    break;
                }
                Err(status) => self.note_failure(container.id, &status),
            }
        }
        for (_, container) in &found {
            self.failing.borrow_mut().remove(&container.id);
        }
        hooks::handle_all(&self.engine, Via::Cri { asked_at: started_at }, &found);
        result
    }

    /// Warns once about a container that the runtime cannot describe, and has it asked about again.
    fn note_failure(&self, id: ContainerId, status: &Status) {
        let message =
            format!("cannot ask the runtime over CRI about container {id}: {}", status.message());
        let mut failing = self.failing.borrow_mut();
        let (failures, retry_at) = failing.entry(id).or_insert((0, Instant::now()));
        *failures += 1;
        *retry_at = Instant::now() + CONTAINER_RETRY.delay(*failures);
        if *failures == 1 {
            self.engine.warn(Name::default(), message);
        }
    }

    /// Lists the running containers. Unless `all` is set, it leaves out those that the engine
    /// already knows.
    async fn list(&self, client: &mut Client, all: bool) -> Result<Vec<ContainerInfo>, Status> {
        let listed =
            client.list_containers(connect::running()).await?.into_inner().containers.into_iter();
        let listed =
            listed.filter_map(|container| Some((ContainerId::new(&container.id).ok()?, container)));
        let selected: Vec<_> =
            listed.filter(|(id, _)| all || !cri::is_known(&self.engine, id)).collect();
        if selected.is_empty() {
            return Ok(Vec::new());
        }
        let sandboxes = client.list_pod_sandbox(ListPodSandboxRequest {}).await?.into_inner().items;
        let sandboxes: HashMap<_, _> =
            sandboxes.iter().map(|sandbox| (&sandbox.id, sandbox)).collect();
        let containers = selected.into_iter().filter_map(|(id, container)| {
            let pod = sandboxes.get(&container.pod_sandbox_id)?;
            let sandbox = Sandbox::new(pod.metadata.as_ref()?, &pod.labels, &pod.annotations, "");
            let pod = Sandbox { handler: Some(&pod.runtime_handler), ..sandbox }
                .pod_info(&mut Vec::new());
            let metadata = container.metadata?;
            let (name, attempt) = (bounded(&metadata.name), metadata.attempt);
            Some(ContainerInfo { pod, name, attempt, ..ContainerInfo::new(id) })
        });
        Ok(containers.collect())
    }

    /// Queries what the runtime has stored about a container. Returns `None` if the query fails.
    pub async fn stored(&self, id: &ContainerId) -> Option<Stored> {
        stored(&mut self.client().await.ok()?, id).await.ok()
    }
}

async fn stored(client: &mut Client, id: &ContainerId) -> Result<Stored, Status> {
    let request = ContainerStatusRequest { container_id: id.to_string(), verbose: true };
    let response = match client.container_status(request).await {
        // The container has been removed, or is being removed.
        Err(status) if status.code() == Code::NotFound => return Ok(Stored::default()),
        response => response?.into_inner(),
    };
    let status = response.status.unwrap_or_default();
    let info = response.info.get("info").map(|json| Info::parse(json)).unwrap_or_default();
    Ok(Stored {
        is_running: status.state() == ContainerState::ContainerRunning,
        // Until its first update, containerd's status leaves out what NRI plugins adjusted.
        resources: info.stored().or_else(|| status.resources?.linux.map(from_wire)),
        subgroup: info.subgroup(),
        created: info.created(),
    })
}
