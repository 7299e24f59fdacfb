//! One reconcile of one cgroup: snapshot, read, decide, write and record.
//!
//! The read and the write happen without the lock. If a hook or a policy changes the cgroup's
//! generation meanwhile, the reconcile is queued again.

use std::sync::Arc;

use cgwarden_model::{
    event::Trigger,
    identity::ManagedId,
    setting::{self, BySetting, File, Key, Node, Status},
};

use super::{
    adopt, boost, denial,
    handle::Engine,
    hidden_resize,
    locate::locate,
    observe, oom, pod_resize,
    read::{self, Ancestors},
    relatives,
    state::{Reclaims, Repaired, State, TimerKey, Work},
    write,
};
use crate::{
    cgroup::ManagedDir,
    claims::NodeContext,
    clock::Time,
    ledger::{CgroupState, Ledger, Managed, WindowChange, WindowKind},
    plan::{
        self, Action, Decision, Note, Observed, Outcome, PlanContext, RepairEntries, Target,
        WriteStep,
    },
    report::Bound,
    store::Commit,
};

/// The thread that runs a reconcile. It is a worker, or the simulation.
pub trait Runner {
    /// Blocks until the commit is done, and returns whether it has succeeded in time.
    fn wait_for(&mut self, commit: Commit) -> bool;

    /// Has another thread take this one's place, before a write that can block for long.
    fn spawn_replacement(&mut self, id: &ManagedId);

    /// Marks a point between two steps, at which the simulation lets hooks and crashes happen.
    fn between_steps(&mut self) {}
}

/// The snapshot that a reconcile starts from.
struct ReconcileInput {
    generation: u64,
    dirs: Vec<ManagedDir>,
    node: Arc<Node>,
    targets: Vec<Target>,
    ancestors: Ancestors,
    /// See [`PlanContext::unsettled_above`].
    unsettled_above: Vec<(File, Status)>,
    /// Whether the targets cover every setting of the cgroup.
    is_full: bool,
    /// After a restart every cgroup is repaired first, and compared with its ancestors in a second pass.
    needs_second_pass: bool,
    closes_window: bool,
}

/// The decisions of a reconcile, and the writes that follow from them.
struct Plan {
    decisions: Vec<Decision>,
    steps: Vec<WriteStep>,
    /// Whether the ledger has to be stored before the first write.
    needs_commit: bool,
    /// Whether some writes have to wait, because too many others are reclaiming memory.
    waits_to_reclaim: bool,
}

/// The cgroup changed while it was being reconciled, so the reconcile has to be repeated.
struct Outdated;

/// How far a reconcile has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Complete,
    Outdated,
    /// See [`ReconcileInput::needs_second_pass`].
    NeedsSecondPass,
}

impl From<Result<(), Outdated>> for Progress {
    fn from(result: Result<(), Outdated>) -> Self {
        result.map_or(Self::Outdated, |()| Self::Complete)
    }
}

pub fn reconcile(engine: &Engine, id: &ManagedId, mut work: Work, runner: &mut impl Runner) {
    if let Some(repaired) = work.repaired.take() {
        let progress = engine.update(|state, _| record_repairs(state, id, *repaired));
        work.all |= progress != Progress::Complete;
    }
    if work.locate.is_some() || engine.read(|state| state.locations.dirs(id).is_empty()) {
        let has_new_dirs =
            locate(engine, id, work.locate.unwrap_or(Trigger::Sweep), work.end_if_empty);
        work.all |= has_new_dirs;
        work.count_kills |= has_new_dirs;
    }
    if let ManagedId::Container(container) = id
        && (work.all || !work.changed_above.is_empty())
    {
        hidden_resize::follow(engine, container);
    }
    let input = engine.update(|state, now| {
        // A new watch can bring the writes from before a restart, which name their writers.
        if work.locate.is_some() {
            for (file, write) in state.schedule.take_foreign_writes(id) {
                work.add_foreign_write(file, write);
            }
        }
        work.all |= pod_resize::renew(state, id, now);
        let dirs = state.locations.dirs(id).to_vec();
        snapshot(&mut state.ledger, &state.context, id, dirs, &mut work, now)
    });
    let mut progress = Progress::Complete;
    if let Some(input) = input {
        if input.is_full || !input.targets.is_empty() {
            progress = match enforce(engine, id, &input, runner) {
                Ok(()) if input.needs_second_pass => Progress::NeedsSecondPass,
                result => result.into(),
            };
        }
        if let (ManagedId::Container(container), true) = (id, work.count_kills) {
            oom::count_kills(engine, container, &input.dirs);
        }
    }
    // This comes before the waiters are dropped, so that a pause lets writes through once it returns.
    if engine.update(|state, now| finish(state, id, &mut work, progress, now)) {
        denial::update_files(engine);
    }
}

