//! A container.

use cgwarden_model::{
    identity::{ContainerId, PodUid},
    setting::{Node, v1},
};
use serde::{Deserialize, Serialize};

use super::{Frozen, Runtime, Time, Unit, oom::OomCount, unit::START_WINDOW};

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
    /// When it was created, found or last resized.
    #[serde(default)]
    pub since: Time,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frozen: Vec<Frozen>,
    pub unit: Unit,
    /// When a hook last spoke of it. An answer to an earlier question is out of date.
    #[serde(skip)]
    pub heard: Time,
    /// Whether the proxy has had our reply to the update that NRI is about to tell of.
    #[serde(skip)]
    pub is_updated_by_proxy: bool,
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
            since: now,
            frozen: Vec::new(),
            unit: Unit::default(),
            heard: Time::ZERO,
            is_updated_by_proxy: false,
        }
    }

    /// Makes sure that what the runtime writes on our behalf is undone once nothing claims it.
    pub fn remember_carried(&mut self, node: &Node) {
        for key in self.runtime.carried.keys() {
            for file in v1::files(key.file, node) {
                let key = key.in_file(file);
                self.unit.baselines.entry(key.clone()).or_insert_with(|| key.default_value());
            }
        }
    }
}
