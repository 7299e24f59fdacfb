//! From the kernel's word of a kill to an event that names its container.

use std::{collections::BTreeMap, time::Duration};

use cgwarden_model::{
    event::{Detail, LimitHit},
    identity::{ContainerId, ManagedId, Name, Process},
    setting::{Curve, File, Key, Settings, v1},
};

use super::{
    Shared,
    core::{Alarm, Chore, Core},
    now,
};
use crate::ledger::{Kill, Time};

/// How long to wait for more victims, if the observer does not say that there are none.
const MORE_VICTIMS: Duration = Duration::from_millis(300);
/// How long to wait for a hook to say whose cgroup it was.
const IDENTITY: Duration = Duration::from_secs(5);
const MAX_PENDING: usize = 1024;

#[derive(Debug)]
pub struct PendingKill {
    kill: Kill,
    /// When its list of victims is complete.
    complete: Time,
}

/// A kill that is attributed, and still has to be described.
#[derive(Debug)]
pub struct KillReport {
    name: Name,
    count: u64,
    victims: Vec<Process>,
    limit: LimitHit,
    /// The limits as last seen, for a cgroup that is gone by now.
    limits: Settings,
    container: Option<String>,
    pod: Option<String>,
}

impl Core {
    pub fn killed(&mut self, kill: Kill, now: Time) {
        let complete = now + MORE_VICTIMS;
        if let Some(pending) =
            self.kills.iter_mut().find_map(|pending| pending.kill.merge(&kill).then_some(pending))
        {
            pending.complete = complete;
        } else if self.kills.len() < MAX_PENDING {
            self.kills.push(PendingKill { kill, complete });
        } else {
            self.events_dropped += 1;
        }
        self.timers.set_by(Alarm::Kills, complete);
    }

    pub fn kills_ended(&mut self, incident: u64, now: Time) {
        self.complete_kills(now, |kill| kill.incident == incident);
    }

    fn complete_kills(&mut self, now: Time, which: impl Fn(&Kill) -> bool) {
        for pending in self.kills.iter_mut().filter(|pending| which(&pending.kill)) {
            pending.complete = pending.complete.min(now);
        }
        self.attribute_kills(now);
    }

    pub fn attribute_kills(&mut self, now: Time) {
        let mut kills = std::mem::take(&mut self.kills);
        kills.retain(|pending| {
            pending.complete > now
                || !self.attribute(&pending.kill, pending.complete + IDENTITY <= now)
        });
        let due = |pending: &PendingKill| {
            if pending.complete > now { pending.complete } else { pending.complete + IDENTITY }
        };
        self.timers.set(Alarm::Kills, kills.iter().map(due).min());
        self.kills = kills;
    }

    /// False if it is worth waiting to learn whose it was.
    fn attribute(&mut self, kill: &Kill, is_overdue: bool) -> bool {
        let Kill { pod, containers, limit, victims, .. } = kill;
        let live = containers
            .iter()
            .find_map(|id| self.ledger.container(id))
            .map(|container| container.id.clone());
        let ended = containers.iter().find_map(|id| self.ledger.ended(id));
        let (name, limits) = match (live, ended, pod.as_ref().map(|uid| self.ledger.pod(uid))) {
            (Some(id), ..) => {
                let Some(container) = self.ledger.edit_container(&id) else { return true };
                container.oom.observed(victims.len());
                let limits = container.unit.memory_limits();
                let id = ManagedId::Container(id);
                self.queue.mark(&id).count_kills = true;
                (self.ledger.name(&id), limits)
            }
            (_, Some(ended), _) => (ended.name.clone(), ended.limits.clone()),
            (.., Some(_)) if !is_overdue => return false,
            // The pause container, most likely.
            (.., Some(Some(pod))) => (pod.name_of(None), Settings::new()),
            _ => {
                let victims = Process::list(victims, 0);
                tracing::debug!(victims, "an OOM kill outside every known pod");
                return true;
            }
        };
        self.queue_report(name, victims.len() as u64, victims.clone(), *limit, limits);
        true
    }

