//! The state that all threads share.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use cgwarden_common::CgroupId;
use cgwarden_model::{
    event::{Detail, Event, Trigger},
    identity::{ManagedId, Name},
    setting::File,
};
use tokio::sync::oneshot;

use super::{
    Config, Inquiry, PodObjects,
    oom::{KillReport, PendingKill},
    rollouts::Rollouts,
};
use crate::{
    ledger::{Ledger, Pause, Sighting, Time, World},
    observer::Observer,
    plan::Pass,
    queue::{Flows, Queue, Timers},
    report::OomSeries,
};

/// Events beyond this many that wait for the scribe are dropped, and counted.
const MAX_OUTBOX: usize = 16_384;

#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct Core {
    pub ledger: Ledger,
    pub world: World,
    pub observer: Box<dyn Observer>,
    /// See [`crate::cgroup::Tree::anchor_id`].
    pub anchor: u64,
    pub gc_grace: Duration,
    pub linger: Duration,
    /// The most containers that are tracked, and the most pods.
    pub max_containers: usize,

    pub places: HashMap<ManagedId, Place>,
    /// Whose each watched directory is.
    pub owners: HashMap<CgroupId, ManagedId>,
    pub queue: Queue<ManagedId, Work>,
    pub chores: VecDeque<Chore>,
    pub timers: Timers<Alarm>,
    /// The empty cgroups that are to be removed, and whose they were.
    pub leftovers: HashMap<String, Name>,
    pub kills: Vec<PendingKill>,
    pub oom_series: OomSeries,
    /// The observer's count of lost events, as last seen.
    pub lost: u64,
    /// Whether the observer had events since that count was read.
    pub observed: bool,
    pub policy_problems: Vec<String>,
    /// What has been said of documents that are in force.
    pub policy_notes: Vec<String>,
    /// Whether the hook proxy would go on with a container that we refuse.
    pub proxy_ignores_refusals: bool,
    /// When each policy was loaded or changed.
    pub policy_times: HashMap<Arc<str>, Time>,
    /// The disagreements between policies that have been reported.
    pub rivalries: HashSet<String>,
    /// The pause that an operator asked for, beneath any that `--mode` sets.
    pub asked_pause: Option<Pause>,
    /// What was restored and has not been verified yet.
    pub unverified: HashSet<ManagedId>,

    pub objects: PodObjects,
    pub inquiry: Inquiry,
    pub rollouts: Rollouts,
    /// Why the NRI plugin is not connected, on a node that has NRI.
    pub nri_problem: Option<String>,
    pub has_systemd: bool,
    /// Whose values systemd is still to be told, and whose it is being told now.
    pub untold: BTreeSet<ManagedId>,
    pub telling: Option<ManagedId>,

    pub outbox: Vec<Event>,
    pub events_dropped: u64,
    /// Whether the documents, the Node or its pause have changed since they were stored.
    pub meta_is_unsaved: bool,
    /// Commits since the last checkpoint.
    pub commits: u32,
    pub store_is_failing: bool,
    pub scribe_called: bool,
    pub worker_called: bool,
    pub alarm_set: Option<Time>,
    pub stopping: bool,
}

/// Where a pod's or container's cgroup is.
#[derive(Debug, Default)]
pub struct Place {
    /// Its directory, and then crun's child of that. Empty if it was not found.
    pub levels: Vec<String>,
    pub watched: Vec<CgroupId>,
    /// Why a container that should be running was not found.
    pub problem: Option<String>,
}

/// What is to be done for one pod or container, besides the settings whose time has come.
#[derive(Debug, Default)]
pub struct Work {
    /// Look for its directories again. If they are gone, this is what showed it.
    pub locate: Option<Trigger>,
    /// End it if it has no processes.
    pub end_if_empty: bool,
    /// Verify every setting.
    pub all: bool,
    pub written: Vec<(File, Sighting)>,
    /// Files that changed in an ancestor.
    pub written_above: Vec<File>,
    pub count_kills: bool,
    /// Dropped when the work is done.
    pub waiters: Vec<oneshot::Sender<()>>,
}

impl Work {
    /// Keeps the first trigger, but lets any other replace a sweep.
    pub fn locate(&mut self, trigger: Trigger) -> &mut Self {
        self.locate = self.locate.filter(|first| *first != Trigger::Sweep).or(Some(trigger));
        self
    }
}

