//! A read-only CRI client. It finds the containers that no hook reported, and queries the runtime's
//! values when an update may have been missed.

mod info;

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use cgwarden_model::{
    identity::{ContainerId, Name},
    setting::Resources,
};
use cgwarden_proto::cri::{
    ContainerFilter, ContainerState, ContainerStateValue, ContainerStatusRequest,
    ListContainersRequest, ListPodSandboxRequest, runtime_service_client::RuntimeServiceClient,
};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use self::info::Info;
use super::{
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

/// The largest message that the client accepts, which is also containerd's limit.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the client lists new containers while NRI is not connected.
const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// The shortest time between two rounds of CRI queries, so that a process which keeps overwriting a
/// setting does not put load on the runtime.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(100);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(2));

const CONTAINER_RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));

type Client = RuntimeServiceClient<Channel>;

pub struct Cri {
    engine: Engine,
    paths: Vec<PathBuf>,
    client: RefCell<Option<Client>>,
    /// The containers whose last query failed, with the number of failures and the next try's time.
    failing: RefCell<HashMap<ContainerId, (u32, Instant)>>,
}

/// What the runtime has stored about one container.
#[derive(Default)]
pub struct Stored {
    pub is_running: bool,
    pub resources: Option<Resources>,
    pub created: Option<Resources>,
}

impl Cri {
    /// Creates a client for the first of `paths` that exists. The socket may appear at any time.
    pub fn new(engine: Engine, paths: Vec<PathBuf>) -> Self {
        cri::set_has_cri(&engine, socket::first_present(&paths).is_some());
        Self { engine, paths, client: RefCell::default(), failing: RefCell::default() }
    }

    fn client(&self) -> Option<Client> {
        let mut client = self.client.borrow_mut();
        if client.is_none() {
            *client = Some(connect(socket::first_present(&self.paths)?)?);
            cri::set_has_cri(&self.engine, true);
        }
        client.clone()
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
            if let Some(client) = self.client() {
                let failure = self.run_queries(client, queries, started_at).await.err();
                self.engine.metrics().connected("cri", failure.is_none());
                may_have_missed_update = failure.is_some();
                failures = if may_have_missed_update { failures.saturating_add(1) } else { 0 };
                if let Some(status) = failure {
                    (delay, next_poll) = (RETRY.delay(failures), Instant::now());
                    self.client.take();
                    if failures == 1 {
                        let message =
                            format!("cannot ask the runtime over CRI: {}", status.message());
                        self.engine.warn(Name::default(), message);
                    }
                }
            }
            on_round_done();
            sleep(delay).await;
            // The next round starts on a request or at the next poll, so the timeout is not an
            // error.
            let retries =
                self.failing.borrow().values().map(|(_, at)| *at).fold(next_poll, Instant::min);
            let _ = timeout_at(retries, cri::wait_for_request(&self.engine)).await;
        }
    }

    async fn run_queries(
        &self,
        mut client: Client,
        queries: CriRequest,
        started_at: Time,
    ) -> Result<(), Status> {
        let unnamed = |id| ContainerInfo {
            id,
            pod: None,
            name: String::new(),
            attempt: 0,
            resources: None,
            created: None,
        };
        let mut containers: Vec<_> = queries.containers.into_iter().map(unnamed).collect();
        if queries.all || queries.list_unknown {
            containers.extend(self.list(&mut client, queries.all).await?);
        }
        let (mut found, mut result) = (Vec::new(), Ok(()));
        for container in containers {
            match stored(&mut client, &container.id).await {
                Ok(Stored { is_running: false, .. }) => {
                    _ = self.failing.borrow_mut().remove(&container.id)
                }
                Ok(Stored { resources, created, .. }) => {
                    found.push((Stage::Found, ContainerInfo { resources, created, ..container }));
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
        let state = Some(ContainerStateValue { state: ContainerState::ContainerRunning.into() });
        let request = ListContainersRequest { filter: Some(ContainerFilter { state }) };
        let listed = client.list_containers(request).await?.into_inner().containers.into_iter();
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
            Some(ContainerInfo { id, pod, name, attempt, resources: None, created: None })
        });
        Ok(containers.collect())
    }

    /// Queries what the runtime has stored about a container. Returns `None` if the query fails.
    pub async fn stored(&self, id: &ContainerId) -> Option<Stored> {
        stored(&mut self.client()?, id).await.ok()
    }
}

/// Returns how many containers the runtime at `path` has.
pub async fn count_containers(path: &Path) -> Result<usize, Status> {
    let mut client =
        connect(path).ok_or_else(|| Status::invalid_argument("that is no socket's path"))?;
    Ok(client
        .list_containers(ListContainersRequest::default())
        .await?
        .into_inner()
        .containers
        .len())
}

fn connect(path: &Path) -> Option<Client> {
    let channel = Endpoint::try_from(format!("unix://{}", path.display()))
        .ok()?
        .timeout(CALL_TIMEOUT)
        .connect_lazy();
    Some(Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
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
        created: info.created(),
    })
}
