//! Collects the victims of each OOM kill, and finds the container that it belongs to.

use std::{collections::VecDeque, time::Duration};

use cgwarden_model::{
    event::LimitHit,
    identity::{ContainerId, ManagedId, Name, Process},
    setting::Settings,
};

use super::{
    schedule::Schedule,
    work::{BackgroundJob, TimerKey},
};
use crate::{
    cgroup::ManagedDir,
    clock::Time,
    ledger::{Kill, Ledger, Managed, OomCounter},
    report::OomSeries,
};

/// How long to wait for more victims, if the observer does not say that there are none.
const VICTIM_WAIT: Duration = Duration::from_millis(300);
/// How long to wait for a hook that says whose cgroup the victims were in.
const OWNER_WAIT: Duration = Duration::from_secs(5);
const MAX_PENDING: usize = 1024;

#[derive(Default)]
pub struct OomTracker {
    pending: Vec<PendingKill>,
    /// Each of these has a [`BackgroundJob::ReportKill`] in the schedule.
    reports: VecDeque<KillReport>,
    series: OomSeries,
    dropped: u64,
}

struct PendingKill {
    kill: Kill,
    /// When the list of victims counts as complete.
    complete_at: Time,
}

/// A kill whose owner is known. A worker still has to read the cgroup's limits for its event.
#[derive(Debug)]
pub struct KillReport {
    /// This is empty for a kill outside every known pod.
    pub name: Name,
    pub count: u64,
    pub victims: Vec<Process>,
    pub limit: LimitHit,
    /// The path below the container of the child cgroup whose limit was hit.
    pub child: Option<String>,
    /// The limits that the last reconcile found, in case the cgroup is gone by now.
    pub limits: Settings,
    /// The directories of a container that has left the ledger since the kill.
    pub last_dirs: Vec<ManagedDir>,
}

impl OomTracker {
    /// Takes in one victim, and merges it with the others of the same incident.
    pub fn add_victim(&mut self, kill: Kill, schedule: &mut Schedule, now: Time) {
        let complete_at = now + VICTIM_WAIT;
        let merged = self
            .pending
            .iter_mut()
            .find_map(|pending| pending.kill.merge(&kill).then_some(pending));
        if let Some(pending) = merged {
            pending.complete_at = complete_at;
        } else if self.pending.len() < MAX_PENDING {
            self.pending.push(PendingKill { kill, complete_at });
        } else {
            self.dropped += 1;
        }
        schedule.set_timer_by(TimerKey::AttributeKills, complete_at);
    }

    /// Stops waiting for more victims of the kills that `is_complete` picks.
    pub fn complete_kills(
        &mut self,
        is_complete: impl Fn(&Kill) -> bool,
        ledger: &mut Ledger,
        schedule: &mut Schedule,
        now: Time,
    ) {
        for pending in self.pending.iter_mut().filter(|pending| is_complete(&pending.kill)) {
            pending.complete_at = pending.complete_at.min(now);
        }
        self.attribute_kills(ledger, schedule, now);
    }

    /// Queues a report for each complete kill whose owner is known, or has been waited for long enough.
    pub fn attribute_kills(&mut self, ledger: &mut Ledger, schedule: &mut Schedule, now: Time) {
        for pending in std::mem::take(&mut self.pending) {
            let PendingKill { kill, complete_at } = &pending;
            let is_overdue = *complete_at + OWNER_WAIT <= now;
            let owner = if *complete_at <= now {
                attribute(kill, is_overdue, ledger, schedule)
            } else {
                None
            };
            if let Some((name, limits)) = owner {
                let Kill { victims, limit, child, .. } = pending.kill;
                let report = KillReport {
                    name,
                    count: victims.len() as u64,
                    victims,
                    limit,
                    child,
                    limits,
                    last_dirs: Vec::new(),
                };
                self.queue_report(report, ledger, schedule);
            } else {
                self.pending.push(pending);
            }
        }
        let deadline = |PendingKill { complete_at, .. }: &PendingKill| {
            if *complete_at > now { *complete_at } else { *complete_at + OWNER_WAIT }
        };
        schedule.set_timer(TimerKey::AttributeKills, self.pending.iter().map(deadline).min());
    }

    /// Takes in a reading of the kernel's counter, and reports the kills that the observer has missed.
    ///
    /// The reading comes with the kills that had been reported before it. If the counter could not
    /// be read, the last reading stands.
    pub fn compare_with_counter(
        &mut self,
        id: &ContainerId,
        reading: Option<(OomCounter, u64)>,
        ledger: &mut Ledger,
        schedule: &mut Schedule,
        now: Time,
    ) {
        let Some(before) = ledger.container(id.as_str()).map(|container| container.oom) else {
            return;
        };
        let mut after = before;
        if self.pending.iter().any(|pending| pending.kill.is_in(id)) {
            after.postpone(now);
        }
        let missed = match reading {
            Some((counter, reported_before)) => after.read(counter, reported_before, now),
            None => after.settle(now),
        };
        if after != before
            && let Some(container) = ledger.edit_container(id)
        {
            container.oom = after;
        }
        self.report_missed(id, missed, ledger, schedule);
    }

    /// Reports all remaining kills of a container that is about to leave the ledger.
    pub fn report_last_kills(
        &mut self,
        id: &ContainerId,
        dirs: &[ManagedDir],
        ledger: &mut Ledger,
        schedule: &mut Schedule,
        now: Time,
    ) {
        self.complete_kills(|kill| kill.is_in(id), ledger, schedule, now);
        let missed = ledger.edit_container(id).map_or(0, |one| one.oom.settle(Time::MAX));
        self.report_missed(id, missed, ledger, schedule);
        for report in self.reports.iter_mut().filter(|report| report.name.id.as_ref() == Some(id)) {
            report.last_dirs = dirs.to_vec();
        }
    }

