//! The kernel programs, which report cgroup creation, removal, writes and OOM kills to the agent.
//!
//! They only observe, apart from the one in `deny.rs`, which is attached only while a policy asks for it.
#![no_std]
#![no_main]

mod canaries;
mod cgroups;
mod counters;
mod deny;
mod diagnostics;
mod kernel;
mod merge;
mod oom;
mod ring;
mod writes;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can reach this loop.
    loop {}
}
