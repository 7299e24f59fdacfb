//! The interface that the eBPF and inotify observers share.

use std::{io, os::fd::BorrowedFd, path::Path};

use cgwarden_common::CgroupId;

use super::{choice::Choice, denial::WriterMarks, event::Event};
use crate::clock::Time;

/// One poll stops after about this many events, so that a flood of them cannot starve the repairs.
pub(super) const BATCH: usize = 1024;

/// A source of [`Event`]s.
pub trait Observer: Send {
    /// Returns how each feature sees its events. An observer that is part of another has no choices.
    fn choices(&self) -> &[Choice] {
        &[]
    }

    /// Returns the file descriptors that become readable when [`Self::poll`] has work to do.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Starts to report events for the cgroup whose directory is `path`.
    fn watch(&mut self, id: CgroupId, path: &Path) -> io::Result<()>;

    /// Stops reporting events for a cgroup. It does nothing if the cgroup is not watched.
    fn unwatch(&mut self, id: CgroupId);

    /// Appends a batch of events without blocking. Returns `true` if more events may be waiting.
    fn poll(&mut self, events: &mut Vec<Event>) -> bool;

    /// Returns how many events have been lost so far. An overflow of unknown size counts as one.
    fn lost(&mut self) -> u64;

    /// Returns the writes that were seen before their cgroups were watched, as during a restart.
    fn take_earlier_writes(&mut self) -> Vec<Event> {
        Vec::new()
    }

    /// Returns when [`Self::collect_merged`] is due. That is `None` unless a file is being flooded.
    fn merged_due(&self) -> Option<Time> {
        None
    }

    /// Appends an event for each file whose writes have been merged since the last call.
    fn collect_merged(&mut self, _events: &mut Vec<Event>) {}

    /// Returns the counts of other processes' writes, if the observer has them.
    fn write_counts(&self) -> Option<WriteCounts> {
        None
    }

    /// Returns the means to deny writes, which only the eBPF observer has.
    fn denier(&mut self) -> Option<&mut dyn Denier> {
        None
    }
}

/// Other processes' writes to watched cgroups since the agent started, by their result.
#[derive(Clone, Copy, Debug)]
pub struct WriteCounts {
    pub written: u64,
    pub refused: u64,
    pub denied: u64,
    /// Those of all three that have had no record of their own.
    pub merged: u64,
}

/// Has the kernel deny writes to some files, depending on the writer's cgroup.
pub trait Denier {
    /// Adds a file to those whose writes are denied, or takes it away.
    fn set_denied(&mut self, cgroup: CgroupId, file: &str, is_denied: bool) -> io::Result<()>;

    /// Starts to deny, or goes on with other marks. `write` makes a harmless write to a cgroup
    /// file for the self-test, and returns whether it could. After an error, call [`Self::stop`].
    fn start(&mut self, marks: WriterMarks, write: &dyn Fn() -> bool) -> Result<(), String>;

    /// Lets every write through.
    fn stop(&mut self);
}
