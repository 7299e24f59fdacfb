//! Whether a cgroup is in use, and the removal of one that a runtime left behind.

use nix::{
    errno::Errno,
    fcntl::OFlag,
    unistd::{self, UnlinkatFlags},
};

use super::{discovery::ManagedDir, tree::Tree};

impl Tree {
    /// Returns the processes in a cgroup and below it.
    pub fn processes(&self, directory: &str) -> impl Iterator<Item = u32> {
        self.anchor().walk(directory).flat_map(|directory| {
            let text = self.anchor().read(&directory, "cgroup.procs").unwrap_or_default();
            text.lines().filter_map(|line| line.parse().ok()).collect::<Vec<_>>()
        })
    }

    pub fn is_populated(&self, directory: &str) -> bool {
        match self.anchor().entry(directory, "cgroup.events", "populated") {
            Some(populated) => populated == 1,
            None => self.processes(directory).next().is_some(),
        }
    }

    /// Removes a container's empty cgroup from every hierarchy. Returns false if it was gone already.
    ///
    /// The kernel refuses to remove a cgroup that has a process.
    pub fn remove(&self, directory: &ManagedDir) -> nix::Result<bool> {
        if self.is_populated(directory) {
            return Err(Errno::EBUSY);
        }
        let mut removed = false;
        for hierarchy in &self.hierarchies {
            for directory in hierarchy.walk(directory).collect::<Vec<_>>().iter().rev() {
                let (parent, name) = directory.rsplit_once('/').ok_or(Errno::EINVAL)?;
                let parent = hierarchy.open(parent, "", OFlag::O_DIRECTORY);
                match parent
                    .and_then(|parent| unistd::unlinkat(parent, name, UnlinkatFlags::RemoveDir))
                {
                    Ok(()) => removed = true,
                    Err(Errno::ENOENT) => {}
                    Err(errno) => return Err(errno),
                }
            }
        }
        Ok(removed)
    }
}
