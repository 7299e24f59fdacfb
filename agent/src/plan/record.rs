//! Enters the result of a verification in the ledger, and says what is worth reporting.

use std::{sync::Arc, time::Duration};

use cgwarden_model::{
    policy::Manager,
    setting::{BySetting, Controller, Curve, File, Key, State, Status, Value, systemd},
};

use super::{
    Action, Decision, Pass, Survey, Target, effect,
    judge::{ANSWER_TIME, Cause, FIGHT_SPAN, FREE_REPAIRS, is_over_budget},
};
use crate::ledger::{Question, Retry, Sighting, Time, Unit, WindowKind};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_mins(1);

/// What came of writing a setting: the value read back, or the kernel's refusal.
pub type Outcome = Result<Value, String>;

/// Something that happened to one setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Drift {
        wanted: Value,
        found: Value,
        action: DriftAction,
        reason: Option<String>,
        sighting: Option<Sighting>,
    },
    Change {
        from: Option<Value>,
        to: Value,
        manager: Option<Manager>,
        adopted: bool,
        cause: Option<Arc<str>>,
    },
    Reapplied,
    /// Its state is now this one.
    Became {
        status: Status,
        wanted: Option<Value>,
        found: Option<Value>,
        manager: Option<Manager>,
        sighting: Option<Sighting>,
    },
    /// It shows that the runtime uses this curve. Not `certain` if systemd's default fits too.
    Curve {
        curve: Curve,
        certain: bool,
    },
    /// The runtime is to be asked for its values.
    Ask,
    /// A stored field changed.
    Unsaved,
}

/// What was done about drift.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriftAction {
    Repaired,
    Deferred,
    Refused,
    Reported,
}

impl DriftAction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Repaired => "repaired",
            Self::Deferred => "deferred",
            Self::Refused => "refused",
            Self::Reported => "reported",
        }
    }
}

impl Decision {
    /// Notes what has to be known after a crash in the middle of this. True if that was new, and so
    /// must be stored before the write.
    pub fn prepare(&self, unit: &mut Unit, pass: Pass<'_>) -> bool {
        self.keep_baseline(unit) | self.keep_intent(unit, pass)
    }

    fn keep_intent(&self, unit: &mut Unit, pass: Pass<'_>) -> bool {
        let Target { key, value: Some(value), relaxed: false, .. } = &self.target else {
            return false;
        };
        let is_known =
            [&unit.settled, &unit.intended].iter().any(|all| all.get(key) == Some(value));
        if self.action != Action::Write || is_known {
            return false;
        }
        let earlier = unit.intended.insert(key.clone(), value.clone());
        let is_written = |earlier: &Value| {
            self.found.as_ref().is_some_and(|found| pass.is_met(key, earlier, found))
        };
        unit.settled.extend(earlier.filter(is_written).map(|earlier| (key.clone(), earlier)));
        true
    }

    /// What the file held before a policy first had it: the way back.
    fn keep_baseline(&self, unit: &mut Unit) -> bool {
        let key = &self.target.key;
        let is_first = key.file.controller() == Controller::Hugetlb
            && self.action == Action::Write
            && !self.target.releases
            && !unit.untouched.contains_key(key);
        unit.untouched
            .extend(self.found.clone().filter(|_| is_first).map(|found| (key.clone(), found)));
        let by_policy =
            self.target.manager.as_ref().is_some_and(|manager| *manager != Manager::Runtime);
        let Some(found) =
            self.found.as_ref().filter(|_| by_policy && !unit.baselines.contains_key(key))
        else {
            return is_first;
        };
        // A late cgroup that has the value already most likely has it from an earlier agent.
        let is_ours =
            unit.is_late && self.action == Action::Keep && !key.file.is_resized_by_kubelet();
        unit.baselines
            .insert(key.clone(), if is_ours { key.default_value() } else { found.clone() });
        true
    }
}

pub fn record(
    unit: &mut Unit,
    decisions: Vec<Decision>,
    mut outcomes: BySetting<Outcome>,
    survey: &Survey,
    pass: Pass<'_>,
) -> Vec<(Key, Note)> {
    let mut all = Vec::new();
    for decision in decisions {
        let key = decision.target.key.clone();
        let mut entry = Entry { unit, decision, pass, notes: Vec::new() };
        entry.record(outcomes.remove(&key), survey);
        all.extend(entry.notes.into_iter().map(|note| (key.clone(), note)));
    }
    all
}

