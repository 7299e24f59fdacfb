//! One priority level's queues, served so that each gets the same time.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use cgwarden_model::policy::flow::Queuing;

use crate::clock::Time;

/// What a piece of work is charged until its real duration is known.
const ESTIMATE: Duration = Duration::from_millis(3);

#[derive(Debug)]
pub struct FairQueues<T> {
    /// Only those that have work waiting or running.
    active: BTreeMap<u64, Line<T>>,
    /// The virtual time of the last dispatch. A queue that wakes up starts there.
    clock: Duration,
    /// The queue served last. Of those that tie, the one after it is next.
    last: u64,
    waiting: usize,
}

#[derive(Debug)]
struct Line<T> {
    waiting: VecDeque<(T, Time)>,
    running: usize,
    /// The virtual time at which its next work starts.
    start: Duration,
}

impl<T> Default for FairQueues<T> {
    fn default() -> Self {
        Self { active: BTreeMap::new(), clock: Duration::ZERO, last: 0, waiting: 0 }
    }
}

impl<T> FairQueues<T> {
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// Into the shortest queue of the flow's hand. Gives it back if that one is full.
    pub fn push(&mut self, work: T, hash: u64, queuing: Queuing, now: Time) -> Result<(), T> {
        let hand = super::dealer::deal(hash, queuing.queues, queuing.hand_size).into_iter();
        let lengths =
            hand.map(|queue| (self.active.get(&queue).map_or(0, |line| line.waiting.len()), queue));
        let shortest = lengths.min_by_key(|(length, _)| *length);
        let Some((_, queue)) =
            shortest.filter(|(length, _)| *length < queuing.queue_length_limit as usize)
        else {
            return Err(work);
        };
        let line = self.active.entry(queue).or_insert_with(|| Line {
            waiting: VecDeque::new(),
            running: 0,
            start: self.clock,
        });
        // Time in which it had nothing waiting is not saved up.
        line.start = line.start.max(self.clock);
        line.waiting.push_back((work, now));
        self.waiting += 1;
        Ok(())
    }

    /// The next work, when it arrived, and the queue to name in [`Self::finish`].
    pub fn pop(&mut self) -> Option<(T, Time, u64)> {
        let lines = self.active.iter_mut().filter(|(_, line)| !line.waiting.is_empty());
        let (queue, line) = lines.min_by_key(|(queue, line)| (line.start, **queue <= self.last))?;
        let (work, arrived) = line.waiting.pop_front()?;
        (self.clock, self.last) = (self.clock.max(line.start), *queue);
        line.start += ESTIMATE;
        line.running += 1;
        self.waiting -= 1;
        Some((work, arrived, *queue))
    }

    pub fn finish(&mut self, queue: u64, took: Duration) {
        let Some(line) = self.active.get_mut(&queue) else { return };
        line.start = (line.start + took).saturating_sub(ESTIMATE);
        line.running -= 1;
        if line.running == 0 && line.waiting.is_empty() {
            self.active.remove(&queue);
        }
    }

    /// Takes out the waiting work that passes a test, which is also given its time of arrival.
    pub fn remove(&mut self, which: impl Fn(&T, Time) -> bool) -> Vec<T> {
        let mut removed = Vec::new();
        self.active.retain(|_, line| {
            while let Some(index) =
                line.waiting.iter().position(|(work, arrived)| which(work, *arrived))
            {
                removed.extend(line.waiting.remove(index).map(|(work, _)| work));
            }
            line.running > 0 || !line.waiting.is_empty()
        });
        self.waiting -= removed.len();
        removed
    }

    pub fn oldest(&self) -> Option<Time> {
        self.active
            .values()
            .filter_map(|line| line.waiting.front())
            .map(|(_, arrived)| *arrived)
            .min()
    }
}
