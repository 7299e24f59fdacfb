//! Reads kernel structures through offsets that the agent supplies.
//!
//! Every read goes through a probing helper, which fails instead of faulting. A failed read gives
//! zero, and a read through a zero pointer fails too, so only the end of a chain needs a check.

use aya_ebpf::{
    EbpfContext, Global,
    bindings::bpf_pidns_info,
    helpers::{
        bpf_probe_read_kernel,
        generated::{bpf_get_current_task, bpf_get_ns_current_pid_tgid, bpf_probe_read_kernel_str},
    },
};
use cgwarden_common::{CgroupId, NAME_LEN, PATH_LEN, Parameters, Path, Process};

use crate::diagnostics;

/// The largest number of steps that a walk towards the root cgroup takes.
const MAX_DEPTH: usize = 16;
/// The agent's pid namespace is looked for among this many, from the host's inwards.
const MAX_PID_LEVEL: u32 = 4;
/// A `struct upid` holds a number and then a pointer to the namespace in which it counts.
const UPID_SIZE: u32 = 16;

#[unsafe(no_mangle)]
// SAFETY: `Parameters` is plain integers.
static PARAMETERS: Global<Parameters> = Global::new(unsafe { core::mem::zeroed() });

/// Reads one field of [`PARAMETERS`]. Loading the whole struct would copy it to the small stack.
macro_rules! parameter {
    ($field:ident) => {{
        let parameters = $crate::kernel::parameters();
        // SAFETY: the pointer is to a static. The read is volatile because the loader replaces
        // the zeroes that the compiler sees.
        unsafe { (&raw const (*parameters).$field).read_volatile() }
    }};
}
pub(crate) use parameter;

#[inline(always)]
pub fn parameters() -> *const Parameters {
    // `Global` is a transparent wrapper.
    (&raw const PARAMETERS).cast()
}

/// Reads the integer or pointer at `offset` in the kernel struct at `base`. A failure gives zero.
#[inline(always)]
pub fn field<T: Default>(base: u64, offset: u32) -> T {
    // SAFETY: the helper checks the address, and callers read only integers.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T) }
        .unwrap_or_default()
}

/// Reads the register that a kprobe has saved at `offset`. The offset is a parameter, so that one
/// object runs on every architecture.
#[inline(always)]
pub fn register(context: &impl EbpfContext, offset: u32) -> u64 {
    field(context.as_ptr() as u64, offset)
}

/// Copies a C string. Returns the number of bytes copied, including the NUL, or a negative errno.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "buffers are small")]
pub fn copy_string<const N: usize>(address: u64, into: &mut [u8; N]) -> i64 {
    // SAFETY: the helper checks the source and writes at most N bytes. It zeroes them on failure.
    unsafe { bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), N as u32, address as *const _) }
}

/// A `struct kernfs_node *`: a cgroup's directory, or a file in it.
#[derive(Clone, Copy)]
pub struct Node(pub u64);

