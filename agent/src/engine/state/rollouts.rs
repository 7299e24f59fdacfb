//! The progress of each pod that is in a gated change, and the checks that the gates thread has to run.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use cgwarden_model::{
    event::Detail,
    identity::{ManagedId, PodUid},
    policy::{Manager, transition::Stage},
    setting::{State, Status},
};
use tokio::sync::Notify;

use super::journal::Journal;
use crate::{
    claims::{
        NodeContext,
        gates::{self, Phase, RolloutStep},
    },
    clock::{Clock, Time},
    gate::{Check, Wait},
    ledger::{Desired, Ledger, Managed},
};

/// A pod and a policy. No policy stands for the first check of the pod's readiness gate.
type RolloutKey = (PodUid, Option<Arc<str>>);

/// Every pod that is in a gated change or waits for one, as of the last [`Rollouts::advance_all`].
pub struct Rollouts {
    progress: BTreeMap<RolloutKey, Progress>,
    last_serial: u64,
    /// How long a verified change is watched before its PostCheck.
    settle: Duration,
    /// How often the documents have changed.
    revision: u64,
    clock: Clock,
    wakeup: Arc<Notify>,
}

pub struct Progress {
    pub step: RolloutStep,
    /// Identifies this step, so that the result of an earlier check is not taken for it.
    serial: u64,
    pub since: Time,
    /// Why the step's last check did not pass.
    pub wait: Option<Wait>,
}

/// What the gates thread has to do. It is empty while no change is under way.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Agenda {
    /// The checks that are due, the longest waiting first.
    pub checks: Vec<Check>,
    /// The pods that keep their slots in the budgets.
    pub changing: BTreeSet<PodUid>,
    /// The readiness gates that have to be changed.
    pub readiness: Vec<ReadinessGate>,
    /// This grows whenever a rule in a file may have changed.
    pub revision: u64,
}

/// The value that a pod's readiness gate should have.
#[derive(Debug, PartialEq, Eq)]
pub struct ReadinessGate {
    pub uid: PodUid,
    pub namespace: String,
    pub pod: String,
    pub is_open: bool,
}

impl Rollouts {
    pub fn new(settle: Duration, clock: Clock) -> Self {
        let (progress, wakeup) = (BTreeMap::new(), Arc::default());
        Self { progress, last_serial: 0, settle, revision: 0, clock, wakeup }
    }

    pub fn wakeup(&self) -> Arc<Notify> {
        Arc::clone(&self.wakeup)
    }

    /// Wakes the gates thread if something that happened to this cgroup can move its pod on.
    pub fn wake_if_affected(&self, managed: Managed<'_>) {
        let Some(pod) = managed.pod() else { return };
        let has_closed_gate =
            pod.spec.as_ref().is_some_and(|spec| spec.readiness_gate == Some(false));
        let is_awaiting = !managed.cgroup().approvals.awaited.is_empty();
        if has_closed_gate
            || is_awaiting
            || pod.is_in_rollout()
            || self.of_pod(&pod.uid).next().is_some()
        {
            self.wakeup.notify_one();
        }
    }

    pub fn note_documents_changed(&mut self) {
        self.revision += 1;
        self.wakeup.notify_one();
    }

