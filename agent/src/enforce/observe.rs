//! From kernel events to queued work.

use std::time::Duration;

use cgwarden_common::CgroupId;
use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, ManagedId, Name},
    setting::File,
};

use super::{
    core::{Alarm, Core},
    inquiry::ASK_AFTER,
};
use crate::{
    ledger::{Kill, Sighting, Time, WindowKind},
    observer::Event,
    plan::depends_on_ancestors,
};

/// Events are only lost next to others, so the count is read just after some, and never when idle.
const COUNT_LOST_AFTER: Duration = Duration::from_millis(100);

impl Core {
    /// Takes a batch of events. True if more may be left.
    pub fn observe(&mut self, now: Time) -> bool {
        let mut events = Vec::new();
        let more = self.observer.poll(&mut events);
        self.observed |= !events.is_empty();
        for event in events {
            match event {
                Event::Created { parent, name } => self.created(parent, &name, now),
                Event::Removed(cgroup) => {
                    if let Some(id) = self.owners.get(&cgroup) {
                        self.queue.mark(id).locate(Trigger::Kernel);
                    }
                }
                Event::Written { cgroup, file, time, writer } => {
                    tracing::trace!(file, ?writer, "saw a write");
                    self.written(cgroup, &file, Sighting { time: time.unwrap_or(now), writer });
                }
                Event::Killed { incident, victim, cgroup, limited } => {
                    self.killed(Kill::new(incident, victim, &cgroup, limited.as_deref()), now);
                }
                Event::KillsEnded { incident } => self.kills_ended(incident, now),
                Event::KilledSomewhere => {
                    for id in self.ledger.unit_ids() {
                        self.queue.mark(&id).count_kills = true;
                    }
                }
            }
        }
        more
    }

    fn created(&mut self, parent: CgroupId, name: &str, now: Time) {
        let id = match self.owners.get(&parent) {
            Some(ManagedId::Pod(uid)) => {
                let container = self.ledger.container(ContainerId::in_directory_name(name));
                let Some(id) =
                    container.filter(|container| container.pod == *uid).map(|c| c.id.clone())
                else {
                    return self.timers.set_by(Alarm::Ask { all: false }, now + ASK_AFTER);
                };
                // It may be gone again before anyone looks.
                if parent.hierarchy == self.anchor
                    && let Some(container) = self.ledger.edit_container(&id)
                {
                    container.seen = true;
                    container.unit.renew(WindowKind::Start, now);
                }
                ManagedId::Container(id)
            }
            Some(id) if name == "container" => id.clone(),
            _ => return,
        };
        self.queue.mark(&id).locate(Trigger::Kernel);
    }

    fn written(&mut self, cgroup: CgroupId, name: &str, sighting: Sighting) {
        let Some(id) = self.owners.get(&cgroup).cloned() else { return };
        let Some(unit) = self.ledger.unit_mut(&id) else { return };
        match (name, File::named(name)) {
            (_, Some(file)) => {
                // A runtime that writes huge page limits itself leaves us nothing to put back.
                if unit.is_in(WindowKind::Start) && sighting.writer.is_some() {
                    unit.untouched.retain(|key, _| key.file != file);
                }
                if unit.cares_about(file)
                    || file.companions().iter().any(|file| unit.cares_about(*file))
                {
                    let written = &mut self.queue.mark(&id).written;
                    written.retain(|(other, _)| *other != file);
                    written.push((file, sighting));
                }
                self.written_above(&id, file);
            }
            // The children's files come and go with this one.
            ("cgroup.subtree_control", _) => {
                let ids = match &id {
                    ManagedId::Pod(uid) => self.ledger.family_ids(uid),
                    ManagedId::Container(_) => vec![id],
                };
                for id in &ids {
                    self.queue.mark(id).all = true;
                }
            }
            ("memory.events", _) if matches!(id, ManagedId::Container(_)) => {
                self.queue.mark(&id).count_kills = true
            }
            _ => {}
        }
    }

    /// A pod's new value can cap its containers' values, or stop capping them.
    pub fn written_above(&mut self, id: &ManagedId, file: File) {
        let ManagedId::Pod(uid) = id else { return };
        let Some(pod) =
            self.ledger.pod(uid).filter(|_| depends_on_ancestors(file, &self.world.node))
        else {
            return;
        };
        let children = pod.containers.iter().cloned().map(ManagedId::Container);
        for child in children
            .filter(|child| self.ledger.unit(child).is_some_and(|unit| unit.cares_about(file)))
        {
            let above = &mut self.queue.mark(&child).written_above;
            above.extend(Some(file).filter(|file| !above.contains(file)));
        }
    }

    /// This may set the timer, so it comes after a repair and not before.
    pub fn watch_for_losses(&mut self, now: Time) {
        if self.observed {
            self.timers.set_by(Alarm::CountLost, now + COUNT_LOST_AFTER);
        }
    }

    pub fn count_lost(&mut self, now: Time) {
        // A preempted program can still make the kernel skip events after its own was read.
        if std::mem::take(&mut self.observed) {
            self.timers.set_by(Alarm::CountLost, now + COUNT_LOST_AFTER * 10);
        }
        let lost = self.observer.lost();
        if lost > self.lost {
            let count = lost - std::mem::replace(&mut self.lost, lost);
            self.warn(
                Name::default(),
                format!("{count} or more kernel events were lost; every cgroup is verified again"),
            );
            self.rescan(Trigger::Sweep);
        }
    }
}
