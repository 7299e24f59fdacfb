//! How far the enforcement of one cgroup has come.

use std::{sync::Arc, time::Duration};

use cgwarden_model::{
    identity::Writer,
    setting::{BySetting, File, Key, Settings, State, Status, Value},
};
use serde::{Deserialize, Serialize};

use super::{Approvals, Time, Want, Wanted};

pub const START_WINDOW: Duration = Duration::from_mins(2);
const UPDATE_WINDOW: Duration = Duration::from_secs(30);
/// How long the runtime has to write an update's values before we do.
const UPDATE_GRACE: Duration = Duration::from_secs(2);

/// The enforcement state of a pod's or container's cgroup. Keys name this node's real files.
#[derive(Debug, Default, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct Unit {
    pub window: Option<Window>,
    /// The wanted values that were last seen in force. Only a departure from these is drift.
    pub settled: Settings,
    /// The new values that we set out to write. After a crash they are no resize, and no drift.
    #[serde(default, skip_serializing_if = "Settings::is_empty")]
    pub intended: Settings,
    /// What to go back to when a claim above the runtime's ends.
    pub baselines: Settings,
    /// What the huge page files held before our first write. The runtime does not write its own.
    #[serde(default, skip_serializing_if = "Settings::is_empty")]
    pub untouched: Settings,
    /// The other values that we saw and let stand. After a restart they are no resize, and no new drift.
    #[serde(default, skip_serializing_if = "Settings::is_empty")]
    pub standing: Settings,
    #[serde(default, skip_serializing_if = "Approvals::is_empty")]
    pub approvals: Approvals,
    #[serde(skip)]
    pub is_paused: bool,
    /// How often it has drifted since the agent started.
    #[serde(skip)]
    pub drifts: u64,
    /// Whether it ran before we knew of it, so that what it holds may be an earlier agent's doing.
    #[serde(default)]
    pub is_late: bool,
    /// Whether systemd may still have other values than the files.
    #[serde(default)]
    pub is_untold: bool,
    /// When the question was put that the runtime last answered.
    #[serde(skip)]
    pub answered: Time,
    #[serde(skip)]
    pub wanted: Wanted,
    #[serde(skip)]
    pub tracks: BySetting<Track>,
    /// Moves on with every change that makes an earlier reading unfit to judge by.
    #[serde(skip)]
    pub generation: u64,
    /// Whether this has not been verified since the agent started.
    #[serde(skip)]
    pub after_downtime: bool,
}

/// A time in which the runtime is expected to write. Putting values back then is not drift.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub kind: WindowKind,
    pub opened: Time,
    /// The first verification that starts after this time is the window's last.
    pub until: Time,
    /// In a start: whether the runtime has written all its values.
    #[serde(default)]
    pub is_made: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WindowKind {
    Start,
    Update,
    /// An update whose values we were not told.
    Blind,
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
    /// Until when an update's old values stand.
    pub fn grace(self) -> Time {
        self.opened + UPDATE_GRACE
    }
}

/// What is remembered of one setting between verifications.
#[derive(Debug, Default)]
pub struct Track {
    pub status: Status,
    /// The last state that an event told of.
    pub announced: Option<State>,
    /// The last value seen in the kernel.
    pub found: Option<Value>,
    /// When to look again, even if nothing happens.
    pub wake: Option<Time>,
    pub retry: Option<Box<Retry>>,
    /// When it was last put back, the newest last.
    pub repairs: Vec<Time>,
    pub contested: bool,
    /// Why it has no effect although it is written.
    pub capped: Option<String>,
    /// The last foreign write that has not been answered.
    pub sighting: Option<Box<Sighting>>,
    pub question: Option<Box<Question>>,
    /// Why its wanted value last changed, until that is in the history.
    pub cause: Option<Arc<str>>,
}

/// A value that may be a resize which no hook told of. The runtime is asked.
#[derive(Debug)]
pub struct Question {
    pub found: Value,
    pub at: Time,
}

/// A value that could not be written.
#[derive(Debug)]
pub struct Retry {
    pub value: Value,
    pub failures: u32,
    pub at: Time,
}

/// A write by someone else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub time: Time,
    pub writer: Option<Writer>,
}

