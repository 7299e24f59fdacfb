//! Finds the directories of pods and containers. Only this file can make a [`ManagedDir`].

use std::{fmt, ops::Deref, path::PathBuf, sync::Arc};

use cgwarden_common::CgroupId;
use cgwarden_model::{
    identity::{ContainerId, PodPath, PodUid, TierPath},
    setting::Controller,
};

use super::tree::{Tree, is_kubepods};

/// Kubelet and the runtimes make no cgroup deeper than this, even on a node that runs in a container.
/// Anything below belongs to a workload, which could otherwise make each search as long as it likes.
const MAX_SEARCH_DEPTH: usize = 12;

/// A directory that the agent may change: one that kubelet named after a pod's uid, that of a
/// container in it, or a QoS tier. It is never the root or a system slice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ManagedDir(Arc<str>);

impl Deref for ManagedDir {
    type Target = str;

    /// Returns the path below the cgroup root, without a leading `/`.
    fn deref(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
impl ManagedDir {
    pub fn example(path: &str) -> Self {
        Self(path.into())
    }
}

/// Prints the path with a leading `/`, as `/proc/PID/cgroup` does.
impl fmt::Display for ManagedDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.0)
    }
}

/// One directory in one hierarchy, as the observer watches it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchTarget {
    pub id: CgroupId,
    pub path: PathBuf,
}

impl Tree {
    pub fn exists(&self, directory: &str) -> bool {
        self.anchor().inode(directory).is_some()
    }

    /// Returns the directory in each hierarchy that has it, apart from hierarchies without settings.
    pub fn watch_targets(&self, directory: &str) -> impl Iterator<Item = WatchTarget> {
        self.hierarchies
            .iter()
            .filter(|hierarchy| {
                !hierarchy.controllers.is_empty() || hierarchy.id == self.anchor_id()
            })
            .filter_map(move |hierarchy| {
                let id = CgroupId { hierarchy: hierarchy.id, inode: hierarchy.inode(directory)? };
                Some(WatchTarget { id, path: hierarchy.path.join(directory) })
            })
    }

    /// Searches the whole tree for a pod, so that it works for either driver and any kubelet cgroup root.
    pub fn find_pod(&self, uid: &PodUid) -> Option<PodPath> {
        self.search().find_map(|directory| PodPath::new(&directory, uid).ok())
    }

    /// Returns the cgroup of all pods, under whichever root kubelet has.
    pub fn find_kubepods(&self) -> Option<String> {
        self.search().find(|directory| is_kubepods(directory))
    }

    /// Returns the controllers that the children of a directory lack.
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

    /// Returns the container's directory, followed by crun's child `subgroup` if there is one.
    pub fn find_container(
        &self,
        pod: &PodPath,
        id: &ContainerId,
        subgroup: &str,
    ) -> Vec<ManagedDir> {
        let mut names = self.anchor().children(pod.as_str()).into_iter();
        let Some(name) = names.find(|name| ContainerId::in_directory_name(name) == id.as_str())
        else {
            return Vec::new();
        };
        self.container_at(&ManagedDir(format!("{}/{name}", pod.as_str()).into()), id, subgroup)
    }

    /// Does the same for a container whose directory has been found before, without listing its pod's.
    pub fn container_at(
        &self,
        own: &ManagedDir,
        id: &ContainerId,
        subgroup: &str,
    ) -> Vec<ManagedDir> {
        // A directory that something is mounted on is listed, but cannot be opened.
        if !self.exists(own) {
            return Vec::new();
        }
        // crun makes no child under a bare id, so a child of that name would be the workload's own.
        // A pod's annotation gives the name, so it must not lead anywhere else.
        let is_child = !matches!(subgroup, "" | "." | "..") && !subgroup.contains('/');
        let child = if own.rsplit('/').next() != Some(id.as_str()) && is_child {
            self.existing(format!("{}/{subgroup}", &**own))
        } else {
            None
        };
        [own.clone()].into_iter().chain(child).collect()
    }

    /// Returns the pod's directory, if it exists.
    pub fn pod_dir(&self, path: &PodPath) -> Option<ManagedDir> {
        self.existing(path.as_str().into())
    }

    /// Returns the tier's directory, if it exists.
    pub fn tier_dir(&self, path: &TierPath) -> Option<ManagedDir> {
        self.existing(path.as_str().into())
    }

    fn existing(&self, directory: String) -> Option<ManagedDir> {
        self.exists(&directory).then(|| ManagedDir(directory.into()))
    }

    /// Searches the whole tree for a container that is not under its pod. The agent never writes there.
    pub fn find_stray(&self, id: &ContainerId) -> Option<String> {
        let is_it = |directory: &String| {
            directory.rsplit('/').next().map(ContainerId::in_directory_name) == Some(id.as_str())
        };
        self.search().find(is_it)
    }

    /// Returns the directories that kubelet or a runtime could have made, the shallowest first.
    fn search(&self) -> impl Iterator<Item = String> {
        let is_in_reach = |directory: &String| directory.split('/').count() <= MAX_SEARCH_DEPTH;
        self.anchor().walk("").take_while(is_in_reach)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_search_stops_above_the_depths_that_only_workloads_reach() {
        for (depth, is_found) in [(MAX_SEARCH_DEPTH, true), (MAX_SEARCH_DEPTH + 1, false)] {
            let root = tempfile::tempdir().unwrap();
            fs::write(root.path().join("cgroup.controllers"), "").unwrap();
            let deepest = "nested/".repeat(depth - 1) + "kubepods";
            fs::create_dir_all(root.path().join(&deepest)).unwrap();
            let tree = Tree::open(Some(root.path())).unwrap();
            assert_eq!(tree.find_kubepods().is_some(), is_found);
            // A container's own cgroups count at any depth.
            assert_eq!(tree.subtree("nested").last(), Some(deepest));
        }
    }
}
