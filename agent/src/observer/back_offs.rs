//! Follows the series of writes that the kernel programs are merging, and looks at each once a second.

use std::{collections::HashMap, time::Duration};

use cgwarden_common::{BACK_OFF_HOLD, Series, SeriesId, Write};

use super::{event::Event, records};
use crate::clock::Time;

/// This is also the least time between two repairs of a contested setting.
const INTERVAL: Duration = Duration::from_secs(1);
/// A series whose last write is younger than this is still going on, and would undo a repair at once.
const ONGOING: Duration = Duration::from_millis(250);
/// One look reports at most this many ongoing series, which bounds the cost of a flood of many files.
const MAX_ONGOING_PER_LOOK: usize = 64;

#[derive(Default)]
pub(super) struct BackOffs {
    series: HashMap<SeriesId, BackOff>,
    next_look: Option<Time>,
}

struct BackOff {
    /// The event of the record that has begun the back-off.
    first: Event,
    /// That record's writer, as [`Series::last_writer`] has it.
    writer: u32,
    /// The part of [`Series::merged`] that has been reported.
    reported: u64,
    reported_at: Time,
}

impl BackOffs {
    /// Takes in a record that begins a back-off.
    pub fn begin(&mut self, record: &Write) {
        let reported = self.series.get(&record.series).map_or(record.merged, |last| last.reported);
        let (first, writer) = (records::write_event(record), record.writer.host_pid);
        let reported_at = Duration::from_nanos(record.time);
        self.series.insert(record.series, BackOff { first, writer, reported, reported_at });
        self.next_look.get_or_insert(reported_at + INTERVAL);
    }

    /// Returns when [`Self::collect`] is due.
    pub fn next_look(&self) -> Option<Time> {
        self.next_look
    }

    /// Appends an event for each series that has had further writes, and forgets those that are over.
    /// If many are still going on, they take turns.
    pub fn collect(
        &mut self,
        look_up: impl Fn(SeriesId) -> Option<Series>,
        now: Time,
        events: &mut Vec<Event>,
    ) {
        let mut ongoing = Vec::new();
        self.series.retain(|id, back_off| {
            let Some(series) = look_up(*id) else {
                // The kernel has needed the entry for another series, so anything may have happened.
                events.push(back_off.merged(None, false, 1));
                return false;
            };
            let last_time = Duration::from_nanos(series.last_time);
            if series.merged != back_off.reported {
                if now < last_time + ONGOING {
                    ongoing.push((back_off.reported_at, *id, series));
                } else {
                    events.push(back_off.report(&series, now));
                }
            }
            // Once the hold is over, a write sends a record again. The rest is a margin.
            now < last_time + 2 * Duration::from_nanos(BACK_OFF_HOLD)
        });
        ongoing.sort_unstable_by_key(|(reported_at, ..)| *reported_at);
        for (_, id, series) in ongoing.iter().take(MAX_ONGOING_PER_LOOK) {
            events.extend(self.series.get_mut(id).map(|back_off| back_off.report(series, now)));
        }
        self.next_look = (!self.series.is_empty()).then_some(now + INTERVAL);
    }
}

impl BackOff {
    /// Returns the event for the writes since the last one.
    fn report(&mut self, series: &Series, now: Time) -> Event {
        let count = series.merged.saturating_sub(self.reported).max(1);
        (self.reported, self.reported_at) = (series.merged, now);
        let last_time = Duration::from_nanos(series.last_time);
        self.merged(Some(last_time), series.last_writer == self.writer, count)
    }

    /// Returns the event for `count` merged writes. Their bytes are not known, and their writer
    /// only if it is the same as at first.
    fn merged(&self, last_time: Option<Time>, is_same_writer: bool, count: u64) -> Event {
        let mut event = self.first.clone();
        match &mut event {
            Event::Written { time, writer, text, .. } => {
                (*time, *text) = (last_time, None);
                writer.take_if(|_| !is_same_writer);
            }
            Event::WriteDenied { writer, count: denied, .. } => {
                *denied = count;
                writer.take_if(|_| !is_same_writer);
            }
            _ => {}
        }
        event
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use cgwarden_common::kind;

    use super::*;

    fn begun(kind: u32) -> BackOffs {
        let (mut back_offs, mut record) = (BackOffs::default(), Write::zeroed());
        (record.kind, record.merged, record.writer.host_pid, record.text[0]) = (kind, 5, 7, b'1');
        back_offs.begin(&record);
        back_offs
    }

    /// Looks at `now`, and finds a series whose last write was at `last`. Both are seconds.
    fn look(back_offs: &mut BackOffs, now: u64, [last, merged]: [u64; 2], by: u32) -> Vec<Event> {
        let series =
            Series { last_time: last * 1_000_000_000, merged, last_writer: by, ..Series::zeroed() };
        let mut events = Vec::new();
        back_offs.collect(|_| Some(series), Time::from_secs(now), &mut events);
        events
    }

    #[test]
    fn merged_writes_have_no_bytes_and_never_another_process_s_name() {
        let mut back_offs = begun(kind::WRITE);
        assert_eq!(back_offs.next_look(), Some(INTERVAL));
        let events = look(&mut back_offs, 1, [1, 90], 7);
        assert!(matches!(events[..], [Event::Written { text: None, writer: Some(_), .. }]));
        let events = look(&mut back_offs, 2, [2, 95], 8);
        assert!(matches!(events[..], [Event::Written { text: None, writer: None, .. }]));
    }

    #[test]
    fn a_series_is_followed_until_the_kernel_sends_records_again() {
        let mut back_offs = begun(kind::DENIED_WRITE);
        let events = look(&mut back_offs, 1, [1, 90], 7);
        assert!(matches!(events[..], [Event::WriteDenied { count: 85, .. }]));
        for (now, next_look) in [(2, Some(3)), (3, None)] {
            assert_eq!(look(&mut back_offs, now, [1, 90], 7), []);
            assert_eq!(back_offs.next_look(), next_look.map(Time::from_secs));
        }
    }

    #[test]
    fn many_ongoing_series_take_turns_and_all_are_reported_once_they_end() {
        const FILES: usize = 3 * MAX_ONGOING_PER_LOOK;
        let (mut back_offs, mut record) = (BackOffs::default(), Write::zeroed());
        for inode in (0..).take(FILES) {
            (record.kind, record.series.inode, record.cgroup.inode) = (kind::WRITE, inode, inode);
            back_offs.begin(&record);
        }
        let mut written = std::collections::HashSet::new();
        for second in 1..=3 {
            let events = look(&mut back_offs, second, [second, 10 * second], 0);
            assert_eq!(events.len(), MAX_ONGOING_PER_LOOK);
            written.extend(events.into_iter().filter_map(|event| match event {
                Event::Written { cgroup, .. } => Some(cgroup),
                _ => None,
            }));
        }
        assert_eq!(written.len(), FILES);
        assert_eq!(look(&mut back_offs, 4, [3, 31], 0).len(), FILES);
    }

    #[test]
    fn a_series_that_the_kernel_has_forgotten_is_reported_once_more() {
        let (mut back_offs, mut events) = (begun(kind::WRITE), Vec::new());
        back_offs.collect(|_| None, INTERVAL, &mut events);
        assert!(matches!(events[..], [Event::Written { writer: None, .. }]));
        assert_eq!(back_offs.next_look(), None);
    }
}
