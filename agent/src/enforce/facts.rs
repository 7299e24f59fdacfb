//! What the runtime tells us, and what we answer.

use cgwarden_model::{
    event::Trigger,
    identity::{ManagedId, Name, PodUid},
    policy::Inject,
    setting::Resources,
};
use tokio::sync::oneshot;

use super::{Engine, Shared, core::Core, now};
use crate::ledger::{Creation, Fact, PodFact, Runtime, Time, Via, WindowKind};

/// The edits to make to a request.
#[derive(Debug, Default)]
pub struct Answer {
    pub resources: Option<Resources>,
    pub inject: Inject,
    /// Ends once the cgroup is in the state that the runtime should find it in.
    pub ready: Vec<oneshot::Receiver<()>>,
}

/// Why a fact could not be taken.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the container is not known, and the request names no pod")]
    NoPod,
    #[error("{0}")]
    PolicyUnmet(String),
    #[error("{0} {1} are tracked already, which is the limit; --max-containers raises it")]
    Full(usize, &'static str),
}

impl Engine {
    /// What this acknowledges is stored when it returns.
    pub fn tell(&self, via: Via, fact: Fact) -> Result<Answer, Refusal> {
        let answer = self.0.take(&mut self.0.lock(), via, fact, now());
        self.0.write_down();
        answer
    }

    /// The same for facts that need no answer, with one commit.
    pub fn tell_all(&self, via: Via, facts: impl IntoIterator<Item = Fact>) {
        let (mut facts, mut full) = (facts.into_iter().peekable(), None);
        while facts.peek().is_some() {
            // In batches, so that neither repairs wait long nor workers compete for the lock after each.
            let batch: Vec<_> = facts.by_ref().take(64).collect();
            let mut core = self.0.lock();
            // Any other refusal is of a container that has ended meanwhile.
            let refusals =
                batch.into_iter().filter_map(|fact| self.0.take(&mut core, via, fact, now()).err());
            full = refusals.filter(|refusal| matches!(refusal, Refusal::Full(..))).last().or(full);
        }
        if let Some(refusal) = full {
            self.warn(Name::default(), refusal.to_string());
        }
        self.0.write_down();
    }
}

impl Shared {
    fn take(&self, core: &mut Core, via: Via, fact: Fact, now: Time) -> Result<Answer, Refusal> {
        match fact {
            Fact::PodStarting { pod, resources, overhead } => {
                core.learn_pod(&pod, now)?;
                let pod = core.ledger.edit_pod(&pod.uid).ok_or(Refusal::NoPod)?;
                (pod.sandbox_resources, pod.sandbox_overhead) =
                    (resources.settings(None).0, overhead.settings(None).0);
                let inject =
                    core.world.pause.is_none().then(|| core.world.injection(&pod.subject(None)));
                Ok(Answer { inject: inject.unwrap_or_default(), ..Answer::default() })
            }
            Fact::PodStopped(uid) => {
                core.pod_stopped(&uid, now);
                Ok(Answer::default())
            }
            Fact::PodResizing(uid) => {
                core.open_pod_update(&ManagedId::Pod(uid), now);
                Ok(Answer::default())
            }
            Fact::Creating { pod, name, attempt, id, resources } => {
                core.learn_pod(&pod, now)?;
                let runtime = Runtime { bypasses_proxy: via != Via::Proxy, ..Runtime::default() };
                let creation = Creation { name, attempt, id, runtime, time: now };
                self.create(core, via, &pod.uid, creation, &resources.unwrap_or_default())
            }
            Fact::Container(stage, fact) => self.advance(core, via, stage, &fact, now),
        }
    }
}

impl Core {
    pub fn learn_pod(&mut self, fact: &PodFact, now: Time) -> Result<(), Refusal> {
        if self.ledger.pods().len() >= self.max_containers && self.ledger.pod(&fact.uid).is_none() {
            return Err(Refusal::Full(self.max_containers, "pods"));
        }
        let id = ManagedId::Pod(fact.uid.clone());
        let known =
            self.ledger.pod(&fact.uid).map(|pod| pod.annotations.clone()).unwrap_or_default();
        if self.ledger.learn_pod(fact, now) {
            self.announce_annotations(&fact.uid, &known);
            self.follow_object(&fact.uid);
            self.resolve_family(&fact.uid, "the pod started");
        }
        if self.levels(&id).is_empty() {
            self.queue.mark(&id).locate(Trigger::Hook);
        }
        Ok(())
    }

    pub fn resolve_family(&mut self, uid: &PodUid, cause: &str) {
        for id in self.ledger.family_ids(uid) {
            self.resolve(&id, cause);
        }
    }

    /// A resize rewrites the pod's files too.
    pub fn open_pod_update(&mut self, pod: &ManagedId, now: Time) {
        if let Some(unit) = self.ledger.unit_mut(pod).filter(|unit| !unit.wanted.is_empty()) {
            unit.open(WindowKind::Update, now);
            self.ledger.mark_unsaved(pod.clone());
            self.queue.mark(pod).all = true;
        }
    }

    /// Ends when the next verification has.
    pub fn wait_for(&mut self, id: &ManagedId) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.queue.mark(id).waiters.push(sender);
        receiver
    }

    /// The hook may be late, or for an old sandbox, so it only prompts a check.
    fn pod_stopped(&mut self, uid: &PodUid, now: Time) {
        for id in self.ledger.family_ids(uid) {
            let is_starting =
                self.ledger.unit(&id).is_some_and(|unit| unit.is_open(WindowKind::Start, now));
            self.queue.mark(&id).locate(Trigger::Hook).end_if_empty |= !is_starting;
        }
    }
}
