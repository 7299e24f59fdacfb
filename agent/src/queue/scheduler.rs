//! The scheduler gives work a seat in its priority level, queues it for one, or rejects it, as API
//! Priority and Fairness does in Kubernetes.

use std::{sync::Arc, time::Duration};

use cgwarden_model::policy::flow::Request;

use super::{
    flows::{Flows, Level},
    level::FairQueues,
};
use crate::clock::Time;

/// Work that has waited this long is rejected.
const WAIT_LIMIT: Duration = Duration::from_secs(15);
/// The most waiting times that are kept until they are collected. Further ones are not recorded.
const MAX_SAMPLES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    ConcurrencyLimit,
    QueueFull,
    TimeOut,
}

impl Rejection {
    pub const ALL: [Self; 3] = [Self::ConcurrencyLimit, Self::QueueFull, Self::TimeOut];

    pub fn name(self) -> &'static str {
        match self {
            Self::ConcurrencyLimit => "concurrency-limit",
            Self::QueueFull => "queue-full",
            Self::TimeOut => "time-out",
        }
    }
}

/// The permission to run one piece of work. Return it with [`Scheduler::finish`].
#[derive(Debug)]
pub struct Seat {
    /// The generation of the configuration under which the seat was granted.
    generation: u64,
    level: usize,
    queue: Option<u64>,
    since: Time,
}

/// The counters and the current load of one priority level.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub name: Arc<str>,
    pub seats: usize,
    pub running: usize,
    pub waiting: usize,
    pub dispatched: u64,
    /// The number of rejections for each reason, in the order of [`Rejection::ALL`].
    pub rejected: [u64; 3],
}

#[derive(Debug)]
pub struct Scheduler<T> {
    flows: Flows,
    generation: u64,
    /// The counters and the queues of each level of `flows`, in the same order.
    levels: Vec<(Tally, FairQueues<T>)>,
    /// The work that was given a seat or was rejected since the caller last emptied this list.
    pub admissions: Vec<(T, Result<Seat, Rejection>)>,
    /// The level and the waiting time of each piece of work that was queued before it got a seat.
    pub waits: Vec<(Arc<str>, Duration)>,
}

impl<T> Scheduler<T> {
    pub fn new(flows: Flows) -> Self {
        let mut scheduler = Self {
            flows: flows.clone(),
            generation: 0,
            levels: Vec::new(),
            admissions: Vec::new(),
            waits: Vec::new(),
        };
        scheduler.configure(flows);
        scheduler
    }

    pub fn flows(&self) -> &Flows {
        &self.flows
    }

    /// Replaces the configuration, and returns the work that was waiting. A level that still exists
    /// keeps its counters.
    pub fn configure(&mut self, flows: Flows) -> Vec<T> {
        let waiting = self.remove(|_| true);
        let level = |level: &Level| {
            let old = self.tallies().find(|old| old.name == level.name).unwrap_or_default();
            (
                Tally { name: Arc::clone(&level.name), seats: level.seats, running: 0, ..old },
                FairQueues::default(),
            )
        };
        self.levels = flows.levels.iter().map(level).collect();
        (self.flows, self.generation) = (flows, self.generation + 1);
        waiting
    }

    /// Seats, queues or rejects new work. If the work is queued, returns when [`Self::expire`] is
    /// due for it.
    pub fn arrive(&mut self, work: T, request: &Request<'_>, now: Time) -> Option<Time> {
        let (index, hash) = self.flows.classify(request);
        if self.has_seat(index) {
            drop(hash);
            self.seat(work, index, None, now);
            return None;
        }
        let queuing = self.flows.levels[index].config.limits.and_then(|limits| limits.queuing);
        let (work, why) = match queuing {
            Some(queuing) => match self.levels[index].1.push(work, hash(), queuing, now) {
                Ok(()) => return Some(now + WAIT_LIMIT),
                Err(work) => (work, Rejection::QueueFull),
            },
            None => (work, Rejection::ConcurrencyLimit),
        };
        self.levels[index].0.rejected[why as usize] += 1;
        self.admissions.push((work, Err(why)));
        None
    }

    /// Returns whether a level can run more work. A level that is full can borrow the seats that
    /// other levels lend and are not using.
    fn has_seat(&self, index: usize) -> bool {
        let (own, Some(limits)) = (&self.levels[index].0, self.flows.levels[index].config.limits)
        else {
            return true;
        };
        if own.running < own.seats {
            return true;
        }
        let share = |seats: usize, percent: u32| (seats * percent as usize + 50) / 100;
        let (mut lent, mut borrowed) = (0, 0);
        for (level, (tally, _)) in self.flows.levels.iter().zip(&self.levels) {
            lent += share(level.seats, level.config.lendable_percent)
                .min(level.seats.saturating_sub(tally.running));
            borrowed +=
                level.config.limits.map_or(0, |_| tally.running.saturating_sub(level.seats));
        }
        borrowed < lent
            && limits
                .borrowing_percent
                .is_none_or(|percent| own.running < own.seats + share(own.seats, percent))
    }

    fn seat(&mut self, work: T, level: usize, queue: Option<u64>, now: Time) {
        let tally = &mut self.levels[level].0;
        tally.running += 1;
        tally.dispatched += 1;
        self.admissions
            .push((work, Ok(Seat { generation: self.generation, level, queue, since: now })));
    }

    #[expect(clippy::needless_pass_by_value, reason = "a seat is given back once")]
    pub fn finish(&mut self, seat: Seat, now: Time) {
        if seat.generation != self.generation {
            return;
        }
        let Some((tally, queues)) = self.levels.get_mut(seat.level) else { return };
        tally.running -= 1;
        if let Some(queue) = seat.queue {
            queues.finish(queue, now.saturating_sub(seat.since));
        }
        for index in 0..self.levels.len() {
            while self.levels[index].1.waiting() > 0 && self.has_seat(index) {
                let (tally, queues) = &mut self.levels[index];
                let Some((work, arrived, queue)) = queues.pop() else { break };
                if self.waits.len() < MAX_SAMPLES {
                    self.waits.push((Arc::clone(&tally.name), now.saturating_sub(arrived)));
                }
                self.seat(work, index, Some(queue), now);
            }
        }
    }

    /// Rejects the work that has waited too long, and returns the next deadline.
    pub fn expire(&mut self, now: Time) -> Option<Time> {
        for (tally, queues) in &mut self.levels {
            for work in queues.remove(|_, arrived| arrived + WAIT_LIMIT <= now) {
                tally.rejected[Rejection::TimeOut as usize] += 1;
                self.admissions.push((work, Err(Rejection::TimeOut)));
            }
        }
        self.levels
            .iter()
            .filter_map(|(_, queues)| queues.oldest())
            .min()
            .map(|arrived| arrived + WAIT_LIMIT)
    }

    /// Removes and returns the waiting work that matches `predicate`, without counting it as
    /// rejected.
    pub fn remove(&mut self, predicate: impl Fn(&T) -> bool) -> Vec<T> {
        self.levels
            .iter_mut()
            .flat_map(|(_, queues)| queues.remove(|work, _| predicate(work)))
            .collect()
    }

    pub fn has_waiting(&self) -> bool {
        self.levels.iter().any(|(_, queues)| queues.waiting() > 0)
    }

    pub fn tallies(&self) -> impl Iterator<Item = Tally> {
        self.levels
            .iter()
            .map(|(tally, queues)| Tally { waiting: queues.waiting(), ..tally.clone() })
    }
}
