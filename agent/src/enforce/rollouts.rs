//! Gated changes: what the gatekeeper is to ask, what it has found, and how that is shown.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use cgwarden_model::{
    event::Detail,
    identity::{ManagedId, PodUid},
    policy::{Kind, LabelSelector, Manager, Object, TransitionRules, transition::Stage},
    setting::{State, Status},
};
use cgwarden_proto::admin::{Rollout, RolloutsResponse};

use super::{Engine, core::Core, date, now};
use crate::{
    gate::{Check, Wait, budget::Peer},
    ledger::{Phase, Pod, Step, Time, Want},
};

/// Every pod that is in a gated change or waits for one, as of the last agenda.
#[derive(Debug, Default)]
pub struct Rollouts {
    progress: BTreeMap<(PodUid, Option<Arc<str>>), Progress>,
    serials: u64,
    settle: Duration,
    pub have_news: bool,
    /// How often the documents have changed.
    pub reloads: u64,
}

#[derive(Debug)]
struct Progress {
    step: Step,
    serial: u64,
    since: Time,
    wait: Option<Wait>,
}

/// What the gatekeeper has to do. It is empty while no change is under way.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Agenda {
    /// The longest waiting first.
    pub checks: Vec<Check>,
    /// The pods that keep whatever slots they have.
    pub changing: BTreeSet<PodUid>,
    /// The readiness gates that say something else now.
    pub readiness: Vec<Readiness>,
    /// It moves on when a rule in a file may have changed.
    pub revision: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Readiness {
    pub uid: PodUid,
    pub namespace: String,
    pub pod: String,
    pub is_open: bool,
}

impl Engine {
    /// Ends when the agenda may have changed.
    pub async fn gate_news(&self) {
        self.0.gate_bell.notified().await;
    }

    /// Also says how soon it changes, even with no news.
    pub fn agenda(&self) -> (Agenda, Option<Duration>) {
        let (mut core, now) = (self.0.lock(), now());
        core.advance_rollouts(now);
        let (mut agenda, mut next) =
            (Agenda { revision: core.rollouts.reloads, ..Agenda::default() }, None);
        for ((uid, _), Progress { step, serial, .. }) in &core.rollouts.progress {
            let Some(pod) = core.ledger.pod(uid) else { continue };
            let stage = match step.phase {
                Phase::PreCheck => Stage::PreCheck,
                Phase::PostCheck => Stage::PostCheck,
                Phase::Settle(end) => {
                    next = next.into_iter().chain([end.saturating_sub(now)]).min();
                    continue;
                }
                _ => continue,
            };
            agenda.checks.push(Check {
                serial: *serial,
                stage,
                uid: uid.clone(),
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                labels: pod.labels.clone(),
                skipped_rules: pod.annotations.skipped_rules.clone(),
                gates: step.gates.clone(),
                is_removal: step.is_removal,
            });
        }
        agenda.checks.sort_by_key(|check| check.serial);
        for pod in core.ledger.pods() {
            agenda.changing.extend((!pod.transitions.is_empty()).then(|| pod.uid.clone()));
            let said = pod.spec.as_ref().and_then(|spec| spec.readiness_gate);
            let is_open = pod.deserves_readiness().filter(|is_open| Some(*is_open) != said);
            agenda.readiness.extend(is_open.map(|is_open| Readiness {
                uid: pod.uid.clone(),
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                is_open,
            }));
        }
        (agenda, next)
    }

    /// Takes the result of a check. It is ignored if the pod or the policy has moved on meanwhile.
    pub fn conclude(&self, check: &Check, result: Result<(), Wait>) {
        if let Err(wait) = result {
            self.0.lock().note_wait(check, wait);
        } else {
            self.0.lock().let_pass(check);
            self.0.write_down();
        }
    }

    /// The rule object that a file has for a namespace.
    pub fn transition_rules(&self, namespace: &str, name: &str) -> Option<Arc<TransitionRules>> {
        match self.0.lock().world.catalog.find(Kind::Rules, namespace, name)?.1 {
            Object::Rules(rules) => Some(Arc::clone(rules)),
            _ => None,
        }
    }

