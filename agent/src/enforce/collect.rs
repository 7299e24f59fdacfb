//! The end of pods and containers.

use cgwarden_model::{
    event::{Detail, Trigger},
    identity::{ContainerId, ManagedId, Name, PodUid},
};

use super::{
    Shared,
    core::{Alarm, Core},
};
use crate::ledger::Time;

impl Core {
    /// The pod's directory is kubelet's, and is never removed.
    pub fn end_pod(&mut self, uid: &PodUid, trigger: Trigger, now: Time) {
        let Some(pod) = self.ledger.pod(uid) else { return };
        let name = pod.name_of(None);
        for id in pod.containers.clone() {
            self.end_container(&id, trigger, now);
        }
        self.call_gatekeeper(&ManagedId::Pod(uid.clone()));
        self.ledger.end_pod(uid);
        self.release_apps();
        self.release(&ManagedId::Pod(uid.clone()), name, trigger);
    }

    pub fn end_container(&mut self, id: &ContainerId, trigger: Trigger, now: Time) {
        self.report_last_kills(id, now);
        let until = now + self.linger;
        let Some(name) = self.ledger.end_container(id, until).map(|ended| ended.name.clone())
        else {
            return;
        };
        self.timers.set_by(Alarm::Linger, until);
        if let Some(uid) = &name.uid {
            self.resolve(&ManagedId::Pod(uid.clone()), "a container ended");
        }
        self.release(&ManagedId::Container(id.clone()), name, trigger);
    }

    /// Ends a container whose empty cgroup is still there. The runtime gets time to remove it.
    pub fn end_leaving(
        &mut self,
        id: &ContainerId,
        directory: String,
        trigger: Trigger,
        now: Time,
    ) {
        if !self.world.audit {
            self.timers.set(Alarm::Leftover(directory.clone()), Some(now + self.gc_grace));
            self.leftovers.insert(directory, self.ledger.name(&ManagedId::Container(id.clone())));
        }
        self.end_container(id, trigger, now);
    }

    fn release(&mut self, id: &ManagedId, name: Name, trigger: Trigger) {
        for cgroup in self.places.remove(id).unwrap_or_default().watched {
            self.observer.unwatch(cgroup);
            self.owners.remove(&cgroup);
        }
        self.timers.set(Alarm::Unit(id.clone()), None);
        self.report(name, Detail::Collected { trigger });
    }

    pub fn forget_ended(&mut self, now: Time) {
        // Those that ended together go together, so that this runs once a second at most.
        let next =
            self.ledger.expire(now).map(|next| next.max(now + std::time::Duration::from_secs(1)));
        self.timers.set(Alarm::Linger, next);
        self.oom_series.keep_for(self.ledger.container_names());
    }
}

impl Shared {
    pub(super) fn remove_leftover(&self, directory: &str, name: Name) {
        match self.tree.remove(directory) {
            Ok(false) => {}
            Ok(true) => {
                self.lock().report(name, Detail::Leftover { cgroup: format!("/{directory}") })
            }
            Err(errno) => self.lock().warn(
                name,
                format!("cannot remove the leftover cgroup /{directory}: {}", errno.desc()),
            ),
        }
    }
}
