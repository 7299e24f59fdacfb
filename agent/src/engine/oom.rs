//! Reads what an OOM event needs from the cgroup's files, and checks the kernel's counter of kills.

use std::{collections::BTreeMap, sync::Arc};

use cgwarden_model::{
    event::{Detail, LimitHit},
    identity::{ContainerId, ManagedId, Name, Process},
    setting::{Curve, File, Key, Node, Settings, v1},
};

use super::{
    handle::Engine,
    state::{KillReport, State},
};
use crate::{
    cgroup::{ManagedDir, Tree},
    ledger::Managed,
};

/// Compares the kernel's count of kills in a container with the kills that have been reported.
pub fn count_kills(engine: &Engine, id: &ContainerId, dirs: &[ManagedDir]) {
    if let Some(counter) = engine.tree().oom_kills(dirs) {
        engine.update(|State { ledger, schedule, oom, .. }, now| {
            oom.compare_with_counter(id, counter, ledger, schedule, now)
        });
    }
}

/// Turns the oldest attributed kill into an event.
pub fn report_next_kill(engine: &Engine) {
    let snapshot = engine.update(|State { ledger, context, locations, oom, rollouts, .. }, _| {
        let report = oom.take_report()?;
        let Name { uid, id, .. } = &report.name;
        if let Some(pod) = uid.as_ref().and_then(|uid| ledger.pod(uid)) {
            rollouts.wake_if_affected(Managed::Pod(pod));
        }
        let dir = |id: Option<ManagedId>| locations.dirs(&id?).first().cloned();
        let dirs =
            (dir(id.clone().map(ManagedId::Container)), dir(uid.clone().map(ManagedId::Pod)));
        Some((report, dirs, Arc::clone(context.node())))
    });
    let Some((report, (container, pod), node)) = snapshot else { return };
    let KillReport { name, count, victims, limit, mut limits, last_dir } = report;
    let container = container.or(last_dir);
    if name.uid.is_none() {
        let victims = Process::list(&victims, 0);
        return tracing::debug!(victims, "an OOM kill outside every known pod");
    }
    let tree = engine.tree();
    limits.extend(memory_limits(tree, container.as_ref(), &node));
    let has_hit = |dir: &Option<ManagedDir>| {
        limit == LimitHit::Unknown && dir.as_ref().is_some_and(|dir| tree.has_hit_own_limit(dir))
    };
    let limit = match (has_hit(&container), has_hit(&pod)) {
        (true, false) => LimitHit::Container,
        (false, true) => LimitHit::Pod,
        _ => limit,
    };
    let fatal = container.is_none_or(|dir| !has_main_process(tree, &dir, &victims));
    let pod_limits = print(&memory_limits(tree, pod.as_ref(), &node));
    let detail = Detail::Oom { count, victims, limit, limits: print(&limits), pod_limits, fatal };
    engine.update(|state, _| {
        state.oom.count_in_series(&name, count, limit);
        state.journal.report(name, detail);
    });
}

fn memory_limits(tree: &Tree, dir: Option<&ManagedDir>, node: &Node) -> Settings {
    let files = [File::MemoryMax, File::MemoryHigh, File::SwapMax];
    let keys = files.into_iter().flat_map(|file| v1::files(file, node)).map(Key::from);
    dir.map(|dir| tree.caching(dir).values(dir, keys)).unwrap_or_default()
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
