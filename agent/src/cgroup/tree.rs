//! The set of hierarchies that make up this node's cgroups.

use std::path::Path;

use cgwarden_model::setting::Controller;

use super::{
    hierarchy::{Error, Hierarchy, KeptOpen},
    mounts,
};

/// This node's cgroups.
#[derive(Debug)]
pub struct Tree {
    /// There is at least one. Directories are looked up in the first, which has the memory controller.
    pub(super) hierarchies: Vec<Hierarchy>,
}

impl Tree {
    /// Opens the hierarchies at `root`, or else wherever they are mounted.
    pub fn open(root: Option<&Path>) -> Result<Self, Error> {
        let mut hierarchies = mounts::discover(root)?;
        const { assert!(Controller::Memory as usize == 0, "its hierarchy must sort first") };
        hierarchies.sort_by_key(|hierarchy| {
            hierarchy.controllers.iter().min().map_or(usize::MAX, |first| *first as usize)
        });
        Ok(Self { hierarchies })
    }

    /// Returns a copy that opens `directory` only once, for reading several of its files in a row.
    pub fn caching(&self, directory: &str) -> Self {
        self.with_cache(directory, KeptOpen::Directory)
    }

    /// Returns a copy that also keeps each file open, for settings that are likely to be written next.
    pub fn caching_for_writes(&self, directory: &str) -> Self {
        self.with_cache(directory, KeptOpen::DirectoryAndFiles)
    }

    /// Returns a copy that only keeps each file open. One setting is not worth opening its directory.
    pub fn caching_for_one_write(&self, directory: &str) -> Self {
        self.with_cache(directory, KeptOpen::Files)
    }

    fn with_cache(&self, directory: &str, kept: KeptOpen) -> Self {
        let caching = |hierarchy: &Hierarchy| hierarchy.caching(directory, kept);
        Self { hierarchies: self.hierarchies.iter().map(caching).collect() }
    }

    /// Returns `v2`, `v1` or `hybrid`.
    pub fn version(&self) -> &'static str {
        match self.hierarchies.iter().filter(|hierarchy| hierarchy.is_v1).count() {
            0 => "v2",
            count if count == self.hierarchies.len() => "v1",
            _ => "hybrid",
        }
    }

    pub fn has_memory_on_v1(&self) -> bool {
        self.of(Controller::Memory).is_some_and(|memory| memory.is_v1)
    }

    /// Whether a plain folder stands in for the kernel, which then has no events about it.
    pub fn is_plain_folder(&self) -> bool {
        self.anchor().is_plain_folder
    }

    /// Returns the id of the hierarchy in which a missing directory means that its pod or container
    /// has ended.
    pub fn anchor_id(&self) -> u64 {
        self.anchor().id
    }

    /// Returns the id of the hierarchy that has a controller.
    pub fn hierarchy_id(&self, controller: Controller) -> Option<u64> {
        self.of(controller).map(|hierarchy| hierarchy.id)
    }

    pub(super) fn anchor(&self) -> &Hierarchy {
        &self.hierarchies[0]
    }

    pub(super) fn of(&self, controller: Controller) -> Option<&Hierarchy> {
        self.hierarchies.iter().find(|hierarchy| hierarchy.controllers.contains(&controller))
    }
}

/// Whether this is the cgroup of all pods, under whichever root kubelet has.
pub(super) fn is_kubepods(directory: &str) -> bool {
    directory.trim_end_matches(".slice").ends_with("kubepods")
}
