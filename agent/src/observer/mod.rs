//! Reports what happens to cgroups in the kernel: creation, removal, writes and OOM kills.
//!
//! [`Combined`] is the [`Observer`] that the agent runs. It also drives the one kernel program that
//! does more than observe, which denies writes.

mod attach;
mod back_offs;
mod backend;
mod choice;
mod combined;
mod denial;
mod ebpf;
mod event;
mod handover;
mod inotify;
mod kmsg;
mod oom_log;
mod records;

pub use cgwarden_bpf::{KERNEL_BTF, PinDir};

pub use self::{
    attach::Attached,
    backend::{Observer, WriteCounts},
    choice::{Choice, Preference, Reason, backend_name},
    combined::Combined,
    event::Event,
    oom_log::OomLog,
};