    /// Moves every pod on as far as it goes without a check.
    pub fn advance_all(
        &mut self,
        ledger: &mut Ledger,
        context: &NodeContext,
        journal: &mut Journal,
        now: Time,
    ) {
        self.progress.retain(|(uid, _), _| ledger.pod(uid).is_some());
        for uid in ledger.pods().map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
            self.advance(&uid, ledger, context, journal, now);
        }
    }

    fn advance(
        &mut self,
        uid: &PodUid,
        ledger: &mut Ledger,
        context: &NodeContext,
        journal: &mut Journal,
        now: Time,
    ) {
        let mut known: BTreeMap<_, _> =
            self.progress.extract_if((uid.clone(), None).., |(of, _), _| of == uid).collect();
        for step in gates::advance(ledger, context, uid, now, self.settle) {
            let key = (uid.clone(), step.policy.clone());
            let is_verifying = |step: &RolloutStep| matches!(step.phase, Phase::Verify(_));
            let progress = match known.remove(&key) {
                Some(old) if old.step == step || is_verifying(&old.step) && is_verifying(&step) => {
                    Progress { step, ..old }
                }
                _ => {
                    self.last_serial += 1;
                    let progress =
                        Progress { step, serial: self.last_serial, since: now, wait: None };
                    if matches!(progress.step.phase, Phase::Failed | Phase::Reverted) {
                        report(
                            journal,
                            ledger,
                            &key,
                            progress.step.phase.name(),
                            None,
                            self.reason(&progress),
                        );
                    }
                    progress
                }
            };
            if progress.step.phase != Phase::Reverted {
                self.progress.insert(key, progress);
            }
        }
    }

    /// Returns what the gates thread has to do, and how soon that changes by itself.
    pub fn agenda(&self, ledger: &Ledger, now: Time) -> (Agenda, Option<Duration>) {
        let (mut agenda, mut next) =
            (Agenda { revision: self.revision, ..Agenda::default() }, None);
        for ((uid, _), Progress { step, serial, .. }) in &self.progress {
            let Some(pod) = ledger.pod(uid) else { continue };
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
        for pod in ledger.pods() {
            if !pod.transitions.is_empty() {
                agenda.changing.insert(pod.uid.clone());
            }
            let present = pod.spec.as_ref().and_then(|spec| spec.readiness_gate);
            if let Some(is_open) = pod.deserves_readiness()
                && Some(is_open) != present
            {
                let (uid, namespace) = (pod.uid.clone(), pod.namespace.clone());
                agenda.readiness.push(ReadinessGate {
                    uid,
                    namespace,
                    pod: pod.name.clone(),
                    is_open,
                });
            }
        }
        (agenda, next)
    }

    /// Notes why a check did not pass, and reports it if the pod now waits on another rule.
    pub fn note_wait(&mut self, check: &Check, wait: Wait, ledger: &Ledger, journal: &mut Journal) {
        let Some((key, progress)) =
            self.progress.iter_mut().find(|(_, one)| one.serial == check.serial)
        else {
            return;
        };
        if progress.wait.replace(wait.clone()).is_none_or(|old| old.name() != wait.name()) {
            report(journal, ledger, key, "waiting", Some(wait.name()), Some(wait.reason));
        }
    }

    /// Takes a pod past a check, and returns the step that it passed. Returns `None` if the pod has
    /// moved on meanwhile. Resolve the pod afterwards.
    pub fn pass(
        &mut self,
        check: &Check,
        ledger: &mut Ledger,
        context: &NodeContext,
        journal: &mut Journal,
        now: Time,
    ) -> Option<RolloutStep> {
        self.advance(&check.uid, ledger, context, journal, now);
        let step =
            self.of_pod(&check.uid).find(|progress| progress.serial == check.serial)?.step.clone();
        gates::pass_check(ledger, context, &check.uid, &step);
        let action = if check.stage == Stage::PreCheck { "approved" } else { "completed" };
        report(journal, ledger, &(check.uid.clone(), step.policy.clone()), action, None, None);
        self.wakeup.notify_one();
        Some(step)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&PodUid, &Progress)> {
        self.progress.iter().map(|((uid, _), progress)| (uid, progress))
    }

    fn of_pod<'a>(&'a self, uid: &'a PodUid) -> impl Iterator<Item = &'a Progress> {
        let from_pod = self.progress.range((uid.clone(), None)..);
        from_pod.take_while(move |((of, _), _)| of == uid).map(|(_, progress)| progress)
    }

    /// Returns why a pod is at its step.
    pub fn reason(&self, progress: &Progress) -> Option<String> {
        match &progress.step.phase {
            Phase::Paused => Some("an operator has paused it".into()),
            Phase::Verify(reason) => Some(reason.clone()),
            Phase::Settle(end) => Some(format!("it is watched until {}", self.clock.date(*end))),
            Phase::Failed => {
                Some("a process was OOM-killed after the change; revert or mend the policy".into())
            }
            Phase::PreCheck | Phase::PostCheck | Phase::Reverted => {
                progress.wait.as_ref().map(|wait| wait.reason.clone())
            }
        }
    }

    fn describe(&self, progress: &Progress) -> String {
        let what = match &progress.step.policy {
            Some(name) => format!("the change of policy/{name}"),
            None => "the readiness gate".into(),
        };
        let rule = progress.wait.as_ref().map(|wait| format!(", and waits on {}", wait.name()));
        let reason = self.reason(progress).map(|reason| format!(": {reason}"));
        format!(
            "{what} is at {}{}{}",
            progress.step.phase.name(),
            rule.unwrap_or_default(),
            reason.unwrap_or_default()
        )
    }

    /// Describes a pod's changes that are past their PreCheck. No setting shows those as gated.
    pub fn notes<'a>(&'a self, uid: &'a PodUid) -> impl Iterator<Item = String> {
        let past_precheck =
            self.of_pod(uid).filter(|progress| progress.step.phase != Phase::PreCheck);
        past_precheck.map(|progress| self.describe(progress))
    }

    /// Adds to the status of a gated setting which rule it waits on.
    pub fn explain_gated(&self, uid: &PodUid, desired: Option<&Desired>, status: Status) -> Status {
        let manager = desired.and_then(|desired| Some(&desired.unmet.as_ref()?.manager));
        if let (State::Gated, Some(Manager::Policy(name))) = (status.state, manager)
            && let Some(progress) =
                self.of_pod(uid).find(|one| one.step.policy.as_ref() == Some(name))
        {
            return State::Gated.because(self.describe(progress));
        }
        status
    }

    pub fn pods_by_phase(&self) -> BTreeMap<&'static str, usize> {
        let mut counts = BTreeMap::new();
        for progress in self.progress.values() {
            *counts.entry(progress.step.phase.name()).or_default() += 1;
        }
        counts
    }
}

