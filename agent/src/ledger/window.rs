//! Windows: the times in which the runtime is expected to write to a cgroup.

use std::time::Duration;

use crate::clock::Time;

pub const START_WINDOW: Duration = Duration::from_mins(2);
const UPDATE_WINDOW: Duration = Duration::from_secs(30);
/// Kubelet tries a resize again at the pod's next sync, which is up to 90 s away.
const RETRY_WINDOW: Duration = Duration::from_mins(2);
/// How long kubelet needs for the rest of a resize, once one of its writes has passed.
const RETRY_TAIL: Duration = Duration::from_secs(10);
/// How long the runtime has to write an update's values before the agent writes them.
const UPDATE_GRACE: Duration = Duration::from_secs(2);

/// A time in which the runtime is expected to write. Putting a value back then is not drift.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub kind: WindowKind,
    pub opened: Time,
    /// The first reconcile that starts after this time is the last one in the window.
    pub until: Time,
    /// In a start window, whether the runtime has written all of its values.
    pub is_configured: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowKind {
    Start,
    Update,
    /// An update whose values the hook did not give.
    Blind,
}

/// Everything that can happen to a cgroup's window.
#[derive(Clone, Copy, Debug)]
pub enum WindowChange {
    /// Opens a window. An update while the container starts counts as part of the start.
    Open(WindowKind),
    /// Opens an update window that lasts until kubelet has tried a resize again.
    AwaitRetry,
    /// Ends such a window soon, because one of kubelet's writes has passed.
    RetryPassed,
    /// Opens the start window, and notes that the runtime has written all of its values.
    Configured,
    /// Restarts the time of a window of this kind, if one is open.
    Renew(WindowKind),
    /// Makes the next reconcile the last one in a window of this kind.
    Close(WindowKind),
    /// Removes the window, after its last reconcile or because the cgroup is missing.
    Remove,
}

impl WindowKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Update => "update",
            Self::Blind => "blind",
        }
    }
}

impl Window {
    /// Returns the time until which an update's old values are left in place.
    pub fn grace(self) -> Time {
        self.opened + UPDATE_GRACE
    }

    /// Whether the window lasts until kubelet has tried a resize again, and none of its writes has passed.
    pub fn awaits_retry(self) -> bool {
        self.kind == WindowKind::Update && self.until > self.opened + UPDATE_WINDOW
    }

    pub(super) fn is_open(self, kind: WindowKind, now: Time) -> bool {
        self.kind == kind && self.until > now
    }

    /// Returns the window that a cgroup has after `change`.
    pub(super) fn after(old: Option<Self>, change: WindowChange, now: Time) -> Option<Self> {
        let start = old.filter(|window| window.is_open(WindowKind::Start, now));
        let open = |kind| {
            let (kind, length) = match kind {
                WindowKind::Update | WindowKind::Blind if start.is_none() => (kind, UPDATE_WINDOW),
                _ => (WindowKind::Start, START_WINDOW),
            };
            let is_configured = start.is_some_and(|start| start.is_configured);
            Self { kind, opened: now, until: now + length, is_configured }
        };
        match (change, old) {
            (WindowChange::AwaitRetry, _) => {
                Some(Self { until: now + RETRY_WINDOW, ..open(WindowKind::Update) })
            }
            (WindowChange::RetryPassed, Some(old)) if old.awaits_retry() => {
                Some(Self { opened: now, until: now + RETRY_TAIL, ..old })
            }
            (WindowChange::Open(kind), _) => {
                let new = open(kind);
                let same = old.filter(|old| old.kind == new.kind);
                Some(Self { until: same.map_or(new.until, |old| old.until.max(new.until)), ..new })
            }
            (WindowChange::Configured, _) => {
                Some(Self { is_configured: true, ..open(WindowKind::Start) })
            }
            (WindowChange::Renew(kind), Some(old)) if old.is_open(kind, now) => Some(open(kind)),
            (WindowChange::Close(kind), Some(old)) if old.kind == kind => {
                Some(Self { until: old.until.min(now), ..old })
            }
            (WindowChange::Renew(_) | WindowChange::Close(_) | WindowChange::RetryPassed, _) => old,
            (WindowChange::Remove, _) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{WindowChange::*, WindowKind::*, *};

    fn after(changes: &[(u64, WindowChange)]) -> Option<(WindowKind, u64, bool)> {
        let apply = |old, (at, change): &(_, _)| Window::after(old, *change, Time::from_secs(*at));
        let window = changes.iter().fold(None, apply)?;
        Some((window.kind, window.until.as_secs(), window.is_configured))
    }

    #[test]
    fn an_update_during_the_start_is_part_of_the_start() {
        assert_eq!(after(&[(0, Configured), (5, Open(Update))]), Some((Start, 125, true)));
        assert_eq!(after(&[(0, Configured), (120, Open(Update))]), Some((Update, 150, false)));
    }

    #[test]
    fn only_a_window_of_the_named_kind_is_renewed_or_closed() {
        assert_eq!(after(&[(0, Renew(Start))]), None);
        assert_eq!(after(&[(0, Open(Blind)), (5, Close(Update))]), Some((Blind, 30, false)));
        let closed = [(0, Open(Start)), (5, Close(Start)), (6, Renew(Start))];
        assert_eq!(after(&closed), Some((Start, 5, false)));
    }
}
