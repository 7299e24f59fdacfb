//! The names of pods, containers, their cgroup directories and processes.

mod id;
mod level;
mod managed;
mod name;
mod path;
mod process;
mod target;
mod tier;

pub use self::{
    id::{ContainerId, PodUid, without_scheme},
    level::Level,
    managed::ManagedId,
    name::Name,
    path::{PodPath, Qos},
    process::{Process, Writer},
    target::Target,
    tier::TierPath,
};