impl Unit {
    /// An update while the container starts is part of the start.
    pub fn open(&mut self, kind: WindowKind, now: Time) {
        let starting = self.is_open(WindowKind::Start, now);
        let is_made = starting && self.window.is_some_and(|window| window.is_made);
        let (kind, length) = match kind {
            WindowKind::Update | WindowKind::Blind if !starting => (kind, UPDATE_WINDOW),
            _ => (WindowKind::Start, START_WINDOW),
        };
        self.window = Some(Window { kind, opened: now, until: now + length, is_made });
        self.generation += 1;
    }

    /// Notes that the runtime has made the cgroup and is done writing to it.
    pub fn made(&mut self, now: Time) {
        self.open(WindowKind::Start, now);
        self.window.iter_mut().for_each(|window| window.is_made = true);
    }

    /// Starts this window's time over, if it is still open.
    pub fn renew(&mut self, kind: WindowKind, now: Time) {
        if self.is_open(kind, now) {
            self.open(kind, now);
        }
    }

    pub fn is_open(&self, kind: WindowKind, now: Time) -> bool {
        self.window.is_some_and(|window| window.kind == kind && window.until > now)
    }

    /// Makes the next verification the last of this window.
    pub fn close(&mut self, kind: WindowKind, now: Time) {
        if let Some(window) = self.window.as_mut().filter(|window| window.kind == kind) {
            window.until = window.until.min(now);
            self.generation += 1;
        }
    }

    pub fn is_in(&self, kind: WindowKind) -> bool {
        self.window.is_some_and(|window| window.kind == kind)
    }

    /// True if that differs from what was wanted before.
    pub(super) fn want(&mut self, wanted: Wanted, is_paused: bool, cause: &str) -> bool {
        if self.wanted == wanted && self.is_paused == is_paused {
            return false;
        }
        let value = |wanted: &Wanted, key| {
            wanted.get(key).and_then(|want: &Want| Some(want.claim.as_ref()?.value.clone()))
        };
        let cause: Arc<str> = cause.into();
        self.tracks.reserve(wanted.len().saturating_sub(self.tracks.len()));
        for key in self.wanted.keys().chain(wanted.keys()) {
            let track = self.tracks.entry(key.clone()).or_default();
            if self.wanted.get(key) != wanted.get(key) || self.is_paused != is_paused {
                track.status = State::Pending.into();
            }
            if value(&self.wanted, key) != value(&wanted, key) || self.is_paused != is_paused {
                track.cause = Some(Arc::clone(&cause));
            }
        }
        self.is_paused = is_paused;
        self.wanted = wanted;
        self.generation += 1;
        self.prune();
        true
    }

    /// Forgets the settings that are neither wanted nor still to be put back.
    pub fn prune(&mut self) {
        let kept = |key: &Key| self.wanted.contains_key(key) || self.baselines.contains_key(key);
        self.tracks.retain(|key, _| kept(key));
        self.settled.retain(|key, _| kept(key));
        self.intended.retain(|key, _| kept(key));
        self.untouched.retain(|key, _| kept(key));
        self.standing.retain(|key, _| kept(key));
    }

    pub fn cares_about(&self, file: File) -> bool {
        self.wanted.keys().chain(self.baselines.keys()).any(|key| key.file == file)
    }

    /// Every setting that is wanted or still to be put back, in order.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.wanted.keys().chain(self.baselines.keys()).cloned().collect();
        keys.sort();
        keys.dedup();
        keys
    }

    /// `None` for a setting that this kernel lacks and that nobody misses.
    pub fn status(&self, key: &Key) -> Option<Status> {
        let status = self.tracks.get(key).map(|track| track.status.clone()).unwrap_or_default();
        Some(status)
            .filter(|status| !(key.file.is_reservation() && status.state == State::Unsupported))
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.tracks
            .values()
            .filter_map(|track| track.wake)
            .chain(self.window.map(|window| window.until))
            .min()
    }

    /// The memory limits that were last seen in force.
    pub fn memory_limits(&self) -> Settings {
        let files =
            [File::MemoryMax, File::MemoryHigh, File::SwapMax, File::MemoryLimit, File::Memsw];
        let found = |key: Key| Some((key.clone(), self.tracks.get(&key)?.found.clone()?));
        files.into_iter().map(Key::from).filter_map(found).collect()
    }
}