    /// This node's pods, for a budget with no API server. One counts as Ready while a container runs.
    pub fn peers(&self, namespace: &str, selector: &LabelSelector) -> Vec<Peer> {
        let core = self.0.lock();
        let selected = core
            .ledger
            .pods()
            .filter(|pod| pod.namespace == namespace && selector.matches(&pod.labels));
        let peer = |pod: &Pod| Peer {
            uid: pod.uid.clone(),
            name: pod.name.clone(),
            is_ready: !pod.containers.is_empty(),
        };
        selected.map(peer).collect()
    }

    pub fn rollouts(&self) -> RolloutsResponse {
        let mut core = self.0.lock();
        core.advance_rollouts(now());
        let view = |((uid, policy), progress): (&(PodUid, Option<Arc<str>>), &Progress)| {
            let pod = core.ledger.pod(uid)?;
            Some(Rollout {
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                policy: policy.as_deref().map(Into::into),
                stage: progress.step.phase.name().into(),
                rule: progress.wait.as_ref().map(Wait::name),
                reason: progress.reason(),
                since: date(progress.since),
            })
        };
        let mut pods: Vec<_> = core.rollouts.progress.iter().filter_map(view).collect();
        pods.sort_by(|a, b| (&a.namespace, &a.pod).cmp(&(&b.namespace, &b.pod)));
        RolloutsResponse {
            scope: if core.world.links.kubernetes { "cluster" } else { "node" }.into(),
            pods,
        }
    }
}

impl Core {
    /// Call this after anything that may move a cgroup's pod on.
    pub fn call_gatekeeper(&mut self, id: &ManagedId) {
        let Some(((pod, _), unit)) = self.ledger.family(id).zip(self.ledger.unit(id)) else {
            return;
        };
        let has_gate = pod.spec.as_ref().is_some_and(|spec| spec.readiness_gate == Some(false));
        let is_listed = self.rollouts.of(&pod.uid).next().is_some();
        self.rollouts.have_news |=
            has_gate || is_listed || pod.is_under_way() || !unit.approvals.awaited.is_empty();
    }

    /// An OOM kill in the middle of a change stops it there.
    pub fn fail_transitions(&mut self, uid: &PodUid) {
        let Some(pod) = self.ledger.pod_mut(uid).filter(|pod| !pod.transitions.is_empty()) else {
            return;
        };
        pod.transitions.values_mut().for_each(|transition| transition.has_failed = true);
        self.ledger.mark_unsaved(ManagedId::Pod(uid.clone()));
        self.rollouts.have_news = true;
    }

    fn advance_rollouts(&mut self, now: Time) {
        let uids: Vec<_> = self.ledger.pods().map(|pod| pod.uid.clone()).collect();
        self.rollouts.progress.retain(|(uid, _), _| self.ledger.pod(uid).is_some());
        for uid in uids {
            self.advance_pod(&uid, now);
        }
    }

    fn advance_pod(&mut self, uid: &PodUid, now: Time) {
        let steps = self.ledger.steps(uid, &self.world, now, self.rollouts.settle);
        let mut known: BTreeMap<_, _> = self
            .rollouts
            .progress
            .extract_if((uid.clone(), None).., |(of, _), _| of == uid)
            .collect();
        for step in steps {
            let key = (uid.clone(), step.policy.clone());
            let progress = match known.remove(&key) {
                Some(old) if old.step == step => old,
                Some(old) if old.step.phase.name() == "verify" && step.phase.name() == "verify" => {
                    Progress { step, ..old }
                }
                _ => {
                    self.rollouts.serials += 1;
                    let progress =
                        Progress { step, serial: self.rollouts.serials, since: now, wait: None };
                    if matches!(progress.step.phase, Phase::Failed | Phase::Reverted) {
                        self.report_rollout(
                            &key,
                            progress.step.phase.name(),
                            None,
                            progress.reason(),
                        );
                    }
                    progress
                }
            };
            self.rollouts
                .progress
                .extend((progress.step.phase != Phase::Reverted).then_some((key, progress)));
        }
        self.scribe_called |= self.ledger.has_unsaved();
    }

