//! Decides when to ask the observer whether it has lost events.

use std::time::Duration;

use super::{schedule::Schedule, work::TimerKey};
use crate::clock::Time;

const FIRST_CHECK: Duration = Duration::from_millis(100);
const SECOND_CHECK: Duration = Duration::from_secs(1);

/// Events are only lost next to other events. So their count is read shortly after some have
/// arrived, and never while the node is idle.
#[derive(Default)]
pub struct LostEvents {
    /// The observer's count, as it was last read.
    total: u64,
    has_new_events: bool,
}

impl LostEvents {
    pub fn note_event(&mut self) {
        self.has_new_events = true;
    }

    /// Sets the timer for the next count, if events have arrived since the last one.
    pub fn schedule_check(&self, schedule: &mut Schedule, now: Time) {
        if self.has_new_events {
            schedule.set_timer_by(TimerKey::CountLostEvents, now + FIRST_CHECK);
        }
    }

    /// Takes in the observer's count, and returns how many events have been lost since the last one.
    pub fn take_total(&mut self, total: u64, schedule: &mut Schedule, now: Time) -> u64 {
        // A preempted kernel program can still make the kernel skip events after its own has been
        // read, so the count is read once more.
        if std::mem::take(&mut self.has_new_events) {
            schedule.set_timer(TimerKey::CountLostEvents, Some(now + SECOND_CHECK));
        }
        let lost = total.saturating_sub(self.total);
        self.total += lost;
        lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_is_read_twice_after_events_and_then_no_more() {
        let (mut lost, mut schedule) = (LostEvents::default(), Schedule::example());
        lost.note_event();
        lost.schedule_check(&mut schedule, Time::ZERO);
        for (now, total, new) in [(FIRST_CHECK, 2, 2), (FIRST_CHECK + SECOND_CHECK, 5, 3)] {
            assert_eq!(schedule.take_due_timer(now), Some(TimerKey::CountLostEvents));
            assert_eq!(lost.take_total(total, &mut schedule, now), new);
            lost.schedule_check(&mut schedule, now);
        }
        assert_eq!(schedule.take_due_timer(Time::MAX), None);
    }
}
