//! Keeps what the pinned programs have recorded while no agent ran, until the engine can use it.

use std::collections::HashMap;

use cgwarden_common::CgroupId;

use super::event::Event;

#[derive(Default)]
pub(super) struct Handover {
    /// The cgroups that an earlier agent has watched and the engine has not asked for yet, each with
    /// the last write to each of its files.
    inherited: HashMap<CgroupId, Vec<Event>>,
    /// The pids of the victims that the earlier programs have reported. The old and the new programs
    /// are attached together for a moment, and then both report a kill.
    victims: Vec<u32>,
    /// The monotonic time in nanoseconds after which only the new programs' records are read.
    ended_at: u64,
}

impl Handover {
    pub fn inherit(&mut self, cgroup: CgroupId) {
        self.inherited.entry(cgroup).or_default();
    }

    /// Takes in an event of the earlier programs, and returns it if the engine can use it at once.
    pub fn take_in(&mut self, event: Event) -> Option<Event> {
        match &event {
            Event::Written { .. } => self.hold(event).and(None),
            Event::Killed { victim, .. } if self.victims.contains(&victim.pid) => None,
            Event::Killed { victim, .. } => {
                self.victims.push(victim.pid);
                Some(event)
            }
            Event::KillsEnded { .. } => Some(event),
            // The engine looks for every cgroup at its start, and a refusal is out of date by now.
            _ => None,
        }
    }

    pub fn end(&mut self, now: u64) {
        self.ended_at = now;
    }

    /// Takes in an event of the new programs, and returns it unless it has to wait or is a duplicate.
    pub fn filter(&mut self, event: Event) -> Option<Event> {
        match &event {
            Event::Written { .. } if !self.inherited.is_empty() => self.hold(event),
            Event::Removed(cgroup) => self.inherited.remove(cgroup).is_none().then_some(event),
            Event::Killed { incident, victim, .. }
                if *incident <= self.ended_at && self.victims.contains(&victim.pid) =>
            {
                None
            }
            _ => Some(event),
        }
    }

    /// Keeps a write to an inherited cgroup, and returns any other.
    fn hold(&mut self, mut event: Event) -> Option<Event> {
        let Event::Written { cgroup, file, text, .. } = &mut event else { return Some(event) };
        let Some(held) = self.inherited.get_mut(cgroup) else { return Some(event) };
        // Later writes may have been merged or dropped.
        *text = None;
        held.retain(|other| !matches!(other, Event::Written { file: name, .. } if name == file));
        held.push(event);
        None
    }

    /// Returns the writes to a cgroup that the engine watches from now on, or `None` if the kernel
    /// does not watch it yet.
    pub fn release(&mut self, cgroup: CgroupId) -> Option<Vec<Event>> {
        let held = self.inherited.remove(&cgroup);
        if self.inherited.is_empty() {
            self.inherited.shrink_to_fit();
        }
        held
    }
}

#[cfg(test)]
mod tests {
    use cgwarden_model::identity::Process;

    use super::*;
    use crate::clock::Time;

    const CGROUP: CgroupId = CgroupId { hierarchy: 0, inode: 1 };

    fn write(file: &str, second: u64, text: Option<&str>) -> Event {
        let (time, text) = (Some(Time::from_secs(second)), text.map(Into::into));
        Event::Written { cgroup: CGROUP, file: file.into(), time, writer: None, text }
    }

    fn kill(incident: u64, pid: u32) -> Event {
        let victim = Process { pid, comm: "hog".into(), rss: None, host_pid: None };
        Event::Killed { incident, victim, cgroup: Vec::new(), limited: None, is_numa: false }
    }

    #[test]
    fn the_last_write_to_each_file_waits_for_the_watch_and_loses_its_bytes() {
        let mut handover = Handover::default();
        handover.inherit(CGROUP);
        assert_eq!(handover.take_in(write("a", 1, Some("1"))), None);
        assert_eq!(handover.take_in(write("b", 2, Some("1"))), None);
        assert_eq!(handover.filter(write("a", 3, Some("1"))), None);
        assert_eq!(handover.release(CGROUP), Some(vec![write("b", 2, None), write("a", 3, None)]));
        assert_eq!(handover.filter(write("a", 4, Some("1"))), Some(write("a", 4, Some("1"))));
    }

    #[test]
    fn a_kill_that_both_sets_of_programs_have_seen_is_reported_once() {
        let mut handover = Handover::default();
        assert!(handover.take_in(kill(10, 7)).is_some());
        handover.end(20);
        assert_eq!(handover.filter(kill(11, 7)), None);
        assert!(handover.filter(kill(12, 8)).is_some());
        // The pid has been used again.
        assert!(handover.filter(kill(21, 7)).is_some());
    }
}
