//! The kinds of work that the schedule holds.

use cgwarden_model::{
    event::Trigger,
    identity::ManagedId,
    policy::flow::Class,
    setting::{BySetting, File, Key},
};
use tokio::sync::oneshot;

use crate::{
    clock::Time,
    ledger::ForeignWrite,
    plan::{Decision, Outcome},
};

/// What a worker does next.
pub enum Job {
    Reconcile(ManagedId, Work),
    Background(BackgroundJob),
    /// The agent is stopping, so the worker ends.
    Stop,
}

/// What the next reconcile of one cgroup has to do, besides the settings whose deadline has come.
/// Everything that happens to the cgroup until then is merged into it.
#[derive(Debug, Default)]
pub struct Work {
    /// Look for the cgroup's directories again. If they are gone, this is what showed it.
    pub locate: Option<Trigger>,
    /// End the container if it has no processes.
    pub end_if_empty: bool,
    /// Reconcile every setting.
    pub all: bool,
    /// The last foreign write to each file.
    pub foreign_writes: Vec<(File, ForeignWrite)>,
    /// The files that have changed in an ancestor.
    pub changed_above: Vec<File>,
    /// The cpuset files that the agent has changed in the parent on cgroup v1.
    pub inherited_sets: Vec<File>,
    /// A setting whose back-off ends, because a relative's value that bounds it has changed.
    pub retry_at_once: Option<Key>,
    /// Read the kernel's counter of OOM kills.
    pub count_kills: bool,
    /// Repairs that have been written, and have yet to be recorded.
    pub repaired: Option<Box<Repaired>>,
    /// These are dropped when the reconcile is complete.
    pub waiters: Vec<oneshot::Sender<()>>,
}

/// The result of writing repair entries.
#[derive(Debug)]
pub struct Repaired {
    /// The cgroup's generation when the entries were taken.
    pub generation: u64,
    pub decisions: Vec<Decision>,
    /// For each decision, the foreign write that it answers.
    pub writes: Vec<ForeignWrite>,
    pub outcomes: BySetting<Outcome>,
    /// The time of the read-back.
    pub time: Time,
}

impl Work {
    pub fn is_only_foreign_writes(&self) -> bool {
        // Every field is named, so that a new one does not compile until it is sorted in here.
        let Self {
            locate: None,
            end_if_empty: false,
            all: false,
            foreign_writes,
            changed_above,
            inherited_sets,
            retry_at_once: None,
            count_kills: false,
            repaired: None,
            waiters,
        } = self
        else {
            return false;
        };
        !foreign_writes.is_empty()
            && changed_above.is_empty()
            && inherited_sets.is_empty()
            && waiters.is_empty()
    }

    /// Adds a write that came before the others, and has its file read.
    pub fn add_earlier_foreign_write(&mut self, file: File, write: ForeignWrite) {
        if self.foreign_writes.iter().all(|(other, _)| *other != file) {
            self.foreign_writes.push((file, ForeignWrite { text: None, ..write }));
        }
    }

    /// Has the directories looked for. The first trigger is kept, unless that was only a sweep.
    pub fn locate(&mut self, trigger: Trigger) -> &mut Self {
        if matches!(self.locate, None | Some(Trigger::Sweep)) {
            self.locate = Some(trigger);
        }
        self
    }

    pub fn add_foreign_write(&mut self, file: File, write: ForeignWrite) {
        self.foreign_writes.retain(|(other, _)| *other != file);
        self.foreign_writes.push((file, write));
    }

    pub fn add_changed_above(&mut self, file: File) {
        if !self.changed_above.contains(&file) {
            self.changed_above.push(file);
        }
    }

    /// Returns the class by which flow schemas match this work.
    pub(super) fn class(&self) -> Class {
        match self.locate {
            _ if !self.waiters.is_empty() => Class::Hook,
            Some(Trigger::Hook) => Class::Hook,
            None | Some(Trigger::Sweep) if self.all && self.foreign_writes.is_empty() => {
                Class::Rollout
            }
            _ => Class::Repair,
        }
    }
}

/// Work with I/O that belongs to no live pod or container. It goes before any reconcile.
#[derive(Debug)]
pub enum BackgroundJob {
    ReportKill,
    RemoveLeftovers,
    CountLostEvents,
    /// Looks for the writes that the kernel has merged.
    CollectMergedWrites,
    /// Attaches or detaches the LSM program, and looks for the cgroups that may write.
    UpdateDenial,
    Resync,
    /// Reads the facts about the machine again.
    RefreshNode,
    /// Tells the observer of the watches that are to be tried again.
    UpdateWatches,
    /// Resolves the pods that a change to the whole node has not reached yet.
    Resolve,
    /// Shows that a worker is free, by dropping the sender.
    HealthCheck(oneshot::Sender<()>),
}

/// Each key has at most one timer. Timers for the same time fire in the order of these variants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimerKey {
    Reconcile(ManagedId),
    Leftovers,
    AttributeKills,
    CountLostEvents,
    CollectMergedWrites,
    UpdateDenial,
    ForgetEnded,
    Resync,
    /// Ends and reports the operators' claims, the overrides and the pauses whose time is up.
    OperatorExpiry,
    /// Resolves a cgroup again, because a claim on it from any source has expired.
    ClaimExpiry(ManagedId),
    /// Asks CRI for the running containers that the agent does not know.
    ListUnknownContainers,
    QueryAllContainers,
    RetrySystemd,
    RetryWatches,
    RefreshNode,
    /// Rejects work that has waited too long for a seat, and lets rejected work ask again.
    RetryQueue,
}