/// Records the repairs that were written from entries.
pub(super) fn record_repairs(state: &mut State, id: &ManagedId, repaired: Repaired) -> Progress {
    let Repaired { generation, decisions, writes, outcomes, time } = repaired;
    if let Some(mut cgroup) = state.ledger.edit_cgroup(id) {
        for (decision, write) in decisions.iter().zip(writes) {
            cgroup.setting_mut(&decision.target.key).foreign_write = Some(Box::new(write));
        }
    }
    let input = ReconcileInput {
        generation,
        dirs: Vec::new(),
        node: Arc::clone(state.context.node()),
        targets: Vec::new(),
        ancestors: Ancestors::None,
        unsettled_above: Vec::new(),
        is_full: false,
        needs_second_pass: false,
        closes_window: false,
    };
    record(state, id, &input, decisions, outcomes, &Observed::default(), time).1.into()
}

/// Picks the settings that `work` is about. Returns `None` if the cgroup has no directory.
fn snapshot(
    ledger: &mut Ledger,
    context: &NodeContext,
    id: &ManagedId,
    dirs: Vec<ManagedDir>,
    work: &mut Work,
    now: Time,
) -> Option<ReconcileInput> {
    if dirs.is_empty() {
        return None;
    }
    work.count_kills |= oom_deadline(ledger.get(id)?).is_some_and(|deadline| deadline <= now);
    let curve = ledger.curve();
    let mut cgroup = ledger.edit_cgroup(id)?;
    for file in work.inherited_sets.drain(..) {
        cgroup.follow_parent_set(file);
    }
    let closes_window = cgroup.window().is_some_and(|window| window.until <= now);
    let is_full = work.all || closes_window || cgroup.after_downtime;

    let (mut keys, mut files) = (cgroup.keys(), work.changed_above.clone());
    for (file, write) in std::mem::take(&mut work.foreign_writes) {
        for key in keys.iter().filter(|key| key.file == file) {
            cgroup.setting_mut(key).foreign_write = Some(Box::new(write.clone()));
        }
        files.push(file);
    }
    if let Some(key) = work.retry_at_once.take().filter(|key| cgroup.setting(key).is_some()) {
        cgroup.setting_mut(&key).retry = None;
    }
    let due =
        cgroup.settings().filter(|(_, setting)| setting.deadline.is_some_and(|due| due <= now));
    files.extend(due.map(|(key, _)| key.file));
    if !is_full {
        keys.retain(|key| {
            files.iter().any(|file| *file == key.file || file.companions().contains(&key.file))
        });
    }

    let ancestors = if cgroup.after_downtime || cgroup.is_open(WindowKind::Start, now) {
        Ancestors::None
    } else if is_full {
        Ancestors::All
    } else {
        // Such a value has not been compared with the ancestors yet, or waits for one of them.
        let is_pending = |key: &&Key| {
            cgroup.setting(key).is_none_or(|one| match one.status.state {
                setting::State::Deferred => one.shortfall.is_some(),
                state => state == setting::State::Pending,
            })
        };
        let pending = keys.iter().filter(is_pending).map(|key| key.file);
        Ancestors::Of(pending.chain(work.changed_above.drain(..)).collect())
    };
    let reads_ancestors = !matches!(&ancestors, Ancestors::Of(files) if files.is_empty());
    let plan_context = PlanContext { closes_window, ..context.plan_context(curve, now) };
    let mut input = ReconcileInput {
        generation: cgroup.generation(),
        dirs,
        node: Arc::clone(context.node()),
        targets: plan::targets(&cgroup, keys, plan_context),
        ancestors,
        unsettled_above: Vec::new(),
        is_full,
        needs_second_pass: cgroup.after_downtime,
        closes_window,
    };
    drop(cgroup);
    if reads_ancestors {
        input.unsettled_above = relatives::unsettled_above(ledger, id);
    }
    Some(input)
}

