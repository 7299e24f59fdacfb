//! Enters the result of a reconcile in the cgroup's state, and says what is worth reporting.

use std::time::Duration;

use cgwarden_model::{
    policy::Manager,
    setting::{BySetting, Curve, File, Key, State, Status, Units, Value, systemd},
};

use super::{
    context::PlanContext,
    decide::{FIGHT_SPAN, FREE_REPAIRS, is_over_budget},
    decision::{Action, Decision, Mismatch},
    effect,
    missed_resize::CRI_CHECK_TIMEOUT,
    note::{DriftAction, Note},
    observed::Observed,
    target::Target,
};
use crate::{
    backoff::Backoff,
    ledger::{
        CgroupState, Desired, ForeignWrite, Lift, PendingCriCheck, Retry, SettingState, WindowKind,
    },
};

/// The delays between tries of a value that the guard or the kernel refuses.
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_mins(1));

/// A v1 quota that has to follow a relative's gets this many tries before its refusal is reported.
const TRIES_BESIDE_RELATIVES: u32 = 3;
const LIFTED: &str = "it was lifted after a stall, and comes back when the usage has fallen";

/// The result of writing a setting: the value that was read back, or why it was not written.
pub type Outcome = Result<Value, Status>;

/// Updates each decided setting's state. `outcomes` has an entry for each one that was written.
pub fn record(
    cgroup: &mut CgroupState,
    decisions: Vec<Decision>,
    mut outcomes: BySetting<Outcome>,
    observed: &Observed,
    context: PlanContext<'_>,
) -> Vec<(Key, Note)> {
    let mut all = Vec::new();
    for decision in decisions {
        let key = &decision.target.key;
        let mut recorder = Recorder {
            cgroup,
            decision: &decision,
            key,
            context,
            notes: Vec::new(),
            is_over: false,
            is_transient: false,
        };
        recorder.record(outcomes.remove(key), observed);
        all.extend(recorder.notes.into_iter().map(|note| (key.clone(), note)));
    }
    cgroup.prune();
    all
}

/// Records the result for one setting.
struct Recorder<'a> {
    cgroup: &'a mut CgroupState,
    decision: &'a Decision,
    key: &'a Key,
    context: PlanContext<'a>,
    notes: Vec<Note>,
    /// Whether the setting has been put back and nothing claims it, so that it has no state any more.
    is_over: bool,
    /// Whether the state only lasts until a parent or a child has followed, and so gets no event.
    is_transient: bool,
}

