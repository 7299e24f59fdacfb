//! Keeps the agent's resident memory small.

/// Where the kernel gives huge pages unasked, each thread's stack and heap would round up to 2 MiB.
pub fn refuse_huge_pages() {
    // A failure only costs memory.
    let _ = nix::sys::prctl::set_thp_disable(true);
}

/// The kernel's BTF is parsed into tens of thousands of small blocks, which glibc would keep for good.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "no crate that we use wraps it")]
pub fn give_back() {
    // SAFETY: it takes no pointer, and only touches blocks that are free.
    unsafe { nix::libc::malloc_trim(0) };
}

#[cfg(not(target_env = "gnu"))]
pub fn give_back() {}
