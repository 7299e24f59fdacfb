//! Puts a node back as it would be without the agent.

use std::time::Duration;

use cgwarden_model::{
    identity::{ManagedId, Name},
    setting::{Key, State},
};
use cgwarden_proto::admin::{Change, KeptPod, RestoreResponse};

use super::{Engine, core::Core, now, pauses::event};
use crate::ledger::{Pause, World};

/// Longer than an update's window, in which systemd is not told anything.
const RESTORE_PATIENCE: Duration = Duration::from_secs(45);

impl Engine {
    /// Puts back what we changed, and pauses. Blocks until that is done, or cannot be yet.
    pub fn restore(&self) -> RestoreResponse {
        let world = World { pause: Some(Pause::Restored), ..self.0.lock().world.clone() };
        let ids = self.0.lock().ledger.unit_ids();
        let foreseen = |id: &ManagedId| {
            let core = self.0.lock();
            let (pod, unit) =
                core.ledger.family(id).map(|(pod, _)| pod).zip(core.ledger.unit(id))?;
            let wanted = world.in_files(core.ledger.claims(id, &world, &pod.operators));
            let is_ours =
                |key: &Key| unit.baselines.contains_key(key) || unit.untouched.contains_key(key);
            let mut changes = self.0.preview(&core, id, &world, &wanted, is_ours);
            changes.retain(|change| change.from != change.to);
            Some((id.clone(), changes))
        };
        let foreseen: Vec<_> = ids.iter().filter_map(foreseen).collect();
        {
            let mut core = self.0.lock();
            core.set_node_pause(Some(Pause::Restored), None);
            core.report(Name::default(), event("restored", None, None));
        }
        self.take_effect("the node was restored");
        let deadline = now() + RESTORE_PATIENCE;
        while self.0.lock().is_restoring() && now() < deadline {
            std::thread::sleep(Duration::from_millis(50));
        }

        let core = self.0.lock();
        let mut response = RestoreResponse { kept: core.kept(), ..RestoreResponse::default() };
        for (id, mut changes) in foreseen {
            core.update_states(&id, &mut changes);
            let left: Vec<_> = core.unrestored(&id).map(|(key, _)| key.file.to_string()).collect();
            let (remaining, restored): (Vec<_>, _) =
                changes.into_iter().partition(|change| left.contains(&change.file));
            response.remaining.extend(remaining);
            response.restored.extend(restored.into_iter().map(|change| Change {
                state: "restored".into(),
                reason: None,
                ..change
            }));
        }
        response.untold =
            core.ledger.unit_ids().iter().filter_map(|id| core.untold_unit(id)).collect();
        response
    }

    pub fn restores(&self) -> bool {
        self.0.lock().world.restores()
    }
}

impl Core {
    /// The settings that still have a value of ours.
    fn unrestored(&self, id: &ManagedId) -> impl Iterator<Item = (&Key, State)> {
        let unit = self.ledger.unit(id).filter(|_| !self.levels(id).is_empty());
        let states = unit.into_iter().flat_map(|unit| {
            let ours = unit.baselines.keys().chain(unit.untouched.keys());
            ours.filter_map(|key| Some((key, unit.status(key)?.state)))
        });
        states.filter(|(_, state)| {
            !matches!(state, State::Enforced | State::Ineffective | State::Unsupported)
        })
    }

    /// Whether work is left that needs no more than a little time.
    fn is_restoring(&self) -> bool {
        let is_busy = |id: &ManagedId| {
            // The kernel may take a refused value at the next try, once its neighbour has been put back.
            let is_early = |key: &Key| {
                self.ledger
                    .unit(id)
                    .and_then(|unit| unit.tracks.get(key)?.retry.as_ref())
                    .is_none_or(|retry| retry.failures < 4)
            };
            self.untold_unit(id).is_some() || self.unrestored(id).any(|(key, _)| is_early(key))
        };
        self.world.restores() && self.ledger.unit_ids().iter().any(is_busy)
    }

    pub fn is_restored(&self) -> bool {
        self.ledger
            .unit_ids()
            .iter()
            .all(|id| self.untold_unit(id).is_none() && self.unrestored(id).next().is_none())
    }

    /// The containers that the runtime would give our values again in an update.
    fn kept(&self) -> Vec<KeptPod> {
        let kept = self.ledger.containers().filter_map(|container| {
            let (pod, runtime) = (self.ledger.pod(&container.pod)?, &container.runtime);
            let additions = runtime.has_additions.then(|| "what was injected".to_owned());
            let settings: Vec<_> =
                runtime.edited().map(ToString::to_string).chain(additions).collect();
            let (namespace, pod, container) =
                (pod.namespace.clone(), pod.name.clone(), container.name.clone());
            (!settings.is_empty()).then_some(KeptPod { namespace, pod, container, settings })
        });
        kept.collect()
    }
}
