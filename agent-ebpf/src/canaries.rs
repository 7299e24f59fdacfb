//! One program of each kind that runs when the agent sets its own name.
//!
//! The agent neither makes a cgroup nor causes an OOM kill to test its programs. It attaches one of
//! these for a moment instead, which shows that the kernel runs programs of that kind.

use aya_ebpf::{
    macros::{fexit, kretprobe, raw_tracepoint},
    programs::{FExitContext, RawTracePointContext, RetProbeContext},
};
use cgwarden_common::kind;

use crate::{kernel::current_is_agent, ring};

#[raw_tracepoint(tracepoint = "task_rename")]
fn canary_tracepoint(_ctx: RawTracePointContext) -> i32 {
    report();
    0
}

#[fexit(function = "__set_task_comm")]
fn canary_fexit(_ctx: FExitContext) -> i32 {
    report();
    0
}

#[kretprobe]
fn canary_kprobe(_ctx: RetProbeContext) -> u32 {
    report();
    0
}

#[inline(always)]
fn report() {
    if current_is_agent() {
        ring::send(|record: &mut u32| *record = kind::CANARY);
    }
}
