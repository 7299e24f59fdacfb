//! Reports the creation and removal of cgroups, and writes to their files.
//!
//! The programs drop the events of unwatched cgroups, so those never wake the agent.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_current_uid_gid, generated::bpf_ktime_get_ns},
    macros::{fexit, map, raw_tracepoint},
    maps::HashMap,
    programs::{FExitContext, RawTracePointContext},
};
use cgwarden_common::{CgroupId, Lifecycle, Write, kind};

use crate::{
    diagnostics,
    kernel::{Cgroup, Node, Task, current_is_agent, field, parameter},
    ring,
};

/// The set of cgroups that the agent watches. The values are unused.
#[map]
static WATCHED: HashMap<CgroupId, u8> = HashMap::with_max_entries(65_536, BPF_F_NO_PREALLOC);

#[inline(always)]
fn is_watched(cgroup: CgroupId) -> bool {
    // No directory has inode number zero, so a read must have failed.
    if cgroup.inode == 0 {
        diagnostics::unreadable_cgroup();
        return false;
    }
    WATCHED.get_ptr(cgroup).is_some()
}

#[raw_tracepoint(tracepoint = "cgroup_mkdir")]
fn cgroup_mkdir(ctx: RawTracePointContext) -> i32 {
    let cgroup = Cgroup(ctx.arg(0));
    let directory = cgroup.directory();
    report(kind::CREATED, directory.parent().id_in(cgroup), directory);
    0
}

#[raw_tracepoint(tracepoint = "cgroup_rmdir")]
fn cgroup_rmdir(ctx: RawTracePointContext) -> i32 {
    let cgroup = Cgroup(ctx.arg(0));
    let directory = cgroup.directory();
    report(kind::REMOVED, directory.id_in(cgroup), directory);
    0
}

#[inline(always)]
fn report(kind: u32, watched: CgroupId, directory: Node) {
    if is_watched(watched) {
        ring::send(|record: &mut Lifecycle| {
            record.kind = kind;
            record.watched = watched;
            directory.name(&mut record.name);
        });
    }
}

/// Runs after `ssize_t cgroup_file_write(struct kernfs_open_file *, char *, size_t, loff_t)`.
#[fexit(function = "cgroup_file_write")]
fn cgroup_file_write(ctx: FExitContext) -> i32 {
    // The return value is stored after the four arguments. Read it from there, because the helper
    // `bpf_get_func_ret` needs Linux 5.17.
    let failed = ctx.arg::<i64>(4) < 0;
    let kind = match (current_is_agent(), failed) {
        (true, _) if ctx.arg::<u64>(2) == 0 => kind::SELF_TEST,
        (true, _) => return 0,
        (false, true) => kind::REFUSED_WRITE,
        (false, false) => kind::WRITE,
    };
    let file = Node(field(ctx.arg(0), parameter!(kernfs_open_file_kn)));
    let cgroup = file.parent().id();
    if kind != kind::SELF_TEST && !is_watched(cgroup) {
        return 0;
    }
    #[expect(clippy::cast_possible_truncation, reason = "the low half is the uid")]
    ring::send(|record: &mut Write| {
        let task = Task::current();
        record.kind = kind;
        record.uid = bpf_get_current_uid_gid() as u32;
        // SAFETY: the helper takes no arguments.
        record.time = unsafe { bpf_ktime_get_ns() };
        record.cgroup = cgroup;
        file.name(&mut record.file);
        task.describe(&mut record.writer);
        task.parent().describe(&mut record.parent);
        let home = task.cgroup(parameter!(css_set_home));
        home.directory().path(&mut record.writer_cgroup);
    });
    0
}