    fn report_missed(
        &mut self,
        id: &ContainerId,
        count: u64,
        ledger: &mut Ledger,
        schedule: &mut Schedule,
    ) {
        if count > 0
            && let Some(managed) = ledger.get(&ManagedId::Container(id.clone()))
        {
            let (name, limits) = (managed.name(), managed.cgroup().memory_limits());
            let report = KillReport {
                name,
                count,
                victims: Vec::new(),
                limit: LimitHit::Unknown,
                child: None,
                limits,
                last_dirs: Vec::new(),
            };
            self.queue_report(report, ledger, schedule);
        }
    }

    fn queue_report(&mut self, report: KillReport, ledger: &mut Ledger, schedule: &mut Schedule) {
        // An OOM kill in the middle of a gated change stops the change there.
        if let Some(uid) = &report.name.uid
            && ledger.pod(uid).is_some_and(|pod| !pod.transitions.is_empty())
            && let Some(pod) = ledger.edit_pod(uid)
        {
            pod.transitions.values_mut().for_each(|transition| transition.has_failed = true);
        }
        self.reports.push_back(report);
        schedule.push(BackgroundJob::ReportKill);
    }

    pub fn has_reports(&self) -> bool {
        !self.reports.is_empty()
    }

    pub fn next_report(&self) -> Option<&KillReport> {
        self.reports.front()
    }

    pub fn take_report(&mut self) -> Option<KillReport> {
        self.reports.pop_front()
    }

    pub fn count_in_series(&mut self, name: &Name, victims: u64, limit: LimitHit) {
        self.series.count(name, victims, limit);
    }

    /// Leaves exactly one metric series for each container that is running or has ended lately.
    pub fn prune_series(&mut self, ledger: &Ledger) {
        self.series.keep_for(ledger.container_names());
    }

    pub fn series(&self) -> &OomSeries {
        &self.series
    }

    /// Returns how many kills have been dropped because too many were pending.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}

/// Counts a kill for its container, and returns the owner's name and memory limits. Returns `None`
/// if it is worth waiting for a hook that names the owner.
fn attribute(
    kill: &Kill,
    is_overdue: bool,
    ledger: &mut Ledger,
    schedule: &mut Schedule,
) -> Option<(Name, Settings)> {
    let running = kill.containers.iter().find_map(|id| Some(ledger.container(id)?.id.clone()));
    if let Some(id) = running {
        let container = ledger.edit_container(&id)?;
        container.oom.observed(kill.victims.len() as u64);
        let (limits, id) = (container.cgroup.memory_limits(), ManagedId::Container(id));
        schedule.enqueue(&id).count_kills = true;
        return Some((ledger.name(&id), limits));
    }
    if let Some(ended) = kill.containers.iter().find_map(|id| ledger.ended(id)) {
        return Some((ended.name.clone(), ended.limits.clone()));
    }
    if kill.pod.is_some() && !is_overdue {
        return None;
    }
    // The path of a deeply nested victim lacks its first names, so its container may be any.
    if kill.pod.as_ref().is_none_or(|uid| ledger.pod(uid).is_none()) {
        schedule.count_all_kills(ledger);
    }
    // A victim in a known pod and in no known container is most likely the pause container.
    let pod = kill.pod.as_ref().and_then(|uid| ledger.pod(uid));
    Some((pod.map(|pod| Managed::Pod(pod).name()).unwrap_or_default(), Settings::new()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kill(pid: u32, container: &str) -> Kill {
        let cgroup = ["kubepods", "podu", container].map(String::from);
        Kill::new(
            1,
            Process { pid, comm: "hog".into(), rss: None, host_pid: None },
            &cgroup,
            crate::ledger::OomScope::Cgroup(&cgroup),
            |_| true,
        )
    }

    #[test]
    fn the_victims_of_one_incident_make_one_report() {
        let ((mut ledger, ..), mut schedule) = (Ledger::example(), Schedule::example());
        let mut oom = OomTracker::default();
        for pid in [7, 8, 7] {
            oom.add_victim(kill(pid, "c"), &mut schedule, Time::ZERO);
        }
        oom.attribute_kills(&mut ledger, &mut schedule, Time::ZERO);
        assert!(oom.take_report().is_none(), "more victims may follow");
        oom.complete_kills(|_| true, &mut ledger, &mut schedule, Time::ZERO);
        let report = oom.take_report().unwrap();
        assert_eq!((report.name.container.as_deref(), report.count), (Some("app"), 2));
        assert!(oom.take_report().is_none());
    }

    #[test]
    fn a_kill_in_an_unknown_container_waits_for_a_hook_and_then_goes_to_the_pod() {
        let ((mut ledger, ..), mut schedule) = (Ledger::example(), Schedule::example());
        let mut oom = OomTracker::default();
        oom.add_victim(kill(7, "pause"), &mut schedule, Time::ZERO);
        for now in [VICTIM_WAIT, VICTIM_WAIT + OWNER_WAIT] {
            assert!(oom.take_report().is_none());
            assert_eq!(schedule.take_due_timer(now), Some(TimerKey::AttributeKills));
            oom.attribute_kills(&mut ledger, &mut schedule, now);
        }
        let name = oom.take_report().unwrap().name;
        assert_eq!((name.pod.as_deref(), name.container), (Some("web"), None));
    }
}
