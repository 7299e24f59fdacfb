//! What the workers have to do and when, and the waking of a worker for it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use cgwarden_model::{
    event::Trigger,
    identity::{ManagedId, PodUid},
    policy::{
        Catalog,
        flow::{Class, Request},
    },
    setting::File,
};
use tokio::sync::oneshot;

use super::{
    wakeup::WorkerWakeup,
    work::{BackgroundJob, Job, TimerKey, Work},
};
use crate::{
    clock::Time,
    ledger::{ForeignWrite, Ledger, Managed},
    queue::{Flows, Queue, Rejection, Seat, Tally, Timers},
};

/// The queue of reconciles, the background jobs and the timers.
pub struct Schedule {
    queue: Queue<ManagedId, Work>,
    background: VecDeque<BackgroundJob>,
    /// The pods that a change to the whole node has not reached yet, each with the cause.
    unresolved: BTreeMap<PodUid, Arc<str>>,
    timers: Timers<TimerKey>,
    wakeup: Arc<WorkerWakeup>,
    /// Whether a worker has been woken and has not asked for a job yet.
    is_worker_woken: bool,
    /// The time for which the wake-up's timer is set.
    wakeup_time: Option<Time>,
    is_stopping: bool,
}

impl Schedule {
    pub fn new(catalog: &Catalog, wakeup: WorkerWakeup) -> Self {
        Self {
            queue: Queue::new(Flows::new(catalog).0),
            background: VecDeque::new(),
            unresolved: BTreeMap::new(),
            timers: Timers::default(),
            wakeup: Arc::new(wakeup),
            is_worker_woken: false,
            wakeup_time: None,
            is_stopping: false,
        }
    }

    pub fn wakeup(&self) -> Arc<WorkerWakeup> {
        Arc::clone(&self.wakeup)
    }

    /// Queues a reconcile of a cgroup, and returns its work to add to.
    pub fn enqueue(&mut self, id: &ManagedId) -> &mut Work {
        self.queue.enqueue(id)
    }

    /// Queues a reconcile that has nothing urgent to write, so that other cgroups' writes come first.
    pub fn postpone(&mut self, id: &ManagedId, now: Time) -> &mut Work {
        self.queue.postpone(id, now)
    }

    /// Returns the work that waits for a cgroup.
    pub fn queued(&self, id: &ManagedId) -> Option<&Work> {
        self.queue.waiting(id)
    }

    /// Takes the foreign writes out of the work that waits for a cgroup's running reconcile to end.
    pub fn take_foreign_writes(&mut self, id: &ManagedId) -> Vec<(File, ForeignWrite)> {
        match self.queued(id).map(Work::is_only_foreign_writes) {
            Some(true) => self.queue.take_next_work(id).unwrap_or_default().foreign_writes,
            Some(false) => std::mem::take(&mut self.enqueue(id).foreign_writes),
            None => Vec::new(),
        }
    }

