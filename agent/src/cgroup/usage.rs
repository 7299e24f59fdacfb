//! What a cgroup uses, and what the OOM killer did to it.

use cgwarden_model::setting::{Controller, File};

use super::{
    hierarchy::{entry, read_whole},
    tree::Tree,
};

impl Tree {
    /// Returns how much is in use of the resource that `file` limits. A file that limits a rate,
    /// such as `cpu.max`, has no such amount.
    pub fn usage(&self, directory: &str, file: File) -> Option<u64> {
        let name = match file {
            File::MemoryMax | File::MemoryHigh => "memory.current".into(),
            File::MemoryLimit => "memory.usage_in_bytes".into(),
            File::Memsw => "memory.memsw.usage_in_bytes".into(),
            File::SwapMax | File::SwapHigh => "memory.swap.current".into(),
            File::PidsMax => "pids.current".into(),
            File::HugetlbMax(size) => format!("hugetlb.{size}.current"),
            File::HugetlbRsvdMax(size) => format!("hugetlb.{size}.rsvd.current"),
            File::HugetlbLimit(size) => format!("hugetlb.{size}.usage_in_bytes"),
            File::HugetlbRsvdLimit(size) => format!("hugetlb.{size}.rsvd.usage_in_bytes"),
            _ => return None,
        };
        let opened = self.of(file.controller())?.open_usage(directory, name).ok()?;
        read_whole(&opened).ok()?.trim().parse().ok()
    }

    /// Returns how much of [`Self::usage`] is page cache that the kernel can drop at once. Dirty
    /// pages have to be written first, and mapped ones would be read again.
    pub fn clean_cache(&self, directory: &str, file: File) -> Option<u64> {
        let (cache, busy) = match file {
            File::MemoryMax | File::MemoryHigh => {
                (["active_file", "inactive_file"], ["file_dirty", "file_writeback", "file_mapped"])
            }
            File::MemoryLimit | File::Memsw => (
                ["total_active_file", "total_inactive_file"],
                ["total_dirty", "total_writeback", "total_mapped_file"],
            ),
            _ => return None,
        };
        self.cache_without(directory, &cache, &busy)
    }

    /// Returns the clean page cache on v2, with the mapped pages that [`Self::clean_cache`] leaves out.
    pub fn clean_cache_with_mapped(&self, directory: &str) -> Option<u64> {
        let (cache, busy) = (["active_file", "inactive_file"], ["file_dirty", "file_writeback"]);
        self.cache_without(directory, &cache, &busy)
    }

    /// Returns the sum of the `cache` entries of `memory.stat`, less that of the `busy` ones.
    fn cache_without(&self, directory: &str, cache: &[&str], busy: &[&str]) -> Option<u64> {
        let text = self.of(Controller::Memory)?.read(directory, "memory.stat").ok()?;
        let sum = |names: &[&str]| names.iter().filter_map(|name| entry(&text, name)).sum::<u64>();
        Some(sum(cache).saturating_sub(sum(busy)))
    }

    /// Returns how much of [`Self::usage`] is page cache that has not been used lately.
    pub fn inactive_cache(&self, directory: &str, file: File) -> Option<u64> {
        let name = match file {
            File::MemoryMax | File::MemoryHigh => "inactive_file",
            File::MemoryLimit | File::Memsw => "total_inactive_file",
            _ => return None,
        };
        self.of(Controller::Memory)?.entry(directory, "memory.stat", name)
    }

    pub fn swap(&self, directory: &str) -> Option<u64> {
        self.usage(directory, File::SwapMax)
            .or_else(|| self.of(Controller::Memory)?.entry(directory, "memory.stat", "total_swap"))
    }

    /// Returns the percentage of the last 10 s in which some process waited for CPU, memory and IO.
    pub fn pressure(&self, directory: &str) -> [Option<f64>; 3] {
        ["cpu.pressure", "memory.pressure", "io.pressure"].map(|name| {
            let text = self
                .hierarchies
                .iter()
                .find(|hierarchy| !hierarchy.is_v1)?
                .read(directory, name)
                .ok()?;
            text.strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()
        })
    }

    /// Returns the kernel's count of OOM kills in a cgroup and below it, and from Linux 5.17 on that
    /// of the group kills.
    pub fn oom_kills(&self, directory: &str) -> Option<(u64, Option<u64>)> {
        let memory = self.of(Controller::Memory)?;
        if memory.is_v1 {
            // On v1 a count does not include the children's.
            let count = |directory: &str| memory.entry(directory, "memory.oom_control", "oom_kill");
            let below = memory.walk(directory).skip(1).filter_map(|child| count(&child));
            return Some((count(directory)? + below.sum::<u64>(), None));
        }
        let events = memory.read(directory, "memory.events").ok()?;
        Some((entry(&events, "oom_kill")?, entry(&events, "oom_group_kill")))
    }

    /// Whether an OOM kill in this cgroup takes all of its processes.
    pub fn kills_as_group(&self, directory: &str) -> bool {
        let memory = self.of(Controller::Memory);
        memory.and_then(|memory| memory.number(directory, "memory.oom.group")) == Some(1)
    }

    /// Returns a directory and those below it.
    pub fn subtree(&self, directory: &str) -> impl Iterator<Item = String> {
        self.anchor().walk(directory)
    }

    /// Whether this cgroup's own limit has ever made the OOM killer run. v1 does not say.
    pub fn has_hit_own_limit(&self, directory: &str) -> bool {
        let memory = self.of(Controller::Memory);
        memory.and_then(|memory| memory.entry(directory, "memory.events.local", "oom")) > Some(0)
    }
}