/// Work that belongs to no live pod or container.
#[derive(Debug)]
pub enum Chore {
    ReportKill(Box<KillReport>),
    RemoveLeftover(String, Name),
    Resync,
    /// Shows that a worker is free, by dropping this.
    Answer(oneshot::Sender<()>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Unit(ManagedId),
    Leftover(String),
    Kills,
    CountLost,
    Linger,
    Resync,
    /// Ends the claims and pauses whose time is up.
    Expiry,
    /// Asks the runtime for the containers that we do not know, or for all.
    Ask {
        all: bool,
    },
    /// Tries again what systemd could not be told.
    Systemd,
    /// Ends waits that are too long, and lets rejected work ask again.
    Queue,
}

impl Core {
    pub fn new(
        ledger: Ledger,
        world: World,
        observer: Box<dyn Observer>,
        anchor: u64,
        config: &Config,
    ) -> Self {
        Self {
            queue: Queue::new(Flows::new(&world.catalog).0),
            ledger,
            world,
            observer,
            anchor,
            gc_grace: config.gc_grace,
            linger: config.linger,
            max_containers: config.max_containers,
            places: HashMap::new(),
            owners: HashMap::new(),
            chores: VecDeque::new(),
            timers: Timers::default(),
            leftovers: HashMap::new(),
            kills: Vec::new(),
            oom_series: OomSeries::default(),
            lost: 0,
            observed: false,
            policy_problems: Vec::new(),
            policy_notes: Vec::new(),
            proxy_ignores_refusals: false,
            policy_times: HashMap::new(),
            rivalries: HashSet::new(),
            asked_pause: None,
            unverified: HashSet::new(),
            objects: PodObjects::new(),
            inquiry: Inquiry::default(),
            rollouts: Rollouts::new(config.rollout_settle),
            nri_problem: None,
            has_systemd: config.systemd_socket.is_some(),
            untold: BTreeSet::new(),
            telling: None,
            outbox: Vec::new(),
            events_dropped: 0,
            meta_is_unsaved: false,
            commits: 0,
            store_is_failing: false,
            scribe_called: false,
            worker_called: false,
            alarm_set: None,
            stopping: false,
        }
    }

    pub fn has_job(&self) -> bool {
        self.stopping || self.queue.has_ready() || !self.chores.is_empty()
    }

    pub fn needs_scribe(&self) -> bool {
        let is_overdue =
            |event: &Event| event.time.elapsed().is_ok_and(|age| age > Duration::from_millis(500));
        // A backlog of repairs gets the CPUs first.
        let may_run = || {
            !self.queue.is_backed_up()
                || self.outbox.len() > MAX_OUTBOX / 4
                || self.outbox.first().is_some_and(is_overdue)
        };
        (self.scribe_called || !self.outbox.is_empty()) && may_run()
    }

    pub fn mark_meta_unsaved(&mut self) {
        (self.meta_is_unsaved, self.scribe_called) = (true, true);
    }

    pub fn pass(&self, now: Time, closing: bool) -> Pass<'_> {
        Pass { world: &self.world, curve: self.ledger.curve(), now, closing }
    }

    /// Empty if the cgroup has not been found.
    pub fn levels(&self, id: &ManagedId) -> &[String] {
        self.places.get(id).map_or(&[], |place| &place.levels)
    }

    pub fn report(&mut self, name: Name, detail: Detail) {
        if self.outbox.len() < MAX_OUTBOX {
            self.outbox.push(Event::new(name, detail));
        } else {
            self.events_dropped += 1;
        }
    }

    pub fn warn(&mut self, name: Name, message: String) {
        self.report(name, Detail::Warning { message });
    }

    /// Works out what is wanted of a cgroup, and queues it if that changed. True if so.
    pub fn resolve(&mut self, id: &ManagedId, cause: &str) -> bool {
        self.follow_resize(id);
        let changed = self.ledger.resolve(id, &self.world, cause);
        if changed {
            self.queue.mark(id).all = true;
            self.announce_rivals(id);
        }
        self.call_gatekeeper(id);
        changed
    }

    pub fn resolve_all(&mut self, cause: &str) {
        for id in self.ledger.unit_ids() {
            self.resolve(&id, cause);
        }
    }

    /// Queues everything, for when events may have been missed.
    pub fn rescan(&mut self, trigger: Trigger) {
        for id in self.ledger.unit_ids() {
            let work = self.queue.mark(&id).locate(trigger);
            (work.all, work.count_kills) = (true, true);
        }
    }
}
