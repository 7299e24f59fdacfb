//! The empty cgroups that the runtime has left behind, and when each is to be removed.

use std::collections::BTreeMap;

use cgwarden_model::identity::{ContainerId, Name};

use super::{schedule::Schedule, work::TimerKey};
use crate::{cgroup::ManagedDir, clock::Time};

#[derive(Default)]
pub struct Gc {
    /// Each directory with its container's name and its deadline.
    leftovers: BTreeMap<ManagedDir, (Name, Time)>,
}

impl Gc {
    pub fn add(&mut self, dir: ManagedDir, name: Name, deadline: Time, schedule: &mut Schedule) {
        self.leftovers.insert(dir, (name, deadline));
        schedule.set_timer_by(TimerKey::Leftovers, deadline);
    }

    /// Keeps the cgroup of a container that the runtime is starting again.
    pub fn cancel(&mut self, id: &ContainerId) {
        self.leftovers.retain(|_, (name, _)| name.id.as_ref() != Some(id));
    }

    /// Returns the directories whose deadline has come, and sets the timer for the others.
    pub fn take_due(&mut self, now: Time, schedule: &mut Schedule) -> Vec<(ManagedDir, Name)> {
        let due = self.leftovers.extract_if(.., |_, (_, deadline)| *deadline <= now);
        let due = due.map(|(dir, (name, _))| (dir, name)).collect();
        schedule.set_timer(
            TimerKey::Leftovers,
            self.leftovers.values().map(|(_, deadline)| *deadline).min(),
        );
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leftover_is_due_after_its_grace_unless_its_container_comes_back() {
        let (mut gc, mut schedule) = (Gc::default(), Schedule::example());
        let id = |id| ContainerId::new(id).unwrap();
        for (name, seconds) in [("a", 10), ("b", 10), ("c", 20)] {
            let owner = Name { id: Some(id(name)), ..Name::default() };
            gc.add(ManagedDir::example(name), owner, Time::from_secs(seconds), &mut schedule);
        }
        gc.cancel(&id("b"));
        for (seconds, name) in [(10, "a"), (20, "c")] {
            let now = Time::from_secs(seconds);
            assert_eq!(schedule.take_due_timer(now), Some(TimerKey::Leftovers));
            let due: Vec<_> =
                gc.take_due(now, &mut schedule).into_iter().map(|(dir, _)| dir).collect();
            assert_eq!(due, [ManagedDir::example(name)]);
        }
        assert_eq!(schedule.take_due_timer(Time::MAX), None);
    }
}