    /// Queues a reconcile, and returns a receiver that ends when it is complete.
    pub fn wait_for(&mut self, id: &ManagedId) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let waiters = &mut self.enqueue(id).waiters;
        // Callers that have given up leave nothing behind, however long the cgroup has to wait.
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(sender);
        receiver
    }

    /// Queues a full reconcile of every cgroup, for when events may have been missed.
    pub fn rescan(&mut self, ledger: &Ledger, trigger: Trigger) {
        ledger.ids().iter().for_each(|id| self.rescan_one(id, trigger));
    }

    pub fn rescan_one(&mut self, id: &ManagedId, trigger: Trigger) {
        let work = self.enqueue(id).locate(trigger);
        (work.all, work.count_kills) = (true, true);
    }

    /// Has every container's counter of OOM kills read, after a kill whose place is not known.
    pub fn count_all_kills(&mut self, ledger: &Ledger) {
        for container in ledger.containers() {
            self.enqueue(&ManagedId::Container(container.id.clone())).count_kills = true;
        }
    }

    /// Has these pods resolved later, a few at a time.
    pub fn resolve_later(&mut self, pods: Vec<PodUid>, cause: &str) {
        if self.unresolved.is_empty() && !pods.is_empty() {
            self.push(BackgroundJob::Resolve);
        }
        let cause: Arc<str> = cause.into();
        for uid in pods {
            self.unresolved.entry(uid).or_insert_with(|| Arc::clone(&cause));
        }
    }

    /// Returns the next pod of [`Self::resolve_later`], with its cause.
    pub fn take_unresolved(&mut self) -> Option<(PodUid, Arc<str>)> {
        self.unresolved.pop_first()
    }

    pub fn has_unresolved(&self) -> bool {
        !self.unresolved.is_empty()
    }

    pub fn push(&mut self, job: BackgroundJob) {
        self.background.push_back(job);
    }

    /// Replaces a timer's time. `None` cancels the timer.
    pub fn set_timer(&mut self, key: TimerKey, time: Option<Time>) {
        self.timers.set(key, time);
    }

    /// Sets a timer, unless it is already set for an earlier time.
    pub fn set_timer_by(&mut self, key: TimerKey, time: Time) {
        self.timers.set_by(key, time);
    }

    /// Cancels the timers of a cgroup that has ended.
    pub fn cancel_timers(&mut self, id: &ManagedId) {
        self.timers.set(TimerKey::Reconcile(id.clone()), None);
        self.timers.set(TimerKey::ClaimExpiry(id.clone()), None);
    }

    pub fn take_due_timer(&mut self, now: Time) -> Option<TimerKey> {
        self.timers.take_due(now)
    }

    /// Wakes a worker if a job is ready, and sets the wake-up for the next timer. It runs at the
    /// end of each update, after [`Self::sort`], so that the work of one update is merged first,
    /// and a worker that takes its own job wakes no other.
    pub fn dispatch(&mut self) {
        let has_job = self.is_stopping || self.queue.has_ready() || !self.background.is_empty();
        if has_job && !self.is_worker_woken {
            self.is_worker_woken = true;
            self.wakeup.wake();
        }
        if self.wakeup_time != self.timers.next() {
            self.wakeup_time = self.timers.next();
            self.wakeup.wake_at(self.wakeup_time);
        }
    }

    /// Wakes a worker although no job is ready, because the observer has more events.
    pub fn wake_worker(&self) {
        self.wakeup.wake();
    }

    /// Gives newly queued work its place in the fair queue.
    pub fn sort(&mut self, ledger: &Ledger, now: Time) {
        if !self.queue.needs_sorting() {
            return;
        }
        let describe = |id: &ManagedId, work: &Work| {
            let (class, pod) = (work.class(), ledger.get(id).and_then(Managed::pod));
            let account = pod.and_then(|pod| pod.spec.as_ref()?.service_account.as_deref());
            Request {
                class,
                verb: if class == Class::Rollout { "patch" } else { "update" },
                namespace: Some(pod.map_or("", |pod| &pod.namespace)),
                service_account: Some(account.unwrap_or("default")),
            }
        };
        if let Some(due) = self.queue.sort(describe, now) {
            self.timers.set_by(TimerKey::RetryQueue, due);
        }
    }

    /// Returns a worker's next job. Call [`Self::finish`] after a reconcile.
    pub fn take_job(&mut self, ledger: &Ledger, now: Time) -> Option<Job> {
        self.is_worker_woken = false;
        if self.is_stopping {
            return Some(Job::Stop);
        }
        self.sort(ledger, now);
        match self.background.pop_front() {
            Some(job) => Some(Job::Background(job)),
            None => self.queue.take().map(|(id, work)| Job::Reconcile(id, work)),
        }
    }

    /// Keeps reconciles of a cgroup from starting until [`Self::finish`]. Returns false, and does
    /// nothing, if one is queued or running.
    pub fn reserve(&mut self, id: &ManagedId) -> bool {
        self.queue.reserve(id)
    }

    /// Frees the seat of a reconcile that is about to block.
    pub fn release_seat(&mut self, id: &ManagedId, now: Time) {
        self.queue.release_seat(id, now);
    }

    pub fn finish(&mut self, id: &ManagedId, now: Time) {
        self.queue.done(id, now);
    }

    /// Asks for a seat for an operator's command. Give it back with [`Self::finish_command`].
    pub fn request_seat(
        &mut self,
        verb: &'static str,
        namespace: Option<String>,
        now: Time,
    ) -> oneshot::Receiver<Result<Seat, Rejection>> {
        let (sender, receiver) = oneshot::channel();
        if let Some(due) = self.queue.command(verb, namespace, sender, now) {
            self.timers.set_by(TimerKey::RetryQueue, due);
        }
        receiver
    }

    pub fn finish_command(&mut self, seat: Seat, now: Time) {
        self.queue.finish(seat, now);
    }

    pub fn retry_rejected(&mut self, now: Time) {
        self.timers.set(TimerKey::RetryQueue, self.queue.retry(now));
    }

    /// Puts other flow schemas and priority levels in force.
    pub fn configure(&mut self, flows: Flows, now: Time) {
        self.queue.configure(flows, now);
    }

    /// Whether any work waits for a seat.
    pub fn is_backed_up(&self) -> bool {
        self.queue.is_backed_up()
    }

    /// Whether any reconcile is queued or running.
    pub fn has_reconciles(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn tallies(&self) -> Vec<Tally> {
        self.queue.tallies()
    }

    /// Returns how long work has waited for a seat since the last call, with its level.
    pub fn take_waits(&mut self) -> Vec<(Arc<str>, Duration)> {
        self.queue.take_waits()
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }
}

#[cfg(test)]
impl Schedule {
    pub fn example() -> Self {
        Self::new(&Catalog::default(), WorkerWakeup::new(&[]).unwrap())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queued_work_wakes_one_worker_which_wakes_the_next() {
        let ((ledger, pod, container), mut schedule) = (Ledger::example(), Schedule::example());
        for id in [&pod, &container] {
            schedule.enqueue(id);
            schedule.sort(&ledger, Time::ZERO);
            schedule.dispatch();
        }
        assert_eq!(schedule.wakeup.take(), 1);
        for (id, wakeups) in [(pod, 1), (container, 0)] {
            let job = schedule.take_job(&ledger, Time::ZERO);
            assert!(matches!(job, Some(Job::Reconcile(taken, _)) if taken == id));
            schedule.sort(&ledger, Time::ZERO);
            schedule.dispatch();
            assert_eq!(schedule.wakeup.take(), wakeups);
        }
    }

    #[test]
    fn a_worker_that_takes_the_work_that_it_queued_wakes_no_other() {
        let ((ledger, _, container), mut schedule) = (Ledger::example(), Schedule::example());
        schedule.enqueue(&container);
        assert!(schedule.take_job(&ledger, Time::ZERO).is_some());
        schedule.sort(&ledger, Time::ZERO);
        schedule.dispatch();
        assert_eq!(schedule.wakeup.take(), 0);
    }

    #[test]
    fn a_reserved_cgroup_is_reconciled_only_afterwards() {
        let ((ledger, _, container), mut schedule) = (Ledger::example(), Schedule::example());
        assert!(schedule.reserve(&container));
        schedule.enqueue(&container);
        assert!(schedule.take_job(&ledger, Time::ZERO).is_none());
        schedule.finish(&container, Time::ZERO);
        assert!(!schedule.reserve(&container));
        assert!(schedule.take_job(&ledger, Time::ZERO).is_some());
    }
}
