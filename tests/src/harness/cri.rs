//! A CRI server that lists the containers that a scenario stores in it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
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

/// Holds each container's current state, and the resources that it was created with.
#[derive(Clone, Default)]
pub struct Cri(Arc<Mutex<BTreeMap<String, (ContainerResourceHookRequest, Resources)>>>);

impl Cri {
    /// A value in every container's environment, which the agent must never log or store.
    pub const SECRET: &str = "hunter2";

    /// The server answers with an error for a container of this name.
    pub const BROKEN: &str = "broken";

    pub fn serve(agent: &Agent) -> Self {
        let (cri, socket) = (
            Self::default(),
            std::os::unix::net::UnixListener::bind(agent.folder.join("cri.sock")).unwrap(),
        );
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
        let mut all = self.0.lock().unwrap();
        let created = all
            .remove(&container.id)
            .map_or_else(|| container.resources().clone(), |(_, created)| created);
        all.insert(container.id.clone(), (container.request.clone(), created));
    }

    pub fn remove(&self, container: &Container<'_>) {
        self.0.lock().unwrap().remove(&container.id);
    }

    fn list<T>(&self, item: impl Fn(&String, &ContainerResourceHookRequest) -> T) -> Vec<T> {
        self.0.lock().unwrap().iter().map(|(id, (request, _))| item(id, request)).collect()
    }
}

#[tonic::async_trait]
impl RuntimeService for Cri {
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
        let found = self.0.lock().unwrap().get(&request.get_ref().container_id).cloned();
        let (now, created) = found.ok_or_else(|| Status::not_found("no such container"))?;
        if now.container_meta.is_some_and(|meta| meta.name == Self::BROKEN) {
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
        let resources = Some(cri::ContainerResources { linux: now.container_resources });
        Ok(Response::new(ContainerStatusResponse {
            status: Some(cri::ContainerStatus {
                state: ContainerState::ContainerRunning.into(),
                resources,
            }),
            info: [("info".into(), info.to_string())].into(),
        }))
    }
}
