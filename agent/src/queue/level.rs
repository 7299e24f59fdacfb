//! Fair queuing within one priority level. Each queue gets the same share of running time.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use cgwarden_model::policy::flow::Queuing;

use super::dealer::deal;
use crate::clock::Time;

/// The running time that a piece of work is charged until its real duration is known.
const ESTIMATE: Duration = Duration::from_millis(3);

#[derive(Debug)]
pub struct FairQueues<T> {
    /// The queues that have waiting or running work, by index.
    active: BTreeMap<u64, FlowQueue<T>>,
    /// The virtual time of the last dispatch. A queue that becomes active starts at this time.
    virtual_time: Duration,
    /// The index of the queue that was served last. In a tie, the first queue after it is served
    /// next.
    last_served: u64,
    waiting: usize,
}

#[derive(Debug)]
struct FlowQueue<T> {
    waiting: VecDeque<(T, Time)>,
    running: usize,
    /// The virtual time at which the next work of this queue starts.
    start: Duration,
}

impl<T> Default for FairQueues<T> {
    fn default() -> Self {
        Self { active: BTreeMap::new(), virtual_time: Duration::ZERO, last_served: 0, waiting: 0 }
    }
}

impl<T> FairQueues<T> {
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// Adds work to the shortest queue of the flow's hand. Returns the work if that queue is full.
    pub fn push(&mut self, work: T, hash: u64, queuing: Queuing, now: Time) -> Result<(), T> {
        let hand = deal(hash, queuing.queues, queuing.hand_size).into_iter();
        let lengths = hand
            .map(|index| (self.active.get(&index).map_or(0, |queue| queue.waiting.len()), index));
        let shortest = lengths.min_by_key(|(length, _)| *length);
        let Some((_, index)) =
            shortest.filter(|(length, _)| *length < queuing.queue_length_limit as usize)
        else {
            return Err(work);
        };
        let queue = self.active.entry(index).or_insert_with(|| FlowQueue {
            waiting: VecDeque::new(),
            running: 0,
            start: self.virtual_time,
        });
        // A queue gets no credit for the time in which it had no waiting work.
        queue.start = queue.start.max(self.virtual_time);
        queue.waiting.push_back((work, now));
        self.waiting += 1;
        Ok(())
    }

    /// Returns the next work, its time of arrival, and the queue index to pass to [`Self::finish`].
    pub fn pop(&mut self) -> Option<(T, Time, u64)> {
        let queues = self.active.iter_mut().filter(|(_, queue)| !queue.waiting.is_empty());
        let (index, queue) =
            queues.min_by_key(|(index, queue)| (queue.start, **index <= self.last_served))?;
        let (work, arrived) = queue.waiting.pop_front()?;
        (self.virtual_time, self.last_served) = (self.virtual_time.max(queue.start), *index);
        queue.start += ESTIMATE;
        queue.running += 1;
        self.waiting -= 1;
        Some((work, arrived, *index))
    }

    pub fn finish(&mut self, index: u64, took: Duration) {
        let Some(queue) = self.active.get_mut(&index) else { return };
        queue.start = (queue.start + took).saturating_sub(ESTIMATE);
        queue.running -= 1;
        if queue.running == 0 && queue.waiting.is_empty() {
            self.active.remove(&index);
        }
    }

    /// Removes and returns the waiting work that matches `predicate`, which also gets the work's
    /// time of arrival.
    pub fn remove(&mut self, predicate: impl Fn(&T, Time) -> bool) -> Vec<T> {
        let mut removed = Vec::new();
        self.active.retain(|_, queue| {
            while let Some(index) =
                queue.waiting.iter().position(|(work, arrived)| predicate(work, *arrived))
            {
                removed.extend(queue.waiting.remove(index).map(|(work, _)| work));
            }
            queue.running > 0 || !queue.waiting.is_empty()
        });
        self.waiting -= removed.len();
        removed
    }

    pub fn oldest(&self) -> Option<Time> {
        self.active
            .values()
            .filter_map(|queue| queue.waiting.front())
            .map(|(_, arrived)| *arrived)
            .min()
    }
}
