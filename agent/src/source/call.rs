//! Validates one call from the hook proxy or NRI, waits for its effects, and records its metrics.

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
use tokio::time::timeout_at;

use crate::{
    engine::{
        Engine, flush,
        hooks::{self, HookError, HookReply},
    },
    ledger::{PodInfo, RuntimeEvent, Via},
    report::Bound,
};

/// The longest name that Kubernetes allows.
const MAX_NAME_LEN: usize = 253;
/// The limit on the size of one pod's labels, counting both names and values.
const MAX_LABEL_BYTES: usize = 64 << 10;

/// A pod as a message from the runtime describes it, before validation.
#[derive(Clone, Copy)]
pub struct Sandbox<'a> {
    pub uid: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub annotations: &'a BTreeMap<String, String>,
    /// The pod's cgroup parent. It is empty if the message has none.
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

    /// Validates the pod, and adds what is wrong with it to `problems`. A cgroup parent that does
    /// not belong to this pod is dropped, and the pod's cgroup is then looked up by its uid.
    pub fn pod_info(self, problems: &mut Vec<String>) -> Option<PodInfo> {
        let uid = ok_or_record(PodUid::new(self.uid), problems)?;
        if self.labels.iter().map(|(name, value)| name.len() + value.len() + 16).sum::<usize>()
            > MAX_LABEL_BYTES
        {
            problems.push("the pod has over 64 KiB of labels".into());
            return None;
        }
        let path = if self.parent.is_empty() {
            None
        } else {
            ok_or_record(PodPath::new(self.parent, &uid), problems)
        };
        Some(PodInfo {
            path,
            uid,
            namespace: bounded(self.namespace),
            name: bounded(self.name),
            labels: self.labels.clone(),
            annotations: Annotations::pick(self.annotations),
            runtime_handler: self.handler.map(bounded),
        })
    }
}

fn ok_or_record<T>(parsed: Result<T, Invalid>, problems: &mut Vec<String>) -> Option<T> {
    parsed.map_err(|invalid| problems.push(invalid.0)).ok()
}

pub fn bounded(name: &str) -> String {
    name.chars().take(MAX_NAME_LEN).collect()
}

/// One call from the runtime, and the problems that were found in its request.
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
        ok_or_record(parsed, &mut self.problems)
    }

    pub fn pod(&mut self, pod: Option<Sandbox<'_>>) -> Option<PodInfo> {
        let pod = self.valid(pod.ok_or_else(|| Invalid("the request names no pod".into())))?;
        pod.pod_info(&mut self.problems)
    }

    /// Gives the event to the engine. Then it waits until the change is stored and the cgroup is
    /// ready, but no longer than `reply_timeout` after the call began. If the change is not stored
    /// in time, the agent's edits are [withdrawn](hooks::withdraw_edits) from the reply.
    ///
    /// Only a policy with `failurePolicy: Fail` makes this an error. Bad input gets an empty reply.
    pub async fn finish(
        mut self,
        engine: &Engine,
        event: Option<RuntimeEvent>,
        reply_timeout: Duration,
    ) -> Result<HookReply, String> {
        let handled = event
            .map(|event| hooks::handle(engine, self.via, event))
            .transpose()
            .map(Option::unwrap_or_default);
        self.problems.extend(handled.as_ref().err().map(ToString::to_string));
        if matches!(handled, Err(HookError::Full(..))) {
            engine.metrics().bound_reached(Bound::Containers);
        }
        let (result, mut reply) = match handled {
            Err(HookError::PolicyUnmet(why)) => ("refused", Err(why)),
            handled => (
                if self.problems.is_empty() { "ok" } else { "invalid" },
                Ok(handled.unwrap_or_default()),
            ),
        };
        if !self.problems.is_empty() {
            engine.warn(self.name, format!("{}: {}", self.hook, self.problems.join("; ")));
        }
        let reconciles = reply.iter_mut().flat_map(|reply| std::mem::take(&mut reply.reconciles));
        // The commit and the reconciles go on even if the reply cannot wait for them.
        let written = timeout_at((self.started + reply_timeout).into(), join_all(reconciles));
        let store_timeout = reply_timeout.min(engine.config().hook_timeout);
        let (stored, _) = join(flush::stored(engine, self.started, store_timeout), written).await;
        if let (Err(_), Ok(reply)) = (stored, &mut reply) {
            hooks::withdraw_edits(engine, reply);
        }
        let source = if self.via == Via::Proxy { "proxy" } else { "nri" };
        engine.metrics().hook(source, self.hook, result, self.started.elapsed());
        reply
    }
}
