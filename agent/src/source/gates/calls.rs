//! Which pods each webhook is being asked about, and what it has said of them.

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
    client::DEADLINE,
    conversation::{Conversation, Verdict},
};
use crate::{
    engine::Engine,
    gate::{Check, Wait},
    source::kubernetes::gates::Cluster,
};

/// Conversations beyond this many wait for one to end.
const AT_ONCE: usize = 16;

pub struct Calls {
    caller: Caller,
    calls: Vec<Call>,
}

#[derive(Clone)]
struct Caller {
    engine: Engine,
    cluster: Option<Cluster>,
    news: Arc<Notify>,
    places: Arc<Semaphore>,
}

/// A namespace, an object, a rule and its webhook.
type Topic = (String, String, String, Arc<Webhook>);

/// One conversation. It lasts until it is time to ask again, and is then kept for its verdicts.
struct Call {
    topic: Topic,
    /// By the check's serial.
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
                news: Arc::default(),
                places: Arc::new(Semaphore::new(AT_ONCE)),
            },
            calls: Vec::new(),
        }
    }

    /// Ends when a pod has passed or failed, or a webhook is to be asked again.
    pub async fn news(&self) {
        self.caller.news.notified().await;
    }

    /// Makes each case wait that a webhook has not passed, and asks about those together.
    pub fn ask(&mut self, cases: &mut [Case<'_>]) {
        let (mut batches, mut needed): (Vec<(Topic, Vec<Check>, Verdict)>, _) =
            (Vec::new(), BTreeSet::new());
        for (check, outcome) in cases {
            let webhooks = outcome
                .as_mut()
                .map(|demands| std::mem::take(&mut demands.webhooks))
                .unwrap_or_default();
            for (object, rule, webhook) in webhooks {
                let topic = (check.namespace.clone(), object, rule, webhook);
                let about = |(index, call): (usize, &Call)| {
                    Some((
                        index,
                        call.verdicts
                            .borrow()
                            .get(&check.serial)
                            .filter(|_| call.topic == topic)?
                            .clone(),
                    ))
                };
                let (index, verdict) = self.calls.iter().enumerate().rev().find_map(about).unzip();
                needed.extend(index);
                let why = match verdict {
                    Some(Verdict::Passed) => continue,
                    Some(Verdict::Waiting(why) | Verdict::Failed(why)) => why,
                    None => "the webhook has not answered yet".into(),
                };
                *outcome = Err(Wait::new(&topic.1, Some(&topic.2), &why));
                if index.is_none_or(|index| self.calls[index].verdicts.has_changed().is_err()) {
                    match batches.iter_mut().find(|(known, checks, _)| {
                        *known == topic && checks[0].stage == check.stage
                    }) {
                        Some((_, checks, _)) => checks.push(Check::clone(check)),
                        None => {
                            batches.push((topic, vec![Check::clone(check)], Verdict::Waiting(why)))
                        }
                    }
                }
                break;
            }
        }
        let mut indices = 0..;
        self.calls.retain(|_| indices.next().is_some_and(|index| needed.contains(&index)));
        for (topic, checks, last) in batches {
            let (sender, verdicts) =
                watch::channel(checks.iter().map(|check| (check.serial, last.clone())).collect());
            let task = tokio::spawn(self.caller.clone().call(topic.clone(), checks, sender));
            self.calls.push(Call { topic, verdicts, task });
        }
    }
}

impl Caller {
    async fn call(
        self,
        (_, object, rule, webhook): Topic,
        checks: Vec<Check>,
        verdicts: watch::Sender<BTreeMap<u64, Verdict>>,
    ) {
        let tell = |pod: &str, mut verdict| {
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
                    self.news.notify_one();
                }
            }
        };
        let mut pods = Vec::new();
        for check in
            checks.iter().map(|check| (&check.pod, check)).collect::<BTreeMap<_, _>>().into_values()
        {
            match self.pod(check, &webhook).await {
                Ok(pod) => pods.push(pod),
                Err(why) => tell(&check.pod, Verdict::Waiting(why)),
            }
        }
        if !pods.is_empty() {
            let _place = self.places.acquire().await;
            Conversation {
                webhook: &webhook,
                rule: &rule,
                stage: checks[0].stage,
                deadline: DEADLINE,
                pods,
                tell,
            }
            .hold()
            .await;
        }
        tokio::time::sleep(webhook.interval).await;
        drop(verdicts);
        self.news.notify_one();
    }

    /// The API server is only asked if a parameter may need more than is known here.
    async fn pod(&self, check: &Check, webhook: &Webhook) -> Result<Value, String> {
        let has_field = webhook
            .parameters
            .iter()
            .any(|(_, parameter)| matches!(parameter, Parameter::Field(_)));
        match self.cluster.as_ref().filter(|_| has_field) {
            Some(cluster) => cluster.pod(&check.namespace, &check.pod).await,
            None => Ok(
                json!({"metadata": {"name": check.pod, "namespace": check.namespace, "uid": check.uid, "labels": check.labels}}),
            ),
        }
    }
}