    fn note_wait(&mut self, check: &Check, wait: Wait) -> Option<()> {
        let (key, progress) = self
            .rollouts
            .progress
            .iter_mut()
            .find(|(_, progress)| progress.serial == check.serial)?;
        let is_news =
            progress.wait.replace(wait.clone()).is_none_or(|old| old.name() != wait.name());
        let key = is_news.then(|| key.clone())?;
        self.report_rollout(&key, "waiting", Some(wait.name()), Some(wait.reason));
        Some(())
    }

    fn let_pass(&mut self, check: &Check) -> Option<()> {
        self.advance_pod(&check.uid, now());
        let step = self
            .rollouts
            .of(&check.uid)
            .find(|progress| progress.serial == check.serial)?
            .step
            .clone();
        self.ledger.pass(&check.uid, &step, &self.world);
        let action = if check.stage == Stage::PreCheck { "approved" } else { "completed" };
        self.report_rollout(&(check.uid.clone(), step.policy.clone()), action, None, None);
        self.resolve_family(
            &check.uid,
            &format!("policy/{} passed its transition rules", step.policy.unwrap_or_default()),
        );
        self.rollouts.have_news = true;
        Some(())
    }

    fn report_rollout(
        &mut self,
        (uid, policy): &(PodUid, Option<Arc<str>>),
        action: &'static str,
        rule: Option<String>,
        reason: Option<String>,
    ) {
        let detail = Detail::Rollout { policy: policy.clone(), action, rule, reason };
        self.report(self.ledger.name(&ManagedId::Pod(uid.clone())), detail);
    }
}

impl Progress {
    fn reason(&self) -> Option<String> {
        match &self.step.phase {
            Phase::Paused => Some("an operator has paused it".into()),
            Phase::Verify(why) => Some(why.clone()),
            Phase::Settle(end) => Some(format!("it is watched until {}", date(*end))),
            Phase::Failed => {
                Some("a process was OOM-killed after the change; revert or mend the policy".into())
            }
            Phase::PreCheck | Phase::PostCheck | Phase::Reverted => {
                self.wait.as_ref().map(|wait| wait.reason.clone())
            }
        }
    }

    fn describe(&self) -> String {
        let what = self
            .step
            .policy
            .as_ref()
            .map_or("the readiness gate".into(), |name| format!("the change of policy/{name}"));
        let on = self
            .wait
            .as_ref()
            .map(|wait| format!(", and waits on {}", wait.name()))
            .unwrap_or_default();
        format!(
            "{what} is at {}{on}{}",
            self.step.phase.name(),
            self.reason().map(|why| format!(": {why}")).unwrap_or_default()
        )
    }
}

impl Rollouts {
    pub fn new(settle: Duration) -> Self {
        Self { settle, ..Self::default() }
    }

    fn of<'a>(&'a self, uid: &'a PodUid) -> impl Iterator<Item = &'a Progress> {
        self.progress
            .range((uid.clone(), None)..)
            .take_while(move |((of, _), _)| of == uid)
            .map(|(_, progress)| progress)
    }

    /// `explain`'s notes on changes past PreCheck, which no setting shows as gated.
    pub fn notes<'a>(&'a self, uid: &'a PodUid) -> impl Iterator<Item = String> {
        self.of(uid)
            .filter(|progress| progress.step.phase != Phase::PreCheck)
            .map(Progress::describe)
    }

    /// Adds to a gated setting's status which rule it waits on.
    pub fn detail(&self, uid: &PodUid, want: Option<&Want>, status: Status) -> Status {
        let manager = want
            .and_then(|want| want.unmet.as_ref())
            .filter(|_| status.state == State::Gated)
            .map(|unmet| &unmet.manager);
        let progress = manager.and_then(|manager| {
            self.of(uid).find(|progress| {
                progress.step.policy.clone().map(Manager::Policy).as_ref() == Some(manager)
            })
        });
        progress.map_or(status, |progress| State::Gated.because(progress.describe()))
    }

    /// Pods by stage.
    pub fn census(&self) -> BTreeMap<&'static str, usize> {
        let mut census = BTreeMap::new();
        self.progress
            .values()
            .for_each(|progress| *census.entry(progress.step.phase.name()).or_default() += 1);
        census
    }
}
