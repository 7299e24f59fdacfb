//! Reports what happens to cgroups in the kernel: creation, removal, writes and OOM kills.
//!
//! [`Combined`] is the [`Observer`] that the agent runs. An [`Event`] carries no file contents. It
//! only tells the engine which cgroup to read again.

mod attach;
mod backend;
mod choice;
mod combined;
mod ebpf;
mod event;
mod inotify;
mod kmsg;
mod oom_log;

pub use cgwarden_bpf::KERNEL_BTF;

pub use self::{
    attach::Attached,
    backend::Observer,
    choice::{Choice, Preference, Reason, backend_name},
    combined::Combined,
    event::Event,
    oom_log::OomLog,
};
