//! Folds repeated drift into one event with a count, so that a fight fills neither the log nor the history.

use std::{collections::BTreeMap, time::Duration};

use cgwarden_model::{
    event::{Detail, Event},
    identity::{ContainerId, PodUid},
};

use crate::clock::Time;

/// Drift is a repeat for this long after the last one, and a folded event covers this long at most.
const SPAN: Duration = Duration::from_mins(1);
/// A folded event is complete once its drift has not been repeated for this long.
const QUIET: Duration = Duration::from_secs(5);
/// This many events of one series stay separate, and this many repeats on the node in each [`SPAN`].
const SEPARATE_IN_SERIES: u32 = 20;
const SEPARATE_ON_NODE: u32 = 100;
/// Drift that would start a series beyond this many is not folded.
const MAX_SERIES: usize = 16_384;

/// The cgroup, the file, the agent's action and the writer's name.
type SeriesKey = (Option<PodUid>, Option<ContainerId>, String, &'static str, Option<String>);

#[derive(Default)]
pub struct RepeatedDrift {
    series: BTreeMap<SeriesKey, Series>,
    /// When the node's present span ends, and how many repeats have stayed separate in it.
    span: (Time, u32),
    next_deadline: Option<Time>,
}

struct Series {
    last: Time,
    separate: u32,
    /// The newest repeat with the count so far, and the time of the first.
    folded: Option<(Box<Event>, Time)>,
}

impl Series {
    fn deadline(&self) -> Option<Time> {
        self.folded.as_ref().map(|(_, first)| (self.last + QUIET).min(*first + SPAN))
    }
}

impl RepeatedDrift {
    /// Returns the events that are not folded.
    pub fn fold(&mut self, events: Vec<Event>, now: Time) -> Vec<Event> {
        if self.span.0 <= now {
            self.span = (now + SPAN, 0);
            self.series.retain(|_, series| series.folded.is_some() || series.last + SPAN > now);
        }
        events.into_iter().filter_map(|event| self.fold_one(event, now)).collect()
    }

    fn fold_one(&mut self, mut event: Event, now: Time) -> Option<Event> {
        let Detail::Drift { file, action, writer, count, .. } = &mut event.detail else {
            return Some(event);
        };
        let writer = writer.as_ref().map(|writer| writer.comm.clone());
        let key = (event.name.uid.clone(), event.name.id.clone(), file.clone(), *action, writer);
        let is_running = |series: &&mut Series| series.folded.is_some() || series.last + SPAN > now;
        let Some(series) = self.series.get_mut(&key).filter(is_running) else {
            if self.series.len() < MAX_SERIES {
                self.series.insert(key, Series { last: now, separate: 1, folded: None });
            }
            return Some(event);
        };
        series.last = now;
        if series.separate < SEPARATE_IN_SERIES && self.span.1 < SEPARATE_ON_NODE {
            (series.separate, self.span.1) = (series.separate + 1, self.span.1 + 1);
            return Some(event);
        }
        series.separate = SEPARATE_IN_SERIES;
        let mut first = now;
        if let Some((earlier, since)) = series.folded.take()
            && let Detail::Drift { count: so_far, .. } = earlier.detail
        {
            (*count, first) = (*count + so_far, since);
        }
        series.folded = Some((Box::new(event), first));
        self.next_deadline = [self.next_deadline, series.deadline()].into_iter().flatten().min();
        None
    }

    /// Returns the folded events that are complete by this time, the oldest first.
    pub fn take_due(&mut self, now: Time) -> Vec<Event> {
        if self.next_deadline.is_none_or(|deadline| deadline > now) {
            return Vec::new();
        }
        let is_due = |series: &&mut Series| series.deadline().is_some_and(|end| end <= now);
        let due = self.series.values_mut().filter(is_due);
        let mut due: Vec<_> = due.filter_map(|series| Some(*series.folded.take()?.0)).collect();
        due.sort_by_key(|event| event.time);
        // Each search looks at every series, so the next one is a second away at least.
        let next = self.series.values().filter_map(Series::deadline).min();
        self.next_deadline = next.map(|next| next.max(now.saturating_add(Duration::from_secs(1))));
        due
    }

    /// Returns when [`Self::take_due`] may have an event.
    pub fn next_deadline(&self) -> Option<Time> {
        self.next_deadline
    }
}

#[cfg(test)]
mod tests {
    use cgwarden_model::identity::Name;

    use super::*;

    fn drift(container: usize) -> Event {
        let (file, wanted, found) = ("pids.max".into(), "1".into(), "2".into());
        let (reason, writer, repair_time) = (None, None, None);
        Event::new(
            Name { id: ContainerId::new(&format!("c{container}")).ok(), ..Name::default() },
            Detail::Drift {
                file,
                wanted,
                found,
                action: "repaired",
                reason,
                writer,
                count: 1,
                repair_time,
            },
        )
    }

    /// Overwrites one setting of each container every second, and returns the count of each event.
    fn counts(containers: usize, seconds: u64) -> Vec<u64> {
        let (mut repeats, mut events) = (RepeatedDrift::default(), Vec::new());
        for second in 1..=seconds + QUIET.as_secs() + 1 {
            let now = Time::from_secs(second);
            if second <= seconds {
                events.extend(repeats.fold((0..containers).map(drift).collect(), now));
            }
            events.extend(repeats.take_due(now));
        }
        assert_eq!(repeats.next_deadline(), None);
        let count = |event: Event| match event.detail {
            Detail::Drift { count, .. } => count,
            other => panic!("{other:?}"),
        };
        events.into_iter().map(count).collect()
    }

    #[test]
    fn a_short_fight_has_an_event_for_each_write() {
        assert_eq!(counts(1, 20), [1; 20]);
        assert_eq!(counts(1, 50)[19..], [1, 30]);
    }

    #[test]
    fn a_flood_has_about_one_event_a_minute_for_each_setting_and_loses_no_count() {
        let counts = counts(200, 600);
        assert_eq!(counts.iter().sum::<u64>(), 200 * 600);
        assert!(counts.len() <= 200 * 12, "{}", counts.len());
    }
}
