//! The types that the kernel programs and the agent share: the records in the ring buffer, the key
//! of the watch map, and the parameters that let one compiled object run on many kernels.
#![no_std]

use bytemuck::{Pod, Zeroable};

/// The size of the buffer for one cgroup directory name. The longest name that a runtime creates has
/// 145 bytes, and occurs when the runtime and kubelet use different cgroup drivers.
pub const NAME_LEN: usize = 160;
/// The size of the buffer for a process name. It equals the kernel's `TASK_COMM_LEN`.
pub const COMM_LEN: usize = 16;
/// A [`Path`] takes another name as long as it holds fewer than this many bytes.
pub const PATH_LEN: usize = 384;

/// The size of the buffer for the name of a cgroup's file.
pub const FILE_LEN: usize = 48;
/// A record carries the bytes of a write that has fewer than this many.
pub const TEXT_LEN: usize = 32;

/// A file's back-off ends when nobody has written it for this many nanoseconds.
pub const BACK_OFF_HOLD: u64 = 1_000_000_000;

/// The version of the records' layout and of the watch map's. An agent reads what an earlier one has
/// pinned only if this is the same, so raise it with every change to either.
pub const FORMAT: u32 = 1;

/// The log target of the kernel programs' diagnostics.
pub const LOG_TARGET: &str = "cgwarden_ebpf";

/// The values of `kind`, which is the first field of every record and tells its type.
pub mod kind {
    /// A [`Lifecycle`](super::Lifecycle): a directory was made in a watched cgroup.
    pub const CREATED: u32 = 1;
    /// A [`Lifecycle`](super::Lifecycle): a watched cgroup was removed.
    pub const REMOVED: u32 = 2;
    /// A [`Write`](super::Write).
    pub const WRITE: u32 = 3;
    /// A [`Write`](super::Write) that the kernel refused.
    pub const REFUSED_WRITE: u32 = 6;
    /// Only the kind: the agent itself has written no bytes, which shows that the program runs.
    pub const SELF_TEST: u32 = 7;
    /// A [`Victim`](super::Victim).
    pub const VICTIM: u32 = 4;
    /// An [`OomEnd`](super::OomEnd).
    pub const OOM_END: u32 = 5;
    /// Only the kind: a kprobe has stored a [`PendingWrite`](super::PendingWrite).
    pub const WRITE_BEGAN: u32 = 8;
    /// Only the kind: a canary program has seen the agent set its own name.
    pub const CANARY: u32 = 9;
    /// A [`Write`](super::Write) that the LSM program denied.
    pub const DENIED_WRITE: u32 = 10;
}

/// The indices in the map of counters.
pub mod counter {
    /// Other processes' successful writes to watched cgroups.
    pub const WRITTEN: u32 = 0;
    /// Their writes that the kernel refused.
    pub const REFUSED: u32 = 1;
    /// Their writes that the LSM program denied.
    pub const DENIED: u32 = 2;
    /// Those of all three that were merged into another record.
    pub const MERGED: u32 = 3;
    /// The agent's own writes that the LSM program has seen, which show that it runs.
    pub const OWN_WRITES: u32 = 4;
    /// The number of counters.
    pub const LEN: u32 = 5;
}

/// The values in the map of writers' cgroups. For a writer, the nearest marked cgroup above it counts.
pub mod mark {
    /// Processes in this cgroup may write.
    pub const ALLOW: u8 = 1;
    /// Processes in this cgroup may not write a denied file.
    pub const DENY: u8 = 2;
}

/// Identifies a cgroup directory. The inode number is not enough, because two v1 hierarchies can
/// use the same one.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct CgroupId {
    /// The hierarchy's id, as `/proc/self/cgroup` shows it. It is 0 on v2.
    pub hierarchy: u64,
    /// The directory's inode number.
    pub inode: u64,
}

impl CgroupId {
    /// The prefix length with which the map of watched cgroups matches a whole id.
    pub const BITS: u32 = 128;
}

/// A file of a cgroup, as the map of denied files has it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CgroupFile {
    /// The cgroup.
    pub cgroup: CgroupId,
    /// The file's name, padded with NULs.
    pub file: [u8; FILE_LEN],
}

impl CgroupFile {
    /// The prefix length with which the map of denied files matches a whole key.
    pub const BITS: u32 = 512;
}

