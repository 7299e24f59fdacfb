//! The names of pods, containers, their cgroup directories and processes.

mod id;
mod level;
mod name;
mod path;
mod process;
mod target;

pub use self::{
    id::{ContainerId, ManagedId, PodUid, without_scheme},
    level::Level,
    name::Name,
    path::{PodPath, Qos},
    process::{Process, Writer},
    target::Target,
};
