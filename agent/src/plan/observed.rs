//! What was read from the files of one cgroup.

use cgwarden_model::setting::{BySetting, File, Key, Reading, Value};

/// What was read of one cgroup before a decision.
#[derive(Debug, Default)]
pub struct Observed {
    /// The files of the cgroup's own directory, and then those of crun's child if there is one.
    pub dirs: Vec<BySetting<Reading>>,
    /// What is in use, for the limits that are about to be lowered.
    pub usage: BySetting<Usage>,
    /// The parent's files, where they bound what the kernel accepts.
    pub parent: BySetting<Reading>,
    /// Each ancestor's directory and value, the nearest first. A plain repair does not read them.
    pub ancestors: BySetting<Vec<(String, Value)>>,
}

/// How much of a limited resource is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub total: u64,
    /// The total without the page cache that is clean and not mapped.
    pub working_set: u64,
    /// Whether the kernel lacks `memory.reclaim`. This is only looked up where it would be needed.
    pub reclaims_through_high: bool,
}

impl Observed {
    /// Returns the value in the cgroup's own directory.
    pub fn found(&self, key: &Key) -> Option<&Value> {
        self.dirs.first()?.get(key)?.value()
    }

    /// Takes the cpuset of crun's child for that of the scope above it. On cgroup v1, crun before 1.11
    /// leaves the scope all of the pod's CPUs, and cannot widen the child's cpuset beyond the scope's.
    pub fn use_childs_cpuset(&mut self, key: &Key) {
        let [own, child] = &mut self.dirs[..] else { return };
        let set = child.get(key).filter(|reading| {
            reading.value().and_then(Value::ids).is_some_and(|ids| !ids.is_empty())
        });
        if let Some(set) = set {
            own.insert(key.clone(), set.clone());
        }
    }

    /// Returns the name that the weight has on this node, with its value.
    pub(super) fn weight(&self, dir: usize) -> Option<(File, &Value)> {
        let files = [File::CpuWeight, File::CpuShares];
        files.into_iter().find_map(|file| Some((file, self.found_at(dir, file)?)))
    }

    pub(super) fn found_at(&self, dir: usize, file: File) -> Option<&Value> {
        self.dirs.get(dir)?.get(&file.into())?.value()
    }

    /// Returns the index and value of each directory that has the file with another value than `desired`.
    pub fn differing<'a>(
        &'a self,
        key: &'a Key,
        desired: &'a Value,
        page_size: u64,
    ) -> impl Iterator<Item = (usize, &'a Value)> {
        let dirs = self.dirs.iter().enumerate();
        let values = dirs.filter_map(|(dir, files)| Some((dir, files.get(key)?.value()?)));
        values.filter(move |(_, found)| !key.file.is_met(desired, found, page_size))
    }
}
