//! Reports writes to the files of watched cgroups, with fexit or with a pair of kprobes.
//!
//! All programs attach to `ssize_t cgroup_file_write(struct kernfs_open_file *, char *, size_t, loff_t)`.

use aya_ebpf::{
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid, generated::bpf_ktime_get_ns},
    macros::{fexit, kprobe, kretprobe, map},
    maps::HashMap,
    programs::{FExitContext, ProbeContext, RetProbeContext},
};
use cgwarden_common::{PendingWrite, Write, kind};

use crate::{
    cgroups::is_watched,
    kernel::{Node, Task, current_is_agent, field, parameter, register},
    ring,
};

/// The writes that are under way, by thread. A kretprobe cannot see the function's arguments.
///
/// The kernel runs a kretprobe for only about ten calls at a time, and skips it for the others.
/// Their entries stay behind, and the agent reads them from here.
#[map]
static PENDING_WRITES: HashMap<u64, PendingWrite> = HashMap::with_max_entries(512, 0);

#[fexit(function = "cgroup_file_write")]
fn cgroup_file_write(ctx: FExitContext) -> i32 {
    if let Some(write) = describe(ctx.arg(0), ctx.arg(2)) {
        // The return value is stored after the four arguments. Read it from there, because the
        // helper `bpf_get_func_ret` needs Linux 5.17.
        report(&write, ctx.arg(4));
    }
    0
}

#[kprobe]
fn write_begin_kprobe(ctx: ProbeContext) -> u32 {
    let thread = bpf_get_current_pid_tgid();
    if PENDING_WRITES.remove(thread).is_ok() {
        // The return of this thread's last write was skipped, and the agent may not have seen the entry.
        ring::count_lost();
    }
    let open_file = register(&ctx, parameter!(first_argument));
    if let Some(write) = describe(open_file, register(&ctx, parameter!(third_argument))) {
        if PENDING_WRITES.insert(thread, write, 0).is_err() {
            ring::count_lost();
        }
        ring::send(|record: &mut u32| *record = kind::WRITE_BEGAN);
    }
    0
}

#[kretprobe]
fn write_end_kprobe(ctx: RetProbeContext) -> u32 {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: only the running thread writes its entry, and the value is copied at once.
    if let Some(write) = unsafe { PENDING_WRITES.get(thread) }.copied() {
        // The removal only fails if the agent has just removed the entry as too old.
        let _ = PENDING_WRITES.remove(thread);
        report(&write, register(&ctx, parameter!(return_value)).cast_signed());
    }
    0
}

/// Describes a write of `length` bytes to a `struct kernfs_open_file *`, if the agent wants to know of it.
#[inline(always)]
fn describe(open_file: u64, length: u64) -> Option<PendingWrite> {
    let kind = match (current_is_agent(), length) {
        (true, 0) => kind::SELF_TEST,
        (true, _) => return None,
        (false, _) => kind::WRITE,
    };
    let file = Node(field(open_file, parameter!(kernfs_open_file_kn)));
    let cgroup = file.parent().id();
    if kind != kind::SELF_TEST && !is_watched(cgroup) {
        return None;
    }
    // SAFETY: the helper takes no arguments.
    let time = unsafe { bpf_ktime_get_ns() };
    let mut write = PendingWrite { kind, padding: 0, time, cgroup, file: [0; _] };
    file.name(&mut write.file);
    Some(write)
}

/// Sends the record of a write that has just returned `result`.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the low half is the uid")]
fn report(write: &PendingWrite, result: i64) {
    let is_refused = write.kind == kind::WRITE && result < 0;
    ring::send(
        #[inline(always)]
        |record: &mut Write| {
            let task = Task::current();
            record.kind = if is_refused { kind::REFUSED_WRITE } else { write.kind };
            record.uid = bpf_get_current_uid_gid() as u32;
            // SAFETY: the helper takes no arguments.
            record.time = unsafe { bpf_ktime_get_ns() };
            record.cgroup = write.cgroup;
            record.file = write.file;
            task.describe(&mut record.writer);
            task.parent().describe(&mut record.parent);
            let home = task.cgroup(parameter!(css_set_home));
            home.directory().path(&mut record.writer_cgroup);
        },
    );
}
