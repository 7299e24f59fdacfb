//! One call from the runtime, by the proxy or NRI: its checks, its wait and its metrics.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use cgwarden_model::{
    identity::{Name, PodPath, PodUid},
    policy::Annotations,
    setting::Invalid,
};
use cgwarden_proto::hooks::PodSandboxMetadata;
use futures_util::future::{join, join_all};

use crate::{
    engine::{
        Engine,
        hooks::{self, HookError, HookReply},
    },
    ledger::{PodInfo, RuntimeEvent, Via},
};

/// The longest name that Kubernetes allows.
const MAX_NAME_LEN: usize = 253;
/// Of one pod, names and values together.
const MAX_LABEL_BYTES: usize = 64 << 10;

/// A pod as a message has it.
#[derive(Clone, Copy)]
pub struct Sandbox<'a> {
    pub uid: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub annotations: &'a BTreeMap<String, String>,
    /// Empty if it is not given.
    pub parent: &'a str,
    pub handler: Option<&'a str>,
}

impl<'a> Sandbox<'a> {
    pub fn new(
        PodSandboxMetadata { uid, namespace, name, .. }: &'a PodSandboxMetadata,
        labels: &'a BTreeMap<String, String>,
        annotations: &'a BTreeMap<String, String>,
        parent: &'a str,
    ) -> Self {
        Self { uid, namespace, name, labels, annotations, parent, handler: None }
    }

    /// A path that is not this pod's is dropped, and the pod is looked up by its uid instead.
    pub fn fact(self, problems: &mut Vec<String>) -> Option<PodInfo> {
        let uid = noted(PodUid::new(self.uid), problems)?;
        if self.labels.iter().map(|(name, value)| name.len() + value.len() + 16).sum::<usize>()
            > MAX_LABEL_BYTES
        {
            problems.push("the pod has over 64 KiB of labels".into());
            return None;
        }
        let parent = Some(self.parent).filter(|parent| !parent.is_empty());
        Some(PodInfo {
            path: parent.and_then(|parent| noted(PodPath::new(parent, &uid), problems)),
            uid,
            namespace: bounded(self.namespace),
            name: bounded(self.name),
            labels: self.labels.clone(),
            annotations: Annotations::pick(self.annotations),
            runtime_handler: self.handler.map(bounded),
        })
    }
}

fn noted<T>(parsed: Result<T, Invalid>, problems: &mut Vec<String>) -> Option<T> {
    parsed.map_err(|invalid| problems.push(invalid.0)).ok()
}

pub fn bounded(name: &str) -> String {
    name.chars().take(MAX_NAME_LEN).collect()
}

/// One call, and what was wrong with it.
pub struct Call {
    via: Via,
    hook: &'static str,
    started: Instant,
    name: Name,
    problems: Vec<String>,
}

impl Call {
    pub fn new(
        via: Via,
        hook: &'static str,
        pod: Option<Sandbox<'_>>,
        container: Option<&str>,
    ) -> Self {
        let name = Name {
            namespace: pod.map(|pod| bounded(pod.namespace)),
            pod: pod.map(|pod| bounded(pod.name)),
            container: container.map(bounded),
            ..Name::default()
        };
        Self { via, hook, started: Instant::now(), name, problems: Vec::new() }
    }

    pub fn valid<T>(&mut self, parsed: Result<T, Invalid>) -> Option<T> {
        noted(parsed, &mut self.problems)
    }

    pub fn pod(&mut self, pod: Option<Sandbox<'_>>) -> Option<PodInfo> {
        let pod = self.valid(pod.ok_or_else(|| Invalid("the request names no pod".into())))?;
        pod.fact(&mut self.problems)
    }

    /// Gives the event to the engine. Then it waits until the change is stored and the cgroup is
    /// ready, but no longer than `reply_timeout` after the call began.
    ///
    /// Only a policy with `failurePolicy: Fail` makes this an error. Bad input gets an empty reply.
    pub async fn finish(
        mut self,
        engine: &Engine,
        fact: Option<RuntimeEvent>,
        reply_timeout: Duration,
    ) -> Result<HookReply, String> {
        let handled = fact
            .map(|fact| hooks::handle(engine, self.via, fact))
            .transpose()
            .map(Option::unwrap_or_default);
        self.problems.extend(handled.as_ref().err().map(ToString::to_string));
        let (result, mut answer) = match handled {
            Err(HookError::PolicyUnmet(why)) => ("refused", Err(why)),
            handled => (
                if self.problems.is_empty() { "ok" } else { "invalid" },
                Ok(handled.unwrap_or_default()),
            ),
        };
        if !self.problems.is_empty() {
            engine.warn(self.name, format!("{}: {}", self.hook, self.problems.join("; ")));
        }
        let reconciles =
            answer.iter_mut().flat_map(|answer| std::mem::take(&mut answer.reconciles));
        let done = join(engine.commit().done(), join_all(reconciles));
        // The commit and the reconciles go on even if the reply cannot wait for them.
        let _ = tokio::time::timeout_at((self.started + reply_timeout).into(), done).await;
        let source = if self.via == Via::Proxy { "proxy" } else { "nri" };
        engine.metrics().hook(source, self.hook, result, self.started.elapsed());
        answer
    }
}
