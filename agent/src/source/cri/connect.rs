//! Finds the runtime that kubelet uses, among the sockets that a node may have.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use cgwarden_proto::cri::{
    ContainerFilter, ContainerState, ContainerStateValue, ListContainersRequest, VersionRequest,
    runtime_service_client::RuntimeServiceClient,
};
use futures_util::future::join_all;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

use crate::source::socket;

/// The largest message that the client accepts, which is also containerd's limit.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) type Client = RuntimeServiceClient<Channel>;

/// A runtime that has answered.
#[derive(Clone)]
pub struct Runtime {
    pub(super) client: Client,
    pub path: PathBuf,
    /// What it calls itself, such as `containerd` or `cri-o`.
    pub name: String,
    /// How many running containers it had.
    pub containers: usize,
}

/// No socket has answered. This holds each path that was tried, with what happened there.
#[derive(Debug, thiserror::Error)]
#[error("no runtime answers over CRI; name its socket with --cri-socket. Tried: {}", .0.join("; "))]
pub struct NoRuntime(Vec<String>);

/// Returns the runtime with the most running containers, and of two with equally many the earlier.
///
/// A node can have a socket that is left over, or a second runtime that kubelet does not use.
pub async fn find_runtime(paths: &[PathBuf]) -> Result<Runtime, NoRuntime> {
    let (mut answered, mut failures) = (Vec::new(), Vec::new());
    for (path, result) in paths.iter().zip(join_all(paths.iter().map(|path| ask(path))).await) {
        match result {
            Ok(runtime) => answered.push(runtime),
            Err(status) => failures.push(format!("{} ({})", path.display(), status.message())),
        }
    }
    answered.into_iter().rev().max_by_key(|runtime| runtime.containers).ok_or(NoRuntime(failures))
}

async fn ask(path: &Path) -> Result<Runtime, Status> {
    if !socket::is_present(path) {
        return Err(Status::not_found("no socket"));
    }
    let endpoint = Endpoint::try_from(format!("unix://{}", path.display()))
        .map_err(|error| Status::invalid_argument(error.to_string()))?;
    let channel = endpoint.timeout(CALL_TIMEOUT).connect_lazy();
    let mut client = Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let name = client.version(VersionRequest {}).await?.into_inner().runtime_name;
    let containers = client.list_containers(running()).await?.into_inner().containers.len();
    Ok(Runtime { client, path: path.into(), name, containers })
}

/// Returns the request for the running containers.
pub(super) fn running() -> ListContainersRequest {
    let state = Some(ContainerStateValue { state: ContainerState::ContainerRunning.into() });
    ListContainersRequest { filter: Some(ContainerFilter { state }) }
}
