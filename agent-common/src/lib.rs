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
    /// A [`Write`](super::Write) of no bytes by the agent itself, which shows that the program runs.
    pub const SELF_TEST: u32 = 7;
    /// A [`Victim`](super::Victim).
    pub const VICTIM: u32 = 4;
    /// An [`OomEnd`](super::OomEnd).
    pub const OOM_END: u32 = 5;
    /// Only the kind: a kprobe has stored a [`PendingWrite`](super::PendingWrite).
    pub const WRITE_BEGAN: u32 = 8;
    /// Only the kind: a canary program has seen the agent set its own name.
    pub const CANARY: u32 = 9;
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

/// Another process wrote to a file of a watched cgroup.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Write {
    /// [`kind::WRITE`], [`kind::REFUSED_WRITE`] or [`kind::SELF_TEST`].
    pub kind: u32,
    /// The writer's user id.
    pub uid: u32,
    /// The time of the write, in nanoseconds on the monotonic clock.
    pub time: u64,
    /// The cgroup that was written to.
    pub cgroup: CgroupId,
    /// The file's name, NUL-terminated.
    pub file: [u8; 48],
    /// The writer.
    pub writer: Process,
    /// The writer's parent.
    pub parent: Process,
    /// The cgroup that the writer runs in.
    pub writer_cgroup: Path,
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
    pub file: [u8; 48],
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
    pub task_cgroups: u32,
    pub task_comm: u32,
    pub task_group_leader: u32,
    pub task_real_parent: u32,
    pub task_tgid: u32,
    pub task_thread_pid: u32,
    pub upid_ns: u32,
}

// The agent drops a record of the wrong size. After changing one, run `cargo xtask build-ebpf`.
const _: () = assert!(size_of::<Lifecycle>() == 184);
const _: () = assert!(size_of::<Write>() == 680);
const _: () = assert!(size_of::<Victim>() == 1152);
const _: () = assert!(size_of::<OomEnd>() == 16);
