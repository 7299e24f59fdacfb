//! Reads what an OOM event needs from the cgroup's files, and checks the kernel's counter of kills.

use std::{collections::BTreeMap, sync::Arc};

use cgwarden_model::{
    event::{ChildLimits, Detail, LimitHit},
    identity::{ContainerId, ManagedId, Name, Process},
    setting::{Curve, File, Key, Node, Settings, v1},
};

use super::{
    handle::Engine,
    observe, read,
    state::{KillReport, State},
};
use crate::{
    cgroup::{ManagedDir, Tree},
    clock::Time,
    ledger::{DEFAULT_SUBGROUP, GroupKills, Managed, OomCounter},
};

/// Compares the kernel's count of kills in a container with the kills that have been reported.
pub fn count_kills(engine: &Engine, id: &ContainerId, dirs: &[ManagedDir]) {
    let Some(before) = engine.read(|state| Some(state.ledger.container(id.as_str())?.oom)) else {
        return;
    };
    let counter = dirs.first().and_then(|dir| read_counter(engine.tree(), dir));
    // A kill only counts as missed once it cannot be among the events that wait to be read.
    if before.surplus.is_some() {
        observe::poll_backlog(engine);
    }
    engine.update(|State { ledger, schedule, oom, .. }, now| {
        let reading = counter.map(|counter| (counter, before.reported));
        oom.compare_with_counter(id, reading, ledger, schedule, now)
    });
}

fn read_counter(tree: &Tree, dir: &ManagedDir) -> Option<OomCounter> {
    let (kills, counted) = tree.oom_kills(dir)?;
    let has_uncounted_groups = kills > 0
        && (read::parents(dir).any(|above| tree.kills_as_group(above))
            || counted.is_none() && tree.subtree(dir).any(|below| tree.kills_as_group(&below)));
    let groups = if has_uncounted_groups {
        GroupKills::Uncounted
    } else {
        GroupKills::Counted(counted.unwrap_or(0))
    };
    Some(OomCounter { kills, groups })
}

/// Turns every kill that has been read into an event, because the agent is stopping.
pub(super) fn report_all_kills(engine: &Engine) {
    engine.update(|State { ledger, schedule, oom, .. }, _| {
        oom.attribute_kills(ledger, schedule, Time::MAX)
    });
    while engine.read(|state| state.oom.has_reports()) {
        report_next_kill(engine);
    }
    // A worker may have taken the last one.
    drop(engine.lock_kill_report());
}

