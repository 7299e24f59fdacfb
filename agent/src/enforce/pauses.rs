//! Pauses, and the end of what was only for a time.

use std::time::Duration;

use cgwarden_model::{
    event::Detail,
    identity::{ManagedId, Name, PodUid, Target},
};

use super::{
    Denial, Engine,
    claims::wait,
    core::{Alarm, Core},
    now,
};
use crate::ledger::{Pause, Time};

pub(super) fn event(action: &'static str, ttl: Option<Duration>, reason: Option<String>) -> Detail {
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

    pub(super) fn take_effect(&self, cause: &str) {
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

    fn wait_for_all(&mut self, id: &ManagedId) -> tokio::sync::oneshot::Receiver<()> {
        self.queue.mark(id).all = true;
        self.wait_for(id)
    }

    pub(super) fn set_node_pause(&mut self, asked: Option<Pause>, forced: Option<Pause>) {
        (self.asked_pause, self.world.pause) = (asked, forced.or(asked));
        self.mark_meta_unsaved();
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
}
