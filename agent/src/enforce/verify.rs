//! One verification of one cgroup: read, decide, write, read back, record.

use std::sync::Arc;

use cgwarden_model::{
    event::Trigger,
    identity::ManagedId,
    setting::{BySetting, File, Key, Node, Reading, State, Value, v1},
};

use super::{
    core::{Alarm, Core, Work},
    describe::describe,
    now,
    survey::Depth,
    worker::Worker,
};
use crate::{
    cgroup::Tree,
    ledger::{Time, Unit, WindowKind},
    plan::{self, Action, Decision, Note, Outcome, Pass, Step, Survey, Target},
};

/// What a verification set out from.
struct Brief {
    generation: u64,
    levels: Vec<String>,
    node: Arc<Node>,
    depth: Depth,
    /// Whether it covers every setting.
    is_full: bool,
    /// After downtime every cgroup is repaired before any is held against its ancestors.
    is_hurried: bool,
    closing: bool,
}

impl Worker {
    pub fn verify(&mut self, id: &ManagedId, mut work: Work) {
        let shared = Arc::clone(&self.shared);
        let is_unplaced = shared.lock().levels(id).is_empty();
        if let Some(trigger) = work.locate.or(is_unplaced.then_some(Trigger::Sweep)) {
            let found_more = shared.locate(id, trigger, work.end_if_empty);
            (work.all, work.count_kills) = (work.all || found_more, work.count_kills || found_more);
        }
        let briefed = shared.lock().brief(id, &mut work, now());
        let mut is_complete = true;
        if let Some((brief, targets)) = briefed {
            is_complete = targets.is_empty() && !brief.is_full
                || self.enforce(id, &brief, &targets).is_some() && !brief.is_hurried;
            if let (ManagedId::Container(container), true) = (id, work.count_kills) {
                shared.count_kills(container, &brief.levels);
            }
        }

        let mut core = shared.lock();
        if is_complete || core.ledger.unit(id).is_none() {
            core.unverified.remove(id);
        } else {
            let again = core.queue.mark(id);
            again.all = true;
            again.waiters.append(&mut work.waiters);
        }
        core.schedule(id, now());
        core.watch_for_losses(now());
        core.queue_for_systemd(id);
        core.queue.done(id, now());
        core.call_gatekeeper(id);
        core.scribe_called |= core.ledger.has_unsaved();
    }

    /// `None` if something changed meanwhile, so that it has to be done again.
    fn enforce(&mut self, id: &ManagedId, brief: &Brief, targets: &[Target]) -> Option<()> {
        let shared = Arc::clone(&self.shared);
        let wanted = targets.iter().map(|target| (&target.key, target.value.as_ref()));
        let tree = shared.tree.near_for_writing(&brief.levels[0]);
        let survey = tree.survey(&brief.levels, wanted, &brief.node, &brief.depth);
        let is_gone = || {
            let is_gone = !shared.tree.exists(&brief.levels[0]);
            if is_gone {
                shared.lock().queue.mark(id).locate(Trigger::Kernel);
            }
            is_gone
        };
        if survey.levels[0].values().any(|reading| reading.value().is_none()) && is_gone() {
            return None;
        }

        let (decisions, steps, must_store) = shared.lock().decide(id, brief, targets, &survey)?;
        if must_store && !steps.is_empty() {
            shared.write_down();
        }
        let outcomes = self.write(id, &tree, brief, &steps, &decisions);
        if outcomes.values().any(Result::is_err) && is_gone() {
            return None;
        }
        let (reapplied, is_final) =
            shared.lock().record(id, brief, decisions, outcomes, &survey)?;
        (0..reapplied).for_each(|_| shared.metrics.reapplied());
        is_final.then_some(())
    }

    /// Makes every write, whether or not the ones before it worked, and reads each setting back.
    fn write(
        &mut self,
        id: &ManagedId,
        tree: &Tree,
        Brief { levels, node, .. }: &Brief,
        steps: &[Step],
        decisions: &[Decision],
    ) -> BySetting<Outcome> {
        let mut outcomes = BySetting::new();
        for Step { key, level, text, fallback, may_block } in steps {
            if *may_block {
                self.step_aside(id);
            }
            let write = |text| tree.write(&levels[*level], key.file, text);
            if let Err(refused) =
                write(text).or_else(|refused| fallback.as_deref().map_or(Err(refused), write))
            {
                outcomes.entry(key.clone()).or_insert(Err(refused.to_string()));
            }
        }
        let written = decisions.iter().filter(|decision| decision.action == Action::Write);
        for (key, wanted) in written
            .filter_map(|decision| Some((&decision.target.key, decision.target.value.as_ref()?)))
        {
            let read_back = || {
                let readings: Vec<_> = levels.iter().map(|level| tree.read(level, key)).collect();
                let values = readings.iter().filter_map(Reading::value);
                let telling =
                    values.min_by_key(|found| key.file.is_met(wanted, found, node.page_size));
                telling.cloned().ok_or_else(|| format!("{} cannot be read back", key.file))
            };
            outcomes.entry(key.clone()).or_insert_with(read_back);
        }
        outcomes
    }
}

