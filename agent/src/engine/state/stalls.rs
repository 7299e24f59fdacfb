//! The cgroups that the stall guard watches, and how often each has stalled.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cgwarden_model::identity::{ManagedId, Name};
use nix::sys::eventfd::EventFd;

use crate::{cgroup::ManagedDir, ledger::Ledger, report::StallSeries};

#[derive(Default)]
pub struct Stalls {
    watched: BTreeSet<ManagedId>,
    /// What the stall thread has not been told yet. `None` ends a watch.
    changes: BTreeMap<ManagedId, Option<ManagedDir>>,
    /// This is `None` until the thread runs.
    wakeup: Option<Arc<EventFd>>,
    series: StallSeries,
}

impl Stalls {
    pub fn set_wakeup(&mut self, wakeup: Arc<EventFd>) {
        self.wakeup = Some(wakeup);
    }

    /// Has a cgroup watched in this directory, or with `None` no longer.
    pub fn set_watch(&mut self, id: &ManagedId, dir: Option<&ManagedDir>) {
        if self.watched.contains(id) == dir.is_some() {
            return;
        }
        if dir.is_some() {
            self.watched.insert(id.clone());
        } else {
            self.watched.remove(id);
        }
        let is_first = self.changes.is_empty();
        self.changes.insert(id.clone(), dir.cloned());
        if is_first && let Some(wakeup) = &self.wakeup {
            wakeup.write(1).expect("a 64-bit counter does not fill up");
        }
    }

    pub fn take_changes(&mut self) -> BTreeMap<ManagedId, Option<ManagedDir>> {
        std::mem::take(&mut self.changes)
    }

    pub fn count(&mut self, name: &Name) {
        self.series.count(name);
    }

    /// Drops the counts of the containers that ended long ago.
    pub fn prune_series(&mut self, ledger: &Ledger) {
        self.series.keep_for(|| ledger.container_names());
    }

    /// Returns a series for each cgroup that has stalled or is watched.
    pub fn series(&self, ledger: &Ledger) -> StallSeries {
        let mut series = self.series.clone();
        self.watched.iter().for_each(|id| series.start(&ledger.name(id)));
        series
    }
}
