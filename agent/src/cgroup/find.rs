//! Finding the directories of pods and containers.

use std::{collections::VecDeque, path::PathBuf};

use cgwarden_common::CgroupId;
use cgwarden_model::{
    identity::{ContainerId, PodPath, PodUid},
    setting::Controller,
};
use nix::{
    dir::{Dir, Type},
    fcntl::OFlag,
    sys::stat,
};

use super::{Hierarchy, Tree};

/// A walk of the tree stops at this depth, and after this many directories.
const MAX_DEPTH: usize = 12;
const MAX_VISITS: usize = 50_000;

/// One directory in one hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directory {
    pub id: CgroupId,
    pub path: PathBuf,
}

impl Tree {
    pub fn exists(&self, directory: &str) -> bool {
        self.anchor().inode(directory).is_some()
    }

    /// The directory in each hierarchy that has both it and settings.
    pub fn directories(&self, directory: &str) -> impl Iterator<Item = Directory> {
        self.hierarchies
            .iter()
            .filter(|hierarchy| {
                !hierarchy.controllers.is_empty() || hierarchy.id == self.anchor_id()
            })
            .filter_map(move |hierarchy| {
                let id = CgroupId { hierarchy: hierarchy.id, inode: hierarchy.inode(directory)? };
                Some(Directory { id, path: hierarchy.path.join(directory) })
            })
    }

    /// Searches the whole tree, so it works for either driver and any kubelet cgroup root.
    pub fn find_pod(&self, uid: &PodUid) -> Option<PodPath> {
        self.anchor().walk("").find_map(|directory| PodPath::new(&directory, uid).ok())
    }

    /// The cgroup of all pods, under whichever root kubelet has.
    pub fn find_kubepods(&self) -> Option<String> {
        self.anchor()
            .walk("")
            .find(|directory| directory.trim_end_matches(".slice").ends_with("kubepods"))
    }

    /// The controllers that the children of a directory lack.
    pub fn lacking_controllers(&self, directory: &str) -> Vec<Controller> {
        let has = |controller: &Controller| {
            self.of(*controller).is_some_and(|hierarchy| {
                let file = if directory.is_empty() {
                    "cgroup.controllers"
                } else {
                    "cgroup.subtree_control"
                };
                hierarchy.is_v1
                    || hierarchy.read(directory, file).is_ok_and(|names| {
                        names.split_whitespace().any(|name| name == controller.name())
                    })
            })
        };
        Controller::ALL.into_iter().filter(|controller| !has(controller)).collect()
    }

    /// The container's directory, followed by crun's child of it if there is one.
    pub fn find_container(&self, pod: &PodPath, id: &ContainerId) -> Vec<String> {
        let mut names = self.anchor().children(pod.as_str()).into_iter();
        let Some(name) = names.find(|name| ContainerId::in_directory_name(name) == id.as_str())
        else {
            return Vec::new();
        };
        let own = format!("{}/{name}", pod.as_str());
        // One that something is mounted on is listed, and cannot be opened.
        if !self.exists(&own) {
            return Vec::new();
        }
        // Under a bare id there is no child of crun's, so that name would be the workload's own.
        let child = Some(format!("{own}/container"))
            .filter(|child| name != id.as_str() && self.exists(child));
        [own].into_iter().chain(child).collect()
    }

    /// Where a container is that is not under its pod.
    pub fn find_stray(&self, id: &ContainerId) -> Option<String> {
        let is_it = |directory: &String| {
            directory.rsplit('/').next().map(ContainerId::in_directory_name) == Some(id.as_str())
        };
        self.anchor().walk("").find(is_it)
    }
}

impl Hierarchy {
    pub(super) fn inode(&self, directory: &str) -> Option<u64> {
        let opened = self.open(directory, "", OFlag::O_PATH | OFlag::O_DIRECTORY).ok()?;
        stat::fstat(opened).ok().map(|stat| stat.st_ino)
    }

    fn children(&self, directory: &str) -> Vec<String> {
        let Ok(listing) = self.open(directory, "", OFlag::O_DIRECTORY).and_then(Dir::from_fd)
        else {
            return Vec::new();
        };
        let entries = listing
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type() == Some(Type::Directory));
        let names = entries.filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned));
        names.filter(|name| name != "." && name != "..").collect()
    }

    /// `start` and the directories below it, the shallowest first.
    pub(super) fn walk(&self, start: &str) -> impl Iterator<Item = String> + use<'_> {
        let mut queue = VecDeque::from([(start.to_owned(), 0)]);
        let visit = move || {
            let (directory, depth) = queue.pop_front()?;
            if depth < MAX_DEPTH {
                let below = |name| {
                    (format!("{directory}/{name}").trim_start_matches('/').to_owned(), depth + 1)
                };
                queue.extend(self.children(&directory).into_iter().map(below));
            }
            Some(directory)
        };
        std::iter::from_fn(visit).take(MAX_VISITS)
    }
}
