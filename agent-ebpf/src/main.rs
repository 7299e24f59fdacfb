//! Reports cgroup creation, removal, writes and OOM kills to the agent. Changes nothing.
#![no_std]
#![no_main]

mod cgroups;
mod kernel;
mod oom;
mod ring;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can reach this loop.
    loop {}
}
