//! Koordinator's `RuntimeHookService`.
//!
//! Every reply is the request with our edits, because the proxy erases what a reply leaves out.
//! Requests hold environments, and so are never logged.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use cgwarden_proto::hooks::{
    ContainerResourceHookRequest, ContainerResourceHookResponse, HugepageLimit,
    LinuxContainerResources, PodSandboxHookRequest, PodSandboxHookResponse, PodSandboxMetadata,
    runtime_hook_service_server::RuntimeHookService,
};
use tonic::{Request, Response, Status};

use crate::{
    enforce::{Answer, Engine, Refusal},
    identity::{ContainerId, Name, PodPath, PodUid, without_scheme},
    ledger::{ContainerFact, Fact, PodFact, Stage},
    setting::{Invalid, Resources},
};

/// The longest that a reply waits for a cgroup write. The proxy has no timeout of its own.
const PATIENCE: Duration = Duration::from_millis(500);
/// The longest name that Kubernetes allows.
const MAX_NAME_LEN: usize = 253;

pub struct Hooks(pub Engine);

type Reply<T> = Result<Response<T>, Status>;

/// One call, and what was wrong with it.
struct Call {
    hook: &'static str,
    started: Instant,
    name: Name,
    problems: Vec<String>,
}

impl Call {
    fn new(hook: &'static str, pod: Option<&PodSandboxMetadata>, container: Option<&str>) -> Self {
        let name = Name {
            namespace: pod.map(|pod| bounded(&pod.namespace)),
            pod: pod.map(|pod| bounded(&pod.name)),
            container: container.map(bounded),
            ..Name::default()
        };
        Self { hook, started: Instant::now(), name, problems: Vec::new() }
    }

    fn valid<T>(&mut self, parsed: Result<T, Invalid>) -> Option<T> {
        parsed.map_err(|invalid| self.problems.push(invalid.0)).ok()
    }

    /// A path that is not this pod's is dropped, and the pod is looked up by its uid instead.
    fn pod(
        &mut self,
        meta: Option<&PodSandboxMetadata>,
        labels: &BTreeMap<String, String>,
        parent: &str,
    ) -> Option<PodFact> {
        let meta = self.valid(meta.ok_or_else(|| Invalid("the request names no pod".into())))?;
        let uid = self.valid(PodUid::new(&meta.uid))?;
        let path = Some(parent)
            .filter(|parent| !parent.is_empty())
            .and_then(|parent| self.valid(PodPath::new(parent, &uid)));
        Some(PodFact {
            uid,
            namespace: bounded(&meta.namespace),
            name: bounded(&meta.name),
            labels: labels.clone(),
            path,
            runtime_handler: None,
        })
    }
}

fn bounded(name: &str) -> String {
    name.chars().take(MAX_NAME_LEN).collect()
}

impl Hooks {
    /// Only a policy with `failurePolicy: Fail` makes this an error. Bad input gets an echo.
    async fn finish(&self, mut call: Call, fact: Option<Fact>) -> Result<Answer, Status> {
        let told = fact.map(|fact| self.0.tell(fact)).transpose().map(Option::unwrap_or_default);
        call.problems.extend(told.as_ref().err().map(ToString::to_string));
        let (result, mut answer) = match told {
            Err(Refusal::PolicyUnmet(why)) => ("refused", Err(Status::failed_precondition(why))),
            told => (
                if call.problems.is_empty() { "ok" } else { "invalid" },
                Ok(told.unwrap_or_default()),
            ),
        };
        if !call.problems.is_empty() {
            self.0.warn(call.name, format!("{}: {}", call.hook, call.problems.join("; ")));
        }
        for ready in answer.iter_mut().flat_map(|answer| std::mem::take(&mut answer.ready)) {
            // Late or not, the work goes on.
            let _ = tokio::time::timeout_at((call.started + PATIENCE).into(), ready).await;
        }
        self.0.metrics().hook("proxy", call.hook, result, call.started.elapsed());
        answer
    }

    async fn sandbox(
        &self,
        hook: &'static str,
        starts: bool,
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
        let mut call = Call::new(hook, pod_meta.as_ref(), None);
        let fact = call.pod(pod_meta.as_ref(), &labels, &cgroup_parent).map(|pod| {
            if !starts {
                return Fact::PodStopped(pod.uid);
            }
            Fact::PodStarting {
                pod: PodFact { runtime_handler: Some(bounded(&runtime_handler)), ..pod },
                resources: resources.clone().map(from_wire).unwrap_or_default(),
                overhead: overhead.map(from_wire).unwrap_or_default(),
            }
        });
        let Answer { inject, .. } = self.finish(call, fact).await?;
        labels.extend(inject.pod_labels);
        annotations.extend(inject.pod_annotations);
        Ok(Response::new(PodSandboxHookResponse { labels, annotations, cgroup_parent, resources }))
    }

    /// `stage` is `None` before the container exists.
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
            pod_cgroup_parent,
            mut container_envs,
            ..
        } = request;
        let meta = container_meta.unwrap_or_default();
        let mut call = Call::new(hook, pod_meta.as_ref(), Some(&meta.name));
        let (name, attempt, resources) =
            (bounded(&meta.name), meta.attempt, container_resources.clone().map(from_wire));
        let pod = call.pod(pod_meta.as_ref(), &pod_labels, &pod_cgroup_parent);
        let fact = match stage {
            None => pod.map(|pod| Fact::Creating { pod, name, attempt, resources }),
            Some(stage) => {
                let id = call.valid(ContainerId::new(without_scheme(&meta.id)));
                id.map(|id| {
                    Fact::Container(stage, ContainerFact { id, pod, name, attempt, resources })
                })
            }
        };
        let Answer { resources, inject, .. } = self.finish(call, fact).await?;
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

fn from_wire(wire: LinuxContainerResources) -> Resources {
    Resources {
        cpu_period: wire.cpu_period,
        cpu_quota: wire.cpu_quota,
        cpu_shares: wire.cpu_shares,
        memory: wire.memory_limit_in_bytes,
        memory_and_swap: wire.memory_swap_limit_in_bytes,
        oom_score_adj: wire.oom_score_adj,
        cpus: wire.cpuset_cpus,
        mems: wire.cpuset_mems,
        hugepages: wire
            .hugepage_limits
            .into_iter()
            .map(|limit| (limit.page_size, limit.limit))
            .collect(),
        unified: wire.unified,
    }
}

fn to_wire(resources: Resources) -> LinuxContainerResources {
    LinuxContainerResources {
        cpu_period: resources.cpu_period,
        cpu_quota: resources.cpu_quota,
        cpu_shares: resources.cpu_shares,
        memory_limit_in_bytes: resources.memory,
        memory_swap_limit_in_bytes: resources.memory_and_swap,
        oom_score_adj: resources.oom_score_adj,
        cpuset_cpus: resources.cpus,
        cpuset_mems: resources.mems,
        hugepage_limits: resources
            .hugepages
            .into_iter()
            .map(|(page_size, limit)| HugepageLimit { page_size, limit })
            .collect(),
        unified: resources.unified,
    }
}
