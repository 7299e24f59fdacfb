//! Looks at an agent's pins, and removes them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use aya::programs::{
    links::{FdLink, PinnedLink},
    loaded_programs,
};

use super::{agent::Agent, until};

impl Agent {
    /// Returns the directory of each observer that is pinned.
    pub fn pins(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.pin_dir()).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// Returns the ids of the programs whose links are pinned in a directory. There is at least one.
    pub fn programs_pinned_in(directory: &Path) -> Vec<u32> {
        let program = |path: PathBuf| {
            let is_map = path.file_name()?.to_str()?.starts_with(char::is_uppercase);
            let link = FdLink::from(PinnedLink::from_pin(path).ok().filter(|_| !is_map)?);
            Some(link.info().unwrap().program_id())
        };
        let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        let ids: Vec<_> = paths.filter_map(program).collect();
        assert!(!ids.is_empty());
        ids
    }

    /// Waits until the kernel has none of these programs.
    pub fn expect_unloaded(ids: &[u32]) {
        until("the programs to go", || {
            loaded_programs().flatten().all(|one| !ids.contains(&one.id()))
        });
    }

    /// Removes the pins of an agent that has ended, and waits until its programs are gone.
    pub fn unpin(&self) {
        let ids: Vec<_> =
            self.pins().iter().flat_map(|pins| Self::programs_pinned_in(pins)).collect();
        fs::remove_dir_all(self.pin_dir()).unwrap();
        Self::expect_unloaded(&ids);
    }
}
