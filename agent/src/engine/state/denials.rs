//! The files whose foreign writes the kernel is to deny, and whether it does.

use std::collections::HashMap;

use cgwarden_common::CgroupId;
use cgwarden_model::{identity::ManagedId, setting::File};

#[derive(Default)]
pub struct Denials {
    by_id: HashMap<ManagedId, Denied>,
    /// What the kernel has not been told yet.
    changes: Vec<DenialChange>,
    /// Whether the LSM program runs, or why not. This is `None` while no policy asks for it.
    outcome: Option<Result<(), String>>,
}

#[derive(Default, PartialEq, Eq)]
struct Denied {
    /// The cgroup's directories in every hierarchy.
    cgroups: Vec<CgroupId>,
    files: Vec<File>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct DenialChange {
    pub cgroup: CgroupId,
    pub file: File,
    pub is_denied: bool,
}

impl Denied {
    /// Returns the changes for the files that this has and `other` has not.
    fn beyond(&self, other: &Self, is_denied: bool) -> impl Iterator<Item = DenialChange> {
        let in_cgroup = move |&cgroup| {
            self.files.iter().map(move |&file| DenialChange { cgroup, file, is_denied })
        };
        let all = self.cgroups.iter().flat_map(in_cgroup);
        all.filter(|one| !other.cgroups.contains(&one.cgroup) || !other.files.contains(&one.file))
    }
}

impl Denials {
    /// Replaces the denied files of a cgroup.
    pub fn set(&mut self, id: &ManagedId, cgroups: &[CgroupId], files: Vec<File>) {
        if files.is_empty() && self.by_id.is_empty() {
            return;
        }
        let (old, new) =
            (self.by_id.remove(id).unwrap_or_default(), Denied { cgroups: cgroups.into(), files });
        self.changes.extend(old.beyond(&new, false).chain(new.beyond(&old, true)));
        if !new.files.is_empty() {
            self.by_id.insert(id.clone(), new);
        }
    }

    pub fn remove(&mut self, id: &ManagedId) {
        self.set(id, &[], Vec::new());
    }

    pub fn has_files_of(&self, id: &ManagedId) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn take_changes(&mut self) -> Vec<DenialChange> {
        std::mem::take(&mut self.changes)
    }

    pub fn outcome(&self) -> Option<&Result<(), String>> {
        self.outcome.as_ref()
    }

    /// Replaces the outcome, and returns whether it has changed.
    pub fn set_outcome(&mut self, outcome: Option<Result<(), String>>) -> bool {
        std::mem::replace(&mut self.outcome, outcome) != self.outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Ledger;

    #[test]
    fn only_differences_reach_the_kernel_and_nothing_outlasts_its_cgroup() {
        let ((_, _, id), mut denials) = (Ledger::example(), Denials::default());
        let cgroup = CgroupId { hierarchy: 0, inode: 1 };
        let change = |file, is_denied| DenialChange { cgroup, file, is_denied };
        denials.set(&id, &[cgroup], vec![File::CpuMax]);
        denials.set(&id, &[cgroup], vec![File::CpuMax, File::PidsMax]);
        assert_eq!(
            denials.take_changes(),
            [change(File::CpuMax, true), change(File::PidsMax, true)]
        );
        denials.remove(&id);
        assert_eq!(
            denials.take_changes(),
            [change(File::CpuMax, false), change(File::PidsMax, false)]
        );
        assert!(!denials.has_files_of(&id));
    }
}
