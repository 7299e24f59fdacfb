//! The operator's commands, and the gRPC service that the command line calls.
//!
//! Each command takes a snapshot of the engine's state and reads cgroup files without the lock.
//! No other module of the running agent uses the admin API's protobuf types.

mod advise;
mod claim;
mod diff;
mod error;
mod explain;
mod floor_notes;
mod history;
mod pause;
mod pod_limit;
mod preview;
mod restore;
mod rollouts;
mod service;
mod target;
mod usage;
mod view;
mod wait;

pub use self::service::Admin;
