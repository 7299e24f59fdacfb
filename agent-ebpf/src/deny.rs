//! Denies writes to the files that the agent lists, by the writer's cgroup.
//!
//! The hook `file_permission` covers descriptors that are open already, which `file_open` does not.
//! It runs for every read and write on the node, so the cheapest checks come first.

use aya_ebpf::{
    macros::{lsm, map},
    maps::{LpmTrie, lpm_trie::Key},
    programs::LsmContext,
};
use cgwarden_common::{CgroupFile, CgroupId, Write, counter, kind, mark};

use crate::{
    counters,
    kernel::{Node, Task, current_is_agent, field, parameter},
    merge, ring, writes,
};

const MAY_WRITE: i32 = 2;
const EPERM: i32 = 1;
const CGROUP_SUPER_MAGIC: u64 = 0x27_e0eb;
const CGROUP2_SUPER_MAGIC: u64 = 0x6367_7270;
/// A writer whose cgroup is this far below every marked one is denied. Only a workload nests so deeply.
const MAX_DEPTH: usize = 24;

/// The files whose writes are denied. The values are unused.
#[map]
static DENIED_FILES: LpmTrie<CgroupFile, u8> = LpmTrie::with_max_entries(1 << 20, 0);

/// A value of [`mark`] for the cgroups that decide whether a process below them may write.
#[map]
static WRITER_MARKS: LpmTrie<CgroupId, u8> = LpmTrie::with_max_entries(65_536, 0);

/// The hook is `int file_permission(struct file *, int mask)`.
#[lsm(hook = "file_permission")]
fn deny_write(ctx: LsmContext) -> i32 {
    // The kernel runs no further program after one that has denied, so zero overrules nobody.
    if ctx.arg::<i32>(1) & MAY_WRITE == 0 {
        return 0;
    }
    let inode: u64 = field(ctx.arg(0), parameter!(file_inode));
    let super_block = field(inode, parameter!(inode_super_block));
    let magic: u64 = field(super_block, parameter!(super_block_magic));
    if magic != CGROUP2_SUPER_MAGIC && magic != CGROUP_SUPER_MAGIC {
        return 0;
    }
    if current_is_agent() {
        counters::count(counter::OWN_WRITES);
        return 0;
    }
    let file = Node(field(inode, parameter!(inode_private)));
    let write = writes::begin(kind::DENIED_WRITE, file.parent().id(), file);
    let key = Key::new(CgroupFile::BITS, CgroupFile { cgroup: write.cgroup, file: write.file });
    if DENIED_FILES.get(&key).is_none() || current_may_write() {
        return 0;
    }
    counters::count(counter::DENIED);
    // This program can be preempted by itself, so it shares no draft and fills its record in the ring.
    if let Some(due) = merge::admit(&write, kind::DENIED_WRITE)
        && ring::has_room_for_write(size_of::<Write>())
        && ring::send(
            #[inline(always)]
            |record| writes::fill(record, &write, &due),
        )
    {
        due.note_sent();
    }
    -EPERM
}

#[inline(always)]
fn current_may_write() -> bool {
    let home = Task::current().home();
    let mut directory = home.directory();
    let mut key = Key::new(CgroupId::BITS, directory.id_in(home));
    // The loop has a single exit, and keeps its result in a byte of the stack, whose value the verifier
    // does not follow. Otherwise that of Linux 5.10 checks the rest of the program once for each turn.
    let mut nearest = 0_u8;
    let nearest = &raw mut nearest;
    // SAFETY: the pointer is to a local.
    let read = || unsafe { nearest.read_volatile() };
    for _ in 0..MAX_DEPTH {
        key.data.inode = directory.inode();
        let found = WRITER_MARKS.get(&key).copied().unwrap_or(0);
        // SAFETY: the pointer is to a local.
        unsafe { nearest.write_volatile(read() | if read() == 0 { found } else { 0 }) };
        directory = directory.parent();
    }
    read() == mark::ALLOW || read() == 0 && directory.0 == 0
}