/// Turns the oldest attributed kill into an event.
pub fn report_next_kill(engine: &Engine) {
    let mut log = engine.lock_kill_report();
    // A kill from before a restart can come before the first look for its container.
    let unplaced = engine.read(|State { ledger, locations, oom, .. }| {
        let id = oom.next_report()?.name.id.as_ref()?;
        let (pod, container) = ledger.container_with_pod(id)?;
        let is_placed = !locations.dirs(&ManagedId::Container(id.clone())).is_empty();
        (!is_placed).then_some((pod.path.clone()?, id.clone(), container.subgroup().to_owned()))
    });
    let found = unplaced.map(|(pod, id, subgroup)| {
        let tree = engine.tree();
        (tree.find_container(&pod, &id, &subgroup), Vec::from_iter(tree.pod_dir(&pod)))
    });
    let snapshot = engine.update(|State { ledger, context, locations, oom, rollouts, .. }, _| {
        let report = oom.take_report()?;
        let Name { uid, id, .. } = &report.name;
        if let Some(pod) = uid.as_ref().and_then(|uid| ledger.pod(uid)) {
            rollouts.wake_if_affected(Managed::Pod(pod));
        }
        let dirs =
            |id: Option<ManagedId>| id.map(|id| locations.dirs(&id).to_vec()).unwrap_or_default();
        let dirs =
            (dirs(id.clone().map(ManagedId::Container)), dirs(uid.clone().map(ManagedId::Pod)));
        Some((report, dirs, Arc::clone(context.node())))
    });
    let Some((report, dirs, node)) = snapshot else { return };
    let (container, pod) = found.unwrap_or(dirs);
    let KillReport { name, count, mut victims, limit, child, mut limits, last_dirs } = report;
    let dirs = if container.is_empty() { last_dirs } else { container };
    let (container, pod) = (dirs.first(), pod.first());
    if name.uid.is_none() {
        let victims = Process::list(&victims, 0);
        return tracing::debug!(victims, "an OOM kill outside every known pod");
    }
    let tree = engine.tree();
    let limits_of = |dir: Option<&ManagedDir>| dir.map(|dir| memory_limits(tree, dir, &node));
    limits.extend(limits_of(container).unwrap_or_default());
    let pod_limits = limits_of(pod).unwrap_or_default();
    let has_hit = |dir: Option<&ManagedDir>| dir.is_some_and(|dir| tree.has_hit_own_limit(dir));
    let mut limit = match limit {
        LimitHit::Unknown => match (dirs.iter().map(Some).any(has_hit), has_hit(pod)) {
            (true, false) => LimitHit::Container,
            (false, true) => LimitHit::Pod,
            _ => limit,
        },
        // crun's child has the container's limit.
        LimitHit::Child if child.as_deref() == subgroup(&dirs) => LimitHit::Container,
        _ => limit,
    };
    // The pod's usage includes its pause container, so of two equal limits the pod's is hit first.
    if limit == LimitHit::Pod
        && hard_limit(&limits).is_some_and(|own| Some(own) == hard_limit(&pod_limits))
    {
        limit = LimitHit::Container;
    }
    let child = child.filter(|_| limit == LimitHit::Child).map(|cgroup| {
        let limits =
            container.map(|dir| memory_limits(tree, &format!("{}/{cgroup}", &**dir), &node));
        Box::new(ChildLimits { cgroup, limits: print(&limits.unwrap_or_default()) })
    });
    let fatal = container.is_none_or(|dir| !has_main_process(tree, dir, &victims));
    let (limits, pod_limits) = (print(&limits), print(&pod_limits));
    let usage = log.as_mut().and_then(|log| log.describe(&mut victims));
    let detail = Detail::Oom { count, victims, limit, limits, pod_limits, child, usage, fatal };
    engine.update(|state, _| {
        state.oom.count_in_series(&name, count, limit);
        state.journal.report(name, detail);
    });
}

/// Returns the name of crun's child among a container's directories, or its usual name if none is known.
fn subgroup(dirs: &[ManagedDir]) -> Option<&str> {
    match dirs {
        [] => Some(DEFAULT_SUBGROUP),
        [_] => None,
        [.., child] => child.rsplit('/').next(),
    }
}

fn hard_limit(limits: &Settings) -> Option<u64> {
    let files = [File::MemoryMax, File::MemoryLimit];
    files.into_iter().find_map(|file| limits.get(&file.into())?.limit()?.amount())
}

fn memory_limits(tree: &Tree, dir: &str, node: &Node) -> Settings {
    let files = [File::MemoryMax, File::MemoryHigh, File::SwapMax];
    let keys = files.into_iter().flat_map(|file| v1::files(file, node)).map(Key::from);
    tree.caching(dir).values(dir, keys)
}

fn print(limits: &Settings) -> BTreeMap<String, String> {
    limits
        .iter()
        .map(|(key, value)| (key.to_string(), key.print(value, Curve::default())))
        .collect()
}

/// Whether a process that the runtime started is still alive. Its parent is outside the cgroup.
fn has_main_process(tree: &Tree, dir: &ManagedDir, victims: &[Process]) -> bool {
    let inside: Vec<u32> = tree.processes(dir).collect();
    let is_victim = |pid: u32| victims.iter().any(|victim| victim.pid == pid);
    let parent = |pid: u32| {
        let process = procfs::process::Process::new(pid.try_into().ok()?).ok()?;
        Some(process.stat().ok()?.ppid.cast_unsigned())
    };
    let is_main = |pid: u32| {
        !is_victim(pid)
            && parent(pid).is_some_and(|parent| !inside.contains(&parent) && !is_victim(parent))
    };
    // Without the host's pid namespace, every process shows as 0.
    inside.iter().any(|pid| *pid == 0 || is_main(*pid))
}
