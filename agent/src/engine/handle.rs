//! The handle that all threads share, and the only two ways to reach the locked state.

use std::{collections::BTreeSet, io, sync::Arc};

use cgwarden_model::{
    event::Event,
    identity::{ManagedId, Name},
    policy::NodeInfo,
    setting::Node,
};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, broadcast};

use super::{
    config::Config,
    state::{CGROUPS_PER_LOCK, DocumentSources, Schedule, State, WorkerWakeup},
};
use crate::{
    cgroup::{self, Tree},
    claims::{NodeContext, gates},
    clock::{Clock, Time},
    observer::{Choice, Observer, OomLog},
    report::{Metrics, RepeatedDrift},
    store::{Batch, Commit, Database, Restored, Store},
};

/// A cheap, cloneable handle to the running engine.
#[derive(Clone)]
pub struct Engine(Arc<EngineInner>);

/// Take the locks in the order of these fields. They are fair, so a thread that takes one again and
/// again cannot keep a hook from it.
struct EngineInner {
    /// This is held while the documents are reloaded.
    documents: Mutex<DocumentSources>,
    /// This is held while an OOM kill is turned into an event, so that a stop can wait for that.
    kill_report: Mutex<Option<OomLog>>,
    /// This is held from a search for the cgroups that may write until the kernel has the result.
    /// Otherwise a slow search could replace the result of a newer one.
    writer_search: Mutex<()>,
    /// This is held while events are flushed.
    repeats: Mutex<RepeatedDrift>,
    /// This is held until the events that were polled are in the state. So whoever has polled knows
    /// that the state has every earlier event.
    observer: Mutex<Box<dyn Observer>>,
    state: Mutex<State>,
    observers: Vec<Choice>,
    config: Config,
    clock: Clock,
    tree: Tree,
    store: Store,
    metrics: Metrics,
    /// The events that a pod's owner should hear of.
    notices: broadcast::Sender<Event>,
    changes: Changes,
}

/// Wakes the tasks that tell the API server of the state. A change costs next to nothing while they rest.
#[derive(Default)]
pub struct Changes {
    pub for_report: Notify,
    pub for_overrides: Notify,
}

impl Engine {
    /// Nothing is enforced before [`super::start`], so that the policies can be loaded first.
    pub fn new(
        config: Config,
        clock: Clock,
        tree: Tree,
        observer: Box<dyn Observer>,
        (database, restored): (Database, Restored),
    ) -> io::Result<Self> {
        let Restored { ledger, catalog, cluster, pause } = restored;
        let has_kubernetes = config.node.has_kubernetes;
        let documents = DocumentSources::restore(&catalog, has_kubernetes);
        let devices = catalog.devices().chain(gates::devices_of_old_versions(&ledger));
        let node = cgroup::read_node(&tree, devices, &config.host_root);
        let cluster = if has_kubernetes { cluster } else { NodeInfo::default() };
        let schedule = Schedule::new(&catalog, WorkerWakeup::new(&observer.descriptors())?);
        let mut context =
            NodeContext::new(config.node.clone(), node.into(), catalog, cluster, pause);
        context.edit_connections().systemd = !config.systemd_sockets.is_empty();
        let metrics = Metrics::new(observer.choices());
        observer.write_counts().inspect(|counts| metrics.writes(*counts));
        Ok(Self(Arc::new(EngineInner {
            documents: Mutex::new(documents),
            kill_report: Mutex::default(),
            writer_search: Mutex::default(),
            repeats: Mutex::default(),
            metrics,
            observers: observer.choices().to_vec(),
            observer: Mutex::new(observer),
            state: Mutex::new(State::new(
                ledger,
                context,
                schedule,
                tree.anchor_id(),
                &config,
                clock.clone(),
            )),
            config,
            clock,
            tree,
            store: Store::new(database),
            notices: broadcast::Sender::new(256),
            changes: Changes::default(),
        })))
    }

