//! Sends records to the agent through a ring buffer, and counts the records that do not fit.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_CONS_POS, BPF_RB_PROD_POS, BPF_RB_RING_SIZE},
    macros::map,
    maps::{PerCpuArray, RingBuf},
};

use crate::diagnostics;

/// The agent replaces this size when it loads the object.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);

/// The number of events that were dropped on each CPU. When it grows, the agent checks every cgroup.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Returns whether a write's record of this length fits. Writes leave a quarter of the ring to OOM
/// and lifecycle records, and in the smallest ring enough for one kill.
#[inline(always)]
pub fn has_room_for_write(length: usize) -> bool {
    let size = EVENTS.query(BPF_RB_RING_SIZE.into());
    let has_room = unread_bytes() + length as u64 + (size / 4).max(2048) <= size;
    if !has_room {
        drop_record();
    }
    has_room
}

#[inline(always)]
pub fn unread_bytes() -> u64 {
    EVENTS.query(BPF_RB_AVAIL_DATA.into())
}

/// Returns a position that the next record is not before.
#[inline(always)]
pub fn position() -> u64 {
    EVENTS.query(BPF_RB_PROD_POS.into())
}

/// Returns whether the agent has yet to read the records from this position on.
#[inline(always)]
pub fn is_unread(position: u64) -> bool {
    EVENTS.query(BPF_RB_CONS_POS.into()) <= position
}

/// Sends a record that is shorter than its type, and returns whether it has fitted.
#[inline(always)]
pub fn send_bytes(record: &[u8]) -> bool {
    EVENTS.output::<[u8]>(record, 0).map_err(|_| drop_record()).is_ok()
}

/// Sends one record, and returns whether it has fitted. `fill` writes it in place, because most records are too large for the BPF stack.
///
/// `T` must be valid for any bytes, as all records of `cgwarden_common` are.
#[inline(always)]
pub fn send<T: Copy + 'static>(fill: impl FnOnce(&mut T)) -> bool {
    let Some(mut entry) = EVENTS.reserve::<T>(0) else {
        drop_record();
        return false;
    };
    // SAFETY: the kernel zeroes the ring when it is made, so its bytes are always initialised,
    // and a record is plain integers.
    fill(unsafe { entry.assume_init_mut() });
    entry.submit(0);
    true
}

#[inline(always)]
fn drop_record() {
    count_lost();
    diagnostics::ring_full();
}

#[inline(always)]
pub fn count_lost() {
    if let Some(lost) = LOST.get_ptr_mut(0) {
        // SAFETY: the pointer is this CPU's slot of the map, which outlives the program.
        unsafe { *lost += 1 };
    }
}
