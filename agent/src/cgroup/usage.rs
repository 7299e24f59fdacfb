//! What a cgroup uses, and what the OOM killer did to it.

use cgwarden_model::setting::{Controller, File};

use super::{Tree, files::entry};

impl Tree {
    /// How much is in use of what `file` limits. `None` if it limits nothing that can be held.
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
        self.of(file.controller())?.number(directory, &name)
    }

    /// How much of [`Self::usage`] is page cache that the kernel drops first.
    pub fn inactive_cache(&self, directory: &str, file: File) -> Option<u64> {
        let name = match file {
            File::MemoryMax | File::MemoryHigh => "inactive_file",
            File::MemoryLimit | File::Memsw => "total_inactive_file",
            _ => return None,
        };
        self.of(Controller::Memory)?.entry(directory, "memory.stat", name)
    }

    /// Microseconds of CPU time, bandwidth periods, and those of them that were throttled.
    pub fn cpu_time(&self, directory: &str) -> (Option<u64>, u64, u64) {
        let text = self.of(Controller::Cpu).and_then(|cpu| cpu.read(directory, "cpu.stat").ok());
        let stat = |name| entry(text.as_ref()?, name);
        let on_v1 = || {
            self.hierarchies
                .iter()
                .find_map(|any| any.number(directory, "cpuacct.usage"))
                .map(|nanos| nanos / 1000)
        };
        (
            stat("usage_usec").or_else(on_v1),
            stat("nr_periods").unwrap_or(0),
            stat("nr_throttled").unwrap_or(0),
        )
    }

    pub fn swap(&self, directory: &str) -> Option<u64> {
        self.usage(directory, File::SwapMax)
            .or_else(|| self.of(Controller::Memory)?.entry(directory, "memory.stat", "total_swap"))
    }

    /// For CPU, memory and IO, the percentage of the last 10 s in which some process had to wait.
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

    /// The kernel's count of OOM kills in a container.
    pub fn oom_kills(&self, levels: &[String]) -> Option<u64> {
        let memory = self.of(Controller::Memory)?;
        if memory.is_v1 {
            // On v1 a count does not include the children's.
            levels.iter().map(|level| memory.entry(level, "memory.oom_control", "oom_kill")).sum()
        } else {
            memory.entry(levels.first()?, "memory.events", "oom_kill")
        }
    }

    /// Whether this cgroup's own limit has ever made the OOM killer run. v1 does not say.
    pub fn has_hit_own_limit(&self, directory: &str) -> bool {
        let memory = self.of(Controller::Memory);
        memory.and_then(|memory| memory.entry(directory, "memory.events.local", "oom")) > Some(0)
    }
}
