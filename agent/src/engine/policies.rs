//! Puts new documents in force, and keeps the facts about the machine that they need up to date.

use std::collections::BTreeSet;

use cgwarden_model::{
    event::Trigger,
    identity::{Level, Name},
    policy::{Catalog, Id, Kind, Loaded},
    setting::Node,
};

use super::{
    denial,
    handle::Engine,
    state::{DocumentSources, PolicyChange, Resolver, State},
};
use crate::{
    claims::{NodeContext, gates},
    ledger::Ledger,
    queue::Flows,
};

const APP_CHANGED: &str = "a KubeDirectorApp changed";
const MACHINE_CHANGED: &str = "the node's CPUs, swap or disks changed";

pub fn load_files(engine: &Engine, files: Vec<Loaded>) {
    let mut sources = engine.lock_documents();
    sources.set_files(files);
    reload(engine, &sources);
}

/// Takes in all of the cluster's objects of one kind.
pub fn load_cluster_objects(engine: &Engine, kind: Kind, objects: Vec<Loaded>) {
    let mut sources = engine.lock_documents();
    // Most events about an object change nothing that the agent keeps of it.
    if sources.set_cluster_objects(kind, objects) {
        reload(engine, &sources);
    }
    engine.update(|state, now| {
        if kind == Kind::App && state.context.note_apps_listed() {
            state.resolver(now).resolve_all(APP_CHANGED);
        }
    });
}

/// From now on, each policy with `failurePolicy: Fail` gets a warning.
pub fn note_proxy_ignores_refusals(engine: &Engine) {
    engine.update(|State { context, journal, policy_status, .. }, _| {
        policy_status.note_proxy_ignores_refusals(context, journal)
    });
}

/// Compiles the documents without the lock, and then applies them to what is running.
fn reload(engine: &Engine, sources: &DocumentSources) {
    let (old, mut devices) =
        engine.read(|state| (state.context.catalog().clone(), devices_in_use(state)));
    let (catalog, problems) = old.reloaded(sources.all());
    let problems = problems.iter().map(|(origin, problem)| problem.in_file(origin)).collect();
    devices.extend(catalog.devices().cloned());
    let node = engine.read_node(&devices);
    let (flows, notes) = Flows::new(&catalog);
    let (mut notes, changes) = (BTreeSet::from_iter(notes), PolicyChange::between(&old, &catalog));
    for (_, entry) in catalog.entries() {
        notes.extend(entry.notes.iter().map(|note| note.in_file(&entry.stored.origin)));
    }
    engine.update(|state, now| {
        state.policy_status.set_findings(problems, notes, &mut state.journal);
        state.schedule.configure(flows, now);
        replace_catalog(&mut state.resolver(now), catalog, &changes, node);
        denial::look_again(state, now);
    });
    engine.finish_resolving();
}

fn replace_catalog(
    resolver: &mut Resolver<'_>,
    mut catalog: Catalog,
    changes: &[PolicyChange],
    node: Node,
) {
    let Resolver { ledger, context, journal, policy_status, rollouts, now, .. } = resolver;
    // An app that has members on this node stays as it is until they have ended.
    for id in catalog.hold_back(context.catalog(), apps_in_use(ledger, context).into_iter()) {
        let message = format!(
            "{id} was edited or deleted, which waits until its last member on this node has ended"
        );
        journal.warn(Name::default(), message);
    }
    gates::approve_before_gating(ledger, context, &catalog);
    let old = context.replace_catalog(catalog);
    if !old.stored().eq(context.catalog().stored()) {
        rollouts.note_documents_changed();
    }
    policy_status.report_changes(changes, context, journal, *now);
    let mut causes: Vec<_> = changes.iter().take(3).map(PolicyChange::describe).collect();
    let apps = |catalog: &Catalog| -> Vec<_> {
        let apps = catalog.entries().filter(|(id, _)| id.kind == Kind::App);
        apps.map(|(id, entry)| (id.clone(), entry.object.clone())).collect()
    };
    if apps(&old) != apps(context.catalog()) {
        causes.push(APP_CHANGED.into());
    }
    if set_node(resolver, node) && causes.is_empty() {
        causes.push(MACHINE_CHANGED.into());
    }
    if !causes.is_empty() {
        resolver.resolve_all(&causes.join(", "));
    }
}

/// Reads the machine's CPUs, swap and disks again, and applies any change.
pub fn refresh_node(engine: &Engine) {
    let devices = engine.read(devices_in_use);
    let node = engine.read_node(&devices);
    engine.update(|state, now| {
        // If the devices have changed meanwhile, a reload has read newer facts.
        if devices_in_use(state) == devices && set_node(&mut state.resolver(now), node) {
            state.resolver(now).resolve_all(MACHINE_CHANGED);
        }
    });
}

/// Replaces the facts about the machine, and returns whether they changed.
fn set_node(Resolver { ledger, context, schedule, .. }: &mut Resolver<'_>, node: Node) -> bool {
    let has_changed = context.set_node(node);
    if has_changed {
        // The effect of a value can change too, and the kernel rewrites some files by itself.
        schedule.rescan(ledger, Trigger::Sweep);
    }
    has_changed
}

fn devices_in_use(State { ledger, context, .. }: &State) -> BTreeSet<String> {
    context.catalog().devices().chain(gates::devices_of_old_versions(ledger)).cloned().collect()
}

fn apps_in_use(ledger: &Ledger, context: &NodeContext) -> BTreeSet<Id> {
    ledger.pods().filter_map(|pod| Some(context.app(&pod.subject(Level::Pod))?.0.clone())).collect()
}

/// Lets the edit or deletion of each app take effect whose last member on this node has ended.
pub(super) fn release_unused_apps(resolver: &mut Resolver<'_>) {
    let waiting: BTreeSet<_> = resolver.context.catalog().held_back().cloned().collect();
    if waiting.is_empty() {
        return;
    }
    for id in waiting.difference(&apps_in_use(resolver.ledger, resolver.context)) {
        resolver.context.release_app(id);
        resolver.resolve_all(APP_CHANGED);
    }
}
