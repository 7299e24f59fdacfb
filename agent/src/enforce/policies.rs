//! Changes to the policies and to the node.

use std::sync::{Arc, PoisonError};

use super::{
    Engine, Shared,
    core::{Alarm, Core},
    now,
};
use crate::{
    identity::{Name, UnitId},
    ledger::Want,
    policy::{Catalog, Loaded},
    report::{Detail, Trigger},
    setting::Key,
};

const MACHINE_CHANGED: &str = "the node's CPUs, swap or disks changed";
const CLUSTER_PREFIX: &str = "cgrouppolicy/";

/// What stands in place of a file's path, for a policy from the cluster.
pub fn cluster_origin(name: &str) -> String {
    format!("{CLUSTER_PREFIX}{name}")
}

/// What each source last gave. If both have a name, the file counts.
pub struct Sources {
    files: Vec<Loaded>,
    cluster: Vec<Loaded>,
}

impl Sources {
    /// The cluster's last known policies hold until the API server is heard from.
    pub fn restore(catalog: &Catalog, has_kubernetes: bool) -> Self {
        let cluster = catalog
            .stored()
            .filter(|stored| has_kubernetes && stored.origin.starts_with(CLUSTER_PREFIX));
        Self { files: Vec::new(), cluster: cluster.cloned().map(Loaded::from).collect() }
    }
}

impl Engine {
    pub fn load_policy_files(&self, files: Vec<Loaded>) {
        self.reload(|sources| sources.files = files);
    }

    pub fn load_cluster_policies(&self, objects: Vec<Loaded>) {
        self.reload(|sources| sources.cluster = objects);
    }

    /// Makes these the policies in force, and applies them to what is running.
    fn reload(&self, edit: impl FnOnce(&mut Sources)) {
        let mut sources = self.0.sources.lock().unwrap_or_else(PoisonError::into_inner);
        edit(&mut sources);
        let old = self.0.lock().world.catalog.clone();
        let (catalog, problems) = old.reloaded([&sources.files[..], &sources.cluster].concat());
        let problems: Vec<_> =
            problems.iter().map(|(origin, problem)| problem.in_file(origin)).collect();
        let node = self.0.tree.node(catalog.devices(), &self.0.config.host_root);

        let mut core = self.0.lock();
        let known = std::mem::replace(&mut core.policy_problems, problems.clone());
        for problem in problems.into_iter().filter(|problem| !known.contains(problem)) {
            core.warn(
                Name::default(),
                format!(
                    "a policy is not loaded, and its last good version stays in force: {problem}"
                ),
            );
        }
        let changes = changes(&old, &catalog);
        let must_resolve = !changes.is_empty() || *core.world.node != node;
        core.catalog_is_unsaved |= !old.stored().eq(catalog.stored());
        core.scribe_called |= core.catalog_is_unsaved;
        (core.world.catalog, core.world.node) = (catalog, Arc::new(node));
        let causes: Vec<_> = changes
            .iter()
            .take(3)
            .map(|(policy, action)| format!("policy/{policy} was {action}"))
            .collect();
        for (policy, action) in changes {
            core.rivalries.clear();
            core.policy_times.remove(policy.as_str());
            core.policy_times
                .extend((action != "removed").then(|| (policy.as_str().into(), now())));
            core.report(Name::default(), Detail::Policy { policy, action });
        }
        if must_resolve {
            core.resolve_all(&if causes.is_empty() {
                MACHINE_CHANGED.into()
            } else {
                causes.join(", ")
            });
        }
    }

    /// The policies that would refuse a container.
    pub fn failing_policies(&self) -> Vec<String> {
        let core = self.0.lock();
        let failing = core
            .world
            .catalog
            .policies()
            .iter()
            .filter(|policy| policy.fails_in("") && !core.world.audits(policy));
        failing.map(|policy| policy.name.to_string()).collect()
    }
}

impl Core {
    /// Reports each disagreement once, however many containers it is about.
    pub fn announce_rivals(&mut self, id: &UnitId) {
        let wanted = self.ledger.unit(id).into_iter().flat_map(|unit| &unit.wanted);
        let messages: Vec<_> = wanted.filter_map(|(key, want)| rivalry(key, want)).collect();
        for message in messages {
            if self.rivalries.insert(message.clone()) {
                self.warn(self.ledger.name(id), message);
            }
        }
    }
}

pub(super) fn rivalry(key: &Key, want: &Want) -> Option<String> {
    let (winner, loser) = (&want.claim.as_ref()?.manager, want.rival.as_ref()?);
    Some(format!(
        "{winner} and {loser} have the same priority and disagree on {key}; {winner} wins by its name"
    ))
}

fn changes(old: &Catalog, new: &Catalog) -> Vec<(String, &'static str)> {
    let has = |catalog: &Catalog, name: &str| {
        catalog.policies().iter().any(|policy| &*policy.name == name)
    };
    let removed = old
        .policies()
        .iter()
        .filter(|policy| !has(new, &policy.name))
        .map(|policy| (policy, "removed"));
    let fresh = new.policies().iter().filter(|policy| !old.policies().contains(policy));
    let fresh =
        fresh.map(|policy| (policy, if has(old, &policy.name) { "changed" } else { "loaded" }));
    removed.chain(fresh).map(|(policy, action)| (policy.name.to_string(), action)).collect()
}

impl Shared {
    /// The safety net: takes nothing for granted.
    pub(super) fn resync(&self) {
        let catalog = self.lock().world.catalog.clone();
        let node = self.tree.node(catalog.devices(), &self.config.host_root);

        let mut core = self.lock();
        if *core.world.node != node && core.world.catalog.policies() == catalog.policies() {
            core.world.node = Arc::new(node);
            core.resolve_all(MACHINE_CHANGED);
        }
        core.rescan(Trigger::Sweep);
        core.inquiry.relist = true;
        core.scribe_called = true;
        core.timers.set(Alarm::Resync, Some(now() + self.config.resync));
    }
}