/// Reads the files, decides, writes, and records the result.
fn enforce(
    engine: &Engine,
    id: &ManagedId,
    input: &ReconcileInput,
    runner: &mut impl Runner,
) -> Result<(), Outdated> {
    let ReconcileInput { dirs, node, targets, ancestors, .. } = input;
    let tree = engine.tree().caching_for_writes(&dirs[0]);
    runner.between_steps();
    let values = targets.iter().map(|target| (&target.key, target.value.as_ref()));
    let observed = read::read_files(&tree, dirs, values, node, ancestors);
    if observed.dirs[0].values().any(|reading| reading.value().is_none()) {
        check_exists(engine, id, &dirs[0])?;
    }

    runner.between_steps();
    let Plan { decisions, steps, needs_commit, waits_to_reclaim } =
        engine.update(|State { ledger, context, reclaims, .. }, now| {
            decide(ledger, context, reclaims, id, input, &observed, now)
        })?;
    if waits_to_reclaim {
        engine.metrics().bound_reached(Bound::Reclaims);
    }
    if needs_commit && !steps.is_empty() {
        runner.between_steps();
        // A write that is not stored first is better than no write, unless it begins a boost.
        if !runner.wait_for(engine.commit()) {
            engine.update(|state, now| boost::cancel_unwritten(state, id, now));
        }
        // A slow disk leaves time for a whole update, which the planned writes would undo or fail.
        let generation = engine.read(|state| Some(state.ledger.cgroup(id)?.generation()));
        if generation != Some(input.generation) {
            return Err(Outdated);
        }
    }

    runner.between_steps();
    let refusals = write::write(&tree, dirs, &steps, || runner.spawn_replacement(id));
    runner.between_steps();
    let outcomes = write::read_back(&tree, dirs, &decisions, refusals, node);
    if outcomes.values().any(Result::is_err) {
        check_exists(engine, id, &dirs[0])?;
    }

    runner.between_steps();
    // A foreign write can show in its file before its event has been read. The event names the writer.
    let lacks_writer = |state: &State| {
        let is_unnamed = |cgroup: &CgroupState, key| {
            cgroup.setting(key).is_some_and(|one| one.foreign_write.is_none())
        };
        state
            .ledger
            .cgroup(id)
            .is_some_and(|cgroup| outcomes.keys().any(|key| is_unnamed(cgroup, key)))
    };
    if !outcomes.is_empty() && engine.read(lacks_writer) {
        observe::poll_then(engine, |_, _| ());
    }
    let (reapplied, result) =
        engine.update(|state, now| record(state, id, input, decisions, outcomes, &observed, now));
    engine.metrics().reapplied(reapplied);
    result
}

/// Has the cgroup located again if its directory is gone.
fn check_exists(engine: &Engine, id: &ManagedId, dir: &ManagedDir) -> Result<(), Outdated> {
    if engine.tree().exists(dir) {
        return Ok(());
    }
    engine.update(|state, _| _ = state.schedule.enqueue(id).locate(Trigger::Kernel));
    Err(Outdated)
}

