//! The kernel programs, which report cgroup creation, removal, writes and OOM kills to the agent.
//!
//! They only observe, and never change the kernel's behaviour.
#![no_std]
#![no_main]

mod canaries;
mod cgroups;
mod diagnostics;
mod kernel;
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