fn report(
    journal: &mut Journal,
    ledger: &Ledger,
    (uid, policy): &RolloutKey,
    action: &'static str,
    rule: Option<String>,
    reason: Option<String>,
) {
    let detail = Detail::Rollout { policy: policy.clone(), action, rule, reason };
    journal.report(ledger.name(&ManagedId::Pod(uid.clone())), detail);
}

#[cfg(test)]
mod tests {
    use cgwarden_model::{identity::ContainerId, setting::Node};
    use futures_util::FutureExt;

    use super::*;
    use crate::claims;

    #[test]
    fn a_gated_change_gets_a_check_whose_result_counts_only_once() {
        let spec = "transitionRules: [careful], container: {unified: {pids.max: 5}}";
        let (context, now) = (NodeContext::example(Node::example_v2(), &[spec]), Time::ZERO);
        let ((mut ledger, _, id), mut journal) = (Ledger::example(), Journal::default());
        let mut rollouts = Rollouts::new(Duration::ZERO, Clock::monotonic());
        ledger.edit_container(&ContainerId::new("c").unwrap()).unwrap().has_had_dir = true;
        rollouts.wake_if_affected(ledger.get(&id).unwrap());
        assert_eq!(rollouts.wakeup.notified().now_or_never(), None);
        claims::resolve(&mut ledger, &context, &id, "", now);
        rollouts.wake_if_affected(ledger.get(&id).unwrap());
        assert_eq!(rollouts.wakeup.notified().now_or_never(), Some(()));

        rollouts.advance_all(&mut ledger, &context, &mut journal, now);
        let check = rollouts.agenda(&ledger, now).0.checks.remove(0);
        for _ in 0..2 {
            rollouts.note_wait(&check, Wait::new("careful", None, "busy"), &ledger, &mut journal);
        }
        assert_eq!((check.stage, journal.take_events().len()), (Stage::PreCheck, 1));
        for passes in [true, false] {
            assert_eq!(
                rollouts.pass(&check, &mut ledger, &context, &mut journal, now).is_some(),
                passes
            );
            claims::resolve(&mut ledger, &context, &id, "", now);
        }
    }
}