fn decide(
    ledger: &mut Ledger,
    context: &NodeContext,
    reclaims: &mut Reclaims,
    id: &ManagedId,
    input: &ReconcileInput,
    observed: &Observed,
    now: Time,
) -> Result<Plan, Outdated> {
    let managed =
        ledger.get(id).filter(|current| current.cgroup().generation() == input.generation);
    let managed = managed.ok_or(Outdated)?;
    let context = PlanContext {
        closes_window: input.closes_window,
        unsettled_above: &input.unsettled_above,
        ..context.plan_context(ledger.curve(), now)
    };
    let mut decisions =
        plan::decide(managed.cgroup(), managed.into(), &input.targets, observed, context);
    // A resize changes the runtime's claims, so the other decisions may no longer be right.
    let is_resize = |decision: &Decision| matches!(decision.action, Action::Adopt(_));
    if decisions.iter().any(is_resize) {
        decisions.retain(is_resize);
    }
    let mut steps = plan::order(&decisions, observed, context);
    let waits_to_reclaim = steps.iter().any(|step| step.may_block) && !reclaims.begin(id);
    if waits_to_reclaim {
        plan::postpone_blocking(&mut decisions, &steps, now);
        steps = plan::order(&decisions, observed, context);
    }
    let mut cgroup = ledger.edit_cgroup(id).ok_or(Outdated)?;
    let needs_commit = plan::prepare(&mut cgroup, &decisions, &steps, observed, context);
    Ok(Plan { decisions, steps, needs_commit, waits_to_reclaim })
}

/// Enters the result in the ledger and the journal. Returns how many settings were reapplied in a
/// window, and whether the result is still up to date.
fn record(
    state: &mut State,
    id: &ManagedId,
    input: &ReconcileInput,
    decisions: Vec<Decision>,
    mut outcomes: BySetting<Outcome>,
    observed: &Observed,
    now: Time,
) -> (u64, Result<(), Outdated>) {
    let State { ledger, context, schedule, journal, cri, .. } = state;
    relatives::queue_affected(ledger, schedule, context.node(), id, &decisions, &outcomes);
    let curve = ledger.curve();
    let Some(mut cgroup) = ledger.edit_cgroup(id) else { return (0, Err(Outdated)) };
    if let Some(later) = schedule.queued(id) {
        account_for_later_writes(&mut cgroup, later, &decisions, &mut outcomes, &input.node);
    }
    let mut resized = Vec::new();
    for decision in &decisions {
        if let Action::Adopt(values) = &decision.action {
            resized.extend_from_slice(values);
        }
    }
    let plan_context = PlanContext {
        closes_window: input.closes_window,
        unsettled_above: &input.unsettled_above,
        ..context.plan_context(curve, now)
    };
    let notes = plan::record(&mut cgroup, decisions, outcomes, observed, plan_context);
    let is_current = cgroup.generation() == input.generation && resized.is_empty();
    if is_current && input.is_full {
        cgroup.after_downtime = false;
    }
    if is_current && input.closes_window {
        cgroup.change_window(WindowChange::Remove, now);
    }
    drop(cgroup);

    let mut reapplied = 0;
    for (key, note) in notes {
        match (note, id) {
            (Note::Reapplied, _) => reapplied += 1,
            (Note::Curve { curve, is_certain }, _) => ledger.learn_curve(curve, is_certain),
            (Note::AskCri, ManagedId::Container(id)) if context.connections().cri => cri.query(id),
            (note, _) => {
                if let Some(detail) = note.into_event(&key, ledger.curve(), now) {
                    journal.report(ledger.name(id), detail);
                }
            }
        }
    }
    if !resized.is_empty() {
        let cause = adopt::adopt(ledger, id, resized, observed);
        state.resolver(now).resolve(id, cause);
    }
    (reapplied, if is_current { Ok(()) } else { Err(Outdated) })
}

