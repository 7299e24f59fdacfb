//! A CRI server that lists the containers that a scenario stores in it.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use cgwarden_proto::{
    cri::{
        self, ContainerState, ContainerStatusRequest, ContainerStatusResponse,
        ListContainersRequest, ListContainersResponse, ListPodSandboxRequest,
        ListPodSandboxResponse,
        runtime_service_server::{RuntimeService, RuntimeServiceServer},
    },
    hooks::ContainerResourceHookRequest,
};
use serde_json::json;
use tonic::{Request, Response, Status};

use super::{Agent, Container, Resources};

#[derive(Clone, Default)]
pub struct Cri {
    /// The runtime that it plays: `containerd`, `cri-o` or `docker`.
    name: &'static str,
    /// Each container's current state, and the resources that it was created with.
    containers: Arc<Mutex<BTreeMap<String, (ContainerResourceHookRequest, Resources)>>>,
    status_queries: Arc<AtomicUsize>,
}

impl Cri {
    /// A value in every container's environment, which the agent must never log or store.
    pub const SECRET: &str = "hunter2";

    /// The server answers with an error for a container of this name.
    pub const BROKEN: &str = "broken";

    pub fn serve(agent: &Agent) -> Self {
        Self::serve_as("containerd", &agent.folder.join("cri.sock"))
    }

    pub fn serve_as(name: &'static str, path: &Path) -> Self {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let cri = Self { name, ..Self::default() };
        let socket = std::os::unix::net::UnixListener::bind(path).unwrap();
        socket.set_nonblocking(true).unwrap();
        let service = RuntimeServiceServer::new(cri.clone());
        thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
                async {
                    let calls = tokio_stream::wrappers::UnixListenerStream::new(
                        tokio::net::UnixListener::from_std(socket).unwrap(),
                    );
                    tonic::transport::Server::builder().serve_with_incoming(service, calls).await
                },
            )
        });
        cri
    }

    /// Lists a container as running, with the resources that it has now.
    pub fn store(&self, container: &Container<'_>) {
        let mut all = self.containers.lock().unwrap();
        let created = all
            .remove(&container.id)
            .map_or_else(|| container.resources().clone(), |(_, created)| created);
        all.insert(container.id.clone(), (container.request.clone(), created));
    }

    /// Returns how often the status of a container has been asked for.
    pub fn status_queries(&self) -> usize {
        self.status_queries.load(Ordering::Relaxed)
    }

    pub fn remove(&self, container: &Container<'_>) {
        self.containers.lock().unwrap().remove(&container.id);
    }

    fn list<T>(&self, item: impl Fn(&String, &ContainerResourceHookRequest) -> T) -> Vec<T> {
        self.containers.lock().unwrap().iter().map(|(id, (request, _))| item(id, request)).collect()
    }
}

/// Returns the OCI spec that CRI-O shows. It passes on the pod's annotations.
fn oci_spec(container: &ContainerResourceHookRequest) -> serde_json::Value {
    let given = container.container_resources.as_ref().unwrap();
    let memory = given.memory_limit_in_bytes;
    json!({
        "annotations": container.pod_annotations,
        "process": {"env": [format!("PASSWORD={}", Cri::SECRET)], "oomScoreAdj": given.oom_score_adj},
        "linux": {"resources": {
            "memory": {"limit": memory, "swap": given.memory_swap_limit_in_bytes.max(memory)},
            "cpu": {"shares": given.cpu_shares, "quota": given.cpu_quota, "period": given.cpu_period, "cpus": given.cpuset_cpus},
            "unified": given.unified,
        }},
    })
}

#[tonic::async_trait]
impl RuntimeService for Cri {
    async fn version(
        &self,
        _: Request<cri::VersionRequest>,
    ) -> Result<Response<cri::VersionResponse>, Status> {
        Ok(Response::new(cri::VersionResponse { runtime_name: self.name.into() }))
    }

    async fn list_pod_sandbox(
        &self,
        _: Request<ListPodSandboxRequest>,
    ) -> Result<Response<ListPodSandboxResponse>, Status> {
        let items = self.list(|id, request| cri::PodSandbox {
            id: format!("sandbox-{id}"),
            metadata: request.pod_meta.clone(),
            labels: request.pod_labels.clone(),
            ..Default::default()
        });
        Ok(Response::new(ListPodSandboxResponse { items }))
    }

    async fn list_containers(
        &self,
        _: Request<ListContainersRequest>,
    ) -> Result<Response<ListContainersResponse>, Status> {
        let containers = self.list(|id, request| cri::Container {
            id: id.clone(),
            pod_sandbox_id: format!("sandbox-{id}"),
            metadata: request
                .container_meta
                .clone()
                .map(|meta| cri::ContainerMetadata { name: meta.name, attempt: 0 }),
        });
        Ok(Response::new(ListContainersResponse { containers }))
    }

    async fn container_status(
        &self,
        request: Request<ContainerStatusRequest>,
    ) -> Result<Response<ContainerStatusResponse>, Status> {
        let found = self.containers.lock().unwrap().get(&request.get_ref().container_id).cloned();
        self.status_queries.fetch_add(1, Ordering::Relaxed);
        let (now, created) = found.ok_or_else(|| Status::not_found("no such container"))?;
        if now.container_meta.as_ref().is_some_and(|meta| meta.name == Self::BROKEN) {
            return Err(Status::internal("the shim is gone"));
        }
        let created = json!({
            "cpu_period": created.cpu_period,
            "cpu_quota": created.cpu_quota,
            "cpu_shares": created.cpu_shares,
            "memory_limit_in_bytes": created.memory_limit_in_bytes,
            "unified": created.unified,
        });
        let info = json!({"config": {"envs": [{"key": "PASSWORD", "value": Self::SECRET}], "linux": {"resources": created}}});
        let (info, linux) = match self.name {
            "cri-o" => (json!({"runtimeSpec": oci_spec(&now)}), now.container_resources),
            "docker" => (json!({}), None),
            _ => (info, now.container_resources),
        };
        let resources = Some(cri::ContainerResources { linux });
        Ok(Response::new(ContainerStatusResponse {
            status: Some(cri::ContainerStatus {
                state: ContainerState::ContainerRunning.into(),
                resources,
            }),
            info: [("info".into(), info.to_string())].into(),
        }))
    }
}
