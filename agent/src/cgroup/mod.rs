//! The cgroup file system, v1 and v2, and systemd's units. No other module touches either.
//!
//! A directory is named by its path below the root, which is the same in every v1 hierarchy. Any
//! directory can be read, but only a [`ManagedDir`] can be written or removed. No descriptor is
//! kept for a directory, so the limit on open files does not bound the number of containers.

pub mod counters;
mod devices;
mod discovery;
mod disk;
mod files;
mod hierarchy;
mod memory_events;
mod mounts;
mod node;
mod private_bus;
mod remove;
pub mod systemd;
mod tree;
mod usage;
mod writers;

pub use self::{
    devices::has_mounted_devices,
    discovery::{ManagedDir, WatchTarget},
    hierarchy::Error,
    memory_events::MemoryEvents,
    node::{own_pod, read_node},
    tree::Tree,
    writers::{LOGIN_SESSIONS, writer_marks},
};
