//! Bounds how many workers are in a write that makes the kernel reclaim or move memory. Each of
//! those has a thread of its own.

use std::collections::{BTreeSet, VecDeque};

use cgwarden_model::identity::ManagedId;

use super::schedule::Schedule;

const MAX_RUNNING: usize = 4;

#[derive(Default)]
pub struct Reclaims {
    running: BTreeSet<ManagedId>,
    waiting: VecDeque<ManagedId>,
}

impl Reclaims {
    /// Returns whether the cgroup may make such writes now. If not, it is queued again in its turn.
    pub fn begin(&mut self, id: &ManagedId) -> bool {
        let has_room = self.running.len() < MAX_RUNNING;
        if has_room {
            self.running.insert(id.clone());
        } else if !self.waiting.contains(id) {
            self.waiting.push_back(id.clone());
        }
        has_room
    }

    /// Notes the end of any reconcile. The cgroup that was queued last may not have needed its
    /// turn, so each end offers the room that is left to the next.
    pub fn end(&mut self, id: &ManagedId, schedule: &mut Schedule) {
        self.running.remove(id);
        if self.running.len() < MAX_RUNNING
            && let Some(next) = self.waiting.pop_front()
        {
            schedule.enqueue(&next).all = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use cgwarden_model::identity::ContainerId;

    use super::*;

    #[test]
    fn the_cgroups_beyond_the_bound_are_queued_one_by_one() {
        let id =
            |number: usize| ManagedId::Container(ContainerId::new(&format!("c{number}")).unwrap());
        let (mut reclaims, mut schedule) = (Reclaims::default(), Schedule::example());
        let began: Vec<_> = (0..6).map(|number| reclaims.begin(&id(number))).collect();
        assert_eq!(began, [true, true, true, true, false, false]);
        let queued =
            |schedule: &Schedule| [4, 5].map(|number| schedule.queued(&id(number)).is_some());
        reclaims.end(&id(5), &mut schedule);
        assert_eq!(queued(&schedule), [false, false]);
        reclaims.end(&id(0), &mut schedule);
        assert_eq!(queued(&schedule), [true, false]);
        reclaims.end(&id(4), &mut schedule);
        assert_eq!(queued(&schedule), [true, true]);
    }
}
