//! The record of a container.

use cgwarden_model::{
    identity::{ContainerId, PodUid},
    setting::{Node, Settings, v1},
};

use super::{
    boost::ActiveBoost, cgroup::CgroupState, immutable::Immutable, oom::OomCount,
    runtime::RuntimeValues, window::START_WINDOW,
};
use crate::clock::Time;

/// crun runs a container in a child cgroup of this name, unless an annotation gives another.
pub const DEFAULT_SUBGROUP: &str = "container";

#[derive(Debug)]
pub struct Container {
    pub id: ContainerId,
    pub pod: PodUid,
    pub name: String,
    pub runtime: RuntimeValues,
    /// Whether its directory has ever existed. If so, a missing directory means that it has ended.
    pub has_had_dir: bool,
    /// When to stop waiting for a directory that never appears.
    pub dir_deadline: Time,
    /// Whether the runtime has tried to stop it. If so, it ends once it has no processes.
    pub is_stopping: bool,
    pub oom: OomCount,
    /// When the runtime's values last changed: at its creation, when it was found, or at an update.
    pub changed_at: Time,
    pub immutable: Vec<Immutable>,
    pub boost: Option<Box<ActiveBoost>>,
    pub cgroup: CgroupState,
    /// When the last hook about it arrived. The answer to an earlier CRI query is out of date.
    /// This is not stored.
    pub last_hook: Time,
    /// Whether the proxy has already had the reply to the update that NRI is about to report.
    /// This is not stored.
    pub is_updated_by_proxy: bool,
    /// On CRI-O, the values that the runtime last showed for it. This is not stored.
    pub last_shown: Settings,
    /// The name of crun's child cgroup, if an annotation gives one. This is not stored.
    pub named_subgroup: Option<Box<str>>,
}

impl Container {
    pub fn new(
        id: ContainerId,
        pod: PodUid,
        name: String,
        runtime: RuntimeValues,
        now: Time,
    ) -> Self {
        Self {
            id,
            pod,
            name,
            runtime,
            has_had_dir: false,
            dir_deadline: now + START_WINDOW,
            is_stopping: false,
            oom: OomCount::default(),
            changed_at: now,
            immutable: Vec::new(),
            boost: None,
            cgroup: CgroupState::default(),
            last_hook: Time::ZERO,
            is_updated_by_proxy: false,
            last_shown: Settings::new(),
            named_subgroup: None,
        }
    }

    /// Returns the name of the child cgroup in which crun would run this container.
    pub fn subgroup(&self) -> &str {
        self.named_subgroup.as_deref().unwrap_or(DEFAULT_SUBGROUP)
    }

    /// Gives a baseline to each value that a reply had the runtime write, so that the value is
    /// undone once nothing claims it.
    pub fn add_baselines_for_replies(&mut self, node: &Node) {
        for key in self.runtime.replied.keys() {
            for file in v1::files(key.file, node) {
                let key = key.in_file(file);
                self.cgroup.edit_known(&key, |known| {
                    known.baseline.get_or_insert_with(|| key.default_value());
                });
            }
        }
    }
}