struct Entry<'a> {
    unit: &'a mut Unit,
    decision: Decision,
    pass: Pass<'a>,
    notes: Vec<Note>,
}

impl Entry<'_> {
    fn record(&mut self, outcome: Option<Outcome>, survey: &Survey) {
        let (key, now) = (self.decision.target.key.clone(), self.pass.now);
        let (action, found_now) = self.after_write(outcome);
        let in_window = self.unit.window.is_some();
        let track = self.unit.tracks.entry(key.clone()).or_default();
        if action == Action::Ask {
            track.question = survey
                .found(&key)
                .map(|found| Box::new(Question { found: found.clone(), at: now }));
            track.wake = Some(now + ANSWER_TIME);
            return self.notes.push(Note::Ask);
        }
        let is_drift = self.decision.cause == Cause::Drift
            && track.found.as_ref().or(self.unit.standing.get(&key))
                != self.decision.found.as_ref();
        let was_contested = track.contested;
        track.contested |=
            is_drift && is_over_budget(track, now) && !matches!(action, Action::Hold(_));
        let sighting = track.sighting.as_deref().cloned();

        if let Action::Wait(until) = action {
            track.wake = Some(until);
            if track.contested && !was_contested {
                self.show(Status::from(State::Enforced), sighting);
            }
            return;
        }
        (track.found, track.sighting, track.question, track.wake) = (found_now, None, None, None);
        if is_drift || self.decision.cause == Cause::Reapply && action == Action::Write {
            track.repairs.drain(..track.repairs.len().saturating_sub(FREE_REPAIRS - 1));
            track.repairs.push(now);
        }
        // What the runtime overwrote in a window does not count towards a fight.
        if in_window && self.pass.closing && !track.contested {
            track.repairs.clear();
        }
        let calm = track.repairs.last().map(|last| *last + FIGHT_SPAN).filter(|calm| *calm > now);
        track.contested &= calm.is_some();
        track.wake = calm.filter(|_| track.contested);
        let old_retry = track.retry.take();

        let status = match &action {
            Action::Keep | Action::Write => self.settle(action == Action::Write, survey),
            Action::Hold(status) => self.hold(status),
            Action::Retry(status) => {
                self.back_off(old_retry.as_deref());
                status.clone()
            }
            Action::Adopt(_) | Action::Ask | Action::Wait(_) => return,
        };
        self.note_standing(&status);
        if is_drift {
            self.note_drift(&status, &action, sighting.clone());
        }
        if self.unit.tracks.contains_key(&key) {
            self.show(status, sighting);
        }
    }

    /// The action as it turned out, and what the file holds now.
    fn after_write(&self, outcome: Option<Outcome>) -> (Action, Option<Value>) {
        let Decision { target, found, action, .. } = &self.decision;
        let (Some(outcome), Some(value)) = (outcome, &target.value) else {
            return (action.clone(), found.clone());
        };
        match outcome {
            Err(refusal) => (Action::Retry(State::Refused.because(refusal)), found.clone()),
            Ok(read) if self.pass.is_met(&target.key, value, &read) => (Action::Write, Some(read)),
            // The kernel took this value before, so someone wrote between our write and our read.
            // A cpuset that cannot be emptied gets all CPUs instead.
            Ok(_) if self.unit.settled.get(&target.key) == Some(value) || target.releases => {
                (Action::Write, Some(value.clone()))
            }
            Ok(read) => {
                let shown = target.key.print(&read, self.pass.curve);
                (
                    Action::Retry(
                        State::Refused
                            .because(format!("after the write the kernel shows {shown:?}")),
                    ),
                    Some(read),
                )
            }
        }
    }

    fn settle(&mut self, written: bool, survey: &Survey) -> Status {
        let Decision { target, found, cause, .. } = &self.decision;
        let (key, Some(value)) = (&target.key, &target.value) else { return State::Pending.into() };
        if written && *cause == Cause::Reapply {
            self.notes.push(Note::Reapplied);
        }
        if target.relaxed {
            return State::Deferred.because("it is off while the runtime updates the container");
        }
        self.notes.extend(self.unit.intended.remove(key).map(|_| Note::Unsaved));
        let before = self.unit.settled.insert(key.clone(), value.clone());
        let why = self.unit.tracks.get_mut(key).and_then(|track| track.cause.take());
        let by_runtime = target.manager == Some(Manager::Runtime);
        // Within a window the runtime tells systemd its own values, over whatever we told it.
        let is_new = before.as_ref() != Some(value) || self.unit.window.is_some();
        let is_ours =
            written && self.unit.window.is_none() || is_new && (!by_runtime || target.releases);
        self.unit.is_untold |= is_ours && systemd::has_property(key.file);
        if let (Value::Shares(shares), Some(Value::Limit(weight))) = (value, found)
            && !written
            && (self.unit.window.is_some() || before.is_none())
            && let Some(curve) = weight.amount().and_then(|weight| Curve::seen(*shares, weight))
        {
            let certain = found != &Some(key.default_value());
            if certain || self.pass.open_window(self.unit).is_none() {
                self.notes.push(Note::Curve { curve, certain });
            }
        }
        if before.as_ref() != Some(value) {
            self.notes.push(Note::Unsaved);
            // A new container never ran with anything else.
            let is_first = before.is_none() && self.unit.is_in(WindowKind::Start);
            let from = before.or_else(|| {
                self.unit
                    .baselines
                    .get(key)
                    .filter(|_| !by_runtime && (written || !self.unit.is_late))
                    .cloned()
            });
            let is_same = |from: &Value| {
                self.pass.is_met(key, value, from) || self.pass.is_met(key, from, value)
            };
            if from.as_ref().is_some_and(|from| !is_same(from)) {
                let from = from.filter(|_| !is_first);
                let adopted = by_runtime
                    && !written
                    && (self.unit.is_in(WindowKind::Blind) || self.unit.after_downtime);
                self.notes.push(Note::Change {
                    from,
                    to: value.clone(),
                    manager: target.manager.clone(),
                    adopted,
                    cause: why,
                });
            }
        }
        if let Some(ancestors) = survey.ancestors.get(key) {
            let capped = effect::shortfall(key, value, ancestors, &self.pass.world.node);
            self.unit.tracks.entry(key.clone()).or_default().capped = capped;
        }
        // Until a window ends, the runtime may still write what an old reply carried.
        if target.releases && self.pass.open_window(self.unit).is_none() {
            self.finish_release();
        }
        State::Enforced.into()
    }

    fn finish_release(&mut self) {
        let key = &self.decision.target.key;
        self.unit.baselines.remove(key);
        if self.pass.world.restores() || !self.unit.wanted.contains_key(key) {
            self.unit.untouched.remove(key);
        }
        self.notes.push(Note::Unsaved);
        match self.unit.wanted.get(key).and_then(|want| want.claim.as_ref()) {
            Some(claim) => self.unit.settled.insert(key.clone(), claim.value.clone()),
            None => self.unit.settled.remove(key),
        };
        if !self.unit.wanted.contains_key(key) {
            self.unit.tracks.remove(key);
        }
    }

    fn hold(&mut self, status: &Status) -> Status {
        let key = &self.decision.target.key;
        if status.state == State::Unsupported && self.decision.target.releases {
            self.finish_release();
        } else if status.state == State::Ineffective
            && matches!(key.file, File::CpuWeight | File::CpuShares)
        {
            // The weight is lost while idle, so its return will be no repair.
            self.notes.extend(self.unit.settled.remove(key).map(|_| Note::Unsaved));
        }
        status.clone()
    }

    fn back_off(&mut self, last: Option<&Retry>) {
        let target = &self.decision.target;
        let value = target.value.clone().unwrap_or_else(|| target.key.default_value());
        let failures = last.filter(|last| last.value == value).map_or(0, |last| last.failures) + 1;
        let at: Time =
            self.pass.now + LONGEST_RETRY.min(FIRST_RETRY * (1 << (failures - 1).min(16)));
        let track = self.unit.tracks.entry(target.key.clone()).or_default();
        track.retry = Some(Box::new(Retry { value, failures, at }));
        track.wake = Some(at);
    }

    fn note_standing(&mut self, status: &Status) {
        let (Target { key, value, releases, .. }, found) =
            (&self.decision.target, &self.decision.found);
        let standing = match status.state {
            State::Paused | State::Audit => found.clone(),
            // A restore leaves a huge page limit short of what the runtime asked for.
            State::Enforced
                if *releases
                    && self
                        .unit
                        .settled
                        .get(key)
                        .is_some_and(|settled| Some(settled) != value.as_ref()) =>
            {
                value.clone()
            }
            _ => None,
        };
        let before = match &standing {
            Some(value) => self.unit.standing.insert(key.clone(), value.clone()),
            None => self.unit.standing.remove(key),
        };
        self.notes.extend((before != standing).then_some(Note::Unsaved));
    }

    fn note_drift(&mut self, status: &Status, action: &Action, sighting: Option<Sighting>) {
        let (Some(wanted), Some(found)) =
            (self.decision.target.value.clone(), self.decision.found.clone())
        else {
            return;
        };
        let action = match (action, status.state) {
            (Action::Write, _) => DriftAction::Repaired,
            (_, State::Deferred) => DriftAction::Deferred,
            (_, State::Refused) => DriftAction::Refused,
            _ => DriftAction::Reported,
        };
        self.unit.drifts += 1;
        // Another NRI plugin can update a container without any event.
        self.notes.extend(self.decision.target.key.file.is_in_requests().then_some(Note::Ask));
        self.notes.push(Note::Drift {
            wanted,
            found,
            action,
            reason: status.reason.clone(),
            sighting,
        });
    }

    /// Sets the state that users see, and notes it if it is news.
    fn show(&mut self, own: Status, sighting: Option<Sighting>) {
        let Decision { target, .. } = &self.decision;
        let window_open = self.pass.open_window(self.unit).is_some();
        let want = self.unit.wanted.get(&target.key);
        let track = self.unit.tracks.entry(target.key.clone()).or_default();
        let audit_is_met = |value: &Option<Value>| {
            value
                .as_ref()
                .zip(track.found.as_ref())
                .is_some_and(|(value, found)| self.pass.is_met(&target.key, value, found))
        };
        let unmet = want.and_then(|want| want.unmet.as_deref());
        let note =
            want.and_then(|want| want.claim.as_ref()?.note.as_ref()).or(track.capped.as_ref());
        let (status, unmet) = match unmet {
            Some(_) if own.state == State::Unsupported && target.key.file.is_reservation() => {
                (own, None)
            }
            Some(unmet) if unmet.status.state == State::Audit && audit_is_met(&unmet.value) => {
                (State::Enforced.into(), Some(unmet))
            }
            Some(unmet)
                if own.state < unmet.status.state
                    || own.state == State::Unsupported
                    || target.value.is_none()
                    || own.state == State::Audit =>
            {
                (unmet.status.clone(), Some(unmet))
            }
            _ if own.state != State::Enforced => (own, None),
            _ if track.contested => (
                State::Contested.because("another writer keeps changing it, so repairs are slowed"),
                None,
            ),
            _ => (note.map_or(own, |note| State::Ineffective.because(note)), None),
        };
        track.status = status.clone();

        let drift_said_it = status.state != State::Contested && self.notes.iter().any(|note| matches!(note, Note::Drift { action, .. } if *action != DriftAction::Repaired));
        let passing = window_open
            || self.unit.is_paused
            || status.state == State::Pending
            || self.unit.status(&target.key).is_none();
        let Some(track) = self.unit.tracks.get_mut(&target.key).filter(|_| !passing) else {
            return;
        };
        if track.announced.replace(status.state).unwrap_or(State::Enforced) != status.state
            && !drift_said_it
        {
            let (wanted, manager) = match unmet {
                Some(unmet) => (unmet.value.clone(), Some(unmet.manager.clone())),
                None => (target.value.clone(), target.manager.clone()),
            };
            self.notes.push(Note::Became {
                status,
                wanted,
                found: track.found.clone(),
                manager,
                sighting,
            });
        }
    }
}
