//! Finds the directories of a pod or container and has them watched, or finds that it has ended.

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, ManagedId, PodPath, PodUid, TierPath},
};

use super::{
    denial, end,
    handle::Engine,
    oom, read,
    state::{Placement, State},
    watches,
};
use crate::{
    cgroup::{ManagedDir, WatchTarget},
    clock::Time,
    ledger::{WindowChange, WindowKind},
};

/// Returns whether the cgroup has directories that it did not have before. `trigger` is reported
/// if it has ended. With `end_if_empty`, a container that has no processes counts as ended.
pub fn locate(engine: &Engine, id: &ManagedId, trigger: Trigger, end_if_empty: bool) -> bool {
    locate_for(engine, id, id, trigger, end_if_empty)
}

/// `reconciled` is the cgroup whose reconcile this is a part of. It need not be queued again.
fn locate_for(
    engine: &Engine,
    id: &ManagedId,
    reconciled: &ManagedId,
    trigger: Trigger,
    end_if_empty: bool,
) -> bool {
    let mut has_new_dirs = false;
    loop {
        let placement = match id {
            ManagedId::Tier(path) => return locate_tier(engine, path),
            ManagedId::Pod(uid) => locate_pod(engine, uid, reconciled, trigger),
            ManagedId::Container(id) => locate_container(engine, id, trigger, end_if_empty),
        };
        watches::update_watches(engine);
        match placement {
            Placement::Unchanged => return has_new_dirs,
            // Look again, because what happened before the watches were set went unseen.
            Placement::NewWatches => has_new_dirs = true,
            Placement::Vanished => {}
        }
    }
}

/// Returns whether the tier has a directory that it did not have before.
fn locate_tier(engine: &Engine, path: &TierPath) -> bool {
    let (dir, id) = (engine.tree().tier_dir(path), ManagedId::Tier(path.clone()));
    engine.update(|State { ledger, locations, schedule, .. }, _| {
        let was_placed = !locations.dirs(&id).is_empty();
        let Some(dir) = dir else {
            ledger.end_tier(path);
            locations.remove(&id);
            schedule.cancel_timers(&id);
            return false;
        };
        locations.place_tier(&id, dir);
        !was_placed
    })
}

fn locate_pod(
    engine: &Engine,
    uid: &PodUid,
    reconciled: &ManagedId,
    trigger: Trigger,
) -> Placement {
    let (tree, now) = (engine.tree(), engine.clock().now());
    let snapshot = engine.read(|state| {
        let pod = state.ledger.pod(uid)?;
        Some((pod.path.clone(), pod.has_had_dir, pod.cgroup.is_open(WindowKind::Start, now)))
    });
    let Some((path, has_had_dir, is_starting)) = snapshot else { return Placement::Unchanged };
    let with_dir = |path: PodPath| Some((tree.pod_dir(&path)?, path));
    let mut found = path.and_then(with_dir);
    if found.is_none() && !has_had_dir {
        found = tree.find_pod(uid).and_then(with_dir);
    }
    let Some((dir, path)) = found else {
        if has_had_dir || !is_starting {
            end::end_pod(engine, uid, trigger);
        }
        return Placement::Unchanged;
    };
    let targets = tree.watch_targets(&dir).collect();
    let mut ancestors = Vec::new();
    if engine.read(|state| state.locations.dirs(&ManagedId::Pod(uid.clone())).is_empty()) {
        for above in read::parents(&dir).chain([""]) {
            ancestors.extend(tree.watch_targets(above).map(|target| (above.into(), target)));
        }
    }

    engine.update(|state, now| {
        if !has_had_dir && let Some(pod) = state.ledger.edit_pod(uid) {
            (pod.path, pod.has_had_dir) = (Some(path), true);
            pod.cgroup.change_window(WindowChange::Close(WindowKind::Start), now);
            // Selectors can use the QoS class, which the path gives.
            state.resolver(now).resolve_pod(uid, "its cgroup was found");
        }
        if state.locations.add_ancestors(ancestors) {
            denial::look_again(state, now);
        }
        let placement = place(state, &ManagedId::Pod(uid.clone()), vec![dir], targets);
        if placement == Placement::NewWatches {
            for id in state.ledger.ids_in_pod(uid).iter().filter(|id| *id != reconciled) {
                state.schedule.enqueue(id).locate(trigger).all = true;
            }
        }
        placement
    })
}

