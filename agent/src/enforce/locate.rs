//! Finds a pod's or container's directories and watches them, or finds that it has ended.

use std::io;

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, ManagedId, PodUid},
};

use super::{Shared, core::Core, now};
use crate::{cgroup::Directory, ledger::WindowKind};

/// What one look at the tree came to.
#[derive(PartialEq, Eq)]
enum Look {
    /// There are new watches. What happened before they were set went unseen.
    FoundMore,
    /// It was removed in the middle of the look.
    Vanished,
    Done,
}

impl Shared {
    /// True if it has directories that it did not have before.
    pub(super) fn locate(&self, id: &ManagedId, trigger: Trigger, end_if_empty: bool) -> bool {
        let look = || match id {
            ManagedId::Pod(uid) => self.look_for_pod(uid, trigger),
            ManagedId::Container(id) => self.look_for_container(id, trigger, end_if_empty),
        };
        let mut found_more = false;
        while let Some(result) = look().filter(|result| *result != Look::Done) {
            found_more |= result == Look::FoundMore;
        }
        found_more
    }

    fn look_for_pod(&self, uid: &PodUid, trigger: Trigger) -> Option<Look> {
        let (claimed, seen, awaited) = {
            let core = self.lock();
            let pod = core.ledger.pod(uid)?;
            (pod.path.clone(), pod.seen, pod.unit.is_open(WindowKind::Start, now()))
        };
        let present = claimed.clone().filter(|path| self.tree.exists(path.as_str()));
        let Some(path) = present.or_else(|| (!seen).then(|| self.tree.find_pod(uid)).flatten())
        else {
            if seen || !awaited {
                self.lock().end_pod(uid, trigger, now());
            }
            return Some(Look::Done);
        };
        let directories = self.tree.directories(path.as_str()).collect();

        let mut core = self.lock();
        let id = ManagedId::Pod(uid.clone());
        if !seen {
            let pod = core.ledger.edit_pod(uid)?;
            (pod.path, pod.seen) = (Some(path.clone()), true);
            pod.unit.close(WindowKind::Start, now());
            // The path gives the QoS class.
            core.resolve_family(uid, "its cgroup was found");
        }
        let look = core.place(&id, vec![path.as_str().to_owned()], directories)?;
        if look == Look::FoundMore {
            for id in core.ledger.family_ids(uid) {
                core.queue.mark(&id).locate(trigger).all = true;
            }
        }
        Some(look)
    }

    fn look_for_container(
        &self,
        id: &ContainerId,
        trigger: Trigger,
        end_if_empty: bool,
    ) -> Option<Look> {
        let unit_id = ManagedId::Container(id.clone());
        let pod_id = ManagedId::Pod(self.lock().ledger.container(id.as_str())?.pod.clone());
        if self.lock().levels(&pod_id).is_empty() {
            self.locate(&pod_id, trigger, false);
        }
        // Taken before the look: what is learnt during it says nothing of what it saw.
        let (pod_path, seen, stopping, awaited, give_up) = {
            let core = self.lock();
            let (pod, container) = core.ledger.family(&unit_id)?;
            let container = container?;
            let awaited = container.unit.is_open(WindowKind::Start, now());
            (
                pod.path.clone(),
                container.seen,
                container.stopping || end_if_empty,
                awaited,
                container.give_up,
            )
        };
        let levels = pod_path.map(|pod| self.tree.find_container(&pod, id)).unwrap_or_default();
        let Some(directory) = levels.first().cloned() else {
            if awaited && !seen && !stopping {
                return Some(Look::Done);
            }
            let stray = (!seen).then(|| self.tree.find_stray(id)).flatten();
            let runs_elsewhere =
                stray.as_ref().is_some_and(|stray| !stopping || self.tree.is_populated(stray));
            if runs_elsewhere || !(seen || stopping || now() >= give_up) {
                self.lock().note_missing(id, stray);
            } else {
                self.lock().end_container(id, trigger, now());
            }
            return Some(Look::Done);
        };
        if stopping && !self.tree.is_populated(&directory) {
            self.count_kills(id, &levels);
            self.lock().end_leaving(id, directory, trigger, now());
            return Some(Look::Done);
        }
        let directories = levels.iter().flat_map(|level| self.tree.directories(level)).collect();

        let mut core = self.lock();
        if !seen {
            core.ledger.edit_container(id)?.seen = true;
        }
        core.place(&unit_id, levels, directories)
    }
}

impl Core {
    /// Makes these the directories that are watched for `id`.
    fn place(
        &mut self,
        id: &ManagedId,
        levels: Vec<String>,
        directories: Vec<Directory>,
    ) -> Option<Look> {
        // Without a watch in that hierarchy, its removal would never be heard of.
        if directories.iter().all(|directory| directory.id.hierarchy != self.anchor) {
            return Some(Look::Vanished);
        }
        let unit = self.ledger.unit_mut(id)?;
        let place = self.places.entry(id.clone()).or_default();
        if place.levels != levels {
            unit.generation += 1;
        }
        let before = std::mem::replace(
            &mut place.watched,
            directories.iter().map(|directory| directory.id).collect(),
        );
        (place.levels, place.problem) = (levels, None);
        for gone in before.iter().filter(|old| !place.watched.contains(old)) {
            self.observer.unwatch(*gone);
            self.owners.remove(gone);
        }
        let mut look = Look::Done;
        for Directory { id: cgroup, path } in
            directories.into_iter().filter(|new| !before.contains(&new.id))
        {
            look = Look::FoundMore;
            self.owners.insert(cgroup, id.clone());
            match self.observer.watch(cgroup, &path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    let message = format!(
                        "cannot watch {}, so only the resync repairs it: {error}",
                        path.display()
                    );
                    self.warn(self.ledger.name(id), message);
                }
                _ => {}
            }
        }
        Some(look)
    }

    fn note_missing(&mut self, id: &ContainerId, stray: Option<String>) {
        let problem = match stray {
            Some(stray) => format!(
                "its cgroup /{stray} is outside its pod's, so it is left alone and the pod's limits do not cover it; \
                 kubelet and the runtime must use the same cgroup driver"
            ),
            None => "it has no cgroup under its pod's".to_owned(),
        };
        let id = ManagedId::Container(id.clone());
        let Some(unit) = self.ledger.unit_mut(&id) else { return };
        unit.window = None;
        if self.places.entry(id.clone()).or_default().problem.replace(problem.clone()).as_ref()
            != Some(&problem)
        {
            self.warn(self.ledger.name(&id), problem);
        }
    }
}
