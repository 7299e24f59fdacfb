//! Koordinator's `RuntimeHookService`.
//!
//! Every reply repeats the request with the agent's edits, because the proxy erases what a reply
//! leaves out. Requests contain environment variables, so they are never logged.

use cgwarden_model::identity::{ContainerId, without_scheme};
use cgwarden_proto::hooks::{
    ContainerResourceHookRequest, ContainerResourceHookResponse, PodSandboxHookRequest,
    PodSandboxHookResponse, runtime_hook_service_server::RuntimeHookService,
};
use tonic::{Request, Response, Status};

use super::{
    call::{Call, Sandbox, bounded},
    wire::{from_wire, to_wire},
};
use crate::{
    engine::{Engine, hooks::HookReply},
    ledger::{ContainerInfo, RuntimeEvent, Stage, Via},
};

pub struct Hooks(pub Engine);

type Reply<T> = Result<Response<T>, Status>;

impl Hooks {
    async fn sandbox(
        &self,
        hook: &'static str,
        is_starting: bool,
        request: PodSandboxHookRequest,
    ) -> Reply<PodSandboxHookResponse> {
        let PodSandboxHookRequest {
            pod_meta,
            runtime_handler,
            mut labels,
            mut annotations,
            cgroup_parent,
            overhead,
            resources,
        } = request;
        let sandbox = pod_meta.as_ref().map(|meta| Sandbox {
            handler: Some(&runtime_handler),
            ..Sandbox::new(meta, &labels, &annotations, &cgroup_parent)
        });
        let mut call = Call::new(Via::Proxy, hook, sandbox, None);
        let event = call.pod(sandbox).map(|pod| {
            if !is_starting {
                return RuntimeEvent::PodStopped(pod.uid);
            }
            RuntimeEvent::PodStarting {
                pod,
                resources: resources.clone().map(from_wire).unwrap_or_default(),
                overhead: overhead.map(from_wire).unwrap_or_default(),
            }
        });
        let HookReply { inject, .. } = call
            .finish(&self.0, event, self.0.config().hook_timeout)
            .await
            .map_err(Status::failed_precondition)?;
        labels.extend(inject.pod_labels);
        annotations.extend(inject.pod_annotations);
        Ok(Response::new(PodSandboxHookResponse { labels, annotations, cgroup_parent, resources }))
    }

    /// Handles a container hook. `stage` is `None` if the container has not been created yet.
    async fn container(
        &self,
        hook: &'static str,
        stage: Option<Stage>,
        request: ContainerResourceHookRequest,
    ) -> Reply<ContainerResourceHookResponse> {
        let ContainerResourceHookRequest {
            pod_meta,
            container_meta,
            mut container_annotations,
            container_resources,
            pod_labels,
            pod_annotations,
            pod_cgroup_parent,
            mut container_envs,
            ..
        } = request;
        let meta = container_meta.unwrap_or_default();
        let sandbox = pod_meta
            .as_ref()
            .map(|meta| Sandbox::new(meta, &pod_labels, &pod_annotations, &pod_cgroup_parent));
        let mut call = Call::new(Via::Proxy, hook, sandbox, Some(&meta.name));
        let (name, attempt, resources) =
            (bounded(&meta.name), meta.attempt, container_resources.clone().map(from_wire));
        let pod = call.pod(sandbox);
        let event = match stage {
            None => {
                pod.map(|pod| RuntimeEvent::Creating { pod, name, attempt, id: None, resources })
            }
            Some(stage) => {
                let id = call.valid(ContainerId::new(without_scheme(&meta.id)));
                id.map(|id| {
                    RuntimeEvent::Container(
                        stage,
                        ContainerInfo { pod, name, attempt, resources, ..ContainerInfo::new(id) },
                    )
                })
            }
        };
        let HookReply { resources, inject, .. } = call
            .finish(&self.0, event, self.0.config().hook_timeout)
            .await
            .map_err(Status::failed_precondition)?;
        container_annotations.extend(inject.annotations);
        container_envs.extend(inject.env);
        let container_resources = resources.map(to_wire).or(container_resources);
        Ok(Response::new(ContainerResourceHookResponse {
            container_annotations,
            container_resources,
            pod_cgroup_parent,
            container_envs,
        }))
    }
}

#[tonic::async_trait]
impl RuntimeHookService for Hooks {
    async fn pre_run_pod_sandbox_hook(
        &self,
        request: Request<PodSandboxHookRequest>,
    ) -> Reply<PodSandboxHookResponse> {
        self.sandbox("PreRunPodSandbox", true, request.into_inner()).await
    }

    async fn post_stop_pod_sandbox_hook(
        &self,
        request: Request<PodSandboxHookRequest>,
    ) -> Reply<PodSandboxHookResponse> {
        self.sandbox("PostStopPodSandbox", false, request.into_inner()).await
    }

    async fn pre_create_container_hook(
        &self,
        request: Request<ContainerResourceHookRequest>,
    ) -> Reply<ContainerResourceHookResponse> {
        self.container("PreCreateContainer", None, request.into_inner()).await
    }

    async fn pre_start_container_hook(
        &self,
        request: Request<ContainerResourceHookRequest>,
    ) -> Reply<ContainerResourceHookResponse> {
        self.container("PreStartContainer", Some(Stage::Starting), request.into_inner()).await
    }

    async fn post_start_container_hook(
        &self,
        request: Request<ContainerResourceHookRequest>,
    ) -> Reply<ContainerResourceHookResponse> {
        self.container("PostStartContainer", Some(Stage::Started), request.into_inner()).await
    }

    async fn post_stop_container_hook(
        &self,
        request: Request<ContainerResourceHookRequest>,
    ) -> Reply<ContainerResourceHookResponse> {
        self.container("PostStopContainer", Some(Stage::Stopped), request.into_inner()).await
    }

    async fn pre_update_container_resources_hook(
        &self,
        request: Request<ContainerResourceHookRequest>,
    ) -> Reply<ContainerResourceHookResponse> {
        self.container("PreUpdateContainerResources", Some(Stage::Updating), request.into_inner())
            .await
    }
}
