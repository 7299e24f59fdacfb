//! Compares the OOM kills that the observer reported with the kernel's counter, so that no kill is
//! missed or counted twice.

use std::time::Duration;

use crate::clock::Time;

/// How long the observer has to report a kill that the kernel's counter shows.
const GRACE: Duration = Duration::from_secs(1);

/// The OOM kills of one container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OomCount {
    pub reported: u64,
    /// How many kills the kernel may have counted twice. A group kill signals its first victim twice.
    pub doubles: u64,
    /// A reading of the counter that exceeded `reported`, and the time at which the excess counts as
    /// missed. This is not stored.
    pub surplus: Option<(u64, Time)>,
}

impl OomCount {
    /// Counts one run of the OOM killer that the observer reported.
    pub fn observed(&mut self, victims: usize) {
        self.reported += victims as u64;
        self.doubles += 1;
    }

    /// Takes a reading of the counter, and returns how many kills are now known to be missed.
    pub fn read(&mut self, counter: u64, now: Time) -> u64 {
        let mut missed = 0;
        if let Some((then, _)) = self.surplus.take_if(|(_, due)| *due <= now) {
            let surplus = then.saturating_sub(self.reported);
            missed = surplus.saturating_sub(self.doubles);
            self.reported += surplus;
            self.doubles -= surplus - missed;
        }
        if counter <= self.reported {
            (self.doubles, self.surplus) = (0, None);
        } else if self.surplus.is_none() {
            self.surplus = Some((counter, now + GRACE));
        }
        missed
    }

    /// Returns when the counter should be read again.
    pub fn next_deadline(&self) -> Option<Time> {
        self.surplus.map(|(_, due)| due)
    }

    /// Returns how many kills the counter showed that the observer has not reported.
    pub fn unexplained(&self) -> u64 {
        self.surplus.map_or(0, |(counter, _)| counter.saturating_sub(self.reported + self.doubles))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_is_counted_once_whichever_news_comes_first() {
        let at = Duration::from_secs;
        let mut count = OomCount::default();
        assert_eq!(count.read(1, at(0)), 0);
        count.observed(1);
        assert_eq!(count.read(1, at(5)), 0);
        // A group kill of two, whose first victim the kernel counts twice.
        count.observed(2);
        assert_eq!(count.read(4, at(10)) + count.read(4, at(15)), 0);
        assert_eq!(count.next_deadline(), None);
        // Two that the observer missed.
        assert_eq!((count.read(6, at(20)), count.unexplained()), (0, 2));
        assert_eq!(count.read(6, at(21)), 2);
        assert_eq!(count.read(6, at(30)), 0);
    }
}