/// Looks at the foreign writes whose events arrived after the snapshot, for the settings that were
/// written.
fn account_for_later_writes(
    cgroup: &mut CgroupState,
    later: &Work,
    decisions: &[Decision],
    outcomes: &mut BySetting<Outcome>,
    node: &Node,
) {
    for Target { key, value, .. } in decisions.iter().map(|decision| &decision.target) {
        let write = later.foreign_writes.iter().find(|(file, _)| *file == key.file);
        let (Some((_, write)), Some(outcome)) = (write, outcomes.get_mut(key)) else { continue };
        // If no event explained the value that was found, this one does.
        cgroup.setting_mut(key).foreign_write.get_or_insert_with(|| Box::new(write.clone()));
        // Another write between the agent's write and its read-back is not a refusal by the kernel.
        // The next reconcile counts it as drift.
        if let (Ok(read), Some(value)) = (outcome, value)
            && write.writer.is_some()
            && !key.file.is_met(value, read, node.page_size)
        {
            read.clone_from(value);
        }
    }
}

/// Queues the cgroup again if the reconcile is not complete, and sets up whatever comes next for it.
/// Returns whether the kernel has to be told of a change in the denied files.
pub(super) fn finish(
    state: &mut State,
    id: &ManagedId,
    work: &mut Work,
    progress: Progress,
    now: Time,
) -> bool {
    state.reclaims.end(id, &mut state.schedule);
    let State {
        ledger,
        context,
        locations,
        repair_entries,
        denials,
        schedule,
        systemd,
        rollouts,
        readiness,
        lost_events,
        stalls,
        ..
    } = state;
    let (managed, is_complete) = (ledger.get(id), progress == Progress::Complete);
    if is_complete || managed.is_none() {
        readiness.note_reconciled(id);
    } else if progress == Progress::NeedsSecondPass && work.waiters.is_empty() {
        schedule.postpone(id, now).all = true;
    } else {
        let again = schedule.enqueue(id);
        again.all = true;
        again.waiters.append(&mut work.waiters);
    }
    if let Some(managed) = managed {
        let dirs = locations.dirs(id);
        schedule.set_timer(
            TimerKey::Reconcile(id.clone()),
            next_deadline(managed, !dirs.is_empty(), now),
        );
        systemd.enqueue_if_due(id, managed, dirs);
        if progress != Progress::NeedsSecondPass {
            let can_stall = plan::stall::claim_that_can_stall(managed.cgroup());
            stalls.set_watch(id, can_stall.and(dirs.first()));
        }
        rollouts.wake_if_affected(managed);
        let (cgroup, context) = (managed.cgroup(), context.plan_context(ledger.curve(), now));
        match is_complete.then(|| RepairEntries::new(cgroup, managed.into(), context)).flatten() {
            Some(entries) => repair_entries.insert(id.clone(), entries),
            None => repair_entries.remove(id),
        };
        denials.set(id, locations.watched(id), plan::denied_files(cgroup, context.mode));
    }
    lost_events.schedule_check(schedule, now);
    schedule.finish(id, now);
    denials.has_changes()
}

/// Returns when the cgroup has to be reconciled again even without an event.
fn next_deadline(managed: Managed<'_>, has_dir: bool, now: Time) -> Option<Time> {
    let cgroup = managed.cgroup();
    if has_dir {
        return [cgroup.next_deadline(), oom_deadline(managed)].into_iter().flatten().min();
    }
    let dir_deadline = match managed {
        Managed::Tier(_) | Managed::Pod(_) => None,
        Managed::Container(_, container) => Some(container.dir_deadline),
    };
    let deadlines = [cgroup.window().map(|window| window.until), dir_deadline];
    deadlines.into_iter().flatten().filter(|deadline| *deadline > now).min()
}

/// Returns when the kernel's count of OOM kills has to be read again.
fn oom_deadline(managed: Managed<'_>) -> Option<Time> {
    match managed {
        Managed::Tier(_) | Managed::Pod(_) => None,
        Managed::Container(_, container) => container.oom.next_deadline(),
    }
}
