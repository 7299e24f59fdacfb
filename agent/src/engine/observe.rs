//! Turns kernel events into queued work.

use std::time::Duration;

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, ManagedId, Name, PodUid},
    setting::{self, File, Node},
};

use super::{
    boost, denial,
    handle::Engine,
    pod_resize,
    state::{BackgroundJob, Schedule, State, TimerKey},
};
use crate::{
    cgroup::LOGIN_SESSIONS,
    clock::Time,
    ledger::{
        CgroupState, ForeignWrite, Kill, Ledger, Managed, OomScope, WindowChange, WindowKind,
    },
    observer::{Event, backend_name},
    plan::{depends_on_ancestors, is_bounded_by_parent, next_slowed_repair},
};

/// A container whose cgroup has just appeared is listed as running by CRI after this long.
pub const CRI_LIST_DELAY: Duration = Duration::from_secs(2);

/// Reads a batch of kernel events and queues the work that they call for. Then it runs `next`
/// under the same lock, which sees every event that any thread has read so far.
pub fn poll_then<T>(engine: &Engine, next: impl FnOnce(&mut State, Time) -> T) -> T {
    poll_batch(engine, next).0
}

/// Reads every event that the kernel has sent so far. It ends even if new ones keep coming.
pub fn poll_backlog(engine: &Engine) {
    const MAX_BATCHES: usize = 64;
    let _is_drained = (0..MAX_BATCHES).any(|_| !poll_batch(engine, |_, _| ()).1);
}

/// Returns the result of `next`, and whether more events may be waiting.
fn poll_batch<T>(engine: &Engine, next: impl FnOnce(&mut State, Time) -> T) -> (T, bool) {
    let (mut observer, mut events) = (engine.lock_observer(), Vec::new());
    // Once the workers have stopped, the events stay in the pinned ring buffer for the next agent.
    let has_more = !engine.read(|state| state.schedule.is_stopping()) && observer.poll(&mut events);
    for event in &events {
        if let Event::Written { file, writer, .. } = event {
            tracing::trace!(file, ?writer, "saw a write");
        }
    }
    let merged_due = observer.merged_due();
    engine.update(|state, now| {
        if has_more {
            state.schedule.wake_worker();
        }
        if let Some(due) = merged_due.filter(|_| !events.is_empty()) {
            state.schedule.set_timer_by(TimerKey::CollectMergedWrites, due);
        }
        for event in events {
            state.lost_events.note_event();
            apply(state, event, now);
        }
        (next(state, now), has_more)
    })
}

/// Queues the work for the writes that the kernel has merged, and sets the timer for the next look.
pub fn collect_merged_writes(engine: &Engine) {
    let (mut observer, mut events) = (engine.lock_observer(), Vec::new());
    observer.collect_merged(&mut events);
    let due = observer.merged_due();
    engine.update(|state, now| {
        state.schedule.set_timer(TimerKey::CollectMergedWrites, due);
        state.lost_events.note_event();
        for event in events {
            apply(state, event, now);
        }
    });
}

pub(super) fn apply(state: &mut State, event: Event, now: Time) {
    let State { ledger, context, locations, schedule, oom, .. } = state;
    match event {
        Event::Written { cgroup, file, time, writer, text } => {
            // The bytes that are written to `cpu.weight.nice` are no weight.
            let text = text.filter(|_| File::named(&file).is_some());
            let write = ForeignWrite { time: time.unwrap_or(now), writer, text };
            if let Some(id) = locations.owner(cgroup) {
                file_written(ledger, schedule, context.node(), id, &file, write, now);
            } else if let Some(directory) = locations.ancestor(cgroup) {
                if let Some(tier) = ledger.tier_at(directory) {
                    file_written(ledger, schedule, context.node(), &tier, &file, write, now);
                }
                let below = locations.below(directory);
                ancestor_written(ledger, schedule, context.node(), below, &file, now);
            }
        }
        Event::WriteDenied { cgroup, file, writer, count } => {
            if let Some(id) = locations.owner(cgroup).cloned() {
                denial::report(state, &id, (&file, count), writer, now);
            }
        }
        Event::WriteBegan => {}
        Event::WriteRefused { cgroup, file, writer_cgroup } => {
            // A pod's own process must not be able to turn off the idle or the burst of any pod.
            let is_in_pod =
                PodUid::all_on_path(&writer_cgroup).any(|(uid, _)| ledger.pod(&uid).is_some());
            if let Some(ManagedId::Pod(uid)) = locations.owner(cgroup)
                && File::written_through(&file).is_some_and(pod_resize::can_be_blocked)
                && !is_in_pod
            {
                let uid = uid.clone();
                pod_resize::expect(ledger, schedule, &uid, now);
                boost::end_for_resize(state, &uid, now);
            }
        }
        Event::Created { parent, name } => {
            if let Some(id) = locations.owner(parent) {
                let is_anchor = locations.is_anchor(parent);
                child_created(ledger, schedule, id, &name, is_anchor, now);
            } else if name == LOGIN_SESSIONS {
                denial::look_again(state, now);
            }
        }
        Event::Removed(cgroup) => {
            if let Some(id) = locations.owner(cgroup) {
                schedule.enqueue(id).locate(Trigger::Kernel);
            }
            if locations.remove_ancestor(cgroup) {
                schedule.push(BackgroundJob::UpdateWatches);
            }
        }
        Event::Killed { incident, victim, cgroup, limited, is_numa } => {
            let scope = match &limited {
                Some(path) => OomScope::Cgroup(path),
                None if is_numa => OomScope::NumaNodes,
                None => OomScope::Node,
            };
            let kill = Kill::new(incident, victim, &cgroup, scope, |uid| ledger.pod(uid).is_some());
            oom.add_victim(kill, schedule, now);
        }
        Event::KillsEnded { incident } => {
            oom.complete_kills(|kill| kill.incident == incident, ledger, schedule, now);
        }
        Event::KilledSomewhere => schedule.count_all_kills(ledger),
    }
}

