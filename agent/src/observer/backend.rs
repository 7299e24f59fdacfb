//! The interface that the eBPF and inotify observers share.

use std::{io, os::fd::BorrowedFd, path::Path};

use cgwarden_common::CgroupId;

use super::{choice::Choice, event::Event};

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
}