impl Core {
    /// The settings to verify. `None` if the cgroup is not there.
    fn brief(
        &mut self,
        id: &ManagedId,
        work: &mut Work,
        now: Time,
    ) -> Option<(Brief, Vec<Target>)> {
        let levels = Some(self.levels(id).to_vec()).filter(|levels| !levels.is_empty())?;
        let container = self.ledger.family(id)?.1;
        work.count_kills |=
            container.and_then(|container| container.oom.next_wake()).is_some_and(|due| due <= now);

        let unit = self.ledger.unit_mut(id)?;
        let closing = unit.window.is_some_and(|window| window.until <= now);
        let is_full = work.all || closing || unit.after_downtime;
        let mut keys = unit.keys();
        let mut files = work.written_above.clone();
        for (file, sighting) in std::mem::take(&mut work.written) {
            for key in keys.iter().filter(|key| key.file == file) {
                unit.tracks.entry(key.clone()).or_default().sighting =
                    Some(Box::new(sighting.clone()));
            }
            files.push(file);
        }
        files.extend(
            unit.tracks
                .iter()
                .filter(|(_, track)| track.wake.is_some_and(|wake| wake <= now))
                .map(|(key, _)| key.file),
        );
        keys.retain(|key| {
            is_full
                || files
                    .iter()
                    .any(|file| *file == key.file || file.companions().contains(&key.file))
        });
        // A value that is new here has not been held against the ancestors yet.
        let unsettled = keys
            .iter()
            .filter(|key| unit.status(key).is_some_and(|status| status.state == State::Pending));
        let depth = match is_full {
            _ if unit.after_downtime || unit.is_open(WindowKind::Start, now) => Depth::Own,
            true => Depth::All,
            false => Depth::Files(
                unsettled.map(|key| key.file).chain(work.written_above.drain(..)).collect(),
            ),
        };
        let brief = Brief {
            generation: unit.generation,
            levels,
            node: Arc::clone(&self.world.node),
            depth,
            is_full,
            is_hurried: unit.after_downtime,
            closing,
        };
        Some((brief, plan::targets(self.ledger.unit(id)?, keys, self.pass(now, closing))))
    }

    /// Also says whether the ledger must be stored before the writes.
    fn decide(
        &mut self,
        id: &ManagedId,
        brief: &Brief,
        targets: &[Target],
        survey: &Survey,
    ) -> Option<(Vec<Decision>, Vec<Step>, bool)> {
        let unit = self.ledger.unit(id).filter(|unit| unit.generation == brief.generation)?;
        let runtime = self.ledger.family(id)?.1.map(|container| &container.runtime);
        let pass = Pass {
            world: &self.world,
            curve: self.ledger.curve(),
            now: now(),
            closing: brief.closing,
        };
        let mut decisions = plan::judge(unit, runtime, targets, survey, pass);
        // What the runtime asks for has changed, so the other decisions may no longer hold.
        if decisions.iter().any(|decision| matches!(decision.action, Action::Adopt(_))) {
            decisions.retain(|decision| matches!(decision.action, Action::Adopt(_)));
        }
        let steps = plan::order(&decisions, survey, pass);
        let unit = self.ledger.unit_mut(id)?;
        let must_store =
            decisions.iter().filter(|decision| decision.prepare(unit, pass)).count() > 0;
        if must_store {
            self.ledger.mark_unsaved(id.clone());
        }
        Some((decisions, steps, must_store))
    }