/// Queues a reconcile after another process has written the file `name` of a managed cgroup.
fn file_written(
    ledger: &mut Ledger,
    schedule: &mut Schedule,
    node: &Node,
    id: &ManagedId,
    name: &str,
    write: ForeignWrite,
    now: Time,
) {
    let Some(file) = File::written_through(name) else {
        return control_file_written(ledger, schedule, id, name);
    };
    if let ManagedId::Pod(uid) = id
        && pod_resize::can_be_blocked(file)
    {
        pod_resize::note_write(ledger, schedule, uid, now);
    }
    let Some(mut cgroup) = ledger.edit_cgroup(id) else { return };
    // A runtime that writes a huge page limit itself leaves the agent nothing to restore.
    if cgroup.is_in(WindowKind::Start) && write.writer.is_some() {
        for key in cgroup.keys().iter().filter(|key| key.file == file) {
            cgroup.edit_known(key, |known| known.untouched = None);
        }
    }
    if let Some(until) = end_of_slowed_wait(&cgroup, file).filter(|until| *until > now) {
        // A reconcile would only find that the repair has to wait.
        let setting = cgroup.setting_mut(&file.into());
        if write.writer.is_some() || setting.foreign_write.is_none() {
            setting.foreign_write = Some(Box::new(write));
        }
        setting.deadline = Some(until);
        schedule.set_timer_by(TimerKey::Reconcile(id.clone()), until);
    } else if cgroup.manages(file) || file.companions().iter().any(|file| cgroup.manages(*file)) {
        schedule.enqueue(id).add_foreign_write(file, write);
    }
    drop(cgroup);
    recheck_children(ledger, schedule, node, id, file);
}

/// Returns when a contested file may be repaired again, if a write to it concerns no other setting.
fn end_of_slowed_wait(cgroup: &CgroupState, file: File) -> Option<Time> {
    let setting = cgroup.setting(&file.into()).filter(|setting| setting.is_contested)?;
    let is_alone = file.companions().iter().all(|other| *other == file || !cgroup.manages(*other));
    next_slowed_repair(setting).filter(|_| is_alone && cgroup.window().is_none())
}

/// Queues the cgroups on which a write to the file `name` of a directory above the pods can have an effect.
fn ancestor_written<'a>(
    ledger: &Ledger,
    schedule: &mut Schedule,
    node: &Node,
    below: impl Iterator<Item = &'a ManagedId>,
    name: &str,
    now: Time,
) {
    match (name, File::named(name)) {
        ("io.cost.qos", _) => schedule.set_timer_by(TimerKey::RefreshNode, now),
        // Controllers are turned on level by level, so a write above the pod's parent does nothing yet.
        ("cgroup.subtree_control", _) => {
            let lacks_file = |id: &&ManagedId| {
                let mut settings = ledger.cgroup(id).into_iter().flat_map(CgroupState::settings);
                settings.any(|(key, setting)| {
                    setting.status.state == setting::State::Unsupported
                        && !key.file.is_reservation()
                })
            };
            let affected = below.filter(|id| matches!(id, ManagedId::Pod(_)) || lacks_file(id));
            let is_managed =
                |id: &&ManagedId| ledger.cgroup(id).is_some_and(|one| !one.desired().is_empty());
            affected.filter(is_managed).for_each(|id| schedule.enqueue(id).all = true);
        }
        (_, Some(file)) if depends_on_ancestors(file, node) || is_bounded_by_parent(file, node) => {
            for id in below.filter(|id| ledger.cgroup(id).is_some_and(|one| one.manages(file))) {
                schedule.enqueue(id).add_changed_above(file);
            }
        }
        _ => {}
    }
}

