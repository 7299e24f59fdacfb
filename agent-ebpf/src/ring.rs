//! Sends records to the agent through a ring buffer, and counts the records that do not fit.

use aya_ebpf::{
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

/// Sends one record. `fill` writes it in place, because most records are too large for the BPF stack.
///
/// `T` must be valid for any bytes, as all records of `cgwarden_common` are.
#[inline(always)]
pub fn send<T: Copy + 'static>(fill: impl FnOnce(&mut T)) {
    let Some(mut entry) = EVENTS.reserve::<T>(0) else {
        count_lost();
        diagnostics::ring_full();
        return;
    };
    // SAFETY: the kernel zeroes the ring when it is made, so its bytes are always initialised,
    // and a record is plain integers.
    fill(unsafe { entry.assume_init_mut() });
    entry.submit(0);
}

#[inline(always)]
pub fn count_lost() {
    if let Some(lost) = LOST.get_ptr_mut(0) {
        // SAFETY: the pointer is this CPU's slot of the map, which outlives the program.
        unsafe { *lost += 1 };
    }
}