/// What is known of a container before its directory is looked for.
struct ContainerSnapshot {
    pod_path: Option<PodPath>,
    known_dir: Option<ManagedDir>,
    has_had_dir: bool,
    is_starting: bool,
    is_stopping: bool,
    dir_deadline: Time,
    subgroup: String,
}

fn locate_container(
    engine: &Engine,
    id: &ContainerId,
    trigger: Trigger,
    end_if_empty: bool,
) -> Placement {
    let (tree, managed_id) = (engine.tree(), ManagedId::Container(id.clone()));
    let unplaced_parent = engine.read(|state| {
        state.ledger.get(&managed_id)?.parent().filter(|pod| state.locations.dirs(pod).is_empty())
    });
    if let Some(pod) = unplaced_parent {
        locate_for(engine, &pod, &managed_id, trigger, false);
    }
    // Take the snapshot first. Otherwise a concurrent hook makes a missing directory look like an exit.
    let now = engine.clock().now();
    let snapshot = engine.read(|state| {
        let (pod, container) = state.ledger.container_with_pod(id)?;
        Some(ContainerSnapshot {
            pod_path: pod.path.clone(),
            known_dir: state.locations.dirs(&managed_id).first().cloned(),
            has_had_dir: container.has_had_dir,
            is_starting: container.cgroup.is_open(WindowKind::Start, now),
            is_stopping: container.is_stopping || end_if_empty,
            dir_deadline: container.dir_deadline,
            subgroup: container.subgroup().into(),
        })
    });
    let Some(snapshot) = snapshot else { return Placement::Unchanged };
    let dirs = match (&snapshot.known_dir, &snapshot.pod_path) {
        (Some(own), _) => tree.container_at(own, id, &snapshot.subgroup),
        (None, Some(pod)) => tree.find_container(pod, id, &snapshot.subgroup),
        (None, None) => Vec::new(),
    };
    let Some(own) = dirs.first() else {
        handle_missing_dir(engine, id, &snapshot, trigger);
        return Placement::Unchanged;
    };
    if snapshot.is_stopping && !tree.is_populated(own) {
        oom::count_kills(engine, id, &dirs);
        end::end_container(engine, id, true, trigger);
        return Placement::Unchanged;
    }
    let targets = dirs.iter().flat_map(|dir| tree.watch_targets(dir)).collect();

    engine.update(|state, _| {
        if !snapshot.has_had_dir
            && let Some(container) = state.ledger.edit_container(id)
        {
            container.has_had_dir = true;
        }
        place(state, &managed_id, dirs, targets)
    })
}

/// Waits for a container that is starting, ends one that is over, and warns about any other.
fn handle_missing_dir(
    engine: &Engine,
    id: &ContainerId,
    snapshot: &ContainerSnapshot,
    trigger: Trigger,
) {
    let ContainerSnapshot { has_had_dir, is_starting, is_stopping, dir_deadline, .. } = *snapshot;
    if is_starting && !has_had_dir && !is_stopping {
        return;
    }
    let stray = if has_had_dir { None } else { engine.tree().find_stray(id) };
    let runs_elsewhere =
        stray.as_ref().is_some_and(|stray| !is_stopping || engine.tree().is_populated(stray));
    let is_over = has_had_dir || is_stopping || engine.clock().now() >= dir_deadline;
    if is_over && !runs_elsewhere {
        return end::end_container(engine, id, false, trigger);
    }
    let problem = match stray {
        Some(stray) => format!(
            "its cgroup /{stray} is outside its pod's, so it is left alone and the pod's limits do not cover it; \
             kubelet and the runtime must use the same cgroup driver"
        ),
        None => "it has no cgroup under its pod's".to_owned(),
    };
    let id = ManagedId::Container(id.clone());
    engine.update(|State { ledger, locations, journal, .. }, now| {
        let Some(mut cgroup) = ledger.edit_cgroup(&id) else { return };
        cgroup.change_window(WindowChange::Remove, now);
        drop(cgroup);
        if locations.set_problem(&id, &problem) {
            journal.warn(ledger.name(&id), problem);
        }
    });
}

fn place(
    State { ledger, locations, .. }: &mut State,
    id: &ManagedId,
    dirs: Vec<ManagedDir>,
    targets: Vec<WatchTarget>,
) -> Placement {
    let Some(mut cgroup) = ledger.edit_cgroup(id) else { return Placement::Unchanged };
    if locations.dirs(id) != dirs {
        cgroup.invalidate_readings();
    }
    locations.place(id, dirs, targets)
}
