//! Returns freed memory to the kernel.

/// The kernel's BTF is parsed into tens of thousands of small blocks, which glibc would keep for good.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "no crate that we use wraps it")]
pub fn give_back() {
    // SAFETY: it takes no pointer, and only touches blocks that are free.
    unsafe { nix::libc::malloc_trim(0) };
}

#[cfg(not(target_env = "gnu"))]
pub fn give_back() {}
