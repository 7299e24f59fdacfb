//! Tells the agent's log, at debug level, why an event was lost or is incomplete.
//!
//! The programs call these functions only after something has gone wrong. The functions are not
//! inlined, so they add nothing to the usual path. Unless the agent logs at debug level, it sets
//! aya-log's level to zero when it loads the object, and the verifier removes the logging as dead
//! code. The agent is then never woken for a diagnostic.

use aya_ebpf::{helpers::generated::bpf_ktime_get_ns, macros::map, maps::Array};
use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};
use cgwarden_common::LOG_TARGET;

/// Each problem is logged at most once in this many nanoseconds.
const INTERVAL: u64 = 1_000_000_000;

/// The discriminant is the problem's index in [`QUIET_UNTIL`].
#[derive(Clone, Copy)]
enum Problem {
    RingFull,
    UnreadableCgroup,
    UnreadableName,
    LongName,
    IncompletePath,
    UntrackedOom,
}

/// For each problem, the time on the monotonic clock before which it is not logged again.
#[map]
static QUIET_UNTIL: Array<u64> = Array::with_max_entries(Problem::UntrackedOom as u32 + 1, 0);

/// Returns whether to log `problem` now. The rate limit keeps a storm of events out of the log.
#[inline(always)]
fn should_log(problem: Problem) -> bool {
    if !level_enabled(Level::Debug) {
        return false;
    }
    let Some(quiet_until) = QUIET_UNTIL.get_ptr_mut(problem as u32) else {
        return false;
    };
    // SAFETY: the helper takes no arguments.
    let now = unsafe { bpf_ktime_get_ns() };
    // SAFETY: the pointer is to an aligned slot of the map, which outlives the program. If two CPUs
    // race for the slot, both log the problem, which is harmless.
    unsafe {
        if now < quiet_until.read_volatile() {
            return false;
        }
        quiet_until.write_volatile(now + INTERVAL);
    }
    true
}

/// Defines a function that logs one problem. aya-log's macro asks for a context but does not use it.
macro_rules! diagnostic {
    ($name:ident($($argument:ident: $type:ty)?), $problem:ident, $message:literal) => {
        #[cold]
        #[inline(never)]
        pub fn $name($($argument: $type)?) {
            if should_log(Problem::$problem) {
                debug!((), target: LOG_TARGET, $message $(, $argument)?);
            }
        }
    };
}

diagnostic!(ring_full(), RingFull, "eBPF dropped an event because the event buffer is full");
diagnostic!(unreadable_cgroup(), UnreadableCgroup, "eBPF cannot read the id of a cgroup");
diagnostic!(
    unreadable_name(errno: i64),
    UnreadableName,
    "eBPF cannot read the name of a cgroup or file: error {}"
);
diagnostic!(
    long_name(bytes: usize),
    LongName,
    "eBPF read only the first {} bytes of a long cgroup or file name"
);
diagnostic!(
    incomplete_path(bytes: u32),
    IncompletePath,
    "eBPF read only the last {} bytes of a cgroup path"
);
diagnostic!(untracked_oom(errno: i32), UntrackedOom, "eBPF cannot track an OOM kill: error {}");