    fn queue_report(
        &mut self,
        name: Name,
        count: u64,
        victims: Vec<Process>,
        limit: LimitHit,
        limits: Settings,
    ) {
        name.uid.iter().for_each(|uid| self.fail_transitions(uid));
        let directory = |id: Option<ManagedId>| self.levels(&id?).first().cloned();
        let (container, pod) = (
            directory(name.id.clone().map(ManagedId::Container)),
            directory(name.uid.clone().map(ManagedId::Pod)),
        );
        self.chores.push_back(Chore::ReportKill(Box::new(KillReport {
            name,
            count,
            victims,
            limit,
            limits,
            container,
            pod,
        })));
    }

    /// Reports the kills that only the kernel's counter knows of.
    fn report_missed(&mut self, id: &ContainerId, count: u64) {
        let id = ManagedId::Container(id.clone());
        if let Some(unit) = self.ledger.unit(&id).filter(|_| count > 0) {
            self.queue_report(
                self.ledger.name(&id),
                count,
                Vec::new(),
                LimitHit::Unknown,
                unit.memory_limits(),
            );
        }
    }

    /// Settles a container's account before it is forgotten.
    pub fn report_last_kills(&mut self, id: &ContainerId, now: Time) {
        self.observe(now);
        self.complete_kills(now, |kill| kill.containers.iter().any(|name| name == id.as_str()));
        let unexplained =
            self.ledger.container(id.as_str()).map_or(0, |container| container.oom.unexplained());
        self.report_missed(id, unexplained);
    }
}

impl Shared {
    /// Holds the kernel's count against the kills that were reported.
    pub(super) fn count_kills(&self, id: &ContainerId, levels: &[String]) {
        let Some(counter) = self.tree.oom_kills(levels) else { return };
        let mut core = self.lock();
        let Some(container) = core.ledger.container_mut(id) else { return };
        let missed = container.oom.read(counter, now());
        if counter > 0 {
            core.ledger.mark_unsaved(ManagedId::Container(id.clone()));
        }
        core.report_missed(id, missed);
    }

    pub(super) fn report_kill(&self, report: KillReport) {
        let KillReport { name, count, victims, limit, mut limits, container, pod } = report;
        let node = std::sync::Arc::clone(&self.lock().world.node);
        let read_limits = |directory: &Option<String>| -> Settings {
            let files = [File::MemoryMax, File::MemoryHigh, File::SwapMax]
                .into_iter()
                .flat_map(|file| v1::files(file, &node));
            let read = |directory: &String| {
                self.tree.near(directory).values(directory, files.map(Key::from))
            };
            directory.as_ref().map(read).unwrap_or_default()
        };
        let print = |limits: Settings| -> BTreeMap<_, _> {
            limits
                .iter()
                .map(|(key, value)| (key.to_string(), key.print(value, Curve::default())))
                .collect()
        };
        limits.extend(read_limits(&container));
        let has_hit = |directory: &Option<String>| {
            limit == LimitHit::Unknown
                && directory
                    .as_ref()
                    .is_some_and(|directory| self.tree.has_hit_own_limit(directory))
        };
        let limit = match (has_hit(&container), has_hit(&pod)) {
            (true, false) => LimitHit::Container,
            (false, true) => LimitHit::Pod,
            _ => limit,
        };
        let fatal = container.is_none_or(|directory| !self.has_main_process(&directory, &victims));
        let detail = Detail::Oom {
            count,
            victims,
            limit,
            limits: print(limits),
            pod_limits: print(read_limits(&pod)),
            fatal,
        };

        let mut core = self.lock();
        core.oom_series.count(&name, count, limit);
        core.report(name, detail);
    }

    /// Whether a process that the runtime started, and so has its parent outside, is still there.
    fn has_main_process(&self, directory: &str, victims: &[Process]) -> bool {
        let inside: Vec<u32> = self.tree.processes(directory).collect();
        let is_victim = |pid: u32| victims.iter().any(|victim| victim.pid == pid);
        let parent = |pid: u32| {
            Some(
                procfs::process::Process::new(pid.try_into().ok()?)
                    .ok()?
                    .stat()
                    .ok()?
                    .ppid
                    .cast_unsigned(),
            )
        };
        // Without the host's pid namespace every process shows as 0.
        inside.iter().any(|pid| {
            *pid == 0
                || !is_victim(*pid)
                    && parent(*pid)
                        .is_some_and(|parent| !inside.contains(&parent) && !is_victim(parent))
        })
    }
}
