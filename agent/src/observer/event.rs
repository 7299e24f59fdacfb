//! The events that an observer reports.

use std::time::Duration;

use cgwarden_common::CgroupId;
use cgwarden_model::identity::{Process, Writer};

/// Something that happened in the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A directory was created in a watched cgroup.
    Created { parent: CgroupId, name: String },
    /// A watched cgroup was removed.
    Removed(CgroupId),
    /// A file of a watched cgroup changed. Only the eBPF observer knows more than the file.
    Written {
        cgroup: CgroupId,
        file: String,
        /// The end of the write, on the monotonic clock.
        time: Option<Duration>,
        writer: Option<Writer>,
        /// What was written, if that is short.
        text: Option<String>,
    },
    /// The LSM program has denied this many writes to a file.
    WriteDenied { cgroup: CgroupId, file: String, writer: Option<Writer>, count: u64 },
    /// A kprobe has seen a write begin. The kernel may skip its return, so lost events must be counted.
    WriteBegan,
    /// The kernel refused another process's write to a watched cgroup. Only the eBPF observer sees
    /// this. The writer's cgroup is given as directory names from the root down.
    WriteRefused { cgroup: CgroupId, file: String, writer_cgroup: Vec<String> },
    /// The OOM killer killed a process. Its cgroup need not be watched.
    Killed {
        /// An id that all victims of one run of the OOM killer share.
        incident: u64,
        victim: Process,
        /// The victim's cgroup, as directory names from the root down.
        cgroup: Vec<String>,
        /// The cgroup whose limit was hit, or `None` if the node ran out of memory.
        limited: Option<Vec<String>>,
        /// Whether only the NUMA nodes of a cpuset or a memory policy ran out of memory.
        is_numa: bool,
    },
    /// A run of the OOM killer has ended, so no more victims will be reported for `incident`.
    KillsEnded { incident: u64 },
    /// The OOM killer killed a process, but the observer does not know in which cgroup.
    KilledSomewhere,
}
