//! Counts writes, whether or not each has a record.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use cgwarden_common::counter;

#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(counter::LEN, 0);

#[inline(always)]
pub fn count(index: u32) {
    if let Some(count) = COUNTERS.get_ptr_mut(index) {
        // SAFETY: the pointer is this CPU's slot of the map, which outlives the program.
        unsafe { *count += 1 };
    }
}
