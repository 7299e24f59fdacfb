//! The ways in which loading or attaching the kernel programs can fail.

use std::io;

use aya::{maps::MapError, programs::ProgramError};

/// The file in which the kernel describes its own types.
pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// The reason why the kernel programs, or those of one feature, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel has no BTF, or its BTF is malformed.
    #[error("cannot read the kernel's BTF from {KERNEL_BTF}: {0}")]
    UnreadableBtf(String),
    /// The kernel lacks a field, a constant or a function that a program needs.
    #[error("the kernel's BTF has no {0}")]
    MissingFromBtf(String),
    /// aya could not parse the kernel's BTF.
    #[error("cannot parse the kernel's BTF")]
    Btf(#[from] aya::BtfError),
    /// `/proc/self/ns/pid` could not be read.
    #[error("cannot identify the agent's pid namespace")]
    Namespace(#[source] io::Error),
    /// The object's maps could not be created, usually for lack of privileges.
    #[error("cannot load the eBPF object")]
    Load(#[from] aya::EbpfError),
    /// The verifier rejected a program, or the kernel could not attach it.
    #[error("cannot attach to {target}")]
    Attach {
        /// The tracepoint or kernel function.
        target: &'static str,
        /// The error of the system call, with the verifier's log if there is one.
        source: Box<ProgramError>,
    },
    /// The sysctl `kernel.ftrace_enabled` is 0, so nothing was attached.
    #[error("kernel.ftrace_enabled is 0")]
    FtraceOff,
    /// A program is attached, and did not see the event that was caused to test it.
    #[error("the eBPF programs are attached but do not run; check that kernel.ftrace_enabled is 1")]
    NotRunning,
    /// A map does not have the expected type.
    #[error("cannot use an eBPF map")]
    Map(#[from] MapError),
    /// The ring buffer of the programs' diagnostics could not be opened.
    #[error("cannot read the eBPF programs' log")]
    Log(#[from] aya_log::Error),
    /// A map or a link could not be pinned.
    #[error("cannot pin {0}")]
    Pin(&'static str, #[source] aya::pin::PinError),
    /// The directory for the pins could not be made.
    #[error("cannot make a directory for the pins")]
    PinDir(#[source] io::Error),
    /// The kernel attaches kprobes without a link, so there is nothing to pin.
    #[error("kprobes cannot be pinned before Linux 5.15")]
    Unpinnable,
    /// The object lacks a program or a map of this name.
    #[error("the eBPF object has no {0}")]
    Incomplete(&'static str),
}
