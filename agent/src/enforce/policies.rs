//! Changes to the policies and to the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, PoisonError},
};

use cgwarden_model::{
    event::Detail,
    identity::{ManagedId, Name},
    policy::{Catalog, Kind, Loaded, Policy},
    setting::{Key, Node},
};

use super::{Engine, core::Core, now};
use crate::{ledger::Want, queue::Flows};

pub(super) const APP_CHANGED: &str = "a KubeDirectorApp changed";
pub(super) const MACHINE_CHANGED: &str = "the node's CPUs, swap or disks changed";

/// What each source last gave. If both have a name, the file counts.
pub struct Sources {
    files: Vec<Loaded>,
    cluster: BTreeMap<Kind, Vec<Loaded>>,
}

impl Sources {
    /// The cluster's last known objects hold until the API server is heard from.
    pub fn restore(catalog: &Catalog, has_kubernetes: bool) -> Self {
        let mut cluster = BTreeMap::<_, Vec<_>>::new();
        for (id, entry) in catalog.entries().filter(|_| has_kubernetes) {
            if entry.is_from_cluster(id.kind) {
                cluster.entry(id.kind).or_default().push(entry.stored.clone().into());
            }
        }
        Self { files: Vec::new(), cluster }
    }
}

impl Engine {
    pub fn load_policy_files(&self, files: Vec<Loaded>) {
        self.reload(|sources| sources.files = files);
    }

    /// Takes all of the cluster's objects of one kind.
    pub fn load_cluster_objects(&self, kind: Kind, objects: Vec<Loaded>) {
        // Most events about an object change nothing that is kept of it.
        let is_news =
            self.0.sources.lock().unwrap_or_else(PoisonError::into_inner).cluster.get(&kind)
                != Some(&objects);
        if is_news {
            self.reload(|sources| drop(sources.cluster.insert(kind, objects)));
        }
        let mut core = self.0.lock();
        if kind == Kind::App && std::mem::take(&mut core.world.awaits_apps) {
            core.resolve_all(APP_CHANGED);
        }
    }

    /// Makes these the documents in force, and applies them to what is running.
    fn reload(&self, edit: impl FnOnce(&mut Sources)) {
        let mut sources = self.0.sources.lock().unwrap_or_else(PoisonError::into_inner);
        edit(&mut sources);
        let (old, devices) = {
            let core = self.0.lock();
            (core.world.catalog.clone(), core.devices())
        };
        let all = sources.files.iter().chain(sources.cluster.values().flatten());
        let (catalog, problems) = old.reloaded(all.cloned().collect());
        let problems: Vec<_> =
            problems.iter().map(|(origin, problem)| problem.in_file(origin)).collect();
        let node = self.0.tree.node(catalog.devices().chain(&devices), &self.0.config.host_root);
        let (flows, mut notes) = Flows::new(&catalog);
        notes.extend(catalog.entries().flat_map(|(_, entry)| {
            entry.notes.iter().map(|note| note.in_file(&entry.stored.origin))
        }));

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
        let known = std::mem::replace(&mut core.policy_notes, notes.clone());
        for note in notes.into_iter().filter(|note| !known.contains(note)) {
            core.warn(Name::default(), note);
        }
        core.queue.configure(flows, now());
        core.replace_catalog(catalog, node);
    }

    /// From now on a policy with `failurePolicy: Fail` gets a warning.
    pub fn note_proxy_ignores_refusals(&self) {
        let mut core = self.0.lock();
        core.proxy_ignores_refusals = true;
        let names: Vec<_> =
            core.world.catalog.policies().iter().map(|policy| Arc::clone(&policy.name)).collect();
        for name in names {
            core.warn_if_fail_is_ignored(&name);
        }
    }
}

impl Core {
    pub(super) fn devices(&self) -> BTreeSet<String> {
        self.world.catalog.devices().chain(self.ledger.devices()).cloned().collect()
    }

    fn replace_catalog(&mut self, mut catalog: Catalog, node: Node) {
        self.hold_back_apps(&mut catalog);
        self.ledger.keep_ungated(&self.world, &catalog);
        let old = std::mem::replace(&mut self.world.catalog, catalog);
        let new = &self.world.catalog;
        let changes = changes(&old, new);
        let apps = |catalog: &Catalog| -> Vec<_> {
            catalog
                .entries()
                .filter(|(id, _)| id.kind == Kind::App)
                .map(|(id, entry)| (id.clone(), entry.object.clone()))
                .collect()
        };
        let mut causes: Vec<_> = changes
            .iter()
            .take(3)
            .map(|(policy, action)| format!("policy/{policy} was {action}"))
            .collect();
        causes.extend((apps(&old) != apps(new)).then(|| APP_CHANGED.into()));
        if *self.world.node != node {
            self.world.node = Arc::new(node);
            causes.extend(causes.is_empty().then(|| MACHINE_CHANGED.into()));
        }
        if !old.stored().eq(new.stored()) {
            self.mark_meta_unsaved();
            self.rollouts.have_news = true;
            self.rollouts.reloads += 1;
        }
        for (policy, action) in changes {
            self.rivalries.clear();
            self.policy_times.remove(policy.as_str());
            self.policy_times
                .extend((action != "removed").then(|| (policy.as_str().into(), now())));
            self.warn_if_fail_is_ignored(&policy);
            self.report(Name::default(), Detail::Policy { policy, action });
        }
        if !causes.is_empty() {
            self.resolve_all(&causes.join(", "));
        }
    }

    fn warn_if_fail_is_ignored(&mut self, name: &str) {
        let fails = |policy: &Arc<Policy>| {
            &*policy.name == name && policy.fails_in("") && !self.world.audits(policy)
        };
        if self.proxy_ignores_refusals && self.world.catalog.policies().iter().any(fails) {
            let message = format!(
                "policy {name} says failurePolicy: Fail, which the hook proxy only honours with --hook-failure-policy fail"
            );
            self.warn(Name::default(), message);
        }
    }

    /// Reports each disagreement once, however many containers it is about.
    pub fn announce_rivals(&mut self, id: &ManagedId) {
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
