//! Reports what happens to cgroups in the kernel: creation, removal, writes and OOM kills.
//!
//! [`Ebpf`] is the usual [`Observer`], and [`Inotify`] is the fallback. An [`Event`] carries no
//! file contents. It only tells the engine which cgroup to read again.

mod backend;
mod ebpf;
mod event;
mod inotify;
mod kmsg;
mod oom_log;

pub use cgwarden_bpf::KERNEL_BTF;

pub use self::{backend::Observer, ebpf::Ebpf, event::Event, inotify::Inotify, oom_log::OomLog};
