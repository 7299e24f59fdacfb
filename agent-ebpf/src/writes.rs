//! Reports writes to the files of watched cgroups, with fexit or with a pair of kprobes.
//!
//! All programs attach to `ssize_t cgroup_file_write(struct kernfs_open_file *, char *, size_t, loff_t)`.

use aya_ebpf::{
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid, generated::bpf_ktime_get_ns},
    macros::{fexit, kprobe, kretprobe, map},
    maps::{HashMap, PerCpuArray},
    programs::{FExitContext, ProbeContext, RetProbeContext},
};
use cgwarden_common::{CgroupId, NAME_LEN, PATH_LEN, PendingWrite, TEXT_LEN, Write, counter, kind};

use crate::{
    cgroups::is_watched,
    counters,
    kernel::{Node, Task, copy_string, current_is_agent, field, parameter, register},
    merge::{self, Due},
    ring,
};

/// The writes that are under way, by thread. A kretprobe cannot see the function's arguments.
///
/// The kernel runs a kretprobe for only about ten calls at a time, and skips it for the others.
/// Their entries stay behind, and the agent reads them from here.
#[map]
static PENDING_WRITES: HashMap<u64, PendingWrite> = HashMap::with_max_entries(512, 0);

/// The place in which a record is put together, so that only its used part goes into the ring. The
/// kernel does not run a program on a CPU on which a run of it is under way.
#[map]
static DRAFT: PerCpuArray<Write> = PerCpuArray::with_max_entries(1, 0);

#[fexit(function = "cgroup_file_write")]
fn cgroup_file_write(ctx: FExitContext) -> i32 {
    if let Some(write) = describe(ctx.arg(0), ctx.arg(1), ctx.arg(2)) {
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
    let text = register(&ctx, parameter!(second_argument));
    if let Some(write) = describe(open_file, text, register(&ctx, parameter!(third_argument))) {
        if PENDING_WRITES.insert(thread, write, 0).is_err() {
            ring::count_lost();
        }
        // The agent looks for skipped returns after any record, and during any back-off.
        if ring::unread_bytes() == 0 && !merge::is_in_back_off(&write) {
            ring::send(|record: &mut u32| *record = kind::WRITE_BEGAN);
        }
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

/// Describes a write of the `length` bytes at `text` to a `struct kernfs_open_file *`, if the agent
/// wants to know of it.
#[inline(always)]
fn describe(open_file: u64, text: u64, length: u64) -> Option<PendingWrite> {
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
    let mut write = begin(kind, cgroup, file);
    if length < TEXT_LEN as u64 {
        copy_string(text, &mut write.text);
    }
    Some(write)
}

/// Describes a write to a cgroup's file, apart from its bytes.
#[inline(always)]
pub fn begin(kind: u32, cgroup: CgroupId, file: Node) -> PendingWrite {
    // SAFETY: the helper takes no arguments.
    let time = unsafe { bpf_ktime_get_ns() };
    let inode = file.inode();
    let mut write =
        PendingWrite { kind, padding: 0, time, cgroup, file: [0; _], text: [0; _], inode };
    file.name(&mut write.file);
    write
}

/// Counts a write that has just returned `result`, and sends its record unless that is merged.
#[inline(always)]
fn report(write: &PendingWrite, result: i64) {
    if write.kind == kind::SELF_TEST {
        ring::send(|record: &mut u32| *record = kind::SELF_TEST);
        return;
    }
    counters::count(if result < 0 { counter::REFUSED } else { counter::WRITTEN });
    let kind = if result < 0 { kind::REFUSED_WRITE } else { kind::WRITE };
    let (Some(due), Some(draft)) = (merge::admit(write, kind), DRAFT.get_ptr_mut(0)) else {
        return;
    };
    // SAFETY: the pointer is this CPU's slot of the map, which no other run of a program is using.
    let record = unsafe { &mut *draft };
    fill(record, write, &due);
    // SAFETY: a reference is valid to read. Going through memory keeps the bound for the verifier.
    let names = unsafe { (&raw const record.writer_cgroup.len).read_volatile() } as usize;
    if names > PATH_LEN + NAME_LEN {
        return;
    }
    // SAFETY: the length is at most that of a `Write`, which is plain integers.
    let bytes = unsafe { core::slice::from_raw_parts(draft.cast(), Write::HEAD_LEN + names) };
    if ring::has_room_for_write(bytes.len()) && ring::send_bytes(bytes) {
        due.note_sent();
    }
}

/// Fills in the record of a write by the running task.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the low half is the uid")]
pub fn fill(record: &mut Write, write: &PendingWrite, due: &Due) {
    let task = Task::current();
    due.describe(record);
    record.uid = bpf_get_current_uid_gid() as u32;
    record.cgroup = write.cgroup;
    record.file = write.file;
    record.text = write.text;
    task.describe(&mut record.writer);
    task.parent().describe(&mut record.parent);
    task.home().directory().path(&mut record.writer_cgroup);
}
