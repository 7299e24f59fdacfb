//! Turns kernel events into queued work, and keeps the observer's watches up to date.

use std::{io, time::Duration};

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, ManagedId, Name},
    setting::{File, Node},
};

use super::{
    handle::Engine,
    state::{Schedule, State, TimerKey, WatchChange},
};
use crate::{
    clock::Time,
    ledger::{ForeignWrite, Kill, Ledger, WindowChange, WindowKind},
    observer::Event,
    plan::depends_on_ancestors,
};

/// A container whose cgroup has just appeared is listed as running by CRI after this long.
pub const CRI_LIST_DELAY: Duration = Duration::from_secs(2);

/// Reads a batch of kernel events and queues the work that they call for. Then it runs `next`
/// under the same lock, which sees every event that any thread has read so far.
pub fn poll_then<T>(engine: &Engine, next: impl FnOnce(&mut State, Time) -> T) -> T {
    let (mut observer, mut events) = (engine.lock_observer(), Vec::new());
    let has_more = observer.poll(&mut events);
    for event in &events {
        if let Event::Written { file, writer, .. } = event {
            tracing::trace!(file, ?writer, "saw a write");
        }
    }
    engine.update(|state, now| {
        if has_more {
            state.schedule.wake_worker();
        }
        for event in events {
            state.lost_events.note_event();
            apply(state, event, now);
        }
        next(state, now)
    })
}

fn apply(state: &mut State, event: Event, now: Time) {
    let State { ledger, context, locations, schedule, oom, .. } = state;
    match event {
        Event::Written { cgroup, file, time, writer } => {
            if let Some(id) = locations.owner(cgroup) {
                let write = ForeignWrite { time: time.unwrap_or(now), writer };
                file_written(ledger, schedule, context.node(), id, &file, write);
            }
        }
        Event::Created { parent, name } => {
            if let Some(id) = locations.owner(parent) {
                let is_anchor = locations.is_anchor(parent);
                child_created(ledger, schedule, id, &name, is_anchor, now);
            }
        }
        Event::Removed(cgroup) => {
            if let Some(id) = locations.owner(cgroup) {
                schedule.enqueue(id).locate(Trigger::Kernel);
            }
        }
        Event::Killed { incident, victim, cgroup, limited } => {
            oom.add_victim(Kill::new(incident, victim, &cgroup, limited.as_deref()), schedule, now);
        }
        Event::KillsEnded { incident } => {
            oom.complete_kills(|kill| kill.incident == incident, ledger, schedule, now);
        }
        Event::KilledSomewhere => {
            for id in ledger.ids() {
                schedule.enqueue(&id).count_kills = true;
            }
        }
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
) {
    let Some(file) = File::named(name) else {
        return control_file_written(ledger, schedule, id, name);
    };
    let Some(mut cgroup) = ledger.edit_cgroup(id) else { return };
    // A runtime that writes a huge page limit itself leaves the agent nothing to restore.
    if cgroup.is_in(WindowKind::Start) && write.writer.is_some() {
        for key in cgroup.keys().iter().filter(|key| key.file == file) {
            cgroup.edit_known(key, |known| known.untouched = None);
        }
    }
    if cgroup.manages(file) || file.companions().iter().any(|file| cgroup.manages(*file)) {
        schedule.enqueue(id).add_foreign_write(file, write);
    }
    drop(cgroup);
    recheck_children(ledger, schedule, node, id, file);
}

fn control_file_written(ledger: &Ledger, schedule: &mut Schedule, id: &ManagedId, name: &str) {
    let Some(managed) = ledger.get(id) else { return };
    match (name, id) {
        // The children's files appear and disappear with the controllers in this file.
        ("cgroup.subtree_control", _) => {
            for id in [id.clone()].into_iter().chain(managed.children()) {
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
    let Some(managed) = ledger.get(id) else { return };
    if !depends_on_ancestors(file, node) {
        return;
    }
    for child in managed.children() {
        if ledger.cgroup(&child).is_some_and(|cgroup| cgroup.manages(file)) {
            schedule.enqueue(&child).add_changed_above(file);
        }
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
        // crun runs the container in a child with this name.
        ManagedId::Container(_) if name == "container" => {
            schedule.enqueue(parent).locate(Trigger::Kernel);
        }
        ManagedId::Container(_) => {}
    }
}

/// Tells the observer of the directories that have been found or lost since the last call.
pub fn update_watches(engine: &Engine) {
    let mut observer = engine.lock_observer();
    for change in engine.update(|state, _| state.locations.take_watch_changes()) {
        match change {
            WatchChange::Remove(cgroup) => observer.unwatch(cgroup),
            WatchChange::Add(owner, target) => {
                if let Err(error) = observer.watch(target.id, &target.path)
                    && error.kind() != io::ErrorKind::NotFound
                {
                    let path = target.path.display();
                    let message =
                        format!("cannot watch {path}, so only the resync repairs it: {error}");
                    engine.warn(engine.read(|state| state.ledger.name(&owner)), message);
                }
            }
        }
    }
}

/// Reconciles everything if the observer has lost events since the last count.
pub fn count_lost_events(engine: &Engine) {
    let mut observer = engine.lock_observer();
    let total = observer.lost();
    engine.metrics().lost(observer.backend(), total);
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
