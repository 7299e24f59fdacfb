//! Keeps the agent's resident memory small.

/// Disables transparent huge pages for the agent. On a node that always uses them, each thread's
/// stack and heap would be rounded up to 2 MiB.
pub fn disable_huge_pages() {
    // The error is ignored, because a failure only costs memory.
    let _ = nix::sys::prctl::set_thp_disable(true);
}

/// Returns free heap memory to the kernel. Parsing the kernel's BTF allocates tens of thousands of
/// small blocks, which glibc would otherwise keep after they are freed.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "no dependency wraps it")]
pub fn trim_heap() {
    // SAFETY: `malloc_trim` takes no pointer, and only touches blocks that are free.
    unsafe { nix::libc::malloc_trim(0) };
}

#[cfg(not(target_env = "gnu"))]
pub fn trim_heap() {}
