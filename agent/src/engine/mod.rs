//! The loop that keeps every cgroup at its desired values.
//!
//! The components in [`state`] share one lock, and no I/O happens under it. Each other file is one
//! flow through them: it takes a snapshot, does its I/O, and then records the result.
//!
//! A foreign write goes through `worker.rs`, `observe.rs`, `repair.rs` or else `reconcile.rs`, and
//! `write.rs`. A call from the runtime starts in [`hooks`].

mod adopt;
mod boost;
pub mod cluster;
mod config;
pub mod cri;
mod denial;
mod end;
pub mod expiry;
pub mod flush;
mod handle;
mod hidden_resize;
pub mod hooks;
mod locate;
mod observe;
mod oom;
pub mod overrides;
mod pod_resize;
pub mod policies;
mod probes;
pub mod read;
mod reconcile;
mod relatives;
mod repair;
pub mod rollouts;
#[cfg(test)]
mod simulation;
mod stall;
mod start;
pub mod state;
pub mod status;
mod systemd;
pub mod verdicts;
mod watches;
mod withdraw;
mod worker;
mod write;

pub use self::{
    config::Config,
    handle::Engine,
    start::{start, stop},
};
