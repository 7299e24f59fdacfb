//! `cgwarden diff`, which says what policy documents would change.

use std::collections::HashSet;

use cgwarden_model::{
    identity::ManagedId,
    policy::{Catalog, Loaded, Manager},
    setting::{self, Invalid, Key, Settings},
};
use cgwarden_proto::admin::Change;

use super::{
    error::AdminError,
    pod_limit,
    preview::{ComingValues, Preview},
};
use crate::{
    claims::DryRun,
    engine::Engine,
    ledger::{Desired, Managed},
};

/// Returns what these documents would change, in place of the policies of the same names. An agent
/// in audit mode answers as if it enforced.
pub fn diff(engine: &Engine, files: Vec<Loaded>) -> Result<Vec<Change>, AdminError> {
    let (given, problems) = Catalog::default().reloaded(files);
    if !problems.is_empty() {
        let problems: Vec<_> =
            problems.iter().map(|(origin, problem)| problem.in_file(origin)).collect();
        return Err(Invalid(problems.join("; ")).into());
    }
    let (context, ids) = engine.read(|state| (state.context.clone(), state.ledger.ids()));
    let catalog = context.catalog().overlaid(&given);
    let node = engine.read_node(&catalog.devices().cloned().collect());
    let context = context.as_if_enforcing(catalog, node);
    let mut dry_run = DryRun::new(&context, None, engine.clock().now());
    let named: Vec<Manager> = given.policies().iter().map(|policy| policy.manager()).collect();
    // The cgroups whose children the documents have an effect on.
    let mut derived_from = HashSet::new();

    let mut previews = Vec::new();
    for id in ids.iter().rev() {
        dry_run.pod_files = read_limits_to_raise(engine, id, &dry_run);
        let is_about = |_: &Key, both: [Option<&Desired>; 2]| {
            let mut managers = both.into_iter().flatten().flat_map(|desired| &desired.stack);
            managers.any(|(manager, _)| {
                named.contains(manager) || *manager == Manager::Derived && derived_from.contains(id)
            })
        };
        let Some((preview, parent)) = engine.read(|state| {
            Some((Preview::new(state, id, &mut dry_run, is_about)?, state.ledger.get(id)?.parent()))
        }) else {
            continue;
        };
        if !preview.is_empty() {
            derived_from.extend(parent);
            previews.push(preview);
        }
    }
    let mut above = ComingValues::default();
    let mut changes: Vec<_> =
        previews.iter().rev().flat_map(|one| one.changes(engine.tree(), &mut above)).collect();
    changes.retain(|change| {
        change.from != change.to || change.state != setting::State::Enforced.name()
    });
    changes.sort_by(|a, b| {
        (&a.namespace, &a.pod, &a.container).cmp(&(&b.namespace, &b.pod, &b.container))
    });
    Ok(changes)
}

/// Reads those limits of a pod that its containers would need raised.
fn read_limits_to_raise(engine: &Engine, id: &ManagedId, dry_run: &DryRun<'_>) -> Settings {
    let wanted = engine.read(|state| {
        let Managed::Pod(pod) = state.ledger.get(id)? else { return None };
        let containers = state.ledger.containers_of(pod);
        let keys = containers
            .flat_map(|one| dry_run.needs(Managed::Container(pod, one)).if_enforced.keys());
        let files = keys.flat_map(|key| pod_limit::files_of_limit(key, dry_run.context.node()));
        Some((pod.path.clone()?, files.collect::<Vec<_>>()))
    });
    wanted.map(|(path, keys)| engine.tree().values(path.as_str(), keys)).unwrap_or_default()
}