fn control_file_written(ledger: &Ledger, schedule: &mut Schedule, id: &ManagedId, name: &str) {
    let Some(managed) = ledger.get(id) else { return };
    match (name, id) {
        // The children's files appear and disappear with the controllers in this file.
        ("cgroup.subtree_control", _) => {
            for id in [id.clone()].into_iter().chain(managed.containers()) {
                schedule.enqueue(&id).all = true;
            }
        }
        ("memory.events", ManagedId::Container(_)) => schedule.enqueue(id).count_kills = true,
        _ => {}
    }
}

/// Queues the children of a cgroup whose file has changed, because the new value can cap theirs,
/// or stop capping them.
pub fn recheck_children(
    ledger: &Ledger,
    schedule: &mut Schedule,
    node: &Node,
    id: &ManagedId,
    file: File,
) {
    if matches!(id, ManagedId::Container(_)) {
        return;
    }
    let mut recheck = |below: Managed<'_>, file: File| {
        if depends_on_ancestors(file, node) && below.cgroup().manages(file) {
            schedule.enqueue(&below.id()).add_changed_above(file);
        }
    };
    match ledger.get(id) {
        Some(Managed::Pod(pod)) => {
            for container in ledger.containers_of(pod) {
                // A pod's quota decides how much room there is for its containers' bursts.
                for file in [file].into_iter().chain(file.burst()) {
                    recheck(Managed::Container(pod, container), file);
                }
            }
        }
        // A tier covers what it covered before, so only those that fall short can gain.
        Some(Managed::Tier(tier)) if matches!(file, File::MemoryMin | File::MemoryLow) => {
            let falls_short = |below: &Managed<'_>| {
                let setting = below.cgroup().setting(&file.into());
                setting.is_some_and(|one| one.status.state != setting::State::Enforced)
            };
            ledger
                .below(&tier.path)
                .into_iter()
                .filter(falls_short)
                .for_each(|below| recheck(below, file));
        }
        Some(Managed::Tier(_) | Managed::Container(..)) | None => {}
    }
}

/// Handles a new directory called `name` in a managed cgroup.
fn child_created(
    ledger: &mut Ledger,
    schedule: &mut Schedule,
    parent: &ManagedId,
    name: &str,
    is_anchor: bool,
    now: Time,
) {
    match parent {
        ManagedId::Pod(uid) => {
            let container = ledger.container(ContainerId::in_directory_name(name));
            let Some(id) =
                container.filter(|known| known.pod == *uid).map(|known| known.id.clone())
            else {
                return schedule
                    .set_timer_by(TimerKey::ListUnknownContainers, now + CRI_LIST_DELAY);
            };
            // This is noted now, because the directory may be gone again before a worker looks.
            if is_anchor && let Some(container) = ledger.edit_container(&id) {
                container.has_had_dir = true;
                container.cgroup.change_window(WindowChange::Renew(WindowKind::Start), now);
            }
            schedule.enqueue(&ManagedId::Container(id)).locate(Trigger::Kernel);
        }
        ManagedId::Container(id)
            if ledger.container(id.as_str()).is_some_and(|known| known.subgroup() == name) =>
        {
            schedule.enqueue(parent).locate(Trigger::Kernel);
        }
        ManagedId::Tier(_) | ManagedId::Container(_) => {}
    }
}

/// Reconciles everything if the observer has lost events since the last count.
pub fn count_lost_events(engine: &Engine) {
    let mut observer = engine.lock_observer();
    let total = observer.lost();
    engine.metrics().lost(backend_name(engine.observers()), total);
    observer.write_counts().inspect(|counts| engine.metrics().writes(*counts));
    engine.update(|state, now| {
        let count = state.lost_events.take_total(total, &mut state.schedule, now);
        if count > 0 {
            let message =
                format!("{count} or more kernel events were lost; every cgroup is verified again");
            state.journal.warn(Name::default(), message);
            state.schedule.rescan(&state.ledger, Trigger::Sweep);
        }
    });
}