/// Identifies a series of writes that can be merged: those to one file that have had the same result.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SeriesId {
    /// The kind of the series' records.
    pub kind: u32,
    /// The id of the file's hierarchy.
    pub hierarchy: u32,
    /// The file's inode number.
    pub inode: u64,
}

/// What the programs remember of a series of writes. Times are nanoseconds on the monotonic clock.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Series {
    /// The time of the last write.
    pub last_time: u64,
    /// The time at which the records so far would have been sent, at the highest steady rate.
    pub steady_time: u64,
    /// The ring buffer's producer position from before the last record.
    pub position: u64,
    /// A hash of that record's writer and bytes.
    pub signature: u64,
    /// How many writes have been merged in a back-off.
    pub merged: u64,
    /// The last writer's thread group id in the initial pid namespace.
    pub last_writer: u32,
    /// 1 if the last record has begun a back-off.
    pub is_in_back_off: u32,
}

/// A cgroup path as NUL-terminated names, the leaf first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Path {
    /// How many bytes of `names` are set.
    pub len: u32,
    /// 1 if the names reach the root, and 0 if the path was cut short.
    pub complete: u32,
    /// The names.
    pub names: [u8; PATH_LEN + NAME_LEN],
}

/// A process.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Process {
    /// The thread group id in the agent's pid namespace. For a process outside that, it is `host_pid`.
    pub pid: u32,
    /// The thread group id in the initial pid namespace, which the kernel's log uses.
    pub host_pid: u32,
    /// The name of the group's leader, NUL-terminated.
    pub comm: [u8; COMM_LEN],
}

/// A cgroup was made or removed.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Lifecycle {
    /// [`kind::CREATED`] or [`kind::REMOVED`].
    pub kind: u32,
    /// Unused.
    pub padding: u32,
    /// The watched cgroup: the parent of a new one, or the one that was removed.
    pub watched: CgroupId,
    /// The name of the directory that was made or removed, NUL-terminated.
    pub name: [u8; NAME_LEN],
}

/// Another process wrote to a file of a watched cgroup. The record may end with the last name of
/// `writer_cgroup`, so read it with [`Self::from_record`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Write {
    /// [`kind::WRITE`], [`kind::REFUSED_WRITE`] or [`kind::DENIED_WRITE`].
    pub kind: u32,
    /// The writer's user id.
    pub uid: u32,
    /// The time of the write, in nanoseconds on the monotonic clock.
    pub time: u64,
    /// The cgroup that was written to.
    pub cgroup: CgroupId,
    /// The file's name, NUL-terminated.
    pub file: [u8; FILE_LEN],
    /// What was written, NUL-terminated. It is empty if that is too long or not known. With fentry
    /// the file's handler has seen it first, and may have cut it short at a space or a newline.
    pub text: [u8; TEXT_LEN],
    /// The series that the write belongs to.
    pub series: SeriesId,
    /// The series' [`Series::merged`] so far.
    pub merged: u64,
    /// 1 if the series' further writes send no records, so that the agent has to look for them.
    pub begins_back_off: u64,
    /// The writer.
    pub writer: Process,
    /// The writer's parent.
    pub parent: Process,
    /// The cgroup that the writer runs in.
    pub writer_cgroup: Path,
}

impl Write {
    /// The length of a record without the names of the writer's cgroup.
    pub const HEAD_LEN: usize = size_of::<Self>() - (PATH_LEN + NAME_LEN);

    /// Returns whether a record of any kind is a write that begins a back-off.
    pub fn begins_back_off(record: &[u8]) -> bool {
        let kinds = [kind::WRITE, kind::REFUSED_WRITE, kind::DENIED_WRITE].map(u32::to_ne_bytes);
        let flag = record.get(core::mem::offset_of!(Self, begins_back_off)..);
        record.first_chunk().is_some_and(|kind| kinds.contains(kind))
            && flag.and_then(<[u8]>::first_chunk) == Some(&1_u64.to_ne_bytes())
    }

    /// Returns `None` if the record is too short or too long.
    pub fn from_record(record: &[u8]) -> Option<Self> {
        let mut write = Self::zeroed();
        bytemuck::bytes_of_mut(&mut write).get_mut(..record.len())?.copy_from_slice(record);
        (record.len() >= Self::HEAD_LEN).then_some(write)
    }
}