    /// Returns how many settings were reapplied, and whether the result still stands.
    fn record(
        &mut self,
        id: &ManagedId,
        brief: &Brief,
        decisions: Vec<Decision>,
        mut outcomes: BySetting<Outcome>,
        survey: &Survey,
    ) -> Option<(usize, bool)> {
        let now = now();
        if !outcomes.is_empty() {
            self.catch_up_on_writers(id, &outcomes, now);
            self.excuse_overwritten(id, &decisions, &mut outcomes);
            for key in outcomes.keys() {
                self.written_above(id, key.file);
            }
        }
        let adopted = decisions.iter().filter_map(|decision| match &decision.action {
            Action::Adopt(values) => Some(values.clone()),
            _ => None,
        });
        let adopted: Vec<_> = adopted.flatten().collect();
        let pass =
            Pass { world: &self.world, curve: self.ledger.curve(), now, closing: brief.closing };
        let unit = self.ledger.unit_mut(id)?;
        let notes = plan::record(unit, decisions, outcomes, survey, pass);
        let is_final = unit.generation == brief.generation && adopted.is_empty();
        if is_final && brief.is_full {
            unit.after_downtime = false;
        }
        if !is_final {
            unit.prune();
        } else if brief.closing {
            unit.window = None;
            self.ledger.mark_unsaved(id.clone());
        }

        let reapplied = notes.iter().filter(|(_, note)| *note == Note::Reapplied).count();
        for (key, note) in notes {
            match note {
                Note::Unsaved => self.ledger.mark_unsaved(id.clone()),
                Note::Ask => {
                    if let (ManagedId::Container(id), true) = (id, self.world.links.cri) {
                        self.inquiry.containers.insert(id.clone());
                    }
                }
                Note::Curve { curve, certain } => self.ledger.learn_curve(curve, certain),
                note => {
                    if let Some(detail) = describe(&key, note, self.ledger.curve(), now) {
                        self.report(self.ledger.name(id), detail);
                    }
                }
            }
        }
        if !adopted.is_empty() {
            self.adopt_values(id, adopted, survey)?;
        }
        Some((reapplied, is_final))
    }

    /// Takes values for a resize that no hook told of. A pod's come by this node's real files.
    fn adopt_values(
        &mut self,
        id: &ManagedId,
        values: Vec<(Key, Value)>,
        survey: &Survey,
    ) -> Option<()> {
        match id {
            ManagedId::Container(id) => self.ledger.edit_container(id)?.runtime.claim(values),
            ManagedId::Pod(uid) => {
                let pod = self.ledger.edit_pod(uid)?;
                for (key, value) in values {
                    let found =
                        |file: File| survey.levels.first()?.get(&file.into())?.value().cloned();
                    for (key, value) in v1::to_v2(&key, found) {
                        pod.operators
                            .pod_limits
                            .entry(key)
                            .and_modify(|limit| *limit = value.or(limit));
                    }
                    pod.unit.settled.insert(key.clone(), value.clone());
                    pod.unit.baselines.insert(key, value);
                }
            }
        }
        self.resolve(id, "a resize that no hook told of");
        Some(())
    }

    /// A write can show in its file before its event has been read.
    fn catch_up_on_writers(&mut self, id: &ManagedId, outcomes: &BySetting<Outcome>, now: Time) {
        let lacks_writer =
            |unit: &Unit, key| unit.tracks.get(key).is_some_and(|track| track.sighting.is_none());
        if !self
            .ledger
            .unit(id)
            .is_some_and(|unit| outcomes.keys().any(|key| lacks_writer(unit, key)))
        {
            return;
        }
        // Whatever is left over, this worker takes on its next round.
        self.observe(now);
        let (Some(work), Some(unit)) = (self.queue.waiting(id), self.ledger.unit_mut(id)) else {
            return;
        };
        for (key, track) in unit
            .tracks
            .iter_mut()
            .filter(|(key, track)| track.sighting.is_none() && outcomes.contains_key(key))
        {
            let later = work.written.iter().find(|(file, _)| *file == key.file);
            track.sighting = later.map(|(_, sighting)| Box::new(sighting.clone()));
        }
    }

    /// Another writer between our write and our read is no refusal. The next verification takes it for drift.
    fn excuse_overwritten(
        &self,
        id: &ManagedId,
        decisions: &[Decision],
        outcomes: &mut BySetting<Outcome>,
    ) {
        let later = self.queue.waiting(id).map_or(&[][..], |work| &work.written);
        for Target { key, value, .. } in decisions.iter().map(|decision| &decision.target) {
            let is_overwritten =
                later.iter().any(|(file, seen)| *file == key.file && seen.writer.is_some());
            if let (true, Some(Ok(read)), Some(value)) =
                (is_overwritten, outcomes.get_mut(key), value)
                && !key.file.is_met(value, read, self.world.node.page_size)
            {
                read.clone_from(value);
            }
        }
    }

    fn schedule(&mut self, id: &ManagedId, now: Time) {
        let Some((pod, container)) = self.ledger.family(id) else { return };
        let unit = pod.unit_of(container);
        let wake = if self.levels(id).is_empty() {
            let give_up = container.map(|container| container.give_up);
            [unit.window.map(|window| window.until), give_up]
                .into_iter()
                .flatten()
                .filter(|time| *time > now)
                .min()
        } else {
            [unit.next_wake(), container.and_then(|container| container.oom.next_wake())]
                .into_iter()
                .flatten()
                .min()
        };
        self.timers.set(Alarm::Unit(id.clone()), wake);
    }
}
