//! Tracks the running calls to webhooks, and the verdict of each call on each of its pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cgwarden_model::{
    identity::Name,
    policy::{
        FailurePolicy,
        transition::{Parameter, Webhook},
    },
};
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, Semaphore, watch},
    task::JoinHandle,
};

use super::{
    case::Case,
    client::REQUEST_TIMEOUT,
    conversation::{Conversation, Verdict},
};
use crate::{
    engine::Engine,
    gate::{Check, Wait},
    source::kubernetes::gates::Cluster,
};

/// The most conversations that run at once. Further ones wait until one ends.
const MAX_CONVERSATIONS: usize = 16;

pub struct Calls {
    caller: Caller,
    calls: Vec<Call>,
}

#[derive(Clone)]
struct Caller {
    engine: Engine,
    cluster: Option<Cluster>,
    wakeup: Arc<Notify>,
    permits: Arc<Semaphore>,
}

/// Identifies a webhook by the namespace and name of its rule object, the name of its rule, and its
/// configuration.
type WebhookKey = (String, String, String, Arc<Webhook>);

/// One conversation with a webhook. Its task runs until the webhook is due to be called again.
/// After that the call is only kept for its verdicts.
struct Call {
    key: WebhookKey,
    /// The latest verdict on each check, by the check's serial number.
    verdicts: watch::Receiver<BTreeMap<u64, Verdict>>,
    task: JoinHandle<()>,
}

impl Drop for Call {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Calls {
    pub fn new(engine: Engine, cluster: Option<Cluster>) -> Self {
        Self {
            caller: Caller {
                engine,
                cluster,
                wakeup: Arc::default(),
                permits: Arc::new(Semaphore::new(MAX_CONVERSATIONS)),
            },
            calls: Vec::new(),
        }
    }

    /// Waits until a verdict has changed, or a webhook is due to be called again.
    pub async fn wait_for_change(&self) {
        self.caller.wakeup.notified().await;
    }

    /// Marks each case that a webhook has not approved as waiting, and calls each webhook once for
    /// all of its pending cases.
    pub fn check_webhooks(&mut self, cases: &mut [Case<'_>]) {
        let (mut batches, mut needed): (Vec<(WebhookKey, Vec<Check>, Verdict)>, _) =
            (Vec::new(), BTreeSet::new());
        for (check, outcome) in cases {
            let webhooks = outcome
                .as_mut()
                .map(|demands| std::mem::take(&mut demands.webhooks))
                .unwrap_or_default();
            for (object, rule, webhook) in webhooks {
                let key = (check.namespace.clone(), object, rule, webhook);
                let verdict_of = |(index, call): (usize, &Call)| {
                    if call.key != key {
                        return None;
                    }
                    Some((index, call.verdicts.borrow().get(&check.serial)?.clone()))
                };
                let (index, verdict) =
                    self.calls.iter().enumerate().rev().find_map(verdict_of).unzip();
                needed.extend(index);
                let why = match verdict {
                    Some(Verdict::Passed) => continue,
                    Some(Verdict::Waiting(why) | Verdict::Failed(why)) => why,
                    None => "the webhook has not answered yet".into(),
                };
                *outcome = Err(Wait::new(&key.1, Some(&key.2), &why));
                if index.is_none_or(|index| self.calls[index].verdicts.has_changed().is_err()) {
                    match batches.iter_mut().find(|(batch_key, checks, _)| {
                        *batch_key == key && checks[0].stage == check.stage
                    }) {
                        Some((_, checks, _)) => checks.push(Check::clone(check)),
                        None => {
                            batches.push((key, vec![Check::clone(check)], Verdict::Waiting(why)))
                        }
                    }
                }
                break;
            }
        }
        let mut indices = 0..;
        self.calls.retain(|_| indices.next().is_some_and(|index| needed.contains(&index)));
        for (key, checks, last) in batches {
            let (sender, verdicts) =
                watch::channel(checks.iter().map(|check| (check.serial, last.clone())).collect());
            let task = tokio::spawn(self.caller.clone().call(key.clone(), checks, sender));
            self.calls.push(Call { key, verdicts, task });
        }
    }
}

impl Caller {
    async fn call(
        self,
        (_, object, rule, webhook): WebhookKey,
        checks: Vec<Check>,
        verdicts: watch::Sender<BTreeMap<u64, Verdict>>,
    ) {
        let on_verdict = |pod: &str, mut verdict| {
            if let Verdict::Failed(why) = &mut verdict {
                *why = format!("the webhook failed: {why}");
                if webhook.on_failure == FailurePolicy::Ignore {
                    let name = Name {
                        namespace: Some(checks[0].namespace.clone()),
                        pod: Some(pod.into()),
                        ..Name::default()
                    };
                    self.engine.warn(
                        name,
                        format!("{object}/{rule} is passed over, as its failurePolicy says; {why}"),
                    );
                    verdict = Verdict::Passed;
                }
            }
            for check in checks.iter().filter(|check| check.pod == pod) {
                if verdicts.send_if_modified(|all| {
                    all.insert(check.serial, verdict.clone()).as_ref() != Some(&verdict)
                }) {
                    self.wakeup.notify_one();
                }
            }
        };
        let mut pods = Vec::new();
        for check in
            checks.iter().map(|check| (&check.pod, check)).collect::<BTreeMap<_, _>>().into_values()
        {
            match self.pod(check, &webhook).await {
                Ok(pod) => pods.push(pod),
                Err(why) => on_verdict(&check.pod, Verdict::Waiting(why)),
            }
        }
        if !pods.is_empty() {
            let _permit = self.permits.acquire().await;
            Conversation {
                webhook: &webhook,
                rule: &rule,
                stage: checks[0].stage,
                request_timeout: REQUEST_TIMEOUT,
                pods,
                on_verdict,
            }
            .run()
            .await;
        }
        tokio::time::sleep(webhook.interval).await;
        drop(verdicts);
        self.wakeup.notify_one();
    }

    /// Returns the Pod object for a webhook's parameters. It is only read from the API server if a
    /// parameter refers to a field of the pod.
    async fn pod(&self, check: &Check, webhook: &Webhook) -> Result<Value, String> {
        let has_field = webhook
            .parameters
            .iter()
            .any(|(_, parameter)| matches!(parameter, Parameter::Field(_)));
        match &self.cluster {
            Some(cluster) if has_field => cluster.pod(&check.namespace, &check.pod).await,
            _ => Ok(
                json!({"metadata": {"name": check.pod, "namespace": check.namespace, "uid": check.uid, "labels": check.labels}}),
            ),
        }
    }
}
