//! Timers with at most one deadline for each key.

use std::collections::{BTreeMap, BTreeSet};

use crate::clock::Time;

#[derive(Debug)]
pub struct Timers<K> {
    by_time: BTreeSet<(Time, K)>,
    by_key: BTreeMap<K, Time>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_time: BTreeSet::new(), by_key: BTreeMap::new() }
    }
}

impl<K: Clone + Ord> Timers<K> {
    /// Replaces the key's deadline. `None` cancels it.
    pub fn set(&mut self, key: K, time: Option<Time>) {
        if let Some(old) = self.by_key.remove(&key) {
            self.by_time.remove(&(old, key.clone()));
        }
        if let Some(time) = time {
            self.by_key.insert(key.clone(), time);
            self.by_time.insert((time, key));
        }
    }

    /// Sets the key's deadline, unless it already has an earlier one.
    pub fn set_by(&mut self, key: K, time: Time) {
        if self.by_key.get(&key).is_none_or(|old| time < *old) {
            self.set(key, Some(time));
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub fn take_due(&mut self, now: Time) -> Option<K> {
        let (_, key) = self.by_time.first().filter(|(time, _)| *time <= now)?.clone();
        self.set(key.clone(), None);
        Some(key)
    }
}