impl Node {
    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(field(self.0, parameter!(kernfs_node_parent)))
    }

    #[inline(always)]
    pub fn inode(self) -> u64 {
        field(self.0, parameter!(kernfs_node_id))
    }

    /// Returns the id of this directory's cgroup.
    #[inline(always)]
    pub fn id(self) -> CgroupId {
        self.id_in(Cgroup(field(self.0, parameter!(kernfs_node_priv))))
    }

    /// Returns the id of this directory, which is in the same hierarchy as `cgroup`.
    #[inline(always)]
    pub fn id_in(self, cgroup: Cgroup) -> CgroupId {
        let root = field(cgroup.0, parameter!(cgroup_root));
        let hierarchy = field::<u32>(root, parameter!(cgroup_root_hierarchy_id)).into();
        CgroupId { hierarchy, inode: self.inode() }
    }

    /// Copies the node's name, or as much of it as fits.
    #[inline(always)]
    pub fn name<const N: usize>(self, into: &mut [u8; N]) {
        let result = self.copy_name(into);
        match usize::try_from(result) {
            Err(_) => diagnostics::unreadable_name(result),
            // The helper gives the same result for a name that fits exactly and for a longer one.
            Ok(length) if length == N => diagnostics::long_name(N - 1),
            Ok(_) => {}
        }
    }

    #[inline(always)]
    fn copy_name<const N: usize>(self, into: &mut [u8; N]) -> i64 {
        copy_string(field(self.0, parameter!(kernfs_node_name)), into)
    }

    /// Copies the names from this directory up to the root, or as many of them as fit.
    #[inline(always)]
    pub fn path(self, into: &mut Path) {
        self.copy_path(into);
        if into.complete == 0 {
            diagnostics::incomplete_path(into.len);
        }
    }

    #[inline(always)]
    fn copy_path(mut self, into: &mut Path) {
        into.len = 0;
        into.complete = 0;
        if self.0 == 0 {
            return;
        }
        for _ in 0..MAX_DEPTH {
            let parent = self.parent();
            if parent.0 == 0 {
                into.complete = 1;
                return;
            }
            // SAFETY: a reference is valid to read. Going through memory makes the verifier
            // forget the length's history, so that it checks each turn of the loop only once.
            let len = unsafe { (&raw const into.len).read_volatile() } as usize;
            if len >= PATH_LEN {
                return;
            }
            let Some(room) = into.names[len..].first_chunk_mut::<NAME_LEN>() else {
                return;
            };
            let Ok(copied @ 1..) = u32::try_from(self.copy_name(room)) else {
                return;
            };
            into.len += copied;
            self = parent;
        }
    }
}

/// A `struct cgroup *`.
#[derive(Clone, Copy)]
pub struct Cgroup(pub u64);

impl Cgroup {
    /// Returns the cgroup of a `struct cgroup_subsys_state *`.
    #[inline(always)]
    pub fn of_state(css: u64) -> Self {
        Self(field(css, parameter!(css_cgroup)))
    }

    #[inline(always)]
    pub fn directory(self) -> Node {
        Node(field(self.0, parameter!(cgroup_kn)))
    }
}

/// A `struct task_struct *`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(field(self.0, parameter!(task_real_parent)))
    }

    /// Returns the cgroup that the task's `css_set` points to at `offset`.
    #[inline(always)]
    pub fn cgroup(self, offset: u32) -> Cgroup {
        Cgroup::of_state(field(field(self.0, parameter!(task_cgroups)), offset))
    }

    /// Returns the cgroup that is reported for the task as a writer.
    #[inline(always)]
    pub fn home(self) -> Cgroup {
        self.cgroup(parameter!(css_set_home))
    }

    #[inline(always)]
    pub fn describe(self, into: &mut Process) {
        let leader: u64 = field(self.0, parameter!(task_group_leader));
        into.host_pid = field(self.0, parameter!(task_tgid));
        into.pid = match number_for_agent(field(leader, parameter!(task_thread_pid))) {
            0 => into.host_pid,
            number => number,
        };
        copy_string(leader + u64::from(parameter!(task_comm)), &mut into.comm);
    }
}

/// Returns the number of a `struct pid *` in the agent's pid namespace, or 0 if it has none there.
#[inline(always)]
fn number_for_agent(pid: u64) -> u32 {
    let own_level: u32 = field(pid, parameter!(pid_level));
    // The verifier of Linux 6.1 only sees that the loop ends if its bound is a constant.
    for level in 0..MAX_PID_LEVEL {
        let upid = pid + u64::from(parameter!(pid_numbers) + level * UPID_SIZE);
        let inode: u32 = field(field(upid, parameter!(upid_ns)), parameter!(pid_namespace_inum));
        if u64::from(inode) == parameter!(pid_namespace_inode) && level <= own_level {
            return field(upid, 0);
        }
    }
    0
}

/// Returns whether the running task is one of the agent's threads. The agent may be in any pid namespace.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the struct has 8 bytes")]
pub fn current_is_agent() -> bool {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    let size = size_of::<bpf_pidns_info>() as u32;
    let device = parameter!(pid_namespace_device);
    let inode = parameter!(pid_namespace_inode);
    // SAFETY: the pointer and size are those of a local.
    let failed = unsafe { bpf_get_ns_current_pid_tgid(device, inode, &raw mut ids, size) };
    failed == 0 && ids.tgid == parameter!(agent_pid)
}
