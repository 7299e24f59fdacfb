//! Where each managed cgroup's directories are, and whose each watched directory is.

use std::{collections::HashMap, path::Path, sync::Arc};

use cgwarden_common::CgroupId;
use cgwarden_model::identity::ManagedId;

use crate::cgroup::{ManagedDir, WatchTarget};

pub struct Locations {
    /// The id of the hierarchy in which a missing directory means that its owner has ended.
    anchor: u64,
    by_id: HashMap<ManagedId, CgroupLocation>,
    owners: HashMap<CgroupId, ManagedId>,
    /// The watched directories above the pods, by their path below the root.
    ancestors: HashMap<CgroupId, Arc<str>>,
    /// The watches that the observer could not add.
    failed: Vec<(Option<ManagedId>, WatchTarget)>,
    /// What the observer has not been told yet.
    watch_changes: Vec<WatchChange>,
}

#[derive(Default)]
struct CgroupLocation {
    /// The cgroup's own directory, and then crun's child of it.
    dirs: Vec<ManagedDir>,
    watched: Vec<CgroupId>,
    /// Why a container that should be running has no directory.
    problem: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum WatchChange {
    /// A directory above the pods has no owner.
    Add(Option<ManagedId>, WatchTarget),
    /// Adds a watch that has failed before.
    Retry(Option<ManagedId>, WatchTarget),
    Remove(CgroupId),
}

/// The result of one look for a cgroup's directories.
#[derive(Debug, PartialEq, Eq)]
pub enum Placement {
    /// Directories were found that were not watched before.
    NewWatches,
    /// The cgroup was removed in the middle of the look.
    Vanished,
    Unchanged,
}

impl Locations {
    pub fn new(anchor: u64) -> Self {
        let (by_id, owners, ancestors, failed, watch_changes) = Default::default();
        Self { anchor, by_id, owners, ancestors, failed, watch_changes }
    }

    /// Returns the cgroup's own directory and then crun's child of it, or nothing if it has not been found.
    pub fn dirs(&self, id: &ManagedId) -> &[ManagedDir] {
        self.by_id.get(id).map_or(&[], |location| &location.dirs)
    }

    /// Returns the ids of those directories, in every hierarchy.
    pub fn watched(&self, id: &ManagedId) -> &[CgroupId] {
        self.by_id.get(id).map_or(&[], |location| &location.watched)
    }

    pub fn owner(&self, cgroup: CgroupId) -> Option<&ManagedId> {
        self.owners.get(&cgroup)
    }

    pub fn is_anchor(&self, cgroup: CgroupId) -> bool {
        cgroup.hierarchy == self.anchor
    }

    pub fn problem(&self, id: &ManagedId) -> Option<&str> {
        self.by_id.get(id)?.problem.as_deref()
    }

    /// Notes why a cgroup has no directory, and returns whether that reason is new.
    pub fn set_problem(&mut self, id: &ManagedId, problem: &str) -> bool {
        let location = self.by_id.entry(id.clone()).or_default();
        location.problem.replace(problem.into()).as_deref() != Some(problem)
    }

    /// Notes a cgroup's directories. `targets` are the same directories in each hierarchy.
    pub fn place(
        &mut self,
        id: &ManagedId,
        dirs: Vec<ManagedDir>,
        targets: Vec<WatchTarget>,
    ) -> Placement {
        // Without a watch in the anchor hierarchy, the cgroup's removal would go unseen.
        if !targets.iter().any(|target| self.is_anchor(target.id)) {
            return Placement::Vanished;
        }
        let watched: Vec<_> = targets.iter().map(|target| target.id).collect();
        let location = CgroupLocation { dirs, watched: watched.clone(), problem: None };
        let before = self.by_id.insert(id.clone(), location).unwrap_or_default().watched;
        self.unwatch(before.iter().copied().filter(|old| !watched.contains(old)));
        let mut placement = Placement::Unchanged;
        for target in targets.into_iter().filter(|target| !before.contains(&target.id)) {
            self.owners.insert(target.id, id.clone());
            self.watch_changes.push(WatchChange::Add(Some(id.clone()), target));
            placement = Placement::NewWatches;
        }
        placement
    }

    /// Notes a tier's directory. It needs no watch of its own, because it is above a pod.
    pub fn place_tier(&mut self, id: &ManagedId, dir: ManagedDir) {
        self.by_id.insert(id.clone(), CgroupLocation { dirs: vec![dir], ..Default::default() });
    }

