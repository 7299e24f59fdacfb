//! The empty cgroups that the runtime has left behind, and when each is to be removed.

use std::collections::{BTreeMap, BTreeSet};

use cgwarden_model::identity::{ContainerId, Name, PodPath};

use crate::clock::Time;

/// The cgroup of a container that has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leftover {
    pub id: ContainerId,
    pub pod_path: PodPath,
    pub name: Name,
    /// The runtime has until this time to remove the cgroup itself.
    pub deadline: Time,
}

#[derive(Debug, Default)]
pub struct Leftovers {
    all: BTreeMap<ContainerId, Leftover>,
    unsaved: BTreeSet<ContainerId>,
}

/// Collects leftovers that are stored already.
impl FromIterator<Leftover> for Leftovers {
    fn from_iter<I: IntoIterator<Item = Leftover>>(stored: I) -> Self {
        let all = stored.into_iter().map(|leftover| (leftover.id.clone(), leftover)).collect();
        Self { all, unsaved: BTreeSet::new() }
    }
}

impl Leftovers {
    pub fn add(&mut self, leftover: Leftover) {
        self.unsaved.insert(leftover.id.clone());
        self.all.insert(leftover.id.clone(), leftover);
    }

    /// Forgets a cgroup that has been dealt with, or whose container the runtime is starting again.
    pub fn remove(&mut self, id: &ContainerId) {
        if self.all.remove(id).is_some() {
            self.unsaved.insert(id.clone());
        }
    }

    pub fn due(&self, now: Time) -> Vec<Leftover> {
        self.all.values().filter(|leftover| leftover.deadline <= now).cloned().collect()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.all.values().map(|leftover| leftover.deadline).min()
    }

    pub(super) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn mark_all_unsaved(&mut self) {
        self.unsaved.extend(self.all.keys().cloned());
    }

    /// Returns what has changed since the last call. `None` stands for one that was removed.
    pub fn take_unsaved(&mut self) -> impl Iterator<Item = (ContainerId, Option<&Leftover>)> {
        let (ids, all) = (std::mem::take(&mut self.unsaved), &self.all);
        ids.into_iter().map(|id| (id.clone(), all.get(&id)))
    }
}

#[cfg(test)]
mod tests {
    use cgwarden_model::identity::PodUid;

    use super::*;

    #[test]
    fn a_leftover_is_due_after_its_grace_unless_its_container_comes_back() {
        let id = |id| ContainerId::new(id).unwrap();
        let leftover = |name, seconds| Leftover {
            id: id(name),
            pod_path: PodPath::new("/kubepods/podabc", &PodUid::new("abc").unwrap()).unwrap(),
            name: Name::default(),
            deadline: Time::from_secs(seconds),
        };
        let mut leftovers = Leftovers::default();
        for (name, seconds) in [("a", 10), ("b", 10), ("c", 20)] {
            leftovers.add(leftover(name, seconds));
        }
        leftovers.remove(&id("b"));
        for (name, seconds) in [("a", 10), ("c", 20)] {
            assert_eq!(leftovers.next_deadline(), Some(Time::from_secs(seconds)));
            assert_eq!(leftovers.due(Time::from_secs(seconds - 1)), []);
            assert_eq!(leftovers.due(Time::from_secs(seconds)), [leftover(name, seconds)]);
            leftovers.remove(&id(name));
        }
        assert_eq!(leftovers.next_deadline(), None);
    }
}