impl Recorder<'_> {
    fn record(&mut self, outcome: Option<Outcome>, observed: &Observed) {
        let (Decision { mismatch, found, .. }, now) = (self.decision, self.context.now);
        let (action, found_now) = self.after_write(outcome);
        let is_last_in_window = self.cgroup.window().is_some() && self.context.closes_window;
        let setting = self.cgroup.setting_mut(self.key);
        if action == Action::AskCri {
            let check =
                |found: &Value| Box::new(PendingCriCheck { found: found.clone(), asked_at: now });
            setting.cri_check = observed.found(self.key).map(check);
            setting.deadline = Some(now + CRI_CHECK_TIMEOUT);
            return self.notes.push(Note::AskCri);
        }
        // A foreign value that an earlier reconcile left in place has been counted already.
        let last_seen = setting.found.as_ref().or(setting.known.tolerated.as_deref());
        let is_new_drift = *mismatch == Mismatch::Drift && last_seen != found.as_ref();
        let was_contested = setting.is_contested;
        setting.is_contested |=
            is_new_drift && is_over_budget(setting, now) && !matches!(action, Action::Skip(_));
        // A write of the target's value has caused no drift. A later one has, which the kernel merged.
        let foreign_write = setting.foreign_write.as_deref().cloned();
        let foreign_write = foreign_write
            .filter(|write| !has_target_value(write, &self.decision.target, self.context));

        if let Action::Wait(until) = action {
            setting.deadline = Some(until);
            if setting.is_contested && !was_contested {
                self.set_status(State::Enforced.into(), foreign_write);
            }
            return;
        }
        (setting.found, setting.foreign_write, setting.cri_check) = (found_now, None, None);
        let is_repair = is_new_drift || *mismatch == Mismatch::Reapply && action == Action::Write;
        track_fight(setting, is_repair, is_last_in_window, self.context);
        let last_retry = setting.retry.take();

        let mut status = match &action {
            Action::Keep | Action::Write => self.in_force(action == Action::Write, observed),
            Action::Skip(status) => self.skipped(status, observed),
            Action::Retry(status) => {
                self.schedule_retry(self.decision.target.value.clone(), last_retry.as_deref());
                self.follow_runtime();
                self.status_of_retry(status)
            }
            Action::Adopt(_) | Action::AskCri | Action::Wait(_) => return,
        };
        self.update_tolerated(&status);
        if is_new_drift {
            self.note_drift(&status, &action, foreign_write.clone());
        }
        if let (Some((desired, why)), Action::Write) =
            (self.decision.target.waiting.as_deref(), action)
        {
            self.schedule_retry(Some(desired.clone()), None);
            status = why.clone();
        }
        if !self.is_over {
            self.set_status(status, foreign_write);
        }
    }

    fn status_of_retry(&mut self, status: &Status) -> Status {
        // On v1 a pod's quota and its containers' bound each other, and two workers can change both.
        let failures = self.cgroup.setting(self.key).and_then(|one| one.retry.as_ref());
        if self.key.file == File::CfsQuota
            && failures.is_some_and(|retry| retry.failures <= TRIES_BESIDE_RELATIVES)
            && (self.decision.target.releases || self.follows_relative())
        {
            return State::Pending.into();
        }
        match (&status.reason, *self.cgroup.lift) {
            (Some(reason), Some(_)) if self.key.file == File::MemoryHigh => {
                status.state.because(format!("{LIFTED}; {reason}"))
            }
            _ => status.clone(),
        }
    }

    fn follows_relative(&self) -> bool {
        let winner = self.cgroup.desired().get(self.key).and_then(|one| one.winner.as_ref());
        winner.is_some_and(|winner| winner.with_pod || winner.manager == Manager::Derived)
    }

    /// Has the guard asked about the claimed `memory.high` from now on.
    fn finish_lift(&mut self) -> Status {
        self.cgroup.lift.set(Some(Lift::Done));
        let claimed = self.cgroup.desired().get(self.key).and_then(Desired::value).cloned();
        self.schedule_retry(claimed, None);
        self.cgroup.setting_mut(self.key).cause = Some("the usage has fallen after a stall".into());
        State::Deferred.because(LIFTED)
    }

    /// While a new value waits, a resize changes the value that is kept meanwhile.
    fn follow_runtime(&mut self) {
        let Decision { found: Some(found), mismatch: Mismatch::Change, .. } = self.decision else {
            return;
        };
        let desired = self.cgroup.desired().get(self.key);
        let resized = desired.and_then(|desired| desired.runtime_value()).cloned();
        if let Some(resized) = resized.filter(|value| self.context.is_met(self.key, value, found)) {
            self.cgroup.edit_known(self.key, |known| known.last_verified = Some(resized));
        }
    }

    /// Returns the action as it turned out, and the value that the file has now.
    fn after_write(&self, outcome: Option<Outcome>) -> (Action, Option<Value>) {
        let Decision { target, found, action, .. } = self.decision;
        let (Some(outcome), Some(value)) = (outcome, &target.value) else {
            return (action.clone(), found.clone());
        };
        let was_in_force = self.cgroup.known(self.key).last_verified.as_ref() == Some(value);
        match outcome {
            Err(status) => (Action::Retry(status), found.clone()),
            Ok(read) if self.context.is_met(self.key, value, &read) => (Action::Write, Some(read)),
            // If the kernel accepted this value before, another process wrote between the write and
            // the read-back. A release may differ too: a cpuset that cannot be emptied gets all CPUs.
            Ok(read) if (was_in_force || target.releases) && !read.is_invalid_partition(value) => {
                (Action::Write, Some(value.clone()))
            }
            Ok(read) => {
                let shown = self.key.print(&read, self.context.curve);
                let reason = format!("after the write the kernel shows {shown:?}");
                (Action::Retry(State::Refused.because(reason)), Some(read))
            }
        }
    }

    /// Records that the file has its target value, and returns the setting's status.
    fn in_force(&mut self, was_written: bool, observed: &Observed) -> Status {
        let (Decision { target, mismatch, .. }, key) = (self.decision, self.key);
        let Some(value) = &target.value else { return State::Pending.into() };
        if was_written && *mismatch == Mismatch::Reapply {
            self.notes.push(Note::Reapplied);
        }
        if *value == Value::number(0) {
            self.cgroup.edit_known(key, |known| known.weight_before_idle = None);
        }
        if target.relaxed {
            return State::Deferred
                .because("it is set aside until a resize or another update is over");
        }
        let before = self.cgroup.known(key).last_verified.clone();
        self.cgroup.edit_known(key, |known| {
            (known.last_verified, known.write_intent) = (Some(value.clone()), None);
        });
        let (is_new, in_window) = (before.as_ref() != Some(value), self.cgroup.window().is_some());
        // In a window the runtime gives systemd its own values, which replace the agent's.
        let systemd_may_differ = was_written && !in_window
            || (is_new || in_window) && (!target.is_runtime_value() || target.releases);
        let spares_group =
            key.file == File::OomGroup && *value == Value::number(0) && !target.releases;
        let unit_ends_on_oom = self.cgroup.unit_ends_on_oom;
        if systemd_may_differ && systemd::has_property(key.file)
            || spares_group && unit_ends_on_oom.is_none()
        {
            self.cgroup.systemd_pending.set(true);
        }
        if !was_written && (in_window || before.is_none()) {
            self.note_curve(value);
        }
        if target.waiting.is_some() {
            return State::Enforced.into();
        }
        if target.lifts {
            return self.finish_lift();
        }
        if key.file == File::MemoryHigh {
            self.cgroup.lift.set(None);
        }
        if is_new {
            self.note_change(before, value, was_written);
        }
        let setting = self.cgroup.setting_mut(key);
        setting.cause = None;
        if spares_group && unit_ends_on_oom == Some(true) {
            let reason =
                "the OOMPolicy of its systemd unit ends the whole container; recreate the pod";
            setting.shortfall = Some(reason.into());
        } else if target.shortfall.is_some() {
            setting.shortfall.clone_from(&target.shortfall);
        } else if let Some(ancestors) = observed.ancestors.get(key) {
            setting.shortfall = effect::shortfall(key, value, ancestors, self.context);
        } else if is_new && matches!(key.file, File::CpuBurst | File::CfsBurst)
            || !effect::depends_on_ancestors(key.file, self.context.node)
        {
            setting.shortfall = None;
        }
        let above = self.context.unsettled_above.iter().find(|(file, _)| *file == key.file);
        let waits_for_parent =
            above.filter(|_| setting.shortfall.is_some() && target.shortfall.is_none());
        // The ancestor has this looked at again, unless its own claim ends before its reconcile.
        if waits_for_parent.is_some_and(|(_, status)| status.state == State::Pending) {
            setting.deadline = Some(self.context.now + Duration::from_secs(2));
        }
        // Until a window ends, the runtime may still write a value from an old reply.
        if target.releases && self.context.open_window(self.cgroup).is_none() {
            self.finish_release();
        }
        self.is_transient = waits_for_parent.is_some();
        waits_for_parent.map_or(State::Enforced.into(), |(_, status)| status.clone())
    }

    /// Notes the curve by which the runtime has turned its shares into the weight in the file.
    fn note_curve(&mut self, value: &Value) {
        let found = &self.decision.found;
        if let (Value::Shares(shares), Some(Value::Limit(weight))) = (value, found)
            && let Some(curve) = weight.amount().and_then(|weight| Curve::seen(*shares, weight))
        {
            let is_certain = *found != Some(self.key.default_value());
            if is_certain || self.context.open_window(self.cgroup).is_none() {
                self.notes.push(Note::Curve { curve, is_certain });
            }
        }
    }

    /// Notes that `value` has replaced `before`, or the baseline if no value was verified before.
    fn note_change(&mut self, before: Option<Value>, value: &Value, was_written: bool) {
        let (key, target, context) = (self.key, &self.decision.target, self.context);
        let is_new_container = before.is_none() && self.cgroup.is_in(WindowKind::Start);
        let baseline_was_in_force =
            !target.is_runtime_value() && (was_written || !*self.cgroup.was_found_running);
        let from = match (before, &self.cgroup.known(key).baseline) {
            (Some(before), _) => before,
            (None, Some(baseline)) if baseline_was_in_force => baseline.clone(),
            (None, _) => return,
        };
        if context.is_met(key, value, &from) || context.is_met(key, &from, value) {
            return;
        }
        let adopted = target.is_runtime_value()
            && !was_written
            && (self.cgroup.is_in(WindowKind::Blind) || self.cgroup.after_downtime);
        self.notes.push(Note::Change {
            // A new container never ran with another value.
            from: (!is_new_container).then_some(from),
            to: value.clone(),
            manager: target.manager.clone(),
            adopted,
            cause: self.cgroup.setting_mut(key).cause.take(),
        });
    }

    /// Forgets the baseline of a setting that has been put back.
    fn finish_release(&mut self) {
        let desired = self.cgroup.desired().get(self.key);
        // An audited claim that would raise a pod's limit is worked out from the baseline.
        if desired.is_some_and(Desired::is_derived) && self.key.file.is_limit() {
            return;
        }
        let remaining = desired.and_then(Desired::value).cloned();
        self.is_over = desired.is_none();
        let forgets_untouched = self.is_over || self.context.mode.restores();
        self.cgroup.edit_known(self.key, |known| {
            (known.baseline, known.last_verified) = (None, remaining);
            if forgets_untouched {
                known.untouched = None;
            }
        });
    }

    fn skipped(&mut self, status: &Status, observed: &Observed) -> Status {
        if let Decision { target: Target { value: Some(value), .. }, found: Some(found), .. } =
            self.decision
            && let Some(ancestors) = observed.ancestors.get(self.key)
        {
            let [value, found] = [value, found].map(|own| effect::effective(own, ancestors));
            let is_claimed =
                self.cgroup.desired().get(self.key).is_some_and(|one| one.unmet.is_some());
            self.cgroup.setting_mut(self.key).is_redundant =
                !is_claimed && self.context.is_met(self.key, &value, &found);
        }
        let is_weight = matches!(self.key.file, File::CpuWeight | File::CpuShares);
        if status.state == State::Unsupported && self.decision.target.releases {
            self.finish_release();
        } else if status.state == State::Ineffective && is_weight {
            // The kernel drops the weight of an idle cgroup, so writing it again later is no repair.
            self.cgroup.edit_known(self.key, |known| known.last_verified = None);
        }
        status.clone()
    }

    fn schedule_retry(&mut self, value: Option<Value>, last: Option<&Retry>) {
        let value = value.unwrap_or_else(|| self.key.default_value());
        let failures = last.filter(|last| last.value == value).map_or(0, |last| last.failures) + 1;
        let at = self.context.now + RETRY.delay(failures);
        let setting = self.cgroup.setting_mut(self.key);
        setting.retry = Some(Box::new(Retry { value, failures, at }));
        setting.deadline = Some(at);
    }

    /// Remembers a value that stays in the file although it is not the desired one.
    fn update_tolerated(&mut self, status: &Status) {
        let Decision { target: Target { value, releases, .. }, found, .. } = self.decision;
        self.cgroup.edit_known(self.key, |known| {
            let differs = known.last_verified.is_some() && known.last_verified != *value;
            let tolerated = match status.state {
                State::Paused | State::Audit => found.clone(),
                // A restore leaves a huge page limit at another value than the runtime asked for.
                State::Enforced if *releases && differs => value.clone(),
                _ => None,
            };
            known.tolerated = tolerated.map(Box::new);
        });
    }

    fn note_drift(
        &mut self,
        status: &Status,
        action: &Action,
        foreign_write: Option<ForeignWrite>,
    ) {
        let Decision { target, found, .. } = self.decision;
        let (Some(desired), Some(found)) = (target.value.clone(), found.clone()) else { return };
        let action = match (action, status.state) {
            (Action::Write, _) => DriftAction::Repaired,
            (_, State::Deferred) => DriftAction::Deferred,
            (_, State::Refused) => DriftAction::Refused,
            _ => DriftAction::Reported,
        };
        self.cgroup.drifts += 1;
        // Another NRI plugin can update a container without any event, and only CRI shows that.
        if self.key.file.is_in_requests() {
            self.notes.push(Note::AskCri);
        }
        let reason = status.reason.clone();
        self.notes.push(Note::Drift { desired, found, action, reason, foreign_write });
    }

    /// Sets the status that users see, and notes it if its state is new. `own` is the status of
    /// the target, which a higher claim that is not met can hide.
    fn set_status(&mut self, own: Status, foreign_write: Option<ForeignWrite>) {
        let (key, target) = (self.key, &self.decision.target);
        let Some(setting) = self.cgroup.setting(key) else { return };
        let desired = self.cgroup.desired().get(key);
        let is_in_file = |value: &Option<Value>| {
            let both = value.as_ref().zip(setting.found.as_ref());
            both.is_some_and(|(value, found)| self.context.is_met(key, value, found))
        };
        let shortfall = desired
            .and_then(|desired| desired.winner.as_ref()?.note.as_ref())
            .or(setting.shortfall.as_ref());
        let (status, unmet) = match desired.and_then(|desired| desired.unmet.as_deref()) {
            Some(unmet)
                if own.state == State::Unsupported
                    && (key.file.is_reservation() || unmet.manager == Manager::Derived) =>
            {
                (own, None)
            }
            Some(unmet) if unmet.status.state == State::Audit && is_in_file(&unmet.value) => {
                (State::Enforced.into(), Some(unmet))
            }
            Some(unmet)
                if own.state < unmet.status.state
                    || matches!(own.state, State::Unsupported | State::Audit)
                    || target.value.is_none() =>
            {
                (unmet.status.clone(), Some(unmet))
            }
            _ if own.state != State::Enforced => (own, None),
            _ if setting.is_contested => {
                let reason = "another writer keeps changing it, so repairs are slowed";
                (State::Contested.because(reason), None)
            }
            _ => (shortfall.map_or(own, |reason| State::Ineffective.because(reason)), None),
        };
        let (desired, manager) = match unmet {
            Some(unmet) => (unmet.value.clone(), Some(unmet.manager.clone())),
            None if target.lifts => {
                (desired.and_then(Desired::value).cloned(), target.manager.clone())
            }
            None => (target.value.clone(), target.manager.clone()),
        };
        self.cgroup.setting_mut(key).status = status.clone();

        let is_transient = self.is_transient
            || self.context.open_window(self.cgroup).is_some()
            || self.cgroup.is_paused()
            || status.state == State::Pending;
        if is_transient || self.cgroup.status(key).is_none() || self.cgroup.needs_no_attention(key)
        {
            return;
        }
        let is_unrepaired = |note: &Note| matches!(note, Note::Drift { action, .. } if *action != DriftAction::Repaired);
        let drift_event_says_it =
            status.state != State::Contested && self.notes.iter().any(is_unrepaired);
        let setting = self.cgroup.setting_mut(key);
        let last_reported = setting.reported.replace(status.state).unwrap_or(State::Enforced);
        if last_reported != status.state && !drift_event_says_it {
            let found = setting.found.clone();
            self.notes.push(Note::Became { status, desired, found, manager, foreign_write });
        }
    }
}

/// Whether the bytes of this write are known to mean the target's value.
fn has_target_value(write: &ForeignWrite, target: &Target, context: PlanContext<'_>) -> bool {
    let (Some(text), Target { key, value: Some(value), .. }) = (&write.text, target) else {
        return false;
    };
    let mut written = key.file.parse(text, Units::Kernel).into_iter().flatten();
    written.any(|(line, written)| line == *key && context.is_met(key, value, &written.or(value)))
}

/// Counts a repair, and ends a fight with another writer after a minute without one.
fn track_fight(
    setting: &mut SettingState,
    is_repair: bool,
    is_last_in_window: bool,
    context: PlanContext<'_>,
) {
    if is_repair {
        setting.repairs.drain(..setting.repairs.len().saturating_sub(FREE_REPAIRS - 1));
        setting.repairs.push(context.now);
    }
    // What the runtime overwrote in a window does not count towards a fight.
    if is_last_in_window && !setting.is_contested {
        setting.repairs.clear();
    }
    let end =
        setting.repairs.last().map(|last| *last + FIGHT_SPAN).filter(|end| *end > context.now);
    setting.is_contested &= end.is_some();
    setting.deadline = if setting.is_contested { end } else { None };
}