/// A write that a kprobe has seen begin, and whose return has not been seen.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PendingWrite {
    /// [`kind::WRITE`] or [`kind::SELF_TEST`].
    pub kind: u32,
    /// Unused.
    pub padding: u32,
    /// When the write began, in nanoseconds on the monotonic clock.
    pub time: u64,
    /// The cgroup that is written to.
    pub cgroup: CgroupId,
    /// The file's name, NUL-terminated.
    pub file: [u8; FILE_LEN],
    /// See [`Write::text`].
    pub text: [u8; TEXT_LEN],
    /// The file's inode number.
    pub inode: u64,
}

/// The OOM killer killed a process.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Victim {
    /// [`kind::VICTIM`].
    pub kind: u32,
    /// The process that was killed.
    pub process: Process,
    /// Unused.
    pub padding: u32,
    /// An id that all victims of one run of the OOM killer share.
    pub incident: u64,
    /// 1 if only the NUMA nodes of a cpuset or a memory policy ran out of memory.
    pub is_numa: u64,
    /// The victim's memory cgroup.
    pub cgroup: Path,
    /// The cgroup whose limit was hit. The path is empty and not complete if the node ran out of memory.
    pub limited: Path,
}

/// A run of the OOM killer is over.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct OomEnd {
    /// [`kind::OOM_END`].
    pub kind: u32,
    /// Unused.
    pub padding: u32,
    /// See [`Victim::incident`].
    pub incident: u64,
}

/// Facts about the running kernel and agent, set at load time.
///
/// Rust has no CO-RE, so the agent reads each `struct_field` offset from the kernel's BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[expect(missing_docs, reason = "each offset is named after its struct and field")]
pub struct Parameters {
    /// The device of the agent's pid namespace.
    pub pid_namespace_device: u64,
    /// The inode of the agent's pid namespace.
    pub pid_namespace_inode: u64,
    /// The agent's pid in that namespace.
    pub agent_pid: u32,
    /// 1 if `mark_victim` passes a task, 0 if it passes a pid.
    pub victim_is_task: u32,
    /// 1 if the program on `__oom_kill_process` is attached.
    pub sees_kills: u32,
    /// The offset in a `css_set` of the pointer to the memory controller's state.
    pub css_set_memory: u32,
    /// The offset in a `css_set` of the pointer that leads to the cgroup reported for a writer. That is
    /// its memory cgroup on v1, and its only cgroup on v2.
    pub css_set_home: u32,
    /// The offset in `pt_regs` of the register with a function's first argument.
    pub first_argument: u32,
    /// The same for its second argument.
    pub second_argument: u32,
    /// The same for its third argument.
    pub third_argument: u32,
    /// The same for its return value.
    pub return_value: u32,
    /// The offset in a `pid_namespace` of its inode number.
    pub pid_namespace_inum: u32,
    pub cgroup_kn: u32,
    pub cgroup_root: u32,
    pub cgroup_root_hierarchy_id: u32,
    pub css_cgroup: u32,
    pub file_inode: u32,
    pub inode_private: u32,
    pub inode_super_block: u32,
    pub kernfs_node_id: u32,
    pub kernfs_node_name: u32,
    pub kernfs_node_parent: u32,
    pub kernfs_node_priv: u32,
    pub kernfs_open_file_kn: u32,
    pub mem_cgroup_css: u32,
    pub oom_control_constraint: u32,
    pub oom_control_memcg: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub super_block_magic: u32,
    pub task_cgroups: u32,
    pub task_comm: u32,
    pub task_group_leader: u32,
    pub task_real_parent: u32,
    pub task_tgid: u32,
    pub task_thread_pid: u32,
    pub upid_ns: u32,
    /// Unused.
    pub padding: u32,
}

// The agent drops a record of the wrong size. After changing one, raise `FORMAT` and run
// `cargo xtask build-ebpf`.
const _: () = assert!(size_of::<Lifecycle>() == 184);
const _: () = assert!(size_of::<Write>() == 744);
const _: () = assert!(size_of::<Victim>() == 1152);
const _: () = assert!(size_of::<OomEnd>() == 16);
