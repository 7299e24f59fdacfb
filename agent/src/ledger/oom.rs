//! Compares the OOM kills that the observer reported with the kernel's counter, so that no kill is
//! missed or counted twice.
//!
//! A group kill signals its first victim twice, and the counter has both unless the victim has
//! exited in between. Every other kill counts exactly once.

use std::time::Duration;

use crate::clock::Time;

/// How long the observer has to report a kill that the kernel's counter shows.
const GRACE: Duration = Duration::from_secs(1);

/// A reading of the kernel's counters for one container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OomCounter {
    pub kills: u64,
    pub groups: GroupKills,
}

/// How many runs of the OOM killer have killed a whole cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupKills {
    Counted(u64),
    /// `memory.oom.group` is on, and the container has no counter for it.
    Uncounted,
}

/// The OOM kills of one container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OomCount {
    /// The part of the kernel's counter that has been accounted for.
    pub reported: u64,
    /// The runs of the OOM killer that the observer has reported since the counter last agreed.
    pub runs: u64,
    /// The group kills that have been accounted for.
    pub groups: u64,
    /// The reported kills whose event has not been handed to the store. The stored count leaves
    /// them out, so after a crash they are found in the kernel's counter.
    pub unstored: u64,
    /// A reading that exceeded `reported`, and the time at which the excess counts as missed. This
    /// is not stored.
    pub surplus: Option<(OomCounter, Time)>,
}

impl OomCount {
    /// Counts one run of the OOM killer that the observer reported.
    pub fn observed(&mut self, victims: u64) {
        self.reported += victims;
        self.unstored += victims;
        self.runs += 1;
    }

    pub fn note_event_stored(&mut self, victims: u64) {
        self.unstored = self.unstored.saturating_sub(victims);
    }

    /// Takes a reading of the counter, and returns how many kills are now known to be missed.
    /// `reported_before` is what `reported` was before the counter was read.
    pub fn read(&mut self, counter: OomCounter, reported_before: u64, now: Time) -> u64 {
        let missed = self.settle(now);
        // On cgroup v1 the kills in a child cgroup leave the sum when the child is removed.
        self.reported = self.reported.saturating_sub(reported_before.saturating_sub(counter.kills));
        if counter.kills > self.reported {
            self.surplus.get_or_insert((counter, now + GRACE));
        } else if counter.kills == self.reported {
            (self.runs, self.surplus) = (0, None);
            if let GroupKills::Counted(groups) = counter.groups {
                self.groups = groups;
            }
        }
        missed
    }

    /// Accounts for a surplus whose time has come, and returns how many of its kills were missed.
    pub fn settle(&mut self, now: Time) -> u64 {
        let Some((counter, _)) = self.surplus.take_if(|(_, due)| *due <= now) else { return 0 };
        let surplus = counter.kills.saturating_sub(self.reported);
        if surplus == 0 {
            return 0;
        }
        let missed = match counter.groups {
            GroupKills::Uncounted => surplus.saturating_sub(self.runs),
            GroupKills::Counted(groups) => {
                let new_groups = groups.saturating_sub(std::mem::replace(&mut self.groups, groups));
                // Each group kill that the observer missed had a victim.
                let missed_groups = new_groups.saturating_sub(self.runs).min(surplus);
                surplus.saturating_sub(new_groups).max(missed_groups)
            }
        };
        self.reported += surplus;
        self.unstored += missed;
        self.runs = self.runs.saturating_sub(surplus - missed);
        missed
    }

    /// Gives the observer more time, because it is in the middle of reporting a kill.
    pub fn postpone(&mut self, now: Time) {
        if let Some((_, due)) = &mut self.surplus {
            *due = now + GRACE;
        }
    }

    /// Returns when the counter should be read again.
    pub fn next_deadline(&self) -> Option<Time> {
        self.surplus.map(|(_, due)| due)
    }
}

#[cfg(test)]
mod tests {
    use super::{GroupKills::*, *};

    /// Reads the counter, and again after the grace. Returns how many kills were missed.
    fn missed(count: &mut OomCount, kills: u64, groups: GroupKills) -> u64 {
        let mut read = |now| count.read(OomCounter { kills, groups }, count.reported, now);
        let missed = read(Time::ZERO) + read(GRACE);
        assert_eq!(count.next_deadline(), None);
        missed
    }

    #[test]
    fn a_kill_is_counted_once_whichever_news_comes_first() {
        for groups in [Uncounted, Counted(1)] {
            let mut count = OomCount::default();
            assert_eq!(count.read(OomCounter { kills: 1, groups: Counted(0) }, 0, Time::ZERO), 0);
            count.observed(1);
            assert_eq!(missed(&mut count, 1, Counted(0)), 0);
            // A group kill of two, whose first victim the kernel counts twice.
            count.observed(2);
            assert_eq!(missed(&mut count, 4, groups), 0);
            assert_eq!(missed(&mut count, 6, groups), 2);
            assert_eq!(missed(&mut count, 6, groups), 0);
        }
    }

    #[test]
    fn the_kills_that_were_observed_do_not_hide_those_that_were_missed() {
        let mut count = OomCount::default();
        (0..20).for_each(|_| count.observed(1));
        assert_eq!(missed(&mut count, 40, Counted(0)), 20);
        assert_eq!(count.unstored, 40);
    }

    #[test]
    fn a_missed_group_kill_of_one_process_counts_once_whether_or_not_the_kernel_doubled_it() {
        for kills in 3..=6 {
            assert_eq!(missed(&mut OomCount::default(), kills, Counted(3)), 3);
        }
    }

    #[test]
    fn a_counter_that_has_fallen_still_shows_the_next_missed_kill() {
        let mut count = OomCount::default();
        count.observed(3);
        assert_eq!(missed(&mut count, 0, Counted(0)), 0);
        assert_eq!(missed(&mut count, 1, Counted(0)), 1);
    }

    #[test]
    fn a_surplus_is_settled_without_another_reading() {
        let mut count = OomCount::default();
        count.read(OomCounter { kills: 2, groups: Counted(0) }, 0, Time::ZERO);
        assert_eq!((count.settle(GRACE), count.next_deadline()), (2, None));
    }
}
