//! A container.

use serde::{Deserialize, Serialize};

use super::{Runtime, Time, Unit, oom::OomCount, unit::START_WINDOW};
use crate::identity::{ContainerId, PodUid};

#[derive(Debug, Serialize, Deserialize)]
pub struct Container {
    pub id: ContainerId,
    pub pod: PodUid,
    pub name: String,
    pub runtime: Runtime,
    /// Whether its directory has ever existed. If so, its absence is the container's end.
    pub seen: bool,
    /// When to stop waiting for a directory that never appears.
    pub give_up: Time,
    /// Whether the runtime has tried to stop it. If so, it ends once it has no processes.
    pub stopping: bool,
    pub oom: OomCount,
    pub unit: Unit,
}

impl Container {
    pub fn new(id: ContainerId, pod: PodUid, name: String, runtime: Runtime, now: Time) -> Self {
        Self {
            id,
            pod,
            name,
            runtime,
            seen: false,
            give_up: now + START_WINDOW,
            stopping: false,
            oom: OomCount::default(),
            unit: Unit::default(),
        }
    }
}
