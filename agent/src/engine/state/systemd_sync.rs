//! The cgroups whose values still have to be copied to their systemd units.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cgwarden_model::identity::ManagedId;

use super::{schedule::Schedule, wakeup::Wakeup, work::TimerKey};
use crate::{
    backoff::Backoff,
    cgroup::{ManagedDir, systemd::Systemd},
    clock::Time,
    ledger::{CgroupState, Ledger, Managed},
};

const RETRY: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));

/// The queue of the systemd thread.
#[derive(Default)]
pub struct SystemdSync {
    /// Whether the node has a system bus.
    is_enabled: bool,
    queue: BTreeSet<ManagedId>,
    in_flight: Option<ManagedId>,
    /// Whether the last call to systemd failed.
    is_failing: bool,
    /// How many rounds of retries there have been since the last round without a failure.
    retries: u32,
    is_retry_due: bool,
    wakeup: Arc<Wakeup>,
}

impl SystemdSync {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, ..Self::default() }
    }

    pub fn wakeup(&self) -> Arc<Wakeup> {
        Arc::clone(&self.wakeup)
    }

    /// Returns the name of the cgroup's unit, if its properties may still differ from the files.
    pub fn pending_unit<'a>(
        &self,
        cgroup: &CgroupState,
        dirs: &'a [ManagedDir],
    ) -> Option<&'a str> {
        if self.is_enabled && *cgroup.systemd_pending {
            Systemd::unit_of(dirs.first()?)
        } else {
            None
        }
    }

    /// Whether the cgroup's unit is to be synced now.
    pub fn is_due(&self, managed: Managed<'_>, dirs: &[ManagedDir]) -> bool {
        let is_runtime_busy = match managed {
            Managed::Tier(_) | Managed::Pod(_) => false,
            // Skip the sync while the runtime is starting or updating the container.
            Managed::Container(_, container) => container.cgroup.window().is_some(),
        };
        !is_runtime_busy && self.pending_unit(managed.cgroup(), dirs).is_some()
    }

    pub fn enqueue_if_due(&mut self, id: &ManagedId, managed: Managed<'_>, dirs: &[ManagedDir]) {
        if self.is_due(managed, dirs) {
            self.queue.insert(id.clone());
            self.wakeup.wake();
        }
    }

    /// Queues every cgroup whose unit has not been synced.
    pub fn retry(&mut self, ledger: &Ledger) {
        (self.retries, self.is_retry_due) = (self.retries + 1, false);
        let is_pending =
            |id: &ManagedId| ledger.cgroup(id).is_some_and(|cgroup| *cgroup.systemd_pending);
        self.queue.extend(ledger.ids().into_iter().filter(is_pending));
        self.wakeup.wake();
    }

    pub fn take_next(&mut self) -> Option<ManagedId> {
        let next = self.queue.pop_first();
        if next.is_none() && !self.is_retry_due {
            self.retries = 0;
        }
        next
    }

    /// Notes whose properties are being set right now.
    pub fn set_in_flight(&mut self, id: Option<ManagedId>) {
        self.in_flight = id;
    }

    pub fn is_in_flight(&self, id: &ManagedId) -> bool {
        self.in_flight.as_ref() == Some(id)
    }

    pub fn note_success(&mut self) {
        self.is_failing = false;
    }

    /// Sets the timer for a retry, and returns whether the call before this one worked.
    pub fn note_failure(&mut self, schedule: &mut Schedule, now: Time) -> bool {
        if !std::mem::replace(&mut self.is_retry_due, true) {
            schedule.set_timer(TimerKey::RetrySystemd, Some(now + RETRY.delay(self.retries + 1)));
        }
        !std::mem::replace(&mut self.is_failing, true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::{WindowChange, WindowKind};

    #[test]
    fn a_unit_is_synced_only_after_the_runtime_s_update() {
        let ((mut ledger, _, id), mut sync) = (Ledger::example(), SystemdSync::new(true));
        let dirs = [ManagedDir::example("pod.slice/c.scope")];
        ledger.edit_cgroup(&id).unwrap().systemd_pending.set(true);
        for (change, is_queued) in
            [(WindowChange::Open(WindowKind::Update), false), (WindowChange::Remove, true)]
        {
            ledger.edit_cgroup(&id).unwrap().change_window(change, Time::ZERO);
            sync.enqueue_if_due(&id, ledger.get(&id).unwrap(), &dirs);
            assert_eq!((sync.wakeup.take(), sync.take_next().is_some()), (is_queued, is_queued));
        }
        assert!(!sync.is_due(ledger.get(&id).unwrap(), &[ManagedDir::example("pod/c")]));
    }

    #[test]
    fn failures_warn_once_and_are_retried_ever_more_slowly() {
        let ((mut ledger, _, id), mut sync) = (Ledger::example(), SystemdSync::new(true));
        let mut schedule = Schedule::example();
        ledger.edit_cgroup(&id).unwrap().systemd_pending.set(true);
        for longest in [2, 4, 8].map(Time::from_secs) {
            assert_eq!(sync.note_failure(&mut schedule, Time::ZERO), longest.as_secs() == 2);
            assert_eq!((sync.take_next(), schedule.take_due_timer(longest / 3)), (None, None));
            assert_eq!(schedule.take_due_timer(longest), Some(TimerKey::RetrySystemd));
            sync.retry(&ledger);
            assert_eq!(sync.take_next(), Some(id.clone()));
        }
    }
}