    /// Has the directories above a pod watched, for as long as they exist. Returns whether any is new.
    pub fn add_ancestors(&mut self, targets: Vec<(Arc<str>, WatchTarget)>) -> bool {
        let before = self.ancestors.len();
        for (directory, target) in targets {
            if self.ancestors.insert(target.id, directory).is_none() {
                self.watch_changes.push(WatchChange::Add(None, target));
            }
        }
        self.ancestors.len() > before
    }

    /// Returns the path of each watched directory above the pods.
    pub fn above_pods(&self) -> Vec<Arc<str>> {
        self.ancestors.values().cloned().collect()
    }

    /// Returns whether the directory was a watched one above the pods.
    pub fn remove_ancestor(&mut self, cgroup: CgroupId) -> bool {
        let was_watched = self.ancestors.remove(&cgroup).is_some();
        if was_watched {
            self.watch_changes.push(WatchChange::Remove(cgroup));
        }
        was_watched
    }

    /// Returns the path of a watched directory above the pods.
    pub fn ancestor(&self, cgroup: CgroupId) -> Option<&str> {
        self.ancestors.get(&cgroup).map(AsRef::as_ref)
    }

    /// Returns the managed cgroups below a directory, which may be the root.
    pub fn below<'a>(&'a self, directory: &'a str) -> impl Iterator<Item = &'a ManagedId> {
        let is_below = move |dir: &ManagedDir| Path::new(&**dir).starts_with(directory);
        let all = self.by_id.iter();
        all.filter(move |(_, location)| location.dirs.first().is_some_and(is_below))
            .map(|(id, _)| id)
    }

    pub fn note_failed_watch(&mut self, owner: Option<ManagedId>, target: WatchTarget) {
        self.failed.push((owner, target));
    }

    /// Has the failed watches tried again, apart from those that are not needed any more.
    pub fn retry_failed_watches(&mut self) {
        for (owner, target) in std::mem::take(&mut self.failed) {
            if self.owners.contains_key(&target.id) || self.ancestors.contains_key(&target.id) {
                self.watch_changes.push(WatchChange::Retry(owner, target));
            }
        }
    }

    pub fn remove(&mut self, id: &ManagedId) {
        let location = self.by_id.remove(id).unwrap_or_default();
        self.unwatch(location.watched);
    }

    fn unwatch(&mut self, cgroups: impl IntoIterator<Item = CgroupId>) {
        for cgroup in cgroups {
            self.owners.remove(&cgroup);
            self.watch_changes.push(WatchChange::Remove(cgroup));
        }
    }

    pub fn take_watch_changes(&mut self) -> Vec<WatchChange> {
        std::mem::take(&mut self.watch_changes)
    }

    pub fn watch_count(&self) -> usize {
        self.owners.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Ledger;

    fn target(hierarchy: u64, inode: u64) -> WatchTarget {
        WatchTarget { id: CgroupId { hierarchy, inode }, path: "pod".into() }
    }

    #[test]
    fn watches_follow_a_directory_that_is_made_again_and_end_with_its_owner() {
        let ((_, id, _), mut locations) = (Ledger::example(), Locations::new(0));
        let placements =
            [1, 1, 2].map(|inode| locations.place(&id, Vec::new(), vec![target(0, inode)]));
        assert_eq!(
            placements,
            [Placement::NewWatches, Placement::Unchanged, Placement::NewWatches]
        );
        assert_eq!([1, 2].map(|inode| locations.owner(target(0, inode).id)), [None, Some(&id)]);
        locations.remove(&id);
        let add = |inode| WatchChange::Add(Some(id.clone()), target(0, inode));
        let remove = |inode| WatchChange::Remove(target(0, inode).id);
        assert_eq!(locations.take_watch_changes(), [add(1), remove(1), add(2), remove(2)]);
        assert_eq!(locations.watch_count(), 0);
    }

    #[test]
    fn a_cgroup_that_the_anchor_hierarchy_lacks_is_not_watched() {
        let ((_, id, _), mut locations) = (Ledger::example(), Locations::new(0));
        assert_eq!(locations.place(&id, Vec::new(), vec![target(3, 1)]), Placement::Vanished);
        assert_eq!(locations.take_watch_changes(), []);
    }
}
