//! Merges a flood of writes to one file, so that it costs the agent next to nothing.
//!
//! A write sends no record in two cases. Either the agent has yet to read one with the same writer and
//! bytes, or the file is written so often that it is in a back-off. The record that begins a back-off
//! says so, and the agent then looks at the series from time to time.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    helpers::{bpf_get_current_pid_tgid, generated::bpf_ktime_get_ns},
    macros::map,
    maps::LruHashMap,
};
use cgwarden_common::{BACK_OFF_HOLD, PendingWrite, Series, SeriesId, Write, counter, kind};

use crate::{counters, ring};

/// A series may send a record this often for good, in nanoseconds.
const STEADY_INTERVAL: u64 = 500_000_000;
/// It may be this many records ahead of that rate. That is twice the agent's immediate repairs.
const BURST: u64 = 20;

/// A series that is forgotten starts afresh, so its next write sends a record.
#[map]
static SERIES: LruHashMap<SeriesId, Series> = LruHashMap::with_max_entries(4096, 0);

static NEW_SERIES: Series = Series {
    last_time: 0,
    steady_time: 0,
    position: 0,
    signature: 0,
    merged: 0,
    last_writer: 0,
    is_in_back_off: 0,
};

/// A write that needs a record of its own.
pub struct Due {
    id: SeriesId,
    time: u64,
    position: u64,
    signature: u64,
    merged: u64,
    begins_back_off: bool,
}

/// Returns `None` if a write that has ended in this kind of result is merged into an earlier record.
#[inline(always)]
pub fn admit(write: &PendingWrite, kind: u32) -> Option<Due> {
    let (id, writer) = (series_of(write, kind), (bpf_get_current_pid_tgid() >> 32) as u32);
    // SAFETY: the helper takes no arguments.
    let time = unsafe { bpf_ktime_get_ns() };
    let (position, signature) = (ring::position(), signature(write, writer));
    let mut due = Due { id, time, position, signature, merged: 0, begins_back_off: false };
    let Some(series) = SERIES.get_ptr_mut(id) else {
        // The insertion fails if another CPU has just made it, which is as good.
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take stack")]
        let _ = SERIES.insert(id, &NEW_SERIES, BPF_NOEXIST.into());
        return Some(due);
    };
    // SAFETY: the kernel keeps the entry's memory while the program runs, and it is plain integers.
    // Two CPUs can lose an update of each other's. The agent still sees that `merged` has changed.
    let series = unsafe { &mut *series };
    let is_in_back_off = holds(series, time);
    (series.last_time, series.last_writer) = (time, writer);
    if is_in_back_off {
        series.merged += 1;
        counters::count(counter::MERGED);
        return None;
    }
    series.is_in_back_off = 0;
    // Each denial is reported, whereas the agent reads or writes a file only once for many writes.
    if kind != kind::DENIED_WRITE
        && series.signature == signature
        && ring::is_unread(series.position)
    {
        counters::count(counter::MERGED);
        return None;
    }
    series.steady_time = series.steady_time.max(time) + STEADY_INTERVAL;
    due.merged = series.merged;
    due.begins_back_off = series.steady_time > time + BURST * STEADY_INTERVAL;
    if due.begins_back_off {
        series.steady_time = time + BURST * STEADY_INTERVAL;
    }
    Some(due)
}

/// Returns whether the agent is looking at a series of this file, for a write that has only begun.
#[inline(always)]
pub fn is_in_back_off(write: &PendingWrite) -> bool {
    let has_back_off = |kind| {
        // SAFETY: the entry is plain integers, and is only read.
        unsafe { SERIES.get(series_of(write, kind)) }.is_some_and(|one| holds(one, write.time))
    };
    has_back_off(kind::WRITE) || has_back_off(kind::REFUSED_WRITE)
}

impl Due {
    #[inline(always)]
    pub fn describe(&self, record: &mut Write) {
        record.kind = self.id.kind;
        record.time = self.time;
        record.series = self.id;
        record.merged = self.merged;
        record.begins_back_off = self.begins_back_off.into();
    }

    /// Lets later writes be merged into the record, which is in the ring now.
    #[inline(always)]
    pub fn note_sent(&self) {
        if let Some(series) = SERIES.get_ptr_mut(self.id) {
            // SAFETY: see `admit`.
            let series = unsafe { &mut *series };
            (series.position, series.signature) = (self.position, self.signature);
            series.is_in_back_off = self.begins_back_off.into();
        }
    }
}

#[inline(always)]
fn holds(series: &Series, time: u64) -> bool {
    series.is_in_back_off != 0 && time < series.last_time + BACK_OFF_HOLD
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the kernel's id has 32 bits")]
fn series_of(write: &PendingWrite, kind: u32) -> SeriesId {
    SeriesId { kind, hierarchy: write.cgroup.hierarchy as u32, inode: write.inode }
}

#[inline(always)]
fn signature(write: &PendingWrite, writer: u32) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let words = write.text.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
    words.fold(writer.into(), |hash: u64, word| (hash.wrapping_mul(ODD) ^ word).rotate_left(29))
}
