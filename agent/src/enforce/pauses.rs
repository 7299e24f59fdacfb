//! Pauses, the restoring of a node, and the end of what was only for a time.

use std::time::Duration;

use cgwarden_proto::admin::{Change, KeptPod, RestoreResponse};

use super::{
    Denial, Engine,
    claims::wait,
    core::{Alarm, Core},
    now,
};
use crate::{
    identity::{Name, PodUid, Target, UnitId},
    ledger::{Pause, Time, World},
    report::Detail,
    setting::{Key, State},
};

/// Longer than an update's window, in which systemd is not told anything.
const RESTORE_PATIENCE: Duration = Duration::from_secs(45);

fn event(action: &'static str, ttl: Option<Duration>, reason: Option<String>) -> Detail {
    Detail::Operator {
        action,
        manager: None,
        file: None,
        value: None,
        ttl: ttl.map(|ttl| ttl.as_secs()),
        reason,
    }
}

impl Engine {
    /// No write starts after this returns. With no target it is the whole node.
    pub fn pause(
        &self,
        target: Option<&Target>,
        ttl: Option<Duration>,
        reason: Option<String>,
    ) -> Result<(), Denial> {
        let (mut core, end) = (self.0.lock(), ttl.map_or(Time::MAX, |ttl| now() + ttl));
        let name = if let Some(target) = target {
            let (uid, container, name) = core.pause_key(target)?;
            core.ledger.edit_pod(&uid).map(|pod| pod.pauses.insert(container, end));
            name
        } else if core.world.restores() {
            return Err(Denial::Refused("the node is restored, and so paused already".into()));
        } else {
            core.set_node_pause(Some(Pause::Until(end)), self.0.config.pause);
            Name::default()
        };
        core.report(name, event("paused", ttl, reason));
        core.expire(now());
        drop(core);
        self.take_effect("a pause");
        Ok(())
    }

    /// With no target it ends every pause, and a restore. Returns how many it ended.
    pub fn resume(&self, target: Option<&Target>) -> Result<usize, Denial> {
        let mut core = self.0.lock();
        if self.0.config.pause.is_some() {
            return Err(Denial::Refused(
                "the agent's --mode pauses it; change that, or the chart's mode".into(),
            ));
        }
        let key = target.map(|target| core.pause_key(target)).transpose()?;
        if key.is_some() && core.world.pause.is_some() {
            return Err(Denial::Refused(
                "the whole node is paused; resume with no target ends that".into(),
            ));
        }
        let mut ended = usize::from(core.world.pause.is_some());
        let paused = core.ledger.pods().filter(|pod| !pod.pauses.is_empty());
        for uid in paused.map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
            let Some(pod) = core.ledger.edit_pod(&uid) else { continue };
            let ends = |name: &String| {
                key.as_ref().is_none_or(|(of, container, _)| {
                    *of == uid && (container.is_empty() || container == name)
                })
            };
            if key.as_ref().is_some_and(|(of, ..)| *of == uid)
                && pod.pauses.contains_key("")
                && !ends(&String::new())
            {
                return Err(Denial::Refused("its whole pod is paused; resume the pod".into()));
            }
            ended += pod.pauses.extract_if(.., |name, _| ends(name)).count();
        }
        core.set_node_pause(None, None);
        if ended > 0 {
            core.report(
                key.map(|(.., name)| name).unwrap_or_default(),
                event("resumed", None, None),
            );
        }
        drop(core);
        self.take_effect("a pause ended");
        Ok(ended)
    }

    /// Puts back what we changed, and pauses. Blocks until that is done, or cannot be yet.
    pub fn restore(&self) -> RestoreResponse {
        let world = World { pause: Some(Pause::Restored), ..self.0.lock().world.clone() };
        let ids = self.0.lock().ledger.unit_ids();
        let foreseen = |id: &UnitId| {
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

    fn take_effect(&self, cause: &str) {
        let verifications: Vec<_> = {
            let mut core = self.0.lock();
            core.resolve_all(cause);
            core.ledger.unit_ids().iter().map(|id| core.wait_for_all(id)).collect()
        };
        self.0.write_down();
        wait(verifications);
    }
}

impl Core {
    /// The pod, the name under which it keeps this pause, and how to report it.
    fn pause_key(&self, target: &Target) -> Result<(PodUid, String, Name), Denial> {
        let (pod, ids) = self.find(target)?;
        let name = self.ledger.name(&ids[0]);
        Ok((pod.uid.clone(), name.container.clone().unwrap_or_default(), name))
    }

    fn wait_for_all(&mut self, id: &UnitId) -> tokio::sync::oneshot::Receiver<()> {
        self.queue.mark(id).all = true;
        self.wait_for(id)
    }

    fn set_node_pause(&mut self, asked: Option<Pause>, forced: Option<Pause>) {
        (self.asked_pause, self.world.pause) = (asked, forced.or(asked));
        (self.catalog_is_unsaved, self.scribe_called) = (true, true);
    }

    /// Ends the claims and pauses whose time is up, and sets the alarm for the next.
    pub fn expire(&mut self, now: Time) {
        let mut next = Time::MAX;
        if let Some(Pause::Until(end)) = self.asked_pause {
            if end > now {
                next = end;
            } else {
                self.set_node_pause(
                    None,
                    self.world.pause.filter(|pause| *pause != Pause::Until(end)),
                );
                self.report(Name::default(), event("expired", None, None));
                self.resolve_all("a pause ended");
            }
        }
        let timed = self.ledger.pods().filter(|pod| pod.operators.count() + pod.pauses.len() > 0);
        for uid in timed.map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
            let Some(pod) = self.ledger.edit_pod(&uid) else { continue };
            let holds = pod.operators.expire(now);
            let pauses: Vec<_> = pod.pauses.extract_if(.., |_, end| *end <= now).collect();
            next = pod
                .pauses
                .values()
                .copied()
                .chain(pod.operators.next_expiry())
                .fold(next, Time::min);
            let name = pod.name_of(None);
            for (container, _) in pauses {
                let container = Some(container).filter(|container| !container.is_empty());
                self.report(Name { container, ..name.clone() }, event("expired", None, None));
            }
            self.report_holds(&uid, &holds, "expired");
            let cause = holds.first().map_or("a pause ended".into(), |hold| {
                format!("the claim of {} expired", hold.manager)
            });
            self.resolve_family(&uid, &cause);
        }
        self.timers.set(Alarm::Expiry, Some(next).filter(|next| *next != Time::MAX));
    }

    /// The settings that still have a value of ours.
    fn unrestored(&self, id: &UnitId) -> impl Iterator<Item = (&Key, State)> {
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
        let is_busy = |id: &UnitId| {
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
