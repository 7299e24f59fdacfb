//! Kernel events as one stream. They only say what to look at again.

mod btf;
mod ebpf;
mod inotify;
mod kmsg;
mod programs;

use std::{io, os::fd::BorrowedFd, path::Path, time::Duration};

use cgwarden_common::CgroupId;

pub use self::{btf::KERNEL_BTF, ebpf::Ebpf, inotify::Inotify};
use cgwarden_model::identity::{Process, Writer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A directory was made in a watched cgroup.
    Created { parent: CgroupId, name: String },
    /// A watched cgroup was removed.
    Removed(CgroupId),
    /// A file of a watched cgroup changed. `time` is on the monotonic clock.
    Written { cgroup: CgroupId, file: String, time: Option<Duration>, writer: Option<Writer> },
    /// The OOM killer killed a process, in any cgroup. Paths are names from the root down.
    Killed {
        incident: u64,
        victim: Process,
        cgroup: Vec<String>,
        /// The cgroup whose limit was hit; `None` if the node ran out of memory.
        limited: Option<Vec<String>>,
    },
    /// That run of the OOM killer has no more victims.
    KillsEnded { incident: u64 },
    /// The OOM killer killed a process in a cgroup that is not known.
    KilledSomewhere,
}

/// A source of [`Event`]s.
pub trait Observer: Send {
    /// `ebpf` or `inotify`.
    fn backend(&self) -> &'static str;

    /// These turn readable when there are events.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    fn watch(&mut self, id: CgroupId, path: &Path) -> io::Result<()>;

    fn unwatch(&mut self, id: CgroupId);

    /// Appends a batch of events, without waiting. True if more may be left.
    fn poll(&mut self, events: &mut Vec<Event>) -> bool;

    /// How many events were lost so far. An overflow of unknown size counts as one.
    fn lost(&mut self) -> u64;
}

/// How many events one poll takes, so that a flood cannot keep the repairs from running.
const BATCH: usize = 1024;