    /// Looks at the state under the lock. The closure must do no I/O.
    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.0.state.lock())
    }

    /// Changes the state under the lock, and gives the closure the time. The closure must do no I/O.
    ///
    /// Afterwards the records that it changed are handed to the store thread, and the work that it
    /// queued is handed to the workers. In that order a hook's commit gets a free CPU first.
    pub fn update<T>(&self, change: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = self.0.state.lock();
        let now = self.0.clock.now();
        let result = change(&mut state, now);
        let State { ledger, schedule, .. } = &mut *state;
        schedule.sort(ledger, now);
        let has_changed = ledger.take_changed();
        // A backlog of repairs gets the CPUs first. The update that ends it saves everything.
        if !schedule.is_backed_up() {
            self.submit_unsaved(&mut state);
        }
        state.schedule.dispatch();
        drop(state);
        if has_changed {
            self.0.changes.for_report.notify_one();
            self.0.changes.for_overrides.notify_one();
        }
        result
    }

    /// Returns a [`Commit`] that ends once every change so far is in the database.
    pub fn commit(&self) -> Commit {
        self.submit_unsaved(&mut self.0.state.lock());
        self.0.store.flush()
    }

    fn submit_unsaved(&self, State { ledger, context, .. }: &mut State) {
        if ledger.has_unsaved() || context.has_unsaved() {
            self.0.store.submit(Batch::of_unsaved(ledger, context));
        }
    }

    /// Looks at every managed cgroup, a few at a time, and collects what `look` returns.
    pub fn read_each<T, Found: IntoIterator<Item = T>>(
        &self,
        look: impl Fn(&State, &ManagedId) -> Found,
    ) -> Vec<T> {
        let mut found = Vec::new();
        for ids in self.read(|state| state.ledger.ids()).chunks(CGROUPS_PER_LOCK) {
            self.read(|state| found.extend(ids.iter().flat_map(|id| look(state, id))));
        }
        found
    }

    /// Resolves every pod that [`Resolver::resolve_all`](super::state::Resolver::resolve_all) has left.
    pub fn finish_resolving(&self) {
        while self.update(|state, now| state.resolver(now).resolve_some()) {}
    }

    /// Sets the log from which OOM events take the memory at the kill.
    pub fn set_oom_log(&self, log: Option<OomLog>) {
        *self.0.kill_report.lock() = log;
    }

    /// Logs a problem and enters it in the history.
    pub fn warn(&self, name: Name, message: String) {
        self.update(|state, _| state.journal.warn(name, message));
    }

    /// Reads the facts about this machine, and resolves `devices` to disks.
    pub fn read_node(&self, devices: &BTreeSet<String>) -> Node {
        cgroup::read_node(&self.0.tree, devices.iter(), &self.0.config.host_root)
    }

    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub fn tree(&self) -> &Tree {
        &self.0.tree
    }

    pub fn store(&self) -> &Store {
        &self.0.store
    }

    pub fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    /// Returns the channel of OOM kills, and of settings that are contested or cannot be met.
    pub fn notices(&self) -> &broadcast::Sender<Event> {
        &self.0.notices
    }

    /// Returns how each feature of the observer sees its events.
    pub fn observers(&self) -> &[Choice] {
        &self.0.observers
    }

    pub fn changes(&self) -> &Changes {
        &self.0.changes
    }

    pub(super) fn lock_observer(&self) -> MutexGuard<'_, Box<dyn Observer>> {
        self.0.observer.lock()
    }

    pub(super) fn lock_documents(&self) -> MutexGuard<'_, DocumentSources> {
        self.0.documents.lock()
    }

    pub(super) fn lock_kill_report(&self) -> MutexGuard<'_, Option<OomLog>> {
        self.0.kill_report.lock()
    }

    pub(super) fn lock_writer_search(&self) -> MutexGuard<'_, ()> {
        self.0.writer_search.lock()
    }

    pub(super) fn lock_repeats(&self) -> MutexGuard<'_, RepeatedDrift> {
        self.0.repeats.lock()
    }
}
