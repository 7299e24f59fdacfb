//! What to look at, and when. No I/O; the clock is passed in.

mod timers;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    hash::Hash,
};

pub use self::timers::Timers;

/// Work by key, first come first served. Work for a waiting key is merged into what waits, and no
/// key is handed out twice at once.
#[derive(Debug)]
pub struct Queue<K, W> {
    /// The keys of `waiting` that are not in `running`.
    ready: VecDeque<K>,
    waiting: HashMap<K, W>,
    running: HashSet<K>,
}

impl<K, W> Default for Queue<K, W> {
    fn default() -> Self {
        Self { ready: VecDeque::new(), waiting: HashMap::new(), running: HashSet::new() }
    }
}

impl<K: Clone + Eq + Hash, W: Default> Queue<K, W> {
    /// Queues `key` if it is not waiting yet, and returns its work to add to.
    pub fn mark(&mut self, key: &K) -> &mut W {
        if !self.waiting.contains_key(key) && !self.running.contains(key) {
            self.ready.push_back(key.clone());
        }
        self.waiting.entry(key.clone()).or_default()
    }

    pub fn waiting(&self, key: &K) -> Option<&W> {
        self.waiting.get(key)
    }

    /// Call [`Self::done`] afterwards.
    pub fn take(&mut self) -> Option<(K, W)> {
        let (key, work) = self.waiting.remove_entry(&self.ready.pop_front()?)?;
        self.running.insert(key.clone());
        Some((key, work))
    }

    /// Takes a key that has no work, so that none starts. Call [`Self::done`] afterwards if true.
    pub fn hold(&mut self, key: &K) -> bool {
        !self.waiting.contains_key(key) && self.running.insert(key.clone())
    }

    pub fn done(&mut self, key: &K) {
        if self.running.remove(key) && self.waiting.contains_key(key) {
            self.ready.push_back(key.clone());
        }
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_merged_and_a_running_key_waits_its_turn() {
        let mut queue = Queue::<char, u32>::default();
        for key in ['a', 'b', 'a'] {
            *queue.mark(&key) += 1;
        }
        assert_eq!(queue.take(), Some(('a', 2)));
        *queue.mark(&'a') += 1;
        assert_eq!((queue.take(), queue.take()), (Some(('b', 1)), None));
        queue.done(&'a');
        assert_eq!(queue.take(), Some(('a', 1)));
    }
}
