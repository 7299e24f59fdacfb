//! Reports the creation and removal of cgroups.
//!
//! The programs drop the events of unwatched cgroups, so those never wake the agent.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::{LpmTrie, lpm_trie::Key},
    programs::RawTracePointContext,
};
use cgwarden_common::{CgroupId, Lifecycle, kind};

use crate::{
    diagnostics,
    kernel::{Cgroup, Node},
    ring,
};

/// The set of cgroups that the agent watches. The values are unused.
///
/// A trie only takes memory for its entries. So can a hash map, but before Linux 6.1 the kernel
/// logs a warning, and is tainted, when a kprobe or a tracepoint uses such a map.
#[map]
static WATCHED: LpmTrie<CgroupId, u8> = LpmTrie::with_max_entries(65_536, 0);

#[inline(always)]
pub fn is_watched(cgroup: CgroupId) -> bool {
    // No directory has inode number zero, so a read must have failed.
    if cgroup.inode == 0 {
        diagnostics::unreadable_cgroup();
        return false;
    }
    WATCHED.get(Key::new(CgroupId::BITS, cgroup)).is_some()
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
    let id = directory.id_in(cgroup);
    report(kind::REMOVED, id, directory);
    // The programs may be pinned, with no agent to do this. Most cgroups have no entry.
    let _ = WATCHED.remove(Key::new(CgroupId::BITS, id));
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
