//! The ways in which a component wakes the thread that does its work.

use std::{
    io,
    os::fd::BorrowedFd,
    sync::{Condvar, Mutex, PoisonError},
    time::Duration,
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
    timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
};

use crate::clock::Time;

/// Wakes one thread. Wake-ups that come while the thread is busy count as one, and none is lost.
#[derive(Debug, Default)]
pub struct Wakeup {
    is_pending: Mutex<bool>,
    condvar: Condvar,
}

impl Wakeup {
    pub(super) fn wake(&self) {
        let mut is_pending = self.is_pending.lock().unwrap_or_else(PoisonError::into_inner);
        if !std::mem::replace(&mut *is_pending, true) {
            drop(is_pending);
            self.condvar.notify_one();
        }
    }

    pub fn wait(&self) {
        let is_pending = self.is_pending.lock().unwrap_or_else(PoisonError::into_inner);
        let woken = self.condvar.wait_while(is_pending, |is_pending| !*is_pending);
        *woken.unwrap_or_else(PoisonError::into_inner) = false;
    }

    /// Waits like [`Self::wait`], but no longer than the timeout if there is one.
    pub fn wait_at_most(&self, timeout: Option<Duration>) {
        let Some(timeout) = timeout else { return self.wait() };
        let is_pending = self.is_pending.lock().unwrap_or_else(PoisonError::into_inner);
        let woken = self.condvar.wait_timeout_while(is_pending, timeout, |is_pending| !*is_pending);
        *woken.unwrap_or_else(PoisonError::into_inner).0 = false;
    }

    /// Returns whether a wake-up was pending, without waiting for one.
    #[cfg(test)]
    pub(super) fn take(&self) -> bool {
        std::mem::take(&mut self.is_pending.lock().unwrap())
    }
}

/// What idle workers sleep on: the observer's events, queued work and the next timer. All of them
/// are edge-triggered, so each signal wakes only one worker.
#[derive(Debug)]
pub struct WorkerWakeup {
    epoll: Epoll,
    work: EventFd,
    timer: TimerFd,
}

impl WorkerWakeup {
    /// `observed` are the descriptors that turn readable when the observer has events.
    pub fn new(observed: &[BorrowedFd<'_>]) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let work = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        epoll.add(&work, readable)?;
        epoll.add(&timer, readable)?;
        observed.iter().try_for_each(|descriptor| epoll.add(descriptor, readable))?;
        Ok(Self { epoll, work, timer })
    }

    pub(super) fn wake(&self) {
        self.work.write(1).expect("a 64-bit counter does not fill up");
    }

    pub(super) fn wake_at(&self, time: Option<Time>) {
        match time {
            Some(time) => self
                .timer
                .set(Expiration::OneShot(time.into()), TimerSetTimeFlags::TFD_TIMER_ABSTIME),
            None => self.timer.unset(),
        }
        .expect("a timer accepts any time");
    }

    pub fn wait(&self) {
        // An interrupted wait is only an early wake-up.
        let _ = self.epoll.wait(&mut [EpollEvent::empty(); 4], EpollTimeout::NONE);
    }

    /// Returns how often a worker has been woken for work since the last call.
    #[cfg(test)]
    pub(super) fn take(&self) -> u64 {
        self.work.read().unwrap_or(0)
    }
}
