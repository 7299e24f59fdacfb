//! The threads that wait for events and do the work.

use std::{io, os::fd::BorrowedFd, sync::Arc, thread};

use cgwarden_model::identity::ManagedId;
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
    timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
};

use super::{
    Shared,
    core::{Alarm, Chore, Core, Work},
    now,
};
use crate::ledger::Time;

pub const WORKERS: usize = 3;

/// What idle workers sleep on. All is edge-triggered, so each signal wakes one of them.
pub struct Signals {
    epoll: Epoll,
    work: EventFd,
    alarm: TimerFd,
}

impl Signals {
    pub fn new(observed: &[BorrowedFd<'_>]) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let work = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        epoll.add(&work, readable)?;
        epoll.add(&alarm, readable)?;
        observed.iter().try_for_each(|descriptor| epoll.add(descriptor, readable))?;
        Ok(Self { epoll, work, alarm })
    }

    pub fn call_worker(&self) {
        self.work.write(1).expect("a 64-bit counter does not fill up");
    }

    pub fn set_alarm(&self, time: Option<Time>) {
        match time {
            Some(time) => self
                .alarm
                .set(Expiration::OneShot(time.into()), TimerSetTimeFlags::TFD_TIMER_ABSTIME),
            None => self.alarm.unset(),
        }
        .expect("a timer takes any time");
    }

    fn wait(&self) {
        // An interrupted wait is only an early wake-up.
        let _ = self.epoll.wait(&mut [EpollEvent::empty(); 4], EpollTimeout::NONE);
    }
}

/// The thread that does a piece of work.
pub struct Worker {
    pub shared: Arc<Shared>,
    replaced: bool,
}

enum Job {
    Verify(ManagedId, Work),
    Chore(Chore),
}

pub fn spawn(shared: Arc<Shared>) -> io::Result<()> {
    let worker = Worker::new(shared);
    thread::Builder::new().name("cgwarden-work".into()).spawn(|| worker.run()).map(drop)
}

impl Worker {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, replaced: false }
    }

    fn run(mut self) {
        while !self.replaced {
            if !self.step() {
                self.shared.signals.wait();
            }
        }
    }

    /// Takes in what has happened, and does one job. False if there is none.
    pub(super) fn step(&mut self) -> bool {
        let job = {
            let mut core = self.shared.lock();
            core.worker_called = false;
            if core.stopping {
                self.replaced = true;
                return true;
            }
            let now = now();
            if core.observe(now) {
                self.shared.signals.call_worker();
            }
            core.ring_alarms(now);
            core.sort_queue();
            let job = core.next_job();
            if !matches!(job, Some(Job::Verify(..))) {
                core.watch_for_losses(now);
            }
            job
        };
        match job {
            Some(Job::Verify(id, work)) => self.verify(&id, work),
            Some(Job::Chore(Chore::ReportKill(report))) => self.shared.report_kill(*report),
            Some(Job::Chore(Chore::RemoveLeftover(directory, name))) => {
                self.shared.remove_leftover(&directory, name)
            }
            Some(Job::Chore(Chore::Resync)) => self.shared.resync(),
            Some(Job::Chore(Chore::Answer(sender))) => drop(sender),
            None => return false,
        }
        true
    }

    /// Call before a write that can block. A new thread takes this one's place for good.
    pub fn step_aside(&mut self, id: &ManagedId) {
        self.shared.lock().queue.stand_up(id, now());
        self.replaced = self.replaced || spawn(Arc::clone(&self.shared)).is_ok();
    }
}

impl Core {
    fn next_job(&mut self) -> Option<Job> {
        let chore = self.chores.pop_front().map(Job::Chore);
        chore.or_else(|| self.queue.take().map(|(id, work)| Job::Verify(id, work)))
    }

    fn ring_alarms(&mut self, now: Time) {
        while let Some(alarm) = self.timers.take_due(now) {
            match alarm {
                Alarm::Unit(id) => _ = self.queue.mark(&id),
                Alarm::Leftover(directory) => {
                    let leftover = self.leftovers.remove_entry(&directory);
                    self.chores.extend(
                        leftover.map(|(directory, name)| Chore::RemoveLeftover(directory, name)),
                    );
                }
                Alarm::Kills => self.attribute_kills(now),
                Alarm::CountLost => self.count_lost(now),
                Alarm::Linger => self.forget_ended(now),
                Alarm::Expiry => self.expire(now),
                Alarm::Resync => self.chores.push_back(Chore::Resync),
                Alarm::Ask { all } => {
                    self.inquiry.relist = true;
                    self.inquiry.all |= all;
                }
                Alarm::Queue => self.timers.set(Alarm::Queue, self.queue.retry(now)),
                Alarm::Systemd => {
                    self.ledger.unit_ids().iter().for_each(|id| self.queue_for_systemd(id))
                }
            }
        }
    }
}
